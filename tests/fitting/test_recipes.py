"""train_metrics, validate_every, ReduceOnPlateau and skipped steps, with strategies and resumes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn import metrics as sk

import jaxdl
from jaxdl import layers as L
from jaxdl import listeners, parallel, stats
from tests.helpers import assert_close, assert_identical, normal

NET = jaxdl.Sequential([L.Dense(4, activation="tanh"), L.Output(3)])
X, Y = normal(30, 2), np.arange(30) % 3
STRATEGIES = [
    None,
    parallel.AllReduce(),
    parallel.Sharded(),
    parallel.ThresholdSharing(),
    parallel.ParameterAveraging(2),
    pytest.param(parallel.ThresholdSharing(every=3), marks=pytest.mark.slow),
]
each_strategy = pytest.mark.parametrize("strategy", STRATEGIES, ids=lambda s: type(s).__name__)


def fit(data=(X, Y), optimizer=None, net=NET, **options):
    options = {"batch_size": 8, "progress": False} | options
    return jaxdl.fit(net, optimizer or optax.adam(0.05), data, **options)


def assert_same(found, expected):
    assert_identical((found.params, found.opt_state), (expected.params, expected.opt_state))
    np.testing.assert_equal(dict(found.history), dict(expected.history))
    np.testing.assert_equal(found.history.steps, expected.history.steps)


def endless():
    return ((X[n % 3 :: 3], np.roll(Y, n % 3 * 10)[:10]) for n in itertools.count())


def confidence(predictions, labels):
    return predictions.max(-1)


@pytest.mark.slow
@each_strategy
def test_train_metrics_are_the_epochs_own(strategy):
    weights = np.arange(30, dtype="f4") % 4 + 1
    names = ["accuracy", "f1", "perplexity", "sure"]
    options = {"metrics": {"sure": confidence}, "train_metrics": names, "strategy": strategy}
    result = fit(jaxdl.MultiDataSet(X, Y, weights=weights), optax.sgd(0.0), epochs=2, **options)
    p = jaxdl.predict(NET, result.params, {}, X)
    expected = [
        sk.accuracy_score(Y, p.argmax(1), sample_weight=weights),
        sk.f1_score(Y, p.argmax(1), average="macro", sample_weight=weights),
        np.exp(sk.log_loss(Y, p, sample_weight=weights)),
        np.average(p.max(1), weights=weights),
    ]
    np.testing.assert_allclose([result.history[n] for n in names], np.c_[expected, expected], 1e-5)
    assert len(result.history.steps["accuracy"]) == 8


@pytest.mark.slow
def test_train_metrics_take_no_second_pass_and_change_nothing():
    def products(**options):
        trainer = jaxdl.Trainer(NET, optax.sgd(0.1), **options)
        ts = trainer.pure_init(jax.random.key(0), (X, Y))
        return str(jax.make_jaxpr(trainer.pure_step)(ts, (X, Y))).count("dot_general")

    assert products(train_metrics=["accuracy", "iou"]) == products()
    assert_close(fit(train_metrics="accuracy").params, fit().params)


def test_metrics_that_a_step_cannot_take_or_that_nothing_reads():
    with pytest.raises(ValueError, match="auc cannot be"):
        fit(train_metrics=["auc"])
    with pytest.raises(TypeError, match=r"write it with jax\.numpy"):
        fit(train_metrics={"top": lambda p, y: np.asarray(p).max(-1)})
    with pytest.warns(UserWarning, match=r"train_metrics=\['accuracy'\]"):
        fit(metrics=["accuracy"], steps=1)


def test_a_metric_of_ones_own_stops_the_run_and_ranks_its_checkpoints(tmp_path, capsys):
    stop = listeners.EarlyStopping("val_sure", mode="min", patience=2)
    saved = jaxdl.Checkpoints(tmp_path, best="val_sure", mode="min")
    options = {"validation": (X, Y), "metrics": {"sure": confidence}, "progress": True}
    result = fit(epochs=50, listeners=[stop], checkpoint_dir=saved, train_metrics=["f1"], **options)
    best = np.argmin(result.history["val_sure"])
    assert len(result.history["epoch"]) == best + 3
    assert saved.best_step == stop.best_step == 4 * (best + 1)
    line = capsys.readouterr().out.splitlines()[0]
    assert all(f" {name} " in line for name in ("f1", "val_sure", "val_accuracy"))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [None, parallel.AllReduce()])
def test_validation_and_early_stopping_on_an_endless_generator(strategy):
    stop, source = listeners.EarlyStopping(patience=2), endless()
    options = {"validation": (X, Y[::-1]), "strategy": strategy}
    result = fit(source, validate_every=5, listeners=[stop], **options)
    history = result.history
    assert history["step"] == list(range(5, result.steps + 1, 5))
    assert result.steps == stop.best_step + 10
    assert history["loss"][1] == pytest.approx(history.steps["loss"][5:10].mean())
    assert_identical(result.params, fit(endless(), steps=stop.best_step, **options).params)


def test_entries_go_by_steps_across_epochs_and_leave_the_training_as_it_is():
    result = fit(epochs=4, validate_every=6, validation=(X, Y))
    assert (result.history["step"], result.history["epoch"]) == ([6, 12, 16], [2, 3, 4])
    assert_identical(result.params, fit(epochs=4).params)


def everything():
    plateau = listeners.ReduceOnPlateau(patience=1, factor=0.5, min_gain=9)
    options = {"validation": (X, Y), "validate_every": 3, "train_metrics": ["f1"], "ema": 0.9}
    return options | {"microbatches": 2, "on_non_finite": "skip", "listeners": [plateau]}


@pytest.mark.slow
@each_strategy
def test_a_resume_is_exact_with_everything_on(strategy, tmp_path):
    whole = fit(steps=14, strategy=strategy, **everything())
    assert whole.history["rate_scale"] == [1, 1, 0.5, 0.25, 0.125]
    for steps in (7, 12, 14, 14) if strategy is None else (7, 14):
        resumed = fit(steps=steps, strategy=strategy, checkpoint_dir=tmp_path, **everything())
    assert_same(resumed, whole)


@pytest.mark.slow
def test_an_entry_that_failed_is_made_again(tmp_path):
    class Failing:
        def on_epoch_end(self, run):
            if run.step == 6:
                raise KeyError

    options = everything()
    options["listeners"].append(Failing())
    with pytest.raises(KeyError):
        fit(steps=10, checkpoint_dir=tmp_path, **options)
    assert_same(
        fit(steps=10, checkpoint_dir=tmp_path, **everything()), fit(steps=10, **everything())
    )


def halving():
    """It halves the rate after the second epoch and each later one."""
    return listeners.ReduceOnPlateau("loss", factor=0.5, patience=1, min_gain=9, min_scale=0.25)


HALVED = optax.piecewise_constant_schedule(0.05, {8: 0.5, 12: 0.5})


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda rate: optax.adamw(rate, weight_decay=0.1),
        lambda rate: optax.contrib.sam(
            optax.sgd(
                optax.piecewise_constant_schedule(0.05, {4: 0.5, 6: 0.5})
                if callable(rate)
                else rate
            ),
            optax.sgd(0.1),
        ),
    ],
    ids=["adamw", "sam"],
)
def test_a_plateau_lowers_the_rate_as_a_schedule_would(make):
    found = fit(optimizer=make(0.05), epochs=5, listeners=[halving()])
    assert found.history["rate_scale"] == [1, 1, 0.5, 0.25, 0.25]
    assert_close(found.params, fit(optimizer=make(HALVED), epochs=5).params, 1e-4)


@pytest.mark.slow
def test_a_plateau_shortens_lookaheads_slow_step_and_a_sparse_tables():
    options = {"epochs": 3, "optimizer": optax.lookahead(optax.sgd(0.1), 4, 0.5)}
    before, full = fit(**options | {"epochs": 2}).params, fit(**options).params
    halfway = jax.tree.map(lambda a, b: (a + b) / 2, before, full)
    assert_close(fit(listeners=[halving()], **options).params, halfway)
    net = jaxdl.Sequential([L.Embedding(3, 2, sparse=True), L.Output(3)])
    found = fit((Y, Y), optax.sgd(0.05), net, epochs=5, listeners=[halving()])
    assert_close(found.params, fit((Y, Y), optax.sgd(HALVED), net, epochs=5).params)


@pytest.mark.slow
@pytest.mark.parametrize("injected", [False, True])
def test_statistics_show_the_lowered_rate_and_the_figures(injected):
    storage = stats.MemoryStorage()
    optimizer = optax.inject_hyperparams(optax.sgd)(0.1) if injected else optax.sgd(0.1)
    rate = None if injected else 0.1
    watcher = stats.StatsListener(
        storage, stats.StatsConfig(reporting_frequency=4), learning_rate=rate
    )
    fit(optimizer=optimizer, listeners=[halving(), watcher], train_metrics=["f1"], microbatches=2)
    reports = stats.read(storage)
    assert [r.learning_rates["all"] for r in reports] == pytest.approx([0.1, 0.1, 0.05])
    assert "f1" in reports[0].scalars


def spoilt(bad):
    return [(X[n : n + 8] * (np.nan if n in bad else 1), Y[n : n + 8]) for n in range(6)]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES[:3], ids=lambda s: type(s).__name__)
def test_a_skipped_step_is_as_if_its_batch_were_not_there(strategy):
    net = jaxdl.Sequential([L.BatchNorm(), L.Output(3)])
    options = {"epochs": 1, "net": net, "strategy": strategy, "ema": 0.9, "train_metrics": ["f1"]}
    with pytest.warns(UserWarning, match="2 of 6 steps were skipped.*: 2, 5"):
        found = fit(spoilt({1, 4}), on_non_finite="skip", **options)
    clean = fit([spoilt({})[n] for n in (0, 2, 3, 5)], **options)
    assert_close(
        (found.params, found.state, found.opt_state), (clean.params, clean.state, clean.opt_state)
    )
    assert (found.skipped_steps, found.history["skipped"]) == (2, [pytest.approx(1 / 3)])
    for name in ("loss", "f1"):
        assert found.history[name] == pytest.approx(clean.history[name], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES[3:], ids=lambda s: type(s).__name__)
def test_workers_survive_a_bad_batch(strategy):
    with pytest.warns(UserWarning, match="1 of 6 steps were skipped"):
        found = fit(spoilt({2}), epochs=1, strategy=strategy, on_non_finite="skip")
    assert all(
        np.isfinite(leaf).all() for leaf in jax.tree.leaves((found.params, found.history["loss"]))
    )


def test_many_skips_in_a_row_or_nothing_else_raise():
    x = np.where(np.arange(30)[:, None] > 2, np.nan, X)
    options = {"batch_size": 1, "shuffle": False, "on_non_finite": "skip"}
    with pytest.raises(jaxdl.NonFiniteError, match=r"20 steps in a row.*holds a NaN") as error:
        fit((x, Y), **options)
    assert error.value.step == 4
    with pytest.raises(jaxdl.NonFiniteError, match="all 5 steps"):
        fit((x[3:], Y[3:]), steps=5, **options)


@pytest.mark.slow
def test_a_bad_batch_does_not_lower_float16s_scale():
    net = jaxdl.Sequential([L.Output(3)], compute_dtype=jnp.float16)
    trainer = jaxdl.Trainer(net, optax.sgd(0.1), on_non_finite="skip")
    ts = trainer.pure_init(jax.random.key(0), (X, Y))
    new, info = trainer.pure_step(ts, (X * np.nan, Y))
    assert info.skipped == 1
    assert new.extras["loss_scale"].factor == ts.extras["loss_scale"].factor
