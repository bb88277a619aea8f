"""`eqx.nn.BatchNorm`, with statistics that skip padding and span all devices."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from jaxdl._util import masking
from jaxdl._util.warning import warn
from jaxdl.kernels.moments import Statistics
from jaxdl.layers.base import Context
from jaxdl.layers.normalization import ONE_ROW


def row_axis(ctx: Context) -> str:
    """The name of the `vmap` over the rows: Equinox's usual one, unless the devices have it."""
    return "rows" if "batch" in _as_names(ctx.axis_name) else "batch"


class BatchNorm(eqx.nn.BatchNorm):
    """Stands in for `original`, on one example of (channels, ...) whose mask is `real`.

    Both of Equinox's modes keep their formulas and their state, so that the trained module goes on
    to compute the same without jaxdl.
    """

    statistics: Callable[[jax.Array], Statistics] = eqx.field(static=True)

    def __init__(self, original: eqx.nn.BatchNorm, ctx: Context, real: jax.Array | None) -> None:
        for field in dataclasses.fields(original):
            setattr(self, field.name, getattr(original, field.name))
        self.statistics = functools.partial(_statistics, ctx, real, _as_names(original.axis_name))

    def __call__(
        self,
        x: jax.Array,
        state: eqx.nn.State,
        *,
        key: jax.Array | None = None,
        inference: bool | None = None,
    ) -> tuple[jax.Array, eqx.nn.State]:
        if x.shape[:1] != (self.input_size,):
            raise ValueError(
                f"a BatchNorm of {self.input_size} channels got an example of shape {x.shape}. "
                "Equinox has the channels first: transpose the example."
            )
        wide = masking.at_least_float32(x)
        if self.inference if inference is None else inference:
            y, state = super().__call__(wide, state, inference=True)
            return y.astype(x.dtype), state
        update = self._update_average if self.mode == "ema" else self._update_sums
        (mean, var), state = update(state, *self.statistics(wide))
        spread = functools.partial(masking.along, rank=x.ndim)
        y = (wide - spread(mean)) * spread(lax.rsqrt(var + self.eps))
        if self.weight is not None and self.bias is not None:
            y = y * spread(self.weight) + spread(self.bias)
        return y.astype(x.dtype), state

    def _update_average(
        self, state: eqx.nn.State, count: jax.Array, *batch: jax.Array
    ) -> tuple[tuple[jax.Array, ...], eqx.nn.State]:
        """Mode "ema" normalises by the running statistics, which start as the first batch's."""
        assert self.ema_first_time_index is not None
        assert self.ema_state_index is not None
        first, old = state.get(self.ema_first_time_index), state.get(self.ema_state_index)
        new = self._blend(old, batch)
        new = tuple(jnp.where(first, own, mixed) for own, mixed in zip(batch, new, strict=True))
        state = _set(state, self.ema_first_time_index, False, count)
        return new, _set(state, self.ema_state_index, new, count)

    def _update_sums(
        self, state: eqx.nn.State, count: jax.Array, *batch: jax.Array
    ) -> tuple[tuple[jax.Array, ...], eqx.nn.State]:
        """Mode "batch" normalises by the batch's, and counts updates to debias the running ones."""
        assert self.batch_counter is not None
        assert self.batch_state_index is not None
        new = self._blend(state.get(self.batch_state_index), batch)
        state = _set(state, self.batch_counter, state.get(self.batch_counter) + 1, count)
        return batch, _set(state, self.batch_state_index, new, count)

    def _blend(
        self, old: tuple[jax.Array, ...], new: tuple[jax.Array, ...]
    ) -> tuple[jax.Array, ...]:
        return jax.tree.map(lambda a, b: self.momentum * a + (1 - self.momentum) * b, old, new)


def _set(
    state: eqx.nn.State, index: eqx.nn.StateIndex, value: object, count: jax.Array
) -> eqx.nn.State:
    """As for `kernels.batch_norm`, fewer than two values a channel leave the state alone."""

    def chosen(old: jax.Array, new: jax.Array) -> jax.Array:
        return jnp.where(count > 1, new, old).astype(old.dtype)

    return state.set(index, jax.tree.map(chosen, state.get(index), value))


def _statistics(
    ctx: Context, real: jax.Array | None, names: tuple[Hashable, ...], x: jax.Array
) -> Statistics:
    """The count, mean and biased variance of each channel, over the batch's unmasked entries.

    Of the norm's axis `names`, those of a `vmap` within the module count too. Any other stands for
    the batch, whatever it is called.
    """
    outer = (row_axis(ctx), *_as_names(ctx.axis_name))
    inner = tuple(name for name in names if name not in outer and _is_mapped(name))
    if math.prod(x.shape[1:]) * math.prod(map(lax.axis_size, (*inner, *outer))) == 1:
        warn(f"A BatchNorm in layer {ctx.path!r} {ONE_ROW}")
    real = _entries(ctx, real, inner, x)

    def total(values: jax.Array) -> jax.Array:
        own = masking.fill(values, real).sum(tuple(range(1, x.ndim)))
        return functools.reduce(lax.psum, (*inner, *outer), own)

    count = total(jnp.ones_like(x[:1]))[0]
    mean = total(x) / jnp.maximum(count, 1)
    return count, mean, total(jnp.square(x - masking.along(mean, x.ndim))) / jnp.maximum(count, 1)


def _entries(
    ctx: Context, real: jax.Array | None, inner: tuple[Hashable, ...], x: jax.Array
) -> jax.Array | None:
    """A row's mask, () or (time,), as one for `x`. Time is mapped over, or follows the channels."""
    if real is None or real.ndim == 0:
        return real
    if time := [name for name in inner if lax.axis_size(name) == len(real)]:
        return real[lax.axis_index(time[0])]
    if x.shape[1:2] == real.shape:
        return real[None]
    if ctx.row_mask is None:
        return None
    return ctx.row_mask[lax.axis_index(row_axis(ctx))]


def _as_names(axes: object) -> tuple[Hashable, ...]:
    return tuple(axes) if isinstance(axes, tuple | list) else () if axes is None else (axes,)


def _is_mapped(name: Hashable) -> bool:
    try:
        lax.axis_size(name)
    except NameError:
        return False
    return True
