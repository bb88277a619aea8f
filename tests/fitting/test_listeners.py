import csv
import dataclasses
import itertools

import numpy as np
import optax
import pytest

import jaxdl
from jaxdl import listeners
from tests.fitting.test_fit import LINEAR, X, Y, fit
from tests.helpers import assert_identical
from tests.storage.test_checkpoints import At, Scores, fail


class Diary:
    def __init__(self):
        self.calls = []
        for hook in ("on_fit_start", "on_step", "on_epoch_end", "on_fit_end"):
            setattr(
                self,
                hook,
                lambda run, hook=hook: self.calls.append((hook[3:], run.epoch, run.step)),
            )

    def close(self):
        self.calls.append("close")


def test_the_order_of_calls_and_a_stop():
    diary = Diary()
    result = fit(batch_size=5, listeners=[diary, At(3, lambda run: run.stop("enough"))])
    assert diary.calls == [
        ("fit_start", 1, 0), ("step", 1, 1), ("step", 1, 2), ("epoch_end", 1, 2),
        ("step", 2, 3), ("epoch_end", 2, 3), ("fit_end", 2, 3), "close",
    ]  # fmt: skip
    assert (result.steps, result.stop_reason) == (3, "enough")


def test_a_listeners_error_reaches_the_caller_and_the_next_fit_works():
    diary = Diary()
    with pytest.raises(KeyError, match="crash"):
        fit(steps=9, listeners=[At(3, fail), diary])
    assert diary.calls[-1] == "close"
    assert fit(steps=9).steps == 9


def test_a_misspelt_hook_is_not_ignored():
    diary = Diary()
    diary.on_epoch_ends = print
    with pytest.raises(TypeError, match="Did you mean 'on_epoch_end'"):
        fit(listeners=[diary])
    with pytest.raises(TypeError, match="none of the methods"):
        fit(listeners=[print])


def test_score_and_throughput(monkeypatch):
    lines, clock = [], itertools.count(step=2)
    monkeypatch.setattr(
        "jaxdl.fitting.listeners.time", type("Time", (), {"perf_counter": clock.__next__})
    )
    watching = [listeners.ScoreLog(4, log=lines.append), listeners.Throughput(5, log=lines.append)]
    losses = fit(steps=9, listeners=watching).history.steps["loss"]
    assert lines == [
        f"step 4  loss {losses[3]:.6g}",
        "step 5  2.0 steps/s  20 examples/s  0:00:02 left",
        f"step 8  loss {losses[7]:.6g}",
    ]


def test_no_listener_reads_the_device_on_a_step_where_it_does_not_report(tmp_path):
    reads = []

    class Watched:
        def __init__(self, run):
            self.run = run

        def __float__(self):
            reads.append(self.run.step)
            return 1.0

        def __array__(self, dtype=None, copy=None):
            return np.array(float(self))

    class Watcher:
        def on_step(self, run):
            run.info = dataclasses.replace(run.info, loss=Watched(run), examples=Watched(run))
            variables = type(run).variables
            run.variables = lambda: reads.append(run.step) or variables(run)

    watching = [
        listeners.ScoreLog(4),
        listeners.Throughput(4),
        listeners.PeriodicEvaluation((X, Y), every_steps=4),
        listeners.EarlyStopping("loss", max_loss=99, max_seconds=9999),
        listeners.CSVLog(tmp_path / "log.csv", per="step"),
    ]
    fit(epochs=1, batch_size=1, listeners=[Watcher(), *watching])
    assert set(reads) == {4, 8, 10}  # the last is the epoch's end


def test_periodic_evaluation_feeds_the_history_and_early_stopping():
    evaluation = listeners.PeriodicEvaluation((X, Y), every_epochs=2, log=None)
    stopping = listeners.EarlyStopping("test_mse", min_gain=99, patience=1)
    result = fit(epochs=9, listeners=[evaluation, stopping])
    assert list(evaluation.results) == [2, 4]
    assert np.isnan(result.history["test_mse"]).tolist() == [True, False, True, False]
    assert stopping.best == jaxdl.evaluate(LINEAR, result.params, {}, (X, Y))["mse"]


