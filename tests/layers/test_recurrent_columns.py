"""Many rows run with their features first. A few do not, and those are checked against Flax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdl
from jaxdl import layers as L
from jaxdl import parallel
from jaxdl.layers import recurrent
from tests.helpers import assert_close, normal

KEY = jax.random.key(0)
LAYERS = {
    "lstm": L.LSTM(5),
    "gru": L.GRU(5, reverse=True),
    "a function of all units": L.SimpleRNN(5, nonlinearity=lambda x: jax.nn.softmax(x, axis=-1)),
}


def padded_batch(rows):
    mask = np.arange(8)[None] < 1 + np.arange(rows)[:, None] % 8
    x = np.where(mask[..., None], normal(rows, 8, 3), np.nan).astype(np.float32)
    return jaxdl.MultiDataSet(x, normal(rows, 8, 1, seed=1), feature_masks=mask)


@pytest.mark.parametrize("name", LAYERS)
def test_values_gradients_and_tangents_are_those_by_rows(name, monkeypatch):
    net, batch = jaxdl.Sequential([LAYERS[name], L.Output(1, loss="mse")]), padded_batch(16)
    params, state = net.init(KEY, batch)
    params = jax.tree.map(lambda leaf: leaf + 0.1 * normal(*leaf.shape), params)

    def results(params):
        def loss(params):
            return net.loss(params, state, batch)[0]

        ones = jax.tree.map(jnp.ones_like, params)
        return jax.grad(loss)(params), jax.jvp(loss, (params,), (ones,))

    by_columns = jax.jit(lambda params: results(params)).trace(params)
    monkeypatch.setattr(recurrent, "_LEAST_ROWS_FOR_COLUMNS", 99)
    jax.clear_caches()
    by_rows = jax.jit(results).trace(params)
    assert ["f32[5,16]" in str(each.jaxpr) for each in (by_columns, by_rows)] == [True, False]
    assert_close(*(each.lower().compile()(params) for each in (by_columns, by_rows)))


@pytest.mark.parametrize("strategy", [parallel.AllReduce(), parallel.Sharded()], ids=str)
def test_on_several_devices(strategy):
    net, batch = jaxdl.Sequential([L.GRU(5), L.Output(1, loss="mse")]), padded_batch(64)
    alone, together = (
        jaxdl.fit(net, optax.sgd(0.1), batch, steps=2, strategy=each, progress=False).params
        for each in (None, strategy)
    )
    assert_close(together, alone)
