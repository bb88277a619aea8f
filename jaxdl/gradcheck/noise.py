"""Measures the function's round-off, which its value alone does not tell: terms may cancel."""

import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxdl.gradcheck.lines import Lines, fine_steps, magnitudes, random_signed
from jaxdl.gradcheck.objective import Objective

# Where a ray is sampled: unevenly, since evenly spaced points can all round the same way.
_PLACES = np.cumsum(np.random.default_rng(0).uniform(0.5, 1.5, 16))
# The lengths of further stretches of the ray, and where they begin, in units of `fine_steps`.
_LONGER = (16**2, 16**3, 16**4, 16**5)
_CLEAR_OF_KINKS = 1e5
# From the median size of an error to a bound on it; this is 7 standard deviations.
_MEDIAN_TO_BOUND = 10


def least_noise(value: np.ndarray | float, dtype: np.dtype) -> np.ndarray:
    """The round-off that no computation of `value` escapes."""
    return float(jnp.finfo(dtype).eps) * np.abs(value)


def measure_noise(objective: Objective, rng: np.random.Generator) -> float:
    """A bound on the round-off in one evaluation near the checked point.

    Along a very short random ray the function is a parabola, so whatever is left over is
    round-off (the idea of More and Wild's ECnoise).
    """
    coarsest = objective.coarsest
    start = [np.asarray(leaf, np.float64) for leaf in objective.point]
    ray = [fine_steps(magnitudes(x), coarsest) * random_signed(rng, x.shape) for x in start]

    def probe(length: float, offset: float = 0) -> tuple[float, bool]:
        """The scatter on a stretch of the ray, and whether the value moved at every point."""
        points = (
            [objective.place(x + t * v) for x, v in zip(start, ray, strict=True)]
            for t in offset + length * _PLACES
        )
        values = np.array([objective(point) for point in points])
        if not np.isfinite(values).all():
            return 0.0, True
        return float(_scatter(values)), bool(np.diff(values).all())

    noise = max(float(least_noise(objective.value, objective.dtype)), probe(1)[0])
    if coarsest != np.float64:
        return noise
    # A large term that cancels shows its rounding only on a stretch long enough to move it.
    for length in _LONGER:
        scatter, moved = probe(length, _CLEAR_OF_KINKS)
        if moved:
            break
    # What curvature and kinks leave over grows with the stretch. Round-off does not.
    if scatter > 2 * noise and probe(16 * length, _CLEAR_OF_KINKS)[0] > 5 * scatter:
        return noise
    return max(noise, scatter)


def noise_along(objective: Objective, lines: Lines, rows: np.ndarray, overall: float) -> np.ndarray:
    """A bound for each line, at most `overall`. Narrow floats need this tighter one.

    Moving one entry leaves most of an op's outputs, and so their round-off, just as they were.
    """
    spacing = lines.step(rows, float(fine_steps(np.ones(()), objective.coarsest)))
    values = lines.values(objective.point, rows, np.outer(spacing, _PLACES))
    own = _scatter(values)
    # On a line where the value seldom moves, rounding may be what holds it still.
    moving = np.isfinite(own) & (np.mean(np.diff(values) != 0, axis=1) > 0.5)
    if not moving.any():
        return np.full(len(rows), overall)
    # One line's few points can be smooth by luck.
    pooled = np.maximum(own, np.quantile(own[moving], 0.75))
    return np.where(moving, np.minimum(pooled, overall), overall)


def _scatter(values: np.ndarray) -> np.ndarray:
    """A bound on the noise in values at `_PLACES`, from the median third difference.

    The odd kink does not move a median.
    """
    t, y = (sliding_window_view(a, 4, axis=-1) for a in (_PLACES, values - values[..., :1]))
    weights = 1 / (t[:, :, None] - t[:, None, :] + np.eye(4)).prod(2)
    differences = (weights * y).sum(-1) / np.linalg.norm(weights, axis=1)
    return _MEDIAN_TO_BOUND * np.median(abs(differences), axis=-1)
