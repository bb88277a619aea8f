"""Finds a CSV file's header and separator, by looking for the wanted columns in its first lines."""

import codecs
import contextlib
import csv
import dataclasses
import gzip
import io
import itertools
import re
import zipfile
import zlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from jaxdl._util.text import listing
from jaxdl.data.reading.numbers import DOUBTFUL
from jaxdl.data.spelling import find_columns, fold
from jaxdl.data.tables import Table

_SEPARATORS = ",;\t|"
_HEAD_CHARACTERS = 1 << 17
_TITLE_LINES = 100
ENCODING_ADVICE = (
    "Save it as UTF-8, or name its encoding, as in jaxdl.data.Table(..., encoding='cp1252') or "
    "encoding='utf-16'."
)
ROW_NAMES_ADVICE = (
    "If each row starts with its name, as R writes, put a separator before the header."
)

Row = tuple[int, list[str]]  # its line and its cells


@dataclasses.dataclass(frozen=True, kw_only=True)
class CsvLayout:
    sep: str
    skip: int  # lines above the data
    header: list[str]  # empty if the caller names the columns
    positions: list[int]  # of the wanted columns
    named: int  # a row has at least this many fields,
    filled: int  # values in at most this many,
    width: int  # and at most this many in all: some programs end each row with a separator
    irregular: bool  # its line ends are mixed, or a line above the data is no record by itself
    doubtful_numbers: frozenset[str]


def is_utf8(table: Table) -> bool:
    return codecs.lookup(table.encoding or "utf-8").name in ("utf-8", "utf-8-sig")


