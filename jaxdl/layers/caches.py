"""The keys and values that causal attention keeps from one piece of a sequence to the next.

A cache holds `key` and `value`, (batch, heads, slots, size), and each row's `length` so far. Masked
steps are left out, and step `n` lies in slot `n % slots`, so that a window needs no more slots
than it is wide.
"""

import jax
import jax.numpy as jnp

from jaxdl._util import masking
from jaxdl._util.types import DTypeLike
from jaxdl.layers.base import Carry


def empty(rows: int, heads: int, slots: int, size: int, dtype: DTypeLike) -> Carry:
    arrays = {name: jnp.zeros((rows, heads, slots, size), dtype) for name in ("key", "value")}
    return {**arrays, "length": jnp.zeros(rows, jnp.int32)}


def slots(cache: Carry) -> int:
    return cache["key"].shape[2]


def extended(cache: Carry, k: jax.Array, v: jax.Array, places: jax.Array, real: jax.Array) -> Carry:
    """With the `real` steps of `k` and `v`, (batch, time, heads, size), at their `places`."""
    length, count = cache["length"] + real.sum(1, dtype=jnp.int32), slots(cache)
    kept = real & (places >= length[:, None] - count)
    where = jnp.arange(len(k))[:, None], slice(None), jnp.where(kept, places % count, count)
    arrays = {
        name: jnp.asarray(cache[name], new.dtype).at[where].set(new, mode="drop")
        for name, new in (("key", k), ("value", v))
    }
    return {**arrays, "length": length}


def before(
    cache: Carry, k: jax.Array, v: jax.Array, real: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The keys, values and mask of the cached steps, oldest first, followed at once by these."""
    count = slots(cache)
    places = cache["length"][:, None] + jnp.arange(-count, 0, dtype=jnp.int32)[None]
    where = jnp.arange(len(k))[:, None], slice(None), places % count
    k, v = (
        jnp.concatenate([jnp.asarray(cache[name], new.dtype)[where], new], axis=1)
        for name, new in (("key", k), ("value", v))
    )
    return k, v, jnp.concatenate([places >= 0, real], axis=1)


def attend(q: jax.Array, cache: Carry, known: jax.Array, scale: float | None) -> jax.Array:
    """One step's attention to the `known` slots, (batch, slots), without copying the cache."""
    k, v = (jnp.asarray(cache[name], q.dtype) for name in ("key", "value"))
    rows, heads, _, size = k.shape
    wide = jnp.promote_types(q.dtype, jnp.float32)
    grouped = q.reshape(rows, heads, q.shape[2] // heads, size)
    scores = jnp.einsum("bhgd,bhsd->bhgs", grouped, k, preferred_element_type=wide)
    scores *= size**-0.5 if scale is None else float(scale)
    known = known[:, None, None]
    weights = jax.nn.softmax(masking.fill(scores, known, jnp.finfo(wide).min))
    weights = masking.fill(weights, known).astype(q.dtype)
    mixed = jnp.einsum("bhgs,bhsd->bhgd", weights, v, preferred_element_type=wide)
    return mixed.reshape(q.shape).astype(q.dtype)
