"""Convolution, pooling, batch norm, attention and more, with hand-written backward passes.

They work on plain arrays, so any JAX, Flax or Equinox model can call them.
"""

from jaxdl.kernels.channels import bias_add, bias_multiply, channel_sums, relu_backward
from jaxdl.kernels.conv.passes import conv2d, conv2d_backward_data, conv2d_backward_filter
from jaxdl.kernels.fused import batch_norm_max_pool
from jaxdl.kernels.inspection import Explanation, KernelCall, explain
from jaxdl.kernels.normalization import BatchNormResult, batch_norm, batch_norm_backward
from jaxdl.kernels.pooling import avg_pool, avg_pool_backward, max_pool, max_pool_backward
from jaxdl.kernels.sdpa.passes import attention
from jaxdl.kernels.swapping.accelerating import accelerate

__all__ = [
    "BatchNormResult",
    "Explanation",
    "KernelCall",
    "accelerate",
    "attention",
    "avg_pool",
    "avg_pool_backward",
    "batch_norm",
    "batch_norm_backward",
    "batch_norm_max_pool",
    "bias_add",
    "bias_multiply",
    "channel_sums",
    "conv2d",
    "conv2d_backward_data",
    "conv2d_backward_filter",
    "explain",
    "max_pool",
    "max_pool_backward",
    "relu_backward",
]
