"""Forward mode through a tuned kernel names its fix, and reverse mode does not pay for that."""

import jax
import jax.numpy as jnp
import pytest

import jaxdl
from jaxdl import kernels
from jaxdl import layers as L
from tests.helpers import assert_close, normal

X = normal(2, 2, 2, 1)
FORWARD = {
    "jvp": lambda f: jax.jvp(f, (X,), (X,)),
    "jit of jvp": lambda f: jax.jit(lambda x: jax.jvp(f, (x,), (x,)))(X),
    "jvp of jit": lambda f: jax.jvp(jax.jit(f), (X,), (X,)),
    "jacfwd": lambda f: jax.jacfwd(f)(X),
    "jit of jacfwd": lambda f: jax.jit(jax.jacfwd(f))(X),
    "jacfwd of jit": lambda f: jax.jacfwd(jax.jit(f))(X),
    "linearize": lambda f: jax.linearize(f, X)[1](X),
}


@pytest.mark.parametrize(
    ("layer", "how"),
    [(L.AvgPool2D(), how) for how in FORWARD]
    + [(layer, "jit of jvp") for layer in (L.Conv2D(1, 1), L.MaxPool2D(), L.BatchNorm())],
)
def test_the_error_names_forward_mode(layer, how):
    net = jaxdl.Sequential([layer])
    variables = net.init(jax.random.key(0), X)
    with pytest.raises(TypeError, match="forward_mode=True"):
        FORWARD[how](lambda x: net.apply(*variables, x)[0])


def test_forward_over_reverse_works_when_they_vary_different_operands():
    def mixed(forward_mode):
        def loss(w, x):
            return jnp.sin(kernels.conv2d(x, w, forward_mode=forward_mode)).sum()

        return jax.jit(jax.jacfwd(jax.grad(loss), 1))(normal(2, 2, 1, 1), X)

    assert_close(mixed(False), mixed(True))


def test_a_gradient_holds_nothing_of_the_check():
    gradient = str(jax.make_jaxpr(jax.grad(lambda x: kernels.avg_pool(x, 2).sum()))(X))
    assert "reverse_only" not in gradient
