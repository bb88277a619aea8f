"""Packs the signs of a residual's large entries into int32 words, and unpacks them.

A message is a header (count, size, the bits of the float32 magnitude, format) and a body:
- indices: +(i + 1) or -(i + 1) for each entry i, then zeros.
- bitmap: in word i // 16, bit i % 16 if entry i is sent, and bit 16 + i % 16 if it is negative.
- packed: the Elias-Fano code of bits.py.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxdl._util.masking import at_least_float32
from jaxdl._util.searching import searchsorted
from jaxdl.parallel import bits

HEADER = 4
FORMATS = ("indices", "bitmap", "packed")
# In headers and figures. "dense" stands for an exchange in which an all-reduce was cheaper.
CODES = {"indices": 0, "bitmap": 1, "dense": 2, "packed": 3}
MAX_SIZE = 2**31 - 64


@struct.dataclass
class Message:
    """`words` is all that crosses the network; it stands for a vector of `size` entries."""

    words: jax.Array
    size: int = struct.field(pytree_node=False)
    format: str = struct.field(pytree_node=False)
    # The entries that a packed message has room for.
    _capacity: int = struct.field(pytree_node=False, default=0, repr=False)

    @property
    def count(self) -> jax.Array:
        """How many entries are sent."""
        return self.words[0]

    @property
    def magnitude(self) -> jax.Array:
        """What each sent entry is worth, but for its sign."""
        return lax.bitcast_convert_type(self.words[2], jnp.float32)


def bitmap_words(size: int) -> int:
    return -(-size // 16)


def smallest_format(size: int, capacity: int) -> str:
    words = capacity, bitmap_words(size), bits.code_words(size, capacity)
    return FORMATS[words.index(min(words))]


def check_size(size: int) -> None:
    if size > MAX_SIZE:
        raise ValueError(
            f"A message indexes its entries in int32, so it covers at most {MAX_SIZE:,} values; "
            f"got {size:,}. Give parts of the model a threshold_sharing each with optax.partition, "
            "or make large embeddings sparse."
        )


def above_zero(threshold: ArrayLike) -> jax.Array:
    """A computed threshold may be 0, but an entry of 0 has no sign to send."""
    return jnp.maximum(jnp.asarray(threshold, jnp.float32), jnp.finfo(jnp.float32).tiny)


def check_real(dtype: DTypeLike) -> None:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(
            f"A message holds signs, so the values must be real; got {dtype}. "
            "Keep the real and imaginary parts as arrays of their own."
        )


def encode(
    residual: ArrayLike | Sequence[float],
    threshold: ArrayLike,
    *,
    capacity: int | None = None,
    format: str | None = None,
    mean_magnitude: bool = False,
    offset: ArrayLike = 0,
) -> tuple[Message, jax.Array]:
    """The message for the entries of a vector with `|residual| >= threshold`, and what remains.

    `decode(message)` plus what remains is `residual`.

    Args:
      capacity: send at most this many entries; the others remain.
      format: "indices", "bitmap" or "packed", which takes about `3 + log2(size / capacity)` bits
        for each entry of `capacity`. By default it is the smaller of the first two. Under `jit` the
        count is not known, so that choice goes by `capacity`.
      mean_magnitude: send the mean magnitude of the sent entries in place of `threshold`.
      offset: on overflow, start at the candidate with this number, so that all get their turn.
    """
    residual = at_least_float32(residual)
    if residual.ndim != 1 or not residual.size:
        raise ValueError(f"encode takes a vector, got shape {residual.shape}.")
    size = residual.size
    check_size(size)
    check_real(residual.dtype)
    if isinstance(threshold, int | float | np.number) and not threshold > 0:
        raise ValueError(f"The threshold must be positive, got {threshold}.")
    if format not in (None, *FORMATS) or (capacity is not None and capacity < 1):
        raise ValueError(
            f"format must be in {FORMATS} and capacity positive; got {format!r} and {capacity}."
        )
    threshold = above_zero(threshold)
    if capacity is None:
        count = bits.count_set(abs(residual) >= threshold)
        capacity = size if isinstance(count, jax.core.Tracer) else max(int(count), 1)
    capacity = min(capacity, size)
    format = format or ("indices" if capacity < bitmap_words(size) else "bitmap")
    return _encode(
        residual, threshold, jnp.asarray(offset, jnp.uint32), capacity, format, mean_magnitude
    )


def decode(message: Message) -> jax.Array:
    """The float32 vector, of shape (size,), that a message stands for."""
    return add_decoded(jnp.zeros(message.size, jnp.float32), message)


def add_decoded(total: jax.Array, message: Message) -> jax.Array:
    body, magnitude = message.words[HEADER:], message.magnitude.astype(total.dtype)
    if message.format == "indices":
        places = jnp.where(body == 0, message.size, abs(body) - 1)
        return total.at[places].add(jnp.sign(body) * magnitude, mode="drop")
    if message.format == "packed":
        words = lax.bitcast_convert_type(body, jnp.uint32)
        places, negative = bits.decode_places(words, message.size, message._capacity)
        return total.at[places].add(jnp.where(negative, -magnitude, magnitude), mode="drop")
    shifts = np.arange(16, dtype=np.int32)[None]
    sent, negative = ((body[:, None] >> shift) & 1 for shift in (shifts, shifts + 16))
    return total + (sent * (1 - 2 * negative)).ravel()[: message.size] * magnitude


def _places(
    residual: jax.Array, threshold: jax.Array, offset: jax.Array, capacity: int
) -> jax.Array:
    """Where the entries to send are, padded with the size.

    It searches running counts of packed words; `jnp.nonzero` takes some 30 times as long.
    """
    flags = bits.words_of(abs(residual) >= threshold)
    counts = lax.population_count(flags)
    ends = jnp.cumsum(counts, dtype=jnp.uint32)
    total, slots = ends[-1], jnp.arange(capacity, dtype=jnp.uint32)
    rank = (slots + jnp.where(total > capacity, offset % total, 0)) % jnp.maximum(total, 1)
    word = jnp.minimum(searchsorted(ends, rank, side="right"), len(ends) - 1)
    left, rank, place = flags[word], rank - (ends[word] - counts[word]), 32 * word.astype(jnp.int32)
    for width in (16, 8, 4, 2, 1):  # bisects for the set bit of that rank
        below = lax.population_count(left & np.uint32(2**width - 1))
        above = rank >= below
        rank, place = rank - above * below, place + above * np.int32(width)
        left = jnp.where(above, left >> width, left)
    return jnp.where(slots < total, place, residual.size)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _encode(
    residual: jax.Array,
    threshold: jax.Array,
    offset: jax.Array,
    capacity: int,
    format: str,
    mean_magnitude: bool,
) -> tuple[Message, jax.Array]:
    size = residual.size
    if format != "bitmap" or capacity < size:
        places = _places(residual, threshold, offset, capacity)
    if format == "bitmap":
        sent = abs(residual) >= threshold
        if capacity < size:
            sent = jnp.zeros_like(sent).at[places].set(True, mode="drop")
        values = jnp.where(sent, residual, 0)
        body = bits.pack(sent, 16) | bits.pack(values < 0, 16) << 16
    else:
        values = residual.at[places].get(mode="fill", fill_value=0)
        body = jnp.sign(values).astype(jnp.int32) * (places + 1)
    if format == "packed":
        ascending = jnp.roll(body, -places.argmin())  # chosen from an offset, they may wrap round
        body = bits.encode_places(
            jnp.where(ascending == 0, size, abs(ascending) - 1), ascending < 0, size
        )

    count = jnp.count_nonzero(values).astype(jnp.int32)
    mean = (abs(values).sum() / jnp.maximum(count, 1)).astype(jnp.float32)
    magnitude = mean if mean_magnitude else threshold
    change = jnp.sign(values) * magnitude
    rest = (
        residual - change if format == "bitmap" else residual.at[places].add(-change, mode="drop")
    )
    header = [count, size, lax.bitcast_convert_type(magnitude, jnp.int32), CODES[format]]
    words = [jnp.array(header, jnp.int32), lax.bitcast_convert_type(body, jnp.int32)]
    return Message(jnp.concatenate(words), size, format, capacity * (format == "packed")), rest
