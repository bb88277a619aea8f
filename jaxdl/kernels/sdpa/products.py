"""The matrix products and layouts that attention's algorithms share."""

import jax
import jax.numpy as jnp
from jax import lax


def product(formula: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """Multiplies in the narrower dtype, and adds in at least float32."""
    dtype = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
    wide = jnp.promote_types(dtype, jnp.float32)
    return jnp.einsum(formula, a.astype(dtype), b.astype(dtype), preferred_element_type=wide)


def to_keys(weights: jax.Array, by_query: jax.Array) -> jax.Array:
    """Sums over the queries, from bhgqk and bhgqd to bhdk.

    For bhkd XLA's CPU backend would transpose the weights, which takes longer than the product.
    """
    return product("bhdgq,bhgqk->bhdk", jnp.moveaxis(by_query, 4, 2), weights)


def mean_gradient(out: jax.Array, dout: jax.Array, key_heads: int) -> jax.Array:
    """The m in `dscores = weights * (dweights - m)`: dweights' mean under the weights, as bhgq1."""
    mean = product("bqhd,bqhd->bqh", out, dout)
    return jnp.moveaxis(split_heads(mean[..., None], key_heads), 1, -2)


def split_heads(x: jax.Array, key_heads: int) -> jax.Array:
    """From (batch, queries, heads, size) to bqhgd."""
    batch, queries, heads, size = x.shape
    return x.reshape(batch, queries, key_heads, heads // key_heads, size)


def join_heads(x: jax.Array) -> jax.Array:
    """From bhgqd to (batch, queries, heads, size)."""
    return lax.collapse(jnp.moveaxis(x, 3, 1), 2, 4)
