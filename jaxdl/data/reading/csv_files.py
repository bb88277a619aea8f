"""CSV files. Every cell is read as text: what it means is for its encoder to say."""

import contextlib
import functools
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdl.data.reading import csv_layout
from jaxdl.data.reading.cells import flags
from jaxdl.data.reading.chunks import Block, Chunk, Origin
from jaxdl.data.reading.csv_layout import CsvLayout
from jaxdl.data.reading.database import Database, ReadError
from jaxdl.data.tables import Table

_TOTALS = re.compile(r"((grand|sub) ?)?(totals?|sum)\s*:?", re.IGNORECASE)
_TOO_MANY = (
    "has more fields than there are columns. Put quotes around a value that holds the separator, "
    "such as a number with a comma, and at most one space before them. "
    + csv_layout.ROW_NAMES_ADVICE
)
_TOO_FEW = (
    "has fewer fields than there are columns, or a quote that is never closed. If it is not data, "
    "leave it out with jaxdl.data.Table(..., skip=), skip_after_header= or skip_footer=."
)
_HEADER_AGAIN = (
    "repeats the header, as in files that were joined. Remove it, or pass the files as a list. If "
    "it is data, read the file with jaxdl.data.Table(..., names=[...])."
)
_PROBLEMS = {"long": _TOO_MANY, "short": _TOO_FEW, "header_again": _HEADER_AGAIN}
_PADDED_QUOTE = '^[ \t]+"'


def blocks(path: Path, wanted: Sequence[str], table: Table, db: Database) -> list[Block]:
    layout = csv_layout.find_layout(path, wanted, table)
    option = "skip_after_header" if table.names is None else "skip"
    origin = Origin(
        table,
        functools.partial(csv_layout.locate, path, table, layout),
        f" If this row is not data, but units or names, pass over it with {option}=.",
        layout.doubtful_numbers,
    )

    def read() -> Iterator[Chunk]:
        try:
            with (
                _readable(path, table, layout) as readable,
                contextlib.closing(csv_layout.data_rows(path, table, layout)) as reread,
            ):
                records = enumerate(cells for _, cells in reread)
                for part in _without_footer(_rows(readable, layout, db), origin):
                    _check_quotes(part, records, layout, origin)
                    _check_rows(part, origin)
                    columns = pa.table(part.columns[: len(wanted)], list(wanted))
                    yield Chunk(columns, part["row"].to_numpy(), origin)
        except ReadError as error:
            raise ValueError(f"Cannot read {str(path)!r}: {_explain(str(error))}") from error

    return [Block(path.stat().st_size, read)]


def _readable(
    path: Path, table: Table, layout: CsvLayout
) -> contextlib.AbstractContextManager[Path]:
    """The file, or a copy in the form that DuckDB reads: UTF-8 with one kind of line end.

    DuckDB skips records and not lines, so a stray quote in a title would swallow rows of data.
    """
    if csv_layout.is_utf8(table) and not layout.irregular and path.suffix.lower() != ".zip":
        return contextlib.nullcontext(path)
    return _plain_copy(path, table, blanked=layout.skip)


@contextlib.contextmanager
def _plain_copy(path: Path, table: Table, blanked: int = 0) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="jaxdl-") as folder:
        copy = Path(folder, "rows.csv")
        with (
            csv_layout.open_text(path, table, blanked) as text,
            copy.open("w", encoding="utf-8") as out,
        ):
            out.write("-\n" * blanked)  # so that DuckDB's errors give the original's line numbers
            shutil.copyfileobj(text, out)
        yield copy


def _rows(path: Path, layout: CsvLayout, db: Database) -> Iterator[pa.Table]:
    """The rows that are not blank: the wanted columns, then what the checks need."""
    # In a file of one column an empty line is a row with no value. In others, fields that are
    # absent come as NULL and empty ones as '', and one more column catches a row that is too long.
    lone = layout.width == 1
    names = [f"c{i}" for i in range(layout.width + (not lone))]
    cells = ", ".join([f"nullif(trim({name}), '')" for name in names] + ["''"] * lone)
    # Trimming is slow, and needless where the row starts with a visible ASCII character.
    first_cell = f"CASE WHEN c0 >= '!' AND c0 < '~' THEN c0 ELSE coalesce({cells}) END"
    spare = [f"trim(c{i}) <> ''" for i in range(layout.filled, layout.width)]
    long = " OR ".join([*spare, f"c{layout.width} IS NOT NULL"])
    padded = "".join(  # `contains` spares nearly every cell the slower search
        f"""CASE WHEN contains(c{i}, '"') THEN regexp_matches(c{i}, '{_PADDED_QUOTE}') END OR """
        for i in layout.positions
    )
    header_again, header_options = _header_test(layout.header)
    query = f"""
        SELECT {"".join(f"c{i} AS wanted{n}, " for n, i in enumerate(layout.positions))}
            {first_cell} AS first_cell,
            {"false" if lone else f"c{layout.named - 1} IS NULL"} AS short,
            {"false" if lone else long} AS long,
            {header_again} AS header_again,
            {padded} false AS padded_quote
        FROM read_csv(
            $path, columns = $columns, sep = $sep, skip = $skip, nullstr = $null,
            null_padding = {not lone}, allow_quoted_nulls = false, quote = '"', escape = '"',
            header = false, auto_detect = false, strict_mode = true, parallel = $parallel,
            hive_partitioning = false, compression = $compression, buffer_size = 4194304
        )
    """
    options = {"sep": layout.sep, "skip": layout.skip, "null": "" if lone else "\x01\x02"}
    options |= header_options
    count = 0
    for part in _scan(db, query, path, columns=dict.fromkeys(names, "VARCHAR"), **options):
        part = part.append_column("row", pa.array(np.arange(count, count + len(part))))
        count += len(part)
        yield (
            part.filter(pc.is_valid(part["first_cell"])) if part["first_cell"].null_count else part
        )


