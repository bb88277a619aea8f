"""A strided convolution's data gradient, without multiplying the zeros between the strides.

Cell `q * stride + r` of the padded image gets `dout[q - a] * w[a * stride + r]`, summed over `a`.
So each phase `r` is an unstrided convolution of `dout` with every `stride`-th tap.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxdl.kernels.geometry import Edges, Pair, Sizes, Window


@dataclasses.dataclass(frozen=True)
class Phases:
    """`filters` is (*size, *stride, I, O), to be correlated with `dout` padded by `padding`."""

    filters: jax.Array
    padding: Edges
    start: Sizes
    image: Sizes

    @property
    def size(self) -> Pair:
        return self.filters.shape[0], self.filters.shape[1]

    def weave(self, out: jax.Array) -> jax.Array:
        """The image from (batch, rows, row phases, columns, column phases, channels)."""
        whole = out.reshape(len(out), out.shape[1] * out.shape[2], -1, out.shape[5])
        rows, columns = (slice(s, s + n) for s, n in zip(self.start, self.image, strict=True))
        return whole[:, rows, columns]


def split(window: Window, w: jax.Array) -> Phases:
    """HWIO `w` by phase, for an undilated window."""
    taps, zeros, padding, start = zip(*(_axis(window, axis) for axis in (0, 1)), strict=True)
    padded = jnp.pad(w, (*zeros, (0, 0), (0, 0)))
    by_phase = padded.reshape(taps[0], window.stride[0], taps[1], window.stride[1], *w.shape[2:])
    return Phases(lax.rev(by_phase.swapaxes(1, 2), (0, 1)), padding, start, window.image)


def _axis(window: Window, axis: int) -> tuple[int, Pair, Pair, int]:
    """Taps per phase, the zeros round the filter, those round `dout`, and the first real cell."""
    size, stride, low = window.size[axis], window.stride[axis], window.padding[axis][0]
    taps = math.ceil(size / stride)
    spare = taps * stride - size
    # Spare taps go in front where that starts the image on phase 0, which saves cropping it.
    lead = -low % stride if -low % stride <= spare else 0
    skipped, start = divmod(low + lead, stride)
    steps = math.ceil((start + window.image[axis]) / stride)
    padding = taps - 1 - skipped, skipped + steps - window.out[axis]
    return taps, (lead, spare - lead), padding, start
