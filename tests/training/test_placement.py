"""What holds wherever a run's state lives."""

import jax
import numpy as np
import optax
import pytest

import jaxdl
from jaxdl import layers as L
from jaxdl import parallel
from jaxdl.parallel import processes
from tests.helpers import assert_close, normal

KEY = jax.random.key(0)
STRATEGIES = [None, parallel.AllReduce(), parallel.Sharded()]
DATA = jaxdl.MultiDataSet(normal(8, 2), normal(8))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_integers_that_would_wrap_are_refused_unless_masked(strategy):
    net = jaxdl.Sequential([L.Embedding(4, 2), L.Output(4)])
    trainer, ids = jaxdl.Trainer(net, optax.sgd(0.1), strategy=strategy), np.arange(4)
    ts = trainer.init(KEY, (ids, ids))
    for batch in ((ids + 2**32, ids), (ids, ids + 2**32), (ids.astype("u8") + 2**32, ids)):
        with pytest.raises(ValueError, match="holds 4294967296"):
            trainer.step(ts, batch)
    padded = jaxdl.MultiDataSet(np.array([0, 1, 2, 2**32]), ids, row_mask=ids < 3)
    assert trainer.step(ts, padded)[1].examples == 3


def test_an_rbg_key_trains_and_its_noise_does_not_depend_on_the_devices():
    net, losses = jaxdl.Sequential([L.Dropout(0.5), L.Output(1, loss="mse")]), []
    key = jax.random.key(0, impl="rbg")
    params, _ = net.init(KEY, DATA)
    for strategy in STRATEGIES:
        trainer = jaxdl.Trainer(net, optax.sgd(0.0), strategy=strategy)
        ts, first = trainer.step(trainer.init(key, DATA, params=params), DATA)
        losses.append([first.loss, trainer.step(ts, DATA)[1].loss])
    assert losses[0][0] != losses[0][1]
    assert_close(losses[1:], [losses[0]] * 2)


def test_a_fit_neither_uses_nor_leaves_a_stale_program():
    temperature = [1.0]
    net = jaxdl.Sequential([L.Dense(1), L.Lambda(lambda x: x / temperature[0]), L.Loss("mse")])
    variables = net.init(KEY, DATA)
    jaxdl.evaluate(net, *variables, DATA)
    before = jaxdl.predict(net, *variables, DATA)

    temperature[0] = 2.0
    history = jaxdl.fit(net, optax.sgd(0.0), DATA, epochs=1, validation=DATA).history
    assert history["val_loss"] == pytest.approx(history["loss"])
    temperature[0] = 4.0
    assert_close(jaxdl.predict(net, *variables, DATA), before / 4)
    expected = np.square(before[:, 0] / 4 - DATA.labels).mean()
    assert jaxdl.evaluate(net, *variables, DATA)["loss"] == pytest.approx(expected, 1e-5)


def test_every_batch_that_is_evaluated_feeds_the_watchdog(monkeypatch):
    beats = []
    monkeypatch.setattr(processes, "heartbeat", lambda: beats.append(1))
    jaxdl.evaluate(jaxdl.Sequential([L.Loss("mse")]), {}, {}, (DATA.labels,) * 2, batch_size=2)
    assert len(beats) == 4


def test_validation_is_spread_over_the_strategys_devices():
    seen = set()

    class Spy(L.Layer):
        def apply(self, params, state, ctx, x):
            if not ctx.train:
                jax.debug.callback(lambda x: seen.add(len(x)), x)
            return L.Result(x)

    net = jaxdl.Sequential([Spy(), L.Output(1, loss="mse")])
    options = {"validation": DATA, "batch_size": 8, "strategy": parallel.AllReduce()}
    result = jaxdl.fit(net, optax.sgd(0.0), DATA, epochs=1, **options)
    jax.effects_barrier()
    assert seen == {2}
    assert result.history["val_loss"] == pytest.approx(result.history["loss"])


def test_shapes_that_one_strategy_inferred_do_not_tie_the_next_to_its_mesh():
    net = jaxdl.Sequential([L.Embedding(9, 2, sparse=True), L.Output(2)])
    batch = jaxdl.MultiDataSet(np.arange(4), np.arange(4) % 2).pad(4)
    losses = []
    for strategy in (jaxdl.parallel.AllReduce(devices=1), jaxdl.parallel.Sharded(devices=1)):
        trainer = jaxdl.Trainer(net, optax.sgd(0.1), strategy=strategy)
        losses.append(trainer.step(trainer.init(jax.random.key(0), batch), batch)[1].loss)
    assert losses[0] == pytest.approx(losses[1])
