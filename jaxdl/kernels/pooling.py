"""Max and average pooling, and their backward passes."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxdl._util.masking import at_least_float32
from jaxdl._util.types import DTypeLike
from jaxdl.kernels import max_routing, operands
from jaxdl.kernels.geometry import Padding, Size, Sizes, Window, pad_image, place_pool
from jaxdl.kernels.inspection import program
from jaxdl.kernels.max_routing import Winner
from jaxdl.kernels.operands import from_nhwc, to_nhwc
from jaxdl.kernels.reverse_mode import reverse_only

T = TypeVar("T")

_MAX_UNROLLED_TAPS = 16


@dataclasses.dataclass(frozen=True)
class _Pool:
    window: Window
    layout: str
    algorithm: str
    count_padding: bool = True

    def forward(self, op: str, function: Callable[..., T], *arrays: Winner) -> T:
        return program(function, op, self.algorithm, self.window.taps)(self, *arrays)

    def backward(self, op: str, function: Callable[..., T], *arrays: Winner) -> T:
        per_cell = self.window.taps * math.prod(self.window.out) / math.prod(self.window.image)
        return program(function, op, self.algorithm, per_cell)(self, *arrays)


def max_pool(
    x: ArrayLike,
    window: Size,
    *,
    stride: Size | None = None,
    padding: Padding = "VALID",
    layout: str = "NHWC",
    forward_mode: bool = False,
) -> jax.Array:
    """The maximum of each window; `stride` defaults to `window`.

    The first maximum in row-major order gets the whole gradient. A NaN wins its window, and
    padding never does. The other options are those of `conv2d`.

    (batch, height, width, channels) -> (batch, new height, new width, channels), or NCHW.
    """
    (x,) = operands.as_floats(x)
    placed = _place("max_pool", x, window, stride, padding, layout)
    pool = _Pool(placed, layout, max_routing.choose(placed))
    return _max_forward(pool, x)[0] if forward_mode else _max_pool(pool, *reverse_only(x))


def max_pool_backward(
    x: ArrayLike,
    dout: ArrayLike,
    window: Size,
    *,
    stride: Size | None = None,
    padding: Padding = "VALID",
    layout: str = "NHWC",
    relu: bool = False,
) -> jax.Array:
    """The gradient of `max_pool(x)`, or with `relu=True` of `max_pool(relu(x))`.

    `dout` has the shape of the pool's output, and the result that of `x`.
    """
    x, dout = operands.vary_alike(*operands.as_floats(x, dout))
    placed = _place("max_pool_backward", x, window, stride, padding, layout, dout)
    pool = _Pool(placed, layout, max_routing.choose(placed))
    out, winner = _max_forward(pool, x)
    return _max_backward(pool, winner, jnp.where(out > 0, dout, 0) if relu else dout)[0]


def avg_pool(
    x: ArrayLike,
    window: Size,
    *,
    stride: Size | None = None,
    padding: Padding = "VALID",
    count_padding: bool = True,
    layout: str = "NHWC",
    forward_mode: bool = False,
) -> jax.Array:
    """The mean of each window; `stride` defaults to `window`.

    Padding counts as zeros, or with `count_padding=False` is left out of the mean.

    (batch, height, width, channels) -> (batch, new height, new width, channels), or NCHW.
    """
    (x,) = operands.as_floats(x)
    placed = _place("avg_pool", x, window, stride, padding, layout)
    pool = _Pool(placed, layout, "window_sum", count_padding)
    return _avg_forward(pool, x)[0] if forward_mode else _avg_pool(pool, *reverse_only(x))


def avg_pool_backward(
    x: ArrayLike,
    dout: ArrayLike,
    window: Size,
    *,
    stride: Size | None = None,
    padding: Padding = "VALID",
    count_padding: bool = True,
    layout: str = "NHWC",
) -> jax.Array:
    """The gradient of `avg_pool(x)`. Only the shape and dtype of `x` matter.

    `dout` has the shape of the pool's output, and the result that of `x`.
    """
    x, dout = operands.as_floats(x, dout)
    placed = _place("avg_pool_backward", x, window, stride, padding, layout, dout)
    return _avg_backward(_Pool(placed, layout, "window_sum", count_padding), None, dout)[0]


def _place(
    op: str,
    x: jax.Array,
    size: Size,
    stride: Size | None,
    padding: Padding,
    layout: str,
    dout: jax.Array | None = None,
) -> Window:
    batch, *image, channels = operands.image_shape(op, "the input", x.shape, layout)
    window = place_pool(op, image, size, stride, padding)
    if dout is not None:
        operands.check_dout(op, dout, (batch, *window.out, channels), layout)
    return window


def _max_and_winner(pool: _Pool, x: jax.Array) -> tuple[jax.Array, Winner]:
    routing = max_routing.ALGORITHMS[pool.algorithm]
    x = to_nhwc(x, pool.layout)
    winner = routing.find(pool.window, lax.stop_gradient(x))
    return from_nhwc(_maxima(pool, winner, x), pool.layout), winner


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _maxima(pool: _Pool, winner: Winner, x: jax.Array) -> jax.Array:
    # On the CPU, to compare again is faster than to read who won.
    if pool.algorithm == "unrolled" and jax.default_backend() == "cpu":
        return max_routing.maxima(pool.window, x)
    return max_routing.ALGORITHMS[pool.algorithm].gather(pool.window, winner, x)


@_maxima.defjvp
def _maxima_and_tangent(
    pool: _Pool, primals: tuple[Winner, jax.Array], tangents: tuple[Winner, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Only the winner counts, where JAX's rule for a maximum would share among ties."""
    (winner, x), gather = primals, max_routing.ALGORITHMS[pool.algorithm].gather
    return jax.jvp(functools.partial(gather, pool.window, winner), (x,), (tangents[1],))


