"""Whatever fails outside the step, the run is saved, and goes on as if nothing had happened."""

import numpy as np
import optax
import pytest

import jaxdl
from jaxdl import listeners
from jaxdl.fitting import progress
from tests.fitting.test_fit import X, Y, fit
from tests.helpers import assert_identical
from tests.storage.test_checkpoints import At, Scores, assert_same_run, fail

BATCHES = [(X[n : n + 3], Y[n : n + 3]) for n in (0, 3, 6)]


class Trap:
    """From step `when` on, it fails at `where`."""

    def __init__(self, where=None, when=0):
        self.where, self.when, self.step = where, when, 0
        self.error = OSError("no room")

    def on_step(self, run):
        self.step = run.step

    def __call__(self, where):
        if where == self.where and self.step >= self.when:
            raise self.error


class Diary:
    def __init__(self, trap):
        self.trap, self.entries, self.steps = trap, [], np.zeros(1)

    def on_step(self, run):
        self.steps += 1
        self.trap("on_step")
        self.entries.append((run.step, float(run.info.loss)))

    def on_epoch_end(self, run):
        self.entries.append((run.epoch, run.metrics["val_loss"]))
        self.trap("on_epoch_end")
        run.metrics["entries"] = len(self.entries)

    def flush(self):
        self.trap("flush")

    def state_dict(self):
        self.trap("state_dict")
        return {"entries": self.entries, "steps": self.steps}

    def load_state_dict(self, state):
        self.entries, self.steps = list(state["entries"]), np.array(state["steps"])


class Source:
    def __init__(self, trap, name):
        self.trap, self.name = trap, name

    def __iter__(self):
        for batch in BATCHES:
            self.trap(self.name)
            yield batch
        self.trap(self.name)


def run(trap, folder=None):
    diaries = [Diary(Trap()), Diary(trap), Diary(Trap())]
    evaluation = listeners.PeriodicEvaluation(Source(trap, "test"), every_steps=5, log=None)
    result = fit(
        data=Source(trap, "data"),
        validation=Source(trap, "validation"),
        listeners=[trap, *diaries, evaluation],
        checkpoint_dir=folder and jaxdl.Checkpoints(folder, every_steps=5, every_epochs=2),
        progress=True,
    )
    return result, [(d.entries, d.steps.tolist()) for d in diaries], evaluation.results


@pytest.fixture(scope="module")
def unbroken():
    return run(Trap())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "step"),
    [
        *[("on_step", 4), ("on_step", 6), ("on_epoch_end", 6), ("validation", 3), ("test", 5)],
        *[("data", 4), ("data", 3), ("display", 3), ("flush", 5)],
        *[("state_dict", 5), ("state_dict", 6)],
    ],
)
def test_the_run_is_saved_and_goes_on_exactly(where, step, unbroken, tmp_path, monkeypatch):
    trap = Trap(where, step)
    with monkeypatch.context() as patch:
        patch.setattr(progress, "describe", lambda *_: trap("display"))
        with pytest.raises(OSError, match="no room") as caught:
            run(trap, tmp_path)
    assert caught.value is trap.error
    assert jaxdl.Checkpoints(tmp_path).steps[-1] == step
    result, *states = run(Trap(), tmp_path)
    np.testing.assert_equal(dict(result.history), dict(unbroken[0].history))
    np.testing.assert_equal(result.history.steps, unbroken[0].history.steps)
    assert_identical(result.params, unbroken[0].params)
    assert states == list(unbroken[1:])


def test_a_state_that_could_never_be_had_is_missed_aloud(tmp_path):
    with pytest.raises(OSError, match="no room"):
        fit(validation=(X, Y), listeners=[Diary(Trap("state_dict"))], checkpoint_dir=tmp_path)
    with pytest.warns(UserWarning, match="without all the state of Diary 0"):
        assert_same_run(fit(checkpoint_dir=tmp_path), fit())


def test_a_batch_that_the_step_refuses_costs_no_finished_step(tmp_path):
    with pytest.raises(ValueError, match="do not fit"):
        fit(data=iter([*BATCHES, (X[:3, :2], Y[:3])]), checkpoint_dir=tmp_path)
    assert jaxdl.Checkpoints(tmp_path).steps == [3]


def test_a_state_that_is_not_sound_is_not_saved_and_the_first_error_is_raised(tmp_path):
    with pytest.raises(KeyError, match=r"(?s)crash.*could not be saved.*not finite"):
        fit(optimizer=optax.sgd(np.inf), listeners=[At(1, fail)], checkpoint_dir=tmp_path)
    assert jaxdl.Checkpoints(tmp_path).steps == []


def test_a_listener_that_cannot_close_does_not_hide_the_error():
    failing = At(1, fail)
    failing.close = lambda: 1 / 0
    with pytest.raises(KeyError, match=r"(?s)crash.*ZeroDivisionError"):
        fit(listeners=[failing])


def test_an_epoch_that_ends_after_the_resume_can_be_the_best(tmp_path):
    def run(trap):
        checkpoints = jaxdl.Checkpoints(tmp_path, keep_last=1, best="score", mode="max")
        fit(
            validation=(X, Y),
            listeners=[trap, Scores(1, 5, 2), Diary(trap)],
            checkpoint_dir=checkpoints,
        )
        return checkpoints.best_step, checkpoints.steps

    with pytest.raises(OSError, match="no room"):
        run(Trap("on_epoch_end", 2))
    assert run(Trap()) == (2, [2, 3])


def test_a_stop_in_the_step_that_failed_is_made_once(tmp_path):
    options = {"batch_size": 2, "checkpoint_dir": tmp_path}
    with pytest.raises(KeyError):
        fit(**options, listeners=[At(2, lambda run: run.stop("enough")), At(2, fail)])
    results = [fit(**options) for _ in range(2)]
    assert [(r.steps, r.stop_reason) for r in results] == [(2, "enough"), (15, None)]
