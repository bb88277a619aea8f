import dataclasses
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdl
from jaxdl import layers as L
from jaxdl._util import paths
from tests.helpers import assert_close, assert_identical, normal

KEY = jax.random.key(0)
X = normal(6, 3)


def shapes(tree):
    return {path: leaf.shape for path, leaf in paths.flatten(tree).items()}


def dense(p, x):
    return x @ np.asarray(p["kernel"]) + np.asarray(p["bias"])


def two_heads():
    """Declared out of order, and with names whose sorted order is not the declared one."""
    nodes = {
        "price": (L.Output(1, loss="mse", loss_weight=0.5), "hidden"),
        "kind": (L.Output(3, l1=0.2), "hidden"),
        "hidden": (L.Dense(4, l2=0.1), "merge"),
        "merge": (L.Merge(), "z", "a"),
    }
    return jaxdl.Graph(["z", "a"], nodes, ["price", "kind"])


def test_names_and_shapes_from_a_shape_struct():
    net = jaxdl.Sequential([
        L.Conv2D(4, 3), L.BatchNorm(), L.MaxPool2D(2), L.Flatten(),
        L.Dense(5, name="wide"), L.Dense(2, use_bias=False), L.Output(3),
    ])  # fmt: skip
    params, state = net.init(KEY, jax.ShapeDtypeStruct((1, 4, 4, 2), jnp.float32))
    assert shapes(params) == {
        "conv2d_0/kernel": (3, 3, 2, 4), "conv2d_0/bias": (4,),
        "batch_norm_0/scale": (4,), "batch_norm_0/bias": (4,),
        "wide/kernel": (16, 5), "wide/bias": (5,), "dense_0/kernel": (5, 2),
        "output_0/kernel": (2, 3), "output_0/bias": (3,),
    }  # fmt: skip
    assert shapes(state) == {"batch_norm_0/mean": (4,), "batch_norm_0/var": (4,)}


def test_several_inputs_and_outputs_by_position_and_by_name():
    net, z, a = two_heads(), X[:, :1], X[:, 1:]
    price, kind = normal(6), np.arange(6) % 3
    params, state = jax.tree.map(lambda p: p + 0.1, net.init(KEY, [z, a]))
    hidden = dense(params["hidden"], X)
    outputs = {name: dense(params[name], hidden) for name in ("price", "kind")}
    expected = (
        0.5 * np.mean((outputs["price"][:, 0] - price) ** 2)
        - np.mean(jax.nn.log_softmax(outputs["kind"])[np.arange(6), kind])
        + 0.05 * np.sum(params["hidden"]["kernel"] ** 2)
        + 0.2 * np.sum(abs(params["kind"]["kernel"]))
    )
    for batch in (([z, a], [price, kind]), ({"a": a, "z": z}, {"kind": kind, "price": price})):
        assert_close(jax.jit(net.apply)(params, state, batch[0])[0], outputs)
        assert_close(jax.jit(net.loss)(params, state, jaxdl.MultiDataSet(*batch))[0], expected)
    assert_close(net.forward(params, state, [z, a]).activations["hidden"], hidden)


def siamese(**options):
    tower = jaxdl.Sequential([L.Dense(2, l2=1.0), L.BatchNorm(momentum=0.5)])
    nodes = {
        "right": (L.Shared("left"), "b"),
        "left": (tower, "a"),
        "gap": (L.ElementWise("subtract"), "left", "right"),
        "out": (L.Loss("mse"), "gap"),
    }
    return jaxdl.Graph(["a", "b"], nodes, ["out"], **options)


def test_a_shared_network_is_stored_and_penalised_once():
    net = siamese()
    params, state = net.init(KEY, [X, X])
    assert set(shapes(params)) == {
        f"left/{p}"
        for p in ("dense_0/kernel", "dense_0/bias", "batch_norm_0/scale", "batch_norm_0/bias")
    }
    loss, state = net.loss(params, state, ([X, X], np.zeros((6, 2))))
    assert_close(loss, np.sum(params["left"]["dense_0"]["kernel"] ** 2) / 2)
    assert_close(
        state["left"]["batch_norm_0"]["mean"], 0.75 * dense(params["left"]["dense_0"], X).mean(0)
    )
    assert {"left", "right", "right/dense_0", "a"} < set(
        net.forward(params, state, [X, X]).activations
    )


def test_reading_inside_a_nested_network():
    nodes = {"inner": (two_heads(), "x", "x"), "out": (L.Merge(), "inner/kind", "inner/hidden")}
    net = jaxdl.Graph(["x"], nodes, ["out"])
    params, state = net.init(KEY, X)
    inner = two_heads().forward(params["inner"], {}, [X, X]).activations
    assert_close(net.apply(params, state, X)[0], np.hstack([inner["kind"], inner["hidden"]]))


