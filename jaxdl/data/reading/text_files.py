"""A file as text: unpacked, decoded, or for a workbook written out as CSV."""

import bz2
import codecs
import contextlib
import csv
import dataclasses
import datetime as dt
import functools
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from jaxdl._util.extras import require
from jaxdl._util.text import listing
from jaxdl.data.tables import Table

WORKBOOKS = (".xlsx", ".xlsm")


def _only_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:  # the member keeps the file open
        names = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX/", name)]
        if len(names) != 1:
            raise ValueError(
                f"{str(path)!r} should hold one file, but holds: {listing(names)}. Unpack it."
            )
        return archive.open(names[0])


PACKINGS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _only_member,
    ".zst": functools.partial(pa.input_stream, compression="zstd"),
}


@dataclasses.dataclass(frozen=True)
class TextFile:
    path: Path
    table: Table

    def __str__(self) -> str:
        return repr(str(self.path))

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[str]]:
        """Line ends stay as they are."""
        suffix, encoding = self.path.suffix.lower(), self.table.encoding or "UTF-8"
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        raw: IO[bytes]
        try:
            if suffix in WORKBOOKS:
                raw, codec = io.BytesIO(self._sheet), "utf-8"
            else:
                raw = PACKINGS[suffix](self.path) if suffix in PACKINGS else self.path.open("rb")
            with io.TextIOWrapper(raw, codec, newline="") as text:
                yield text
        except UnicodeError as error:
            raise ValueError(
                f"{self} is not {encoding} text. Save it as UTF-8, or name its encoding, as in "
                "jaxdl.data.Table(..., encoding='cp1252') or encoding='utf-16'."
            ) from error
        except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError) as error:
            raise ValueError(f"Cannot read {self}: {error}.") from error

    @functools.cached_property
    def _sheet(self) -> bytes:
        """So that its title, header and totals are found as in any other file."""
        openpyxl, out = require("openpyxl", "tables"), io.StringIO()
        with contextlib.closing(
            openpyxl.load_workbook(self.path, read_only=True, data_only=True)
        ) as book:
            sheets = {sheet.title: sheet for sheet in book.worksheets}
            name = self.table.sheet or next(iter(sheets))
            if name not in sheets:
                raise ValueError(f"{self} has no sheet {name!r}. It has: {listing(sheets)}.")
            sheets[name].reset_dimensions()  # some programs state too few rows
            rows = [[self._spelled(cell) for cell in row] for row in sheets[name].values]
        width = max(map(len, rows), default=0)
        writer = csv.writer(out, delimiter=self.table.sep or ",")
        writer.writerows(row + [None] * (width - len(row)) for row in rows)
        return out.getvalue().encode()

    def _spelled(self, cell: object) -> object:
        if isinstance(cell, float):  # as the text cells beside it are
            return str(cell).replace(".", self.table.decimal or ".")
        return cell.date() if isinstance(cell, dt.datetime) and cell.time() == dt.time() else cell
