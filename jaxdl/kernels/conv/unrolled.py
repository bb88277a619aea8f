"""Convolutions with too few terms per output for a matrix product, as one loop of multiply-adds."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdl.kernels.blocking import block_size, bytes_per_image, stored, sum_blocks
from jaxdl.kernels.conv import subpixel
from jaxdl.kernels.conv.vendor import Conv
from jaxdl.kernels.geometry import Edges, Sizes, pad_image, unstrided_window

_FOLDS = (8, 7, 6, 9, 10, 5, 11, 13, 4)
_BLOCK_BYTES = 8 << 20


def few_channels(conv: Conv, x: jax.Array, w: jax.Array) -> jax.Array:
    def weigh(padded: jax.Array, w: jax.Array) -> jax.Array:
        cells = itertools.product(conv.window.views(padded), range(conv.channels))
        rows = w.reshape(-1, 1, 1, 1, conv.filters)
        return _total(view[..., c : c + 1] * rows[n] for n, (view, c) in enumerate(cells))

    return stored(weigh, pad_image(x, conv.window.padding), w)


def depthwise(conv: Conv, x: jax.Array, w: jax.Array) -> jax.Array:
    """XLA would run a convolution per channel."""
    window = conv.window
    return _weigh(window.views(_padded(_per_filter(conv, x), window.padding)), w)


def depthwise_data(conv: Conv, w: jax.Array, dout: jax.Array) -> jax.Array:
    window = conv.window
    if window.dilation == (1, 1):
        phases = subpixel.split(window, w)
        views = _unstrided_views(_padded(dout, phases.padding), phases.size, (1, 1))
        weights = phases.filters.reshape(len(views), 1, 1, window.stride[0], 1, -1, conv.filters)
        terms = (view[:, :, None, :, None] * weights[tap] for tap, view in enumerate(views))
        per_filter = phases.weave(_total(terms))
    else:
        spread = _padded(dout, window.transposed_padding, window.stride)
        views = _unstrided_views(spread, window.size, window.dilation)
        per_filter = _weigh(views, lax.rev(w, (0, 1)))
    if conv.filters == conv.channels:
        return per_filter
    return per_filter.reshape(*per_filter.shape[:3], conv.channels, -1).sum(4)


def depthwise_filter(conv: Conv, x: jax.Array, dout: jax.Array) -> jax.Array:
    """Adds up a few columns as it multiplies, since XLA stores what it is about to reduce."""
    window = conv.window
    fold = next((n for n in _FOLDS if window.out[1] % n == 0), min(window.out[1], _FOLDS[0]))
    extra = -window.out[1] % fold
    left, right = window.padding[1]
    wider = (window.padding[0], (left, right + extra * window.stride[1]))

    def folded(padded: jax.Array, dout: jax.Array) -> jax.Array:
        views = dataclasses.replace(window, padding=wider).stacked_views(padded, 2)
        if extra:  # their `dout` is 0, but a NaN would survive that
            views = jnp.where(
                np.arange(views.shape[3]).reshape(1, 1, 1, -1, 1) < window.out[1], views, 0
            )
        products = (views * dout[:, :, None]).reshape(*views.shape[:3], -1, fold, conv.filters)
        return _total(products[:, :, :, :, column] for column in range(fold))

    def of_block(x: jax.Array, dout: jax.Array) -> jax.Array:
        padded = pad_image(_per_filter(conv, x), wider), pad_image(dout, ((0, 0), (0, extra)))
        return stored(folded, *padded).sum((0, 1, 3))

    size = block_size(
        bytes_per_image(x) + bytes_per_image(dout) * window.taps // fold, _BLOCK_BYTES
    )
    return sum_blocks(of_block, size, x, dout).reshape(*window.size, 1, conv.filters)


def _weigh(views: list[jax.Array], w: jax.Array) -> jax.Array:
    weights = w.reshape(len(views), 1, 1, 1, -1)
    return _total(view * weights[tap] for tap, view in enumerate(views))


def _total(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, terms)


def _per_filter(conv: Conv, x: jax.Array) -> jax.Array:
    return jnp.repeat(x, conv.filters // conv.channels, axis=3)


def _padded(x: jax.Array, edges: Edges, spread: Sizes = (1, 1)) -> jax.Array:
    # Without the barrier XLA fuses the padding into every tap and cannot vectorise the loop.
    return lax.optimization_barrier(pad_image(x, edges, spread=spread))


def _unstrided_views(x: jax.Array, size: Sizes, dilation: Sizes) -> list[jax.Array]:
    return unstrided_window(x, size, dilation, ((0, 0), (0, 0))).views(x)
