"""Users' code that meets padding or narrow integers, and norms with nothing to normalise."""

import dataclasses
import warnings
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdl
from jaxdl import MultiDataSet
from jaxdl import layers as L
from tests.helpers import assert_close, normal

KEY = jax.random.key(0)
X = normal(3, 4, 2)
STEPS = np.arange(4) < np.array([[4], [2], [3]])
BY_STEP = MultiDataSet(X, feature_masks=STEPS)
BY_ROW = MultiDataSet(X).pad(4)  # as many rows as steps, so that sizes tell nothing


def warnings_of(function, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*args)
    return [str(warning.message) for warning in caught]


def traced(layer, batch, method="apply"):
    """The warnings of a training pass, which is not compiled."""
    net = jaxdl.Sequential([layer])

    def run(batch):
        return getattr(net, method)(*net.init(KEY, batch), batch, train=True, key=KEY)

    return warnings_of(jax.eval_shape, run, batch)


def linen(function):
    class Module(nn.Module):
        @nn.compact
        def __call__(self, x):
            return function(x)

    return L.Flax(Module())


class FoldedNnx(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.norm(x.reshape(-1, 2)).reshape(x.shape)


@dataclasses.dataclass(frozen=True)
class Own(L.Layer):
    function: Callable

    def apply(self, params, state, ctx, x):
        return L.Result(self.function(x, ctx))


def masked_centring(x, ctx):
    real = jnp.broadcast_to(ctx.mask.reshape(len(x), -1, 1), x.shape)
    return x - x.mean((0, 1), where=real, keepdims=True)


def norm(x):
    return nn.BatchNorm(use_running_average=False)(x)


def pooled(function):
    return L.Lambda(function, keeps_time=False)


# Each with whether it sees padded rows, and masked steps.
MIXING = {
    "folded norm": (linen(lambda x: norm(x.reshape(-1, 2)).reshape(x.shape)), True, True),
    "folded norm, NNX": (L.Flax(FoldedNnx()), True, True),
    "norm": (linen(lambda x: nn.Dropout(0.5, deterministic=False)(norm(x))), False, False),
    "folded dense": (linen(lambda x: nn.Dense(2)(x.reshape(-1, 2)).reshape(x.shape)), False, False),
    "layer norm": (L.Flax(nn.LayerNorm()), False, False),
    "group norm": (L.Flax(nn.GroupNorm(1)), False, True),
    "attention": (L.Flax(nn.MultiHeadDotProductAttention(1)), False, True),
    "norm, attention": (linen(lambda x: nn.MultiHeadDotProductAttention(1)(norm(x))), False, True),
    "causal attention": (
        linen(lambda x: nn.MultiHeadDotProductAttention(1)(x, mask=nn.make_causal_mask(x[..., 0]))),
        False,
        False,
    ),
    "additive mask": (
        L.Lambda(lambda x: jax.nn.softmax(x @ x.mT + np.triu(np.full((1, 4, 4), -1e9), 1)) @ x),
        False,
        False,
    ),
    "convolution": (L.Flax(nn.Conv(2, (3,))), False, False),
    "two convolutions": (linen(lambda x: nn.Conv(2, (3,))(nn.Conv(2, (3,))(x))), False, True),
    "rnn": (linen(lambda x: nn.RNN(nn.SimpleCell(2))(x)), False, False),
    "reversed rnn": (linen(lambda x: nn.RNN(nn.SimpleCell(2), reverse=True)(x)), False, True),
    "centred rows": (L.Lambda(lambda x: x - x.mean(0, keepdims=True)), True, False),
    "activation": (L.Activation(lambda x: jax.nn.softmax(x, 0)), True, False),
    "rolled rows": (L.Lambda(lambda x: jnp.roll(x, 1, 0)), True, False),
    "sum": (pooled(lambda x: jax.nn.relu(2 * x).sum(1)), False, False),
    "shifted sum": (pooled(lambda x: (x + 1).sum(1)), False, True),
    "mean": (pooled(lambda x: x.mean(1)), False, True),
    "own mask": (pooled(lambda x: x.mean(1, where=(x != 0).any(2, keepdims=True))), False, False),
    "first step": (pooled(lambda x: x[:, 0]), False, False),
    "last step": (pooled(lambda x: x[:, -1]), False, True),
    "running sum": (L.Lambda(lambda x: x.cumsum(1)), False, False),
    "own layer": (Own(lambda x, ctx: x - x.mean((0, 1), keepdims=True)), True, True),
    "own layer with ctx.mask": (Own(masked_centring), False, False),
}


@pytest.mark.parametrize("name", MIXING)
def test_code_that_sees_padding_is_warned_of(name):
    layer, rows, steps = MIXING[name]
    assert ["mixes rows" in text for text in traced(layer, BY_ROW)] == [True] * rows
    assert ["mixes time steps" in text for text in traced(layer, BY_STEP)] == [True] * steps


def test_eager_calls_warn_only_if_something_is_masked_and_may_use_concrete_values():
    net = jaxdl.Sequential([L.Lambda(jnp.flip)])
    assert warnings_of(net.apply, {}, {}, MultiDataSet(X).pad(3)) == []
    assert len(warnings_of(net.apply, {}, {}, BY_ROW)) == 1
    assert_close(jaxdl.Sequential([L.Lambda(np.abs)]).apply({}, {}, BY_ROW)[0][:3], abs(X))


def test_fit_warns_once():
    net = jaxdl.Sequential([pooled(lambda x: x.mean(1)), L.Output(1, loss="mse")])
    data = BY_STEP.replace(labels=np.ones(3, "f4"))
    found = warnings_of(lambda: jaxdl.fit(net, optax.sgd(0.1), data, validation=data))
    assert len(found) == 1
    assert found[0].startswith("Layer 'lambda_0' (Lambda) mixes time steps, by a mean")


def test_a_loss_that_sees_padding_is_warned_of():
    def loss_warnings(loss, batch, labels=None):
        labels = batch.features if labels is None else labels
        return " ".join(traced(L.Loss(loss), batch.replace(labels=labels), "loss"))

    assert "mixes rows" in loss_warnings(lambda y, t: (y * t / y.std()).sum(-1), BY_ROW)
    assert "mixes time steps" in loss_warnings(lambda y, t: abs(y - t).mean((1, 2)), BY_STEP)
    assert not loss_warnings(lambda y, t: abs(y - t).sum((1, 2)), BY_STEP.pad(4))
    flags = np.ones(X.shape, np.uint8)
    assert "wrap round" in loss_warnings(lambda y, t: y * (2 * t - 1), BY_STEP, flags)
    assert not loss_warnings(lambda y, t: y * (1 - t), BY_STEP, flags)


@pytest.mark.parametrize(("target_mask", "source_steps"), [(STEPS, 4), (None, 4), (STEPS, 5)])
def test_a_sources_mask_does_not_blank_the_target(target_mask, source_steps):
    attention, source = nn.MultiHeadDotProductAttention(1), normal(3, source_steps, 2, seed=1)
    net = jaxdl.Graph(["target", "source"], {"it": (L.Flax(attention), "target", "source")}, ["it"])
    source[:, 2:] = 0
    masks = [target_mask, np.tile(np.arange(source_steps) < 2, (3, 1))]
    batch = MultiDataSet([X, source], feature_masks=masks)

    @jax.jit
    def both(batch):
        params, state = net.init(KEY, batch)
        return net.apply(params, state, batch)[0], attention.apply(
            {"params": params["it"]}, X, source
        )

    with pytest.warns(UserWarning, match="mixes time steps"):  # it attends to the source's padding
        found, expected = both(batch)
    assert_close(found, expected if target_mask is None else expected * STEPS[..., None])


def test_inputs_that_share_their_steps_share_their_masks():
    net = jaxdl.Graph(["a", "b"], {"it": (L.Lambda(jnp.add), "a", "b")}, ["it"])
    found = net.forward({}, {}, [X, X], masks=[STEPS, STEPS[::-1]]).masks["it"]
    np.testing.assert_array_equal(found, STEPS & STEPS[::-1])


def unit(v):
    return v / jnp.linalg.norm(v, axis=-1, keepdims=True)


@pytest.mark.parametrize(
    "layer",
    [
        L.SimpleRNN(2, nonlinearity=unit),
        L.Bidirectional(L.SimpleRNN(2, nonlinearity=unit), merge="add"),
        L.Dense(2, activation=unit),
        L.Conv1D(2, 1, activation=unit),
        L.VariationalAutoencoder(2, encoder=[2], decoder=[], activation=unit),
        linen(lambda x: unit(nn.Dense(2)(x))),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_a_function_that_is_nan_at_zero_gives_the_unpadded_gradient(layer):
    net = jaxdl.Sequential([layer, L.Loss("mse")])
    plain = MultiDataSet(X[:1, :2], X[1:2, :2])
    padded = MultiDataSet(X[:1], X[1:2], feature_masks=STEPS[1:2]).pad(2)
    shapes = jax.eval_shape(net.init, KEY, plain)[0]
    params = jax.tree.map(lambda a: normal(*a.shape) * (a.ndim > 1), shapes)  # biases of 0
    gradient = jax.grad(lambda params, batch: net.loss(params, {}, batch)[0])
    assert_close(*jax.jit(lambda p: (gradient(p, padded), gradient(p, plain)))(params), 1e-4)


@pytest.mark.parametrize(
    "layer",
    [
        L.AutoEncoder(2, activation=unit, corruption=0),
        L.AutoEncoder(2, activation="tanh", corruption=0, loss=lambda y, x: unit(y) * x),
        L.VariationalAutoencoder(2, encoder=[2], decoder=[], activation=unit),
    ],
)
def test_pretraining_ignores_padding_too(layer):
    x, gradient = X[0], jax.grad(layer.pretrain_loss)
    shapes = jax.eval_shape(layer.init, KEY, x)[0]
    params = jax.tree.map(lambda a: normal(*a.shape) * (a.ndim > 1), shapes)
    both = jax.jit(lambda p: (gradient(p, x, KEY, mask=STEPS[1]), gradient(p, x[:2], KEY)))
    assert_close(*both(params), 1e-4)


@pytest.mark.parametrize(
    ("layer", "shape", "warns"),
    [
        (jaxdl.Sequential([L.Dense(2), L.BatchNorm()]), (1, 2), True),
        (L.BatchNorm(), (1, 1, 1, 2), True),
        (L.BatchNorm(), (1, 2, 2), False),
        (L.LayerNorm(), (2, 3, 1), True),
        (L.LayerNorm(), (1, 2), False),
        (L.GroupNorm(2), (3, 2), True),
        (L.GroupNorm(2), (1, 3, 2), False),
        (linen(norm), (1, 2), True),
        (L.Flax(nn.LayerNorm()), (2, 1), True),
    ],
)
def test_a_norm_over_one_value_warns(layer, shape, warns):
    assert any("nothing before it can learn" in t for t in traced(layer, normal(*shape))) == warns


def test_one_row_a_device_warns_unless_devices_share_statistics():
    net, batch = jaxdl.Sequential([L.BatchNorm(), L.Output(2)]), MultiDataSet(X[0], [0, 1, 0, 1])

    def step(strategy):
        trainer = jaxdl.Trainer(net, optax.sgd(0.1), strategy=strategy)
        trainer.step(trainer.init(KEY, batch), batch)

    assert warnings_of(step, jaxdl.parallel.AllReduce()) == []
    assert len(warnings_of(step, jaxdl.parallel.ParameterAveraging(frequency=1))) == 1


@pytest.mark.parametrize(
    ("function", "dtype", "wraps"),
    [
        (lambda x: (x - 128) / 128, "uint8", True),
        (lambda x: x * 2, "int8", True),
        (lambda x: x**2, "int16", True),
        (lambda x: x - 1, "uint32", True),
        (lambda x: x + x, "uint8", True),
        (lambda x: x.cumsum(1), "uint8", True),
        (lambda x: x @ jnp.ones((2, 2), bool), "bool", True),
        (lambda x: x / 255 - 0.5, "uint8", False),
        (lambda x: 255 - x, "uint8", False),
        (lambda x: x // 2 + 100, "uint8", False),
        (lambda x: (x % 10) * 10 + (x >> 4), "uint8", False),
        (lambda x: jnp.where(x > 9, x - 9, 0), "uint8", False),
        (lambda x: x.astype("int32") - 128, "uint8", False),
        (lambda x: x[:, :1].astype("int8"), "uint8", False),
        (lambda x: x // 3 + 1, "int16", False),
        (lambda x: jnp.ones(100)[x], "int8", False),
        (lambda x: x.sum(1), "uint8", False),
        (lambda x: ~x | x, "bool", False),
        (lambda x: x + x[:, ::-1], "bool", True),
    ],
)
def test_arithmetic_that_can_wrap_warns(function, dtype, wraps):
    found = traced(L.Lambda(function), np.ones((2, 2), dtype))
    assert ["wrap round" in text for text in found] == [True] * wraps


@pytest.mark.parametrize(
    ("change", "wraps"),
    [
        (lambda key, x: x + 20, True),
        (lambda key, x: (x - 128) / 128, True),
        (lambda key, x: jnp.where(jax.random.bernoulli(key), x[:, ::-1], 255 - x), False),
        (lambda key, x: x / 255 + jax.random.normal(key, x.shape), False),
    ],
)
def test_an_augment_that_can_wrap_warns(change, wraps):
    def augment(key, batch):
        return batch.replace(features=change(key, batch.features))

    trainer = jaxdl.Trainer(jaxdl.Sequential([L.Output(2)]), optax.sgd(0.1), augment=augment)
    found = warnings_of(trainer.init, KEY, (np.ones((2, 2), np.uint8), np.ones(2, np.uint8)))
    assert [text.startswith("augment computes") for text in found] == [True] * wraps


@pytest.mark.parametrize(
    "norm", [L.LayerNorm(epsilon=0), L.RMSNorm(epsilon=1e-30), L.GroupNorm(2, epsilon=0)]
)
def test_a_norm_without_epsilon_has_the_unpadded_gradient(norm):
    net = jaxdl.Sequential([L.Dense(4), norm, L.Output(2, loss="mse")])
    alone = MultiDataSet(X[1:2, :2], X[:1, :2])
    padded = MultiDataSet(X[1:2], X[:1], feature_masks=STEPS[1:2]).pad(2)
    params, state = net.init(KEY, alone)
    gradient = jax.jit(jax.grad(lambda params, batch: net.loss(params, state, batch)[0]))
    assert_close(gradient(params, padded), gradient(params, alone))


def test_built_in_arithmetic_does_not_wrap():
    nodes = {
        "shift": (L.Shift(-128), "a"),
        "scale": (L.Scale(2), "a"),
        "less": (L.ElementWise("subtract"), "a", "b"),
        "mean": (L.AvgPool2D((1, 2)), "b"),
    }
    a, b = np.array([[0, 200], [255, 255]], np.uint8).reshape(2, 1, 1, 2, 1)
    found = jaxdl.predict(jaxdl.Graph(["a", "b"], nodes, list(nodes)), {}, {}, [a, b])
    expected = {"shift": [-128, 72], "scale": [0, 400], "less": [-255, -55], "mean": [255]}
    assert {name: y.ravel().tolist() for name, y in found.items()} == expected
