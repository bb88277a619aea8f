"""Attention with all the scores at once: for short sequences, and for JAX's own derivatives."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxdl._util import masking
from jaxdl.kernels.sdpa import pattern
from jaxdl.kernels.sdpa.pattern import Arrays, Operands, Options
from jaxdl.kernels.sdpa.products import join_heads, mean_gradient, product, split_heads, to_keys


def suits(x: Operands) -> bool:
    """Whether the weights, and copies of the keys, are so few that keeping them beats a loop."""
    (batch, queries, heads, _), keys = x.q.shape, x.k.shape[1]
    return (
        max(queries, keys) <= 256 and max(batch * heads * queries * keys, 4 * x.k.size) <= 1 << 21
    )


def forward(options: Options, x: Operands) -> tuple[jax.Array, Arrays]:
    """The output; and the weights, not yet divided or dropped, with each query's total."""
    q, k, v = _heads_first(options, x)
    queries, keys = q.shape[3], k.shape[2]
    mask = pattern.by_key_head(x.mask, k.shape[1])
    allowed = pattern.allowed(options, mask, jnp.arange(keys - queries, keys), jnp.arange(keys))
    scores = masking.fill(product("bhgqd,bhkd->bhgqk", q, k), allowed, -jnp.inf)
    top = scores.max(-1, keepdims=True, initial=jnp.finfo(scores.dtype).min)
    weights = jnp.exp(scores - lax.stop_gradient(top))
    total = weights.sum(-1, keepdims=True)
    total = jnp.where(total == 0, 1, total)
    out = product("bhgqk,bhkd->bhgqd", _dropped(options, x, weights), v)
    return join_heads(out / total).astype(v.dtype), (weights, total)


def backward(
    options: Options, x: Operands, out: jax.Array, kept: Arrays, dout: jax.Array
) -> Arrays:
    """The gradients of q, k and v."""
    (q, k, v), (weights, total) = _heads_first(options, x), kept
    mean = mean_gradient(out, dout, k.shape[1]) / total
    dout = (jnp.moveaxis(split_heads(dout, k.shape[1]), 1, -2) / total).astype(v.dtype)
    dweights = _dropped(options, x, product("bhgqd,bhkd->bhgqk", dout, v))
    dscores = weights * (dweights - mean)
    dq = join_heads(product("bhgqk,bhkd->bhgqd", dscores, k)) * options.scale
    dk, dv = to_keys(dscores, q), to_keys(_dropped(options, x, weights), dout)
    return tuple(a.astype(v.dtype) for a in (dq, jnp.moveaxis(dk, 3, 1), jnp.moveaxis(dv, 3, 1)))


def _heads_first(options: Options, x: Operands) -> Arrays:
    """q, scaled, as bhgqd, and k and v as bhkd. Padding is zeroed, since 0 * NaN is NaN."""
    key_heads = x.k.shape[2]
    real_queries, real_keys = pattern.real(pattern.by_key_head(x.mask, key_heads))
    q = masking.fill(split_heads(x.q, key_heads), real_queries) * options.scale
    k, v = masking.fill(x.k, real_keys), masking.fill(x.v, real_keys)
    return tuple(jnp.moveaxis(array, 1, -2) for array in (q, k, v))


def _dropped(options: Options, x: Operands, weights: jax.Array) -> jax.Array:
    seeds = pattern.by_key_head(x.seeds, x.k.shape[2])
    return pattern.dropped(options, weights, seeds, *map(jnp.arange, weights.shape[3:]))