def test_defaults_fill_only_what_is_unset():
    inner = jaxdl.Sequential([L.Dense(2)], activation=jnp.abs)
    layers = [L.Dense(2), L.Dense(2, activation="identity", l2=0.0), inner, L.Output(1, loss="mse")]
    net = jaxdl.Sequential(layers, activation=jnp.negative, kernel_init="ones", l2=2.0)
    x = np.ones((1, 1))
    params, state = net.init(KEY, x)
    found = net.forward(params, state, x).activations
    assert [found[name][0, 0] for name in net.nodes] == [-1, -2, 4, 8]
    assert net.loss(params, state, (x, [8]))[0] == 2 + 4 + 2


def test_remat_recomputes_and_changes_nothing():
    batch = [X, X**2], normal(6, 2)
    params, state = siamese().init(KEY, batch[0])

    def gradient(net):
        return jax.value_and_grad(lambda p: net.loss(p, state, batch), has_aux=True)

    plain, recomputing = gradient(siamese()), gradient(siamese(remat=["left", "right/dense_*"]))
    found, expected = (jax.jit(f)(params) for f in (recomputing, plain))
    assert_close(found, expected, floor=1)  # a norm cancels the bias
    products = [str(jax.make_jaxpr(f)(params)).count("dot_general") for f in (plain, recomputing)]
    assert products[1] > products[0]
    with pytest.raises(ValueError, match="'lft' matches no layer"):
        siamese(remat="lft")


def test_frozen_layers_infer_get_no_gradient_and_add_no_penalty():
    net, batch = siamese().freeze("right"), ([X, X**2], np.zeros((6, 2)))
    params, state = net.init(KEY, batch[0])
    (loss, new_state), grads = jax.value_and_grad(net.loss, has_aux=True)(params, state, batch)
    assert_close(loss, np.mean(siamese().apply(params, state, batch[0])[0] ** 2))
    assert_identical(new_state, state)
    assert not any(leaf.any() for leaf in jax.tree.leaves(grads))
    assert net.frozen_paths == ("left/dense_0", "left/batch_norm_0")
    assert siamese().freeze("*norm*").frozen_paths == ("left/batch_norm_0",)
    with pytest.raises(ValueError, match="'lfet' matches no layer"):
        siamese().freeze("lfet")


@dataclasses.dataclass(frozen=True)
class ActivityPenalty(L.Layer):
    def apply(self, params, state, ctx, x):
        return L.Result(x, loss=x.sum(1))


def test_a_layers_own_loss_is_averaged_over_real_rows_by_weight():
    net = jaxdl.Sequential([ActivityPenalty(), L.Loss("mse")])
    x = np.array([[1.0], [4.0], [np.nan]])
    assert net.loss({}, {}, jaxdl.MultiDataSet(x, x, weights=[2, 1, 1], row_mask=[1, 1, 0]))[0] == 2


def test_adding_a_layer_leaves_the_others_weights_alone():
    first, second = (
        jaxdl.Sequential([*front, L.Dense(2, name="kept")]).init(KEY, X)[0]["kept"]
        for front in ([], [L.Dense(3)])
    )
    assert_identical(first, second)


def test_a_network_is_a_value():
    assert siamese() == siamese() == pickle.loads(pickle.dumps(siamese()))
    assert len({siamese(), siamese(), siamese().freeze("left"), siamese(l1=1.0)}) == 3
    assert [L.Flax(nn.Dense(n)) == L.Flax(nn.Dense(2)) for n in (2, 3)] == [True, False]
    with pytest.raises(AttributeError, match="immutable"):
        siamese().outputs = ()


def test_summary():
    summary = siamese().freeze("*/batch_norm_0").summary([X, X])
    assert (summary.total_params, summary.trainable_params) == (12, 8)
    row = next(line for line in str(summary).splitlines() if line.startswith("│ right/dense_0"))
    assert all(text in row for text in ("Dense", " b ", "(6, 2)", "shares left/dense_0"))


def test_mermaid_keeps_names_as_text():
    name = 'a"<b>'
    text = jaxdl.Graph([name], {"end": (L.Scale(2), name)}, ["end"]).to_mermaid()
    assert [line.strip() for line in text.splitlines()] == [
        "flowchart TD", 'n0(["a#34;#60;b#62;"])', 'n1[["end<br/>Scale"]]', "n0 --> n1",
    ]  # fmt: skip


def test_a_chain_may_come_from_a_generator():
    chain = jaxdl.Sequential(L.Dense(units) for units in (2, 3))
    assert chain.layers == (L.Dense(2), L.Dense(3))


def test_a_users_state_may_start_as_a_plain_number():
    class Counter(L.Layer):
        def init(self, key, x):
            return {}, {"calls": 0}

        def apply(self, params, state, ctx, x):
            return L.Result(x, state={"calls": state["calls"] + 1})

    net = jaxdl.Sequential([Counter()])
    assert net.apply(*net.init(KEY, X), X)[1]["counter_0"]["calls"] == 1
