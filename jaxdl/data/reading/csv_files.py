"""CSV files. Every cell is read as text: what it means is for its encoder to say."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxdl.data.batching import prefetch
from jaxdl.data.reading import csv_layout
from jaxdl.data.reading.cells import flags
from jaxdl.data.reading.chunks import Block, Chunk, Origin, evened
from jaxdl.data.reading.csv_layout import CsvLayout
from jaxdl.data.reading.csv_quotes import QuotingError, whole_rows
from jaxdl.data.reading.text_files import TextFile

_BLOCK = 1 << 20  # characters that are read at once; more if there are many columns
_BLOCK_PER_COLUMN = 1 << 10
_TEXT = pa.large_string()
_TOTALS = re.compile(r"((grand|sub) ?)?(totals?|sum)\s*:?", re.IGNORECASE)
_LONG, _SHORT, _HEADER_AGAIN, _PADDED_QUOTE = range(1, 5)
_PROBLEMS = {
    _LONG: "has more fields than there are columns. Put quotes around a value that holds the "
    "separator, such as a number with a comma, and at most one space before them. "
    + csv_layout.ROW_NAMES_ADVICE,
    _SHORT: "has fewer fields than there are columns. If it is not data, leave it out with "
    "jaxdl.data.Table(..., skip=), skip_after_header= or skip_footer=.",
    _HEADER_AGAIN: "repeats the header, as in files that were joined. Remove it, or pass the files "
    "as a list. If it is data, read the file with jaxdl.data.Table(..., names=[...]).",
    _PADDED_QUOTE: "has a quote after a tab or several spaces, which may open the field or belong "
    "to its value. Leave at most one space before it.",
}


def names(file: TextFile, wanted: Sequence[str]) -> list[str]:
    return csv_layout.find_layout(file, wanted).names


def blocks(file: TextFile, wanted: Sequence[str]) -> list[Block]:
    layout = csv_layout.find_layout(file, wanted)
    option = "skip_after_header" if file.table.names is None else "skip"
    origin = Origin(
        file.table,
        functools.partial(csv_layout.locate, file, layout),
        f" If this row is not data, but units or names, pass over it with {option}=.",
        layout.doubtful_numbers,
    )

    def read() -> Iterator[Chunk]:
        parts = evened(_parts(file, layout))
        filled = (p.filter(p["first"].is_valid()) if p["first"].null_count else p for p in parts)
        for part in _without_footer(filled, origin):
            if (problems := part["problem"].to_numpy()).any():
                row = part.slice(np.flatnonzero(problems)[0], 1).to_pylist()[0]
                raise ValueError(
                    f"The row that starts with {row['first'][:60]!r}, "
                    f"{origin.locate(row['row'])}, {_PROBLEMS[row['problem']]}"
                )
            columns = pa.table(part.columns[: len(wanted)], list(wanted))
            yield Chunk(columns, part["row"].to_numpy(), origin)

    return [Block(file.path.stat().st_size, read)]


def _parts(file: TextFile, layout: CsvLayout) -> Iterator[pa.Table]:
    """The wanted columns, each row's first cell that is not blank, its problem and its number."""
    size, count = max(_BLOCK, _BLOCK_PER_COLUMN * layout.usual), 0
    with file.open() as text:
        csv_layout.pass_over(text, file.table.skip, layout.above, layout.sep)
        try:
            with contextlib.closing(prefetch(whole_rows(text, layout.sep, size))) as ahead:
                for block in ahead:
                    part = _rows(block, layout, has_header=file.table.names is None)
                    yield part.append_column("row", [np.arange(count, count + len(part))])
                    count += len(part)
        except QuotingError as error:
            row = count + len(_rows(error.before, layout, has_header=False)) - 1
            place = csv_layout.locate(file, layout, row)
            raise ValueError(f"In {place}, {error.problem}") from None


def _rows(text: str, layout: CsvLayout, *, has_header: bool) -> pa.Table:
    """Arrow takes rows of one width at a time, so those of others are read after the usual ones."""
    cells, others = _parse(text, layout.sep, layout.usual)
    parts = [_checked(cells, text, layout, has_header)]
    if not others:
        return parts[0]
    others.sort(key=lambda row: row.actual_columns)
    for width in sorted({row.actual_columns for row in others}):
        own = "".join(row.text + "\n" for row in others if row.actual_columns == width)
        parts.append(_checked(_parse(own, layout.sep, width)[0], own, layout, has_header))
    places = [row.number - 2 for row in others]
    usual = np.delete(np.arange(len(cells) + len(others)), places)
    return pa.concat_tables(parts).take(np.argsort(np.concatenate([usual, places])))


