"""Tables that are not files: pandas, Polars, Arrow, dicts of columns and lists of dicts."""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
import pyarrow as pa

from jaxdl.data.reading.chunks import CHUNK_ROWS, Block, Chunk, Origin, numbered
from jaxdl.data.spelling import cells_of, find_columns
from jaxdl.data.tables import is_instance, is_one_value, is_spark

if TYPE_CHECKING:
    import polars as pl


def names(source: Any) -> Sequence[Hashable]:
    """A named pandas index is a column too, as in the files that pandas saves."""
    if is_instance(source, "pandas", "DataFrame"):
        taken = {None, *source.columns}
        return [*source.columns, *(name for name in source.index.names if name not in taken)]
    if _is_polars(source):
        return source.collect_schema().names()
    if is_spark(source):
        return source.columns
    if isinstance(source, Mapping | list | tuple):
        return list(source if isinstance(source, Mapping) else source[0])
    if isinstance(source, pa.RecordBatchReader):
        raise TypeError("A RecordBatchReader can be read only once; pass its .read_all().")
    with pa.RecordBatchReader.from_stream(source) as reader:
        return reader.schema.names


def blocks(source: Any, wanted: Sequence[str], origin: Origin) -> list[Block]:
    known = names(source)
    positions = find_columns(wanted, known, "The table")
    if isinstance(source, pa.Table | pa.RecordBatch):
        return _in_blocks(pa.table(source).select(positions), wanted, origin)
    if _is_polars(source):
        return _in_blocks(_from_polars(source, positions), wanted, origin)
    if is_instance(source, "pandas", "DataFrame"):
        width, level = len(source.columns), source.index.get_level_values
        columns = [(source.iloc[:, i] if i < width else level(known[i])).array for i in positions]
    elif isinstance(source, Mapping):
        columns = [source[known[position]] for position in positions]
        if any(map(is_one_value, columns)):  # one row
            columns = [[cell] for cell in columns]
        _check_shapes(dict(zip(wanted, columns, strict=True)))
    elif isinstance(source, list | tuple):
        columns = list(zip(*cells_of(source, tuple(wanted)), strict=True))
    else:
        return [Block(1, functools.partial(_read_stream, source, positions, wanted, origin))]
    return _in_blocks(columns, wanted, origin)


def _in_blocks(
    columns: pa.Table | list[Sequence[object]], wanted: Sequence[str], origin: Origin
) -> list[Block]:
    def read(start: int) -> Iterator[Chunk]:
        own = slice(start, start + CHUNK_ROWS)
        if isinstance(columns, pa.Table):
            return numbered([columns[own]], wanted, origin, start)
        part = pa.table([to_arrow(column[own]) for column in columns], list(wanted))
        return numbered([part], wanted, origin, start)

    rows = len(columns[0])
    return [
        Block(min(CHUNK_ROWS, rows - start), functools.partial(read, start))
        for start in range(0, rows, CHUNK_ROWS)
    ]


def _is_polars(source: object) -> TypeGuard["pl.DataFrame | pl.LazyFrame"]:
    return is_instance(source, "polars", "DataFrame") or is_instance(source, "polars", "LazyFrame")


def _from_polars(frame: "pl.DataFrame | pl.LazyFrame", positions: Sequence[int]) -> pa.Table:
    import polars as pl

    kinds = frame.collect_schema().dtypes()
    chosen = [
        # Arrow has no integers of 128 bits.
        (pl.nth(i).cast(pl.String) if "Int128" in str(kinds[i]) else pl.nth(i)).alias(str(i))
        for i in positions
    ]
    return frame.lazy().select(chosen).collect().to_arrow()


def _check_shapes(columns: Mapping[str, Any]) -> None:
    for name, column in columns.items():
        axes = getattr(column, "ndim", 1)
        if axes > 2 or isinstance(column, Mapping) or not hasattr(column, "__getitem__"):
            given = f"shape {tuple(column.shape)}" if axes > 2 else f"a {type(column).__name__}"
            raise TypeError(
                f"Column {name!r} must be a list, or an array of values or vectors, got {given}."
            )
    if len({len(column) for column in columns.values()}) > 1:
        lengths = ", ".join(f"{name!r} has {len(column)}" for name, column in columns.items())
        raise ValueError(f"All columns must have the same number of rows, but {lengths}.")


def to_arrow(values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if hasattr(values, "__dlpack__"):  # Arrow does not know JAX's and PyTorch's arrays
        values = np.asanyarray(values)
    if getattr(values, "ndim", 1) == 2:
        flat = to_arrow(np.asanyarray(values).ravel())
        return pa.FixedSizeListArray.from_arrays(flat, values.shape[1])
    with contextlib.suppress(pa.ArrowException, OverflowError, TypeError):
        array = pa.array(values, from_pandas=True)
        are_objects = getattr(getattr(values, "dtype", None), "kind", "O") == "O"
        if not (
            are_objects and (pa.types.is_date(array.type) or pa.types.is_timestamp(array.type))
        ):
            return array
    # Text holds exactly what one Arrow type cannot: objects of several types, integers beyond 64
    # bits, and times that differ from the first in having a clock or a zone.
    return pa.array(list(map(_as_text, values)), pa.string())


def _as_text(value: object) -> str | None:
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    if hasattr(value, "toArray") or getattr(value, "ndim", 0) > 0:  # the first is Spark's vector
        value = np.asarray(value.toArray() if hasattr(value, "toArray") else value).tolist()
    return None if isinstance(value, float | np.floating) and np.isnan(value) else str(value)


def _read_stream(
    source: object, positions: list[int], wanted: Sequence[str], origin: Origin
) -> Iterator[Chunk]:
    """Anything else that exports Arrow batches, such as a DuckDB relation."""
    with pa.RecordBatchReader.from_stream(source) as reader:
        yield from numbered((pa.table(batch.select(positions)) for batch in reader), wanted, origin)
