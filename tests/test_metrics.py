"""Choosing metrics, adding one's own, and columns or classes that have nothing to score."""

import tracemalloc

import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

import jaxdl
from jaxdl import layers as L
from jaxdl.metrics import Dice, IoU, Metric, Perplexity
from tests.helpers import normal

SCORES = np.array([[0.9, 0.2], [0.4, 0.7], [0.6, 0.1], [0.3, 0.5]])


def evaluate(loss, outputs, labels, **options):
    data = labels if isinstance(labels, jaxdl.MultiDataSet) else (outputs, labels)
    return jaxdl.evaluate(jaxdl.Sequential([L.Loss(loss)]), {}, {}, data, **options)


def binary(scores, labels):
    return evaluate("binary_cross_entropy", scores, np.transpose(labels))


def test_a_unit_with_one_class_is_left_out_of_the_aucs():
    first = [1, 1, 0, 0]
    found = binary(SCORES, [first, [0] * 4])
    assert found["auc"] == pytest.approx(sk.roc_auc_score(first, SCORES[:, 0]))
    assert found["pr_auc"] == pytest.approx(sk.average_precision_score(first, SCORES[:, 0]))
    assert np.isnan(binary(SCORES, [[1] * 4, [0] * 4])["auc"])


def test_scores_of_nan_do_not_pass_for_good_ones():
    assert np.isnan(binary(SCORES * [1, np.nan], [[1, 1, 0, 0]] * 2)["auc"])
    found = evaluate("cross_entropy", np.full((2, 3), np.nan), [1, 2], top_k=2)
    assert found["top_2_accuracy"] == 0


def pixels(classes, seed=0):
    rng = np.random.default_rng(seed)
    return normal(9, 5, 4, classes, seed=seed), rng.integers(0, max(classes, 2), (9, 5, 4))


@pytest.mark.parametrize("loss", ["cross_entropy", jaxdl.losses.Dice(), lambda y, t: y.sum(-1)])
def test_dice_and_iou_of_masked_pixels(loss):
    logits, labels = pixels(4)
    mask = normal(9, 5, 4, seed=1) > 0
    chosen = [IoU(), Perplexity(), {"dice": Dice(classes=range(1, 4))}]
    data = jaxdl.MultiDataSet(logits, labels, label_masks=mask)
    found = evaluate(loss, None, data, metrics=chosen, batch_size=4)
    true, said = labels[mask], logits.argmax(-1)[mask]
    assert list(found) == ["loss", "iou", "perplexity", "dice"]
    assert found["iou"] == pytest.approx(sk.jaccard_score(true, said, average="macro"))
    assert found["dice"] == pytest.approx(
        sk.f1_score(true, said, labels=[1, 2, 3], average="macro")
    )
    log_loss = sk.log_loss(true, scipy.special.softmax(logits[mask].astype(float), -1))
    assert found["perplexity"] == pytest.approx(np.exp(log_loss))


@pytest.mark.parametrize(("loss", "units"), [("binary_cross_entropy", 1), ("cross_entropy", 2)])
def test_a_threshold(loss, units):
    logits, labels = pixels(units)
    p = scipy.special.expit(logits[..., -1] - logits[..., 0] * (units == 2)).ravel()
    found = evaluate(loss, logits, labels, threshold=0.3, metrics={"strict": Dice(threshold=0.7)})
    true = labels.ravel()
    np.testing.assert_equal(found["confusion_matrix"], sk.confusion_matrix(true, p > 0.3))
    assert found["accuracy"] == pytest.approx(sk.accuracy_score(true, p > 0.3))
    assert found["recall"] == pytest.approx(sk.recall_score(true, p > 0.3))
    assert found["strict"] == pytest.approx(sk.f1_score(true, p > 0.7))


