"""Parquet files, whose row groups can be read in any order."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from jaxdl.data.reading import chunks
from jaxdl.data.reading.database import Database, ReadError
from jaxdl.data.spelling import find_columns
from jaxdl.data.tables import Table

_FEWEST_ROWS = 8_192  # a query has a fixed cost, so smaller row groups are read together


def blocks(path: Path, wanted: Sequence[str], table: Table, db: Database) -> list[chunks.Block]:
    owner = repr(str(path))
    try:
        with path.open("rb") as file:
            metadata = pq.read_metadata(file)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{owner} is not a whole Parquet file: {error}") from error
    schema = metadata.schema.to_arrow_schema()
    positions = find_columns(wanted, schema.names, f"The file {owner}")
    lost = _lost_types(metadata, schema)
    origin = chunks.Origin(table, chunks.counted_from_zero(owner))
    # Columns go by their positions, so that no name of the user's enters the query.
    query = f"""
        SELECT {", ".join([*(f"c{i}" for i in positions), "file_row_number"])}
        FROM read_parquet($path, hive_partitioning = false)
            AS t({", ".join(f"c{i}" for i in range(len(schema)))})
        WHERE file_row_number >= $start AND file_row_number < $stop
    """

    def read(start: int, stop: int) -> Iterator[chunks.Chunk]:
        try:
            for part in db.rows(query, path, start=start, stop=stop):
                *columns, rows = part.columns
                columns = [
                    column.cast(lost[i]) if i in lost else column
                    for i, column in zip(positions, columns, strict=True)
                ]
                yield chunks.Chunk(pa.table(columns, list(wanted)), rows.to_numpy(), origin)
        except ReadError as error:
            raise ValueError(f"Cannot read {owner}: {error}") from error

    found, start, stop = [], 0, 0
    for group in range(metadata.num_row_groups):
        stop += metadata.row_group(group).num_rows
        if stop - start >= _FEWEST_ROWS or start < stop == metadata.num_rows:
            found.append(chunks.Block(stop - start, functools.partial(read, start, stop)))
            start = stop
    return found


def _lost_types(metadata: pq.FileMetaData, schema: pa.Schema) -> dict[int, pa.DataType]:
    """By position, the types that DuckDB does not see.

    It gives a duration as a bare count of some unit, and Spark's timestamps without their zone.
    """
    lost = {i: kind for i, kind in enumerate(schema.types) if pa.types.is_duration(kind)}
    if b"org.apache.spark.version" in (metadata.metadata or {}):
        moments = {column.path for column in metadata.schema if column.physical_type == "INT96"}
        utc = pa.timestamp("us", "UTC")
        lost |= {i: utc for i, name in enumerate(schema.names) if name in moments}
    return lost
