"""Networks and pretrainable layers."""

import jax
import numpy as np
import pytest

import jaxdl
from experiments import gradcheck_mutants
from jaxdl import layers as L
from jaxdl import losses
from jaxdl.gradcheck import assert_gradients, check_gradients, check_pretrain_layer
from tests.gradcheck.faults import scaled
from tests.helpers import normal

KEY = jax.random.key(0)
BATCH = normal(5, 3), normal(5, 2)


def chain(*middle):
    net = jaxdl.Sequential([L.Dense(4, activation="tanh"), *middle, L.Output(2, loss="mse")])
    return net, *net.init(KEY, BATCH[0])


def failed_paths(report):
    return {failure.path for failure in report.failures}


def test_only_what_lies_before_a_faulty_layer_fails():
    report = check_gradients(*chain(L.Lambda(scaled(1.001))), BATCH, inputs=True)
    assert failed_paths(report) == {"dense_0/kernel", "dense_0/bias", "inputs"}
    assert report.checked == 16 + 10 + 15


@pytest.mark.parametrize("train", [True, False])
def test_dropout_and_batch_norm_see_the_given_key_state_and_mode(train):
    net, params, state = chain(L.BatchNorm(), L.Dropout(0.5))
    key = jax.random.key(7)
    report = assert_gradients(net, params, state, BATCH, key, train=train)
    expected = jax.jit(lambda: net.loss(params, state, BATCH, train=train, key=key)[0])()
    assert report.value == pytest.approx(float(expected), rel=1e-5)


def test_before_each_sets_the_state():
    net, params, state = chain(L.BatchNorm())

    def shifted(state):
        return jax.tree.map(lambda x: x + 1, state)

    hooked = assert_gradients(net, params, state, BATCH, train=False, before_each=shifted)
    assert hooked.value == assert_gradients(net, params, shifted(state), BATCH, train=False).value
    with pytest.raises(TypeError, match="before_each must return a state"):
        check_gradients(net, params, state, BATCH, before_each=lambda state: None)


def test_frozen_layers_are_skipped():
    net, params, state = chain()
    report = assert_gradients(net.freeze("dense_0"), params, state, BATCH)
    assert [leaf.skip_reason for leaf in report.leaves] == ["frozen", "frozen", None, None]
    assert (report.checked, report.skipped) == (10, 16)
    with pytest.raises(ValueError, match="nothing to check.*frozen"):
        check_gradients(net.freeze("*"), params, state, BATCH)


def test_a_graph_with_masks_penalties_and_several_inputs_and_outputs():
    net = jaxdl.Graph(
        inputs=["ids", "series"],
        nodes={
            "embed": (L.Embedding(4, 2), "ids"),
            "rnn": (L.SimpleRNN(2), "series"),
            "last": (L.LastTimeStep(), "rnn"),
            "merge": (L.Merge(), "embed", "last"),
            "steps": (L.Output(1, loss="mse"), "rnn"),
            "kind": (L.Output(3, loss="cross_entropy"), "merge"),
        },
        outputs=["steps", "kind"],
        l1=0.01,
        l2=0.02,
    )
    real = np.arange(3) < np.array([[3], [1], [2]])
    batch = jaxdl.MultiDataSet(
        {"ids": np.array([0, 3, 3]), "series": np.where(real[..., None], normal(3, 3, 2), np.nan)},
        {"steps": normal(3, 3, 1), "kind": np.array([0, 2, 1])},
        feature_masks={"series": real},
        label_masks={"kind": np.array([True, False, True])},
    )
    params, state = net.init(KEY, batch)
    params["kind"]["kernel"] = params["kind"]["kernel"].at[0, 0].set(0)  # the kink of l1
    report = assert_gradients(net, params, state, batch, inputs=True)
    assert [(leaf.path, leaf.checked) for leaf in report.leaves[-2:]] == [
        ("inputs/ids", 0),
        ("inputs/series", 18),
    ]
    assert report.kinks == 1


