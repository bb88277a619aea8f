import json
import os
import shutil
import signal
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import jaxdl
from jaxdl import layers as L
from jaxdl import listeners, parallel, stats
from tests.fitting.test_fit import KEY, LINEAR, NOISY, X, Y, fit
from tests.helpers import assert_close, assert_identical, normal
from tests.training import test_sparse

DATA = normal(22, 3), normal(22)
STORED = Path(__file__).parents[1] / "stored"


class At:
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, run):
        if run.step == self.step:
            self.action(run)


def fail(run):
    raise KeyError("crash")


def assert_same_run(found, expected):
    assert_identical((found.params, found.state), (expected.params, expected.state))
    assert dict(found.history) == dict(expected.history)
    assert_identical(found.history.steps, expected.history.steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("net", "data", "strategy"),
    [
        (NOISY, DATA, None),
        (NOISY.freeze("dense_0"), list(jaxdl.MultiDataSet(*DATA).batches(8)), parallel.AllReduce()),
        (NOISY, DATA, parallel.ThresholdSharing(threshold=parallel.Adaptive(initial=0.01))),
        (test_sparse.network(True), test_sparse.DATA, parallel.ParameterAveraging(3)),
    ],
    ids=["alone", "all-reduce", "sharing", "averaging"],
)
def test_stopped_in_mid_epoch_and_resumed_equals_unbroken(net, data, strategy, tmp_path, capsys):
    options = {
        "optimizer": optax.adam(0.05),
        "batch_size": 8,
        "strategy": strategy,
        "validation": data,
    }
    assert fit(net, data, **options, steps=4, checkpoint_dir=tmp_path).history["step"] == [3, 4]
    resumed = fit(net, data, **options, epochs=3, checkpoint_dir=tmp_path)
    assert f"Resuming from step 4 in {tmp_path}" in capsys.readouterr().out
    assert_same_run(resumed, fit(net, data, **options, epochs=3))
    assert_identical(jaxdl.Checkpoints(tmp_path).variables(), (resumed.params, resumed.state))


def test_a_crash_resumes_from_the_last_save_and_a_finished_run_takes_no_step(tmp_path):
    options = {
        "epochs": 3,
        "batch_size": 4,
        "checkpoint_dir": jaxdl.Checkpoints(tmp_path, every_steps=2, keep_last=2),
    }
    with pytest.raises(KeyError):
        fit(**options, listeners=[At(7, fail)])
    assert options["checkpoint_dir"].steps == [6, 7]
    expected = fit(epochs=3, batch_size=4)
    assert_same_run(fit(**options, listeners=[At(6, fail)]), expected)
    assert_same_run(fit(**options, listeners=[At(9, fail)]), expected)


def test_a_resumed_run_takes_the_measuring_variant_on_the_same_steps(tmp_path):
    """The variants may round differently. The loss leaps at step 15, which is seen at 17."""

    def watched(**options):
        listener, steps = stats.StatsListener(stats.MemoryStorage(), config), []

        class Spy:
            def observes(self, step):
                steps.extend([step] * listener.observes(step))
                return False

            def observe(self, trace): ...

        fit(data=batches, optimizer=optax.sgd(0.0), listeners=[listener, Spy()], **options)
        return steps

    off = dict.fromkeys(("parameters", "gradients", "updates", "activations"), False)
    config = stats.StatsConfig(reporting_frequency=99, update_ratios=False, **off)
    batches = [(X, Y * (100 if step == 15 else 1)) for step in range(1, 31)]
    parts = (watched(steps=steps, checkpoint_dir=tmp_path) for steps in (15, 30))
    assert [step for part in parts for step in part] == [*range(1, 11), *range(18, 28)]


class Scores:
    def __init__(self, *values):
        self.values = values

    def on_epoch_end(self, run):
        run.metrics["score"] = self.values[run.epoch - 1]


