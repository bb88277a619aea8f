"""Sums all workers' messages on every device, in an order that leaves the same bits on each."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from jaxdl._util.meshes import all_gather
from jaxdl.parallel import messages
from jaxdl.parallel.strategy import byte_count

DENSE = len(messages.FORMATS)  # the format's code when an all-reduce was cheaper
_MAX_BUCKETS = 9
_SMALLEST_BUCKET = 16


@runtime_checkable
class Codec(Protocol):
    """A compressor of your own. What it does not send stays in the residual."""

    def encode(self, residual: jax.Array, key: jax.Array) -> Any:
        """A message for a vector: any pytree of arrays whose shapes do not change."""
        ...

    def decode(self, message: Any, size: int) -> jax.Array:
        """The vector of `size` entries that a message stands for."""
        ...


@struct.dataclass
class Exchanged:
    """The sum of what all workers sent, and this worker's residual and figures."""

    total: jax.Array
    residual: jax.Array
    bytes_sent: jax.Array
    format: jax.Array


@dataclasses.dataclass(frozen=True)
class Bucket:
    format: str
    capacity: int


def buckets(size: int, limit: int, *, only_largest: bool) -> list[Bucket]:
    """The message sizes on offer, smallest first, for at most `limit` entries of `size`.

    Shapes are static under `jit`, so a message is padded to the next of these.
    """
    bitmap = messages.bitmap_words(size)
    largest = Bucket("indices" if limit < bitmap else "bitmap", limit)
    halves = (min(limit, bitmap) >> shift for shift in range(_MAX_BUCKETS - 1, 0, -1))
    smaller = [Bucket("indices", capacity) for capacity in halves if capacity >= _SMALLEST_BUCKET]
    if limit >= bitmap > 1:
        smaller.append(Bucket("indices", bitmap - 1))
    return [largest] if only_largest else [*smaller, largest]


def by_threshold(
    offered: list[Bucket],
    most: jax.Array,
    encode: Callable[..., tuple[messages.Message, jax.Array]],
    residual: jax.Array,
    blank: jax.Array,
    axis_name: Hashable,
) -> Exchanged:
    """Uses the first bucket that holds `most`, the largest count of any worker.

    The messages are added to `blank`, a vector of zeros, or of NaN for a step that has failed.
    """

    def through(bucket: Bucket, residual: jax.Array) -> Exchanged:
        message, rest = encode(residual, capacity=bucket.capacity, format=bucket.format)
        code = messages.FORMATS.index(bucket.format)
        return _sum(message, messages.add_decoded, rest, blank, code, axis_name)

    if len(offered) == 1:
        return through(offered[0], residual)
    index = (most > np.array([bucket.capacity for bucket in offered[:-1]])).sum()
    return lax.switch(index, [functools.partial(through, bucket) for bucket in offered], residual)


def by_codec(
    codec: Codec, residual: jax.Array, key: jax.Array, blank: jax.Array, axis_name: Hashable
) -> Exchanged:
    def add(total: jax.Array, message: Any) -> jax.Array:
        decoded = codec.decode(message, residual.size)
        if decoded.shape != residual.shape:
            raise ValueError(f"The codec must decode to {residual.shape}, got {decoded.shape}.")
        return total + decoded.astype(total.dtype)

    message = jax.tree.map(jnp.asarray, codec.encode(residual, key))
    return _sum(
        message, add, residual - add(jnp.zeros_like(residual), message), blank, 0, axis_name
    )


def _sum(
    message: Any,
    add: Callable[..., jax.Array],
    rest: jax.Array,
    blank: jax.Array,
    code: int,
    axis_name: Hashable,
) -> Exchanged:
    # With K workers a gather brings each K - 1 messages, a ring all-reduce 2 (K - 1) / K vectors.
    if lax.axis_size(axis_name) * byte_count(message) > 2 * byte_count(blank):
        total = lax.psum(add(blank, message), axis_name)
        return Exchanged(total, rest, jnp.float32(byte_count(blank)), jnp.int32(DENSE))
    gathered = all_gather(message, axis_name)
    # Worker by worker, since a GPU adds up one scatter's repeated indices in any order.
    total, _ = lax.scan(lambda total, each: (add(total, each), None), blank, gathered)
    return Exchanged(total, rest, jnp.float32(byte_count(message)), jnp.int32(code))
