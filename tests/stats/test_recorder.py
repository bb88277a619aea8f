import gc
import threading
import types
from unittest import mock

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import Mesh, PartitionSpec

from jaxdl import stats
from jaxdl.stats import Measures, StatsConfig
from jaxdl.stats.layout import layers_of
from tests.stats.oracle import assert_describes

X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")


def every(frequency, **options):
    return StatsConfig(reporting_frequency=frequency, **options)


def steps_of(run):
    return [report.step for report in stats.read(run)]


@pytest.fixture
def run():
    return stats.MemoryStorage()


def test_a_linen_step_reports_its_own_arrays(run):
    model = nn.Sequential([nn.Dense(4), nn.relu, nn.Dense(1)])
    params, optimizer = model.init(jax.random.key(0), X), optax.adam(0.1)
    opt_state, expected = optimizer.init(params), {}

    def loss_of(params):
        y, seen = model.apply(params, X, capture_intermediates=True)
        return jnp.square(y - 1).mean(), seen

    with stats.Recorder(run, every(2)) as recorder:

        @jax.jit
        def train(step, params, opt_state):
            (loss, seen), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
            updates, opt_state = optimizer.update(grads, opt_state)
            arrays = {"params": params, "grads": grads, "updates": updates, "activations": seen}
            recorder.record(step, loss, **arrays, scalars={"twice": 2 * step}, examples=len(X))
            return optax.apply_updates(params, updates), opt_state, (loss, arrays)

        for step in range(1, 6):
            params, opt_state, expected[step] = train(step, params, opt_state)

    assert steps_of(run) == [2, 4]
    for report in stats.read(run):
        loss, arrays = expected[report.step]
        assert (report.loss, report.scalars) == (loss, {"twice": 2 * report.step})
        assert report.performance.total_examples == 8 * report.step
        kinds = (report.parameters, report.gradients, report.updates, report.activations)
        for found, name in zip(kinds, ("params", "grads", "updates", "activations"), strict=True):
            for path, array in zip(sorted(found), jax.tree.leaves(arrays[name]), strict=True):
                assert_describes(found[path], array)
        update, weight = (arrays[k]["params"]["layers_0"]["kernel"] for k in ("updates", "params"))
        ratio = np.abs(update).mean() / np.abs(weight).mean()
        assert report.update_ratios["params/layers_0/kernel"] == pytest.approx(ratio, rel=1e-5)
        assert report.learning_rates == {}
    layers = {layer.name: layer for layer in layers_of(stats.read_run(run))}
    assert layers["layers_0"].weights == ["params/layers_0/kernel"]
    assert layers["layers_0"].paths["activations"] == ["intermediates/layers_0/__call__/0"]


def test_equinox_and_nnx_models_are_taken_as_they_are(run):
    mlp = eqx.nn.MLP(3, 1, 4, 1, key=jax.random.key(0))
    linear = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    with stats.Recorder(run, every(1)) as recorder:

        @eqx.filter_jit
        def train(step, mlp, state):
            loss, grads = eqx.filter_value_and_grad(lambda m: jax.vmap(m)(X).mean())(mlp)
            recorder.record(step, loss, params={"eqx": mlp, "nnx": state}, grads={"eqx": grads})
            return grads

        grads = train(jnp.int32(1), mlp, nnx.state(linear))
    (report,) = stats.read(run)
    assert_describes(report.parameters["eqx/layers/0/weight"], mlp.layers[0].weight)
    assert_describes(report.gradients["eqx/layers/1/weight"], grads.layers[1].weight)
    assert_describes(report.parameters["nnx/kernel"], linear.kernel[...])


def by_pmap(f):
    return lambda step, x: jax.pmap(f, "i")(np.full(4, step), x.reshape(4, 2, 3))


def by_vmap(f):
    return lambda step, x: jax.jit(jax.vmap(f, axis_name="i"))(np.full(4, step), x.reshape(4, 2, 3))


def by_shard_map(f):
    mesh, specs = Mesh(jax.devices(), ("i",)), (PartitionSpec(), PartitionSpec("i"))
    return jax.jit(jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=specs[1]))


@pytest.mark.parametrize("spread", [by_pmap, by_shard_map, by_vmap])
def test_devices_give_one_report_a_step_in_order(run, spread):
    seen = []
    config = every(2, activations=Measures(max_values=6))
    with stats.Recorder(run, config, sinks=[seen.append]) as recorder:

        def train(step, x):
            arrays = {"x": x * step, "sampled": jnp.tile(x, (3, 1))}
            recorder.record(step, x.mean(), activations=arrays, axis_name="i")
            return x

        train = spread(train)
        for step in range(1, 8):
            jax.block_until_ready(train(step, X))
    assert [report.step for report in seen] == [2, 4, 6]
    assert seen == stats.read(run)
    for report in seen:
        assert report.loss == pytest.approx(X.mean(), abs=1e-6)
        assert_describes(report.activations["x"], X * report.step)


