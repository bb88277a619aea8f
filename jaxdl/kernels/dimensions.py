"""Convolution and pooling over one, two or three axes, by way of the kernels for images.

Arrays are (batch, *axes, channels), and filters (*axes, channels / groups, filters).
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jax import lax

from jaxdl.kernels.conv.passes import conv2d
from jaxdl.kernels.geometry import (
    Edges,
    Padding,
    Size,
    Sizes,
    Window,
    pad_image,
    place_pool,
    place_window,
)


def convolve(
    x: jax.Array,
    w: jax.Array,
    *,
    stride: Size = 1,
    padding: Padding = "SAME",
    dilation: Size = 1,
    groups: int = 1,
    forward_mode: bool = False,
) -> jax.Array:
    """`conv2d`, for sequences and volumes too."""
    planar = functools.partial(conv2d, groups=groups, forward_mode=forward_mode)
    if x.ndim == 4:
        return planar(x, w, stride=stride, padding=padding, dilation=dilation)
    op = f"conv{x.ndim - 2}d"
    window = place_window(op, x.shape[1:-1], w.shape[:-2], stride, padding, dilation)
    if x.ndim == 3:
        return planar(
            x[:, None],
            w[None],
            stride=(1, *window.stride),
            padding=((0, 0), *window.padding),
            dilation=(1, *window.dilation),
        )[:, 0]
    plain = functools.partial(_plain_volumes, window, groups)
    if forward_mode:
        return plain(x, w)
    on_cpu = functools.partial(_by_planes, window, groups)
    return lax.platform_dependent(x, w, cpu=on_cpu, default=plain)


def _plain_volumes(window: Window, groups: int, x: jax.Array, w: jax.Array) -> jax.Array:
    return lax.conv_general_dilated(
        x,
        w,
        window.stride,
        window.padding,
        rhs_dilation=window.dilation,
        dimension_numbers=("NDHWC", "DHWIO", "NDHWC"),
        feature_group_count=groups,
    )


def _by_planes(window: Window, groups: int, x: jax.Array, w: jax.Array) -> jax.Array:
    """Each output plane is an image's convolution, with the planes under it as more channels.

    On the CPU, XLA's own gradients of a convolution are slow inside a loop, as small steps are.
    """
    depth, channels = _along_depth(window, math.prod(window.image[1:]) * groups), x.shape[-1]
    planes = x.reshape(len(x), *depth.image, channels // groups)
    stacked = jnp.concatenate(depth.views(pad_image(planes, depth.padding)), axis=-1)
    y = conv2d(
        stacked.reshape(len(x) * window.out[0], *window.image[1:], window.size[0] * channels),
        jnp.moveaxis(w, 0, 2).reshape(*window.size[1:], -1, w.shape[-1]),
        stride=window.stride[1:],
        padding=window.padding[1:],
        dilation=window.dilation[1:],
        groups=groups,
    )
    return y.reshape(len(x), *window.out, w.shape[-1])


def convolve_transposed(
    x: jax.Array,
    w: jax.Array,
    *,
    stride: Sizes,
    crops: Edges,
    dilation: Sizes,
    forward_mode: bool = False,
) -> jax.Array:
    """Each cell adds `w` times itself to the output, which then loses `crops` at its edges."""
    if max(stride) > 1 and all(map(operator.le, dilation, stride)):
        return _by_phases(x, _spread_taps(w, dilation), stride, crops, forward_mode)
    reach = [d * (k - 1) for k, d in zip(w.shape[:-2], dilation, strict=True)]
    edges = tuple((r - low, r - high) for r, (low, high) in zip(reach, crops, strict=True))
    spread, flipped = pad_image(x, edges, spread=stride), lax.rev(w, range(len(stride)))
    return convolve(spread, flipped, padding="VALID", dilation=dilation, forward_mode=forward_mode)


def _spread_taps(w: jax.Array, dilation: Sizes) -> jax.Array:
    return pad_image(w[None], ((0, 0),) * (w.ndim - 1), spread=(*dilation, 1))[0]


def _by_phases(
    x: jax.Array, w: jax.Array, stride: Sizes, crops: Edges, forward_mode: bool
) -> jax.Array:
    """Skips the zeros between the cells: each place in a stride has its own filters."""
    rank, (features, filters) = len(stride), w.shape[-2:]
    spare = [-size % step for size, step in zip(w.shape, stride, strict=False)]
    filled = jnp.pad(w, (*((0, n) for n in spare), (0, 0), (0, 0)))
    taps = [size // step for size, step in zip(filled.shape, stride, strict=False)]
    phases = filled.reshape(*_interleaved(taps, stride), features, filters)
    # As (*taps, features, *stride, filters).
    phases = phases.transpose(*range(0, 2 * rank + 1, 2), *range(1, 2 * rank + 2, 2))
    phases = lax.rev(phases, range(rank)).reshape(*taps, features, -1)
    y = convolve(x, phases, padding=[n - 1 for n in taps], forward_mode=forward_mode)
    cells, axes = y.shape[1:-1], range(1, rank + 1)
    y = y.reshape(len(x), *cells, *stride, filters)
    y = y.transpose(0, *_interleaved(axes, [axis + rank for axis in axes]), 2 * rank + 1)
    full = y.reshape(len(x), *map(operator.mul, cells, stride), filters)
    return pad_image(full, tuple((-a, -b - n) for (a, b), n in zip(crops, spare, strict=True)))


def _interleaved(first: Iterable[int], second: Iterable[int]) -> list[int]:
    return [n for pair in zip(first, second, strict=True) for n in pair]


def pool(
    kernel: Callable[..., jax.Array],
    op: str,
    x: jax.Array,
    size: Size,
    stride: Size | None,
    padding: Padding,
) -> jax.Array:
    """`kernel`, which is `max_pool` or `avg_pool`, for sequences and volumes too.

    A volume is pooled plane by plane and then in depth, so the first maximum in row-major order
    still wins.
    """
    window = place_pool(op, x.shape[1:-1], size, stride, padding)
    if x.ndim == 3:
        edges = ((0, 0), *window.padding)
        y = kernel(x[:, None], (1, *window.size), stride=(1, *window.stride), padding=edges)
        return y[:, 0]
    images = x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])
    y = kernel(images, window.size[-2:], stride=window.stride[-2:], padding=window.padding[-2:])
    if x.ndim == 4:
        return y
    depth = _along_depth(window, math.prod(window.out[1:]))
    planes = y.reshape(len(x), *depth.image, x.shape[-1])
    y = kernel(planes, depth.size, stride=depth.stride, padding=depth.padding)
    return y.reshape(len(x), *window.out, x.shape[-1])


def _along_depth(window: Window, cells: int) -> Window:
    """The window on a volume's first axis, with the `cells` of a plane in one row."""
    return Window(
        image=(window.image[0], cells),
        size=(window.size[0], 1),
        stride=(window.stride[0], 1),
        dilation=(window.dilation[0], 1),
        padding=(window.padding[0], (0, 0)),
    )
