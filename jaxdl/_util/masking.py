"""Boolean masks over the leading axes of an array: (batch,) or (batch, time)."""

import functools
from typing import Any, NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdl._util.types import ArrayLike, ArrayT, AxisName, DTypeLike, Mask, Scalar, Shape


def along(leading: ArrayT, rank: int) -> ArrayT:
    """`leading` with axes of size 1 appended, up to `rank`."""
    return leading.reshape(leading.shape + (1,) * (rank - leading.ndim))


@overload
def combine(first: jax.Array, /, *masks: Mask) -> jax.Array: ...
@overload
def combine(first: np.ndarray | np.bool, /, *masks: Mask) -> np.ndarray: ...
@overload
def combine(*masks: ArrayT | None) -> ArrayT | None: ...
def combine(*masks: Any) -> Mask:
    """True where every mask is; None stands for all true."""
    given = [mask for mask in masks if mask is not None]
    rank = max((mask.ndim for mask in given), default=0)
    return functools.reduce(lambda a, b: a & b, (along(m, rank) for m in given)) if given else None


def fill(x: jax.Array, mask: Mask, value: Scalar = 0) -> jax.Array:
    """`x` with `value` in masked places. A product would let a NaN through; this does not."""
    return x if mask is None else jnp.where(along(mask, x.ndim), x, jnp.asarray(value, x.dtype))


def entry_weights(
    shape: Shape, mask: Mask, weights: ArrayLike | None, dtype: DTypeLike
) -> jax.Array:
    """A weight for each entry of `shape`: 0 where masked, else `weights` or 1."""
    given = jnp.ones((), dtype) if weights is None else jnp.asarray(weights, dtype)
    return fill(jnp.broadcast_to(along(given, len(shape)), shape), mask)


class Sums(NamedTuple):
    """A weighted sum and the sum of its weights."""

    total: jax.Array
    weight: jax.Array

    @classmethod
    def of(cls, values: jax.Array, weights: jax.Array) -> "Sums":
        """A value of weight 0 may be anything."""
        return cls((weights * fill(values, weights != 0)).sum(), weights.sum())

    def mean(self, axis_name: AxisName = None) -> jax.Array:
        """Over all devices of `axis_name`; 0 if the weights are all 0."""
        total, weight = self if axis_name is None else lax.psum(self, axis_name)
        return total / jnp.where(weight == 0, 1, weight)


def weighted_mean(values: jax.Array, weights: jax.Array, axis_name: AxisName = None) -> jax.Array:
    return Sums.of(values, weights).mean(axis_name)


def at_least_float32(x: ArrayLike) -> jax.Array:
    x = jnp.asarray(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