def test_it_records_inside_scan_and_grad_and_outside_jit(run):
    with stats.Recorder(run, every(3)) as recorder:

        def loss_of(w, step):
            recorder.record(step, w * w, activations={"w": w})
            return w * w

        def body(w, step):
            return w - jax.grad(loss_of)(w, step) / 4, None

        jax.lax.scan(body, 64.0, jnp.arange(7))
        recorder.record(9, 0.25)
        recorder.record(10, 0.5)
    assert [(r.step, r.loss) for r in stats.read(run)] == [(0, 4096), (3, 64), (6, 1), (9, 0.25)]


def test_an_unconditional_variant_has_no_cond(run):
    with stats.Recorder(run, every(4)) as recorder:
        measured = jax.jit(lambda step: recorder.record(step, 1.0, conditional=False))
        assert "cond" not in str(measured.trace(1).jaxpr)
        for step in filter(recorder.due, range(1, 10)):
            measured(step)
    assert steps_of(run) == [4, 8]


def test_one_nan_outside_the_sample_is_found_between_reports(run):
    x = np.full((50, 2), 2, "float32")
    with stats.Recorder(run, every(10, activations=Measures(max_values=4))) as recorder:

        @jax.jit
        def train(step):
            first = jnp.where(step >= 13, jnp.asarray(x).at[1, 1].set(jnp.nan), x)
            second = first + first.mean()
            recorder.record(step, second.sum(), activations={"z first": first, "a second": second})

        for step in range(1, 21):
            train(step)
    assert steps_of(run) == [10, 20]
    assert stats.read_run(run).first_non_finite.activations["z first"].non_finite == 1
    (finding,) = stats.diagnose(run)
    assert (finding.kind, finding.layer, finding.step) == ("non_finite", "z first", 13)


def test_ratios_need_no_other_measure_and_what_is_off_is_absent(run):
    off = ("performance", "memory", "garbage_collection", "learning_rates", "sharing")
    config = every(
        1, **dict.fromkeys(off, False), parameters=False, updates=Measures.only(std=True)
    )
    with stats.Recorder(run, config) as recorder:
        record = jax.jit(recorder.record)
        params, updates = {"w": X, "zero": 0 * X}, {"w": X / 8, "zero": X}
        record(1, 0.0, params=params, updates=updates, learning_rate=0.1, sharing={"density": 1})
    (report,) = stats.read(run)
    assert report.update_ratios == {"w": pytest.approx(1 / 8)}
    assert (report.parameters, report.updates["w"].mean_magnitude) == ({}, None)
    assert not any(getattr(report, name) for name in off)


def test_the_host_figures(run, monkeypatch):
    def device(number, figures):
        return types.SimpleNamespace(platform="gpu", id=number, memory_stats=lambda: figures)

    callbacks, local_devices = list(gc.callbacks), jax.local_devices
    devices = [device(0, {"bytes_in_use": 5, "num_allocs": 1}), device(1, {"bytes_in_use": 7})]

    def devices_for_the_writer(*args, **options):
        is_writer = threading.current_thread().name == "jaxdl.stats"
        return devices if is_writer else local_devices(*args, **options)

    monkeypatch.setattr(jax, "local_devices", devices_for_the_writer)
    with stats.Recorder(run, every(2)) as recorder:
        for step, examples in enumerate([8, 8, 3, 8], start=1):
            recorder.record(step, 1.0, examples=examples)
            recorder.note_step(step, 1.0, examples=examples)
            recorder.flush()
            if step == 2:
                gc.collect(0)
                gc.collect(0)
    first, second = stats.read(run)
    assert second.memory.devices == {"gpu:0": {"bytes_in_use": 5}, "gpu:1": {"bytes_in_use": 7}}
    assert second.memory.process_bytes > 50e6
    assert second.garbage_collection.collections >= 2
    assert second.garbage_collection.seconds > 0
    assert gc.callbacks == callbacks
    pace = second.performance
    assert (pace.total_batches, pace.total_examples) == (4, 27)
    seconds = pace.total_seconds - first.performance.total_seconds
    assert (pace.batches_per_second, pace.examples_per_second) == pytest.approx(
        (2 / seconds, 11 / seconds)
    )
    info = stats.read_run(run).info
    assert (info.software["jax"], len(info.hardware["devices"])) == (jax.__version__, 4)


