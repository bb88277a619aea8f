"""The products and row norms that have derivative rules of their own, against plain formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdl.kernels import dense
from jaxdl.kernels.standardizing import standardize
from tests.helpers import assert_close, normal


def derivatives(f, *arrays):
    """The value, each argument's gradient alone, a tangent, and a second derivative."""

    def total(*arrays):
        return jnp.sin(f(*arrays)).sum()

    def slope(*arrays):
        return sum(jnp.square(g).sum() for g in jax.grad(total, (0, 1))(*arrays))

    gradients = [jax.grad(total, n)(*arrays) for n in (0, 1)]
    return f(*arrays), gradients, jax.jvp(f, arrays, arrays)[1], jax.grad(slope, (0, 1))(*arrays)


def assert_same_derivatives(ours, plain, *arrays):
    arrays = [array.astype(np.float64) for array in arrays]
    found, expected = (jax.jit(derivatives, static_argnums=0)(f, *arrays) for f in (ours, plain))
    assert_close(found, expected, 1e-10)


@pytest.mark.parametrize("shape", [(32, 40), (40, 32)])
def test_a_large_product(shape, x64):
    x, w = normal(4, 128, shape[0]), normal(*shape)
    assert "custom_jvp" in str(jax.make_jaxpr(dense.product)(x, w))
    assert_same_derivatives(dense.product, jnp.matmul, x, w)


@pytest.mark.parametrize("centre", [True, False])
def test_rows_are_standardized_and_padding_is_only_centred(centre, x64):
    real = np.array([True, False, True])

    def plain(x, scale):
        x = x - centre * x.mean(1, keepdims=True)
        return x / jnp.sqrt(jnp.where(real, (x * x).mean(1), 1) + 0.1)[:, None] * scale[None]

    def ours(x, scale):
        return standardize(centre, 0.1, x, scale, real)

    assert_same_derivatives(ours, plain, normal(3, 5), normal(5))
