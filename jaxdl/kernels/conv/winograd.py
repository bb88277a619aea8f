"""3x3 convolutions by Winograd's minimal filtering: a 4x4 tile takes 36 products, not 144.

Along one axis, 4 outputs are `OUT @ ((FILTER @ w) * (IN @ x))` for 6 inputs and 3 taps. Over both
axes and all channels, the elementwise product becomes 36 matrix products.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.polynomial import polynomial

from jaxdl.kernels.blocking import block_size, map_and_sum_blocks, map_blocks, stored
from jaxdl.kernels.conv.vendor import Conv
from jaxdl.kernels.geometry import Edges, Sizes, pad_image

TILE = 4
SPAN = TILE + 2
_BLOCK_BYTES = 1 << 20
_MIN_BLOCK_TILES = 128
# Closer to 1 in size than the usual 0, ±1, ±2, so that their powers magnify rounding less.
_POINTS = np.array([0, 5 / 8, -5 / 8, 3 / 2, -3 / 2])


def _powers(count: int) -> np.ndarray:
    """Evaluates a polynomial of `count` coefficients at the points, and at infinity."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


_OTHERS = [np.delete(_POINTS, n) for n in range(len(_POINTS))]
_OUT = _powers(TILE).T
_IN = np.array(
    [
        *(np.append(polynomial.polyfromroots(o), 0) for o in _OTHERS),
        polynomial.polyfromroots(_POINTS),
    ]
)
_FILTER = _powers(3) / np.append(np.prod(_POINTS[:, None] - _OTHERS, axis=1), 1)[:, None]
# Tiles are indexed (column, row), because rows are transformed first.
_BOTH_AXES = np.einsum("ai,bj->baij", _FILTER, _FILTER).reshape(SPAN**2, 9)
_FLIPPED = _BOTH_AXES[:, ::-1]


def tile_counts(image: Sizes) -> Sizes:
    return math.ceil(image[0] / TILE), math.ceil(image[1] / TILE)


def forward(conv: Conv, x: jax.Array, w: jax.Array) -> jax.Array:
    window, filters = conv.window, _filters(_BOTH_AXES, w)

    def of_block(x: jax.Array) -> jax.Array:
        return _outputs(_inputs(x, window.padding, window.out) @ filters, window.out)

    return map_blocks(of_block, _images_per_block(conv, window.out, x), x)


def backward_data(conv: Conv, w: jax.Array, dout: jax.Array) -> jax.Array:
    return backward(conv, dout, w, None)[0]


def backward_filter(conv: Conv, x: jax.Array, dout: jax.Array) -> jax.Array:
    return backward(conv, dout, None, x)[1]


def backward(
    conv: Conv, dout: jax.Array, w: jax.Array | None, x: jax.Array | None
) -> tuple[Any, Any]:  # None for the one that is not asked for
    """The data gradient, given `w`, and the filter gradient, given `x`, from one transform of dout.

    The first correlates `dout` with the flipped filter. The second is that correlation's adjoint
    for its filter, applied to `x`.
    """
    window = conv.window
    flipped = None if w is None else _filters(_FLIPPED, w)

    def of_block(dout: jax.Array, *x: jax.Array) -> tuple[jax.Array | None, jax.Array | None]:
        tiles = _inputs(dout, window.transposed_padding, window.image)
        dx = None
        if flipped is not None:
            dx = _outputs(jnp.einsum("ktf,kcf->ktc", tiles, flipped), window.image)
        return dx, jnp.einsum("ktc,ktf->kcf", _outputs_back(*x), tiles) if x else None

    size = _images_per_block(conv, window.image, dout)
    dx, total = map_and_sum_blocks(of_block, size, dout, *([] if x is None else [x]))
    if total is None:
        return dx, None
    dw = _FLIPPED.T.astype(dout.dtype) @ total.reshape(SPAN**2, -1)
    return dx, dw.reshape(3, 3, conv.channels, conv.filters)


def _filters(matrix: np.ndarray, w: jax.Array) -> jax.Array:
    return (matrix.astype(w.dtype) @ w.reshape(9, -1)).reshape(SPAN**2, *w.shape[2:])


def _images_per_block(conv: Conv, out: Sizes, x: jax.Array) -> int:
    """As few as stay in cache, but enough to make the products tall."""
    image_bytes = math.prod(out) * max(conv.channels, conv.filters) * x.dtype.itemsize
    return block_size(
        image_bytes, _BLOCK_BYTES, math.ceil(_MIN_BLOCK_TILES / math.prod(tile_counts(out)))
    )


def _mix(matrix: np.ndarray, parts: Sequence[jax.Array], axis: int) -> jax.Array:
    """`matrix @ parts` on a new `axis`, written so that XLA makes one vectorised loop of it."""
    shape = [-1 if a == axis else 1 for a in range(parts[0].ndim + 1)]
    # `mul` spreads the coefficients itself. Under `cond` or `checkpoint`, JAX would move a separate
    # broadcast out of the loop over blocks, and so write it to memory.
    terms = (
        lax.mul(lax.expand_dims(part, [axis]), c.reshape(shape))
        for part, c in zip(parts, matrix.T.astype(parts[0].dtype), strict=True)
    )
    return functools.reduce(lax.add, terms)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _inputs(x: jax.Array, padding: Edges, out: Sizes) -> jax.Array:
    """(36, tiles, channels) from overlapping 6x6 patches."""
    rows, columns = (
        (low, tiles * TILE + 2 - size - low)
        for (low, _), tiles, size in zip(padding, tile_counts(out), x.shape[1:3], strict=True)
    )

    def along(axis: int, x: jax.Array) -> jax.Array:
        ends = range(x.shape[axis] - SPAN + 1, x.shape[axis] + 1)
        return _mix(_IN, [lax.slice_in_dim(x, k, end, TILE, axis) for k, end in enumerate(ends)], 0)

    by_rows = stored(functools.partial(along, 1), pad_image(x, (rows, columns)))
    return along(3, by_rows).reshape(SPAN**2, -1, x.shape[3])


@functools.partial(jax.jit, static_argnums=1)
def _outputs(products: jax.Array, out: Sizes) -> jax.Array:
    rows, columns = tile_counts(out)
    images = products.shape[1] // (rows * columns)
    tiles = products.reshape(SPAN, SPAN, images, rows, columns, -1)
    by_columns = stored(lambda tiles: _mix(_OUT, _parts(tiles, 0), 4), tiles)
    whole = _mix(_OUT, _parts(by_columns, 0), 2).reshape(images, rows * TILE, columns * TILE, -1)
    return whole[:, : out[0], : out[1]]


@jax.jit
def _outputs_back(x: jax.Array) -> jax.Array:
    """The adjoint of `_outputs`."""
    images, height, width, channels = x.shape
    whole = pad_image(x, ((0, -height % TILE), (0, -width % TILE)))
    tiles = whole.reshape(images, -1, TILE, whole.shape[2] // TILE, TILE, channels)
    by_rows = _mix(_OUT.T, _parts(tiles, 2), 0)
    both = stored(lambda by_rows: _mix(_OUT.T, _parts(by_rows, 4), 0), by_rows)
    return both.reshape(SPAN**2, -1, channels)


def _parts(x: jax.Array, axis: int) -> list[jax.Array]:
    return [lax.index_in_dim(x, n, axis, keepdims=False) for n in range(x.shape[axis])]
