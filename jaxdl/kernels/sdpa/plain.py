"""Attention by its formula, with all the scores at once."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxdl._util import masking
from jaxdl.kernels.sdpa import pattern
from jaxdl.kernels.sdpa.pattern import Operands, Options


def attend(options: Options, x: Operands) -> jax.Array:
    q, k, v, _, _ = pattern.without_padding(x)
    batch, queries, heads, size = q.shape
    key_heads = k.shape[2]
    wide = jnp.promote_types(q.dtype, jnp.float32)
    q = q.reshape(batch, queries, key_heads, heads // key_heads, size)
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", q, k, preferred_element_type=wide)
    weights = softmax(options, x, scores).astype(v.dtype)
    out = jnp.einsum("bhgqk,bkhd->bqhgd", weights, v, preferred_element_type=wide)
    return out.reshape(batch, queries, heads, v.shape[3]).astype(v.dtype)


def softmax(options: Options, x: Operands, scores: jax.Array) -> jax.Array:
    """The weights, after dropout. A query with nothing to attend to has only zeros."""
    _, key_heads, _, queries, keys = scores.shape
    mask, seeds = (pattern.by_key_head(array, key_heads) for array in (x.mask, x.seeds))
    query_index, key_index = jnp.arange(queries), jnp.arange(keys)
    allowed = pattern.allowed(options, mask, query_index + (keys - queries), key_index)
    scores = masking.fill(scores * options.scale, allowed, -jnp.inf)
    top = scores.max(-1, keepdims=True, initial=jnp.finfo(scores.dtype).min)
    weights = jnp.exp(scores - lax.stop_gradient(top))
    total = weights.sum(-1, keepdims=True)
    weights = weights / jnp.where(total == 0, 1, total)
    return pattern.dropped(options, weights, seeds, query_index, key_index)
