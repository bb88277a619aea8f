"""Where a sliding window lies on a sequence, an image or a volume."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from jaxdl._util.options import is_int

Pair = tuple[int, int]
Sizes = tuple[int, ...]
Edges = tuple[Pair, ...]
Size = int | Sequence[int]
Padding = str | int | Sequence[int] | Sequence[Sequence[int]]

# For errors, by the number of axes: what a window lies on, its sizes, and its edges.
_WORDS = {
    1: ("a sequence", "(steps,)", "((before, after),)"),
    2: ("an image", "(height, width)", "((top, bottom), (left, right))"),
    3: ("a volume", "(depth, height, width)", "((front, back), (top, bottom), (left, right))"),
}


@dataclasses.dataclass(frozen=True)
class Window:
    """A window on an `image` of any number of axes; hashable, so static under `jit`."""

    image: Sizes
    size: Sizes
    stride: Sizes
    dilation: Sizes
    padding: Edges

    @property
    def axes(self) -> range:
        return range(len(self.image))

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    @property
    def extent(self) -> Sizes:
        return tuple(d * (k - 1) + 1 for k, d in zip(self.size, self.dilation, strict=True))

    @property
    def padded(self) -> Sizes:
        return tuple(n + sum(p) for n, p in zip(self.image, self.padding, strict=True))

    @property
    def out(self) -> Sizes:
        return tuple((self.padded[a] - self.extent[a]) // self.stride[a] + 1 for a in self.axes)

    @property
    def reached_padding(self) -> Edges:
        """`padding` less the cells past the last window; negative where those are real cells."""
        return tuple(
            (low, high - (self.padded[a] - self.extent[a]) % self.stride[a])
            for a, (low, high) in enumerate(self.padding)
        )

    @property
    def transposed_padding(self) -> Edges:
        """Padding of the stride-dilated output under which the flipped window gives the image."""
        return tuple(
            (extent - 1 - low, extent - 1 - high)
            for extent, (low, high) in zip(self.extent, self.reached_padding, strict=True)
        )

    def views(self, padded: jax.Array) -> list[jax.Array]:
        """What each tap sees of a padded NHWC image, in row-major order; each is output-sized."""
        starts = (range(0, self.extent[a], self.dilation[a]) for a in self.axes)
        reach = [(n - 1) * stride + 1 for n, stride in zip(self.out, self.stride, strict=True)]
        return [
            lax.slice(
                padded,
                (0, *start, 0),
                (padded.shape[0], *map(operator.add, start, reach), padded.shape[-1]),
                (1, *self.stride, 1),
            )
            for start in itertools.product(*starts)
        ]

    def stacked_views(self, padded: jax.Array, axis: int) -> jax.Array:
        """`views` on a new `axis`, by a gather, which fuses into its reader as one loop."""
        starts = (np.array(list(np.ndindex(self.size))) * self.dilation).astype(np.int32)
        reach = [(n - 1) * stride + 1 for n, stride in zip(self.out, self.stride, strict=True)]
        numbers = lax.GatherDimensionNumbers(tuple(a for a in range(5) if a != axis), (), (1, 2))
        sizes = len(padded), *reach, padded.shape[3]
        views = lax.gather(padded, starts, numbers, sizes, mode="promise_in_bounds")
        strides = [1, *self.stride, 1]
        return lax.slice(views, (0,) * 5, views.shape, (*strides[:axis], 1, *strides[axis:]))


def unstrided_window(x: jax.Array, size: Sizes, dilation: Sizes, padding: Edges) -> Window:
    return Window(x.shape[1:-1], size, (1,) * len(size), dilation, padding)


def pad_image(
    x: jax.Array, edges: Edges, fill: float = 0, *, spread: Sizes | None = None
) -> jax.Array:
    """Pads the inner axes of `x` (negative edges crop), after moving its cells `spread` apart."""
    gaps = spread or (1,) * len(edges)
    inner = [(*edge, gap - 1) for edge, gap in zip(edges, gaps, strict=True)]
    if not any(map(any, inner)):
        return x
    return lax.pad(x, x.dtype.type(fill), ((0, 0, 0), *inner, (0, 0, 0)))


def place_window(
    op: str, image: Sequence[int], size: Size, stride: Size, padding: Padding, dilation: Size = 1
) -> Window:
    """Resolves the user's options, and raises unless at least one window fits."""
    rank = len(image)
    window = Window(
        image=tuple(image),
        size=as_sizes(size, f"{op}: window", rank),
        stride=as_sizes(stride, f"{op}: stride", rank),
        dilation=as_sizes(dilation, f"{op}: dilation", rank),
        padding=((0, 0),) * rank,
    )
    if isinstance(padding, str) and padding.upper() in ("SAME", "VALID"):
        padding = lax.padtype_to_pads(window.image, window.extent, window.stride, padding.upper())
    window = dataclasses.replace(window, padding=as_edges(padding, f"{op}: padding", rank))
    if 0 in window.image or any(e > n for e, n in zip(window.extent, window.padded, strict=True)):
        dilated = f" (dilated to {window.extent})" if window.extent != window.size else ""
        raise ValueError(
            f"{op}: a window of {window.size}{dilated} does not fit {_WORDS[rank][0]} of "
            f"{window.image} with padding {window.padding}. Use a smaller window or more padding."
        )
    return window


def place_pool(
    op: str, image: Sequence[int], size: Size, stride: Size | None, padding: Padding
) -> Window:
    """As `place_window`, for windows that must each hold a real cell."""
    window = place_window(op, image, size, size if stride is None else stride, padding)
    if any(max(edges) >= k for edges, k in zip(window.padding, window.size, strict=True)):
        raise ValueError(
            f"{op}: padding {window.padding} must be smaller than the window {window.size}, "
            "or a window would hold nothing but padding."
        )
    return window


def as_sizes(value: Size, what: str, rank: int = 2, *, or_zero: bool = False) -> Sizes:
    """An int, or one for each axis, as the latter."""
    sizes = _ints(value, rank)
    if sizes is None or min(sizes) < (0 if or_zero else 1):
        kind = "non-negative" if or_zero else "positive"
        raise ValueError(f"{what} must be a {kind} int or {_WORDS[rank][1]}, got {value!r}.")
    return sizes


def as_edges(value: Padding, what: str, rank: int = 2) -> Edges:
    """An int, or for each axis an int or (before, after), none negative, as the last of these."""
    pairs = [_ints(axis, 2) for axis in _each(value, rank)]
    edges = tuple((pair[0], pair[1]) for pair in pairs if pair and min(pair) >= 0)
    if len(edges) != rank:
        raise ValueError(
            f"{what} must be 'SAME', 'VALID', an int, {_WORDS[rank][1]} or {_WORDS[rank][2]}, "
            f"none negative; got {value!r}."
        )
    return edges


def _each(value: object, count: int) -> Sequence[object]:
    """`count` items, or none."""
    if is_int(value):
        return (value,) * count
    return value if isinstance(value, tuple | list) and len(value) == count else ()


def _ints(value: object, count: int) -> Sizes | None:
    ints = tuple(int(item) for item in _each(value, count) if is_int(item))
    return ints if len(ints) == count else None
