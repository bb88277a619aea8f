"""A run's last step, its status, and the figures of other listeners."""

import math
import signal
import types

import numpy as np
import pytest

import jaxdl
from jaxdl import listeners, stats
from jaxdl.stats.storage import reading
from jaxdl.ui.outline import entry, outline
from tests.stats.test_listener import X, Y, fit, light


def lead_up(run):
    with reading(run) as tables:
        return [report.step for report in tables.lead_up()]


def at(step, action):
    return types.SimpleNamespace(on_step=lambda run: run.step == step and action(run))


@pytest.mark.parametrize("watch", [False, True])
def test_the_last_step_is_measured_and_is_no_report(watch):
    storage, seen = stats.MemoryStorage(), []
    listener = light(storage, 10, learning_rate=0.1, watch_every_step=watch, sinks=[seen.append])
    losses = fit([listener], epochs=8).history.steps["loss"]
    run = stats.read_run(storage)
    assert [report.step for report in seen] == [report.step for report in run.reports] == [10, 20]
    last = run.last_measured
    assert (run.first_measured.step, last.step, last.loss) == (1, 24, losses[-1])
    assert (last.performance.total_examples, list(last.learning_rates)) == (8 * len(X), ["all"])


def test_a_run_that_is_stopped_has_the_reason_and_the_loss_and_totals_of_its_last_step(tmp_path):
    storage = tmp_path
    result = fit([light(storage, 100), at(26, lambda run: run.stop("enough"))], epochs=20)
    listed = entry(outline("a", storage))
    assert (listed["status"], listed["reason"]) == ("stopped", "enough")
    last = stats.read_run(storage).last_measured
    assert (last.step, last.loss) == (26, result.history.steps["loss"][-1])
    assert last.performance.total_examples == result.history.steps["examples"].sum()
    assert lead_up(storage) == [*range(1, 11), *range(17, 27)]
    assert stats.read_run(storage).status == "finished"
    with stats.Recorder(storage) as recorder:
        recorder.start(step=26, model=stats.read_run(storage).info.model)
    assert outline("a", storage)["status"] == "finished"


def test_a_broken_run_ends_where_it_broke_though_more_steps_were_under_way():
    storage = stats.MemoryStorage()
    batches = [(X[:8] * (np.nan if step == 19 else 1), Y[:8]) for step in range(1, 31)]
    with pytest.raises(jaxdl.NonFiniteError):
        fit([light(storage, 10)], data=batches)
    run = stats.read_run(storage)
    assert [report.step for report in run.reports] == [10, 20]
    assert (run.status, run.last_measured.step) == ("failed", 19)
    assert lead_up(storage) == [*range(11, 19)]


def test_a_signal_interrupts_a_run_and_a_resume_finishes_it(tmp_path):
    terminate = at(13, lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        fit([light(tmp_path, 10), terminate], steps=15, checkpoint_dir=tmp_path)
    run = stats.read_run(tmp_path)
    assert (run.status, run.last_measured.step) == ("interrupted", 13)
    fit([light(tmp_path, 10)], steps=15, checkpoint_dir=tmp_path)
    run = stats.read_run(tmp_path)
    assert (run.status, run.last_measured.step) == ("finished", 15)


@pytest.mark.parametrize(
    ("error", "status"), [(KeyboardInterrupt, "interrupted"), (KeyError, "failed")]
)
def test_ctrl_c_is_no_failure(error, status):
    def throw(_):
        raise error

    of_fit, own = stats.MemoryStorage(), stats.MemoryStorage()
    with pytest.raises(error):
        fit([light(of_fit, 10), at(2, throw)])
    with pytest.raises(error), stats.Recorder(own) as recorder:
        throw(recorder)
    assert stats.read_run(of_fit).status == stats.read_run(own).status == status


def test_the_status_goes_by_fits_own_error_even_one_at_the_very_end():
    def check(_):
        raise KeyError

    late, within = stats.MemoryStorage(), stats.MemoryStorage()
    try:
        fit([light(late, 10), types.SimpleNamespace(on_fit_end=check)])
    except KeyError:
        fit([light(within, 10)])
    assert [stats.read_run(run).status for run in (late, within)] == ["failed", "finished"]


def test_figures_of_listeners_that_come_later_are_stored_too():
    storage = stats.MemoryStorage()
    testing = listeners.PeriodicEvaluation((X, Y), every_steps=2, log=None)
    adding = types.SimpleNamespace(on_epoch_end=lambda run: run.metrics.update(own=1, text="a"))
    fit([light(storage, 10), testing, adding], epochs=2)
    rows = stats.read_run(storage).evaluations
    found = {row["step"]: row["test_loss"] for row in rows if "test_loss" in row}
    assert found == {step: testing.results[step]["loss"] for step in (2, 4, 6)}
    assert [row["step"] for row in rows if "own" in row] == [3, 6]


def test_a_loop_of_ones_own_can_force_its_last_step_and_a_resume_forgets_it(tmp_path):
    with stats.Recorder(tmp_path) as recorder:
        for step in range(1, 14):
            recorder.record(step, math.nan if step == 12 else 1.0, force=step >= 11)
        with pytest.raises(TypeError, match="force must be one bool"):
            recorder.record(14, 1.0, force=14)
    run = stats.read_run(tmp_path)
    assert (len(run.reports), run.last_measured.step, lead_up(tmp_path)) == (1, 13, [11])
    with stats.Recorder(tmp_path) as recorder:
        recorder.start(step=10)
    assert (stats.read_run(tmp_path).last_measured.step, lead_up(tmp_path)) == (10, [])


def test_a_run_too_short_for_a_report_is_set_aside_and_not_lost(tmp_path):
    for loss in (1.0, 2.0):
        with stats.Recorder(tmp_path) as recorder:
            recorder.record(3, loss, force=True)
    assert stats.read_run(tmp_path / "earlier-1").last_measured.loss == 1


@pytest.mark.parametrize(("notes", "before"), [(False, []), (True, [11, 12])])
def test_a_loop_of_ones_own_has_the_steps_before_a_nan_if_it_notes_them(tmp_path, notes, before):
    with stats.Recorder(tmp_path) as recorder:
        for step, loss in enumerate([1.0, 2.0, 3.0, math.nan], 10):
            recorder.record(step, loss)
            if notes:
                recorder.note_step(step, loss)
    assert lead_up(tmp_path) == before
