"""Convolution passes as one matrix product per group, over a copy of every window (im2col)."""

import math

import jax
import jax.numpy as jnp

from jaxdl.kernels.blocking import block_size, map_blocks, stored, sum_blocks
from jaxdl.kernels.conv import direct, subpixel
from jaxdl.kernels.conv.vendor import Conv
from jaxdl.kernels.geometry import Window, pad_image, unstrided_window

_BLOCK_BYTES = 4 << 20
_MIN_BLOCK_ROWS = 256


def forward(conv: Conv, x: jax.Array, w: jax.Array) -> jax.Array:
    return _correlate(conv.window, conv.groups, x, w)


def backward_data(conv: Conv, w: jax.Array, dout: jax.Array) -> jax.Array:
    window = conv.window
    if window.dilation != (1, 1):
        return forward(*direct.data_gradient_as_forward(conv, w, dout))
    phases = subpixel.split(window, w)
    # (*size, *stride, I, group, O) as (*size, O, group, *stride, I)
    filters = phases.filters.reshape(*phases.filters.shape[:5], conv.groups, -1)
    filters = filters.transpose(0, 1, 6, 5, 2, 3, 4).reshape(*phases.size, filters.shape[6], -1)
    out = _correlate(
        unstrided_window(dout, phases.size, (1, 1), phases.padding), conv.groups, dout, filters
    )
    out = out.reshape(*out.shape[:3], conv.groups, *window.stride, -1).transpose(
        0, 1, 4, 2, 5, 3, 6
    )
    return phases.weave(out.reshape(*out.shape[:5], conv.channels))


def backward_filter(conv: Conv, x: jax.Array, dout: jax.Array) -> jax.Array:
    window, groups = conv.window, conv.groups
    # XLA transposes the left operand. Putting `dout` there costs a transposed filter as well.
    few_rows = math.prod(dout.shape[:3]) <= conv.filters // groups

    def of_block(x: jax.Array, dout: jax.Array) -> jax.Array:
        patches = _patches(window, groups, x)
        by_group = dout.reshape(-1, groups, conv.filters // groups)
        if few_rows:
            return jnp.einsum("grk,rgf->gkf", patches, by_group)
        return stored(lambda rows: rows.transpose(1, 2, 0), by_group) @ patches

    total = sum_blocks(of_block, _images_per_block(window, x), x, dout)
    by_tap = total.transpose(1, 0, 2) if few_rows else total.transpose(2, 0, 1)
    return by_tap.reshape(*window.size, conv.channels // groups, conv.filters)


def _correlate(window: Window, groups: int, x: jax.Array, w: jax.Array) -> jax.Array:
    filters = w.reshape(-1, groups, w.shape[3] // groups).swapaxes(0, 1)

    def of_block(x: jax.Array) -> jax.Array:
        return (
            (_patches(window, groups, x) @ filters).swapaxes(0, 1).reshape(len(x), *window.out, -1)
        )

    return map_blocks(of_block, _images_per_block(window, x), x)


def _patches(window: Window, groups: int, x: jax.Array) -> jax.Array:
    """(groups, windows, taps * channels of a group)."""

    def copy(padded: jax.Array) -> jax.Array:
        views = window.stacked_views(padded, 3)
        return views.reshape(-1, window.taps, groups, x.shape[3] // groups).transpose(2, 0, 1, 3)

    patches = stored(copy, pad_image(x, window.padding))
    return patches.reshape(*patches.shape[:2], -1)


def _images_per_block(window: Window, x: jax.Array) -> int:
    windows = math.prod(window.out)
    image_bytes = windows * window.taps * x.shape[3] * x.dtype.itemsize
    return block_size(image_bytes, _BLOCK_BYTES, math.ceil(_MIN_BLOCK_ROWS / windows))
