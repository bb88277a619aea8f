"""Pooling over windows of images, and over whole images or sequences."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxdl import kernels
from jaxdl._util import masking
from jaxdl.kernels.geometry import Padding, Size, as_pair
from jaxdl.layers.base import BuiltIn, Context, Params, Result, State
from jaxdl.layers.checks import store_tuples
from jaxdl.layers.images import as_images
from jaxdl.layers.sequences import without_time


@dataclasses.dataclass(frozen=True)
class _Pool2D(BuiltIn):
    window: Size = 2
    _: dataclasses.KW_ONLY
    stride: Size | None = None
    padding: Padding = "VALID"

    def __post_init__(self) -> None:
        store_tuples(self, "window", "stride", "padding")
        as_pair(self.window, f"{type(self).__name__}: window")

    def _options(self, ctx: Context) -> dict[str, Any]:
        return {"stride": self.stride, "padding": self.padding, "forward_mode": ctx.forward_mode}


@dataclasses.dataclass(frozen=True)
class MaxPool2D(_Pool2D):
    """The maximum of each window. The options are `kernels.max_pool`'s."""

    def apply(self, params: Params, state: State, ctx: Context, *xs: Any) -> Result:
        return Result(kernels.max_pool(as_images(ctx, xs[0]), self.window, **self._options(ctx)))


@dataclasses.dataclass(frozen=True)
class AvgPool2D(_Pool2D):
    """The mean of each window. The options are `kernels.avg_pool`'s."""

    _: dataclasses.KW_ONLY
    count_padding: bool = True

    def apply(self, params: Params, state: State, ctx: Context, *xs: Any) -> Result:
        settings = {**self._options(ctx), "count_padding": self.count_padding}
        return Result(kernels.avg_pool(as_images(ctx, xs[0]), self.window, **settings))


def _positions(ctx: Context, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`x` as (batch, positions, channels), and which positions are real."""
    if x.ndim < 3:
        raise ValueError(f"it takes images or sequences, got shape {x.shape}.")
    real = masking.combine(jnp.ones(x.shape[:-1], bool), *ctx.masks)
    shape = (x.shape[0], math.prod(x.shape[1:-1]))
    return ctx.cast(x).reshape(*shape, x.shape[-1]), real.reshape(shape)


@dataclasses.dataclass(frozen=True)
class GlobalAvgPool(BuiltIn):
    """Each channel's mean over an image or over a sequence's unmasked steps; 0 if it has none."""

    def apply(self, params: Params, state: State, ctx: Context, *xs: Any) -> Result:
        x, real = _positions(ctx, xs[0])
        total = masking.at_least_float32(masking.fill(x, real)).sum(1)
        mean = total / jnp.maximum(real.sum(1, keepdims=True), 1)
        return Result(mean.astype(x.dtype), mask=without_time(ctx.masks[0]))


@dataclasses.dataclass(frozen=True)
class GlobalMaxPool(BuiltIn):
    """Each channel's maximum over an image or a sequence's unmasked steps; 0 if it has none.

    As in `MaxPool2D`, the first maximum gets the whole gradient.
    """

    def apply(self, params: Params, state: State, ctx: Context, *xs: Any) -> Result:
        x, real = _positions(ctx, xs[0])
        winner = masking.fill(x, real, -math.inf).argmax(1, keepdims=True)
        best = masking.fill(jnp.take_along_axis(x, winner, axis=1)[:, 0], real.any(1))
        return Result(best, mask=without_time(ctx.masks[0]))
