"""Class weights, ignored labels, masks of pixels and the Dice loss."""

import jax
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import jaxdl
from jaxdl import MultiDataSet, losses, parallel
from jaxdl import layers as L
from tests.helpers import assert_close, normal

LOGITS, CLASSES = normal(5, 4, 3, 3), np.arange(60).reshape(5, 4, 3) % 7 % 3
KNOWN, PIXEL_WEIGHTS = normal(5, 4, 3, seed=1) > -0.5, abs(normal(5, 4, 3, seed=2))
KNOWN[1] = False
WITH_255 = np.where(KNOWN, CLASSES, 255).astype(np.uint8)


def loss_and_gradient(loss, data):
    net = jaxdl.Sequential([L.Loss(loss)])
    of = jax.value_and_grad(lambda x, data: net.loss({}, {}, data.replace(features=x))[0])
    return jax.jit(of)(data.features, data)


@pytest.mark.parametrize("one_hot", [False, True])
def test_class_weights_multiply_and_stay_out_of_the_denominator(one_hot):
    each = -np.take_along_axis(special.log_softmax(LOGITS, -1), CLASSES[..., None], -1)[..., 0]
    labels = np.eye(3, dtype=np.float32)[CLASSES] if one_hot else CLASSES
    data = MultiDataSet(LOGITS, labels, label_masks=KNOWN, weights=PIXEL_WEIGHTS)
    found, _ = loss_and_gradient(losses.CrossEntropy(class_weights=np.array([1, 0, 5])), data)
    factors = np.array([1, 0, 5])[CLASSES]
    assert_close(found, np.average((factors * each)[KNOWN], weights=PIXEL_WEIGHTS[KNOWN]))


@pytest.mark.parametrize("weight", [3, [1, 0.5, 4]])
def test_a_positive_weight_is_pytorchs(weight):
    torch = pytest.importorskip("torch")
    targets = special.expit(normal(5, 4, 3, 3, seed=3))
    expected = torch.nn.functional.binary_cross_entropy_with_logits(
        torch.tensor(LOGITS), torch.tensor(targets), pos_weight=torch.tensor(weight)
    )
    loss = losses.BinaryCrossEntropy(positive_weight=weight)
    assert_close(loss_and_gradient(loss, MultiDataSet(LOGITS, targets))[0], expected.item())


def rare_positives(loss, **weights):
    x, y = np.ones((3200, 1), np.float32), np.arange(3200) % 100 == 0
    net, data = jaxdl.Sequential([L.Output(1, loss=loss)]), MultiDataSet(x, y, **weights)
    optimizer = optax.sgd(optax.linear_schedule(0.1, 0, 3000))
    result = jaxdl.fit(net, optimizer, data, epochs=30, batch_size=32, progress=False)
    return jaxdl.predict(net, result.params, result.state, x[:1]).item()


def test_a_class_weight_holds_in_small_batches_and_row_weights_are_warned_of():
    weighted = losses.BinaryCrossEntropy(positive_weight=99)
    assert rare_positives(weighted) == pytest.approx(0.5, abs=0.02)
    heavy = np.where(np.arange(3200) % 100 == 0, 99, 1)
    with pytest.warns(UserWarning, match="varies by 87% .*class_weights=.*positive_weight="):
        assert rare_positives("binary_cross_entropy", weights=heavy) < 0.25
    rare_positives("binary_cross_entropy", weights=np.linspace(0, 2, 3200))  # with no warning


@pytest.mark.parametrize("kind", [losses.CrossEntropy, losses.Dice])
@pytest.mark.parametrize("ignore", [255, -100])
def test_an_ignored_label_is_masked_whatever_its_logits(kind, ignore):
    masked = MultiDataSet(LOGITS, CLASSES, label_masks=KNOWN)
    labels = WITH_255 if ignore == 255 else np.where(KNOWN, CLASSES, ignore)
    ignored = MultiDataSet(np.where(KNOWN[..., None], LOGITS, np.nan), labels)
    assert_close(loss_and_gradient(kind(ignore=ignore), ignored), loss_and_gradient(kind(), masked))
    found = jaxdl.evaluate(jaxdl.Sequential([L.Loss(kind(ignore=ignore))]), {}, {}, ignored)
    assert found["accuracy"] == pytest.approx((LOGITS.argmax(-1) == CLASSES)[KNOWN].mean())


def dice_by_hand(probabilities, targets, weights):
    def row(p, y, w):
        w = w / w.max()
        scores = [
            (2 * np.sum(w * p[..., c] * y[..., c]) + 1) / (np.sum(w * (p + y)[..., c]) + 1)
            for c in range(p.shape[-1])
        ]
        return 1 - np.mean(scores)

    rows = [n for n in range(len(weights)) if weights[n].any()]
    found = [row(probabilities[n], targets[n], weights[n]) for n in rows]
    return np.average(found, weights=weights[rows].sum((1, 2)))


