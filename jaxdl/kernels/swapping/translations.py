"""JAX's convolutions and window reductions, in any layout, as calls of our kernels."""

import functools
import math
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxdl.kernels import dimensions
from jaxdl.kernels.geometry import Edges, Sizes, pad_image
from jaxdl.kernels.pooling import avg_pool, max_pool

Kernel = Callable[..., jax.Array]

_RANKS = (1, 2, 3)


def translate(eqn: core.JaxprEqn) -> Kernel | None:
    """A function of the equation's operands that gives its result, or None if there is none."""
    if (translation := _TRANSLATIONS.get(eqn.primitive.name)) is None:
        return None
    types = list(map(_type_of, (*eqn.invars, *eqn.outvars)))
    dtype, *others = {aval.dtype for aval in types}
    is_float = not others and jnp.issubdtype(dtype, jnp.floating)
    if not is_float or any(0 in aval.shape or any(aval.sharding.spec) for aval in types):
        return None
    if any(jax.export.is_symbolic_dim(size) for aval in types for size in aval.shape):
        return None  # the algorithms are chosen by size
    return translation(eqn)


def _type_of(variable: core.Var | core.Literal) -> jax.core.ShapedArray:
    return cast(jax.core.ShapedArray, variable.aval)


def _convolution(eqn: core.JaxprEqn) -> Kernel | None:
    options = eqn.params
    stride, spread, groups = (
        options[name] for name in ("window_strides", "lhs_dilation", "feature_group_count")
    )
    dilation, edges = options["rhs_dilation"], options["padding"]
    if len(stride) not in _RANKS or options["batch_group_count"] > 1:
        return None
    # Each lists the batch or filter axis, the channel axis, and then the spatial ones.
    x_axes, w_axes, out_axes = options["dimension_numbers"]

    def convolve(x: jax.Array, w: jax.Array) -> jax.Array:
        x = x.transpose(x_axes[0], *x_axes[2:], x_axes[1])
        w = w.transpose(*w_axes[2:], w_axes[1], w_axes[0])
        if max(spread) > 1 and max(stride) == groups == 1:
            reach = (d * (k - 1) for d, k in zip(dilation, w.shape, strict=False))
            crops = tuple((r - low, r - high) for r, (low, high) in zip(reach, edges, strict=True))
            flipped = lax.rev(w, range(len(stride)))
            y = dimensions.convolve_transposed(
                x, flipped, stride=spread, crops=crops, dilation=dilation
            )
        else:
            is_plain = max(spread) == 1 and np.min(edges) >= 0
            x, padding = (x, edges) if is_plain else (pad_image(x, edges, spread=spread), "VALID")
            y = dimensions.convolve(
                x, w, stride=stride, padding=padding, dilation=dilation, groups=groups
            )
        return y.transpose(np.argsort([out_axes[0], *out_axes[2:], out_axes[1]]))

    return convolve


def _pool(is_sum: bool, eqn: core.JaxprEqn) -> Kernel | None:
    options, ndim = eqn.params, len(eqn.params["padding"])
    size: Sizes = options["window_dimensions"]
    stride: Sizes = options["window_strides"]
    edges: Edges = options["padding"]
    pooled = [a for a in range(ndim) if (size[a], stride[a], *edges[a]) != (1, 1, 0, 0)]
    is_dilated = max((1, *options["base_dilation"], *options["window_dilation"])) > 1
    fits = all(0 <= edge < size[a] for a in pooled for edge in edges[a])
    if is_dilated or not fits or len(pooled) not in _RANKS:
        return None
    others = [a for a in range(ndim) if a not in pooled]
    order = [*others[:-1], *pooled, *others[-1:]]  # the last of the others serves as the channels
    window = [size[a] for a in pooled], [stride[a] for a in pooled], [edges[a] for a in pooled]

    def pool(x: jax.Array) -> jax.Array:
        channels = x.shape[others[-1]] if others else 1
        images = x.transpose(order).reshape(-1, *(x.shape[a] for a in pooled), channels)
        y = dimensions.pool(avg_pool if is_sum else max_pool, "pool", images, *window)
        y = y * math.prod(size) if is_sum else y
        shape = [_type_of(eqn.outvars[0]).shape[a] for a in order]
        return y.reshape(shape).transpose(np.argsort(order))

    return pool


_TRANSLATIONS: dict[str, Callable[[core.JaxprEqn], Kernel | None]] = {
    "conv_general_dilated": _convolution,
    "reduce_window_max": functools.partial(_pool, False),
    "reduce_window_sum": functools.partial(_pool, True),
}
