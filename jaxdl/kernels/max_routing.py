"""Max pooling as routing: find each window's winner, carry values from it and gradients to it.

The winner is the first maximum in row-major order. A NaN beats every number, and padding never
wins. Knowing it spares the backward pass XLA's serial select-and-scatter. Images are NHWC.

GPUs take the unrolled forms too. XLA fuses each pass into one kernel, and makes four or five of its
own `reduce_window` and its gradient, which move two to four times the bytes.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdl._util.meshes import vary_like
from jaxdl.kernels.geometry import Pair, Window, pad_image

_MAX_UNROLLED_TAPS = 25
_MAX_SIDE = np.iinfo(np.int8).max

Winner = jax.Array | tuple["Winner", ...]
Carrier = Callable[..., jax.Array]


class Routing(NamedTuple):
    """`find(window, x)` gives what `gather(window, winner, x)` and `scatter` take as `winner`."""

    find: Callable[[Window, jax.Array], Winner]
    gather: Carrier
    scatter: Carrier


def choose(window: Window) -> str:
    """The key in `ALGORITHMS` for this window; unrolling a large one is slow to compile."""
    if window.taps <= _MAX_UNROLLED_TAPS:
        return "unrolled"
    return "indexed|separable" if max(window.size) <= _MAX_SIDE else "indexed"


def _views(window: Window, x: jax.Array) -> list[jax.Array]:
    return window.views(pad_image(x, window.padding, -math.inf))


def maxima(window: Window, x: jax.Array) -> jax.Array:
    return functools.reduce(lax.max, _views(window, x))


def _find_tap(window: Window, x: jax.Array) -> jax.Array:
    """The winner's number within its window, as int8."""
    views, best = _views(window, x), maxima(window, x)
    winner = jnp.full_like(best, window.taps - 1, dtype=jnp.int8)
    for tap in reversed(range(window.taps - 1)):
        winner = jnp.where((views[tap] == best) | jnp.isnan(views[tap]), np.int8(tap), winner)
    if not any(low for low, _ in window.padding):
        return winner
    # Padding ties only in a window that is all -inf, and comes first only above or to the left.
    rows, columns = (
        np.maximum(window.padding[a][0] - np.arange(window.out[a]) * window.stride[a], 0)
        for a in (0, 1)
    )
    first_real = (rows[:, None] * window.size[1] + columns).astype(np.int8)
    return jnp.where(best == -math.inf, first_real[None, :, :, None], winner)


def _gather_tap(window: Window, winner: jax.Array, x: jax.Array) -> jax.Array:
    out, *others = _views(window, x)
    for tap, view in enumerate(others, start=1):
        out = jnp.where(winner == tap, view, out)
    return out


def _scatter_tap(window: Window, winner: jax.Array, dout: jax.Array) -> jax.Array:
    """Cuts the image into stride-sized tiles; each cell asks the windows over it if it won."""
    tiles, edges, overlaps = zip(*(_tiling(window, axis) for axis in (0, 1)), strict=True)
    winner, dout = pad_image(winner, edges, -1), pad_image(dout, edges)
    shares = []
    for (rows, i), (columns, j) in itertools.product(*overlaps):
        tap = np.where((i[:, None] >= 0) & (j >= 0), i[:, None] * window.size[1] + j, -2)
        over = (slice(None), rows, None, columns, None)
        won = winner[over] == tap.astype(np.int8)[None, None, :, None, :, None]
        shares.append(jnp.where(won, dout[over], 0))
    covered = tiles[0] * window.stride[0], tiles[1] * window.stride[1]
    dx = functools.reduce(lax.add, shares).reshape(dout.shape[0], *covered, dout.shape[3])
    return dx[:, : window.image[0], : window.image[1]]


def _tiling(window: Window, axis: int) -> tuple[int, Pair, list[tuple[slice, np.ndarray]]]:
    """Along one axis: the number of tiles, how to pad the output, and each window over a tile.

    A window comes as a slice of the padded output, and its tap on each of the tile's cells or -1.
    """
    size, stride, low = window.size[axis], window.stride[axis], window.padding[axis][0]
    tiles = math.ceil(window.image[axis] / stride)
    back, ahead = (size - 1 - low) // stride, math.ceil(low / stride)
    overlaps = []
    for start in range(back + ahead + 1):
        taps = (back - start) * stride + low + np.arange(stride)
        overlaps.append((slice(start, start + tiles), np.where(taps < size, taps, -1)))
    return tiles, (back, tiles + ahead - window.out[axis]), overlaps