def test_a_bfloat16_network_names_the_layer_that_rounds():
    net = jaxdl.Sequential([L.Dense(2), L.Output(2, loss="mse")], compute_dtype="bfloat16")
    report = check_gradients(net, *net.init(KEY, BATCH[0]), BATCH)
    assert not report.failures
    assert (report.precision_drops[0].dtype, report.precision_drops[0].scope) == (
        "bfloat16",
        "dense_0",
    )


@pytest.mark.parametrize(
    "layer",
    [L.AutoEncoder(2, l2=0.1), L.VariationalAutoencoder(2, encoder=[3], decoder=[], num_samples=2)],
    ids=["autoencoder", "variational"],
)
def test_pretrainable_layers(layer):
    params, _ = layer.init(KEY, BATCH[0])
    report = assert_gradients(layer, params, BATCH[0], key=KEY)
    assert report.checked == sum(leaf.size for leaf in jax.tree.leaves(params))


def test_a_faulty_pretraining_loss_fails():
    layer = L.AutoEncoder(2, activation=scaled(1.001))
    report = check_pretrain_layer(layer, layer.init(KEY, BATCH[0])[0], BATCH[0])
    assert failed_paths(report) == {"kernel", "bias"}


def test_the_wrong_kind_of_subject():
    with pytest.raises(TypeError, match="takes a network"):
        check_gradients(L.Dense(2), {}, {}, BATCH)
    with pytest.raises(TypeError, match="pretrain_loss method, got Dense"):
        check_pretrain_layer(L.Dense(2), {}, BATCH[0])


DISTRIBUTIONS = np.float32([[0.2, 0.8, 0], [0, 0, 1], [0.5, 0.25, 0.25], [1, 0, 0]])
LABELS = {
    "cross_entropy": np.array([0, 2, 1, 2]),
    "binary_cross_entropy": DISTRIBUTIONS,
    "hinge": np.sign(normal(4, 3, seed=1)),
    "poisson": 4 * DISTRIBUTIONS,
    "kl": DISTRIBUTIONS,
}
LOSSES = {name: (name, LABELS.get(name, normal(4, 3, seed=1))) for name in losses.BY_NAME} | {
    "one-hot": ("cross_entropy", DISTRIBUTIONS),
    "smoothed ids": (losses.CrossEntropy(label_smoothing=0.1), LABELS["cross_entropy"]),
    "smoothed one-hot": (losses.CrossEntropy(label_smoothing=0.1), DISTRIBUTIONS),
    "smoothed binary": (losses.BinaryCrossEntropy(label_smoothing=0.1), DISTRIBUTIONS),
    "a function": (lambda outputs, labels: (outputs - labels) ** 4, DISTRIBUTIONS),
}


def test_dice():
    labels = np.arange(8).reshape(2, 4) % 3
    batch = jaxdl.MultiDataSet(normal(2, 4, 3), labels, label_masks=labels != 1)
    net = jaxdl.Sequential([L.Loss(loss="dice")])
    assert assert_gradients(net, {}, {}, batch, inputs=True).checked == 24


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in LOSSES if name != "dice"])
def test_every_loss(name):
    loss, labels = LOSSES[name]
    outputs = 2 * normal(4, 3)
    outputs[0, 0] = 0  # where stable formulas switch branches
    batch = jaxdl.MultiDataSet(
        outputs, labels, label_masks=np.array([1, 1, 0, 1]), weights=np.float32([1, 2, 3, 0.5])
    )
    report = assert_gradients(jaxdl.Sequential([L.Loss(loss=loss)]), {}, {}, batch, inputs=True)
    assert (report.checked, report.kinks, report.precision_drops) == (12, 0, ())


@pytest.mark.slow
def test_a_correct_convolutional_network_on_half_blank_images():
    report = assert_gradients(gradcheck_mutants.check_correct_network(1, max_per_param=12))
    assert report.kinks > 0
