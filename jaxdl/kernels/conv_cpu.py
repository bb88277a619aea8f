"""Convolution algorithms for the CPU, and the rules that choose among them.

XLA's CPU backend has a fast convolution only for NHWC images with HWIO filters, and converts
other forms to that one only outside loops and branches. So every pass here is written in that
form. experiments/benchmarks/kernels.py measures them.
"""

import functools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxdl.kernels import conv_vendor
from jaxdl.kernels.conv_vendor import NHWC, Conv
from jaxdl.kernels.geometry import Window, pad_image

Algorithm = Callable[[Conv, jax.Array, jax.Array], jax.Array]

_MAX_UNROLLED_TAPS = 49
_BLOCK_BYTES = 3 << 20
_MIN_BLOCK_IMAGES = 8


def choose(op: str, conv: Conv) -> str:
    """The key in `ALGORITHMS[op]` that is fastest for these sizes."""
    if 1 < conv.groups == conv.channels and conv.window.taps <= _MAX_UNROLLED_TAPS:
        return "depthwise"
    if conv.groups == 1 and conv.window.taps == 1:
        return "pointwise"
    return "blocked" if op == "conv2d_backward_filter" else "direct"


def _direct_data(conv: Conv, w: jax.Array, dout: jax.Array) -> jax.Array:
    flipped = lax.rev(conv_vendor.regroup(conv, w), (0, 1)).swapaxes(2, 3)
    return lax.conv_general_dilated(
        dout,
        flipped,
        (1, 1),
        conv.window.transposed_padding,
        lhs_dilation=conv.window.stride,
        rhs_dilation=conv.window.dilation,
        dimension_numbers=NHWC,
        feature_group_count=conv.groups,
    )


def _blocked_filter(conv: Conv, x: jax.Array, dout: jax.Array) -> jax.Array:
    """Transposes a few images at a time, so that the copies stay in cache."""

    def of_block(x: jax.Array, dout: jax.Array) -> jax.Array:
        by_group = x.reshape(*x.shape[:3], conv.groups, -1).transpose(4, 1, 2, 3, 0)
        return lax.conv_general_dilated(
            by_group.reshape(*by_group.shape[:3], -1),  # (channels / groups, H, W, groups * N)
            dout.transpose(1, 2, 0, 3),
            conv.window.dilation,
            conv.window.reached_padding,
            rhs_dilation=conv.window.stride,
            dimension_numbers=NHWC,
            feature_group_count=conv.groups,
        )

    return _sum_over_blocks(of_block, x, dout, _MIN_BLOCK_IMAGES).transpose(1, 2, 0, 3)


def _sum_over_blocks(
    f: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array, dout: jax.Array, at_least: int
) -> jax.Array:
    image_bytes = (math.prod(x.shape[1:]) + math.prod(dout.shape[1:])) * x.dtype.itemsize
    size = max(at_least, 1 << max(0, (_BLOCK_BYTES // image_bytes).bit_length() - 1))
    blocks, rest = divmod(x.shape[0], size)
    if blocks < 2:
        return f(x, dout)

    def add_block(index: jax.Array, total: jax.Array) -> jax.Array:
        return total + f(*(lax.dynamic_slice_in_dim(a, index * size, size) for a in (x, dout)))

    # The rows left over, or zeros of the right shape and mesh type.
    start = f(x[-rest:], dout[-rest:]) if rest else jnp.zeros_like(f(x[:size], dout[:size]))
    return lax.fori_loop(0, blocks, add_block, start)


def _seen(window: Window, x: jax.Array) -> jax.Array:
    return window.views(pad_image(x, window.padding))[0]


def _pointwise(conv: Conv, x: jax.Array, w: jax.Array) -> jax.Array:
    seen = _seen(conv.window, x)
    return (seen.reshape(-1, conv.channels) @ w[0, 0]).reshape(*seen.shape[:3], conv.filters)


def _pointwise_data(conv: Conv, w: jax.Array, dout: jax.Array) -> jax.Array:
    seen = (dout.reshape(-1, conv.filters) @ w[0, 0].T).reshape(*dout.shape[:3], conv.channels)
    return pad_image(seen, conv.window.transposed_padding, spread=conv.window.stride)


def _pointwise_filter(conv: Conv, x: jax.Array, dout: jax.Array) -> jax.Array:
    def of_block(x: jax.Array, dout: jax.Array) -> jax.Array:
        return _seen(conv.window, x).reshape(-1, conv.channels).T @ dout.reshape(-1, conv.filters)

    return _sum_over_blocks(of_block, x, dout, 1)[None, None]


def _shifted(window: Window, padded: jax.Array) -> list[jax.Array]:
    # Without the barrier XLA fuses the padding into every tap and cannot vectorise the loop.
    return window.views(lax.optimization_barrier(padded))


def _weigh(views: list[jax.Array], w: jax.Array) -> jax.Array:
    weights = w.reshape(len(views), 1, 1, 1, -1)
    return functools.reduce(operator.add, (view * weights[t] for t, view in enumerate(views)))


def _depthwise_views(conv: Conv, x: jax.Array) -> list[jax.Array]:
    per_filter = jnp.repeat(x, conv.filters // conv.channels, axis=3)
    return _shifted(conv.window, pad_image(per_filter, conv.window.padding))


def _depthwise(conv: Conv, x: jax.Array, w: jax.Array) -> jax.Array:
    """Shifted multiply-adds in one pass, where XLA would run a convolution per channel."""
    return _weigh(_depthwise_views(conv, x), w)


def _depthwise_data(conv: Conv, w: jax.Array, dout: jax.Array) -> jax.Array:
    window = conv.window
    spread = pad_image(dout, window.transposed_padding, spread=window.stride)
    image = spread.shape[1], spread.shape[2]
    back = Window(image, window.size, (1, 1), window.dilation, ((0, 0), (0, 0)))
    per_filter = _weigh(_shifted(back, spread), lax.rev(w, (0, 1)))
    if conv.filters == conv.channels:
        return per_filter
    return per_filter.reshape(*per_filter.shape[:3], conv.channels, -1).sum(4)


def _depthwise_filter(conv: Conv, x: jax.Array, dout: jax.Array) -> jax.Array:
    def of_block(x: jax.Array, dout: jax.Array) -> jax.Array:
        return jnp.stack([(view * dout).sum((0, 1, 2)) for view in _depthwise_views(conv, x)])

    return _sum_over_blocks(of_block, x, dout, 1).reshape(*conv.window.size, 1, conv.filters)


ALGORITHMS: dict[str, dict[str, Algorithm]] = {
    "conv2d": {
        "direct": conv_vendor.forward,
        "pointwise": _pointwise,
        "depthwise": _depthwise,
    },
    "conv2d_backward_data": {
        "direct": _direct_data,
        "pointwise": _pointwise_data,
        "depthwise": _depthwise_data,
    },
    "conv2d_backward_filter": {
        "blocked": _blocked_filter,
        "pointwise": _pointwise_filter,
        "depthwise": _depthwise_filter,
    },
}
