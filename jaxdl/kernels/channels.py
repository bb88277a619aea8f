"""Per-channel arithmetic, and the ReLU backward pass.

`x` may have any rank from 2 up. Its channels are the last axis, or axis 1 with `layout="NCHW"`.
"""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdl._util.masking import at_least_float32
from jaxdl.kernels import operands
from jaxdl.kernels.inspection import program
from jaxdl.kernels.operands import per_channel


def bias_add(
    x: ArrayLike,
    bias: ArrayLike,
    *,
    multiplier: ArrayLike = 1,
    layout: str = "NHWC",
    forward_mode: bool = False,
) -> jax.Array:
    """`x + multiplier * bias`, with one bias per channel. Forward mode always works.

    `x` is (batch, ..., channels), or with "NCHW" (batch, channels, ...); `bias` is (channels,).
    """
    x, bias = operands.as_floats(x, bias)
    axis = operands.channel_axis("bias_add", x, layout, bias=bias)
    if jnp.ndim(multiplier):
        raise ValueError(f"bias_add: multiplier must be a scalar, got {jnp.shape(multiplier)}.")
    return program(_add, "bias_add", "elementwise", 1)(axis, x, bias, multiplier)


def bias_multiply(
    x: ArrayLike, bias: ArrayLike, *, layout: str = "NHWC", forward_mode: bool = False
) -> jax.Array:
    """`x * bias`, with the shapes of `bias_add`. Forward mode always works."""
    x, bias = operands.as_floats(x, bias)
    axis = operands.channel_axis("bias_multiply", x, layout, bias=bias)
    return program(_multiply, "bias_multiply", "elementwise", 1)(axis, x, bias)


def channel_sums(x: ArrayLike, *, layout: str = "NHWC", forward_mode: bool = False) -> jax.Array:
    """The sum over every axis but the channels', as (channels,). Forward mode always works."""
    (x,) = operands.as_floats(x)
    axis = operands.channel_axis("channel_sums", x, layout)
    terms = math.prod(n for a, n in enumerate(x.shape) if a != axis)
    return program(_sums, "channel_sums", "reduce", terms)(axis, x)


def relu_backward(x: ArrayLike, dout: ArrayLike, *, layout: str = "NHWC") -> jax.Array:
    """`dout` where `x > 0`, and 0 elsewhere: at 0 and at NaN too. All have one shape."""
    x, dout = operands.as_floats(x, dout)
    operands.check_layout("relu_backward", layout)
    operands.check_same_shape("relu_backward", x, dout)
    return program(_where_positive, "relu_backward", "elementwise", 1)(None, x, dout)


def _add(axis: int, x: jax.Array, bias: jax.Array, multiplier: jax.Array) -> jax.Array:
    return (at_least_float32(x) + per_channel(multiplier * at_least_float32(bias), x, axis)).astype(
        x.dtype
    )


def _multiply(axis: int, x: jax.Array, bias: jax.Array) -> jax.Array:
    return x * per_channel(bias, x, axis)


def _sums(axis: int, x: jax.Array) -> jax.Array:
    # Row by row first, which keeps the partial sums small and so the rounding error.
    within_row = tuple(a for a in range(1, x.ndim) if a != axis)
    return at_least_float32(x).sum(within_row).sum(0).astype(x.dtype)


def _where_positive(_: None, x: jax.Array, dout: jax.Array) -> jax.Array:
    return jnp.where(x > 0, dout, 0)
