"""Binary search that suits the platform."""

import functools

import jax
import jax.numpy as jnp
from jax import lax


def searchsorted(ordered: jax.Array, values: jax.Array, side: str = "left") -> jax.Array:
    """`jnp.searchsorted`. Its loop costs a GPU four kernels an iteration, but one unrolled."""
    cpu, default = (
        functools.partial(jnp.searchsorted, side=side, method=method)
        for method in ("scan", "scan_unrolled")
    )
    return lax.platform_dependent(ordered, values, cpu=cpu, default=default)
