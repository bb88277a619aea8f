"""Convolution passes put in the forms that XLA's CPU libraries are fast at.

Those are the matrix product, and the convolution of NHWC images with HWIO filters. XLA converts
other layouts to that one only outside loops and branches.
"""

import jax
from jax import lax

from jaxdl.kernels.blocking import block_size, bytes_per_image, sum_blocks
from jaxdl.kernels.conv import subpixel, vendor
from jaxdl.kernels.conv.vendor import NHWC, Conv
from jaxdl.kernels.geometry import Window, pad_image, unstrided_window

_BLOCK_BYTES = 3 << 20
_MIN_BLOCK_IMAGES = 8


def transposed_filter(conv: Conv, w: jax.Array) -> jax.Array:
    """The HWIO filter that takes `dout`, spread out by the stride, to the data gradient."""
    return lax.rev(vendor.regroup(conv, w), (0, 1)).swapaxes(2, 3)


def data_gradient_as_forward(
    conv: Conv, w: jax.Array, dout: jax.Array
) -> tuple[Conv, jax.Array, jax.Array]:
    """The unstrided convolution, and its images and filter, whose output is the data gradient."""
    window = conv.window
    dout = pad_image(dout, ((0, 0), (0, 0)), spread=window.stride)
    back = unstrided_window(dout, window.size, window.dilation, window.transposed_padding)
    return Conv(back, conv.filters, conv.channels, conv.groups), dout, transposed_filter(conv, w)


def backward_data(conv: Conv, w: jax.Array, dout: jax.Array) -> jax.Array:
    return lax.conv_general_dilated(
        dout,
        transposed_filter(conv, w),
        (1, 1),
        conv.window.transposed_padding,
        lhs_dilation=conv.window.stride,
        rhs_dilation=conv.window.dilation,
        dimension_numbers=NHWC,
        feature_group_count=conv.groups,
    )


def subpixel_data(conv: Conv, w: jax.Array, dout: jax.Array) -> jax.Array:
    """One unstrided convolution, with a set of output channels for each place within a stride."""
    phases = subpixel.split(conv.window, w)
    filters = phases.filters.transpose(0, 1, 5, 2, 3, 4).reshape(*phases.size, conv.filters, -1)
    out = lax.conv_general_dilated(dout, filters, (1, 1), phases.padding, dimension_numbers=NHWC)
    return phases.weave(out.reshape(*out.shape[:3], *conv.window.stride, -1).swapaxes(2, 3))


def blocked_filter(conv: Conv, x: jax.Array, dout: jax.Array) -> jax.Array:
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

    size = block_size(bytes_per_image(x, dout), _BLOCK_BYTES, _MIN_BLOCK_IMAGES)
    return sum_blocks(of_block, size, x, dout).transpose(1, 2, 0, 3)


def pointwise(conv: Conv, x: jax.Array, w: jax.Array) -> jax.Array:
    seen = _seen(conv.window, x)
    return (seen.reshape(-1, conv.channels) @ w[0, 0]).reshape(*seen.shape[:3], conv.filters)


def pointwise_data(conv: Conv, w: jax.Array, dout: jax.Array) -> jax.Array:
    seen = (dout.reshape(-1, conv.filters) @ w[0, 0].T).reshape(*dout.shape[:3], conv.channels)
    return pad_image(seen, conv.window.transposed_padding, spread=conv.window.stride)


def pointwise_filter(conv: Conv, x: jax.Array, dout: jax.Array) -> jax.Array:
    def of_block(x: jax.Array, dout: jax.Array) -> jax.Array:
        return _seen(conv.window, x).reshape(-1, conv.channels).T @ dout.reshape(-1, conv.filters)

    size = block_size(bytes_per_image(x, dout), _BLOCK_BYTES)
    return sum_blocks(of_block, size, x, dout)[None, None]


def _seen(window: Window, x: jax.Array) -> jax.Array:
    return window.views(pad_image(x, window.padding))[0]
