"""Tables that are not files: pandas, Polars, Arrow and dicts of columns."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from jaxdl.data.reading.chunks import CHUNK_ROWS, Block, Chunk, Origin, numbered
from jaxdl.data.spelling import find_columns
from jaxdl.data.tables import is_instance


def blocks(source: Any, wanted: Sequence[str], origin: Origin) -> list[Block]:
    if isinstance(source, pa.RecordBatchReader):
        raise TypeError("A RecordBatchReader can be read only once; pass its .read_all().")
    if is_instance(source, "polars", "LazyFrame"):
        raise TypeError("Pass a LazyFrame's .collect(), or the file that .sink_parquet() writes.")
    if is_instance(source, "pandas", "DataFrame"):
        columns = _choose(wanted, source.columns, lambda i: source.iloc[:, i].array)
    elif is_instance(source, "polars", "DataFrame"):
        columns = _choose(wanted, source.columns, lambda i: source.to_series(i).to_arrow())
    elif isinstance(source, pa.Table | pa.RecordBatch):
        columns = _choose(wanted, source.column_names, source.column)
    elif isinstance(source, Mapping):
        columns = _choose(wanted, list(source), list(source.values()).__getitem__)
        _check_lengths(columns)
    else:
        return [Block(1, functools.partial(_read_stream, source, wanted, origin))]

    def read(start: int) -> Iterator[Chunk]:
        part = {name: _to_arrow(c[start : start + CHUNK_ROWS]) for name, c in columns.items()}
        return numbered([pa.table(part)], origin, start)

    rows = len(columns[wanted[0]])
    return [
        Block(min(CHUNK_ROWS, rows - start), functools.partial(read, start))
        for start in range(0, rows, CHUNK_ROWS)
    ]


def _choose(wanted: Sequence[str], names: Any, column: Callable[[int], Any]) -> dict[str, Any]:
    positions = find_columns(wanted, list(names), "The table")
    return {name: column(position) for name, position in zip(wanted, positions, strict=True)}


def _check_lengths(columns: Mapping[str, Any]) -> None:
    for name, column in columns.items():
        if isinstance(column, str) or not hasattr(column, "__len__"):
            raise TypeError(f"Column {name!r} is a single value; for one row, pass [{column!r}].")
    if len({len(column) for column in columns.values()}) > 1:
        lengths = ", ".join(f"{name!r} has {len(column)}" for name, column in columns.items())
        raise ValueError(f"All columns must have the same number of rows, but {lengths}.")


def _to_arrow(values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    with contextlib.suppress(pa.ArrowException, OverflowError, TypeError):
        array = pa.array(values, from_pandas=True)
        are_objects = getattr(getattr(values, "dtype", None), "kind", "O") == "O"
        if not (
            are_objects and (pa.types.is_date(array.type) or pa.types.is_timestamp(array.type))
        ):
            return array
    # Text holds exactly what one Arrow type cannot: objects of several types, integers beyond 64
    # bits, and times that differ from the first in having a clock or a zone.
    return pa.array([None if _is_null(value) else str(value) for value in values], pa.string())


def _is_null(value: Any) -> bool:
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return True
    return isinstance(value, float) and value != value


def _read_stream(source: Any, wanted: Sequence[str], origin: Origin) -> Iterator[Chunk]:
    """Anything else that exports Arrow batches, such as a DuckDB relation."""
    with pa.RecordBatchReader.from_stream(source) as reader:
        positions = find_columns(wanted, reader.schema.names, "The table")
        parts = (pa.table([batch.column(i) for i in positions], list(wanted)) for batch in reader)
        yield from numbered(parts, origin)