def test_the_best_is_kept_and_early_stopping_remembers(tmp_path):
    def run(**options):
        stopping = listeners.EarlyStopping("score", mode="max", patience=3)
        checkpoints = jaxdl.Checkpoints(
            tmp_path, every_epochs=3, keep_last=1, best="score", mode="max"
        )
        return fit(
            listeners=[Scores(1, 5, np.nan, 2, 3, 9), stopping],
            checkpoint_dir=checkpoints,
            **options,
        )

    run(epochs=4)
    for result in (run(epochs=6), run(epochs=6)):
        assert (result.steps, result.stop_reason) == (5, "score has not improved for 3 epoch(s)")
        assert_identical(result.params, fit(epochs=2).params)
    stored = jaxdl.Checkpoints(tmp_path)
    assert (stored.steps, stored.best_step) == ([2, 5], 2)
    assert_identical(stored.variables(2)[0], result.params)


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_first(number, error, tmp_path, request):
    # A shell starts background jobs with Ctrl-C ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    before = signal.getsignal(number)
    with pytest.raises(error):
        fit(
            batch_size=4,
            checkpoint_dir=tmp_path,
            listeners=[At(2, lambda _: os.kill(os.getpid(), number))],
        )
    assert signal.getsignal(number) is before
    assert jaxdl.Checkpoints(tmp_path).steps == [2]
    assert_same_run(fit(batch_size=4, checkpoint_dir=tmp_path), fit(batch_size=4))


def test_a_state_that_is_not_finite_is_never_saved(tmp_path):
    optimizer = optax.sgd(lambda step: jax.numpy.where(step == 1, np.inf, 0.1))
    with pytest.raises(jaxdl.NonFiniteError):
        fit(optimizer=optimizer, checkpoint_dir=tmp_path)
    assert jaxdl.Checkpoints(tmp_path).steps == [1]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    fit(NOISY, optimizer=optax.adam(0.1), steps=1, batch_size=4, checkpoint_dir=folder)
    return folder


def resume(saved, tmp_path, strict=True, **changes):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    options = {"net": NOISY, "optimizer": optax.adam(0.1), "steps": 2, "batch_size": 4, **changes}
    return fit(**options, checkpoint_dir=jaxdl.Checkpoints(tmp_path, strict=strict))


def with_layer(index, layer):
    return jaxdl.Sequential([layer if n == index else old for n, old in enumerate(NOISY.layers)])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"net": with_layer(0, L.Dense(5))}, "dense_0 units was 4 and is now 5"),
        ({"net": with_layer(2, L.Dropout(0.5))}, "dropout_0 rate was 0.3 and is now 0.5"),
        ({"net": with_layer(1, L.LayerNorm())}, "batch_norm_0 is gone"),
        ({"optimizer": optax.sgd(0.1, 0.9)}, r"was \(ScaleByAdamState.*now \(TraceState"),
        ({"optimizer": optax.nadam(0.1)}, "follows another rule"),
        ({"strategy": parallel.ThresholdSharing()}, "strategy was AllReduce"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"batch_size": 5}, "batch_size was 4 and is now 5"),
        ({"data": (X, -Y)}, "checksum of the data"),
        ({"data": (X[:, :2], Y)}, r"dense_0/kernel' has shape \(3, 4\), expected \(2, 4\)"),
    ],
)
def test_another_run_is_refused_by_name(changes, message, saved, tmp_path):
    with pytest.raises(ValueError, match=f"checkpoint of another run.*{message}"):
        resume(saved, tmp_path, **changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"optimizer": optax.adam(0.01)},
        {"strategy": parallel.AllReduce()},
        {"seed": 1, "strict": False},
    ],
)
def test_what_may_change(changes, saved, tmp_path, capsys):
    figures = resume(saved, tmp_path, **changes).history.steps
    assert {len(values) for values in figures.values()} == {2}
    assert "Resuming from step 1" in capsys.readouterr().out


def test_another_flax_module_or_list_of_batches_is_refused(tmp_path):
    def run(rate, labels):
        net = jaxdl.Sequential([L.Flax(nn.Dropout(rate)), *LINEAR.layers])
        return fit(net, [(X, labels)], epochs=1, checkpoint_dir=tmp_path)

    run(0.1, Y)
    with pytest.raises(ValueError, match="module flax_0 was .*0.1.* and is now .*0.2"):
        run(0.2, Y)
    with pytest.raises(ValueError, match="checksum of the data"):
        run(0.1, -Y)


def spoil_arrays(folder):
    for file in (folder / "arrays").rglob("d/*"):
        file.write_bytes(file.read_bytes()[:20])


