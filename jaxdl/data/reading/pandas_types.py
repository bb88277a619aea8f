"""pandas' periods and intervals, which Arrow holds as bare numbers, as the text that they print."""

import json

import pyarrow as pa

from jaxdl._util.extras import require
from jaxdl.data.reading import cells


def as_text(field: pa.Field, column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Other columns stay as they are."""
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    stored = field.metadata or {}  # names the type until pandas registers it with Arrow
    name = getattr(kind, "extension_name", "") or stored.get(b"ARROW:extension:name", b"").decode()
    if name not in ("pandas.period", "pandas.interval"):
        return column
    options = json.loads(stored.get(b"ARROW:extension:metadata") or kind.__arrow_ext_serialize__())
    pandas, values = require("pandas", "dataframe"), cells.plain(column)
    if name == "pandas.interval":
        ends = (row and (row["left"], row["right"]) for row in values.to_pylist())
        texts = (e and str(pandas.Interval(*e, options["closed"])) for e in ends)
        return pa.array(texts, pa.string())
    coded = values.dictionary_encode()
    periods = pandas.PeriodIndex.from_ordinals(coded.dictionary.to_numpy(), freq=options["freq"])
    return pa.array(list(map(str, periods)), pa.string()).take(coded.indices)
