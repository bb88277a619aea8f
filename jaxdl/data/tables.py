"""Table: where rows come from, and how their cells are spelled."""

import codecs
import dataclasses
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeGuard

from jaxdl.data.spelling import Record

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_CSV_ONLY = ("sep", "names", "skip", "skip_after_header", "skip_footer", "encoding", "sheet")


class Frame(Protocol):
    """A table of pandas, Polars, Arrow, Spark or the like, none of which need be installed."""

    @property
    def columns(self) -> object: ...


class ArrowStream(Protocol):
    def __arrow_c_stream__(self) -> object: ...


_Path: TypeAlias = str | os.PathLike[str]
TableSource: TypeAlias = Frame | ArrowStream | Record | Sequence[Record] | _Path | Sequence[_Path]


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """A source of rows with the options needed to read it. A plain source needs no `Table`.

    Attributes:
      source: a pandas, Polars, Arrow or Spark table; a dict of columns, a list of dicts or one row
        as a dict; or the path of a file or a folder, a pattern, or a list of these.
      missing: further cells that mean "no value", such as "?" or -999.
      decimal: the decimal mark, "." or ",". None is ".", but refuses what looks ambiguous.
      thousands: the mark between thousands: ",", ".", "'" or " ".
      date_format: a `strptime` format, "spreadsheet" (days since 1899-12-30) or "unix" (seconds);
        or a dict of these by column. ISO 8601 is always understood.
      sep: between a CSV file's fields. None tries comma, semicolon, tab and "|" on the header.
      names: of the columns of a CSV file that has no header.
      skip: lines to pass over at the top of each file. A header is found below a title without it.
      skip_after_header: rows to pass over below the header, such as one of units. Blank ones count.
      skip_footer: rows to leave out at the end. None is 0, but refuses a last row of totals.
      encoding: of a CSV file, by its name in Python. None is UTF-8.
      symbols: to drop before or after a number, such as "$" or "kg". With "%", 12% is 0.12.
      sheet: the name of a workbook's sheet. None is the first.
    """

    source: TableSource = dataclasses.field(repr=False)
    _: dataclasses.KW_ONLY
    missing: Sequence[Any] = ()
    decimal: str | None = None
    thousands: str | None = None
    date_format: str | Mapping[str, str] | None = None
    sep: str | None = None
    names: Sequence[str] | None = None
    skip: int = 0
    skip_after_header: int = 0
    skip_footer: int | None = None
    encoding: str | None = None
    symbols: Sequence[str] = ()
    sheet: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.source, Table):
            raise TypeError("This is a Table already; dataclasses.replace changes its options.")
        if not (is_table(self.source) or isinstance(self.source, Mapping) or are_rows(self.source)):
            raise TypeError(
                "Expected a pandas, Polars, Arrow or Spark table, a dict of columns, a list of "
                f"dicts, or the path of a file or a folder; got {type(self.source).__name__}."
            )
        for name in ("missing", "symbols"):
            given = getattr(self, name)
            marks = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
            object.__setattr__(self, name, tuple(str(mark).strip() for mark in marks))
        self._check_number_marks()
        self._check_csv_options()

    def _check_number_marks(self) -> None:
        if any(re.search(r"^$|[-\d\N{MINUS SIGN}]", symbol) for symbol in self.symbols):
            raise ValueError(
                f"symbols must be text with no digit or minus, like '$', got {self.symbols}."
            )
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', got {self.decimal!r}.")
        if self.thousands not in (None, ",", ".", "'", " "):
            raise ValueError(f"thousands must be ',', '.', \"'\" or ' ', got {self.thousands!r}.")
        if self.thousands == (self.decimal or "."):
            raise ValueError(
                f"{self.thousands!r} cannot mark both thousands and decimals; set decimal= to the "
                "other mark."
            )

    def _check_csv_options(self) -> None:
        given = [name for name in _CSV_ONLY if getattr(self, name)]
        if given and not paths_of(self.source):
            raise ValueError(f"{given[0]}= is for CSV files, but this table is not a file.")
        if self.sep is not None and (len(self.sep) != 1 or self.sep in '"\r\n'):
            raise ValueError(f"sep must be one character, such as ';', got {self.sep!r}.")
        if self.names is not None and (isinstance(self.names, str) or not len(self.names)):
            raise TypeError(f"names must be a list with a name per column, got {self.names!r}.")
        for name in ("skip", "skip_after_header", "skip_footer"):
            count = getattr(self, name) or 0
            if not isinstance(count, int) or count < 0:
                raise ValueError(f"{name} must be a number of rows, got {count!r}.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(
                f"Python knows no encoding {self.encoding!r}; Excel's is usually 'cp1252'."
            ) from None


TableLike: TypeAlias = Table | TableSource


def is_table(value: object) -> TypeGuard[TableLike]:
    """Whether `value` can only be meant as a table. A dict may be a network's inputs, so is not."""
    if isinstance(value, Table) or paths_of(value) or is_spark(value):
        return True
    if is_instance(value, "pandas", "DataFrame") or is_instance(value, "polars", "LazyFrame"):
        return True
    kind = type(value)  # single columns export Arrow streams too
    has_columns = hasattr(kind, "columns") or hasattr(kind, "schema")
    return has_columns and hasattr(kind, "__arrow_c_stream__")


def are_rows(value: object) -> TypeGuard[Sequence[Record]]:
    """Whether it is a list of dicts."""
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def is_one_value(value: object) -> bool:
    """Whether it can only be a cell, and not a column."""
    return isinstance(value, str | bytes) or not getattr(value, "ndim", hasattr(value, "__len__"))


def as_table(value: TableLike) -> Table:
    return value if isinstance(value, Table) else Table(value)


def paths_of(source: object) -> list[str]:
    """The paths that `source` names; empty if it is something else."""
    items: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
    if all(isinstance(item, str | os.PathLike) for item in items):
        return [os.fspath(item) for item in items]
    return []


def is_spark(value: object) -> TypeGuard["DataFrame"]:
    return is_instance(value, "pyspark.sql", "DataFrame")


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without the import: a library that is not loaded has made no objects."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
