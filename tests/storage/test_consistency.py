"""What is saved belongs together, and a model's vectorizer sees the columns meant for it."""

import jax
import numpy as np
import pandas as pd
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdl
from jaxdl import layers as L
from jaxdl.data import Classes, Hash, Index, MultiDataSet, OneHot, Standardize, Table, Vectorizer
from tests.helpers import assert_identical

pytestmark = pytest.mark.filterwarnings("error")

TABLE = {"user": [3, 3, 3, 2, 2, 1], "age": [1.0, 2, 3, 4, 5, 6], "pet": list("abcabc")}
IDS, ROWS, STEPS = (
    np.zeros(2, np.int32),
    np.zeros((2, 3), np.float32),
    np.zeros((2, 5, 3), np.float32),
)


def variables(net, inputs):
    shapes = jax.eval_shape(lambda: net.init(jax.random.key(0), inputs))
    return jax.tree.map(lambda a: np.arange(a.size, dtype=a.dtype).reshape(a.shape), shapes)


def chain(*layers):
    return jaxdl.Sequential(layers)


def two_inputs():
    nodes = {"row": (L.Embedding(4, 1), "user"), "both": (L.Merge(), "row", "age")}
    return jaxdl.Graph(["user", "age"], nodes, ["both"])


PAIR = {"user": IDS, "age": ROWS[:, :1]}


@pytest.mark.parametrize(
    ("layer", "other", "inputs"),
    [
        (L.Dense(2), L.Dense(3), ROWS),
        (L.Dense(2), L.Dense(2, use_bias=False), ROWS),
        (L.Dense(2, use_bias=False), L.Dense(2), ROWS),
        (L.Embedding(4, 2), L.Embedding(5, 2), IDS),
        (L.LSTM(2, name="a"), L.GRU(2, name="a"), STEPS),
        (L.Conv2D(2, 3), L.Conv2D(2, 1), STEPS[..., None]),
        (L.SelfAttention(1, head_size=2), L.SelfAttention(2, head_size=2), STEPS),
    ],
)
def test_the_variables_of_another_layer_are_refused(layer, other, inputs, tmp_path):
    with pytest.raises(ValueError, match="do not fit the network"):
        jaxdl.save(tmp_path / "new", chain(layer), *variables(chain(other), inputs))
    assert not (tmp_path / "new").exists()


def test_variables_that_were_mixed_from_two_networks_are_refused(tmp_path):
    net, wider = (chain(L.Dense(n), L.BatchNorm(), L.Dropout(0.1), L.Output(2)) for n in (2, 4))
    (params, state), (other_params, other_state) = variables(net, ROWS), variables(wider, ROWS)
    with pytest.raises(ValueError, match=r"'state/mean' has shape \(4,\), expected \(2,\)"):
        jaxdl.save(tmp_path, net, params, other_state)
    with pytest.raises(ValueError, match=r"'output_0', 'params/kernel' has shape \(4, 2\)"):
        jaxdl.save(tmp_path, net, params | {"output_0": other_params["output_0"]}, state)


@pytest.mark.parametrize(
    ("net", "sample", "inputs", "message"),
    [
        (chain(L.Embedding(3, 2)), IDS, {"x": Index("user")}, "gives 4 ids.*has 3 rows"),
        (chain(chain(L.Embedding(9, 2))), IDS, {"x": Hash("user", 10)}, "gives 10 ids"),
        (chain(L.Embedding(9, 2)), IDS, {"x": "age"}, "takes integer ids"),
        (chain(L.Dense(2)), ROWS, {"x": [OneHot("user"), "age"]}, r"rows of shape \(4,\)"),
        (two_inputs(), PAIR, {"id": Index("user"), "age": "age"}, "the same names"),
        (chain(L.Output(2)), ROWS, {"x": OneHot("user")}, "knows 3 classes.*tells 2 apart"),
        (chain(L.Output(1, loss="binary_cross_entropy")), ROWS, {"x": OneHot("user")}, "3 classes"),
    ],
)
def test_a_vectorizer_that_does_not_fit_is_refused(net, sample, inputs, message, tmp_path):
    own = variables(net, sample)
    jaxdl.save(tmp_path, net, *own)
    before = (tmp_path / "model.json").read_bytes()
    vec = Vectorizer(inputs, {"pet": Classes("pet")})
    with pytest.raises(ValueError, match="not fitted"):
        jaxdl.save(tmp_path, net, *own, vectorizer=vec)
    with pytest.raises(ValueError, match=message):
        jaxdl.save(tmp_path, net, *own, vectorizer=vec.fit(TABLE))
    assert (tmp_path / "model.json").read_bytes() == before


@pytest.mark.parametrize(
    ("net", "sample", "inputs", "message"),
    [
        (two_inputs(), PAIR, {"user": Index("user")}, "makes nothing for age"),
        (chain(L.GRU(2)), STEPS, {"x": OneHot("user")}, "takes sequences"),
        (chain(L.Output(4)), ROWS, {"x": OneHot("user")}, "decode cannot name"),
    ],
)
def test_a_model_that_serves_in_part_is_saved_with_a_warning(
    net, sample, inputs, message, tmp_path
):
    vec = Vectorizer(inputs, {"pet": Classes("pet")}).fit(TABLE)
    with pytest.warns(UserWarning, match=message):
        jaxdl.save(tmp_path, net, *variables(net, sample), vectorizer=vec)
    assert jaxdl.load(tmp_path).vectorizer == vec


