"""Bucketize: a number by its place among the quantiles."""

import bisect
import dataclasses
import functools
import itertools
import math
from typing import TYPE_CHECKING

import numpy as np

from jaxdl.data.vectorizing import plain_cells
from jaxdl.data.vectorizing.encoder import Encoder, Row
from jaxdl.data.vectorizing.unseen import UnseenCounter

if TYPE_CHECKING:
    from jaxdl.data.reading.chunks import Chunk

MOST_BUCKETS = 1_000
_MOST_CELLS = 1 << 16


class Histogram:
    """Counts each distinct number, or if those are too many, each run of them that shares its
    leading bits. That depends on the numbers alone, and not on their order."""

    def __init__(self) -> None:
        self.least, self.counts = np.zeros(0), np.zeros(0, np.int64)  # by cell
        self.most, self._dropped_bits = -math.inf, 0

    def add(self, values: np.ndarray) -> None:
        other = Histogram()
        other.least, other.counts = np.unique(values + 0.0, return_counts=True)  # -0.0 is 0.0
        other.most = values.max(initial=-math.inf)
        self.merge(other)

    def merge(self, other: "Histogram") -> None:
        least = np.concatenate([self.least, other.least])
        if not len(least):
            return
        order = np.argsort(least, kind="stable")
        least, counts = least[order], np.concatenate([self.counts, other.counts])[order]
        bits = least.view(np.uint64)
        changes = bits[1:] ^ bits[:-1]
        dropped = max(self._dropped_bits, other._dropped_bits)
        while np.count_nonzero(changes >> np.uint64(dropped)) >= _MOST_CELLS:
            dropped += 1
        starts = np.flatnonzero(np.append(True, changes >> np.uint64(dropped)))
        self.least, self.counts = least[starts], np.add.reduceat(counts, starts)
        self.most, self._dropped_bits = max(self.most, other.most), dropped

    def starts(self, buckets: int) -> np.ndarray:
        """The least number of each bucket. One that is frequent takes one bucket, not several."""
        if len(self.counts) <= buckets:
            return self.least
        largest = np.sort(self.counts)[::-1][:buckets]
        # The rows of a bucket, if the 0, 1, 2, ... most frequent numbers each have their own.
        shares = (self.counts.sum() - largest.cumsum() + largest) / np.arange(buckets, 0, -1)
        share = shares[(largest <= shares).argmax()]
        counts = np.minimum(self.counts, share)
        numbers = (counts.cumsum() - counts / 2) // share
        return self.least[np.unique(numbers, return_index=True)[1]]


@dataclasses.dataclass(frozen=True)
class Edges:
    """The least number of each bucket, and the greatest of all."""

    starts: tuple[float, ...]
    most: float

    @functools.cached_property
    def knots(self) -> np.ndarray:
        return np.unique([*self.starts, self.most])


@dataclasses.dataclass(frozen=True)
class Bucketize(Encoder[Edges, Histogram]):
    """A feature for each of at most `buckets` ranges that held equally many rows in fitting.

    The first and the last range are open-ended. A cell with no value is all zeros.

    Attributes:
      smooth: False is one-hot. With True, a range's feature rises from 0 to 1 across it and then
        stays at 1, and one more is 1 wherever there is a value. A Dense layer can then draw any
        curve of straight pieces.
    """

    buckets: int = 10
    smooth: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_count("buckets", MOST_BUCKETS, least=2)
        self._check_choice("smooth", False, True)

    def read(self, learnt: Edges | None, chunk: "Chunk") -> np.ndarray:
        return chunk.numbers(self.column)

    def new_tally(self) -> Histogram:
        return Histogram()

    def observe(self, tally: Histogram, chunk: "Chunk") -> None:
        values = self.read(None, chunk)
        tally.add(values[~np.isnan(values)])

    def learn(self, tally: Histogram) -> Edges:
        if not len(tally.counts):
            raise self._complain("the column has no values, so no quantiles. Leave it out.")
        return Edges(tuple(tally.starts(self.buckets).tolist()), float(tally.most))

    def restore(self, facts: dict[str, list[float] | float]) -> Edges:
        return Edges(
            tuple(np.array(facts["starts"], float).tolist()), float(np.array(facts["most"]))
        )

    def absent(self, learnt: Edges, chunk: "Chunk") -> np.ndarray:
        return np.isnan(self.read(learnt, chunk))

    def size(self, learnt: Edges) -> int:
        return len(learnt.knots if self.smooth else learnt.starts)

    def feature_names(self, learnt: Edges) -> list[str]:
        if self.smooth:
            rises = (f"from {a:.12g} to {b:.12g}" for a, b in itertools.pairwise(learnt.knots))
            return [f"{self.column} {text}" for text in ("is present", *rises)]
        ends = itertools.pairwise((-math.inf, *learnt.starts[1:], math.inf))
        return [f"{self.column} in [{a:.12g}, {b:.12g})" for a, b in ends]

    def write(self, learnt: Edges, chunk: "Chunk", out: np.ndarray, seen: UnseenCounter) -> None:
        values = self.read(learnt, chunk)
        present = ~np.isnan(values)
        if self.smooth:
            out[:, 0], out[:, 1:] = present, _rises(values[:, None], learnt.knots)
        else:
            out[np.arange(len(out)), np.searchsorted(learnt.starts[1:], values, "right")] = present

    def write_row(self, learnt: Edges, row: Row, out: np.ndarray, seen: UnseenCounter) -> None:
        if math.isnan(value := plain_cells.number(row[self.column])):
            return
        if self.smooth:
            out[0], out[1:] = 1, _rises(value, learnt.knots)
        else:
            out[bisect.bisect_right(learnt.starts, value, 1) - 1] = 1


def _rises(values: np.ndarray | float, knots: np.ndarray) -> np.ndarray:
    """NaN gives 0."""
    lows, highs = knots[:-1], knots[1:]
    return (np.minimum(np.fmax(values, lows), highs) - lows) / (highs - lows)
