"""Where a sliding window lies on an image."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

Pair = tuple[int, int]
Edges = tuple[Pair, Pair]
Size = int | Sequence[int]
Padding = str | int | Sequence[int] | Sequence[Sequence[int]]


@dataclasses.dataclass(frozen=True)
class Window:
    """A window on an image. Every pair is (height, width); hashable, so static under `jit`."""

    image: Pair
    size: Pair
    stride: Pair
    dilation: Pair
    padding: Edges

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def extent(self) -> Pair:
        height, width = (d * (k - 1) + 1 for k, d in zip(self.size, self.dilation, strict=True))
        return height, width

    @property
    def padded(self) -> Pair:
        height, width = (n + sum(p) for n, p in zip(self.image, self.padding, strict=True))
        return height, width

    @property
    def out(self) -> Pair:
        height, width = ((self.padded[a] - self.extent[a]) // self.stride[a] + 1 for a in (0, 1))
        return height, width

    @property
    def reached_padding(self) -> Edges:
        """`padding` less the cells past the last window; negative where those are real cells."""
        rows, columns = (
            (low, high - (self.padded[a] - self.extent[a]) % self.stride[a])
            for a, (low, high) in enumerate(self.padding)
        )
        return rows, columns

    @property
    def transposed_padding(self) -> Edges:
        """Padding of the stride-dilated output under which the flipped window gives the image."""
        rows, columns = (
            (extent - 1 - low, extent - 1 - high)
            for extent, (low, high) in zip(self.extent, self.reached_padding, strict=True)
        )
        return rows, columns

    def views(self, padded: jax.Array) -> list[jax.Array]:
        """What each tap sees of a padded NHWC image, in row-major order; each is output-sized."""
        rows, columns = (
            [
                slice(start, start + (self.out[a] - 1) * self.stride[a] + 1, self.stride[a])
                for start in range(0, self.extent[a], self.dilation[a])
            ]
            for a in (0, 1)
        )
        batch, channels = padded.shape[0], padded.shape[3]
        return [
            lax.slice(
                padded,
                (0, row.start, column.start, 0),
                (batch, row.stop, column.stop, channels),
                (1, *self.stride, 1),
            )
            for row in rows
            for column in columns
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


def unstrided_window(x: jax.Array, size: Pair, dilation: Pair, padding: Edges) -> Window:
    return Window((x.shape[1], x.shape[2]), size, (1, 1), dilation, padding)


def pad_image(x: jax.Array, edges: Edges, fill: float = 0, *, spread: Pair = (1, 1)) -> jax.Array:
    """Pads NHWC `x` (negative edges crop), after moving its cells `spread` apart."""
    rows, columns = ((*edge, gap - 1) for edge, gap in zip(edges, spread, strict=True))
    if rows == columns == (0, 0, 0):
        return x
    return lax.pad(x, x.dtype.type(fill), ((0, 0, 0), rows, columns, (0, 0, 0)))


def place_window(
    op: str, image: Sequence[int], size: Size, stride: Size, padding: Padding, dilation: Size = 1
) -> Window:
    """Resolves the user's options, and raises unless at least one window fits."""
    window = Window(
        image=(image[0], image[1]),
        size=as_pair(size, f"{op}: window"),
        stride=as_pair(stride, f"{op}: stride"),
        dilation=as_pair(dilation, f"{op}: dilation"),
        padding=((0, 0), (0, 0)),
    )
    if isinstance(padding, str) and padding.upper() in ("SAME", "VALID"):
        padding = lax.padtype_to_pads(window.image, window.extent, window.stride, padding.upper())
    window = dataclasses.replace(window, padding=as_edges(padding, f"{op}: padding"))
    if 0 in window.image or any(e > n for e, n in zip(window.extent, window.padded, strict=True)):
        dilated = f" (dilated to {window.extent})" if window.extent != window.size else ""
        raise ValueError(
            f"{op}: a window of {window.size}{dilated} does not fit an image of {window.image} "
            f"with padding {window.padding}. Use a smaller window or more padding."
        )
    return window


def as_pair(value: Size, what: str) -> Pair:
    """An int or (h, w), each at least 1, as (h, w)."""
    pair = _two_ints(value)
    if pair is None or min(pair) < 1:
        raise ValueError(f"{what} must be a positive int or (height, width), got {value!r}.")
    return pair


def as_edges(value: Padding, what: str) -> Edges:
    """An int, (h, w) or ((top, bottom), (left, right)), none negative, as the last of these."""
    rows, columns = (_two_ints(axis) for axis in _two(value) or (None, None))
    if rows is None or columns is None or min(*rows, *columns) < 0:
        raise ValueError(
            f"{what} must be 'SAME', 'VALID', an int, (height, width) or "
            f"((top, bottom), (left, right)), none negative; got {value!r}."
        )
    return rows, columns


def _is_int(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _two(value: Any) -> tuple[Any, Any] | None:
    if _is_int(value):
        return value, value
    if isinstance(value, tuple | list) and len(value) == 2:
        return value[0], value[1]
    return None


def _two_ints(value: Any) -> Pair | None:
    pair = _two(value)
    return (int(pair[0]), int(pair[1])) if pair and all(map(_is_int, pair)) else None