@settings(max_examples=6)
@given(st.sampled_from(["ids", "one-hot", "binary"]), st.integers(1, 5))
def test_dice_is_its_formula_in_batches_of_any_size(form, batch_size):
    logits, targets = LOGITS, np.eye(3, dtype=np.float32)[CLASSES]
    probabilities, labels = special.softmax(logits, -1), CLASSES if form == "ids" else targets
    if form == "binary":
        logits, targets, labels = logits[..., :1], targets[..., :1], targets[..., 0]
        probabilities = special.expit(logits)
    net = jaxdl.Sequential([L.Loss(losses.Dice())])
    data = MultiDataSet(logits, labels, label_masks=KNOWN, weights=PIXEL_WEIGHTS)
    found = jaxdl.evaluate(net, {}, {}, data, batch_size=batch_size)
    assert_close(found["loss"], dice_by_hand(probabilities, targets, PIXEL_WEIGHTS * KNOWN))
    assert_close(jaxdl.predict(net, {}, {}, logits), probabilities)
    assert "f1" in found


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss", [losses.Dice(ignore=255), losses.CrossEntropy(class_weights=[1, 2, 3], ignore=255)]
)
def test_a_segmenter_is_checked_trains_alike_on_any_devices_and_is_saved(loss, tmp_path):
    net = jaxdl.Sequential([L.Dense(4, activation="tanh"), L.Output(3, loss=loss)])
    data = MultiDataSet(LOGITS, WITH_255, weights=PIXEL_WEIGHTS)
    alone, *others = (
        jaxdl.fit(net, optax.sgd(1.0), data, steps=2, strategy=strategy, progress=False)
        for strategy in (None, parallel.AllReduce(), parallel.Sharded())
    )
    assert_close([other.params for other in others], [alone.params] * 2)
    jaxdl.gradcheck.assert_gradients(net, alone.params, alone.state, data)
    jaxdl.save(tmp_path, net, alone.params, alone.state)
    assert jaxdl.load(tmp_path).net == net


def test_a_large_head_follows_class_weights_and_ignores():
    loss = losses.CrossEntropy(class_weights=np.arange(8192) % 3, ignore=-100)
    net, x = jaxdl.Sequential([L.Output(8192, loss=loss)]), normal(2, 300, 2)
    labels = np.where(x[..., 0] > 0, np.arange(600).reshape(2, 300), -100)
    params, state = net.init(jax.random.key(0), x)
    known, logits = labels >= 0, np.asarray(net.apply(params, state, x)[0])
    each = -special.log_softmax(logits[known], -1)[np.arange(known.sum()), labels[known]]
    assert_close(net.loss(params, state, (x, labels))[0], (each * (labels[known] % 3)).mean())


def test_a_function_that_scores_rows_counts_those_with_a_known_pixel():
    data = MultiDataSet(LOGITS, LOGITS, label_masks=KNOWN)
    found, _ = loss_and_gradient(lambda out, labels: (out * labels).sum((1, 2, 3)), data)
    assert_close(found, (LOGITS[KNOWN] ** 2).sum() / 4)


def test_parts_with_and_without_masks_of_pixels_are_joined():
    first = MultiDataSet(LOGITS, CLASSES, label_masks=KNOWN, weights=PIXEL_WEIGHTS)
    second = MultiDataSet(LOGITS[:2], CLASSES[:2], weights=np.array([2.0, 3.0]))
    joined = MultiDataSet.concatenate([first, second])
    assert (joined.label_masks == np.concatenate([KNOWN, np.ones((2, 4, 3), bool)])).all()
    assert (joined.weights[:5] == PIXEL_WEIGHTS).all()
    assert joined.weights[5:].reshape(2, -1).tolist() == [[2] * 12, [3] * 12]


@pytest.mark.parametrize(
    ("loss", "labels", "message"),
    [
        (lambda: losses.CrossEntropy(class_weights={0: 1, 1: 5}), CLASSES, "order of the units"),
        (lambda: losses.CrossEntropy(class_weights=[1, -1, 1]), CLASSES, "not negative"),
        (lambda: losses.CrossEntropy(class_weights=[1, 2]), CLASSES, "3 units.*holds 2"),
        (lambda: losses.BinaryCrossEntropy(positive_weight=[1, 2]), LOGITS > 0, "3 units.*holds 2"),
        (lambda: losses.CrossEntropy(ignore=[0, 255]), CLASSES, "one class id"),
        (lambda: losses.CrossEntropy(ignore=0), np.eye(3)[CLASSES], "are one-hot"),
        (losses.CrossEntropy, WITH_255, "holds 255.*label_masks=, or give the loss ignore="),
        (losses.Dice, WITH_255, "holds 255.*class ids from 0 to 2"),
    ],
)
def test_mistakes_are_named(loss, labels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxdl.evaluate(jaxdl.Sequential([L.Loss(loss())]), {}, {}, (LOGITS, labels))


@pytest.mark.parametrize("units", [1, 3])
def test_dice_with_cross_entropy_is_their_sum_and_a_sum_by_hand_gets_a_warning(units):
    z, y = normal(2, 4, 4, units), np.arange(32).reshape(2, 4, 4) % max(units, 2)
    data = jaxdl.MultiDataSet(z, y, label_masks=normal(2, 4, 4, seed=1) > 0)

    def loss(function):
        return jaxdl.Sequential([L.Loss(function)]).loss({}, {}, data, train=False)[0]

    plain = losses.BinaryCrossEntropy() if units == 1 else losses.CrossEntropy()
    assert_close(loss(losses.Dice(cross_entropy=0.5)), loss("dice") + 0.5 * loss(plain))
    with pytest.warns(UserWarning, match=r"losses\.Dice\(cross_entropy=1\.0\)"):
        loss(lambda z, y: losses.Dice()(z, y) + plain(z, y))
