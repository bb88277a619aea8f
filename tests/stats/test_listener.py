import chex
import jax
import numpy as np
import optax
import pytest

import jaxdl
from jaxdl import layers as L
from jaxdl import parallel, stats
from jaxdl._util import paths
from jaxdl.stats import Measures, StatsConfig
from jaxdl.training.placement.packing import unpack
from tests.stats.oracle import assert_describes

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(21, 5)).astype("float32"), RNG.integers(0, 3, 21)
NET = jaxdl.Sequential([L.Dense(6, activation="relu", name="hidden"), L.Output(3, name="head")])
LIGHT = {"parameters": False, "gradients": False, "updates": False, "update_ratios": False}


def fit(listeners, optimizer=None, net=NET, data=(X, Y), **options):
    options = {"batch_size": 8, "progress": False, "shuffle": False, **options}
    return jaxdl.fit(net, optimizer or optax.sgd(0.1), data, listeners=listeners, **options)


def light(run, frequency, **options):
    config = StatsConfig(reporting_frequency=frequency, activations=False, **LIGHT)
    return stats.StatsListener(run, config, **options)


class Variables:
    """Keeps the params from before each step."""

    def on_fit_start(self, run):
        self.before = {}
        self.on_step(run)

    def on_step(self, run):
        self.before[run.step + 1] = jax.device_get(run.variables()[0])


@pytest.mark.parametrize("strategy", [None, parallel.AllReduce()], ids=["jit", "pmap"])
def test_each_report_describes_its_own_step_without_padding(tmp_path, strategy):
    seen, kept = [], Variables()
    listener = stats.StatsListener(
        tmp_path, StatsConfig(reporting_frequency=3), sinks=[seen.append]
    )
    result = fit([listener, kept], epochs=5, strategy=strategy, validation=(X, Y))
    assert [report.step for report in seen] == [3, 6, 9, 12, 15]
    assert seen == stats.read(tmp_path)

    x, y = X[16:], Y[16:]  # every third step has these 5 rows and 3 of padding
    gradient = jax.jit(jax.value_and_grad(lambda params: NET.loss(params, {}, (x, y))[0]))
    for report in seen:
        params = kept.before[report.step]
        loss, grads = gradient(params)
        assert report.loss == pytest.approx(float(loss), rel=1e-5)
        for path, value in paths.flatten(params).items():
            grad = paths.flatten(grads)[path]
            assert_describes(report.parameters[path], value)
            assert_describes(report.gradients[path], grad, rtol=1e-4)
            assert_describes(report.updates[path], -0.1 * grad, rtol=1e-4)
        hidden = np.maximum(x @ params["hidden"]["kernel"] + params["hidden"]["bias"][None], 0)
        assert list(report.activations) == ["hidden", "head"]
        assert_describes(report.activations["hidden"], hidden)
        assert report.activations["hidden"].dead_units == pytest.approx((hidden == 0).all(0).mean())
        assert report.performance.total_examples == 7 * report.step
        sent = dict.fromkeys(("bytes_sent", "mean_bytes_sent"), 4 * 57)
        assert report.sharing == (sent if strategy else {})
        assert report.learning_rates == {}

    run = stats.read_run(tmp_path)
    assert run.status == "finished"
    assert [figures["val_loss"] for figures in run.evaluations] == result.history["val_loss"]
    assert [node["path"] for node in run.info.model["nodes"]] == ["input", "hidden", "head"]
    assert run.info.shapes["parameters"]["hidden/kernel"] == [5, 6]


def test_training_is_the_same_with_and_without_it():
    net = jaxdl.Sequential([
        L.Conv2D(3, 3), L.BatchNorm(), L.Activation("relu"), L.MaxPool2D(2),
        L.Flatten(), L.Dropout(0.3), L.Output(3),
    ])  # fmt: skip
    data = RNG.normal(size=(21, 4, 4, 1)).astype("float32"), Y
    listener = stats.StatsListener(stats.MemoryStorage(), StatsConfig(reporting_frequency=4))
    watched, alone = (fit(each, optax.adam(0.01), net, data, steps=14) for each in ([listener], []))
    chex.assert_trees_all_close(
        (watched.params, watched.state), (alone.params, alone.state), rtol=1e-5, atol=1e-6
    )


def test_only_reporting_steps_and_the_last_are_measured_once_the_start_is_past():
    listener, observed = light(stats.MemoryStorage(), 7), []

    class Spy:
        def on_step(self, run):
            observed.extend([run.step + 1] * listener.observes(run.step + 1))

    fit([listener, Spy()], steps=30)
    assert observed == [*range(2, 11), 14, 21, 28, 30]


@pytest.mark.parametrize("injected", [True, False])
def test_the_learning_rate_is_the_one_that_the_step_used(injected):
    run, schedule = stats.MemoryStorage(), optax.exponential_decay(0.5, 1, 0.5)
    sizes = Measures.only(mean_magnitude=True)
    config = StatsConfig(
        reporting_frequency=2, parameters=False, gradients=sizes, updates=sizes, activations=False
    )
    listener = stats.StatsListener(run, config, learning_rate=None if injected else schedule)
    sgd = optax.inject_hyperparams(optax.sgd) if injected else optax.sgd
    fit([listener], optax.chain(optax.identity(), sgd(schedule)), NET.freeze("hidden"), steps=4)
    reports = stats.read(run)
    assert [report.learning_rates for report in reports] == [{"all": 0.25}, {"all": 0.0625}]
    for report in reports:
        update, gradient = report.updates["head/kernel"], report.gradients["head/kernel"]
        used = update.mean_magnitude / gradient.mean_magnitude
        assert used == pytest.approx(report.learning_rates["all"])
        assert set(report.learning_rate_groups) == {"head/bias", "head/kernel"}


