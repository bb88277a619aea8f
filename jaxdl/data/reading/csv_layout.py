"""Finds a CSV file's header and separator, by looking for the wanted columns in its first lines."""

import contextlib
import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, TYPE_CHECKING

from jaxdl.data.reading.numbers import DOUBTFUL
from jaxdl.data.reading.text_files import WORKBOOKS, TextFile
from jaxdl.data.spelling import find_columns, fold

if TYPE_CHECKING:
    import _csv

MOST_COLUMNS = 50_000
LONGEST_HEADER = 1 << 22  # characters
_SEPARATORS = ",;\t|"
_HEAD_CHARACTERS = 1 << 17
_TITLE_LINES = 100
ROW_NAMES_ADVICE = (
    "If each row starts with its name, as R writes, put a separator before the header."
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CsvLayout:
    sep: str
    above: int  # records between the lines of `skip=` and the data
    names: list[str]
    positions: list[int]  # of the wanted columns
    fields: range  # how many a row may have: some programs end each row with a separator
    usual: int  # how many the first has
    doubtful_numbers: frozenset[str]


def records(lines: Iterable[str], sep: str) -> "_csv.Reader":
    return csv.reader(lines, delimiter=sep, skipinitialspace=sep != " ")


def pass_over(text: IO[str], lines: int, above: int = 0, sep: str = ",") -> int:
    """Reads `lines` lines and then `above` records, and gives the number of all their lines."""
    reader = records(text, sep)
    for items, count in ((text, lines), (reader, above)):
        next(itertools.islice(items, count, count), None)
    return lines + reader.line_num


def find_layout(file: TextFile, wanted: Sequence[str]) -> CsvLayout:
    table, owner, head = file.table, f"The file {file}", _head(file)
    is_sheet = file.path.suffix.lower() in WORKBOOKS
    separators = table.sep or ("," if is_sheet else _SEPARATORS)
    readings = {sep: _whole_records(head[:_TITLE_LINES], sep) for sep in separators}
    if table.names is None:
        sep, line = _find_header(readings, wanted)
        names, above = readings[sep][line], line + 1 + table.skip_after_header
    else:
        names, above = list(map(str, table.names)), 0
        sep = max(readings, key=lambda sep: sum(len(r) >= len(names) for r in readings[sep]))
        if list(map(fold, readings[sep][0])) == list(map(fold, names)):
            above = 1 + table.skip_after_header  # it has a header after all
        elif table.skip_after_header:
            raise ValueError(
                f"{owner} has no header with the given names=, so skip_after_header= has no place "
                "to begin. Pass over its first lines with skip=."
            )
    if len(names) > MOST_COLUMNS:
        raise ValueError(
            f"{owner} has {len(names):,} columns, and at most {MOST_COLUMNS:,} are read. Save "
            "those that you need, or all as one column of vectors in Parquet."
        )
    advice = "" if table.names else _header_advice(names, wanted)
    advice += " Table(..., sheet=) reads another sheet than the first." * is_sheet
    positions = find_columns(wanted, names, owner, advice)

    sample = [row for row in _whole_records(head, sep)[above:] if any(row)]
    first = sample[0] if sample else []
    named = max((i for i, name in enumerate(names) if name.strip()), default=0) + 1
    width = len(names) if any(first[len(names) :]) else max(len(names), len(first))
    if width > len(names) and table.names is None and _may_be_row_names(sample, width):
        raise ValueError(
            f"{owner} is ambiguous: its rows have more fields than its header, and end in an empty "
            f"one. {ROW_NAMES_ADVICE} If each row only ends in a separator, put one after the "
            "header. Or name every field yourself, with jaxdl.data.Table(..., names=[...], "
            f"skip={table.skip + pass_over(io.StringIO(''.join(head), ''), 0, above, sep)})."
        )
    doubts = sep == ";" and table.decimal is None
    doubtful = [n for n, i in zip(wanted, positions, strict=True) if doubts and _doubt(sample, i)]
    return CsvLayout(
        sep=sep,
        above=above,
        names=names,
        positions=positions,
        fields=range(named, (width if width > 1 else MOST_COLUMNS) + 1),
        usual=len(first) if max(named, 2) <= len(first) <= width else width,
        doubtful_numbers=frozenset(doubtful),
    )


def _head(file: TextFile) -> list[str]:
    with file.open() as text:
        pass_over(text, file.table.skip)
        start = text.read(_HEAD_CHARACTERS)
        lines = io.StringIO(start + text.readline(LONGEST_HEADER), newline="").readlines()
    if lines and len(lines[-1]) >= LONGEST_HEADER:
        lines.pop()
        if not lines and file.table.names is None:
            raise ValueError(
                f"The first line of {file} is too long: a header may have {LONGEST_HEADER:,} "
                "characters. If it is not the header, pass over it with Table(..., skip=1)."
            )
    elif not any(line.strip() for line in lines):
        below = f" below its first {file.table.skip} lines" if file.table.skip else ""
        raise ValueError(f"The file {file} is empty{below}.")
    return lines


def _whole_records(lines: Sequence[str], sep: str) -> list[list[str]]:
    found: list[list[str]] = []
    with contextlib.suppress(csv.Error):  # a very long cell, which is no name
        found.extend(records(lines, sep))
    return found or [[]]


def _find_header(readings: dict[str, list[list[str]]], wanted: Sequence[str]) -> tuple[str, int]:
    """The first line with the most wanted names. Of separators, the one that splits it most."""
    folded = {fold(name) for name in wanted}

    def merit(choice: tuple[str, int]) -> tuple[int, bool, int, int]:
        record = readings[choice[0]][choice[1]]
        found = folded.intersection(map(fold, record[: MOST_COLUMNS + 1]))
        return len(found), bool(record), -choice[1], len(record)

    choices = [(sep, line) for sep, found in readings.items() for line in range(len(found))]
    # Nearly always the first line has them all, and folding the others is time lost.
    best = max((choice for choice in choices if choice[1] == 0), key=merit)
    return best if merit(best)[:2] == (len(folded), True) else max(choices, key=merit)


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


def locate(file: TextFile, layout: CsvLayout, row: int) -> str:
    """For a message. Arrow counts rows but not lines, so the file is read again."""

    def first_lines(text: IO[str]) -> Iterator[int]:
        above = pass_over(text, file.table.skip, layout.above, layout.sep)
        reader, line = records(text, layout.sep), 0
        for record in reader:
            if record or layout.usual == 1:
                yield above + line + 1
            line = reader.line_num

    line = None
    with contextlib.suppress(csv.Error), file.open() as text:
        line = next(itertools.islice(first_lines(text), row, None), None)
    return f"data row {row + 1}{f' (line {line})' if line else ''} of {file}"
