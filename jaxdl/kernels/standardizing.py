"""What layer norm and RMS norm share: each row scaled to a mean square of 1."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxdl._util import masking
from jaxdl._util.types import Mask


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def standardize(
    centre: bool, epsilon: float, x: jax.Array, scale: jax.Array, real: Mask
) -> jax.Array:
    """`scale * x / sqrt(mean(x**2) + epsilon)` for each row of (rows, n), after any centring."""
    return unit_rows(centre, epsilon, x, real)[0] * scale[None]


def inverse_root(power: jax.Array, epsilon: float, real: Mask) -> jax.Array:
    """Padding has no power, where the root's slope is infinite unless `epsilon` is large."""
    return lax.rsqrt(masking.fill(power, real, 1) + epsilon)


def unit_rows(
    centre: bool, epsilon: float, x: jax.Array, real: Mask
) -> tuple[jax.Array, jax.Array]:
    """`x` scaled along its last axis, and each row's factor."""
    x = x - x.mean(-1, keepdims=True) if centre else x
    factor = inverse_root(jnp.square(x).mean(-1, keepdims=True), epsilon, real)
    return x * factor, factor


@standardize.defjvp
def _standardize_and_tangent(
    centre: bool, epsilon: float, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    """Written so that the backward pass takes its sums along a row as products with `scale`.

    For JAX's own rule, XLA's CPU backend writes each broadcast to memory before it sums.
    """
    (x, scale, real), (dx, dscale, _) = primals, tangents
    z, factor = unit_rows(centre, epsilon, x, real)

    def scaled_means(rows: jax.Array) -> jax.Array:
        return jnp.tensordot(rows.mean(1), scale, 0, precision="highest")

    dx, scales, dscales = dx * factor, *(jnp.broadcast_to(v, x.shape) for v in (scale, dscale))
    dy = dx * scales + z * (dscales - scaled_means(masking.fill(dx * z, real)))
    return z * scales, dy - scaled_means(dx) if centre else dy
