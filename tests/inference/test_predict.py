import jax
import numpy as np
import pytest
from scipy import special

import jaxdl
from jaxdl import layers as L
from tests.helpers import assert_close, normal

X = normal(10, 3)


def test_rows_in_order_as_probabilities_rates_or_as_they_are():
    heads = {
        "classes": "cross_entropy",
        "yes": "binary_cross_entropy",
        "count": "poisson",
        "real": "mse",
    }
    net = jaxdl.Graph(
        ["x"], {name: (L.Loss(loss), "x") for name, loss in heads.items()}, list(heads)
    )
    found = jaxdl.predict(net, {}, {}, X, batch_size=4)
    assert all(type(array) is np.ndarray for array in found.values())
    assert_close(
        found,
        {"classes": special.softmax(X, 1), "yes": special.expit(X), "count": np.exp(X), "real": X},
    )


@pytest.mark.parametrize("strategy", [None, jaxdl.parallel.AllReduce()])
def test_one_compile_serves_any_number_of_rows(strategy):
    traces = []
    net = jaxdl.Sequential([L.Lambda(lambda x: traces.append(x.shape) or 2 * x)])
    for rows in (10, 1, 8, 3):
        assert_close(
            jaxdl.predict(net, {}, {}, X[:rows], batch_size=8, strategy=strategy), 2 * X[:rows]
        )
    assert len(traces) == 1


def test_batches_masks_and_no_rows():
    net = jaxdl.Sequential([L.GlobalAvgPool()])
    data = jaxdl.MultiDataSet(X[..., None], feature_masks=np.arange(3) < np.full((10, 1), 2))
    expected = X[:, :2].mean(1, keepdims=True)
    assert_close(jaxdl.predict(net, {}, {}, data.features, masks=data.feature_masks), expected)
    assert_close(jaxdl.predict(net, {}, {}, data.batches(4)), expected)
    assert jaxdl.predict(net, {}, {}, data[:0]).shape == (0, 1)


def test_what_cannot_be_one_array_of_rows_is_refused():
    net = jaxdl.Sequential([L.Scale(2)])
    ragged = [jaxdl.MultiDataSet(np.ones((2, steps, 1))) for steps in (3, 4)]
    with pytest.raises(ValueError, match=r"'scale_0' has rows of shape \(3, 1\), \(4, 1\)"):
        jaxdl.predict(net, {}, {}, ragged)
    with pytest.raises(ValueError, match="batch_size must be a positive int"):
        jaxdl.predict(net, {}, {}, X, batch_size=None)
    stacked = jaxdl.Graph(["a", "b"], {"both": (L.Stack(), "a", "b")}, ["both"])
    for serve in (jaxdl.predict, jaxdl.export):
        with pytest.raises(ValueError, match=r"'both' has \d+ rows.*Unstack"):
            serve(stacked, {}, {}, [X, X])


def test_large_rows_are_not_padded_to_a_full_batch():
    shapes = []
    net = jaxdl.Sequential([L.Lambda(lambda x: shapes.append(x.shape) or x[:, :1])])
    assert len(jaxdl.predict(net, {}, {}, np.zeros((3, 100_000), "f4"))) == 3
    assert shapes == [(4, 100_000)]


def test_bfloat16_networks_predict_in_float32():
    net = jaxdl.Sequential([L.Output(3)], compute_dtype="bfloat16")
    found = jaxdl.predict(net, *net.init(jax.random.key(0), X), X)
    assert found.dtype == np.float32
    assert_close(found.sum(1), np.ones(10))


@pytest.mark.parametrize("strategy", [None, jaxdl.parallel.AllReduce(devices=2)])
def test_a_row_is_not_padded_to_a_full_batch_if_the_networks_insides_are_large(strategy):
    ran = []

    def square_inside(x):
        jax.debug.callback(lambda x: ran.append(len(x)), x)
        return (x[:, None] * x[:, :, None]).sum(1)

    net, x = jaxdl.Sequential([L.Lambda(square_inside)]), normal(1, 300)
    assert_close(jaxdl.predict(net, {}, {}, x, strategy=strategy), x * x.sum(), 1e-4)
    jax.effects_barrier()
    assert set(ran) == {1}


def tagger():
    nodes = {
        "words": (L.Embedding(5, 3), "ids"),
        "mean": (L.GlobalAvgPool(), "words"),
        "both": (L.Merge(), "mean", "x"),
        "norm": (L.BatchNorm(), "both"),
        "z": (L.Output(2), "norm"),
        "a": (L.Output(1, loss="mse"), "norm"),
    }
    net = jaxdl.Graph(["ids", "x"], nodes, ["z", "a"])
    inputs = {"ids": np.arange(120).reshape(40, 3) % 5, "x": normal(40, 2)}
    return jaxdl.Model(net, *net.init(jax.random.key(0), inputs)), inputs


def test_a_few_rows_get_what_many_do_from_four_programs(caplog):
    model, inputs = tagger()
    data = jaxdl.MultiDataSet(inputs, feature_masks={"ids": inputs["ids"] != 1})
    with jax.log_compiles():
        found = [model.predict(data[:rows]) for rows in range(1, 41)]
    assert sum(record.getMessage().startswith("Compiling") for record in caplog.records) == 4
    for some in found:
        assert list(some) == ["z", "a"]
        assert some["z"].flags.writeable
        assert_close(some, {name: y[: len(some["z"])] for name, y in found[-1].items()}, floor=1)


def test_a_few_rows_are_checked_each_time_and_follow_the_params():
    model, inputs = tagger()
    ids, x = inputs["ids"][:2], inputs["x"][:2]
    before = model.predict([ids, x])["a"]
    with pytest.raises(ValueError, match="holds 5 in row 0"):
        model.predict([ids + 3, x])
    with pytest.raises(ValueError, match="rows"):
        model.predict([ids, x[:1]])
    model.params["a"]["bias"] += 1
    assert_close(model.predict([ids, x])["a"], before + 1)


@pytest.mark.parametrize("convert", [np.asarray, jax.numpy.asarray])
@pytest.mark.parametrize("side", [6, 40])
def test_an_error_shows_the_shape_that_was_given_and_not_the_padded_one(side, convert):
    net, image = jaxdl.Sequential([L.MaxPool2D(2)]), normal(side, side, 3)
    with pytest.raises(ValueError, match=rf"got shape \({side}, {side}, 3\).*x\[None\]"):
        jaxdl.predict(net, {}, {}, convert(image))
    assert jaxdl.predict(net, {}, {}, image[None]).shape == (1, side // 2, side // 2, 3)


@pytest.mark.parametrize("rows", [5, 6, 99])
def test_many_plain_rows_come_back_once_each_and_in_order(rows):
    net = jaxdl.Sequential([L.Scale(2.0)])
    x = np.arange(rows * 2, dtype=np.float32).reshape(rows, 2)
    params, state = net.init(jax.random.key(0), x)
    np.testing.assert_array_equal(jaxdl.predict(net, params, state, x, batch_size=3), 2 * x)


@pytest.mark.parametrize(("width", "rows_per_call"), [(2, 48), (30_000, 3)])
def test_only_small_batches_share_a_call(width, rows_per_call, caplog):
    net, x = jaxdl.Sequential([L.Scale(2.0)]), normal(100, width)
    with jax.log_compiles():
        np.testing.assert_array_equal(jaxdl.predict(net, {}, {}, x, batch_size=3), 2 * x)
    assert f"float32[{rows_per_call},{width}]" in caplog.text