def _route_back(pool: _Pool, winner: Winner, dout: jax.Array) -> jax.Array:
    scatter = max_routing.ALGORITHMS[pool.algorithm].scatter
    dx = scatter(pool.window, winner, at_least_float32(to_nhwc(dout, pool.layout)))
    return from_nhwc(dx.astype(dout.dtype), pool.layout)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _max_pool(pool: _Pool, x: jax.Array) -> jax.Array:
    return _max_forward(pool, x)[0]


def _max_forward(pool: _Pool, x: jax.Array) -> tuple[jax.Array, Winner]:
    return pool.forward("max_pool", _max_and_winner, x)


def _max_backward(pool: _Pool, winner: Winner, dout: jax.Array) -> tuple[jax.Array]:
    return (pool.backward("max_pool_backward", _route_back, winner, dout),)


_max_pool.defvjp(_max_forward, _max_backward)


def _window_sums(x: jax.Array, size: Sizes, stride: Sizes) -> jax.Array:
    if size[0] * size[1] > _MAX_UNROLLED_TAPS:
        return lax.reduce_window(
            x, x.dtype.type(0), lax.add, (1, *size, 1), (1, *stride, 1), "VALID"
        )
    window = Window((x.shape[1], x.shape[2]), size, stride, (1, 1), ((0, 0), (0, 0)))
    return functools.reduce(lax.add, window.views(lax.optimization_barrier(x)))


def _divisor(pool: _Pool, dtype: DTypeLike) -> np.ndarray:
    """How many cells each window's mean is over."""
    window = pool.window
    if pool.count_padding:
        return np.asarray(window.taps, dtype)
    starts = (np.arange(window.out[a]) * window.stride[a] - window.padding[a][0] for a in (0, 1))
    rows, columns = (
        np.minimum(start + window.size[a], window.image[a]) - np.maximum(start, 0)
        for a, start in enumerate(starts)
    )
    return np.outer(rows, columns).astype(dtype)[None, :, :, None]


def _average(pool: _Pool, x: jax.Array) -> jax.Array:
    window = pool.window
    padded = pad_image(at_least_float32(to_nhwc(x, pool.layout)), window.padding)
    out = _window_sums(padded, window.size, window.stride) / _divisor(pool, padded.dtype)
    return from_nhwc(out.astype(x.dtype), pool.layout)


def _share_back(pool: _Pool, dout: jax.Array) -> jax.Array:
    window = pool.window
    share = at_least_float32(to_nhwc(dout, pool.layout))
    share = share / _divisor(pool, share.dtype)
    if window.size == window.stride:  # each cell is in one window at most
        covered = jnp.repeat(jnp.repeat(share, window.size[0], axis=1), window.size[1], axis=2)
        rows, columns = ((-low, -high) for low, high in window.reached_padding)
        dx = pad_image(covered, (rows, columns))
    else:
        spread = pad_image(share, window.transposed_padding, spread=window.stride)
        dx = _window_sums(spread, window.size, (1, 1))
    return from_nhwc(dx.astype(dout.dtype), pool.layout)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _avg_pool(pool: _Pool, x: jax.Array) -> jax.Array:
    return _avg_forward(pool, x)[0]


def _avg_forward(pool: _Pool, x: jax.Array) -> tuple[jax.Array, None]:
    return pool.forward("avg_pool", _average, x), None


def _avg_backward(pool: _Pool, _: None, dout: jax.Array) -> tuple[jax.Array]:
    return (pool.backward("avg_pool_backward", _share_back, dout),)


_avg_pool.defvjp(_avg_forward, _avg_backward)
