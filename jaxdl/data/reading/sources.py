"""Any table, as blocks that can be read one by one."""

import dataclasses
import functools
import glob
import itertools
import re
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from jaxdl._util.files import local_path
from jaxdl.data.reading import csv_files, frames, json_lines, spark_frames, typed_files
from jaxdl.data.reading.chunks import Block, Chunk, Origin, counted_from_zero
from jaxdl.data.reading.text_files import PACKINGS, WORKBOOKS, TextFile
from jaxdl.data.reading.typed_files import Feather, Parquet
from jaxdl.data.spelling import fold
from jaxdl.data.tables import Table, is_spark, paths_of

_TYPED: dict[str, type[Parquet | Feather]] = {
    **dict.fromkeys((".parquet", ".pq", ".parq"), Parquet),
    **dict.fromkeys((".feather", ".arrow", ".ipc"), Feather),
}
_TEXT = {
    **dict.fromkeys((".csv", ".tsv", *WORKBOOKS), csv_files),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), json_lines),
}
_FORMATS = "CSV, Parquet, Feather, JSON Lines or .xlsx"
_NOT_READ = (".xls", ".xlsb", ".ods", ".orc", ".avro", ".arrows", ".pkl", ".7z")
_TABLE_LOGS = ("_delta_log", ".hoodie")
_NO_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"
_WILDCARD = re.compile(r"[*?[]")


def blocks(table: Table, wanted: Sequence[str], owner: str = "the table") -> list[Block]:
    """In the table's order. A column that any file lacks is reported before a row is read."""
    if paths := paths_of(table.source):
        files = (file for path in paths for file in _files(path))
        return [block for file in files for block in _file_blocks(*file, wanted, table)]
    return frames.blocks(table.source, wanted, Origin(table, counted_from_zero(owner)))


def chunks(table: Table, wanted: Sequence[str]) -> Iterator[Chunk]:
    """All rows, in order. Of a Spark DataFrame, the wanted columns are fetched."""
    if is_spark(table.source):
        fetched = spark_frames.select(table, wanted).toArrow().rename_columns(list(wanted))
        table = dataclasses.replace(table, source=fetched)
    return (chunk for block in blocks(table, wanted) for chunk in block.read())


def names(table: Table, known: Sequence[str]) -> list[str]:
    """All columns, by the first file if there are several. `known` ones help to find a header."""
    if not (paths := paths_of(table.source)):
        return list(map(str, frames.names(table.source)))
    path, partition = _files(paths[0])[0]
    stored = [name for name in known if fold(name) not in map(fold, partition)]
    if kind := _typed(path):
        found = kind(path).names
    else:
        found = _TEXT.get(_suffix(path), csv_files).names(TextFile(path, table), stored)
    return [name for name in found if fold(name) not in map(fold, partition)] + list(partition)


def _files(name: str) -> list[tuple[Path, dict[str, str]]]:
    """Each file with the columns that its folders give it, as in `day=3/part-0.parquet`."""
    root = local_path(name)
    if root.is_file():
        return [(root, {})]
    matches = [root] if name and root.is_dir() else []
    if not matches and _WILDCARD.search(name):
        pattern = Path(name).expanduser()
        matches = [Path(found).absolute() for found in glob.glob(str(pattern), recursive=True)]
        fixed = itertools.takewhile(lambda part: not _WILDCARD.search(part), pattern.parts)
        root = Path(*fixed).absolute()
    if not matches:
        raise FileNotFoundError(f"There is no file or folder {name!r}.")
    found = []
    for path in sorted({p for match in matches for p in (match, *match.rglob("*"))} - {root}):
        parts = path.relative_to(root).parts
        hidden = any(
            re.match(r"\.|~\$|_[^=]*$|readme(\.md|\.txt)?$", p, re.IGNORECASE) for p in parts
        )
        if path.name in _TABLE_LOGS or (root / _TABLE_LOGS[0]).exists():
            raise ValueError(
                f"{str(path.parent)!r} is a Delta Lake or Hudi table, whose files also hold rows "
                "that were deleted or replaced. Load it with its own library, or with Spark."
            )
        if not hidden and path.is_symlink() and not path.is_file() and path not in matches:
            raise ValueError(
                f"The folder {name!r} holds {str(Path(*parts))!r}, a link that does not lead to a "
                "file. Move it away, or pass a list of the files and folders to read."
            )
        if hidden or not path.is_file() or not path.stat().st_size:
            continue
        if _suffix(path) not in _TYPED | _TEXT and path not in matches:
            raise ValueError(
                f"The folder {name!r} holds {str(Path(*parts))!r}, which is not named as "
                f"{_FORMATS}. Move it away, or pass a pattern or a list of the files to read."
            )
        pairs = (part.split("=", 1) for part in parts[:-1] if "=" in part)
        found.append((path, {key: urllib.parse.unquote(value) for key, value in pairs}))
    if not found:
        raise ValueError(f"{name!r} holds no file of {_FORMATS}.")
    return found


def _suffix(path: Path) -> str:
    """That of the format, as ".csv" in "a.CSV.gz"."""
    return (path.with_suffix("") if path.suffix.lower() in PACKINGS else path).suffix.lower()


def _typed(path: Path) -> type[Parquet | Feather] | None:
    if path.suffix.lower() in _NOT_READ:
        raise ValueError(
            f"{str(path)!r} is not {_FORMATS}. Save it as one, or load it with pandas."
        )
    with path.open("rb") as file:
        return Parquet if file.read(4) == b"PAR1" else _TYPED.get(path.suffix.lower())


def _file_blocks(
    path: Path, partition: dict[str, str], wanted: Sequence[str], table: Table
) -> list[Block]:
    given = {fold(key): value for key, value in partition.items()}
    constants = {name: given[fold(name)] for name in wanted if fold(name) in given}
    stored = [name for name in wanted if name not in constants]
    if kind := _typed(path):
        found = typed_files.blocks(kind, path, stored, table)
    else:
        found = _TEXT.get(_suffix(path), csv_files).blocks(TextFile(path, table), stored)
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
