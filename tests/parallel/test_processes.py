"""Two real processes. The functions without `test_` run in each of them."""

import os
import pickle
import signal
import time

import jax
import optax
import pytest

import jaxdl
from jaxdl import listeners, parallel
from tests.fitting.test_fit import KEY, LINEAR, NOISY, fit
from tests.helpers import assert_close, assert_identical, normal
from tests.parallel import launcher
from tests.storage.test_checkpoints import At, fail

pytestmark = pytest.mark.slow
DATA = jaxdl.MultiDataSet(normal(30, 3), normal(30))
STRATEGIES = {
    "all-reduce": parallel.AllReduce(devices=2),
    "averaging": parallel.ParameterAveraging(3, devices=2),
    "sharing": parallel.ThresholdSharing(threshold=parallel.Adaptive(initial=0.01), devices=2),
    "every": parallel.ThresholdSharing(threshold=0.01, every=5, devices=2),
    "outer": parallel.ParameterAveraging(5, outer_optimizer=optax.sgd(0.7, 0.5), devices=2),
}


def train(name, data=DATA, **options):
    defaults = {"epochs": 6, "batch_size": 8, "strategy": STRATEGIES[name], "validation": DATA}
    result = fit(NOISY, data, optax.sgd(0.05, 0.9), **defaults | options)
    return result.params, result.state, result.history["loss"], result.steps


def keep(rank, folder, value):
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(value))


def results(function, folder, **options):
    statuses, logs = launcher.run(function, folder, **options)
    assert statuses == [0, 0], logs
    first, second = (pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in (0, 1))
    assert_identical(first, second)
    return first, logs


def many_runs(rank, folder):
    found = {name: train(name) for name in STRATEGIES}
    log = listeners.CSVLog(folder / "log.csv")
    stop = At(3, lambda run: rank and run.stop())
    found["stopped"] = train("all-reduce", listeners=[log, stop], progress=True)
    shares = [DATA[:4], DATA[8:12], DATA[12:15]] if rank == 0 else [DATA[4:6]]
    found["unequal"] = train("all-reduce", shares)
    found["empty"] = train("averaging", [] if rank == 0 else [DATA[:4]])
    with pytest.raises(ValueError, match="Processes 0 and 1 differ in their call of fit"):
        train("all-reduce", DATA[rank:])
    keep(rank, folder, found)


def test_the_same_call_on_every_process(tmp_path):
    found, logs = results(many_runs, tmp_path)
    for name in STRATEGIES:
        assert_close(found[name], train(name), floor=1)  # a norm cancels the bias's gradient
    together = train("all-reduce", [DATA[:6].pad(8), DATA[8:12], DATA[12:15]])
    assert_close(found["unequal"], together, floor=1)
    assert (found["empty"][-1], found["stopped"][-1]) == (6, 4)
    assert ["epoch 1" in log for log in logs] == [True, False]
    assert [path.name for path in tmp_path.glob("*.csv")] == ["log.csv"]


def from_different_lines(rank, folder):
    trainer = jaxdl.Trainer(LINEAR, optax.sgd(0.1), strategy=parallel.AllReduce())
    if rank == 0:
        LINEAR.summary(DATA)
        ts, _ = trainer.step(trainer.init(KEY, DATA), DATA)
    else:
        ts, _ = trainer.step(trainer.init(KEY, DATA), DATA)
    keep(rank, folder, jax.device_get(trainer.variables(ts)[0]))


def test_processes_may_reach_a_step_from_different_lines(tmp_path):
    found, _ = results(from_different_lines, tmp_path, timeout=120)
    assert_close(found, fit(LINEAR, DATA, steps=1).params)


def resumable(rank, folder, action=None):
    def note_and_act(run):
        (folder / "failed_at").write_text(str(time.time()))
        action(run)

    checkpoints = jaxdl.Checkpoints(folder / "run", every_steps=5)
    trouble = [At(7, note_and_act)] if action and rank == 1 else []
    keep(rank, folder, train("sharing", checkpoint_dir=checkpoints, listeners=trouble))


def killed(rank, folder):
    resumable(rank, folder, lambda run: os.kill(os.getpid(), signal.SIGKILL))


def raising(rank, folder):
    resumable(rank, folder, fail)


def terminated(rank, folder):
    resumable(rank, folder, lambda run: os.kill(os.getpid(), signal.SIGTERM))


def resumed_and_unbroken(rank, folder):
    resumed = train("sharing", checkpoint_dir=folder / "run")
    assert_identical(resumed, train("sharing"))
    keep(rank, folder, resumed)


@pytest.mark.parametrize(
    ("trouble", "status", "saved"),
    # The others learn of trouble when the round ends, and a slow machine has shorter rounds.
    [(killed, -9, [5]), (raising, 1, [7, 8]), (terminated, 143, [7, 8])],
)
def test_trouble_on_one_process_ends_the_job(trouble, status, saved, tmp_path):
    found, logs = launcher.run(trouble, tmp_path)
    # Not a benchmark: left to itself, JAX would wait 100 or 300 s.
    assert time.time() - float((tmp_path / "failed_at").read_text()) < 30
    assert found[0] != 0, logs
    assert found[1] == status, logs
    assert jaxdl.Checkpoints(tmp_path / "run").steps[-1] in saved
    if trouble is killed:
        _, logs = results(resumed_and_unbroken, tmp_path)
        assert "Resuming from step 5" in logs[0]


def stuck(rank, folder):
    hang = At(2, lambda run: rank and time.sleep(600))
    fit(strategy=parallel.AllReduce(timeout=600 if rank else 15), epochs=50, listeners=[hang])


def test_a_stuck_peer_is_noticed(tmp_path):
    with launcher.launched(stuck, tmp_path) as (healthy, _):
        assert healthy.wait(200) != 0
    assert "taken to be stuck" in (tmp_path / "0.log").read_text()
