"""Attention by its formula, with all the scores at once and JAX's own derivatives."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxdl._util import masking
from jaxdl.kernels.sdpa import pattern
from jaxdl.kernels.sdpa.pattern import Operands, Options


def attend(options: Options, x: Operands) -> jax.Array:
    (batch, queries, heads, size), (_, keys, key_heads, _) = x.q.shape, x.k.shape
    mask, seeds = (pattern.by_key_head(array, key_heads) for array in (x.mask, x.seeds))
    real_queries, real_keys = pattern.real(mask)
    q = masking.fill(x.q.reshape(batch, queries, key_heads, heads // key_heads, size), real_queries)
    k, v = masking.fill(x.k, real_keys), masking.fill(x.v, real_keys)
    wide = jnp.promote_types(q.dtype, jnp.float32)

    query_index, key_index = jnp.arange(queries), jnp.arange(keys)
    allowed = pattern.allowed(options, mask, query_index + (keys - queries), key_index)
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", q, k, preferred_element_type=wide)
    scores = masking.fill(scores * options.scale, allowed, -jnp.inf)
    top = scores.max(-1, keepdims=True, initial=jnp.finfo(wide).min)
    weights = jnp.exp(scores - lax.stop_gradient(top))
    total = weights.sum(-1, keepdims=True)
    weights = weights / jnp.where(total == 0, 1, total)
    weights = pattern.dropped(options, weights, seeds, query_index, key_index).astype(v.dtype)
    out = jnp.einsum("bhgqk,bkhd->bqhgd", weights, v, preferred_element_type=wide)
    return lax.collapse(out, 2, 4).astype(v.dtype)
