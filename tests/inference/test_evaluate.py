import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk

import jaxdl
from jaxdl import layers as L
from jaxdl import metrics
from tests.helpers import normal

pytestmark = pytest.mark.filterwarnings("ignore:::sklearn")
NETS = {name: jaxdl.Sequential([L.Loss(name)]) for name in jaxdl.losses.BY_NAME}
SEEDS = st.integers(0, 10**6)


def scored(loss, outputs, labels, rng, **options):
    """Our evaluation with weights and a mask, and the unmasked labels, predictions and weights."""
    weights, real = rng.random(len(labels)).astype("f4"), np.arange(len(labels)) % 7 != 6
    spoilt = labels.astype(float)
    spoilt[~real] = np.nan
    data = jaxdl.MultiDataSet(outputs, spoilt, weights=weights, label_masks=real)
    found = jaxdl.evaluate(NETS[loss], {}, {}, data, batch_size=16, **options)
    predictions = jaxdl.predict(NETS[loss], {}, {}, outputs, batch_size=16)
    return found, labels[real], predictions[real], {"sample_weight": weights[real].astype(float)}


def agree(found, expected):
    assert set(found) == {"loss", *expected}
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-6, atol=1e-6, err_msg=name)


def decisions(true, predicted, average, weight):
    scores = sk.precision_recall_fscore_support(
        true, predicted, average=average, zero_division=0, **weight
    )
    return dict(zip(("precision", "recall", "f1"), scores, strict=False))


@settings(max_examples=10)
@given(SEEDS, st.sampled_from([2, 4]), st.booleans())
def test_classes_with_ties(seed, classes, one_hot):
    rng = np.random.default_rng(seed)
    logits, labels = rng.integers(0, 3, (50, classes)).astype("f4"), np.arange(50) % classes
    given_labels = np.eye(classes)[labels] if one_hot else labels
    found, true, p, weight = scored("cross_entropy", logits, given_labels, rng, top_k=2)
    true = true.argmax(1) if one_hot else true
    columns = slice(1, 2) if classes == 2 else slice(None)
    positive = np.eye(classes)[true][:, columns]
    top = {"top_2_accuracy": sk.top_k_accuracy_score(true, p, k=2, **weight)} if classes > 2 else {}
    expected = {
        "accuracy": sk.accuracy_score(true, p.argmax(1), **weight),
        **decisions(true, p.argmax(1), "macro" if classes > 2 else "binary", weight),
        "auc": sk.roc_auc_score(positive, p[:, columns], **weight),
        "pr_auc": sk.average_precision_score(positive, p[:, columns], **weight),
        "log_loss": sk.log_loss(true, p.astype(float), **weight),
        "confusion_matrix": sk.confusion_matrix(true, p.argmax(1), **weight),
    }
    agree(found, expected | top)
    assert found["loss"] == pytest.approx(expected["log_loss"], abs=1e-6)


@settings(max_examples=10)
@given(SEEDS, st.sampled_from([1, 3]))
def test_yes_or_no_with_ties(seed, units):
    rng = np.random.default_rng(seed)
    logits, labels = rng.integers(-2, 3, (50, units)).astype("f4"), rng.integers(0, 2, (50, units))
    found, true, p, weight = scored("binary_cross_entropy", logits, labels, rng)
    cells = {"sample_weight": np.repeat(weight["sample_weight"], units)}
    expected = {
        "accuracy": sk.accuracy_score(true.ravel(), p.ravel() > 0.5, **cells),
        **decisions(true, p > 0.5, "macro" if units > 1 else "binary", weight),
        "auc": sk.roc_auc_score(true, p, **weight),
        "pr_auc": sk.average_precision_score(true, p, **weight),
        "log_loss": sk.log_loss(true.ravel(), p.ravel().astype(float), **cells),
        "confusion_matrix": sk.confusion_matrix(true.ravel(), p.ravel() > 0.5, **cells),
    }
    agree(found, expected)


@settings(max_examples=10)
@given(SEEDS, st.sampled_from([0, 1e6]))
def test_regression_also_far_from_zero(seed, offset):
    rng = np.random.default_rng(seed)
    labels = (offset + rng.normal(size=(50, 3)) * [1, 5, 0]).astype("f4")
    found, true, p, weight = scored(
        "huber", labels + rng.normal(size=(50, 3)).astype("f4"), labels, rng
    )
    true, p = true.astype(float) - offset, p.astype(float) - offset
    functions = {"mse": sk.mean_squared_error, "mae": sk.mean_absolute_error, "r2": sk.r2_score}
    agree(found, {name: f(true, p, **weight) for name, f in functions.items()})


