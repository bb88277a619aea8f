"""Several steps in one call to the device."""

import os
import signal
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest

import jaxdl
from jaxdl import layers as L
from jaxdl import listeners
from jaxdl.data.batching import Batches
from jaxdl.fitting import chunks, loop
from jaxdl.training.placement import looping
from tests.fitting.test_fit import LINEAR, NOISY, fit
from tests.helpers import assert_identical, normal
from tests.storage.test_checkpoints import assert_same_run

DATA = normal(78, 3), normal(78, 1)  # 20 batches of 4, the last one padded


@pytest.fixture
def calls(monkeypatch):
    """The number of steps in each call, on a machine that is never too slow."""
    counts = []

    def counted(*arguments):
        call = chunks.take_steps(*arguments)
        counts.append(call.count)
        return call

    monkeypatch.setattr(loop, "take_steps", counted)
    monkeypatch.setattr(chunks, "_MOST_SECONDS", np.inf)
    return counts


def test_the_bits_depend_neither_on_listeners_nor_on_where_calls_begin(calls, tmp_path):
    options = {"net": NOISY, "data": DATA, "optimizer": optax.adam(0.01), "batch_size": 4}
    chunked = fit(**options, epochs=2)
    assert calls == [1, 2, 4, 8, 5, 16, 4]

    seen = []
    note = SimpleNamespace(on_step=lambda r: seen.append((r.step, r.info.step, r.info.loss)))
    assert_same_run(fit(**options, epochs=2, listeners=[note]), chunked)
    assert seen == [(n, n, loss) for n, loss in enumerate(chunked.history.steps["loss"], 1)]

    fit(**options, steps=11, checkpoint_dir=tmp_path)
    assert_same_run(fit(**options, epochs=2, checkpoint_dir=tmp_path), chunked)

    trainer = jaxdl.Trainer(NOISY, options["optimizer"])
    ts, losses = trainer.init(jax.random.key(0), DATA), []
    for epoch in (1, 2):
        for batch in jaxdl.MultiDataSet(*DATA).batches(4, seed=(0, epoch)):
            ts, info = trainer.step(ts, batch)
            losses.append(float(info.loss))
    assert_identical(trainer.variables(ts), (chunked.params, chunked.state))
    assert losses == chunked.history.steps["loss"].tolist()


def test_built_in_listeners_and_checkpoints_only_cut_the_calls(calls, tmp_path):
    lines = []
    evaluation = listeners.PeriodicEvaluation(DATA, every_steps=25, log=None)
    watching = [
        listeners.ScoreLog(30, log=lines.append),
        listeners.Throughput(35, log=lambda line: None),
        listeners.EarlyStopping(max_seconds=1e9),
        listeners.CSVLog(tmp_path / "log.csv", per="step"),
        evaluation,
    ]
    checkpoints = jaxdl.Checkpoints(tmp_path / "run", every_steps=18, keep_last=None)
    result = fit(
        data=DATA,
        batch_size=4,
        steps=38,
        validation=DATA,
        listeners=watching,
        checkpoint_dir=checkpoints,
        progress=True,
    )
    assert np.cumsum(calls).tolist() == [1, 3, 7, 15, 18, 20, 25, 30, 35, 36, 38]
    assert lines == [f"step 30  loss {result.history.steps['loss'][29]:.6g}"]
    assert (list(evaluation.results), checkpoints.steps) == ([25], [18, 20, 36, 38])


def test_a_subclass_of_a_built_in_listener_sees_every_step():
    class Counting(listeners.ScoreLog):
        def on_step(self, run):
            self.log(run.step)

    seen = []
    fit(data=DATA, batch_size=4, steps=9, listeners=[Counting(log=seen.append)])
    assert seen == [*range(1, 10)]


def test_one_program_serves_calls_of_every_length(calls, caplog):
    traces = []

    def loss_fn(*arguments, **mode):
        traces.append(1)
        return LINEAR.loss(*arguments, **mode)

    with jax.log_compiles():
        fit(data=DATA, batch_size=4, steps=27, loss_fn=loss_fn)
    assert len(set(calls)) > 4
    assert (traces, caplog.text.count("XLA compilation of jit(train_step")) == ([1], 1)


def test_a_bad_loss_within_a_call_is_named_and_never_saved(calls, tmp_path):
    x = DATA[0].copy()
    x[41] = 1e30
    with pytest.raises(jaxdl.NonFiniteError, match="at step 11") as caught:
        fit(data=(x, DATA[1]), batch_size=4, shuffle=False, checkpoint_dir=tmp_path)
    assert (caught.value.step, calls[:4]) == (11, [1, 2, 4, 8])
    assert jaxdl.Checkpoints(tmp_path).steps == []


def test_rows_that_augment_masks_are_counted(calls):
    def halved(key, batch):
        return batch.replace(row_mask=batch.features[:, 0] > 0)

    result = fit(
        data=(DATA[0][:76], DATA[1][:76]), shuffle=False, batch_size=4, epochs=1, augment=halved
    )
    expected = (DATA[0][:76, 0] > 0).reshape(19, 4).sum(1).tolist()
    assert (result.history.steps["examples"].tolist(), max(calls)) == (expected, 8)


@pytest.mark.parametrize(
    ("module", "limit", "value", "longest"),
    [
        (chunks, "_MOST_SECONDS", -1, 1),
        (chunks, "_MOST_BYTES", 3 * 4 * 17, 3),
        (looping, "_MOST_VALUES", 10, 1),
    ],
)
def test_calls_are_bounded_by_time_bytes_and_size(
    module, limit, value, longest, calls, monkeypatch
):
    monkeypatch.setattr(module, limit, value)
    fit(data=DATA, batch_size=4, epochs=1)
    assert (max(calls), sum(calls)) == (longest, 20)


def test_a_step_that_calls_the_host_is_not_chunked(calls):
    def noisy(x):
        jax.debug.callback(lambda: None)
        return x

    fit(jaxdl.Sequential([L.Lambda(noisy), *LINEAR.layers]), DATA, batch_size=4, steps=4)
    assert calls == [1] * 4


def test_a_signal_is_honoured_after_the_call(calls, tmp_path):
    kill = listeners.ScoreLog(6, log=lambda line: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit):
        fit(data=DATA, batch_size=4, listeners=[kill], checkpoint_dir=tmp_path)
    assert (calls, jaxdl.Checkpoints(tmp_path).steps) == ([1, 2, 3], [6])


@pytest.mark.parametrize(("size", "row_mask"), [(2, None), (5, None), (3, np.arange(12) % 3 > 0)])
@pytest.mark.parametrize("seed", [None, 3])
def test_stacks_hold_the_data_sets_own_batches(size, row_mask, seed):
    wide = normal(12, 50, 60)
    data = jaxdl.MultiDataSet({"wide": wide, "id": np.arange(12)}, -wide, row_mask=row_mask)
    found = [
        jax.tree.map(lambda array, n=n: array[n], stack)
        for stack, count in Batches(data, size, lambda _: None).stacks(2, seed, 1)
        for n in range(count)
    ]
    assert_identical(found, list(data.batches(size, seed=seed, start=1)))
