"""Slopes with error bounds, from a function's values at a ladder of steps.

A small step suffers from round-off, a large one from curvature and kinks. Round-off has a known
bound, so the best step is the largest that agrees with all smaller ones (Lepski's method). The
analytic gradient has no say in the choice.
"""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Slope:
    """`value` is within `error` of the truth. Both are NaN where the differences diverge."""

    value: np.ndarray
    error: np.ndarray


@dataclasses.dataclass(frozen=True)
class Ladder:
    """The function's rise from the point at +-`steps`, and its round-off; all (rows, rungs)."""

    steps: np.ndarray
    ahead: np.ndarray
    behind: np.ndarray
    noise: np.ndarray

    def left(self) -> Slope:
        return self._settle(-self.behind / self.steps, 2 * self.noise / self.steps, order=1)

    def right(self) -> Slope:
        return self._settle(self.ahead / self.steps, 2 * self.noise / self.steps, order=1)

    def central(self) -> Slope:
        slopes = (self.ahead - self.behind) / (2 * self.steps)
        return self._settle(slopes, self.noise / self.steps, order=2)

    def kinked_within(self, step: np.ndarray, bend: np.ndarray) -> np.ndarray:
        """Whether `bend`, the right slope minus the left at `step`, is more than curvature.

        Curvature's bend shrinks in proportion to the step. A kink's stays, and then vanishes.
        """
        expected = (bend / step)[:, None] * self.steps
        surprise = abs((self.ahead + self.behind) / self.steps - expected)
        surprising = surprise > abs(expected) / 2 + 4 * self.noise / self.steps
        return (surprising & (self.steps < step[:, None] / 2)).any(1)

    def _settle(self, slopes: np.ndarray, errors: np.ndarray, order: int) -> Slope:
        # Richardson's extrapolation from each pair of rungs removes the error in step**order.
        gain = (self.steps[:, 1:] / self.steps[:, :-1]) ** order
        slopes = (gain * slopes[:, :-1] - slopes[:, 1:]) / (gain - 1)
        errors = (gain * errors[:, :-1] + errors[:, 1:]) / (gain - 1)

        low = np.maximum.accumulate(slopes - errors, axis=1)
        high = np.minimum.accumulate(slopes + errors, axis=1)
        agreeing = (low <= high).sum(1)
        # The last rung that agrees may already be bent, by as much as the one before is noisy.
        rows, safe = np.arange(len(slopes)), agreeing - 2
        best = np.where(agreeing == slopes.shape[1], agreeing - 1, safe)
        settled = np.where(agreeing >= 2, 1, np.nan)
        return Slope(settled * slopes[rows, best], settled * 1.5 * errors[rows, safe])
