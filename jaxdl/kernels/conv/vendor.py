"""The three convolution passes as single XLA convolutions, for cuDNN and the TPU to take over.

Images are NHWC and filters HWIO.
"""

import dataclasses

import jax
from jax import lax

from jaxdl.kernels.geometry import Window

NHWC = ("NHWC", "HWIO", "NHWC")


@dataclasses.dataclass(frozen=True)
class Conv:
    """A convolution's sizes, all but the batch's."""

    window: Window
    channels: int
    filters: int
    groups: int


def forward(conv: Conv, x: jax.Array, w: jax.Array) -> jax.Array:
    """out[n, p, q, k] = sum over i, j, c of x[n, p*s + i*d, q*s + j*d, c] * w[i, j, c, k]."""
    return lax.conv_general_dilated(
        x,
        w,
        conv.window.stride,
        conv.window.padding,
        rhs_dilation=conv.window.dilation,
        dimension_numbers=NHWC,
        feature_group_count=conv.groups,
    )


def backward_data(conv: Conv, w: jax.Array, dout: jax.Array) -> jax.Array:
    """Spreads `dout` out by the stride and correlates it with the flipped filter."""
    return lax.conv_general_dilated(
        dout,
        lax.rev(regroup(conv, w), (0, 1)),
        (1, 1),
        conv.window.transposed_padding,
        lhs_dilation=conv.window.stride,
        rhs_dilation=conv.window.dilation,
        dimension_numbers=("NHWC", "HWOI", "NHWC"),  # the form that XLA matches to cuDNN's
        feature_group_count=conv.groups,
    )


def backward_filter(conv: Conv, x: jax.Array, dout: jax.Array) -> jax.Array:
    """Correlates `x` with `dout`, the batch standing in for the channels."""
    return lax.conv_general_dilated(
        x,
        dout,
        conv.window.dilation,
        conv.window.reached_padding,
        rhs_dilation=conv.window.stride,
        dimension_numbers=("CHWN", "IHWO", "HWNC"),
        batch_group_count=conv.groups,
    )


def regroup(conv: Conv, w: jax.Array) -> jax.Array:
    """(h, w, channels / groups, filters) as (h, w, channels, filters / groups)."""
    size = conv.window.size
    split = w.reshape(*size, conv.channels // conv.groups, conv.groups, -1)
    return split.swapaxes(2, 3).reshape(*size, conv.channels, -1)