def _parse(text: str, sep: str, width: int) -> tuple[pa.Table, list[pyarrow.csv.InvalidRow]]:
    """The rows of `width` fields, and the others. Of one field, an empty line is a row."""
    others: list[pyarrow.csv.InvalidRow] = []

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        others.append(row)
        return "skip"

    mark = sep if sep.isascii() else "\x1f"  # Arrow's separator is one byte
    # A first row of our own, or Arrow would drop a byte order mark and refuse an empty text.
    data = f'""{mark * (width - 1)}\n{text.replace(sep, mark)}'.encode()
    columns = list(map(str, range(width)))
    cells = pyarrow.csv.read_csv(
        pa.py_buffer(data),
        pyarrow.csv.ReadOptions(column_names=columns, block_size=len(data), use_threads=False),
        pyarrow.csv.ParseOptions(
            delimiter=mark,
            newlines_in_values=True,
            ignore_empty_lines=width > 1,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(columns, _TEXT), check_utf8=False),
    )[1:]
    if mark != sep:
        cells = pa.table([pc.replace_substring(c, mark, sep) for c in cells.columns], columns)
    return cells, others


def _checked(cells: pa.Table, text: str, layout: CsvLayout, has_header: bool) -> pa.Table:
    width, problems = cells.num_columns, np.zeros(len(cells), np.int8)
    wanted = [cells.column(min(position, width - 1)) for position in layout.positions]
    if '"' in text and ((layout.sep != "\t" and "\t" in text) or '  "' in text):
        for column in wanted:
            for row in np.flatnonzero(flags(pc.match_substring_regex(column, '^[ \t]+"'))):
                if '"{}"'.format(column[row].as_py().replace('"', '""')) not in text:
                    problems[row] = _PADDED_QUOTE
    header = [name.strip() for name in layout.names[: layout.fields.start]]
    # A row of data may well equal a lone name, or a header such as 0,1.
    if has_header and 1 < len(header) <= width and any(map(str.isalpha, "".join(header))):
        same = np.ones(len(cells), bool)
        for i in reversed(range(len(header))):
            same &= flags(pc.equal(pc.utf8_trim(cells[i], " \ufeff"), header[i]))
            if not same.any():
                break
        problems[same] = _HEADER_AGAIN
    if width not in layout.fields:
        problems[:] = _SHORT if width < layout.fields.start else _LONG
    for spare in range(len(layout.names), width):
        problems[flags(_filled(cells[spare]).is_valid())] = _LONG

    first = cells[0] if layout.usual == 1 else _filled(cells[0])
    for i in range(1, width):
        if not first.null_count:
            break
        first = pc.coalesce(first, _filled(cells[i]))
    return pa.table([*wanted, first, problems], [*map(str, range(len(wanted))), "first", "problem"])


def _filled(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Trimmed, and null where blank."""
    cells = pc.utf8_trim(cells, " \u00a0\u3000")
    lengths = pc.binary_length(cells)
    return cells if pc.min(lengths).as_py() else pc.if_else(pc.equal(lengths, 0), None, cells)


def _without_footer(parts: Iterator[pa.Table], origin: Origin) -> Iterator[pa.Table]:
    """Holds parts back until it is known that the footer is not in them."""
    footer = origin.table.skip_footer
    held: list[pa.Table] = []
    for part in filter(len, parts):
        held.append(part)
        while sum(map(len, held[1:])) >= max(footer or 0, 1):
            yield held.pop(0)
    if not held:
        return
    rest = pa.concat_tables(held)
    label = rest["first"][-1].as_py().strip()
    if footer is None and _TOTALS.fullmatch(label):
        raise ValueError(
            f"The last row, {origin.locate(rest['row'][-1].as_py())}, starts with {label!r} and "
            "looks like totals. Leave it out with jaxdl.data.Table(..., skip_footer=1), or keep it "
            "with skip_footer=0."
        )
    if len(rest) > (footer or 0):
        yield rest[: len(rest) - (footer or 0)]
