"""Functions whose backward pass is wrong in a chosen way."""

import jax
import jax.numpy as jnp


def with_gradient(change):
    """The identity, with `change` applied to the gradient that flows back through it."""
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, dout: (change(dout),))
    return identity


def scaled(factor):
    return with_gradient(lambda dout: dout * factor)


def relu_with(slope_at_0):
    relu = jax.custom_vjp(lambda x: jnp.maximum(x, 0))
    relu.defvjp(
        lambda x: (relu(x), x), lambda x, dout: (dout * jnp.where(x == 0, slope_at_0, x > 0),)
    )
    return relu


def places(report):
    return [(failure.path, failure.index) for failure in report.failures]
