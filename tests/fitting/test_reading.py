"""What `fit` takes from an iterable of batches, and where it goes on after a resume."""

import threading

import numpy as np
import optax
import pytest

from tests.fitting.test_fit import X, fit
from tests.storage.test_checkpoints import At, fail

STILL = optax.sgd(0.0)  # LINEAR then predicts 0, so a loss tells the label


def numbered(count=99):
    return ((X[:1], np.float32([n])) for n in range(count))


def labels(result):
    return np.sqrt(result.history.steps["loss"]).round().astype(int).tolist()


class Shared:
    """A re-iterable whose passes take four batches each from one iterator."""

    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return (batch for _, batch in zip(range(4), self.source, strict=False))


@pytest.mark.parametrize("wrap", [iter, Shared])
def test_no_batch_is_read_in_vain(wrap):
    source, threads = numbered(), set(threading.enumerate())
    options = {"data": wrap(source), "optimizer": STILL}
    assert labels(fit(**options, steps=3)) == [0, 1, 2]
    assert labels(fit(**options, listeners=[At(2, lambda run: run.stop())])) == [3, 4]
    with pytest.raises(KeyError):
        fit(**options, listeners=[At(2, fail)])
    assert next(source)[1] == 7
    assert set(threading.enumerate()) <= threads


def test_a_shared_iterator_loses_nothing_to_a_resume_between_epochs(tmp_path):
    options = {"data": Shared(numbered()), "optimizer": STILL, "checkpoint_dir": tmp_path}
    fit(**options, epochs=1)
    assert labels(fit(**options, epochs=2)) == [*range(8)]


@pytest.mark.parametrize("wrap", [iter, Shared])
def test_data_that_ends_before_the_steps_says_so(wrap):
    result = fit(data=wrap(numbered(3)), steps=10)
    assert (result.stop_reason, result.history["step"]) == (
        "the data ended after 3 of 10 steps",
        [3],
    )


def test_data_that_lasts_gives_no_reason():
    assert fit(data=numbered(3), steps=3).stop_reason is None
    assert fit(data=numbered(3)).stop_reason is None


class Shuffled:
    """As a seeded DataLoader: each pass draws the next order."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return ((X[:1], np.float32([n])) for n in self.rng.permutation(6))


def torch_loader():
    torch = pytest.importorskip("torch")
    rows = torch.utils.data.TensorDataset(torch.tensor(X[:6]), torch.arange(6.0))
    return torch.utils.data.DataLoader(
        rows, shuffle=True, generator=torch.Generator().manual_seed(0)
    )


@pytest.mark.parametrize("loader", [Shuffled, pytest.param(torch_loader, marks=pytest.mark.slow)])
def test_a_resume_sees_each_row_once_an_epoch_or_warns(loader, tmp_path):
    def resumed(steps):
        return labels(fit(data=loader(), optimizer=STILL, steps=steps, checkpoint_dir=tmp_path))

    resumed(2)
    assert resumed(6) == labels(fit(data=loader(), optimizer=STILL, epochs=1))
    assert sorted(resumed(20)[6:12]) == [*range(6)]
    with pytest.warns(UserWarning, match="after batch 2 of epoch 4, but the data's order differs"):
        resumed(21)


def test_a_listener_may_tell_the_data_its_epoch(tmp_path):
    class ByEpoch:
        epoch = 1

        def __iter__(self):
            return ((X[:1], np.float32([n])) for n in np.roll(range(3), self.epoch))

        def on_fit_start(self, run):
            self.epoch = run.epoch

        def on_epoch_end(self, run):
            self.epoch = run.epoch + 1

    for steps in (4, 7):
        data = ByEpoch()
        result = fit(
            data=data, optimizer=STILL, steps=steps, listeners=[data], checkpoint_dir=tmp_path
        )
    assert labels(result) == [2, 0, 1, 1, 2, 0, 0]


def test_a_generator_that_was_not_started_afresh_is_noticed(tmp_path):
    source = numbered()
    fit(data=source, steps=2, checkpoint_dir=tmp_path)
    with pytest.warns(UserWarning, match="order differs"):
        fit(data=source, steps=3, checkpoint_dir=tmp_path)
