"""Sums all workers' messages on every device, in an order that leaves the same bits on each."""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from jaxdl._util.meshes import all_gather
from jaxdl._util.types import PyTree
from jaxdl.parallel import messages
from jaxdl.parallel.strategy import byte_count

T = TypeVar("T")

_MOST_HALVINGS = 10
_SMALLEST_BUCKET = 16


@runtime_checkable
class Codec(Protocol):
    """A compressor of your own. What it does not send stays in the residual."""

    def encode(self, residual: jax.Array, key: jax.Array) -> PyTree:
        """A message for a vector: any pytree of arrays whose shapes do not change."""
        ...

    def decode(self, message: PyTree, size: int) -> jax.Array:
        """The vector of `size` entries that a message stands for."""
        ...


class Report(NamedTuple):
    """What a worker tells the others beside its message. `count` entries reached its threshold."""

    threshold: jax.Array
    norm: jax.Array
    count: jax.Array  # type: ignore[assignment]
    non_finite: jax.Array


@struct.dataclass
class Exchanged:
    """The sum of what all workers sent, all their reports, and this one's residual and figures.

    The sum is all NaN if any worker reports something that is not finite.
    """

    total: jax.Array
    reports: Report
    residual: jax.Array
    bytes_sent: jax.Array
    format: jax.Array


def capacities(size: int, limit: int) -> list[int]:
    """The message sizes on offer, smallest first, for at most `limit` entries of `size`.

    Shapes are static under `jit`, so a message is padded to the next of these. Beyond a quarter of
    the entries, little is saved against a bitmap.
    """
    halves = (min(limit, size // 4) >> shift for shift in range(_MOST_HALVINGS, -1, -1))
    return [capacity for capacity in halves if _SMALLEST_BUCKET <= capacity < limit] + [limit]


def by_threshold(
    offered: list[int],
    encode: Callable[..., tuple[messages.Message, jax.Array]],
    residual: jax.Array,
    report: Report,
    axis_name: Hashable,
) -> Exchanged:
    """Uses the first of the `offered` capacities that holds every worker's count."""

    def through(capacity: int, residual: jax.Array) -> Exchanged:
        format = messages.smallest_format(residual.size, capacity)
        message, rest = encode(residual, capacity=capacity, format=format)
        return _sum(message, report, messages.add_decoded, rest, format, axis_name)

    if len(offered) == 1:
        return through(offered[0], residual)
    index = (all_gather(report.count, axis_name).max() > np.array(offered[:-1])).sum()
    return lax.switch(index, [functools.partial(through, each) for each in offered], residual)


def by_codec(
    codec: Codec, residual: jax.Array, key: jax.Array, report: Report, axis_name: Hashable
) -> Exchanged:
    def add(total: jax.Array, message: PyTree) -> jax.Array:
        decoded = codec.decode(message, residual.size)
        if decoded.shape != residual.shape:
            raise ValueError(f"The codec must decode to {residual.shape}, got {decoded.shape}.")
        return total + decoded.astype(total.dtype)

    message = jax.tree.map(jnp.asarray, codec.encode(residual, key))
    rest = residual - add(jnp.zeros_like(residual), message)
    return _sum(message, report, add, rest, "indices", axis_name)


def _sum(
    message: T,
    report: Report,
    add: Callable[[jax.Array, T], jax.Array],
    rest: jax.Array,
    format: str,
    axis_name: Hashable,
) -> Exchanged:
    def blank(reports: Report) -> jax.Array:
        """Zeros that depend on `reports`, so that XLA can reuse the updates' memory for them."""
        return jnp.full(rest.size, jnp.where(reports.non_finite.any(), jnp.nan, 0), rest.dtype)

    # Each of K workers receives K - 1 messages in an all-gather, and 2 (K - 1) / K dense vectors in
    # a ring all-reduce. The exchange that moves fewer bytes is used.
    if lax.axis_size(axis_name) * byte_count(message) > 2 * byte_count(rest):
        reports, size, format = _gathered(report, axis_name), byte_count(rest), "dense"
        total = lax.psum(add(blank(reports), message), axis_name)
    else:
        (reports, gathered), size = _gathered((report, message), axis_name), byte_count(message)
        # Worker by worker, since a GPU adds up one scatter's repeated indices in any order.
        total, _ = lax.scan(lambda total, each: (add(total, each), None), blank(reports), gathered)
    return Exchanged(total, reports, rest, jnp.float32(size), jnp.int32(messages.CODES[format]))


def _gathered(tree: T, axis_name: Hashable) -> T:
    """`all_gather`, with all arrays of 32 bits in one collective, since each waits for the link."""
    leaves, structure = jax.tree.flatten(tree)
    wide = [leaf for leaf in leaves if leaf.dtype.itemsize == 4]
    words = jnp.concatenate([lax.bitcast_convert_type(leaf, jnp.int32).ravel() for leaf in wide])
    ends = np.cumsum([leaf.size for leaf in wide])
    parts = iter(jnp.split(all_gather(words, axis_name), ends[:-1], axis=1))

    def of_all(leaf: jax.Array) -> jax.Array:
        if leaf.dtype.itemsize != 4:
            return all_gather(leaf, axis_name)
        part = lax.bitcast_convert_type(next(parts), leaf.dtype)
        return part.reshape(len(part), *leaf.shape)

    return jax.tree.unflatten(structure, map(of_all, leaves))
