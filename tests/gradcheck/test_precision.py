"""Scoped float64, functions that leave it, and checks in narrower types."""

import inspect

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxdl.gradcheck import check_function, check_vjp, widening
from tests.gradcheck.faults import scaled
from tests.helpers import assert_close, normal


@pytest.mark.parametrize("enabled", [False, True])
def test_float32_is_checked_in_float64_and_the_flag_is_left_alone(enabled):
    x = jnp.asarray(normal(10))
    with jax.enable_x64(enabled):
        assert check_function(lambda x: 1000 + jnp.sum(x**2), x).dtype == "float64"
        assert check_function(lambda x: 1000 + jnp.sum(x**2), x)
        assert check_function(lambda x: 1000 + jnp.sum(scaled(1.01)(x) ** 2), x).failed == 10
        assert jax.config.jax_enable_x64 == enabled


def test_a_backend_without_float64_gives_way_to_the_cpu(monkeypatch):
    seen = set()

    def loss(x):
        if x > 0 and not isinstance(x, jax.core.Tracer):  # the branch makes it run eagerly
            seen.add(x.device)
        return x**2

    first, other = jax.devices("cpu")[:2]
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with jax.default_device(other):
        assert check_function(loss, jax.device_put(1.0, other))
    assert seen == {first}


def rounding_kernel(x, dtype=jnp.float32):
    with jax.named_scope("kernel"):
        return jnp.tanh(x.astype(dtype)).astype(x.dtype)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        jax.jit,
        lambda f: lambda x: jax.lax.scan(lambda c, _: (x, f(c)), jnp.zeros_like(x), length=2)[1],
    ],
    ids=["plain", "jit", "scan"],
)
def test_a_drop_to_float32_is_located_and_is_no_failure(wrap):
    report = check_vjp(wrap(rounding_kernel), normal(10))
    (drop,) = report.precision_drops
    line = inspect.getsourcelines(rounding_kernel)[1] + 2
    assert (report.failures, drop.dtype, drop.scope) == ((), "float32", "kernel")
    assert f"test_precision.py:{line}" in drop.source
    assert f"drops to float32 at {drop.source}" in str(report)
    assert "dtype='float32'" in str(report)


def test_a_drop_inside_jax_is_located_there():
    report = check_vjp(jax.nn.dot_product_attention, *normal(3, 1, 3, 1, 2))
    assert not report.failures
    assert "dot_product_attention" in report.precision_drops[0].source


def test_a_drop_does_not_excuse_a_mistake():
    assert check_vjp(lambda x: rounding_kernel(scaled(1.01)(x)), normal(10) / 2).failed == 10


def test_float32_that_does_not_depend_on_the_leaves_is_no_drop():
    def loss(x, data):
        return (x * jnp.sin(data.astype(jnp.float32)) * (x > 0).astype(jnp.float32)).sum()

    assert check_function(loss, normal(4), args=(normal(4),)).precision_drops == ()


@pytest.mark.parametrize(
    ("dtype", "factor"), [("float32", 1.01), ("float16", 1.3), ("bfloat16", 2)]
)
def test_checks_in_narrow_types(dtype, factor):
    def op(factor):
        return lambda x: rounding_kernel(scaled(factor)(x), dtype)

    right, wrong = (check_vjp(op(f), normal(20, 10) / 2, dtype=dtype) for f in (1, factor))
    assert (bool(right), right.dtype, right.precision_drops) == (True, dtype, ())
    assert wrong.failed > 50


@pytest.mark.parametrize("seed", range(4))
def test_no_false_alarm_on_a_relu_network_in_float32(seed):
    def loss(p, x):
        return jax.nn.logsumexp(jax.nn.relu(jax.nn.relu(x @ p[0]) @ p[1]), axis=1).mean()

    params = [normal(12, 16, seed=seed) / 3, normal(16, 16, seed=seed) / 3]
    assert check_function(loss, params, args=(normal(32, 12, seed=seed),), dtype=jnp.float32)


def equinox_model():
    key = jax.random.key(0)
    layers = eqx.nn.Conv2d(1, 2, 3, key=key), eqx.nn.Lambda(jax.nn.relu), eqx.nn.MaxPool2d(2, 2)
    model = eqx.nn.Sequential([*layers, eqx.nn.Dropout(0.3)])
    images = jnp.asarray(normal(1, 6, 6))
    return model, lambda model: model(images, key=key), "layers/0/weight"


def linen_model():
    rnn, x = nn.RNN(nn.SimpleCell(3)), normal(2, 4, 2)
    return rnn.init(jax.random.key(0), x), lambda v: rnn.apply(v, x), "params/cell/h/kernel"


def nnx_model():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(2, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
    return nnx.Sequential(*layers), lambda model: model(normal(5, 2)), "layers/0/kernel"


@pytest.mark.slow
@pytest.mark.parametrize("make", [equinox_model, linen_model, nnx_model])
def test_models_of_other_libraries_work_as_they_are(make):
    model, apply, path = make()
    right, wrong = (
        check_function(lambda m, f=f: jnp.sin(scaled(f)(apply(m))).sum(), model) for f in (1, 1.001)
    )
    assert (bool(right), right.dtype, right.precision_drops) == (True, "float64", ())
    assert any(failure.path.startswith(path) for failure in wrong.failures)


def test_a_float32_trace_is_replayed_with_float64_accuracy(x64):
    def f(x):
        total = jax.lax.scan(lambda c, v: (c + jnp.sin(v), c), jnp.zeros((), x.dtype), x)[0]
        total = jax.lax.while_loop(lambda t: abs(t) < 50, lambda t: t * 3, total)
        spread = jnp.zeros(2, x.dtype).at[np.int32([0, 1, 1, 0])].add(jax.nn.relu(x))
        return jax.lax.cond(x[0] > 0, jnp.cos, jnp.sin, total), jax.checkpoint(jnp.exp)(spread)

    x = normal(4, dtype=float)
    assert_close(jax.jit(widening.widened(f))(x), f(jnp.asarray(x)), tolerance=1e-12)
