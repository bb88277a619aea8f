"""How the threshold is chosen, and what is done to the residual afterwards."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_DECAY = 0.5 ** (1 / 20)  # halves the threshold in 20 steps
_MIN_SAMPLE = 1 << 16
_SAMPLE_HITS = 200
_MIN_CAPACITY = 16
_MAX_TOP_K = 512  # top_k slows down as k grows, and bisection does not


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """Chooses one worker's threshold for a step."""

    # Whether sent entries are worth their mean magnitude, and not the threshold.
    mean_magnitude: ClassVar[bool] = False

    def choose(
        self, last: jax.Array, density: jax.Array, residual: jax.Array, noise: jax.Array
    ) -> jax.Array:
        """`last` is the threshold before, or 0; `density` the share of entries that reached it."""
        raise NotImplementedError

    def capacity(self, size: int) -> int | None:
        """The entries of every message, if it aims at a number."""
        return None


@dataclasses.dataclass(frozen=True)
class Fixed(Algorithm):
    """A constant threshold."""

    value: float

    def __post_init__(self) -> None:
        _check_range("The threshold", self.value, math.inf)

    def choose(
        self, last: jax.Array, density: jax.Array, residual: jax.Array, noise: jax.Array
    ) -> jax.Array:
        return jnp.float32(self.value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Controller(Algorithm):
    initial: float = 1e-4
    decay: float = _DECAY

    def __post_init__(self) -> None:
        _check_range("initial", self.initial, math.inf)
        low, high = self.band
        if not (0.5 <= self.decay < 1 and 0 < low <= high <= 1):
            raise ValueError(
                f"decay must be in [0.5, 1), and densities in order in (0, 1]: {self}."
            )

    @property
    def band(self) -> tuple[float, float]:
        raise NotImplementedError

    def choose(
        self, last: jax.Array, density: jax.Array, residual: jax.Array, noise: jax.Array
    ) -> jax.Array:
        low, high = self.band
        moved = jnp.where(
            density < low, last * self.decay, jnp.where(density > high, last / self.decay, last)
        )
        return jnp.where(last > 0, moved, self.initial)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adaptive(_Controller):
    """Deeplearning4j's default: moves by `decay` while the density is outside a band."""

    min_density: float = 1e-4
    max_density: float = 1e-2

    @property
    def band(self) -> tuple[float, float]:
        return self.min_density, self.max_density


@dataclasses.dataclass(frozen=True)
class TargetSparsity(_Controller):
    """Deeplearning4j's: moves by `decay` in every step, towards sending the share `density`."""

    density: float = 1e-3

    @property
    def band(self) -> tuple[float, float]:
        return self.density, self.density


@dataclasses.dataclass(frozen=True)
class Quantile(Algorithm):
    """The default: sends the largest `density` of the entries, at their mean magnitude.

    It needs no scale, follows a learning-rate schedule at once, and makes messages of one size,
    about `1 / density` times smaller than dense. Large residuals are sampled.
    """

    density: float = 0.0035
    mean_magnitude = True

    def __post_init__(self) -> None:
        _check_range("density", self.density, 1)

    def capacity(self, size: int) -> int:
        return min(size, max(_MIN_CAPACITY, int(size * self.density)))

    def choose(
        self, last: jax.Array, density: jax.Array, residual: jax.Array, noise: jax.Array
    ) -> jax.Array:
        size, wanted = residual.size, max(_MIN_SAMPLE, int(_SAMPLE_HITS / self.density))
        if size > wanted:
            # A multiplicative hash: a plain stride could follow one column of a matrix.
            scattered = jnp.arange(wanted, dtype=jnp.uint32) * np.uint32(2654435761) + noise
            residual = residual[scattered % np.uint32(size)]
        return largest(residual, max(1, round(self.capacity(size) * residual.size / size)))


def largest(values: jax.Array, rank: int) -> jax.Array:
    """The `rank`-th largest magnitude, without a sort, which takes 20 times as long."""
    magnitudes = abs(values).astype(jnp.float32)
    if rank <= _MAX_TOP_K:
        return lax.top_k(magnitudes, rank)[0].min()
    bits = lax.bitcast_convert_type(magnitudes, jnp.int32)  # bisected, from the highest down

    def refine(found: jax.Array, bit: jax.Array) -> tuple[jax.Array, None]:
        return jnp.where((bits >= found | bit).sum() >= rank, found | bit, found), None

    found, _ = lax.scan(
        refine, jnp.zeros_like(bits, shape=()), 1 << jnp.arange(30, -1, -1, jnp.int32)
    )
    return lax.bitcast_convert_type(found, jnp.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Clipping:
    """Every `frequency` steps, clips the residual to `multiple` thresholds. The excess is lost."""

    multiple: float = 5.0
    frequency: int = 5

    def __post_init__(self) -> None:
        if not (self.multiple >= 1 and self.frequency >= 1):
            raise ValueError(f"multiple and frequency must be at least 1: {self}.")

    def __call__(self, residual: jax.Array, threshold: jax.Array, step: jax.Array) -> jax.Array:
        """`step` counts from 0."""
        due = (step > 0) & (step % self.frequency == 0)
        limit = jnp.where(due, self.multiple * threshold, jnp.inf)
        return jnp.clip(residual, -limit, limit)


def average_threshold(thresholds: Any, *, axis_name: Hashable | None = None) -> jax.Array:
    """The mean of the workers' thresholds, or NaN if none has one yet.

    Give an array with one per worker, or this worker's with `axis_name`. A worker that has not
    taken a step has 0 or NaN, and is left out.
    """
    thresholds = jnp.asarray(thresholds, jnp.float32)
    used = thresholds > 0
    sums = jnp.where(used, thresholds, 0).sum(), used.sum()
    total, count = sums if axis_name is None else lax.psum(sums, axis_name)
    return total / count


def _check_range(name: str, value: float, most: float) -> None:
    if not 0 < value <= most or math.isinf(value):
        raise ValueError(f"{name} must be above 0 and at most {most}, got {value}.")
