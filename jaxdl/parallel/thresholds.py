"""How the threshold is chosen, and what is done to the residual afterwards."""

import dataclasses
import inspect
import math
import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

_DECAY = 0.5 ** (1 / 20)  # halves the threshold in 20 steps
_MIN_SAMPLE = 1 << 16
_SAMPLE_HITS = 200
_MIN_CAPACITY = 16
_MAX_TOP_K = 512  # top_k slows down as k grows, and bisection does not


@dataclasses.dataclass(frozen=True)
class ThresholdContext:
    """What one worker knows when it chooses a threshold, as traced arrays.

    Attributes:
      residual: the vector that is about to be encoded, with the latest updates in it.
      step: how many steps came before this one, as an Optax schedule counts them.
      threshold: this worker's in the exchange before, or 0 in the first.
      density: the share of the entries that reached that threshold, sent or not.
      key: a random key of this worker and step.
    """

    residual: jax.Array
    step: jax.Array
    threshold: jax.Array
    density: jax.Array
    key: jax.Array


@runtime_checkable
class ThresholdAlgorithm(Protocol):
    """Chooses thresholds: any object with `choose`. It runs under `jit`, and keeps no state.

    It may also have:

    - `mean_magnitude = True`: entries are sent at their mean magnitude, and not the threshold.
    - `capacity(size)`: an int, the entries that every message has room for. The workers then need
      not agree on a size first, which saves a collective.
    """

    def choose(self, context: ThresholdContext) -> ArrayLike:
        """One positive number."""
        ...


Schedule = Callable[[jax.Array], ArrayLike]
Threshold = float | jax.Array | Schedule | ThresholdAlgorithm


@dataclasses.dataclass(frozen=True)
class _Scheduled:
    schedule: Schedule

    def __repr__(self) -> str:
        return repr(self.schedule)

    def choose(self, context: ThresholdContext) -> ArrayLike:
        try:
            return self.schedule(context.step)
        except (AttributeError, TypeError) as error:
            error.add_note(
                "A function given as threshold= is a schedule. It gets the step as a traced int, "
                "so branch with jnp.where. To see more, give an object with choose(context)."
            )
            raise


def as_algorithm(threshold: Threshold | None) -> ThresholdAlgorithm:
    if threshold is None:
        return Quantile()
    if isinstance(threshold, numbers.Real | jax.Array | np.ndarray):  # arrays have a `choose` too
        if not np.shape(threshold):
            value = float(threshold)
            _check_range("The threshold", value, math.inf)
            return _Scheduled(lambda step: value)
    elif isinstance(threshold, ThresholdAlgorithm):
        if not isinstance(threshold, type) and takes(threshold.choose, 1):
            return threshold
    elif callable(threshold) and takes(threshold, 1):
        return _Scheduled(threshold)
    raise TypeError(
        "threshold must be a number, a schedule (a function of the step), or an object with "
        f"choose(context) such as Adaptive(); got {threshold!r}."
    )


def is_own(threshold: Threshold | None) -> bool:
    """Whether the user's code chooses it."""
    built_in = isinstance(threshold, Quantile | _Controller | jax.Array | np.ndarray)
    return not built_in and (callable(threshold) or isinstance(threshold, ThresholdAlgorithm))


def takes(f: object, count: int) -> bool:
    """Whether it is a function, and not a class, that can be called with so many arguments."""
    if not callable(f) or isinstance(f, type):
        return False
    try:
        inspect.signature(f).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # it does not tell its signature
        pass
    return True


def chosen_by(algorithm: ThresholdAlgorithm, context: ThresholdContext) -> jax.Array:
    """NaN for a negative one, which would otherwise stop the training in silence."""
    threshold = algorithm.choose(context)
    if threshold is None or jnp.shape(threshold):
        got = "None" if threshold is None else f"the shape {jnp.shape(threshold)}"
        raise ValueError(f"The threshold must be one number, but {algorithm!r} gave {got}.")
    return jnp.where(jnp.less(threshold, 0), jnp.nan, threshold)


def capacity_of(algorithm: ThresholdAlgorithm, size: int) -> int | None:
    """The entries of every message, if the algorithm aims at a number."""
    if not hasattr(algorithm, "capacity"):
        return None
    if not takes(algorithm.capacity, 1):
        raise TypeError(
            f"capacity of {algorithm!r} must be a method capacity(size) that gives a message's "
            f"entries; got {algorithm.capacity!r}."
        )
    capacity = algorithm.capacity(size)
    if capacity is not None and (not isinstance(capacity, numbers.Integral) or capacity < 1):
        raise ValueError(
            f"capacity({size}) of {algorithm!r} must be a positive int, since it is a message's "
            f"shape; got {capacity!r}."
        )
    return None if capacity is None else int(capacity)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Controller:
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

    def choose(self, context: ThresholdContext) -> jax.Array:
        """The last threshold, moved towards the density that is wanted."""
        (low, high), last, density = self.band, context.threshold, context.density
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
class Quantile:
    """The default: sends the largest `density` of the entries, at their mean magnitude.

    It needs no scale, follows a learning-rate schedule at once, and makes messages of one size,
    with about `3 + log2(1 / density)` bits for each entry. Large residuals are sampled.
    """

    density: float = 0.0035
    mean_magnitude = True

    def __post_init__(self) -> None:
        _check_range("density", self.density, 1)

    def capacity(self, size: int) -> int:
        """The entries of a message for a vector of `size`."""
        return min(size, max(_MIN_CAPACITY, int(size * self.density)))

    def choose(self, context: ThresholdContext) -> jax.Array:
        """The magnitude that `density` of the residual's entries reach."""
        residual = context.residual
        size, wanted = residual.size, max(_MIN_SAMPLE, int(_SAMPLE_HITS / self.density))
        if size > wanted:
            noise = jax.random.bits(context.key, (), jnp.uint32)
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
    """Every `frequency` exchanges, clips the residual to `multiple` thresholds, at a loss."""

    multiple: float = 5.0
    frequency: int = 5

    def __post_init__(self) -> None:
        if not (self.multiple >= 1 and self.frequency >= 1):
            raise ValueError(f"multiple and frequency must be at least 1: {self}.")

    def __call__(self, residual: jax.Array, threshold: jax.Array, step: jax.Array) -> jax.Array:
        """`step` counts the exchanges, from 0."""
        due = (step > 0) & (step % self.frequency == 0)
        limit = jnp.where(due, self.multiple * threshold, jnp.inf)
        return jnp.clip(residual, -limit, limit)


def average_threshold(
    thresholds: ArrayLike | Sequence[float], *, axis_name: Hashable | None = None
) -> jax.Array:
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