def test_a_class_that_is_never_predicted_is_not_dropped_from_the_average():
    found = jaxdl.evaluate(NETS["cross_entropy"], {}, {}, (np.eye(4)[[0, 1, 1]], [0, 1, 2]))
    assert found["precision"] == pytest.approx((1 + 0.5 + 0) / 3)


def test_one_class_only_has_no_auc_and_too_many_scores_are_not_kept(monkeypatch):
    data = normal(20, 1), np.ones(20)
    assert np.isnan(jaxdl.evaluate(NETS["hinge"], {}, {}, data)["auc"])
    monkeypatch.setattr(metrics.curves, "MAX_AUC_SCORES", 10)
    with pytest.raises(KeyError, match="'auc' was not computed"):
        jaxdl.evaluate(NETS["hinge"], {}, {}, data, batch_size=8)["auc"]


@pytest.mark.parametrize("strategy", [None, jaxdl.parallel.AllReduce()])
def test_several_outputs_over_time_add_up_to_the_networks_loss(strategy):
    nodes = {
        "tag": (L.Output(3, l2=0.1), "x"),
        "pool": (L.GlobalAvgPool(), "x"),
        "size": (L.Output(1, loss="mse", loss_weight=2.0), "pool"),
    }
    net = jaxdl.Graph(["x"], nodes, ["tag", "size"])
    lengths = np.arange(11) % 4 + 1
    labels = {"tag": [np.arange(n) % 3 for n in lengths], "size": lengths}
    data = jaxdl.MultiDataSet.from_sequences([normal(n, 2) for n in lengths], labels)
    variables = net.init(jax.random.key(0), data)
    found = jaxdl.evaluate(net, *variables, data, batch_size=3, strategy=strategy)
    assert found["loss"] == pytest.approx(float(net.loss(*variables, data, train=False)[0]), 1e-6)
    assert found["tag"]["confusion_matrix"].sum() == lengths.sum()
    assert found["size/mse"] == pytest.approx(found["size"]["loss"], 1e-6)
    assert "tag/accuracy" in str(found)
    assert "tag: true \\ predicted" in str(found)


def test_nothing_unmasked():
    with pytest.raises(ValueError, match="nothing to evaluate"):
        jaxdl.evaluate(NETS["mse"], {}, {}, jaxdl.MultiDataSet([[1.0]], [1.0], label_masks=[0]))


def test_an_ignored_class_stays_out_of_the_averages():
    net = jaxdl.Sequential([L.Loss(jaxdl.losses.CrossEntropy(ignore=0))])
    data = np.eye(3, dtype="f4")[[0, 1, 2, 2, 1]], np.array([1, 1, 2, 2, 0])
    found = jaxdl.evaluate(net, {}, {}, data, metrics=["recall", "iou"])
    assert found["recall"] == found["iou"] == (1 / 2 + 1) / 2


def test_one_unit_has_class_1_and_a_threshold_that_is_a_probability():
    net = jaxdl.Sequential([L.Loss("binary_cross_entropy")])
    data = np.float32([[1], [1], [-1], [-1]]), np.array([1, 0, 0, 0])
    found = jaxdl.evaluate(net, {}, {}, data, metrics=jaxdl.metrics.Dice(classes=[1]))
    assert found["dice"] == pytest.approx(2 / 3)
    with pytest.raises(ValueError, match="class 1 alone"):
        jaxdl.evaluate(net, {}, {}, data, metrics=jaxdl.metrics.Dice(classes=[0]))
    with pytest.raises(ValueError, match="from 0 to 1, got 30"):
        jaxdl.evaluate(net, {}, {}, data, threshold=30)


def test_large_masks_are_scored_a_few_at_a_time():
    seen = []

    def right(predictions, labels):
        seen.append(len(labels))
        return (predictions > 0.5) == labels

    x = np.ones((20, 256, 256, 1), "f4")
    net = jaxdl.Sequential([L.Loss("binary_cross_entropy")])
    assert jaxdl.evaluate(net, {}, {}, (x, x > 0), metrics=[right])["right"] == 1
    assert seen == [8, 8, 8]
