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
    names = metadata.schema.to_arrow_schema().names
    positions = find_columns(wanted, names, f"The file {owner}")
    origin = chunks.Origin(table, chunks.counted_from_zero(owner))
    # Columns go by their positions, so that no name of the user's enters the query.
    query = f"""
        SELECT {", ".join([*(f"c{i}" for i in positions), "file_row_number"])}
        FROM read_parquet($path, hive_partitioning = false)
            AS t({", ".join(f"c{i}" for i in range(len(names)))})
        WHERE file_row_number >= $start AND file_row_number < $stop
    """

    def read(start: int, stop: int) -> Iterator[chunks.Chunk]:
        try:
            for part in db.rows(query, path, start=start, stop=stop):
                *columns, rows = part.columns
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
