"""Convolutions with a few channels in each group, as a sum of depthwise ones.

The n-th term reads the n-th channel of every group. Such groups are too narrow for matrix products.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxdl.kernels.conv import direct, unrolled
from jaxdl.kernels.conv.vendor import Conv


def forward(conv: Conv, x: jax.Array, w: jax.Array) -> jax.Array:
    terms = zip(_by_term(conv, x), _filters_by_term(w), strict=True)
    return functools.reduce(lax.add, (unrolled.depthwise(_depthwise(conv), *t) for t in terms))


def backward_data(conv: Conv, w: jax.Array, dout: jax.Array) -> jax.Array:
    return forward(*direct.data_gradient_as_forward(conv, w, dout))


def backward_filter(conv: Conv, x: jax.Array, dout: jax.Array) -> jax.Array:
    dw = lax.map(lambda x: unrolled.depthwise_filter(_depthwise(conv), x, dout), _by_term(conv, x))
    return jnp.moveaxis(dw[:, :, :, 0], 0, 2)


def _depthwise(conv: Conv) -> Conv:
    return dataclasses.replace(conv, channels=conv.groups)


def _by_term(conv: Conv, x: jax.Array) -> jax.Array:
    """(channels of a group, batch, height, width, groups)."""
    return jnp.moveaxis(x.reshape(*x.shape[:3], conv.groups, -1), 4, 0)


def _filters_by_term(w: jax.Array) -> jax.Array:
    return jnp.moveaxis(w, 2, 0)[:, :, :, None]
