"""Any table, as blocks that can be read one by one."""

import dataclasses
import functools
import re
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from jaxdl._util.files import local_path
from jaxdl.data.reading import csv_files, frames, parquet, spark_frames
from jaxdl.data.reading.chunks import Block, Chunk, Origin, counted_from_zero
from jaxdl.data.reading.database import Database
from jaxdl.data.spelling import fold
from jaxdl.data.tables import Table, is_spark, paths_of

_PARQUET = (".parquet", ".pq", ".parq")
_CSV = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".csv.zip")
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".json", ".jsonl", ".feather", ".arrow", ".orc")
_OTHER_PACKINGS = (".bz2", ".xz", ".zst", ".7z")
_TABLE_LOGS = ("_delta_log", ".hoodie")
_NO_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"


def blocks(table: Table, wanted: Sequence[str], owner: str = "the table") -> list[Block]:
    """In the table's order. A column that any file lacks is reported before a row is read."""
    if paths := paths_of(table.source):
        db = Database()
        return [
            block
            for path in paths
            for file, partition in _files(path)
            for block in _file_blocks(file, partition, wanted, table, db)
        ]
    return frames.blocks(table.source, wanted, Origin(table, counted_from_zero(owner)))


def chunks(table: Table, wanted: Sequence[str]) -> Iterator[Chunk]:
    """All rows, in order. Of a Spark DataFrame, the wanted columns are fetched."""
    if is_spark(table.source):
        fetched = spark_frames.select(table.source, wanted).toArrow().rename_columns(list(wanted))
        table = dataclasses.replace(table, source=fetched)
    return (chunk for block in blocks(table, wanted) for chunk in block.read())


def _files(name: str) -> list[tuple[Path, dict[str, str]]]:
    """Each file with the columns that its folders give it, as in `day=3/part-0.parquet`."""
    root = local_path(name)
    if root.is_file():
        return [(root, {})]
    if not name or not root.is_dir():
        advice = " For a pattern, pass sorted(glob.glob(pattern))." if "*" in name else ""
        raise FileNotFoundError(f"There is no file or folder {name!r}.{advice}")
    found = []
    for path in sorted(root.rglob("*")):
        parts = path.relative_to(root).parts
        hidden = any(re.match(r"\.|_[^=]*$|readme(\.md|\.txt)?$", p, re.IGNORECASE) for p in parts)
        if path.name in _TABLE_LOGS:
            raise ValueError(
                f"{str(path.parent)!r} is a Delta Lake or Hudi table, whose files also hold rows "
                "that were deleted or replaced. Load it with its own library, or with Spark."
            )
        if not hidden and path.is_symlink() and not path.is_file():
            raise ValueError(
                f"The folder {name!r} holds {str(Path(*parts))!r}, a link that does not lead to a "
                "file. Move it away, or pass a list of the files and folders to read."
            )
        if hidden or not path.is_file() or not path.stat().st_size:
            continue
        if not path.name.lower().endswith(_PARQUET + _CSV):
            raise ValueError(
                f"The folder {name!r} holds {str(Path(*parts))!r}, which is not named as CSV or "
                "Parquet. Move it away, or pass a list of the files to read."
            )
        pairs = (part.split("=", 1) for part in parts[:-1] if "=" in part)
        found.append((path, {fold(key): urllib.parse.unquote(value) for key, value in pairs}))
    if not found:
        raise ValueError(f"The folder {name!r} holds no CSV or Parquet file.")
    return found


def _file_blocks(
    path: Path, partition: dict[str, str], wanted: Sequence[str], table: Table, db: Database
) -> list[Block]:
    if path.suffix.lower() in _OTHER_FORMATS:
        raise ValueError(
            f"{str(path)!r} is not CSV or Parquet. Save it as one, or load it with pandas."
        )
    if path.suffix.lower() in _OTHER_PACKINGS:
        raise ValueError(f"Unpack {str(path)!r} first: only .gz and .zip are read as they are.")
    with path.open("rb") as file:
        is_parquet = file.read(4) == b"PAR1" or path.suffix.lower() in _PARQUET
    constants = {name: partition[fold(name)] for name in wanted if fold(name) in partition}
    stored = [name for name in wanted if name not in constants]
    found = (parquet if is_parquet else csv_files).blocks(path, stored, table, db)
    if not constants:
        return found
    return [
        dataclasses.replace(block, read=functools.partial(_with_constants, block.read, constants))
        for block in found
    ]


def _with_constants(read: Callable[[], Iterator[Chunk]], values: dict[str, str]) -> Iterator[Chunk]:
    for chunk in read():
        columns = dict(zip(chunk.columns.column_names, chunk.columns.columns, strict=True))
        for name, value in values.items():
            columns[name] = pa.repeat("" if value == _NO_PARTITION_VALUE else value, len(chunk))
        yield Chunk(pa.table(columns), chunk.rows, chunk.origin)
