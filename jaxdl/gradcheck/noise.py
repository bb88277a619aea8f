"""Measures the function's round-off, which its value alone does not tell: terms may cancel."""

import jax.numpy as jnp
import numpy as np

from jaxdl.gradcheck.lines import fine_steps, magnitudes, random_signed
from jaxdl.gradcheck.objective import Objective

_POINTS = 16
_WIDENING = 256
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
    types = [objective.dtype, *(jnp.dtype(drop.dtype) for drop in objective.drops)]
    coarsest = max(types, key=lambda dtype: float(jnp.finfo(dtype).eps))
    start = [np.asarray(leaf, np.float64) for leaf in objective.point]
    ray = [fine_steps(magnitudes(x), coarsest) * random_signed(rng, x.shape) for x in start]
    # Uneven, since even spacing can fall into step with the rounding.
    places = np.cumsum(rng.uniform(0.5, 1.5, _POINTS))

    noise = float(least_noise(objective.value, objective.dtype))
    for attempt in range(4 if coarsest == np.float64 else 1):
        points = (
            [objective.place(x + t * v) for x, v in zip(start, ray, strict=True)]
            for t in places * _WIDENING**attempt
        )
        values = np.array([objective(point) for point in points])
        if not np.isfinite(values).all():
            break
        noise = max(noise, _MEDIAN_TO_BOUND * _scatter(places, values - values[0]))
        # A large term that cancels shows its rounding only on a ray long enough to move it.
        if attempt and np.diff(values).all():
            break
    return noise


def _scatter(places: np.ndarray, values: np.ndarray) -> float:
    """The median of the normalised third differences; the odd kink does not move a median."""
    t, y = (np.lib.stride_tricks.sliding_window_view(a, 4) for a in (places, values))
    weights = 1 / (t[:, :, None] - t[:, None, :] + np.eye(4)).prod(2)
    return float(np.median(abs((weights * y).sum(1)) / np.linalg.norm(weights, axis=1)))