def test_a_sinks_key_error_reaches_the_caller_and_the_next_fit_works(tmp_path):
    errors = [KeyError("at step 3")]

    def sink(report):
        if report.step == 3 and errors:
            raise errors.pop()

    listener = light(tmp_path, 1, sinks=[sink])
    with pytest.raises(KeyError, match="at step 3"):
        fit([listener], steps=9)
    assert stats.read_run(tmp_path).status == "failed"
    fit([listener], steps=4)
    assert [report.step for report in stats.read(tmp_path)] == [1, 2, 3, 4]
    assert [report.step for report in stats.read(tmp_path / "earlier-1")] == [1, 2, 3]


def test_a_run_resumed_into_another_runs_folder_sets_that_one_aside(tmp_path):
    fit([light(tmp_path / "other", 1)], optax.sgd(0.5), epochs=3)
    others = stats.read(tmp_path / "other")
    fit([light(tmp_path / "own", 1)], epochs=1, checkpoint_dir=tmp_path / "saved")
    fit([light(tmp_path / "other", 1)], epochs=2, checkpoint_dir=tmp_path / "saved")
    assert [report.step for report in stats.read(tmp_path / "other")] == [4, 5, 6]
    assert stats.read(tmp_path / "other" / "earlier-1") == others


def test_a_resumed_run_has_each_step_once_and_goes_on_counting(tmp_path):
    class Crash:
        def on_step(self, run):
            if run.step == 11:
                raise InterruptedError

    options = {"steps": 15, "checkpoint_dir": jaxdl.Checkpoints(tmp_path / "saved", every_steps=7)}
    with pytest.raises(InterruptedError):
        fit([light(tmp_path, 2), Crash()], **options)
    before, seen = stats.read(tmp_path), []
    fit([light(tmp_path, 2, sinks=[seen.append])], **options)
    run = stats.read_run(tmp_path)
    assert [report.step for report in before] == [2, 4, 6, 8, 10]
    assert [report.step for report in seen] == [12, 14]
    assert run.reports == before + seen
    assert [figures["step"] for figures in run.evaluations] == [3, 6, 9, 12, 15]
    assert seen[-1].performance.total_examples == 4 * 21 + 16


def test_devices_that_train_alone_report_the_global_loss_and_the_mean_bytes():
    run = stats.MemoryStorage()
    result = fit([light(run, 6)], steps=12, strategy=parallel.ParameterAveraging(3))
    steps = result.history.steps
    assert [report.loss for report in stats.read(run)] == pytest.approx(steps["loss"][5::6])
    last = stats.read(run)[-1]
    assert last.performance.total_examples == 4 * 21
    assert last.sharing["bytes_sent"] == steps["bytes_sent"][-1] > 0
    assert last.sharing["mean_bytes_sent"] == pytest.approx(last.sharing["bytes_sent"] / 3)


def test_threshold_sharing_reports_its_figures():
    run = stats.MemoryStorage()
    result = fit([light(run, 2)], steps=4, strategy=parallel.ThresholdSharing(debug=True))
    for name in ("bytes_sent", "threshold", "density", "format", "residual_norm", "residual_max"):
        found = [report.sharing[name] for report in stats.read(run)]
        assert found == pytest.approx(result.history.steps[name][1::2])


def test_a_sparse_table_is_summarised_by_its_touched_rows_and_never_copied():
    rows, run, memory = 200_000, stats.MemoryStorage(), {}
    net = jaxdl.Sequential([L.Embedding(rows, 8, sparse=True, name="ids"), L.Output(3)])
    config = StatsConfig(reporting_frequency=1, parameters=Measures(max_values=800))
    listener = stats.StatsListener(run, config)
    ids = np.array([5, 9, 5, 199_999, 9])

    class Scratch:
        def on_fit_start(self, run):
            def step(ts):
                return run.trainer.placement.pure.step(unpack(ts), run.sample, None, [listener])

            compiled = jax.jit(step, donate_argnums=0).lower(run.train_state).compile()
            memory["scratch"] = compiled.memory_analysis().temp_size_in_bytes

    optimizer = optax.inject_hyperparams(optax.sgd)(0.5)
    fit([listener, Scratch()], optimizer, net, (ids, Y[:5]), steps=1)
    (report,) = stats.read(run)
    (path,) = (path for path in report.parameters if path.startswith("ids/"))
    table, gradient, update = (
        kind[path] for kind in (report.parameters, report.gradients, report.updates)
    )
    assert (table.sampled, table.shape) == (True, (rows, 8))
    assert (gradient.shape, gradient.count, gradient.zeros) == ((rows, 8), 3 * 8, 0)
    assert update.mean == pytest.approx(-0.5 * gradient.mean)
    assert report.learning_rates[report.learning_rate_groups[path]] == 0.5
    assert memory["scratch"] < rows * 8 * 4 / 4