def _header_test(header: list[str]) -> tuple[str, dict[str, Any]]:
    """SQL that is true for a row that equals the header, and its parameters."""
    if len(header) < 2 or not any(map(str.isalpha, "".join(header))):
        return "false", {}  # a row of data may well equal a lone name, or a header such as 0,1
    cells = ", ".join(f"trim(c{i}, $padding)" for i in range(len(header)))
    test = f"CASE WHEN contains(c{len(header) - 1}, $last) THEN [{cells}] = $header END"
    return test, {"header": header, "last": header[-1], "padding": " \ufeff"}


def _scan(db: Database, query: str, path: Path, **parameters: Any) -> Iterator[pa.Table]:
    """DuckDB's parallel scanner frees what it has read, but stops at a line break within quotes.

    The serial one then takes over. It keeps what it has read, up to the database's memory limit.
    """
    done, compression = 0, "gzip" if path.suffix.lower() == ".gz" else "none"
    try:
        for part in db.rows(query, path, parallel=True, compression=compression, **parameters):
            done += len(part)
            yield part
    except ReadError as error:
        if "parallel" not in str(error).lower():
            raise
        # At that limit it lets go only of what it could read again, which gzip does not allow.
        packed = compression == "gzip"
        with _plain_copy(path, Table(path)) if packed else contextlib.nullcontext(path) as plain:
            rest = f"{query} OFFSET {done}"
            yield from db.rows(rest, plain, parallel=False, compression="none", **parameters)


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
    label = rest["first_cell"][-1].as_py()
    if footer is None and _TOTALS.fullmatch(label):
        raise ValueError(
            f"The last row, {origin.locate(rest['row'][-1].as_py())}, starts with {label!r} and "
            "looks like totals. Leave it out with jaxdl.data.Table(..., skip_footer=1), or keep it "
            "with skip_footer=0."
        )
    if len(rest) > (footer or 0):
        yield rest[: len(rest) - (footer or 0)]


def _check_rows(part: pa.Table, origin: Origin) -> None:
    found = {problem: flags(part[name].combine_chunks()) for name, problem in _PROBLEMS.items()}
    if (bad := np.logical_or.reduce(list(found.values()))).any():
        position = int(bad.argmax())
        place = origin.locate(part["row"][position].as_py())
        start = part["first_cell"][position].as_py()[:60]
        problem = next(problem for problem, rows in found.items() if rows[position])
        raise ValueError(f"The row that starts with {start!r}, {place}, {problem}")


def _check_quotes(
    part: pa.Table, records: Iterator[tuple[int, list[str]]], layout: CsvLayout, origin: Origin
) -> None:
    """After two spaces or a tab, DuckDB leaves a field's quotes in its value.

    A quoted value may really begin with spaces and a quote; then Python's reader finds them too.
    """

    def padded(cells: Iterable[str | None]) -> int:
        return sum(bool(re.match(_PADDED_QUOTE, cell or "")) for cell in cells)

    for found in part.filter(part["padded_quote"]).to_pylist():
        record = next((cells for row, cells in records if row == found["row"]), None)
        if record is None:  # an earlier cell was too long for Python's reader
            return
        expected = padded(record[i] for i in layout.positions if i < len(record))
        if padded(found[f"wanted{n}"] for n in range(len(layout.positions))) > expected:
            raise ValueError(
                f"A quote in {origin.locate(found['row'])} follows a tab or several spaces, so it "
                "may open the field or belong to its value. Leave at most one space before it."
            )


def _explain(reason: str) -> str:
    """DuckDB's first lines give the place; its advice is about options that are not ours."""
    place = " ".join(re.findall(r"CSV Error on Line: \d+|Original Line: .{0,200}", reason))
    if "Invalid unicode" in reason:
        return f"it is not UTF-8 text. {csv_layout.ENCODING_ADVICE} {place}"
    if "Expected Number of Columns" in reason:
        return f"a row {_TOO_MANY} {place}"
    if "unterminated quote" in reason:
        return f'a quote is not closed where its field ends. Inside quotes, write "" for ". {place}'
    if "invalid state" in reason:
        return "its kind of line end changes part of the way through. Save it again with one kind."
    return reason
