"""Chunk: some rows of a table, which remember where they came from."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa

from jaxdl.data.reading import categories, cells, dates, numbers
from jaxdl.data.tables import Table

# Enough to hide the cost of a call into Arrow, and few enough to stay in the cache.
CHUNK_ROWS = 32_768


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
        self._parsed: dict[tuple[Any, ...], Any] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def slice(self, start: int, stop: int) -> "Chunk":
        return Chunk(self.columns[start:stop], self.rows[start:stop], self.origin)

    def take(self, positions: np.ndarray) -> "Chunk":
        taken = [cells.plain(column).take(positions) for column in self.columns.columns]
        return Chunk(pa.table(taken, self.columns.column_names), self.rows[positions], self.origin)

    def categories(self, column: str) -> tuple[pa.Array, np.ndarray]:
        return self._parse(categories.read, column)

    def numbers(self, column: str) -> np.ndarray:
        return self._parse(numbers.read, column, doubtful=column in self.origin.doubtful_numbers)

    def times(self, column: str, zone: str | None) -> np.ndarray:
        formats = self.origin.table.date_format
        date_format = formats.get(column) if isinstance(formats, Mapping) else formats
        return self._parse(dates.read, column, date_format=date_format, zone=zone)

    def forget(self) -> None:
        """Frees what was parsed."""
        self._parsed.clear()

    def refuse(self, column: str, bad: np.ndarray, problem: str) -> None:
        """Raises for the first cell that `bad` marks, if there is one."""
        if bad.any():
            self._raise(column, int(bad.argmax()), problem)

    def _parse(self, read: Callable[..., Any], column: str, **options: Any) -> Any:
        key = (read, column, *options.values())
        if key not in self._parsed:
            try:
                array = cells.plain(self.columns[column])
                self._parsed[key] = read(array, self.origin.table, **options)
            except cells.BadCellError as bad:
                is_first = self.rows[bad.position] == 0
                is_word = not re.search(r"\d", str(self.columns[column][bad.position]))
                advice = self.origin.first_row_advice if is_first and is_word else ""
                self._raise(column, bad.position, bad.problem + advice)
        return self._parsed[key]

    def _raise(self, column: str, position: int, problem: str) -> NoReturn:
        value = self.columns[column][position].as_py()
        shown = repr(value[:80]) if isinstance(value, str) else str(value)[:80]
        place = self.origin.locate(int(self.rows[position]))
        raise ValueError(f"Column {column!r} holds {shown} in {place}, {problem}") from None


@dataclasses.dataclass(frozen=True)
class Block:
    """A part of a table that can be read by itself. `weight` grows with its size."""

    weight: int
    read: Callable[[], Iterator[Chunk]]


def numbered(parts: Iterable[pa.Table], origin: Origin, first: int = 0) -> Iterator[Chunk]:
    """Consecutive rows as chunks, none of them empty."""
    for part in parts:
        for start in range(0, len(part), CHUNK_ROWS):
            columns = part[start : start + CHUNK_ROWS]
            yield Chunk(columns, np.arange(first, first + len(columns)), origin)
            first += len(columns)