def test_learning_rates_by_group(run):
    params = {"body": {"w": X}, "head": {"w": X}, "still": {"w": X}}
    parts = {
        "slow": optax.inject_hyperparams(optax.adam)(0.25),
        "fast": optax.inject_hyperparams(optax.sgd)(lambda count: 2.0 + count),
        "plain": optax.adam(1.0),
    }
    optimizer = optax.partition(parts, {"body": "slow", "head": "fast", "still": "plain"})
    _, opt_state = jax.jit(optimizer.update)(params, optimizer.init(params))
    with stats.Recorder(run, every(1, parameters=False)) as recorder:
        recorder.record(1, 0.0, params=params, opt_state=opt_state)
        recorder.record(2, 0.0, params=params, learning_rate={"head": 0.5, "*": 0.125})
        with pytest.raises(ValueError, match="'haed' matches no trained parameter"):
            recorder.record(3, 0.0, params=params, learning_rate={"haed": 0.5})
    injected, given = stats.read(run)
    assert injected.learning_rates == {"slow": 0.25, "fast": 2.0}
    assert injected.learning_rate_groups == {"body/w": "slow"}
    assert given.learning_rates == {"head": 0.5, "*": 0.125}
    assert given.learning_rate_groups == {"head/w": "head", "body/w": "*", "still/w": "*"}


def test_a_stuck_sink_does_not_hold_up_the_steps(run):
    released, seen = threading.Event(), []
    sinks = [lambda report: seen.append(released.wait(30))]
    with stats.Recorder(run, every(1), sinks=sinks) as recorder:
        train = jax.jit(lambda step: recorder.record(step, 1.0))
        for step in range(1, 50):
            train(step)
        jax.effects_barrier()
        released.set()
    assert seen == [True] * 49


def test_a_sinks_error_is_raised_as_itself_and_jax_still_works(run):
    error = KeyError("mine")

    def sink(report):
        raise error

    with pytest.raises(KeyError) as raised, stats.Recorder(run, every(1), sinks=[sink]) as recorder:
        jax.jit(recorder.record)(1, 1.0)
    assert raised.value is error
    assert stats.read_run(run).status == "failed"
    jax.effects_barrier()


def test_a_sink_is_told_of_the_runs_course_if_it_has_the_methods(run):
    sink = mock.Mock(spec=["__call__", "start", "add_evaluation", "flush", "close"])
    with stats.Recorder(run, every(1), sinks=[sink]) as recorder:
        recorder.record(1, 1.0)
        recorder.add_evaluation(1, {"val_loss": 2})
    assert sink.mock_calls == [
        mock.call.start(mock.ANY, None),
        mock.call(*stats.read(run)),
        mock.call.add_evaluation(1, {"val_loss": 2}),
        mock.call.flush(),
        mock.call.close(),
    ]


def test_a_step_that_outlives_its_recorder_says_so(run, caplog):
    with stats.Recorder(run, every(1)) as recorder:
        train = jax.jit(recorder.record)
        train(1, 1.0)
    train(2, 1.0)
    jax.effects_barrier()
    assert "Recorder that is now closed" in caplog.text
    with pytest.raises(RuntimeError, match="closed"):
        recorder.record(3, 1.0)


def test_a_step_that_is_recorded_again_keeps_its_first_report_and_says_so(run, caplog):
    seen = []
    with stats.Recorder(run, every(1), sinks=[seen.append]) as recorder:
        for loss, step in enumerate([1, 2, 1, 2]):
            recorder.record(step, loss)
    assert [report.loss for report in seen] == [r.loss for r in stats.read(run)] == [0, 1]
    assert caplog.text.count("recorded again") == 1


def test_a_process_that_does_not_write_makes_no_file(tmp_path):
    with stats.Recorder(tmp_path / "run", every(1), writes=False) as recorder:
        recorder.record(1, 1.0)
        recorder.add_evaluation(1, {"val_loss": 1})
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda r: r.record(1.0, 1.0), TypeError, "step must be one integer"),
        (lambda r: r.record(1, jnp.ones(3)), ValueError, r"'loss' must be a scalar, got shape \(3"),
        (lambda r: r.record(1, 1.0, scalars={"a": "b"}), TypeError, "'a' must be a number"),
        (lambda r: r.record(1, 1.0, scalars={1: 1}), TypeError, "named by strings"),
        (lambda r: r.add_evaluation(1, {"a": np.ones(3)}), ValueError, "'a' must be a scalar"),
        (lambda r: r.start(model={"nodes": [{"path": "a"}]}), ValueError, "'layer' and 'inputs'"),
        (lambda r: stats.Recorder(StatsConfig()), TypeError, "kept in a folder"),
        (lambda r: stats.StatsListener("a", sinks=print), TypeError, "list of functions"),
    ],
)
def test_mistakes_are_named(run, call, error, words):
    with stats.Recorder(run) as recorder, pytest.raises(error, match=words):
        call(recorder)
    assert stats.read_run(run).status == "finished"