@contextlib.contextmanager
def open_text(path: Path, table: Table, skip: int = 0) -> Iterator[IO[str]]:
    """The file's text below `skip` lines, unpacked, with every line ending in "\\n"."""
    try:
        with contextlib.ExitStack() as stack:
            raw: Any
            if path.suffix.lower() == ".zip":
                archive = stack.enter_context(zipfile.ZipFile(path))
                raw = archive.open(_only_member(archive, path))
            else:
                raw = gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # noqa: SIM115
            text = io.TextIOWrapper(raw, "utf-8-sig" if is_utf8(table) else table.encoding)
            _pass_over(stack.enter_context(text), skip)
            yield text
    except UnicodeError as error:
        encoding = table.encoding or "UTF-8"
        raise ValueError(f"{str(path)!r} is not {encoding} text. {ENCODING_ADVICE}") from error
    except (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise ValueError(f"Cannot unpack {str(path)!r}: {error}.") from error


def _pass_over(items: Iterator[Any], count: int) -> None:
    next(itertools.islice(items, count, count), None)


def _only_member(archive: zipfile.ZipFile, path: Path) -> str:
    names = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX/", name)]
    if len(names) != 1:
        raise ValueError(
            f"{str(path)!r} should hold one CSV file, but holds: {listing(names)}. Unpack it."
        )
    return names[0]


def find_layout(path: Path, wanted: Sequence[str], table: Table) -> CsvLayout:
    owner = f"The file {str(path)!r}"
    with open_text(path, table, table.skip) as file:
        head = file.readlines(_HEAD_CHARACTERS)
        mixed = isinstance(getattr(file, "newlines", None), tuple)
    if not any(line.strip() for line in head):
        below = f" below its first {table.skip} lines" if table.skip else ""
        raise ValueError(f"{owner} is empty{below}.")

    readings = {sep: _records(head[:_TITLE_LINES], sep) for sep in table.sep or _SEPARATORS}
    if table.names is None:
        sep, line = _find_header(readings, wanted)
        names, skip = readings[sep][line], line + 1 + table.skip_after_header
        advice = _header_advice(names, wanted)
    else:
        names, skip, advice = list(table.names), 0, ""
        sep = max(readings, key=lambda sep: sum(len(r) >= len(names) for r in readings[sep]))
        if [fold(cell) for cell in readings[sep][0]] == [fold(name) for name in names]:
            skip = 1 + table.skip_after_header  # it has a header after all
        elif table.skip_after_header:
            raise ValueError(
                f"{owner} has no header with the given names=, so skip_after_header= has no place "
                "to begin. Pass over its first lines with skip=."
            )
    positions = find_columns(wanted, names, owner, advice)

    sample = [row for row in _records(head, sep)[skip:] if any(row)]
    first = sample[0] if sample else []
    named = max(i for i, name in enumerate(names) if str(name).strip()) + 1
    width = len(names) if any(first[len(names) :]) else max(len(names), len(first))
    doubts = sep == ";" and table.decimal is None
    doubtful = [n for n, i in zip(wanted, positions, strict=True) if doubts and _doubt(sample, i)]
    lines_above, are_records = _lines_above(path, table, sep, skip)
    if width > len(names) and table.names is None and _may_be_row_names(sample, width):
        raise ValueError(
            f"{owner} is ambiguous: its rows have more fields than its header, and end in an empty "
            f"one. {ROW_NAMES_ADVICE} If each row only ends in a separator, put one after the "
            "header. Or name every field yourself, with jaxdl.data.Table(..., names=[...], "
            f"skip={lines_above})."
        )
    return CsvLayout(
        sep=sep,
        skip=lines_above,
        header=[name.strip() for name in names[:named]] if table.names is None else [],
        positions=positions,
        named=named,
        filled=len(names),
        width=width,
        irregular=mixed or not are_records,
        doubtful_numbers=frozenset(doubtful),
    )


def _reader(lines: Iterable[str], sep: str, *, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=sep, skipinitialspace=sep != " ", strict=strict)


def _records(lines: Sequence[str], sep: str) -> list[list[str]]:
    records: list[list[str]] = []
    with contextlib.suppress(csv.Error):  # an open quote, which DuckDB reports when it gets there
        records.extend(_reader(lines, sep))
    return records or [[]]


def _lines_above(path: Path, table: Table, sep: str, records: int) -> tuple[int, bool]:
    """How many lines `skip=` and then these records take, and whether each is a whole record."""
    with open_text(path, table, table.skip) as file, contextlib.suppress(csv.Error):
        reader = _reader(file, sep)
        _pass_over(reader, records)
    count = table.skip + reader.line_num
    with open_text(path, table) as file:
        try:
            whole = sum(1 for _ in _reader(itertools.islice(file, count), sep, strict=True))
        except csv.Error:
            return count, False
    return count, whole == count


def _find_header(readings: dict[str, list[list[str]]], wanted: Sequence[str]) -> tuple[str, int]:
    """The first line with the most wanted names. Of separators, the one that splits it most."""
    folded = {fold(name) for name in wanted}

    def merit(choice: tuple[str, int]) -> tuple[int, bool, int, int]:
        record = readings[choice[0]][choice[1]]
        return len(folded.intersection(map(fold, record))), bool(record), -choice[1], len(record)

    choices = [(sep, line) for sep, records in readings.items() for line in range(len(records))]
    # Nearly always the first line has them all, and folding the others is time lost.
    best = max((choice for choice in choices if choice[1] == 0), key=merit)
    return best if merit(best)[0] == len(folded) else max(choices, key=merit)


def _header_advice(names: Sequence[str], wanted: Sequence[str]) -> str:
    if set(map(fold, names)) & set(map(fold, wanted)):
        return ""
    return (
        " If the file has no header, name its columns with jaxdl.data.Table(..., names=[...]); "
        "sep= sets an unusual separator, and skip= passes over a long title."
    )


def _may_be_row_names(sample: list[list[str]], width: int) -> bool:
    """R's header has no field for the rows' names, which never repeat."""
    firsts = [row[0] for row in sample if len(row) == width]
    return len(set(firsts)) == len(firsts)


def _doubt(sample: list[list[str]], position: int) -> bool:
    """Files with semicolons often come from where a point groups thousands."""
    pointed = [
        cell.strip() for row in sample for cell in row[position : position + 1] if "." in cell
    ]
    return bool(pointed) and all(re.search(DOUBTFUL, cell) for cell in pointed)


def data_rows(path: Path, table: Table, layout: CsvLayout) -> Generator[Row, None, None]:
    """The rows as Python's reader sees them. It is slow, so only doubts and errors ask it.

    Unlike DuckDB, it takes a quote after any number of spaces or tabs to open a field.
    """
    with contextlib.suppress(csv.Error), open_text(path, table, layout.skip) as file:
        reader = _reader(file if layout.sep.isspace() else map(str.expandtabs, file), layout.sep)
        line = layout.skip + 1
        for record in reader:
            if record or layout.width == 1:
                yield line, record
            line = layout.skip + reader.line_num + 1


def locate(path: Path, table: Table, layout: CsvLayout, row: int) -> str:
    with contextlib.closing(data_rows(path, table, layout)) as rows:
        found = next(itertools.islice(rows, row, None), None)
    line = f" (line {found[0]})" if found else ""
    return f"data row {row + 1}{line} of {str(path)!r}"