def test_a_label_of_another_width_is_warned_of(tmp_path):
    net = chain(L.Output(2, loss="mse"))
    right, wrong = (Vectorizer({"x": OneHot("user")}, {"y": y}) for y in (["age", "user"], "age"))
    jaxdl.save(tmp_path, net, *variables(net, ROWS), vectorizer=right.fit(TABLE))
    with pytest.warns(UserWarning, match="label has 1 columns.*has 2 units"):
        jaxdl.save(tmp_path, net, *variables(net, ROWS), vectorizer=wrong.fit(TABLE))


def test_a_cut_network_is_saved_with_the_variables_and_vectorizer_of_the_whole(tmp_path):
    vec = Vectorizer({"user": Index("user"), "age": "age"}).fit(TABLE)
    jaxdl.save(tmp_path, two_inputs().cut("row"), *variables(two_inputs(), PAIR), vectorizer=vec)
    assert jaxdl.load(tmp_path).predict(Table(TABLE))[:, 0].tolist() == [1, 1, 1, 2, 2, 3]


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_params_are_saved_whole(axis_type, tmp_path):
    net, vec = chain(L.Embedding(8, 4), L.Output(3)), Vectorizer({"x": Index("user")}).fit(TABLE)
    params, state = variables(net, IDS)
    mesh = jax.make_mesh((4,), ("data",), (axis_type,))
    sharded = jax.tree.map(
        lambda a: jax.device_put(a, NamedSharding(mesh, P("data") if a.ndim > 1 else P())), params
    )
    with jax.set_mesh(mesh):
        jaxdl.save(tmp_path, net, sharded, state, vectorizer=vec)
    assert_identical(jaxdl.load(tmp_path).params, params)


def model_of(inputs):
    """It predicts the id that reaches its Embedding: 1 for user 3, 2 for 2, and 3 for 1."""
    net = chain(L.Embedding(4, 1))
    return jaxdl.Model(net, *variables(net, IDS), Vectorizer(inputs).fit(TABLE))


@pytest.mark.parametrize(
    "given",
    [
        {"user": np.array([1, 3])},
        {" User": [1, 3]},
        {"user": ["1", "3"], "other": [0, 0]},
        pd.Series([1, 3], name="user"),
        np.array([(1,), (3,)], [("user", int)]),
    ],
)
def test_columns_go_through_the_vectorizer(given):
    assert model_of({"input": Index("user")}).predict(given)[:, 0].tolist() == [3, 1]


@pytest.mark.parametrize(
    "given", [np.array([1, 3]), {"input": [1, 3]}, {"ids": [1, 3]}, {"user": [[1], [3]]}]
)
def test_encoded_arrays_do_not(given):
    assert model_of({"ids": Index("user")}).predict(given).ravel().tolist() == [1, 3]


def test_keys_that_could_be_either_are_read_as_inputs_with_a_warning():
    model, given = model_of({"user": Index("user")}), {"user": np.array([1, 3])}
    with pytest.warns(UserWarning, match="both the Vectorizer's columns and the network's inputs"):
        assert model.predict(given)[:, 0].tolist() == [1, 3]
    with pytest.warns(UserWarning, match=r"neither a column \(user\) nor an input"):
        model.predict({"usr": [1, 3]})
    assert model.predict(MultiDataSet(given))[:, 0].tolist() == [1, 3]
    assert model.predict(Table(given))[:, 0].tolist() == [3, 1]
    assert model.predict({"user": ["1", "3"]})[:, 0].tolist() == [3, 1]


def test_some_of_the_columns_are_not_taken_for_an_input():
    with pytest.raises(ValueError, match="no column 'pet'"):
        model_of({"input": [Index("user"), Index("pet")]}).predict({"user": [1, 3]})


def checksum(table, **options):
    inputs = {"user": Index("user", **options), "age": Standardize("age")}
    return Vectorizer(inputs, {"pet": Classes("pet")}).fit(table).stream(table).encoding_checksum


def test_a_streams_checksum_follows_what_decides_its_arrays(tmp_path):
    own = checksum(TABLE)
    assert own == "88120486e45832d6", "Checkpoints store it"
    assert own == checksum(TABLE, unseen="ignore", max_size=9)
    changes = [
        {"user": [1, 1, 1, 2, 2, 3]},
        {"age": np.add(TABLE["age"], 0.01)},
        {"age": np.multiply(TABLE["age"], 1.01) - 0.035},
        {"pet": list("abdabd")},
    ]
    assert len({own, *(checksum(TABLE | change) for change in changes)}) == 5
    vec = Vectorizer({"age": Standardize("age", missing=0), "user": Hash("user", 9)}).fit(TABLE)
    vec.save(tmp_path)
    assert len({v.stream(TABLE).encoding_checksum for v in (vec, Vectorizer.load(tmp_path))}) == 1


@pytest.mark.parametrize("offset", [0, 0.5, 1.7e9])
def test_nor_does_it_change_when_sums_round_differently(offset):
    rng = np.random.default_rng(0)
    half = rng.normal(size=500)
    tables = [{"x": offset + 1e3 * rng.permutation([*half, *-half])} for _ in range(8)]
    fitted = [Vectorizer({"x": Standardize("x")}).fit(table) for table in tables]
    assert any(vec != fitted[0] for vec in fitted)
    assert len({vec.stream(tables[0]).encoding_checksum for vec in fitted}) == 1


def test_the_rows_of_a_spark_task_have_their_streams_checksum():
    from jaxdl.spark.worker import _OwnRows

    stream = Vectorizer({"x": Index("user")}).fit(TABLE).stream(TABLE)
    assert _OwnRows(stream).encoding_checksum == stream.encoding_checksum
