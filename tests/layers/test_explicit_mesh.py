"""Layers that have a form of their own for the CPU still take inputs that a mesh splits."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import jaxdl
from jaxdl import layers as L
from tests.helpers import assert_close, normal

BY_ROWS, BY_TIME = P("d"), P(None, "d")


@pytest.mark.parametrize(
    ("layer", "spec"),
    [
        (L.LayerNorm(), BY_TIME),
        (L.RMSNorm(), BY_TIME),
        (L.Dense(32), BY_TIME),
        (L.MaxPool2D(2), BY_ROWS),
        (L.Flatten(), BY_ROWS),
    ],
)
def test_the_gradients_are_those_on_one_device(layer, spec):
    net, x = jaxdl.Sequential([layer]), normal(4, 16, 8, 32)
    params, state = jax.device_get(net.init(jax.random.key(0), x))
    gradients = jax.jit(jax.grad(lambda p, x: jnp.sin(net.apply(p, state, x)[0]).sum(), (0, 1)))
    expected = gradients(params, x)
    with jax.set_mesh(jax.make_mesh((4,), ("d",))):
        found = jax.device_get(gradients(params, jax.device_put(x, spec)))
    assert_close(found, expected)
