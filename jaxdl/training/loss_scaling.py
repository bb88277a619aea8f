"""Dynamic loss scaling, which keeps float16's gradients between underflow and overflow."""

import functools
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from jaxdl._util.types import AxisName
from jaxdl.network.plan import Plan

T = TypeVar("T")
R = TypeVar("R")

# Powers of two, so that scaling rounds nothing. The first is the largest that float16 holds.
_FIRST, _LEAST, _MOST = 2.0**15, 2.0**-15, 2.0**30
HALVINGS = round(math.log2(_FIRST / _LEAST))
_UPDATES_TO_DOUBLE = 2000


def uses_float16(plan: Plan) -> bool:
    return any(step.dtype == jnp.float16 for step in plan.steps)


@struct.dataclass
class LossScale:
    """The backward pass runs at `factor` times the loss. `age` counts updates since it changed."""

    factor: jax.Array | np.ndarray
    age: jax.Array | np.ndarray

    @classmethod
    def first(cls) -> "LossScale":
        return cls(np.array(_FIRST, np.float32), np.zeros((), np.int32))

    def around(
        self, loss_of: Callable[[T], tuple[jax.Array, R]], headroom: float = 1
    ) -> Callable[[T], tuple[jax.Array, R]]:
        """The same function with the same derivatives, which are scaled only on their way through.

        `headroom` divides the factor.
        """
        factor = jnp.asarray(self.factor / headroom)

        def scaled(params: T) -> tuple[jax.Array, R]:
            loss, rest = loss_of(jax.tree.map(lambda p: _scale_gradient(p, 1 / factor), params))
            return _scale_gradient(loss, factor), rest

        return scaled

    @property
    def can_fall(self) -> jax.Array:
        """At the least factor a gradient that is not finite is a real fault, and must show."""
        return jnp.asarray(self.factor > _LEAST)

    def after(self, overflowed: jax.Array) -> "LossScale":
        is_due = self.age + 1 >= _UPDATES_TO_DOUBLE
        grown = jnp.where(is_due, jnp.minimum(2 * self.factor, _MOST), self.factor)
        return LossScale(
            jnp.where(overflowed, self.factor / 2, grown),
            jnp.where(overflowed | is_due, 0, self.age + 1),
        )


def any_non_finite(tree: object, axis_name: AxisName) -> jax.Array:
    """In any float, on any device."""
    floats = (leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.inexact))
    found = functools.reduce(jnp.logical_or, (~jnp.isfinite(leaf).all() for leaf in floats))
    return found if axis_name is None else lax.psum(found.astype(jnp.int32), axis_name) > 0


def without_overflow(grads: T, overflowed: jax.Array, loss: jax.Array) -> T:
    """With zeros where the scale overflowed, which observers would take for a run's failure."""
    is_harmless = overflowed & jnp.isfinite(loss)
    return jax.tree.map(lambda g: jnp.where(is_harmless & ~jnp.isfinite(g), 0, g), grads)


@jax.custom_jvp
def _scale_gradient(x: jax.Array, factor: jax.Array) -> jax.Array:
    return x


@_scale_gradient.defjvp
def _scaled_tangent(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x, factor), (tangent, _) = primals, tangents
    return x, (tangent * factor).astype(tangent.dtype)
