"""A mean and a spread that grow chunk by chunk, in any order."""

import dataclasses

import numpy as np


@dataclasses.dataclass
class Moments:
    """A count, a mean, and the sum of squared distances from it."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0

    def add(self, values: np.ndarray) -> None:
        if len(values):
            # From the first value, so that a constant column has no spread at all.
            offsets = values - values[0]
            centre = offsets.mean()
            squares = float(np.square(offsets - centre).sum())
            self.merge(Moments(len(values), float(values[0] + centre), squares))

    def merge(self, other: "Moments") -> None:
        """Pooled about the means: a sum of plain squares would cancel for large values."""
        if other.count:
            count, gap = self.count + other.count, other.mean - self.mean
            self.squares += other.squares + gap**2 * self.count * other.count / count
            self.mean += gap * (other.count / count)
            self.count = count