@pytest.mark.parametrize(
    ("scores", "options", "epochs", "best"),
    [
        ((5, 4, 4, 6, 0), {}, 4, 2),
        ((np.nan, 9, 8, 8.5, 8.5, 0), {}, 5, 3),
        ((5, 4.8, 4.6, 0), {"min_gain": 0.5}, 3, 3),
        ((5, 4.7, 4.4, 9, 9, 0), {"min_gain": 0.5}, 5, 3),
        ((5, 3, 0), {"target": 3}, 2, 2),
        ((5, 4, 4, 6, 0), {"restore_best": False}, 4, 4),
    ],
)
def test_early_stopping(scores, options, epochs, best):
    stopping = listeners.EarlyStopping("score", mode="min", patience=2, **options)
    result = fit(epochs=len(scores), listeners=[Scores(*scores), stopping])
    assert result.steps == epochs
    assert_identical(result.params, fit(epochs=best).params)


def test_limits_on_time_and_score():
    assert fit(steps=99, listeners=[listeners.EarlyStopping(None, max_seconds=0)]).steps == 1
    result = fit(
        data=[(X, Y), (X, 100 * Y)] + [(X, Y)] * 20,
        listeners=[listeners.EarlyStopping(None, max_loss=50)],
    )
    assert result.steps == 4
    assert "exceeded 50" in result.stop_reason


def test_a_loss_just_before_an_epochs_end_is_not_overlooked():
    result = fit(
        data=[(X, Y), (X, Y), (X, 100 * Y), (X, Y)],
        optimizer=optax.sgd(0.0),
        listeners=[listeners.EarlyStopping(None, max_loss=50)],
    )
    assert result.steps == 5


def test_early_stopping_on_a_figure_that_is_not_there():
    with pytest.raises(ValueError, match="'val_loss'.*needs validation="):
        fit(listeners=[listeners.EarlyStopping()])
    with pytest.raises(ValueError, match="Give mode="):
        listeners.EarlyStopping("score")


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("per", ["epoch", "step"])
def test_csv_log_after_a_resume_and_beside_an_old_file(per, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = tmp_path / "log.csv"
    path.write_text("kept")
    options = {
        "batch_size": 4,
        "listeners": [listeners.CSVLog("~/log.csv", per=per)],
        "checkpoint_dir": tmp_path / "run",
    }
    fit(steps=4, **options)
    history = fit(epochs=3, **options).history
    expected = history["loss"] if per == "epoch" else history.steps["loss"].tolist()
    assert [float(row["loss"]) for row in rows(path)] == expected
    assert rows(path)[-1]["step"] == "9"
    assert (tmp_path / "log.1.csv").read_text() == "kept"
    assert not (tmp_path / "log.2.csv").exists()


def test_a_resumed_run_overwrites_no_file_but_its_own_csv_log(tmp_path):
    others = [b"notes", b"\xff\x00", b"epoch,step,loss\n1,2,0.125\n", b"step,loss\n1,0.125\n"]
    logs = [listeners.CSVLog(tmp_path / f"{n}.csv") for n in range(len(others))]
    logs[-1].per = "step"
    own = listeners.CSVLog(tmp_path / "own.csv")
    options = {"batch_size": 4, "checkpoint_dir": tmp_path / "run"}
    fit(steps=2, listeners=[own], **options)  # its only row is of a part of an epoch
    for log, content in zip(logs, others, strict=True):
        log.path.write_bytes(content)
    fit(epochs=1, listeners=[own, *logs], **options)
    assert [(tmp_path / f"{n}.1.csv").read_bytes() for n in range(len(others))] == others
    assert [rows(log.path)[-1]["step"] for log in (own, *logs)] == ["3"] * 5
    assert not (tmp_path / "own.1.csv").exists()
