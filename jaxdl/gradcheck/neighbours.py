"""The slopes that a function has around a point where several kinks meet.

There, as with tied max pool windows or a layer of zeros before a ReLU, a correct backward pass
picks a side of each kink separately. Its slope need not lie between the left and the right one,
but it does lie among the slopes at points nearby.
"""

import numpy as np

from jaxdl.gradcheck.lines import Lines
from jaxdl.gradcheck.objective import Objective
from jaxdl.gradcheck.options import Options
from jaxdl.gradcheck.programs import Point

_NEIGHBOURS = 32
_DISTANCE_IN_STEPS = 30


def neighbour(objective: Objective, distances: np.ndarray, rng: np.random.Generator) -> Point:
    """A random point, with each leaf's entries about that leaf's distance away."""
    return [
        objective.place(np.asarray(leaf, np.float64) + distance * rng.standard_normal(leaf.shape))
        for leaf, distance in zip(objective.point, distances, strict=True)
    ]


def slope_range_nearby(
    objective: Objective,
    options: Options,
    lines: Lines,
    rows: np.ndarray,
    noise: float,
    gaps: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest plausible slope of each row. `gaps` are the sizes of their kinks."""
    rng = np.random.default_rng(options.seed)
    # Large enough for round-off to be small beside the kinks, yet still local.
    typical_gap = np.median(np.nan_to_num(gaps, nan=np.inf))
    size = min(max(options.epsilon / _DISTANCE_IN_STEPS, 1e3 * noise / typical_gap), 1e-3)
    step = lines.step(rows, size)

    slopes, bends = np.empty((2, _NEIGHBOURS, len(rows)))
    for n in range(_NEIGHBOURS):
        # Each leaf at its own distance, so that any of them can outweigh the others.
        distances = _DISTANCE_IN_STEPS * size * 10 ** rng.random(len(objective.point))
        point = neighbour(objective, distances, rng)
        ahead, behind = lines.values(point, rows, np.stack([step, -step], 1)).T
        slopes[n] = (ahead - behind) / (2 * step)
        bends[n] = abs(ahead + behind - 2 * objective(point)) / step

    ranges = map(_plausible_range, slopes.T, bends.T, noise / step)
    low, high = np.array(list(ranges)).T
    return low, high


def _plausible_range(slopes: np.ndarray, bends: np.ndarray, noise: float) -> tuple[float, float]:
    # A difference that itself straddles a kink or a jump is no slope of the function.
    clean = np.isfinite(slopes) & (bends <= 2 * np.median(np.nan_to_num(bends)) + 4 * noise)
    if clean.sum() < 2:
        return np.nan, np.nan
    slopes = np.sort(slopes[clean])
    # One kink gives two values, which are then the limits. Many give a spread, whose extremes a
    # sample misses.
    margin = np.ptp(slopes) - np.diff(slopes).max() + noise
    return slopes[0] - margin, slopes[-1] + margin
