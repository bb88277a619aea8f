"""Counts the values of a column, chunk by chunk."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


class Counts:
    """How often each value came. `rows` may also count values that were left out.

    `longest` is the most values that one row had, where rows have lists.
    """

    def __init__(self) -> None:
        self.rows = self.longest = 0
        self._parts = [(pa.array([], pa.large_string()), np.zeros(0, np.int64))]
        self._waiting = 0

    def add(self, values: pa.Array, counts: np.ndarray) -> None:
        self._parts.append((values, counts))
        self._waiting += len(values)
        self.rows += int(counts.sum())
        if self._waiting > 3 * self.distinct:  # merges seldom, as each merge reads all values
            self.merged()

    def merge(self, other: "Counts") -> None:
        rows, self.longest = self.rows + other.rows, max(self.longest, other.longest)
        self.add(*other.merged())
        self.rows = rows

    def hand_over(self) -> tuple[pa.Array, np.ndarray]:
        """As `merged`, and forgets the values."""
        values, counts = self.merged()
        self._parts = [(values[:0].take(np.zeros(0, int)), counts[:0])]
        return values, counts

    @property
    def distinct(self) -> int:
        """At least this many values have come."""
        return len(self._parts[0][0])

    def merged(self) -> tuple[pa.Array, np.ndarray]:
        """Each value once, with its count."""
        if len(self._parts) > 1:
            values, counts = zip(*self._parts, strict=True)
            encoded = pc.dictionary_encode(pa.concat_arrays(values))
            sums = np.bincount(encoded.indices.to_numpy(), np.concatenate(counts))
            self._parts, self._waiting = [(encoded.dictionary, sums.astype(np.int64))], 0
        return self._parts[0]

    def most_frequent(
        self, min_count: int, max_size: int | None, among: np.ndarray | None = None
    ) -> tuple[list[str], int]:
        """The values in order of count and then of text, and the rows that have one of them.

        `among` marks those of `merged` to choose from.
        """
        table = pa.table(self.merged(), ["value", "count"])
        table = table if among is None else table.filter(among)
        table = table.filter(pc.greater_equal(table["count"], min_count))
        table = table.sort_by([("count", "descending"), ("value", "ascending")])[:max_size]
        return table["value"].to_pylist(), pc.sum(table["count"], min_count=0).as_py()
