"""Draws one id from one row of logits."""

import jax
import jax.numpy as jnp
from jax import lax


def sample(
    key: jax.Array,
    logits: jax.Array,
    temperature: jax.Array,
    top_k: int | None,
    top_p: jax.Array | None,
) -> jax.Array:
    """From `softmax(logits / temperature)`, cut to its `top_k` and then to its `top_p`."""
    ids = jnp.arange(len(logits), dtype=jnp.int32)
    if top_k is not None and top_k < len(logits):
        logits, ids = lax.top_k(logits, top_k)
    logits = (logits - logits.max()).astype(jnp.float32) / temperature
    if top_p is not None:
        logits = jnp.where(_nucleus(jax.nn.softmax(logits), top_p), logits, -jnp.inf)
    return ids[jax.random.categorical(key, logits)]


def _nucleus(probabilities: jax.Array, mass: jax.Array) -> jax.Array:
    """True for the fewest of the likeliest that hold `mass`, and for any that tie with those.

    Positive floats are ordered like their bits, so the threshold is found bit by bit, which is
    cheaper than sorting a large vocabulary.
    """
    bits = lax.bitcast_convert_type(probabilities, jnp.int32)

    def refine(n: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | (jnp.int32(1 << 29) >> jnp.int32(n))  # 1.0 has no higher bit
        enough = jnp.where(bits >= higher, probabilities, 0).sum() >= mass
        return jnp.where(enough, higher, threshold)

    return bits >= lax.fori_loop(0, 30, refine, jnp.int32(0))
