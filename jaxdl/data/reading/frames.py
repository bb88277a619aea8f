"""Tables that are not files: pandas, Polars, Arrow and dicts of columns."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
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
        columns = _from_pandas(source, wanted)
    elif is_instance(source, "polars", "DataFrame"):
        columns = _choose(wanted, source.columns, lambda i: source.to_series(i).to_arrow())
    elif isinstance(source, pa.Table | pa.RecordBatch):
        columns = _choose(wanted, source.column_names, source.column)
    elif isinstance(source, Mapping):
        columns = _choose(wanted, list(source), list(source.values()).__getitem__)
        _check_shapes(columns)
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


def _from_pandas(frame: Any, wanted: Sequence[str]) -> dict[str, Any]:
    """A named index is a column too, as in the files that pandas saves."""
    taken, width = {None, *frame.columns}, len(frame.columns)
    levels = [level for level, name in enumerate(frame.index.names) if name not in taken]

    def column(i: int) -> Any:
        return frame.iloc[:, i] if i < width else frame.index.get_level_values(levels[i - width])

    names = [*frame.columns, *(frame.index.names[level] for level in levels)]
    return _choose(wanted, names, lambda i: column(i).array)


def _check_shapes(columns: Mapping[str, Any]) -> None:
    for name, column in columns.items():
        axes = getattr(column, "ndim", int(hasattr(column, "__len__")))
        if isinstance(column, str) or not axes:
            raise TypeError(f"Column {name!r} is a single value; for one row, pass [{column!r}].")
        if axes > 1 or isinstance(column, Mapping) or not hasattr(column, "__getitem__"):
            given = f"shape {tuple(column.shape)}" if axes > 1 else f"a {type(column).__name__}"
            raise TypeError(f"Column {name!r} must be a list or a flat array, got {given}.")
    if len({len(column) for column in columns.values()}) > 1:
        lengths = ", ".join(f"{name!r} has {len(column)}" for name, column in columns.items())
        raise ValueError(f"All columns must have the same number of rows, but {lengths}.")


def _to_arrow(values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if hasattr(values, "__dlpack__"):  # Arrow does not know JAX's and PyTorch's arrays
        values = np.asanyarray(values)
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
    return isinstance(value, float | np.floating) and bool(np.isnan(value))


def _read_stream(source: Any, wanted: Sequence[str], origin: Origin) -> Iterator[Chunk]:
    """Anything else that exports Arrow batches, such as a DuckDB relation."""
    with pa.RecordBatchReader.from_stream(source) as reader:
        positions = find_columns(wanted, reader.schema.names, "The table")
        parts = (pa.table([batch.column(i) for i in positions], list(wanted)) for batch in reader)
        yield from numbered(parts, origin)
