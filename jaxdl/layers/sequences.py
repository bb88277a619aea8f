"""Vertices that remove or add the time axis."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxdl._util import masking
from jaxdl._util.types import Shaped
from jaxdl.layers.base import BuiltIn, Context, Params, Result, State
from jaxdl.layers.checks import check_sizes, expect_rank


def without_time(mask: jax.Array | None) -> jax.Array | None:
    """The mask once time is reduced away. A row with an empty sequence still counts."""
    return mask if mask is not None and mask.ndim == 1 else None


def time_mask(mask: jax.Array | None, x: jax.Array) -> jax.Array | None:
    """`mask` as (batch, time)."""
    return None if mask is None else jnp.broadcast_to(masking.along(mask, 2), x.shape[:2])


def positions(real: jax.Array | None, x: jax.Array) -> jax.Array:
    """For each step, how many real ones come before it: (batch or 1, time)."""
    if real is None:
        return jnp.arange(x.shape[1], dtype=jnp.int32)[None]
    return real.cumsum(1, dtype=jnp.int32) - real


def real_steps(mask: jax.Array | None, x: jax.Array) -> jax.Array:
    """As `time_mask`, but all true in place of None."""
    return masking.combine(jnp.ones(x.shape[:2], bool), mask)


def expect_sequence(x: Shaped) -> int:
    expect_rank(x, "batch", "time", "features")
    return x.shape[-1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LastTimeStep(BuiltIn):
    """Each sequence's last unmasked step; zeros if it has none.

    With `skip` it also reads the sequence's ids, and passes over the steps that have this one.

    (batch, time, features) -> (batch, features).
    """

    skip: int | None = None

    @property
    def arity(self) -> tuple[int, int]:  # type: ignore[override]
        return (1, 1) if self.skip is None else (2, 2)

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        x = xs[0]
        expect_sequence(x)
        real = time_mask(ctx.masks[0], x)
        if self.skip is not None:
            if xs[1].shape != x.shape[:2]:
                raise ValueError(f"its second input must be ids of shape {x.shape[:2]}.")
            real = masking.combine(real, xs[1] != self.skip)
        if real is None:
            return Result(x[:, -1], mask=None)
        last = x.shape[1] - 1 - real[:, ::-1].argmax(1)
        y = jnp.take_along_axis(x, last[:, None, None], axis=1)[:, 0]
        return Result(masking.fill(y, real.any(1)), mask=without_time(ctx.masks[0]))


@dataclasses.dataclass(frozen=True)
class RepeatOverTime(BuiltIn):
    """Repeats each row `steps` times, or along a second input, whose length and mask it takes.

    (batch, features) -> (batch, time, features).
    """

    steps: int | None = None
    arity = (1, 2)
    whole_inputs = (0,)

    def __post_init__(self) -> None:
        if self.steps is not None:
            check_sizes(self, "steps")

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        x = xs[0]
        expect_rank(x, "batch", "features")
        if (self.steps is None) != (len(xs) == 2) or (len(xs) == 2 and xs[1].ndim < 2):
            raise ValueError("give it either steps= or, as a second input, a sequence to follow.")
        steps = self.steps or xs[1].shape[1]
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return Result(jnp.repeat(x[:, None], steps, axis=1))
        # Repeated in float32, so that the gradient is summed in it.
        return Result(ctx.cast(jnp.repeat(masking.at_least_float32(x)[:, None], steps, axis=1)))