def make_newer(folder):
    file = folder / "meta" / "metadata"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 99}))


# When one read fails, Orbax closes its event loop under the others, which then say so.
@pytest.mark.filterwarnings(
    "ignore:(?s).*Event loop is closed:pytest.PytestUnraisableExceptionWarning"
)
@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (spoil_arrays, "damaged"),
        (lambda folder: (folder / "meta" / "metadata").write_text("{"), "damaged"),
        (make_newer, "newer"),
        (lambda folder: (folder.parent / "7" / "default").mkdir(parents=True), "foreign"),
    ],
)
def test_a_bad_folder_says_what_is_wrong(spoil, reason, saved, tmp_path):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    spoil(tmp_path / "1")
    with pytest.raises(jaxdl.FormatError) as caught:
        jaxdl.Checkpoints(tmp_path).variables()
    assert caught.value.reason == reason


def trained(strategy, steps=3, net=LINEAR, batch=(X[:8], Y[:8])):
    trainer = jaxdl.Trainer(net, optax.adam(0.1), strategy=strategy)
    ts = trainer.init(KEY, batch)
    for _ in range(steps):
        ts, _ = trainer.step(ts, batch)
    return trainer, ts


def test_a_loop_of_ones_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoints, (trainer, ts) = jaxdl.Checkpoints("relative"), trained(None)
    assert checkpoints.restore(trainer, ts) == (ts, None)
    extra = {
        "a.b": np.ones(2),
        "a": {"b": np.zeros(0)},
        "plain": [1, "two", (np.inf, None)],
        "key": KEY,
    }
    assert checkpoints.save(trainer, ts, extra=extra) == 3
    restored, found = checkpoints.restore(*trained(None, steps=0))
    assert_identical(restored, ts)
    assert found.pop("key") == extra.pop("key")
    np.testing.assert_equal(found, extra)
    with pytest.raises(ValueError, match="already has a checkpoint of step 3"):
        checkpoints.save(trainer, ts)


@pytest.mark.parametrize("average", [True, False])
def test_on_fewer_devices_the_pending_update_is_kept(average, tmp_path):
    def pending(ts):
        residual = np.asarray(ts.replica.memory.residual)
        return residual.mean(0) if average else residual.sum(0)

    old, new = (
        parallel.ThresholdSharing(threshold=0.25, average=average, devices=n) for n in (4, 2)
    )
    trainer, ts = trained(old)
    jaxdl.Checkpoints(tmp_path).save(trainer, ts)
    trainer, fresh = trained(new, steps=0)
    restored, _ = jaxdl.Checkpoints(tmp_path).restore(trainer, fresh)
    assert abs(pending(ts)).max() > 0.01
    assert_close(pending(restored), pending(ts))
    assert trainer.step(restored, (X[:8], Y[:8]))[1].step == 4


@pytest.mark.slow
def test_on_fewer_devices_an_open_round_is_averaged(tmp_path):
    options = {"net": test_sparse.network(True), "batch": test_sparse.DATA[:8]}
    trainer, ts = trained(parallel.ParameterAveraging(5), **options)
    jaxdl.Checkpoints(tmp_path).save(trainer, ts)
    other, fresh = trained(parallel.ParameterAveraging(5, devices=2), steps=0, **options)
    restored, _ = jaxdl.Checkpoints(tmp_path).restore(other, fresh)
    assert_close(other.variables(restored), trainer.variables(ts))
    assert other.step(restored, options["batch"])[1].step == 4


def stored_run(**options):
    stopping = listeners.EarlyStopping("loss")
    x = np.arange(30, dtype=np.float32).reshape(10, 3) / 32
    return fit(
        LINEAR,
        (x, x[:, 0]),
        optax.adam(0.1),
        batch_size=4,
        shuffle=False,
        listeners=[stopping],
        **options,
    )


def test_the_stored_sample_of_version_1_resumes(tmp_path, capsys):
    shutil.copytree(STORED / "checkpoint-1", tmp_path, dirs_exist_ok=True)
    resumed = stored_run(epochs=3, checkpoint_dir=tmp_path)
    assert "Resuming from step 4" in capsys.readouterr().out
    expected = stored_run(epochs=3)
    assert_close((resumed.params, dict(resumed.history)), (expected.params, dict(expected.history)))
