"""Whether what a model was given is a table for its Vectorizer, or arrays that are encoded."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdl._util.text import listing
from jaxdl._util.warning import warn
from jaxdl.data.spelling import fold
from jaxdl.data.tables import is_instance, is_table
from jaxdl.data.vectorizing.numeric import PassThrough
from jaxdl.data.vectorizing.schema import Schema


def table_in(given: Any, schema: Schema, input_names: Sequence[str]) -> Any | None:
    """`given` as a table, or None if it is to reach the network, of those inputs, as it is."""
    if is_table(given):
        return given
    if isinstance(given, np.ndarray) and given.dtype.names:
        return {name: given[name] for name in given.dtype.names}
    wanted = set(map(fold, schema.inputs_only().columns))
    if is_instance(given, "pandas", "Series") or is_instance(given, "polars", "Series"):
        given = {given.name: given} if fold(given.name) in wanted else None
    if not isinstance(given, Mapping) or not given:
        return None
    columns = {key: cells for key, cells in given.items() if fold(key) in wanted}
    if any(_rank(cells) > 1 for cells in columns.values()):
        return None
    if set(given) not in (set(schema.inputs), set(input_names)):
        if not columns and len(given) == 1 and _rank(*given.values()) == 1:
            _warn(given, f"neither a column ({listing(schema.inputs_only().columns)}) nor an input")
        return given if columns else None
    if set(map(fold, columns)) != wanted:
        return None
    if not all(map(_holds_numbers, columns.values())):
        return given
    if not _changes_nothing(schema):
        _warn(given, "both the Vectorizer's columns and the network's inputs")
    return None


def _rank(cells: Any) -> int:
    """Of a list, by its first cell."""
    if isinstance(cells, list | tuple):
        return 1 + (np.ndim(cells[0]) if cells else 0)
    return len(cells.shape) if hasattr(cells, "shape") else 1


def _holds_numbers(cells: Any) -> bool:
    return np.asarray(cells).dtype.kind not in "OSUTMm"


def _changes_nothing(schema: Schema) -> bool:
    return all(group.encoders == (PassThrough(name),) for name, group in schema.inputs.items())


def _warn(given: Mapping[str, Any], what: str) -> None:
    warn(
        f"{listing(map(repr, given))} names {what}. The values are taken as encoded already, and "
        "bypass the Vectorizer. For raw columns pass jaxdl.data.Table(columns); for encoded "
        "arrays, jaxdl.data.MultiDataSet(arrays)."
    )
