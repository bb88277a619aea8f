"""Chunk: some rows of a table, which remember where they came from."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np
import pyarrow as pa

from jaxdl.data.reading import categories, cells, dates, lists, numbers, pandas_types
from jaxdl.data.tables import Table

T = TypeVar("T")

# Enough to hide the cost of a call into Arrow, and few enough to stay in the cache.
CHUNK_ROWS = 32_768


class CellError(ValueError):
    """A cell that cannot be read, with its place."""

    reason: cells.BadCellError | None = None


@dataclasses.dataclass(frozen=True)
class Origin:
    """What is known of a file or frame, for reading its cells and for messages about them."""

    table: Table
    locate: Callable[[int], str]
    first_row_advice: str = ""
    doubtful_numbers: frozenset[str] = frozenset()


def counted_from_zero(owner: str) -> Callable[[int], str]:
    return lambda row: f"row {row} (counting from 0) of {owner}"


class Chunk:
    """The wanted columns of some rows. `rows` are their numbers in the origin."""

    def __init__(self, columns: pa.Table, rows: np.ndarray, origin: Origin) -> None:
        self.columns, self.rows, self.origin = columns, rows, origin
        self._parsed: dict[tuple[Hashable, ...], Any] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def slice(self, start: int, stop: int) -> "Chunk":
        return Chunk(self.columns[start:stop], self.rows[start:stop], self.origin)

    def take(self, positions: np.ndarray) -> "Chunk":
        taken = [cells.plain(column).take(positions) for column in self.columns.columns]
        return Chunk(pa.table(taken, self.columns.column_names), self.rows[positions], self.origin)

    def plain(self, column: str) -> pa.Array:
        return cells.plain(self.columns[column])

    def categories(self, column: str, fold: bool = False) -> tuple[pa.Array, np.ndarray]:
        return self._parse(categories.read, column, fold=fold)

    def numbers(self, column: str) -> np.ndarray:
        return self._parse(numbers.read, column, doubtful=column in self.origin.doubtful_numbers)

    def times(
        self, column: str, zone: str | None, fitted_format: str | None
    ) -> tuple[np.ndarray, str | None]:
        """The table's own format comes before the one that was kept from fitting."""
        formats = self.origin.table.date_format
        given = formats.get(column) if isinstance(formats, Mapping) else formats
        return self._parse(dates.read, column, date_format=given or fitted_format, zone=zone)

    def holds_numbers(self, column: str) -> bool:
        with contextlib.suppress(cells.BadCellError):
            return numbers.read(self.plain(column)[:1], self.origin.table) is not None
        return False

    def holds_lists(self, column: str) -> bool:
        return lists.holds_lists(self.plain(column), self.origin.table)

    def tags(
        self, column: str, sep: str | None, fold: bool
    ) -> tuple[pa.Array, np.ndarray, np.ndarray]:
        return self._parse(lists.tags, column, sep=sep, fold=fold)

    def vectors(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        return self._parse(lists.vectors, column)

    def forget(self) -> None:
        """Frees what was parsed."""
        self._parsed.clear()

    def refuse(self, column: str, bad: np.ndarray, problem: str) -> None:
        """Raises for the first cell that `bad` marks, if there is one."""
        if bad.any():
            self._raise(column, int(bad.argmax()), problem)

    def _parse(self, read: Callable[..., T], column: str, **options: Hashable) -> T:
        key = (read, column, *options.values())
        if key not in self._parsed:
            try:
                self._parsed[key] = read(self.plain(column), self.origin.table, **options)
            except cells.BadCellError as bad:
                is_first = self.rows[bad.position] == 0
                is_word = not re.search(r"\d", str(self.columns[column][bad.position]))
                advice = self.origin.first_row_advice if is_first and is_word else ""
                self._raise(column, bad.position, bad.problem + advice, bad)
        return self._parsed[key]

    def _raise(
        self, column: str, position: int, problem: str, reason: cells.BadCellError | None = None
    ) -> NoReturn:
        value = self.columns[column][position].as_py()
        shown = repr(value[:80]) if isinstance(value, str) else str(value)[:80]
        place = self.origin.locate(int(self.rows[position]))
        error = CellError(f"Column {column!r} holds {shown} in {place}, {problem}")
        error.reason = reason
        raise error from None


@dataclasses.dataclass(frozen=True)
class Block:
    """A part of a table that can be read by itself. `weight` grows with its size."""

    weight: int
    read: Callable[[], Iterator[Chunk]]


def numbered(
    parts: Iterable[pa.Table], names: Sequence[str], origin: Origin, first: int = 0
) -> Iterator[Chunk]:
    """Consecutive rows as chunks, whose columns get these names."""
    for part in evened(parts):
        columns = list(map(pandas_types.as_text, part.schema, part.columns))
        yield Chunk(pa.table(columns, list(names)), np.arange(first, first + len(part)), origin)
        first += len(part)


def evened(parts: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """In parts of `CHUNK_ROWS`, so that no result depends on how the rows were stored."""
    held: list[pa.Table] = []
    room = CHUNK_ROWS
    for part in parts:
        while len(part):
            held.append(part[:room])
            part, room = part[room:], room - len(held[-1])
            if not room:
                yield pa.concat_tables(held)
                held, room = [], CHUNK_ROWS
    if held:
        yield pa.concat_tables(held)
