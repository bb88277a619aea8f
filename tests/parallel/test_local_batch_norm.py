"""BatchNorm(synchronized=False), against NumPy."""

import jax
import numpy as np
import optax
import pytest

import jaxdl
from jaxdl import layers as L
from jaxdl import parallel
from tests.helpers import assert_close, normal

X = normal(8, 2, 2, 3) + np.arange(8, dtype=np.float32)[:, None, None, None]


def step(strategy, rows, *after):
    norm = L.BatchNorm(synchronized=False, momentum=0.5, name="norm")
    net = jaxdl.Sequential([norm, *after, L.Flatten(), L.Loss("mse")])
    batch = X[:rows], np.ones((rows, 3 if after else 12), np.float32)
    trainer = jaxdl.Trainer(net, optax.sgd(1.0), strategy=strategy)
    ts, info = trainer.step(trainer.init(jax.random.key(0), batch), batch)
    params, state = trainer.variables(ts)
    return info.loss, params["norm"]["scale"], state["norm"]


@pytest.mark.parametrize("strategy", [parallel.AllReduce, parallel.Sharded])
@pytest.mark.parametrize(("rows", "pooled"), [(7, False), (8, True)])
def test_each_device_uses_its_own_rows(strategy, rows, pooled):
    shards, axes = (X[:4], X[4:rows]), (0, 1, 2)
    z = np.concatenate([(x - x.mean(axes)) / np.sqrt(x.var(axes) + 1e-5) for x in shards])
    z = z.max((1, 2), keepdims=True) if pooled else z
    var = sum(len(x) * x.var(axes) for x in shards) / rows
    expected = (
        np.mean((z - 1) ** 2),
        1 - (2 * (z - 1) * z).mean(axes) / 3,
        {"mean": X[:rows].mean(axes) / 2, "var": (1 + var) / 2},
    )
    assert_close(step(strategy(devices=2), rows, *[L.MaxPool2D(2)] * pooled), expected)


@pytest.mark.parametrize("strategy", [parallel.AllReduce, parallel.Sharded])
def test_one_row_on_each_device_is_warned_of(strategy):
    net = jaxdl.Sequential([L.BatchNorm(synchronized=False), L.Output(2)])
    batch = normal(2, 3), np.arange(2)
    trainer = jaxdl.Trainer(net, optax.sgd(1.0), strategy=strategy(devices=2))
    ts = trainer.init(jax.random.key(0), batch)
    with pytest.warns(UserWarning, match="at least 2 rows a device"):
        trainer.step(ts, batch)