def _find_cell(window: Window, x: jax.Array) -> jax.Array:
    """The winner's number within its image."""
    cells = math.prod(window.image)
    numbers = jnp.arange(cells, dtype=jnp.int32).reshape(1, *window.image, 1)

    def better(
        left: tuple[jax.Array, jax.Array], right: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        (a, a_cell), (b, b_cell) = left, right
        tied = (a == b) | (jnp.isnan(a) & jnp.isnan(b))
        keep = jnp.where(tied, a_cell < b_cell, (a > b) | jnp.isnan(a))
        return jnp.where(keep, a, b), jnp.where(keep, a_cell, b_cell)

    return lax.reduce_window(
        (x, jnp.zeros_like(x, dtype=jnp.int32) + numbers),
        (x.dtype.type(-math.inf), np.int32(cells)),
        better,
        (1, *window.size, 1),
        (1, *window.stride, 1),
        ((0, 0), *window.padding, (0, 0)),
    )[1]


def _flat(x: jax.Array) -> jax.Array:
    return x.reshape(x.shape[0], x.shape[1] * x.shape[2], x.shape[3])


def _gather_cell(window: Window, winner: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.take_along_axis(_flat(x), _flat(winner), axis=1).reshape(winner.shape)


def _scatter_cell(window: Window, winner: jax.Array, dout: jax.Array) -> jax.Array:
    batch, channels = dout.shape[0], dout.shape[3]
    dx = jnp.zeros_like(dout, shape=(batch, math.prod(window.image), channels))
    cells = jnp.arange(batch)[:, None, None], _flat(winner), jnp.arange(channels)[None, None]
    return dx.at[cells].add(_flat(dout)).reshape(batch, *window.image, channels)


def _by_axis(window: Window) -> tuple[Window, Window]:
    """Along each row, and then down the rows' results: the same winner from h + w taps."""
    (height, width), (down, across), (rows, columns) = window.size, window.stride, window.padding
    first = dataclasses.replace(
        window, size=(1, width), stride=(1, across), padding=((0, 0), columns)
    )
    return first, Window(first.out, (height, 1), (down, 1), (1, 1), (rows, (0, 0)))


def _find_by_axis(window: Window, x: jax.Array) -> Winner:
    across, down = _by_axis(window)
    column = _find_tap(across, x)
    return column, _find_tap(down, _gather_tap(across, column, x))


def _gather_by_axis(window: Window, winner: tuple[jax.Array, jax.Array], x: jax.Array) -> jax.Array:
    across, down = _by_axis(window)
    return _gather_tap(down, winner[1], _gather_tap(across, winner[0], x))


def _scatter_by_axis(
    window: Window, winner: tuple[jax.Array, jax.Array], dout: jax.Array
) -> jax.Array:
    across, down = _by_axis(window)
    return _scatter_tap(across, winner[0], _scatter_tap(down, winner[1], dout))


def _by_platform(cpu: Routing, default: Routing) -> Routing:
    """The winner comes in both forms, of which the other platform's is zeros."""

    def find(window: Window, x: jax.Array) -> Winner:
        finders = [functools.partial(routing.find, window, x) for routing in (cpu, default)]
        shapes = [jax.eval_shape(finder) for finder in finders]
        blank = vary_like(jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes), x)
        return lax.platform_dependent(
            cpu=lambda: (finders[0](), blank[1]), default=lambda: (blank[0], finders[1]())
        )

    def either(on_cpu: Carrier, elsewhere: Carrier) -> Carrier:
        return lambda window, winner, values: lax.platform_dependent(
            cpu=lambda: on_cpu(window, winner[0], values),
            default=lambda: elsewhere(window, winner[1], values),
        )

    return Routing(find, either(cpu.gather, default.gather), either(cpu.scatter, default.scatter))


_INDEXED = Routing(_find_cell, _gather_cell, _scatter_cell)
_SEPARABLE = Routing(_find_by_axis, _gather_by_axis, _scatter_by_axis)
ALGORITHMS = {
    "unrolled": Routing(_find_tap, _gather_tap, _scatter_tap),
    "indexed": _INDEXED,
    "separable": _SEPARABLE,
    # A scatter is slow on a TPU, and on a GPU adds in no fixed order.
    "indexed|separable": _by_platform(_INDEXED, _SEPARABLE),
}
