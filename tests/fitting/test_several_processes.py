"""Two real processes. The functions without `test_` run in each of them."""

import os
import signal
import time

import jax
import optax
import pytest

import jaxdl
from jaxdl import parallel
from jaxdl.fitting import prefetching, process_group
from tests.fitting.test_fit import X, Y, fit
from tests.fitting.test_reading import numbered
from tests.helpers import assert_identical
from tests.parallel import launcher
from tests.storage.test_checkpoints import At, assert_same_run, fail

pytestmark = pytest.mark.slow


class Failing:
    """Batches, and a listener, that fail once at `where`."""

    def __init__(self, where):
        self.where, self.step = where, 0

    def trap(self, where):
        if where == self.where and self.step >= 4:
            self.where = None
            raise KeyError(where)

    def __iter__(self):
        for n in range(3):
            self.trap("data")
            yield X[n : n + 2], Y[n : n + 2]

    def on_step(self, run):
        self.step = run.step
        self.trap("on_step")

    def on_epoch_end(self, run):
        self.trap("on_epoch_end")

    def flush(self):
        self.trap("flush")


def failing_and_reading(rank, folder):
    process_group._ROUND_SECONDS = 1e9  # so that the clock ends no round
    options = {"strategy": parallel.AllReduce(), "validation": (X, Y), "epochs": 4}
    unbroken = fit(data=Failing(None), **options)
    for where, culprit in (("on_step", 1), ("on_epoch_end", 0), ("data", 1), ("flush", 0)):
        options["checkpoint_dir"] = jaxdl.Checkpoints(
            folder / where, every_steps=4 if where == "flush" else 99
        )
        failing = Failing(where if rank == culprit else None)
        error, text = (KeyError, where) if rank == culprit else (RuntimeError, "Another process")
        with pytest.raises(error, match=text):
            fit(data=failing, listeners=[failing], **options)
        assert options["checkpoint_dir"].steps[-1] == 6
        assert_same_run(fit(data=failing, **options), unbroken)

    source, options = numbered(), {"strategy": parallel.AllReduce(), "optimizer": optax.sgd(0.0)}
    assert fit(data=source, steps=13, **options).steps == 13
    assert (
        fit(data=source, listeners=[At(3, lambda run: rank and run.stop())], **options).steps == 10
    )
    assert next(source)[1] == 23


def test_a_failure_on_one_process_is_saved_by_all_and_no_batch_is_lost(tmp_path):
    statuses, logs = launcher.run(failing_and_reading, tmp_path)
    assert statuses == [0, 0], logs


def pacing_and_placing(rank, folder):
    def uneven():
        return ((X[: 1 + n // 11 + rank], Y[: 1 + n // 11 + rank]) for n in range(14 - rank))

    for strategy in (parallel.AllReduce(), parallel.Sharded()):
        process_group._ROUND_SECONDS, prefetching._has_memory_of_its_own = 1e9, lambda: False
        expected = fit(data=uneven(), strategy=strategy)
        in_memory = fit(strategy=strategy, batch_size=4)
        # One process's clock is enough to end a round after every step.
        process_group._ROUND_SECONDS = 1e9 * rank
        prefetching._has_memory_of_its_own = lambda: True
        on_device = jax.device_put(list(uneven()), jax.local_devices()[0])
        assert_identical(fit(data=iter(on_device), strategy=strategy).params, expected.params)
        assert_identical(fit(strategy=strategy, batch_size=4).params, in_memory.params)

    source, stop = numbered(), At(12, lambda run: rank and run.stop())
    options = {"strategy": parallel.AllReduce(), "optimizer": optax.sgd(0.0)}
    assert fit(data=source, listeners=[stop], **options).steps == 12
    assert next(source)[1] == 12


def test_the_slowest_clock_sets_the_rounds_and_changes_no_result(tmp_path):
    statuses, logs = launcher.run(pacing_and_placing, tmp_path, devices=2)
    assert statuses == [0, 0], logs


def waiting_elsewhere(rank, folder):
    action = fail if rank else lambda run: time.sleep(600)
    fit(strategy=parallel.AllReduce(), listeners=[At(2, action)], checkpoint_dir=folder / "run")


def test_a_process_that_has_failed_does_not_wait_for_ever_to_save(tmp_path):
    with launcher.launched(waiting_elsewhere, tmp_path) as (_, failed):
        assert failed.wait(300) == 1
    assert "KeyError: 'crash'" in (tmp_path / "1.log").read_text()


def terminated(rank, folder):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(5)


def test_sigterm_ends_a_process_that_has_been_initialised(tmp_path):
    assert launcher.run(terminated, tmp_path, count=1)[0] == [-signal.SIGTERM]
