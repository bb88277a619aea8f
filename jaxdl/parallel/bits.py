"""Bits in uint32 words, and the Elias-Fano code of ascending places with a sign each.

The code splits a place into its `low` lowest bits and the rest. For entry number i:
- the first words hold `low + 1` bits at bit `i * (low + 1)`: the sign, then the place's low bits;
- the other words have bit `(place >> low) + i` set.

That is about `3 + log2(size / capacity)` bits an entry, wherever the entries lie.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def pack(flags: jax.Array, width: int = 32) -> jax.Array:
    """`width` flags in each word, from its lowest bit up."""
    rows = jnp.pad(flags, (0, -flags.size % width)).reshape(-1, width)
    return (rows.astype(jnp.uint32) << np.arange(width, dtype=np.uint32)[None]).sum(1, jnp.uint32)


def words_of(flags: jax.Array) -> jax.Array:
    """`pack` for long vectors. The ragged end goes apart, since padding would slow the pass."""
    whole = flags.size // 32 * 32
    return jnp.concatenate([pack(part) for part in jnp.split(flags, [whole]) if part.size])


def count_set(flags: jax.Array) -> jax.Array:
    """`flags.sum()`, for which XLA would first write the flags out as int32."""
    return lax.population_count(words_of(flags)).sum(dtype=jnp.int32)


def _layout(size: int, capacity: int) -> tuple[int, int, int]:
    """The low bits of a place, and the words of both parts."""
    low = (size // capacity).bit_length() - 1
    return low, -(-capacity * (low + 1) // 32), -(-(capacity + ((size - 1) >> low)) // 32)


def code_words(size: int, capacity: int) -> int:
    return sum(_layout(size, capacity)[1:])


def encode_places(places: jax.Array, negative: jax.Array, size: int) -> jax.Array:
    """`places` ascend, and are then padded with `size`."""
    low, _, high_words = _layout(size, len(places))
    used, places = places < size, places.astype(jnp.uint32)
    fields = jnp.where(used, places << 1 | negative, 0)
    lows = pack(((fields[:, None] >> np.arange(low + 1, dtype=np.uint32)[None]) & 1).ravel())
    marks = (places >> low) + jnp.arange(len(places), dtype=jnp.uint32)
    each = used.astype(jnp.uint32) << (marks & 31)
    highs = jnp.zeros_like(lows, shape=high_words).at[marks >> 5].add(each, mode="drop")
    return jnp.concatenate([lows, highs])


def decode_places(words: jax.Array, size: int, capacity: int) -> tuple[jax.Array, jax.Array]:
    """The places and whether each is negative, with `size` for padding among them.

    There is a slot for every bit of the second part, which saves searching for those that are set.
    """
    low, low_words, _ = _layout(size, capacity)
    highs, bit = words[low_words:, None], np.arange(32, dtype=np.uint32)[None]
    counts = lax.population_count(highs)
    before = jnp.cumsum(counts, 0, jnp.uint32) - counts
    number = before + lax.population_count(highs & ((np.uint32(1) << bit) - np.uint32(1)))
    start = number * np.uint32(low + 1)
    first, second = (words.at[(start >> 5) + n].get(mode="clip") for n in (0, 1))
    field = (first >> (start & 31) | second << 1 << (31 - (start & 31))) & np.uint32(2 * 2**low - 1)
    marks = jnp.arange(number.size, dtype=jnp.uint32).reshape(number.shape)
    places = ((marks - number) << low | field >> 1).astype(jnp.int32)
    return jnp.where((highs >> bit) & 1, places, size).ravel(), (field & 1).astype(bool).ravel()
