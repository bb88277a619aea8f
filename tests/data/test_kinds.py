"""Functions, dicts by name and sparse features give what plain arrays give."""

import tracemalloc

import jax
import numpy as np
import optax
import pytest
import scipy.sparse

import jaxdl
from jaxdl import layers as L
from jaxdl import parallel
from tests.helpers import assert_close, assert_identical, normal

NET = jaxdl.Sequential([L.Dense(4, activation="tanh"), L.Output(3)])
X, Y = normal(20, 5) * (normal(20, 5, seed=1) > 0), np.arange(20) % 3
PAIRS = [(X[n : n + 8], Y[n : n + 8]) for n in (0, 8, 16)]


def fit(data, net=NET, **options):
    options = {"batch_size": 8, "progress": False, "shuffle": False, "epochs": 2} | options
    return jaxdl.fit(net, optax.sgd(0.1), data, **options)


@pytest.fixture(scope="module")
def plain():
    return fit((X, Y), validation=(X, Y))


def named(features, labels):
    return [{features: x, labels: y} for x, y in PAIRS]


@pytest.mark.parametrize(
    "data",
    [
        lambda: iter(PAIRS),
        lambda: (batch for batch in named("image", "label")),
        named("x", "y"),
        [{"inputs": x.tolist(), "targets": y.tolist()} for x, y in PAIRS],
        {"features": X, "labels": Y},
        (scipy.sparse.csr_array(X), Y),
        (scipy.sparse.coo_matrix(X), Y),
        [(scipy.sparse.csc_array(x), y) for x, y in PAIRS],
    ],
    ids=["function", "generator", "dicts", "lists", "one dict", "csr", "coo", "sparse batches"],
)
def test_each_kind_trains_validates_and_predicts_alike(plain, data):
    found = fit(data, validation=data)
    assert_close(found.params, plain.params)
    assert found.history["val_loss"] == pytest.approx(plain.history["val_loss"], 1e-5)
    inputs = data[0] if isinstance(data, tuple) else data
    assert_close(
        jaxdl.predict(NET, plain.params, {}, inputs), jaxdl.predict(NET, plain.params, {}, X)
    )


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,), lambda x: {"pixels": x}])
def test_batches_to_predict_need_no_labels(plain, wrap):
    found = jaxdl.predict(NET, plain.params, {}, (wrap(x) for x, _ in PAIRS))
    assert_close(found, jaxdl.predict(NET, plain.params, {}, X))


def test_a_list_of_a_loaders_batches_is_not_one_array(plain):
    found = jaxdl.predict(NET, plain.params, {}, [[X[:10]], [X[10:]]])
    assert_close(found, jaxdl.predict(NET, plain.params, {}, X))


def test_keys_name_inputs_outputs_masks_and_weights():
    nodes = {
        "words": (L.Embedding(5, 3), "ids"),
        "pool": (L.GlobalAvgPool(), "words"),
        "both": (L.Merge(), "pool", "age"),
        "click": (L.Output(3), "both"),
        "spend": (L.Output(1, loss="mse"), "both"),
    }
    net = jaxdl.Graph(["ids", "age"], nodes, ["click", "spend"])
    ids, mask = np.arange(60).reshape(20, 3) % 5, np.arange(3) <= Y[:, None]
    features, labels = {"ids": ids, "age": X}, {"click": Y, "spend": X[:, :1]}
    rest = {"ids_mask": mask, "spend_mask": Y > 0, "weights": Y + 1.0}
    expected = jaxdl.MultiDataSet(
        features, labels, feature_masks={"ids": mask}, label_masks={"spend": Y > 0}, weights=Y + 1.0
    )
    assert_identical(fit(features | labels | rest, net).params, fit(expected, net).params)
    with pytest.raises(ValueError, match=r"none is the input 'age'.*'aeg'"):
        fit({"ids": ids, "aeg": X} | labels, net)
    with pytest.warns(UserWarning, match="Nothing reads the batch's 'mask'"):
        fit(features | labels | {"mask": mask}, net, steps=1)


def test_a_trainer_takes_them_too():
    trainer, found = jaxdl.Trainer(NET, optax.sgd(0.1)), []
    for batch in ((X, Y), {"x": X, "label": Y}, (scipy.sparse.csr_array(X), Y)):
        found.append(trainer.step(trainer.init(jax.random.key(0), batch), batch)[1].loss)
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([{"a": X, "b": X, "label": Y}], "any of 'a', 'b' could be the input"),
        ([{"x": X, "kind": Y}], "none holds the labels"),
        ([{"text": ["a", "b"], "label": [0, 1]}], "no array of numbers under 'text'"),
        (({"x": x, "y": y} for x, y in zip(X, Y, strict=True)), "batch it first"),
        (lambda: (X, Y), "must return an iterator of batches"),
        (lambda batches=iter(PAIRS): batches, "the same iterator again"),  # noqa: B008
        (lambda: (x for x, _ in PAIRS), "needs labels"),
    ],
)
def test_what_cannot_be_read_is_refused_by_its_cause(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(data, epochs=None)


@pytest.mark.parametrize(
    "data", [lambda: iter(named("x", "y")), (scipy.sparse.csr_array(X), Y)], ids=["dicts", "sparse"]
)
def test_they_resume_exactly_on_several_devices(data, tmp_path):
    options = {"strategy": parallel.AllReduce(), "shuffle": True}
    fit(data, steps=4, checkpoint_dir=tmp_path, **options)
    assert_identical(
        fit(data, checkpoint_dir=tmp_path, **options).params, fit(data, **options).params
    )


def test_sparse_features_are_never_dense_all_at_once():
    rows, columns = 4000, 5000  # 80 MB when dense
    x = scipy.sparse.eye_array(rows, columns, dtype="f4", format="csr")
    data, net = (x, np.arange(rows) % 3), jaxdl.Sequential([L.Output(3)])
    tracemalloc.start()
    fit(data, net, epochs=1, batch_size=32, validation=data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows * columns * 4 * 0.7