@settings(max_examples=6)
@given(st.integers(0, 999), st.booleans())
def test_curves_with_ties_are_scikit_learns(seed, weighted):
    rng = np.random.default_rng(seed)
    logits, labels = rng.integers(-9, 9, (64, 1)).astype("f4") / 4 + 0.01, np.arange(64) % 2
    weights = np.r_[np.ones(16), rng.integers(1, 4, 48)].astype("i4") if weighted else None
    names = ["roc_curve", "pr_curve", "calibration_curve"]
    data = jaxdl.MultiDataSet(logits, labels, weights=weights)
    found = evaluate("binary_cross_entropy", None, data, metrics=names, batch_size=16)
    true, p = (
        np.repeat(a, weights if weighted else 1) for a in (labels, scipy.special.expit(logits))
    )
    precision, recall, _ = sk.precision_recall_curve(true, p)
    expected = [
        sk.roc_curve(true, p, drop_intermediate=False)[:2],
        (recall[-2::-1], precision[-2::-1]),
        calibration_curve(true, p, n_bins=10)[::-1],
    ]
    for name, points in zip(names, expected, strict=True):
        np.testing.assert_allclose((found[name].x, found[name].y), points, 1e-5, err_msg=name)
    assert found.scalars().keys() == {"loss"}


@pytest.mark.parametrize("weighted", [False, True])
def test_the_default_keeps_under_24_bytes_a_score(weighted):
    logits = normal(256, 64, 64, 1)
    weights = np.arange(256, dtype="f4") + 1 if weighted else None
    data = jaxdl.MultiDataSet(logits, logits > 2, weights=weights)
    evaluate("binary_cross_entropy", None, data[:8], batch_size=4)
    tracemalloc.start()
    found = evaluate("binary_cross_entropy", None, data, batch_size=4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found["auc"] == 1
    assert peak < 24 * logits.size


class MedianError(Metric):
    def summarize(self, predictions, labels, weights):
        return abs(predictions - labels)[weights > 0]

    def merge(self, first, second):
        return np.concatenate([first, second])

    def result(self, summary):
        return np.median(summary)


def test_metrics_of_ones_own_add_to_the_usual_ones():
    x, y, weights = normal(21, 1), normal(21, seed=1), np.arange(21, dtype="f4")
    data = jaxdl.MultiDataSet(x, y, weights=weights)
    mine = {"median": MedianError(), "over": lambda p, y: p > y}
    found = evaluate("mse", None, data, metrics=mine, batch_size=8)
    assert list(found) == ["loss", "mse", "mae", "r2", "median", "over"]
    assert found["median"] == pytest.approx(np.median(abs(x[1:, 0] - y[1:])))
    assert found["over"] == pytest.approx(np.average(x[:, 0] > y, weights=weights))


@pytest.mark.parametrize("last", [[], [L.Activation("sigmoid")]])
def test_a_network_with_only_a_loss_fn_has_the_metrics_that_it_names(last):
    net, x, y = (
        jaxdl.Sequential([L.Activation("identity"), *last]),
        normal(20, 1),
        np.arange(20) % 2,
    )
    options = {"loss_fn": lambda p, s, b, **_: (1.0, s), "metrics": ["accuracy", "log_loss"]}
    found = jaxdl.evaluate(net, {}, {}, (x, y), **options)
    assert found["accuracy"] == pytest.approx(sk.accuracy_score(y, x > 0))
    assert found["log_loss"] == pytest.approx(sk.log_loss(y, scipy.special.expit(x)), 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": ["acuracy"]}, "mean 'accuracy'"),
        ({"metrics": ["mse"]}, "fits no output.*gives classes"),
        ({"metrics": ["other/f1"]}, "fits no output"),
        ({"metrics": [lambda p, y: p]}, "Name the metric"),
        ({"metrics": {"a": Dice}}, "pass an instance"),
        ({"metrics": {"loss": Dice()}}, "cannot be named"),
        ({"metrics": [Dice(), Dice(classes=[1])]}, "Two metrics"),
        ({"metrics": Dice(classes=[3])}, "has 3 units"),
        ({"metrics": {"a": lambda p, y: p.mean()}}, "'a': it must give one value per entry"),
        ({"threshold": 0.2}, "which no output here does"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        evaluate("cross_entropy", *pixels(3), **options)
