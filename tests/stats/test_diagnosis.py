"""Real runs on scikit-learn's digits: broken ones get their finding, and healthy ones get none."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits

import jaxdl
from jaxdl import layers as L
from jaxdl import parallel, stats
from jaxdl.stats import Report, RunInfo, StoredRun, Summary

DIGITS = load_digits()
X, Y = (DIGITS.data[:1280] / 16).astype("float32"), DIGITS.target[:1280]
# The diagnosis reads no histogram, and they are a third of the time to compile.
MEASURES = stats.Measures(histogram=False)
CONFIG = stats.StatsConfig(**dict.fromkeys(stats.config.KINDS, MEASURES))


def mlp(activation, depth=2, **options):
    hidden = [L.Dense(32, activation=activation, **options) for _ in range(depth)]
    return jaxdl.Sequential([*hidden, L.Output(10)])


def diagnose(net, optimizer, x=X, y=Y, *, dies=False, watch=False, steps=100, **options):
    run = stats.MemoryStorage()
    options |= {"listeners": [stats.StatsListener(run, CONFIG, watch_every_step=watch)]}
    with pytest.raises(jaxdl.NonFiniteError) if dies else contextlib.nullcontext():
        jaxdl.fit(net, optimizer, (x, y), steps=steps, batch_size=64, progress=False, **options)
    findings = stats.diagnose(run)
    assert all(f.layer is None or repr(f.layer) in f.message for f in findings)
    return findings


def named(findings):
    return [(finding.kind, finding.layer) for finding in findings]


HEALTHY = {
    "relu, a decaying rate": (mlp("relu"), optax.adamw(optax.cosine_decay_schedule(1e-2, 300)), X),
    "tanh, plain SGD": (mlp("tanh"), optax.sgd(0.02), X),
    "convolution": (
        jaxdl.Sequential([
            L.Conv2D(8, 3), L.BatchNorm(), L.Activation("relu"), L.MaxPool2D(2),
            L.Flatten(), L.Dropout(0.5), L.Output(10),
        ]),
        optax.adam(1e-3),
        X.reshape(-1, 8, 8, 1),
    ),
    "a mostly unused table, an LSTM": (
        jaxdl.Sequential([L.Embedding(20_000, 4), L.LSTM(8), L.Flatten(), L.Output(10)]),
        optax.sgd(0.1, 0.9),
        DIGITS.data[:1280, 24:40].astype("int32"),
    ),
}  # fmt: skip

COSTLY = ("convolution", "a mostly unused table, an LSTM")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in COSTLY)) for name in HEALTHY]
)
def test_a_healthy_run_gets_no_finding(name):
    assert diagnose(*HEALTHY[name], steps=300) == []


def test_negative_biases_kill_units():
    net = mlp("relu")
    params, state = net.init(jax.random.key(0), X)
    params["dense_1"]["bias"] = params["dense_1"]["bias"].at[3:].set(-10)
    findings = diagnose(net, optax.adam(1e-3), params=params, state=state)
    assert named(findings) == [("dead_units", "dense_1")]
    assert "leaky_relu" in findings[0].message


def test_unscaled_inputs_saturate_tanh():
    assert named(diagnose(mlp("tanh"), optax.adam(1e-3), 255 * X)) == [("saturation", "dense_0")]


@pytest.mark.slow
def test_gradients_vanish_in_a_deep_sigmoid_network():
    findings = diagnose(mlp("sigmoid", 9), optax.sgd(0.1))
    assert named(findings) == [("vanishing_gradients", "dense_0")]


@pytest.mark.slow
def test_gradients_explode_from_large_weights():
    net = mlp("leaky_relu", 5, kernel_init=jax.nn.initializers.normal(2.0))
    (finding,) = diagnose(net, optax.adam(1e-3))
    assert finding.kind == "exploding_gradients"
    assert "clip_by_global_norm" in finding.message


def test_the_layers_with_too_high_and_too_low_a_rate_are_told_apart():
    rates = {"dense_0": 1e-7, "dense_1": 1e-3, "output_0": 0.5}
    parts = {name: optax.adam(rate) for name, rate in rates.items()}
    fast, slow = diagnose(mlp("gelu"), optax.partition(parts, {name: name for name in rates}))
    assert named([fast, slow]) == [("update_ratio", "output_0"), ("update_ratio", "dense_0")]
    assert "Lower the learning rate" in fast.message
    assert "Raise the learning rate" in slow.message


LOG_NET = jaxdl.Sequential([L.Activation(jnp.log1p, name="log"), L.Dense(8), L.Output(10)])


@pytest.mark.parametrize(
    ("step", "watch", "layer"), [(3, False, "log"), (14, True, "log"), (19, False, None)]
)
def test_the_first_layer_to_go_non_finite_is_named_or_the_way_to_find_it(step, watch, layer):
    x = X.copy()
    x[64 * step - 1, 0] = -2
    (finding,) = diagnose(LOG_NET, optax.adam(1e-3), x, dies=True, watch=watch, shuffle=False)
    assert (finding.kind, finding.layer, finding.step) == ("non_finite", layer, step)
    assert ("watch_every_step=True" in finding.message) == (layer is None)


def test_a_rising_loss_has_the_steps_between_reports_watched():
    net = jaxdl.Sequential([L.Output(1, loss="mse")])
    schedule = optax.piecewise_constant_schedule(0.01, {12: 1e5})
    finding, *_ = diagnose(net, optax.sgd(schedule), y=Y.astype("float32"), dies=True)
    assert (finding.kind, finding.layer) == ("non_finite", "output_0")
    assert 12 < finding.step < 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("threshold", "advice"), [(None, None), (1e-6, "Send more"), (10.0, "Lower the threshold")]
)
def test_a_residual_grows_under_a_threshold_that_is_far_off(threshold, advice):
    strategy = parallel.ThresholdSharing(threshold=threshold, devices=2)
    findings = diagnose(mlp("relu", 1), optax.adam(1e-3), strategy=strategy)
    assert named(findings) == ([("growing_residual", "dense_0")] if advice else [])
    assert all(advice in finding.message for finding in findings)


def stored(reports, **fields):
    return StoredRun(info=RunInfo(), status="finished", reports=reports, evaluations=[], **fields)


@pytest.mark.parametrize(
    ("kind", "layer"), [("gradients", "b"), ("parameters", "b"), ("updates", "a")]
)
def test_without_bad_outputs_the_source_is_traced_through_the_other_arrays(kind, layer):
    counts = {"a/w": 4, "b/w": 1, "c/w": 0}
    summaries = {path: Summary(shape=(2, 2), non_finite=count) for path, count in counts.items()}
    report = Report(step=3, loss=1.0, **{kind: summaries})
    assert named(stats.diagnose(stored([], first_non_finite=report))) == [("non_finite", layer)]


BAD, GOOD, UNCOUNTED = (Summary(shape=(2, 2), non_finite=count) for count in (4, 0, None))


@pytest.mark.parametrize(
    ("fields", "layer", "words"),
    [
        ({"gradients": {"a/w": BAD, "b/w": BAD}}, "b", "may be in any of these layers"),
        ({"activations": {"a": UNCOUNTED}}, None, "leave their non_finite measure on"),
        ({"activations": {"a": GOOD.replace(sampled=True)}}, "a", "could have been missed"),
    ],
)
def test_a_nan_loss_is_not_blamed_on_the_basis_of_outputs_that_were_not_seen(fields, layer, words):
    report = Report(step=3, loss=np.nan, **fields)
    (finding,) = stats.diagnose(stored([], first_non_finite=report))
    assert finding.layer == layer
    assert words in finding.message


def test_a_sparse_table_is_not_blamed_for_a_later_layers_nan():
    table = L.Embedding(17, 4, sparse=True, name="table")
    net = jaxdl.Sequential([table, L.Activation(jnp.sqrt, name="root"), L.Output(10)])
    findings = diagnose(net, optax.sgd(0.1), Y.astype("int32"), dies=True)
    assert named(findings) == [("non_finite", "root")]

    nodes = [{"path": "table", "layer": "Embedding", "inputs": [], "options": {"sparse": "True"}}]
    run = stored([], first_non_finite=Report(step=1, loss=1.0, parameters={"table/rows": BAD}))
    run = dataclasses.replace(run, info=RunInfo(model={"nodes": nodes}))
    assert named(stats.diagnose(run)) == [("non_finite", "table")]


def test_a_sigmoid_so_saturated_that_it_gives_exact_zeros_is_found():
    y = jax.nn.sigmoid(np.float32([[-500, -500, 500, -500, 500]] * 8))
    config = stats.StatsConfig(activations=stats.Measures.only(zeros=True, units=True))
    outputs = jax.jit(lambda y: stats.summarize({"a": y}, config, kind="activations"))(y)
    nodes = [{"path": "a", "layer": "Dense", "inputs": [], "options": {"activation": "sigmoid"}}]
    run = stored([Report(step=1, loss=1.0, activations=jax.tree.map(float, outputs))])
    (finding,) = stats.diagnose(dataclasses.replace(run, info=RunInfo(model={"nodes": nodes})))
    assert finding.message.startswith("100% of the outputs of 'a'")


def test_a_softmax_and_a_batch_too_small_to_tell_get_no_finding():
    outputs = {
        "softmax": Summary(shape=(64, 10), count=640, mean=0.1, saturated=0.99, dead_units=0),
        "few rows": Summary(shape=(2, 10), count=20, mean=0.3, saturated=0, dead_units=0.8),
    }
    assert stats.diagnose(stored([Report(step=1, loss=1.0, activations=outputs)])) == []
    outputs["softmax"] = dataclasses.replace(outputs["softmax"], mean=0.5)
    findings = stats.diagnose(stored([Report(step=1, loss=1.0, activations=outputs)]))
    assert named(findings) == [("saturation", "softmax")]


def test_a_graph_of_ones_own_tells_which_layers_can_die():
    summary = Summary(shape=(64, 10), count=640, dead_units=0.9)
    nodes = [
        {"path": name, "layer": "Conv", "inputs": [], "options": {"size": [3, 3], "f": name}}
        for name in ("relu", "gelu")
    ]
    run = stored([Report(step=1, loss=1.0, activations={"relu": summary, "gelu": summary})])
    run = dataclasses.replace(run, info=RunInfo(model={"nodes": nodes}))
    assert named(stats.diagnose(run)) == [("dead_units", "relu")]


def test_a_residual_that_never_levels_off_is_found_without_other_figures():
    def run(norm):
        steps = np.arange(100, 3001, 100)
        return stored([Report(step=n, loss=1, sharing={"residual_norm": norm(n)}) for n in steps])

    assert named(stats.diagnose(run(lambda step: step / 100))) == [("growing_residual", None)]
    assert stats.diagnose(run(lambda step: np.tanh(step / 1000))) == []


def test_outputs_that_jax_has_sorted_go_by_their_numbers_and_the_finding_warns_of_that():
    modules = {"Block_10/": BAD, "Block_2/Dense_0/": BAD, "Block_2/": BAD, "Block_1/": GOOD}
    modules |= {"": BAD, "stem/": GOOD}
    outputs = {f"intermediates/{name}__call__/0": found for name, found in modules.items()}
    report = Report(step=1, loss=np.nan, activations=dict(sorted(outputs.items())))
    (finding,) = stats.diagnose(stored([], first_non_finite=report))
    assert finding.layer == "Block_2/Dense_0"
    assert "OrderedDict" in finding.message


def test_a_residual_may_grow_between_exchanges():
    def run(sent):
        figures = {"bytes_sent": sent, "density": 0}
        sharing = ({**figures, "residual_norm": step} for step in range(1, 9))
        return stored([Report(step=s["residual_norm"], loss=1, sharing=s) for s in sharing])

    assert named(stats.diagnose(run(8))) == [("growing_residual", None)]
    assert stats.diagnose(run(0)) == []


@pytest.mark.parametrize(
    ("name", "value", "steps"),
    [("val_loss", np.nan, [20]), ("loss/test", np.inf, [20]), ("val_auc", np.nan, [])],
)
def test_any_loss_that_is_not_finite_is_a_finding_and_no_other_figure_is(name, value, steps):
    rows = {10: {name: 1.0}, 20: {name: value}, 30: {name: value}}
    evaluated = {"reports": [], "evaluations": [row | {"step": n} for n, row in rows.items()]}
    reports = [Report(step=n, loss=1.0, scalars=row) for n, row in rows.items()]
    for fields in (evaluated, {"reports": reports, "evaluations": []}):
        findings = stats.diagnose(StoredRun(info=RunInfo(), status="finished", **fields))
        assert [(f.kind, f.step) for f in findings] == [("non_finite", n) for n in steps]
        assert all(repr(name) in finding.message for finding in findings)
