"""Checkpoints of a state that is split over devices."""

import jax
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdl
from jaxdl import layers as L
from jaxdl import parallel
from tests.helpers import assert_identical, normal

NET = jaxdl.Sequential([L.Dense(128), L.Output(64, loss="mse")])
BATCH = normal(8, 64), normal(8, 64)
KEY = jax.random.key(0)


def started(strategy):
    trainer = jaxdl.Trainer(NET, optax.adam(0.1), strategy=strategy)
    return trainer, trainer.init(KEY, BATCH)


def on_host(trainer, ts):
    return jax.tree.map(np.array, trainer.placement.to_storage(ts).state)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    checkpoints = jaxdl.Checkpoints(tmp_path_factory.mktemp("sharded"))
    trainer, ts = started(parallel.Sharded())
    ts, _ = trainer.step(ts, BATCH)
    checkpoints.save(trainer, ts, extra={"best": trainer.variables(ts)})
    return checkpoints, on_host(trainer, ts)


def two_by_two():
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    return parallel.Sharded(mesh=mesh, rules={"dense_0/kernel": P(None, "model")})


@pytest.mark.parametrize(
    "strategy", [parallel.Sharded, two_by_two, parallel.AllReduce, lambda: None]
)
def test_it_resumes_on_any_devices_and_back(strategy, saved, tmp_path):
    checkpoints, expected = saved
    trainer, ts = started(strategy())
    ts, extra = checkpoints.restore(trainer, ts)
    assert_identical(on_host(trainer, ts), expected)
    assert_identical(jax.device_get(extra["best"]), expected.variables)
    jaxdl.Checkpoints(tmp_path).save(trainer, ts)
    trainer, ts = started(parallel.Sharded())
    ts, _ = jaxdl.Checkpoints(tmp_path).restore(trainer, ts)
    assert_identical(on_host(trainer, ts), expected)
    assert isinstance(ts.step.sharding, NamedSharding)
