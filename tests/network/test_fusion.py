import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdl
from jaxdl import layers as L
from jaxdl.network import fusion
from tests.helpers import assert_close, assert_identical, normal

CONV, NORM, RELU, POOL = (
    L.Conv2D(4, 3),
    L.BatchNorm(),
    L.Activation("relu"),
    L.MaxPool2D(3, stride=2),
)
BATCH = jaxdl.MultiDataSet(normal(3, 7, 7, 2), row_mask=[1, 0, 1])


def variables(net):
    params, state = net.init(jax.random.key(0), BATCH)
    params = jax.tree.map(lambda a: normal(*a.shape, dtype=np.float64), params)
    return params, jax.tree.map(lambda a: 1 + abs(normal(*a.shape, dtype=np.float64)), state)


def results(net, train):
    params, state = variables(net)

    def total(params):
        found = net.forward(params, state, BATCH, train=train)
        real = jax.tree.map(lambda y: y[::2], found.activations)
        return sum(jnp.sin(real[name]).sum() for name in net.outputs), (real, found.state)

    return jax.jit(jax.grad(total, has_aux=True))(params)


def is_fused(net):
    return any("." in step.path for step in fusion.rewrite(net.plan.steps, net.outputs))


@pytest.mark.parametrize(
    ("net", "train"),
    [
        (jaxdl.Sequential([CONV, NORM, RELU, POOL]), True),
        (jaxdl.Sequential([CONV, NORM, RELU, POOL]), False),
        (jaxdl.Sequential([CONV, NORM, RELU, POOL]).freeze("conv*"), True),
        (jaxdl.Sequential([CONV, NORM, RELU, POOL]).freeze("batch*"), True),
        (jaxdl.Sequential([CONV, NORM, POOL]), True),
        (jaxdl.Sequential([L.Dense(3), NORM, RELU]), True),
        (jaxdl.Sequential([L.Conv2D(4, 3, activation="tanh"), NORM, RELU, POOL]), True),
        (jaxdl.Sequential([CONV, RELU, POOL]), True),
    ],
)
def test_fused_equals_plain(net, train, x64, monkeypatch):
    assert is_fused(net)
    fused = results(net, train)
    monkeypatch.setattr(fusion, "_PATTERNS", ())
    assert_close(fused, results(net, train), 1e-10, floor=1e-3)  # a norm cancels the bias


def test_a_value_that_something_else_needs_is_not_fused_away():
    nodes = {"conv": (CONV, "x"), "norm": (NORM, "conv")}
    assert is_fused(jaxdl.Graph(["x"], nodes, ["norm"]))
    assert not is_fused(jaxdl.Graph(["x"], nodes, ["conv", "norm"]))
    assert not is_fused(
        jaxdl.Graph(["x"], {**nodes, "sum": (L.ElementWise("add"), "conv", "norm")}, ["sum"])
    )


def test_looking_at_activations_changes_no_bit():
    net = jaxdl.Sequential([CONV, NORM, RELU, POOL])
    found = net.forward(*variables(net), BATCH, train=True)
    assert_identical((found.outputs, found.state), net.apply(*variables(net), BATCH, train=True))


def test_looking_at_activations_runs_no_convolution_again():
    net = jaxdl.Sequential([CONV, NORM, RELU, POOL])
    params, state = variables(net)
    calls = jaxdl.kernels.explain(lambda: net.forward(params, state, BATCH, train=True).activations)
    assert [call.op for call in calls].count("conv2d") == 1


@pytest.mark.parametrize("layers", [[CONV, NORM, RELU, POOL], [CONV, NORM], [CONV, RELU, POOL]])
def test_fused_steps_pass_the_gradient_checker(layers):
    net = jaxdl.Sequential([*layers, L.GlobalAvgPool(), L.Output(2)])
    assert is_fused(net)
    batch = BATCH.replace(labels=np.array([0, 1, 1]))
    report = jaxdl.gradcheck.check_gradients(net, *variables(net), batch)
    assert report, report
