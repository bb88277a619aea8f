import jax
import numpy as np
import optax
import pytest

import jaxdl
from jaxdl import layers as L
from tests.helpers import assert_close, assert_identical, normal

X = normal(60, 2) @ normal(2, 6)
NET = jaxdl.Sequential([
    L.BatchNorm(),
    L.AutoEncoder(4, activation="tanh", corruption=0.1, name="first"),
    L.VariationalAutoencoder(2, encoder=[8], decoder=[8], name="second"),
    L.Output(2),
])  # fmt: skip


def changed(layers):
    params, state = NET.init(jax.random.key(0), X)
    result = jaxdl.pretrain(
        NET,
        optax.adamw(0.02),
        X,
        layers=layers,
        params=params,
        state=state,
        epochs=20,
        batch_size=32,
        progress=False,
    )
    assert_identical(result.state, state)
    same = jax.tree.map(np.array_equal, result.params, params)
    return {name for name in params if not jax.tree.all(same[name])}, result.history


def test_each_layer_learns_in_turn_and_nothing_else_moves():
    moved, history = changed("*")
    assert moved == {"first", "second"}
    assert history["layer"] == [0] * 20 + [1] * 20
    for losses in np.reshape(history["loss"], (2, 20)):
        assert losses[-1] < 0.7 * losses[0]


def test_choosing_layers():
    assert changed("sec*")[0] == {"second"}
    with pytest.raises(ValueError, match="'output_0' matches no pretrainable layer"):
        changed("output_0")


def test_microbatches_keep_the_weights_and_masks():
    net = jaxdl.Sequential([L.AutoEncoder(3, corruption=0.0), L.Output(2)])
    mask, weights = np.arange(3) <= np.arange(8)[:, None] % 3, 1 + 9.0 * (np.arange(8) % 2)
    data = jaxdl.MultiDataSet(normal(8, 3, 4), feature_masks=mask, weights=weights)
    whole, parts = (
        jaxdl.pretrain(net, optax.sgd(0.5), data, steps=1, microbatches=n, progress=False)
        for n in (1, 2)
    )
    assert_close((parts.params, parts.history["loss"]), (whole.params, whole.history["loss"]))
