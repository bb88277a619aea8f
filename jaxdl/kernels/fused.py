"""Batch norm and max pooling in one, so that the normalised image is never written."""

import dataclasses

import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdl._util.types import AxisName
from jaxdl.kernels import normalization, operands
from jaxdl.kernels.geometry import Padding, Size
from jaxdl.kernels.normalization import BatchNormResult
from jaxdl.kernels.pooling import max_pool


def batch_norm_max_pool(
    x: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike,
    running_mean: ArrayLike,
    running_var: ArrayLike,
    window: Size,
    *,
    train: bool,
    stride: Size | None = None,
    padding: Padding = "VALID",
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
    layout: str = "NHWC",
    forward_mode: bool = False,
) -> BatchNormResult:
    """`batch_norm` with `max_pool` applied to its `out`. `mask` is None or (batch,).

    Normalising keeps or reverses the order within a channel, so this pools first and normalises a
    fraction of the data. A ReLU between the two can be applied to the result.

    `x` is (batch, height, width, channels), or NCHW, and `out` is smaller as by `max_pool`.
    """
    if mask is not None and jnp.ndim(mask) != 1:
        raise ValueError(f"batch_norm_max_pool: the mask must be (batch,), got {jnp.shape(mask)}.")
    prepared = normalization.prepare(
        x, scale, bias, running_mean, running_var, train, epsilon, momentum, mask, axis_name, layout
    )
    sign = jnp.where(prepared.scale < 0, -1, 1).astype(prepared.x.dtype)
    sign = operands.per_channel(sign, prepared.x, prepared.norm.axis)
    pooled = sign * max_pool(
        sign * prepared.x,
        window,
        stride=stride,
        padding=padding,
        layout=layout,
        forward_mode=forward_mode,
    )
    # The statistics are not those of `pooled`, so their gradient has to flow back by itself.
    norm = dataclasses.replace(prepared.norm, own_statistics=False)
    return dataclasses.replace(prepared, norm=norm, x=pooled).normalize(forward_mode)
