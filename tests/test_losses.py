import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special, stats
from scipy.spatial import distance

import jaxdl
from jaxdl import layers as L
from jaxdl import losses
from tests.helpers import assert_close, normal

OUT, REAL = 2 * normal(5, 3), normal(5, 3, seed=1)
IDS, YES, SOFT = np.array([0, 2, 1, 1, 0]), REAL > 0, special.softmax(REAL, 1)
LOG_P, COUNTS = special.log_softmax(OUT, 1), np.arange(15).reshape(5, 3) % 4


def loss_of(loss, outputs, labels, **fields):
    net = jaxdl.Sequential([L.Loss(loss)])
    return net.loss({}, {}, jaxdl.MultiDataSet(outputs, labels, **fields))[0]


@pytest.mark.parametrize(
    ("loss", "labels", "expected"),
    [
        ("cross_entropy", IDS, -LOG_P[range(5), IDS]),
        ("cross_entropy", IDS[:, None].astype(float), -LOG_P[range(5), IDS]),
        ("cross_entropy", np.eye(3, dtype=int)[IDS], -LOG_P[range(5), IDS]),
        ("cross_entropy", SOFT, -(SOFT * LOG_P).sum(1)),
        *[
            (
                losses.CrossEntropy(label_smoothing=0.3),
                labels,
                -((0.7 * np.eye(3)[IDS] + 0.1) * LOG_P).sum(1),
            )
            for labels in (IDS, np.eye(3)[IDS])
        ],
        (
            "binary_cross_entropy",
            YES,
            -stats.bernoulli.logpmf(YES, special.expit(OUT.astype(float))),
        ),
        ("mse", REAL, (OUT - REAL) ** 2),
        ("mae", REAL, abs(OUT - REAL)),
        (losses.Huber(delta=1.5), REAL, special.huber(1.5, OUT - REAL)),
        ("hinge", YES, np.maximum(0, 1 - np.where(YES, OUT, -OUT))),
        ("hinge", 2 * YES - 1, np.maximum(0, 1 - np.where(YES, OUT, -OUT))),
        (
            "poisson",
            COUNTS,
            -stats.poisson.logpmf(COUNTS, np.exp(OUT)) - special.gammaln(COUNTS + 1),
        ),
        ("kl", SOFT, stats.entropy(SOFT, np.exp(LOG_P), axis=1)),
        ("cosine", REAL, [distance.cosine(a, b) for a, b in zip(OUT, REAL, strict=True)]),
        (lambda out, labels: (out * labels).sum(-1), REAL, (OUT * REAL).sum(1)),
    ],
)
def test_against_scipy(loss, labels, expected):
    assert_close(loss_of(loss, OUT, labels), np.mean(expected))


def test_a_masked_nan_label_reaches_neither_loss_nor_gradient():
    found = jax.value_and_grad(lambda out: loss_of("mse", out, [1, np.nan], label_masks=[1, 0]))(
        jnp.zeros(2)
    )
    assert_close(found, (1, np.array([-2, 0])))


@pytest.mark.parametrize(
    "loss", ["mse", lambda out, y: ((out - y) ** 2).mean(-1), lambda out, y: (out[:, 0] - y) ** 2]
)
def test_a_column_of_outputs_is_not_broadcast_against_the_labels(loss):
    assert loss_of(loss, [[1.0], [2.0]], [1, 2]) == 0


def test_a_class_id_out_of_range_gives_nan_under_jit():
    losses_ = jax.jit(losses.CrossEntropy())(np.zeros((4, 3)), np.array([2, 3, -1, 0.5]))
    assert np.isnan(losses_).tolist() == [False, True, True, True]


def test_weights_and_time_masks():
    outputs, labels = np.zeros((2, 2, 1)), np.array([[1, 2], [3, np.nan]])
    mask = ~np.isnan(labels)
    assert_close(loss_of("mae", outputs, labels, feature_masks=mask), 2)
    assert_close(loss_of("mae", outputs, labels, feature_masks=mask, weights=[1, 2]), 9 / 4)
    assert_close(loss_of("mae", outputs, labels, feature_masks=mask, weights=labels), 14 / 6)
    assert_close(loss_of("mae", outputs, labels, feature_masks=mask, label_masks=[0, 1]), 3)
    assert loss_of("mae", outputs, labels, row_mask=[0, 0]) == 0


def test_masked_steps_are_never_scored_as_units():
    outputs, mask = np.full((1, 8), 3.0), np.arange(8)[None] < 2
    with pytest.raises(ValueError, match=r"'loss_0'.*time mask.*\(batch, time, 1\)"):
        loss_of("mae", outputs, 0 * outputs, feature_masks=mask)
    net = jaxdl.Sequential([L.Reshape((-1, 1)), L.Loss("mae")])
    assert net.loss({}, {}, jaxdl.MultiDataSet(outputs, 0 * outputs, feature_masks=mask))[0] == 3


@pytest.mark.parametrize("loss", [losses.KL(), losses.CrossEntropy()])
def test_a_class_may_be_ruled_out_by_a_logit_of_minus_infinity(loss):
    score = jax.jit(jax.value_and_grad(lambda logits: loss(logits, np.float32([[1, 0, 0]]))[0]))
    assert_close(score(np.float32([[0, 0, -np.inf]])), (np.log(2), np.array([[-0.5, 0.5, 0]])))


def test_the_global_loss_weighs_devices_by_their_rows():
    net = jaxdl.Sequential([L.Loss("mae")])
    batch = jaxdl.MultiDataSet([1.0, 1, 1, 5, 9, 9], np.zeros(6), row_mask=np.arange(6) < 4)
    halves = jax.tree.map(lambda a: a.reshape(2, 3), batch)
    assert jax.pmap(lambda b: net.loss({}, {}, b, axis_name="d")[0], "d")(halves).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("loss", "outputs", "labels", "message"),
    [
        ("mse", (4, 3), (4,), r"'loss_0'.*\(4, 3\).*\(4,\).*cross_entropy"),
        ("cross_entropy", (4, 3), (4, 2), r"class ids of shape \(4,\) or one-hot"),
        ("cross_entropy", (4, 5, 5, 3), (4,), "put Flatten"),
        ("cross_entropy", (4, 1), (4,), "'loss_0'.*binary_cross_entropy"),
        (lambda out, labels: out.mean(), (4, 3), (4,), "one value per entry"),
    ],
)
def test_mistakes(loss, outputs, labels, message):
    with pytest.raises(ValueError, match=message):
        loss_of(loss, np.zeros(outputs), np.zeros(labels))


def test_the_cross_entropy_of_ids_has_optaxs_derivatives_and_no_scatter():
    logits = np.array([[[1, 2, -np.inf], [1e4, 0, 3]]], np.float32)
    ids = np.array([[0, 2]])

    def derivatives(per_entry):
        def total(logits):
            return (per_entry(logits, ids) * np.array([[1, 3]])).sum()

        text = str(jax.make_jaxpr(jax.grad(total))(logits))
        return "scatter" in text, (*jax.value_and_grad(total)(logits), jax.hessian(total)(logits))

    scatters, expected = derivatives(optax.softmax_cross_entropy_with_integer_labels)
    still_scatters, found = derivatives(losses.CrossEntropy().per_entry)
    assert (scatters, still_scatters) == (True, False)
    assert_close(found, expected)
