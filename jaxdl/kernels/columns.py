"""Products of one weight matrix with many small batches, each stored as (features, rows).

XLA's CPU backend repacks a product's right operand at every call. In a loop that should be the
small batch and not the weights, which makes a recurrent layer about a third faster.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxdl.kernels.blocking import stored


def product_with(w: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """The function `x -> w.T @ x`. Make it outside the loop, so that `w` is transposed once."""
    return functools.partial(_product, w, stored(jnp.transpose, w))


@jax.custom_jvp
def _product(w: jax.Array, transposed: jax.Array, x: jax.Array) -> jax.Array:
    return transposed @ x


@functools.partial(_product.defjvp, symbolic_zeros=True)
def _product_and_tangent(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    """Written so that the gradient of `x` is `w @ dout`, which needs no transposing either."""
    (w, _, x), (_, dtransposed, dx) = primals, tangents
    terms = [] if isinstance(dx, SymbolicZero) else [jnp.einsum("fu,fr->ur", w, dx)]
    terms += [] if isinstance(dtransposed, SymbolicZero) else [dtransposed @ x]
    out = _product(*primals)
    return out, sum(terms, jnp.zeros_like(out))
