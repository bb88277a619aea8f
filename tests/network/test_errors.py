import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdl
from jaxdl import layers as L
from tests.network.test_graph import KEY, X, two_heads

D = L.Dense(2)


def test_a_first_graph_gets_all_its_problems_in_one_message():
    nodes = {
        "L1": (L.Embedding(10, 4), "userid"),
        "merge": (L.Merge(), "L1", "weekdy", "adid"),
        "out": (L.Output(1, loss="cross_entropy"), "merge"),
    }
    with pytest.raises(jaxdl.GraphError, match="5 problems") as caught:
        jaxdl.Graph(["userid", "weekday", "hour"], nodes, ["out"])
    typo, unknown, softmax, *unused = caught.value.problems
    assert "'merge' reads 'weekdy', which is neither an input (userid, weekday, hour)" in typo
    assert "Did you mean 'weekday'?" in typo
    assert "'adid'" in unknown
    assert "Add it to inputs=" in unknown
    assert "'out'" in softmax
    assert "binary_cross_entropy" in softmax
    assert [problem.split("'")[1] for problem in unused] == ["weekday", "hour"]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (
            {"a": (L.Merge(), "x", "out"), "out": (D, "a")},
            "(a -> out -> a|out -> a -> out) form a cycle",
        ),
        ({"out": (D, "x"), "spare": (D, "x")}, "Nothing reads the node 'spare'"),
        ({"out": (D, "x", "x")}, "takes 1 input.*reads 2.*Merge"),
        ({"out": D}, r"must be \(layer, 'input name'"),
        ({"out": (L.Flatten, "x")}, r"Call it: Flatten\("),
        ({"out": (jnp.tanh, "x")}, "Wrap a function in Lambda"),
        ({"a.b": (D, "x"), "out": (D, "a.b")}, "'a.b' cannot be a name"),
        ({"x": (D, "x"), "out": (D, "x")}, "both an input and a node"),
        ({"outt": (D, "x")}, "The outputs name 'out'.*Did you mean 'outt'"),
        ({"out": (L.Shared("nothing"), "x")}, "shares 'nothing', which is not a node"),
        ({"out": (L.Shared("out"), "x")}, "no layer of its own"),
        (
            {"a": (L.Output(2), "x"), "out": (L.Activation("softmax"), "a")},
            "loss that would be ignored",
        ),
        (
            {"a": (L.Dense(2, activation="softmax"), "x"), "out": (L.Loss(), "a")},
            "applied it already",
        ),
        (
            {"a": (L.Lambda(jnp.exp), "x"), "out": (L.Loss("poisson"), "a")},
            "applies exp itself",
        ),
        (
            {
                "a": (jaxdl.Sequential([D], activation=jax.nn.sigmoid), "x"),
                "out": (L.Loss("binary_cross_entropy"), "a"),
            },
            "'a/dense_0' has applied it already",
        ),
        (
            {"a": (L.GRU(2, reverse=True), "x"), "out": (L.LastTimeStep(), "a")},
            "return_sequences=False",
        ),
        ({"out": (L.Dense(1, activation="softmax"), "x")}, "softmax over one unit"),
        ({"a": (two_heads(), "x", "x"), "out": (D, "a")}, "Choose: a/price, a/kind"),
        ({"a": (two_heads(), "x", "x"), "out": (D, "a/hiden")}, "Did you mean 'a/hidden'"),
        (
            {"a": (L.Bidirectional(L.GRU(2)), "x"), "out": (L.LastTimeStep(), "a")},
            "return_sequences=False",
        ),
    ],
)
def test_wiring(nodes, message):
    with pytest.raises(jaxdl.GraphError, match=message):
        jaxdl.Graph(["x"], nodes, ["out"])


def test_two_layers_with_one_name():
    with pytest.raises(ValueError, match="2 layers are named 'dense_0'"):
        jaxdl.Sequential([D, L.Dense(2, name="dense_0")])


@pytest.mark.parametrize(
    ("inputs", "masks", "message"),
    [
        ({"z": X}, None, "'a' is missing"),
        ({"Z": X, "a": X}, None, "'Z' is not one of them. Did you mean 'z'"),
        (X, None, r"inputs for 2 \(z, a\), got 1"),
        ([X, X[:4]], None, r"features\[0\] has 6, features\[1\] has 4"),
        ([X, X], {"a": np.ones((6, 2), bool)}, r"mask must be \(6,\) or \(6, 3\)"),
        ([X, X[:, :2]], None, r"'hidden'.*'kernel' has shape \(6, 4\), expected \(5, 4\)"),
        ([X, X[:, None]], None, r"'merge' \(Merge\), given \(6, 3\) and \(6, 1, 3\)"),
    ],
)
def test_inputs(inputs, masks, message):
    net = two_heads()
    with pytest.raises(ValueError, match=message):
        net.apply(*net.init(KEY, [X, X]), inputs, masks=masks)


