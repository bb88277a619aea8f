"""`Sharded` and shared validation on two real processes, which run the functions with a rank."""

import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxdl
from jaxdl import layers as L
from jaxdl import parallel, stats
from tests.helpers import assert_close, normal
from tests.parallel import launcher
from tests.parallel.test_processes import keep, results

pytestmark = pytest.mark.slow
DATA = jaxdl.MultiDataSet(normal(21, 64), normal(21))
NET = jaxdl.Sequential([L.Dense(64), L.BatchNorm(), L.Dropout(0.3), L.Output(1, loss="mse")])


def train(strategy, net=NET, **options):
    defaults = {"epochs": 2, "batch_size": 8, "validation": DATA, "progress": False}
    return jaxdl.fit(net, optax.sgd(0.02, 0.9), DATA, strategy=strategy, **defaults | options)


def outcome(result):
    return dict(result.history), jaxdl.predict(NET, result.params, result.state, DATA)


def sharded_runs(rank, folder):
    watch = stats.StatsListener(folder / "stats", stats.StatsConfig(reporting_frequency=2))
    train(parallel.Sharded(), steps=4, checkpoint_dir=folder / "run", listeners=[watch])
    # Each process has a device in each row, so that the "data" axis does not follow the processes.
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2).T, ("data", "model"))
    crossed = parallel.Sharded(mesh=mesh, rules={"dense_0/kernel": P(None, "model")})
    result = train(crossed, checkpoint_dir=folder / "run")
    assert not result.params["dense_0"]["kernel"].is_fully_addressable
    with pytest.raises(ValueError, match="all must predict or evaluate the same rows"):
        jaxdl.predict(NET, result.params, result.state, DATA[rank:])
    jaxdl.save(folder / "model", NET, result.params, result.state)
    keep(rank, folder, outcome(result))


def test_two_processes_train_resume_predict_and_save_as_one_device_does(tmp_path):
    (history, predictions), _ = results(sharded_runs, tmp_path, devices=2)
    assert_close((history, predictions), outcome(train(None)), 1e-4)
    assert_close(jaxdl.load(tmp_path / "model").predict(DATA), predictions)
    assert [report.step for report in stats.read(tmp_path / "stats")] == [2, 4]


def shared_validation(rank, folder):
    rows = []

    class Spy(L.Layer):
        def apply(self, params, state, ctx, x):
            if not ctx.train:
                jax.debug.callback(lambda x: rows.append(len(x)), x)
            return L.Result(x)

    net = jaxdl.Sequential([Spy(), L.Output(1, loss="mse")])
    seen = []
    for data in (DATA, DATA[: 12 + 9 * rank], None if rank else DATA):
        result = train(parallel.AllReduce(), net, epochs=1, validation=data)
        jax.effects_barrier()
        seen.append(list(rows))
        if data is not None:
            alone = jaxdl.evaluate(net, result.params, result.state, data)["loss"]
            assert result.history["val_loss"] == [pytest.approx(alone, 1e-5)]
        jax.effects_barrier()
        rows.clear()
    assert seen == ([[4, 4, 4], [4, 8, 8], []] if rank else [[4, 4, 4], [4, 8], [8, 8, 8]])


def test_processes_share_the_validation_for_as_long_as_their_batches_agree(tmp_path):
    statuses, logs = launcher.run(shared_validation, tmp_path)
    assert statuses == [0, 0], logs
