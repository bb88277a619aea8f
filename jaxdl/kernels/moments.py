"""Each channel's mean and variance over the unmasked entries of a batch, on one device or many."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdl._util import masking, meshes
from jaxdl._util.types import AxisName
from jaxdl.kernels import operands

_PART_SIZES = range(256, 8, -1)

Statistics = tuple[jax.Array, jax.Array, jax.Array]


class Moments(NamedTuple):
    """Of `size` values. `squares` is the sum of their squared distances from the mean."""

    size: jax.Array
    mean: jax.Array
    squares: jax.Array


@dataclasses.dataclass(frozen=True)
class Channels:
    """Where an array's channels are. A mask covers some of its other axes, from the first."""

    axis: int

    def spread(self, vector: jax.Array, x: jax.Array) -> jax.Array:
        return operands.per_channel(vector, x, self.axis)

    def centre_afresh(self, x: jax.Array, mean: jax.Array, tag: jax.Array) -> jax.Array:
        """`x - mean`, disguised by `tag` from its twins, which XLA would merge and then store."""
        return x - self.spread(lax.optimization_barrier((mean, tag))[0], x)

    def keep(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        """`x` with zeros, not products that a NaN would survive, in masked places."""
        if mask is None:
            return x
        masked_axes = self._entry_axes(x)[: mask.ndim]
        others = [a for a in range(x.ndim) if a not in masked_axes]
        return jnp.where(lax.expand_dims(mask, others), x, 0)

    def sum(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        """Per channel, over unmasked entries. Masking partial sums saves a pass over `x`."""
        masked_rank = 1 if mask is None else mask.ndim
        partial = x.sum(self._entry_axes(x)[masked_rank:], keepdims=True)
        return self.keep(partial, mask).sum(self._entry_axes(x))

    def count(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        """How many values of one channel are unmasked."""
        sizes = [x.shape[a] for a in self._entry_axes(x)]
        if mask is None:
            return jnp.full_like(x, math.prod(sizes), shape=())
        return mask.sum(dtype=x.dtype) * math.prod(sizes[mask.ndim :])

    def in_parts(self, x: jax.Array, mask: jax.Array | None) -> jax.Array | None:
        """As (rows, parts, entries of a part, channels); None if there are no sizeable parts.

        A GPU sums thousands of parts at once. Asked for one sum a channel, XLA may find too little
        to share among its cores, and then writes the terms to memory first, in float32.
        """
        entries = math.prod(x.shape[a] for a in self._entry_axes(x)[1:])
        size = next((n for n in _PART_SIZES if entries % n == 0), None)
        sharded = any(jax.typeof(x).sharding.spec)  # an explicit mesh allows no such reshaping
        if size is None or sharded or not x.size or (mask is not None and mask.ndim > 1):
            return None
        return jnp.moveaxis(x, self.axis, -1).reshape(len(x), entries // size, size, -1)

    def _entry_axes(self, x: jax.Array) -> tuple[int, ...]:
        return tuple(a for a in range(x.ndim) if a != self.axis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def moments(
    channels: Channels, axis_name: AxisName, x: jax.Array, mask: jax.Array | None
) -> Statistics:
    """The count, mean and biased variance. Over `axis_name` it takes one collective."""
    count = channels.count(x, mask)
    cpu, default = (functools.partial(f, channels) for f in (_in_two_passes, _in_one_pass))
    mean, squares = lax.platform_dependent(x, mask, count, cpu=cpu, default=default)
    if axis_name is not None:
        own = jnp.stack([jnp.broadcast_to(count, mean.shape), mean, squares])
        counts, mean, squares = _merged(Moments(*meshes.all_gather(own, axis_name).swapaxes(0, 1)))
        count = counts.max(initial=0)
    return count, mean, squares / jnp.maximum(count, 1)


@moments.defjvp
def _moments_jvp(
    channels: Channels,
    axis_name: AxisName,
    primals: tuple[jax.Array, jax.Array | None],
    tangents: tuple[jax.Array, object],
) -> tuple[Statistics, Statistics]:
    """Leaves out the variance's path through the mean, which is zero but would cost a pass."""
    (x, mask), dx = primals, tangents[0]
    count, mean, var = moments(channels, axis_name, x, mask)
    centred = channels.keep(x - channels.spread(mean, x), mask)
    sums = summed_over(axis_name, channels.sum(dx, mask), channels.sum(centred * dx, mask))
    divisor = jnp.maximum(count, 1)
    return (count, mean, var), (jnp.zeros_like(count), sums[0] / divisor, 2 * sums[1] / divisor)


def summed_over(axis_name: AxisName, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Vectors and scalars summed over the devices in one collective; a `psum` makes one each."""
    if axis_name is None:
        return arrays
    totals = lax.psum(jnp.stack(jnp.broadcast_arrays(*arrays)), axis_name)
    return tuple(totals[n] if a.ndim else totals[n].max(initial=0) for n, a in enumerate(arrays))


def _in_two_passes(
    channels: Channels, x: jax.Array, mask: jax.Array | None, count: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """E[x^2] - mean^2 would cancel to nothing when the mean is large."""
    count = jnp.maximum(count, 1)
    mean = channels.sum(x, mask) / count
    centred = channels.centre_afresh(x, mean, count)
    return mean, channels.sum(centred * centred, mask)


def _in_one_pass(
    channels: Channels, x: jax.Array, mask: jax.Array | None, count: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each part is measured from one of its own values, so a large mean cancels nothing."""
    if (parts := channels.in_parts(x, mask)) is None:
        return _in_two_passes(channels, x, mask, count)
    size = parts.shape[2]
    origin = parts[:, :, size // 2]
    away = parts - origin[:, :, None]
    shift, squares = away.sum(2) / size, (away * away).sum(2)
    each = Moments(
        jnp.full_like(shift, size), origin + shift, jnp.maximum(squares - size * shift * shift, 0)
    )
    return _merged(Moments(*(lax.collapse(masking.fill(a, mask), 0, 2) for a in each)))[1:]


def _merged(each: Moments) -> Moments:
    """Along the first axis, by the pairwise formula of Chan, Golub and LeVeque."""

    def merge(a: Moments, b: Moments) -> Moments:
        count, gap = a.size + b.size, b.mean - a.mean
        move = gap * (b.size / jnp.maximum(count, 1))
        return Moments(count, a.mean + move, a.squares + b.squares + move * (gap * a.size))

    zero = each.mean.dtype.type(0)
    return lax.reduce(each, Moments(zero, zero, zero), merge, (0,))
