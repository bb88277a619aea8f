"""Parquet and Feather files, whose row groups can be read in any order."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from jaxdl.data.reading import chunks
from jaxdl.data.spelling import find_columns
from jaxdl.data.tables import Table

_FEWEST_ROWS = 8_192  # opening has a fixed cost, so smaller row groups are read together
_LOGICAL_TYPES = {"UUID": pa.uuid(), "ENUM": pa.string(), "JSON": pa.string()}


@contextlib.contextmanager
def _blaming(path: Path, problem: str) -> Iterator[None]:
    try:
        yield
    except pa.ArrowNotImplementedError as error:
        raise ValueError(
            f"Arrow does not know a type in {str(path)!r}: {error}. Load it with the library that "
            "wrote it, as in polars.scan_parquet(path), and pass that."
        ) from error
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{problem.format(repr(str(path)))}: {error}") from error


class Parquet:
    def __init__(self, path: Path) -> None:
        with _blaming(path, "{} is not a whole Parquet file"), path.open("rb") as file:
            self._path, self._metadata = path, pq.read_metadata(file)
        groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
        self.names = self._metadata.schema.to_arrow_schema().names
        self.group_rows = [group.num_rows for group in groups]

    def read(self, groups: range, positions: list[int]) -> Iterator[pa.Table]:
        names = [self.names[position] for position in positions]
        options = {"pre_buffer": False, "buffer_size": 1 << 20, "coerce_int96_timestamp_unit": "us"}
        with pa.OSFile(str(self._path)) as file:
            reader = pq.ParquetFile(file, metadata=self._metadata, **options)
            for batch in reader.iter_batches(chunks.CHUNK_ROWS, groups, names, use_threads=False):
                part = pa.Table.from_batches([batch]).select(names)
                for i, name in enumerate(names):
                    if name in self._lost_types:
                        part = part.set_column(i, name, part[i].cast(self._lost_types[name]))
                yield part

    @functools.cached_property
    def _lost_types(self) -> dict[str, pa.DataType]:
        """Those that Arrow reads as bytes, and Spark's timestamps, which it reads with no zone."""
        kinds = _LOGICAL_TYPES.copy()
        if b"org.apache.spark.version" in (self._metadata.metadata or {}):
            kinds["INT96"] = pa.timestamp("us", "UTC")
        return {
            column.path: kinds[kind]
            for column in self._metadata.schema
            for kind in kinds.keys() & {column.logical_type.type, column.physical_type}
        }


class Feather:
    def __init__(self, path: Path) -> None:
        self._path = path
        with _blaming(path, "{} is not a whole Feather file"), self._open([0]) as first:
            self.group_rows = [len(first.get_batch(i)) for i in range(first.num_record_batches)]
        with self._open([]) as whole:
            self.names = whole.schema.names

    @contextlib.contextmanager
    def _open(self, positions: list[int]) -> Iterator[pa.ipc.RecordBatchFileReader]:
        with pa.OSFile(str(self._path)) as file:
            yield pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(included_fields=positions))

    def read(self, groups: range, positions: list[int]) -> Iterator[pa.Table]:
        names = [self.names[position] for position in positions]
        with self._open(sorted(positions)) as reader:
            for group in groups:
                yield pa.Table.from_batches([reader.get_batch(group)]).select(names)


def blocks(
    kind: Callable[[Path], Parquet | Feather], path: Path, wanted: Sequence[str], table: Table
) -> list[chunks.Block]:
    file, owner = kind(path), repr(str(path))
    wanted = wanted or file.names[:1]  # with no column, Arrow would give no rows
    positions = find_columns(wanted, file.names, f"The file {owner}")
    origin = chunks.Origin(table, chunks.counted_from_zero(owner))

    def read(groups: range, start: int) -> Iterator[chunks.Chunk]:
        with _blaming(path, "Cannot read {}"):
            yield from chunks.numbered(file.read(groups, positions), wanted, origin, start)

    found, first, start, stop, total = [], 0, 0, 0, sum(file.group_rows)
    for after, rows in enumerate(file.group_rows, start=1):
        stop += rows
        if stop - start >= _FEWEST_ROWS or start < stop == total:
            found.append(
                chunks.Block(stop - start, functools.partial(read, range(first, after), start))
            )
            first, start = after, stop
    return found
