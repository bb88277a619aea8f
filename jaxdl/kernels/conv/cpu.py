"""The rules that choose a convolution's algorithm on the CPU, from its sizes alone.

experiments/benchmarks/kernels.py measures the outcome.
"""

import math
import operator
from collections.abc import Callable

import jax

from jaxdl.kernels.conv import direct, grouped, patches, unrolled, vendor, winograd
from jaxdl.kernels.conv.vendor import Conv

Algorithm = Callable[[Conv, jax.Array, jax.Array], jax.Array]

ALGORITHMS: dict[str, dict[str, Algorithm]] = {
    "conv2d": {
        "direct": vendor.forward,
        "pointwise": direct.pointwise,
        "depthwise": unrolled.depthwise,
        "grouped": grouped.forward,
        "few_channels": unrolled.few_channels,
        "winograd": winograd.forward,
        "patches": patches.forward,
    },
    "conv2d_backward_data": {
        "direct": direct.backward_data,
        "subpixel": direct.subpixel_data,
        "pointwise": direct.pointwise_data,
        "depthwise": unrolled.depthwise_data,
        "grouped": grouped.backward_data,
        "winograd": winograd.backward_data,
        "patches": patches.backward_data,
    },
    "conv2d_backward_filter": {
        "blocked": direct.blocked_filter,
        "pointwise": direct.pointwise_filter,
        "depthwise": unrolled.depthwise_filter,
        "grouped": grouped.backward_filter,
        "winograd": winograd.backward_filter,
        "patches": patches.backward_filter,
    },
}
# Algorithms that share work between the two gradients: (conv, dout, w, x) -> (dx, dw).
BOTH_GRADIENTS = {"winograd": winograd.backward}

_MAX_UNROLLED_TERMS = 49  # longer sums are slow to compile
_FEW_CHANNELS = 4
_NARROW = 16  # XLA's fast convolution needs more channels than this, on one side at least
_FEW_WINDOWS = 256  # with no more than this, reading the filter is most of the work
_MAX_COPIED_VALUES = 16 << 20  # in the patches or the tiles of one image
_WINOGRAD_MIN_CHANNELS = 32  # with fewer, transforming the images costs more than it saves
_WINOGRAD_MIN_TILES = 64  # with fewer, transforming the filters does
_WINOGRAD_MAX_WASTE = 1.5  # the most that the tiles may cover, as a multiple of the image


def choose(op: str, conv: Conv, images: int) -> str:
    """The key in `ALGORITHMS[op]` that is fastest for these sizes."""
    window, ungrouped = conv.window, conv.groups == 1
    if 1 < conv.groups == conv.channels and window.taps <= _MAX_UNROLLED_TERMS:
        return "depthwise"
    per_group = max(conv.channels, conv.filters) // conv.groups
    narrow = per_group <= _FEW_CHANNELS and window.taps * per_group <= _MAX_UNROLLED_TERMS
    if narrow and not ungrouped:
        return "grouped"
    if ungrouped and window.taps == 1:
        return "pointwise"
    if _suits_winograd(conv, images):
        return "winograd"
    few = conv.channels <= _FEW_CHANNELS and window.taps * conv.channels <= _MAX_UNROLLED_TERMS
    if op == "conv2d" and ungrouped and few:
        return "few_channels"
    if _suits_patches(op, conv, images):
        return "patches"
    if op == "conv2d_backward_filter":
        return "blocked"
    return "subpixel" if op == "conv2d_backward_data" and _suits_subpixel(conv) else "direct"


def _suits_subpixel(conv: Conv) -> bool:
    """With many channels XLA's own way is as good, so the phases must not need filling up."""
    window = conv.window
    whole = not any(size % stride for size, stride in zip(window.size, window.stride, strict=True))
    possible = conv.groups == 1 and window.dilation == (1, 1) and window.stride != (1, 1)
    return possible and (whole or conv.channels <= _NARROW)


def _suits_patches(op: str, conv: Conv, images: int) -> bool:
    window, backward = conv.window, op == "conv2d_backward_data"
    windows, strided = math.prod(window.out), window.stride != (1, 1)
    # Counted as if the stride were 1: a dilated data gradient and second derivatives store as many.
    cells = windows * math.prod(window.stride)
    if cells * window.taps * (conv.filters if backward else conv.channels) > _MAX_COPIED_VALUES:
        return False
    # XLA runs groups one by one, and a filter larger than its image in a plain loop, 80x slower.
    overhangs = any(window.extent[a] > min(window.image[a], window.out[a]) for a in (0, 1))
    if conv.groups > 1 or overhangs or images * windows <= _FEW_WINDOWS:
        return True
    if backward:
        thin = conv.channels <= _FEW_CHANNELS and conv.filters <= _NARROW
        return thin and not strided and window.taps > 9
    if op == "conv2d":
        return False
    # The filter gradient is a convolution with `dout`, which may overhang in the same way.
    wide = conv.channels >= (_NARROW if strided else 2 * _NARROW)
    return wide or any(map(operator.gt, window.out, window.image))


def _suits_winograd(conv: Conv, images: int) -> bool:
    window = conv.window
    tiles = math.prod(winograd.tile_counts(window.out))
    return (
        (window.size, window.stride, window.dilation, conv.groups) == ((3, 3), (1, 1), (1, 1), 1)
        and min(conv.channels, conv.filters) >= _NARROW
        and max(conv.channels, conv.filters) >= _WINOGRAD_MIN_CHANNELS
        and images * tiles >= _WINOGRAD_MIN_TILES
        and tiles * winograd.SPAN**2 * max(conv.channels, conv.filters) <= _MAX_COPIED_VALUES
        and tiles * winograd.TILE**2 <= _WINOGRAD_MAX_WASTE * math.prod(window.out)
    )
