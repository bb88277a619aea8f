"""Pooling over windows of sequences, images and volumes, and over the whole of them."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxdl import kernels
from jaxdl._util import masking
from jaxdl.kernels import dimensions
from jaxdl.kernels.geometry import Padding, Pair, Size, as_sizes
from jaxdl.layers.base import BuiltIn, Carry, Context, Params, Result, State
from jaxdl.layers.checks import check_sizes, store_tuples
from jaxdl.layers.sequences import without_time
from jaxdl.layers.windows import NOT_STEPPED, as_input, resized_mask, time_edges


@dataclasses.dataclass(frozen=True)
class _Pool(BuiltIn):
    window: Size = 2
    _: dataclasses.KW_ONLY
    stride: Size | None = None
    padding: Padding = "VALID"

    _rank: ClassVar[int] = 2

    def __post_init__(self) -> None:
        store_tuples(self, "window", "stride", "padding")
        as_sizes(self.window, f"{type(self).__name__}: window", self._rank)

    def _padding(self) -> Padding:
        return self.padding

    def _pool(
        self, kernel: Callable[..., jax.Array], ctx: Context, x: jax.Array, **options: bool
    ) -> jax.Array:
        planar = functools.partial(kernel, forward_mode=ctx.forward_mode, **options)
        return dimensions.pool(
            planar, kernel.__name__, x, self.window, self.stride, self._padding()
        )


@dataclasses.dataclass(frozen=True)
class _MaxPool(_Pool):
    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        return Result(self._pool(kernels.max_pool, ctx, as_input(ctx, xs[0], self._rank)))


@dataclasses.dataclass(frozen=True)
class MaxPool2D(_MaxPool):
    """The maximum of each window of (batch, height, width, channels), as by `kernels.max_pool`."""


@dataclasses.dataclass(frozen=True)
class MaxPool3D(_MaxPool):
    """The maximum of each window of a volume. The options are `MaxPool2D`'s, for three axes.

    (batch, depth, height, width, channels) -> (batch, new depth, new height, new width, channels).
    """

    _rank = 3


@dataclasses.dataclass(frozen=True)
class AvgPool2D(_Pool):
    """The mean of each window of (batch, height, width, channels), as by `kernels.avg_pool`."""

    _: dataclasses.KW_ONLY
    count_padding: bool = True

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        x = as_input(ctx, xs[0], 2)
        return Result(self._pool(kernels.avg_pool, ctx, x, count_padding=self.count_padding))


@dataclasses.dataclass(frozen=True)
class AvgPool3D(_Pool):
    """The mean of each window of a volume. The options are `AvgPool2D`'s, for three axes.

    (batch, depth, height, width, channels) -> (batch, new depth, new height, new width, channels).
    """

    _: dataclasses.KW_ONLY
    count_padding: bool = True

    _rank = 3

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        x = masking.at_least_float32(as_input(ctx, xs[0], 3))  # or it would be rounded twice
        y = self._pool(kernels.avg_pool, ctx, x, count_padding=self.count_padding)
        return Result(ctx.cast(y))


@dataclasses.dataclass(frozen=True)
class _Pool1D(_Pool):
    window: int = 2
    _: dataclasses.KW_ONLY
    stride: int | None = None

    _rank = 1

    def __post_init__(self) -> None:
        check_sizes(self, "window", *(() if self.stride is None else ("stride",)))
        super().__post_init__()
        self._padding()

    def _padding(self) -> tuple[Pair]:
        edges = time_edges(self.padding, self.window - 1)
        if edges is None or max(edges) >= self.window:
            raise ValueError(
                f"{type(self).__name__}: padding must be 'SAME', 'CAUSAL', 'VALID', an int or "
                f"(before, after), each from 0 to {self.window - 1}; got {self.padding!r}."
            )
        return (edges,)

    def _output_mask(self, ctx: Context) -> jax.Array | None:
        change = sum(self._padding()[0]) + 1 - self.window
        return resized_mask(ctx.masks[0], change, self.stride or self.window)

    def init_carry(self, max_length: int | None, *xs: jax.ShapeDtypeStruct) -> Carry:
        raise ValueError(NOT_STEPPED)


@dataclasses.dataclass(frozen=True)
class MaxPool1D(_Pool1D):
    """The maximum of each window of time steps. Masked steps count as padding, which never wins.

    `stride` defaults to `window`, and `padding` is as in `Conv1D`.

    (batch, time, features) -> (batch, new time, features).
    """

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        y = self._pool(kernels.max_pool, ctx, as_input(ctx, xs[0], 1, -math.inf))
        mask = self._output_mask(ctx)
        return Result(masking.fill(y, mask), mask=mask)


@dataclasses.dataclass(frozen=True)
class AvgPool1D(_Pool1D):
    """The mean of each window of time steps. Masked steps count as padding.

    That is as zeros, or with `count_padding=False` not at all. `stride` defaults to `window`, and
    `padding` is as in `Conv1D`.

    (batch, time, features) -> (batch, new time, features).
    """

    _: dataclasses.KW_ONLY
    count_padding: bool = True

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        x, (real,) = masking.at_least_float32(as_input(ctx, xs[0], 1)), ctx.masks
        mean = functools.partial(
            self._pool, kernels.avg_pool, ctx, count_padding=self.count_padding
        )
        y = mean(x)
        if not self.count_padding and real is not None and real.ndim == 2:
            share = mean(real[..., None].astype(x.dtype))
            y = y / jnp.where(share > 0, share, 1)
        return Result(ctx.cast(y), mask=self._output_mask(ctx))


def _positions(ctx: Context, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`x` as (batch, positions, channels), and which positions are real."""
    if x.ndim < 3:
        raise ValueError(f"it takes sequences, images or volumes, got shape {x.shape}.")
    real = masking.combine(jnp.ones(x.shape[:-1], bool), *ctx.masks)
    shape = (x.shape[0], math.prod(x.shape[1:-1]))
    return ctx.cast(x).reshape(*shape, x.shape[-1]), real.reshape(shape)


@dataclasses.dataclass(frozen=True)
class GlobalAvgPool(BuiltIn):
    """Each channel's mean over an image or over a sequence's unmasked steps; 0 if it has none.

    (batch, ..., channels) -> (batch, channels).
    """

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        x, real = _positions(ctx, xs[0])
        total = masking.at_least_float32(masking.fill(x, real)).sum(1)
        mean = total / jnp.maximum(real.sum(1, keepdims=True), 1)
        return Result(mean.astype(x.dtype), mask=without_time(ctx.masks[0]))


@dataclasses.dataclass(frozen=True)
class GlobalMaxPool(BuiltIn):
    """Each channel's maximum over an image or a sequence's unmasked steps; 0 if it has none.

    As in `MaxPool2D`, the first maximum gets the whole gradient.

    (batch, ..., channels) -> (batch, channels).
    """

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        x, real = _positions(ctx, xs[0])
        winner = masking.fill(x, real, -math.inf).argmax(1, keepdims=True)
        best = masking.fill(jnp.take_along_axis(x, winner, axis=1)[:, 0], real.any(1))
        return Result(best, mask=without_time(ctx.masks[0]))


POOLS = (MaxPool1D, MaxPool2D, MaxPool3D, AvgPool1D, AvgPool2D, AvgPool3D)
