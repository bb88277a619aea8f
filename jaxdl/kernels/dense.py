"""The product of many rows with a weight matrix, arranged for a fast weight gradient on the CPU.

That gradient sums over the rows of both its operands, which XLA's products are up to twice as slow
at. So the narrower operand is transposed first.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxdl._util import meshes
from jaxdl.kernels.blocking import stored_on_cpu

_LEAST_ROWS = 512
_LEAST_WIDTH = 32


def product(x: jax.Array, w: jax.Array) -> jax.Array:
    """`x @ w`, for (..., features) and (features, units)."""
    rows = math.prod(x.shape[:-1])
    is_large = isinstance(rows, int) and rows >= _LEAST_ROWS and min(w.shape) >= _LEAST_WIDTH
    is_split = meshes.row_sharding() or meshes.is_explicitly_split(x, w)
    if jax.default_backend() != "cpu" or not is_large or is_split or x.dtype.itemsize < 4:
        return x @ w
    return _product(x.reshape(rows, x.shape[-1]), w).reshape(*x.shape[:-1], w.shape[1])


@jax.custom_jvp
def _product(x: jax.Array, w: jax.Array) -> jax.Array:
    return x @ w


@functools.partial(_product.defjvp, symbolic_zeros=True)
def _product_and_tangent(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x, w), (dx, dw) = primals, tangents
    terms = [] if isinstance(dx, SymbolicZero) else [dx @ w]
    transposed = functools.partial(stored_on_cpu, jnp.transpose)
    if not isinstance(dw, SymbolicZero) and w.shape[0] <= w.shape[1]:
        terms.append(jnp.einsum("fr,fu->ru", transposed(x), dw))
    elif not isinstance(dw, SymbolicZero):  # run backwards, this transposes the output's gradient
        terms.append(transposed(jnp.einsum("fu,rf->ur", dw, x)))
    out = _product(x, w)
    return out, sum(terms, jnp.zeros_like(out))
