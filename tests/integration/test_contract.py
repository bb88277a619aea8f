"""The calls that programs are written against, spelt as they spell them, in one small story.

A shop learns who clicks from a table, checks its model, trains it, watches it and serves it.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pyarrow as pa
import pytest
from scipy import special

import jaxdl
from jaxdl import gradcheck, parallel, stats
from jaxdl import layers as L
from jaxdl.data import Index, OneHot, Standardize, Vectorizer
from tests.helpers import assert_close, assert_identical, normal

KEY, ROWS, USERS, L2 = jax.random.key(0), 40, 5, 1e-4
TABLE = pa.table(
    {
        "userid": [f"user {row % USERS}" for row in range(ROWS)],
        "weekday": np.arange(ROWS) % 3,
        "hour": np.arange(ROWS) % 2,
        "price": 10 + normal(ROWS),
        "click": (np.arange(ROWS) % USERS < 2).astype(int),
    }
)


@dataclasses.dataclass(frozen=True)
class Gain(L.Layer):
    """Counts the real rows that it trains on, and charges for its weight and for its output."""

    def init(self, key, x):
        return {"gain": jnp.full((1, x.shape[-1]), 2.0)}, {"rows": jnp.zeros(())}

    def apply(self, params, state, ctx, x):
        y = x * params["gain"].astype(ctx.dtype)
        seen = {"rows": state["rows"] + ctx.row_mask.sum()} if ctx.train else None
        return L.Result(y, state=seen, mask=ctx.masks[0], loss=y.sum(1))

    def penalty(self, params):
        return params["gain"].sum()


@pytest.fixture(scope="module")
def vec():
    return Vectorizer(
        inputs={
            "ip": Index("userid"),
            "other": [OneHot("weekday"), OneHot("hour"), Standardize("price")],
        },
        labels={"click": "click"},
    ).fit(TABLE)


@pytest.fixture(scope="module")
def data(vec):
    return vec.transform(TABLE)


@pytest.fixture(scope="module")
def net(vec):
    return jaxdl.Graph(
        inputs=["ip", "other"],
        nodes={
            "embed": (L.Embedding(vec.size("ip"), 2), "ip"),
            "merge": (L.Merge(), "embed", "other"),
            "hidden": (L.Dense(4, activation="leaky_relu", l2=L2), "merge"),
            "click": (L.Output(1, loss="binary_cross_entropy"), "hidden"),
        },
        outputs=["click"],
    )


@pytest.fixture(scope="module")
def variables(net, data):
    return jax.jit(net.init)(KEY, data.features)


def test_a_table_becomes_named_arrays(vec, data):
    assert isinstance(data, jaxdl.MultiDataSet)
    assert (set(data.features), set(data.labels)) == ({"ip", "other"}, {"click"})
    assert vec.size("ip") == USERS + 1


def test_the_network_computes_what_its_params_say(net, variables, data):
    params, state = variables
    ip, other = data.features["ip"], data.features["other"]
    p = jax.device_get(params)
    z = np.hstack([p["embed"]["embedding"][ip], other]) @ p["hidden"]["kernel"]
    hidden = np.where(z > 0, z, z / 100)
    logits = hidden @ p["click"]["kernel"]
    clicks, weights, known = TABLE["click"].to_numpy(), np.arange(ROWS) + 1.0, ip != 1
    losses = np.logaddexp(0, logits[:, 0]) - clicks * logits[:, 0]
    expected = np.average(losses, weights=weights * known)
    expected += L2 / 2 * (p["hidden"]["kernel"] ** 2).sum()

    batch = jaxdl.MultiDataSet(
        [ip, other], clicks, feature_masks=None, label_masks=known, weights=weights, row_mask=None
    )

    @jax.jit
    def calls(params, batch):
        options = {"key": None, "axis_name": None}
        return (
            net.apply(params, state, [ip, other], train=False, masks=None, **options),
            net.loss(params, state, batch, train=True, **options),
            net.forward(params, state, {"other": other, "ip": ip}, masks={"ip": known}),
        )

    applied, scored, record = calls(params, batch)
    assert_close((applied, scored), ((logits, {}), (expected, {})))
    assert_close((record.outputs[known], record.state), (logits[known], {}))
    assert_close(record.activations["hidden"][known], hidden[known])
    assert_identical(record.masks["click"], known)


def test_an_image_network_is_sized_from_a_shape():
    cnn = jaxdl.Sequential(
        [
            L.Conv2D(32, 3, stride=1, padding="SAME", groups=1, use_bias=False),
            L.BatchNorm(),
            L.Activation("relu"),
            L.MaxPool2D(2),
            L.Flatten(),
            L.Dense(128, activation="relu"),
            L.Dropout(0.3),
            L.Output(10, loss="cross_entropy"),
        ],
        compute_dtype=jnp.bfloat16,
    )
    images = jax.ShapeDtypeStruct((2, 8, 8, 1), np.float32)
    params, state = jax.eval_shape(lambda: cnn.init(KEY, images))
    assert jax.tree.map(lambda leaf: leaf.shape, params) == {
        "conv2d_0": {"kernel": (3, 3, 1, 32)},
        "batch_norm_0": {"scale": (32,), "bias": (32,)},
        "dense_0": {"kernel": (4 * 4 * 32, 128), "bias": (128,)},
        "output_0": {"kernel": (128, 10), "bias": (10,)},
    }
    assert {leaf.dtype for leaf in jax.tree.leaves((params, state))} == {np.dtype("float32")}
    assert cnn.freeze("conv*", "*norm*").frozen_paths == ("conv2d_0", "batch_norm_0")


def test_its_gradients_are_checked(net, variables, data):
    report = gradcheck.check_gradients(
        net,
        *variables,
        data[:4],
        key=None,
        epsilon=1e-6,
        max_rel_error=1e-5,
        min_abs_error=1e-8,
        verbose=False,
        exit_on_first_error=False,
        max_per_param=None,
        exclude_params=("embed/*", "*/bias", "hidden/kernel"),
    )
    assert (bool(report), report.checked, report.kinks) == (True, 4, 0)

    # Half of this product is hidden from autodiff.
    report = gradcheck.check_function(
        lambda p: (p["w"] * jax.lax.stop_gradient(p["w"])).sum(), {"w": np.float32([[0, 3]])}
    )
    failure = report.failures[0]
    assert (bool(report), failure.path, failure.index) == (False, "w", (0, 1))
    assert (failure.analytic, failure.numeric) == pytest.approx((3, 6))


def test_it_is_trained_watched_saved_and_served(vec, net, variables, data, tmp_path):
    config = stats.StatsConfig(reporting_frequency=10, activations=False, gradients=False)
    result = jaxdl.fit(
        net,
        optax.adam(0.1),
        data,
        epochs=10,
        steps=None,
        batch_size=16,
        seed=0,
        params=variables[0],
        state=variables[1],
        validation=None,
        listeners=[stats.StatsListener(tmp_path / "stats", config)],
        strategy=None,
        loss_fn=None,
        augment=None,
        checkpoint_dir=None,
        progress=True,
    )
    losses = result.history.steps["loss"]
    reported = {report.step: report.loss for report in stats.read(tmp_path / "stats")}
    assert [reported[step] for step in (10, 20, 30)] == pytest.approx(losses[9::10])

    found = jaxdl.evaluate(net, result.params, result.state, data)
    assert (found["accuracy"], found["auc"]) == (1, 1)
    assert found["loss"] < losses[0] / 2

    jaxdl.save(tmp_path / "model", net, result.params, result.state, vectorizer=vec)
    model = jaxdl.load(tmp_path / "model", custom=None)
    assert (model.net, model.vectorizer.size("ip")) == (net, USERS + 1)
    assert_identical((model.params, model.state), (result.params, result.state))
    predicted = jaxdl.predict(net, result.params, result.state, data.features)
    assert_close(predicted, special.expit(jax.jit(net.apply)(result.params, {}, data.features)[0]))
    assert_identical(model.predict(TABLE.drop_columns("click")), predicted)
    assert_identical(model.predict(data.features), predicted)


def test_a_loop_of_ones_own_on_all_devices(net, variables, data):
    params, state = variables
    trainer = jaxdl.Trainer(net, optax.sgd(0.5), strategy=parallel.AllReduce(), loss_fn=None)
    ts = trainer.init(KEY, data, params=params, state=state)
    ts, info = trainer.step(ts, data)

    loss, grads = jax.jit(jax.value_and_grad(lambda p: net.loss(p, state, data)[0]))(params)
    stepped = jax.tree.map(lambda p, g: np.asarray(p) - 0.5 * np.asarray(g), params, grads)
    assert_close((info.loss, trainer.variables(ts)), (loss, (stepped, state)))
    assert info.bytes_sent == sum(leaf.nbytes for leaf in jax.tree.leaves(params))


def test_a_layer_of_ones_own_is_shared_and_found_by_name(tmp_path):
    nodes = {
        "once": (Gain(), "x"),
        "twice": (L.Shared("once"), "once"),
        "out": (L.Loss(lambda outputs, labels: outputs[:, 0] - labels), "twice"),
    }
    net = jaxdl.Graph(inputs=["x"], nodes=nodes, outputs=["out"])
    batch = jaxdl.MultiDataSet([[1.0], [3.0], [np.nan]], [1, 1, 1], row_mask=[True, True, False])
    params, state = net.init(KEY, batch.features)
    loss, state = jax.jit(net.loss)(params, state, batch)
    assert loss == (8 - 1) + (4 + 8) + 2  # the output, the layer's two terms, and one penalty
    assert state == {"once": {"rows": 4}}

    jaxdl.save(tmp_path, net.cut("twice"), params, state)
    model = jaxdl.load(tmp_path, custom={"Gain": Gain})
    assert model.predict(np.float32([[5]])).tolist() == [[20]]
