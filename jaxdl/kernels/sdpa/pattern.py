"""Which keys a query sees, and which of its weights dropout keeps. Scores have the axes bhgqk."""

import dataclasses
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxdl._util import masking

Arrays = tuple[jax.Array, ...]
Positions = TypeVar("Positions", jax.Array, np.ndarray)


@dataclasses.dataclass(frozen=True)
class Options:
    """What is known of a call when it is traced."""

    causal: bool
    window: int | None
    scale: float
    dropout: float


class Operands(NamedTuple):
    """The arrays of a call. Every one has the batch as its first axis."""

    q: jax.Array  # (batch, queries, heads, size)
    k: jax.Array  # (batch, keys, key heads, size)
    v: jax.Array  # (batch, keys, key heads, value size)
    mask: jax.Array | None  # broadcasts to (batch, heads, queries, keys)
    seeds: jax.Array | None  # (batch, heads, 2), for dropout


def in_reach(options: Options, nearest: Positions, farthest: Positions) -> Positions | None:
    """Whether a query sees any key from `nearest` to `farthest` steps back. None: it sees all."""
    window = options.window
    return masking.combine(
        farthest >= 0 if options.causal else None if window is None else farthest > -window,
        None if window is None else nearest < window,
    )


def allowed(
    options: Options, mask: jax.Array | None, queries: jax.Array, keys: jax.Array
) -> jax.Array | None:
    """True for the scores that count. `queries` and `keys` are positions among the keys."""
    back = (queries[:, None] - keys[None, :])[None, None, None]
    return masking.combine(mask, in_reach(options, back, back))


def by_key_head(array: jax.Array | None, key_heads: int) -> jax.Array | None:
    """(batch, heads or 1, ...) as (batch, key heads or 1, query heads of each or 1, ...)."""
    if array is None:
        return None
    batch, heads, *rest = array.shape
    split = (1, 1) if heads == 1 else (key_heads, heads // key_heads)
    return array.reshape(batch, *split, *rest)


def real(mask: jax.Array | None) -> tuple[jax.Array | None, jax.Array | None]:
    """False for the queries and the keys that the mask leaves out whole.

    They broadcast to q, with its heads split, and to k.
    """
    if mask is None:
        return None, None
    return jnp.moveaxis(mask.any(4), 3, 1)[..., None], mask.any((2, 3)).swapaxes(1, 2)[..., None]


def head_seeds(keys: jax.Array, heads: int) -> jax.Array:
    """Two random words for each row and head."""
    return jax.vmap(lambda key: jax.random.bits(key, (heads, 2), jnp.uint32))(keys)


def dropped(
    options: Options, weights: jax.Array, seeds: jax.Array | None, *positions: jax.Array
) -> jax.Array:
    """`weights` after dropout, given the indices of their queries and keys.

    The noise is a hash of those, so the backward pass can make any block of it again.
    """
    if seeds is None:
        return weights
    queries, keys = (
        _mix(seeds[..., n, None] + index.astype(jnp.uint32)[None, None, None])
        for n, index in enumerate(positions)
    )
    noise = _mix(queries[..., :, None] ^ keys[..., None, :])
    kept = noise >= np.uint32(options.dropout * 2**32)
    return jnp.where(kept, weights * (1 / (1 - options.dropout)), 0)


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: each bit of the result depends on every bit of `x`."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
