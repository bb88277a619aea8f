"""Built-in layers in stock `lax`, where their tuned kernels would hide what they compute.

The tuned forms also choose by the length, which is not known here.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxdl import kernels
from jaxdl import layers as L
from jaxdl._util import masking
from jaxdl.kernels.geometry import Edges, Sizes, place_pool
from jaxdl.kernels.sdpa import pattern, whole
from jaxdl.layers.attention import _Attention
from jaxdl.layers.base import Context, Params, Result, State
from jaxdl.layers.convolution import _Transposed
from jaxdl.layers.pooling import _Pool
from jaxdl.layers.sequences import positions, time_mask
from jaxdl.layers.weighted import add_bias
from jaxdl.network.plan import Plan


class _StockPool(_Pool):
    def _pool(
        self, kernel: Callable[..., jax.Array], ctx: Context, x: jax.Array, **options: bool
    ) -> jax.Array:
        window = place_pool(
            kernel.__name__, x.shape[1:-1], self.window, self.stride, self._padding()
        )
        where = (1, *window.size, 1), (1, *window.stride, 1), ((0, 0), *window.padding, (0, 0))
        if kernel is kernels.max_pool:
            return lax.reduce_window(x, -math.inf, lax.max, *where)
        total = lax.reduce_window(masking.at_least_float32(x), 0.0, lax.add, *where)
        if options["count_padding"]:
            return (total / window.taps).astype(x.dtype)
        cells = jnp.ones((1, *window.image, 1), total.dtype)
        return (total / lax.reduce_window(cells, 0.0, lax.add, *where)).astype(x.dtype)


class _StockTransposed(_Transposed):
    @staticmethod
    def _convolve_transposed(
        x: jax.Array,
        w: jax.Array,
        *,
        stride: Sizes,
        crops: Edges,
        dilation: Sizes,
        forward_mode: bool = False,
    ) -> jax.Array:
        reach = [d * (k - 1) for k, d in zip(w.shape[:-2], dilation, strict=True)]
        edges = [(r - low, r - high) for r, (low, high) in zip(reach, crops, strict=True)]
        flipped, axes = lax.rev(w, range(len(stride))), "HW"[: len(stride)]
        numbers = f"N{axes}C", f"{axes}IO", f"N{axes}C"
        ones = [1] * len(stride)
        return lax.conv_general_dilated(x, flipped, ones, edges, stride, dilation, numbers)


class _StockAttention(_Attention):
    def _attend(
        self,
        ctx: Context,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        *,
        mask: jax.Array | None,
        causal: bool = False,
        window: int | None = None,
    ) -> jax.Array:
        scale = 1 / math.sqrt(q.shape[3]) if self.scale is None else float(self.scale)
        mask = None if mask is None else lax.expand_dims(mask, (1, 2))
        options = pattern.Options(causal, window, scale, dropout=0.0)
        return whole.forward(options, pattern.Operands(q, k, v, mask, None))[0]


class _StockOutput(L.Output):
    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        if self.tied_to is None:
            return super().apply(params, state, ctx, *xs)
        scores = jnp.einsum("...f,uf->...u", *ctx.cast((xs[0], params["embedding"])))
        return Result(add_bias(params, scores))


class _StockPositionEmbedding(L.PositionEmbedding):
    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        """A step past `max_length` gives NaN, since a model cannot raise."""
        x = masking.at_least_float32(xs[0])
        if not jax.export.is_symbolic_dim(x.shape[1]):
            return super().apply(params, state, ctx, *xs)
        real = time_mask(ctx.masks[0], x)
        places = positions(None, x) if real is None else jnp.maximum(real.cumsum(1) - 1, 0)
        return Result(ctx.cast(x + jnp.take(params["embedding"], places, axis=0, mode="fill")))


class _StockReshape(L.Reshape):
    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        (mask,) = ctx.masks
        free = mask is not None and any(map(jax.export.is_symbolic_dim, mask.shape))
        if free and self.shape[0] != -1:
            raise ValueError(f"it keeps the time mask only at a length of {self.shape[0]}.")
        return super().apply(params, state, ctx, *xs)


_STOCK = (
    *(_StockPool, _StockTransposed, _StockAttention),
    *(_StockOutput, _StockPositionEmbedding, _StockReshape),
)


def with_stock_layers(plan: Plan) -> Plan:
    steps = (dataclasses.replace(step, layer=_stock(step.layer)) for step in plan.steps)
    return dataclasses.replace(plan, steps=tuple(steps))


def _stock(layer: L.Layer) -> L.Layer:
    kind = type(layer)
    stock = next((each for each in _STOCK if issubclass(kind, each.__bases__)), None)
    if stock is None or getattr(L, kind.__name__, None) is not kind:  # a user's subclass stays
        return layer
    changed = copy.copy(layer)
    object.__setattr__(changed, "__class__", _mixed(stock, kind))
    return changed


@functools.cache
def _mixed(stock: type, kind: type) -> type:
    """Under the layer's own name, which errors give."""
    return type(kind.__name__, (stock,) if issubclass(stock, kind) else (kind, stock), {})