def test_an_error_in_a_nested_layer_has_its_path():
    net = jaxdl.Sequential([jaxdl.Sequential([L.MaxPool2D(4)], name="trunk")])
    with pytest.raises(ValueError, match=r"'trunk/max_pool2d_0'.*\(4, 4\).*\(3, 3\)"):
        net.init(KEY, np.ones((1, 3, 3, 1)))


def test_missing_state():
    net = jaxdl.Sequential([D, L.BatchNorm()])
    with pytest.raises(ValueError, match=r"'batch_norm_0' \(BatchNorm\).*state.*'mean' is missing"):
        net.apply(net.init(KEY, X)[0], {}, X)


@dataclasses.dataclass(frozen=True)
class Returns(L.Layer):
    make: object

    def apply(self, params, state, ctx, x):
        return self.make(x)


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda x: x, TypeError, r"must return Result\(y\)"),
        (lambda x: L.Result(x, loss=x.sum()), ValueError, "one value per row"),
        (lambda x: L.Result(x, state={"n": x}), ValueError, "'n' is not expected"),
        (lambda x: L.Result(x, mask=x), ValueError, "must be boolean"),
        (lambda x: {}["absent"], KeyError, "absent"),
    ],
)
def test_a_users_layer_that_breaks_the_contract(make, kind, message):
    with pytest.raises(kind, match=message) as caught:
        jaxdl.Sequential([Returns(make)]).init(KEY, X)
    assert caught.match("'returns_0'")


@pytest.mark.parametrize("bad", [3, -1, 2**32])
@pytest.mark.parametrize("call", ["fit", "predict", "evaluate"])
def test_ids_are_checked_on_the_host(bad, call):
    net = jaxdl.Graph(["ip"], {"e": (L.Embedding(3, 2), "ip"), "out": (L.Output(2), "e")}, ["out"])
    data = jaxdl.MultiDataSet(np.array([0, bad]), [0, 1])
    arguments = (optax.sgd(0.1),) if call == "fit" else net.init(KEY, data)
    with pytest.raises(ValueError, match=f"input 'ip' holds {bad} in row 1.*'e' has 3 rows"):
        getattr(jaxdl, call)(net, *arguments, data)


def test_ids_are_followed_through_rearrangements():
    net = jaxdl.Sequential([L.Subset(1, 2), L.Embedding(3, 2)])
    variables = net.init(KEY, np.zeros((1, 2), int))
    assert np.isfinite(jaxdl.predict(net, *variables, np.array([[99, 2]]))).all()
    with pytest.raises(ValueError, match="holds 7 in row 0"):
        jaxdl.predict(net, *variables, np.array([[0, 7]]))


@pytest.mark.parametrize(
    ("loss", "labels", "fields", "message"),
    [
        ("cross_entropy", [0, 2], {}, "holds 2 in row 1.*class ids from 0 to 1"),
        ("cross_entropy", [0, 0.5], {}, "holds 0.5 in row 1"),
        ("cross_entropy", [[1, 0], [1, 1]], {}, "in row 1.*sum to 1"),
        ("binary_cross_entropy", [[0, 1], [1, -1]], {}, "holds -1 in row 1.*between 0 and 1"),
        ("mse", [[0, np.nan], [0, 0]], {}, "holds nan in row 0.*label_masks="),
        ("cross_entropy", [0, 1], {"weights": [1, -2]}, "holds -2 in row 1.*not negative"),
        ("mse", [[0, 0], [2**32 + 5, 0]], {}, "holds 4294967301, which does not fit in int32"),
        ("cross_entropy", None, {}, "'output_0' is missing"),
    ],
)
def test_labels_are_checked_on_the_host(loss, labels, fields, message):
    net = jaxdl.Sequential([L.Output(2, loss=loss)])
    with pytest.raises(ValueError, match=message):
        jaxdl.fit(net, optax.sgd(0.1), jaxdl.MultiDataSet(X[:2], labels, **fields))


def test_masked_ids_and_labels_may_be_anything():
    net = jaxdl.Sequential([L.Embedding(3, 2), L.Conv1D(2, 1), L.Output(2)])
    ids, labels = np.array([[1, -1], [2, 0]]), np.array([[0, -100], [1, 1]])
    data = jaxdl.MultiDataSet(ids, labels, feature_masks=ids >= 0)
    variables = net.init(jax.random.key(0), data)
    assert jaxdl.evaluate(net, *variables, data)["confusion_matrix"].sum() == 3
    with pytest.raises(ValueError, match="holds -100 in row 0"):
        jaxdl.evaluate(net, *variables, data.replace(features=abs(ids), feature_masks=ids < 9))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jaxdl.Sequential(D), "a list of layers, got Dense"),
        (lambda: jaxdl.Graph(["x"], [D], ["y"]), "For a list of layers use Sequential"),
        (lambda: jaxdl.Sequential([D]).freeze(["dense_0"]), r"as text; got \['dense_0'\]"),
    ],
)
def test_arguments_of_the_wrong_kind(make, message):
    with pytest.raises(TypeError, match=message):
        make()
