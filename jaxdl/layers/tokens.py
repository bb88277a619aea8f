"""A learnt token at the start of a sequence, and the step that is read from there."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxdl._util import masking
from jaxdl.layers.base import BuiltIn, Context, Params, Result, State
from jaxdl.layers.sequences import expect_sequence, time_mask, without_time


@dataclasses.dataclass(frozen=True)
class ClassToken(BuiltIn):
    """Puts the learnt vector `embedding`, at first zero, before each sequence.

    (batch, time, features) -> (batch, 1 + time, features).
    """

    def init(self, key: jax.Array, *xs: jax.ShapeDtypeStruct) -> tuple[Params, State]:
        return {"embedding": jnp.zeros(expect_sequence(xs[0]), jnp.float32)}, {}

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        x, (mask,) = ctx.cast(xs[0]), ctx.masks
        # Repeated before it is cast, so that its gradient is summed in float32.
        token = ctx.cast(jnp.broadcast_to(params["embedding"], (len(x), 1, x.shape[-1])))
        if mask is not None and mask.ndim == 2:
            mask = jnp.pad(mask, ((0, 0), (1, 0)), constant_values=True)
        return Result(jnp.concatenate([token, x], axis=1), mask=mask)


@dataclasses.dataclass(frozen=True)
class FirstTimeStep(BuiltIn):
    """Each sequence's first unmasked step; zeros if it has none.

    (batch, time, features) -> (batch, features).
    """

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        (x,) = xs
        expect_sequence(x)
        real = time_mask(ctx.masks[0], x)
        if real is None:
            return Result(x[:, 0], mask=None)
        y = jnp.take_along_axis(x, real.argmax(1)[:, None, None], axis=1)[:, 0]
        return Result(masking.fill(y, real.any(1)), mask=without_time(ctx.masks[0]))
