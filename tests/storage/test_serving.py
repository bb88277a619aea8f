"""A model with its Vectorizer: requests, evaluation and growing."""

import datetime as dt
import warnings

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

import jaxdl
from jaxdl import layers as L
from jaxdl import losses
from jaxdl.data import (
    Bucketize,
    Classes,
    Cross,
    DatePart,
    Hash,
    Index,
    Log,
    OneHot,
    PassThrough,
    Standardize,
    Table,
    Tags,
    UnseenValuesWarning,
    Vectorizer,
    Window,
)

OLD = pd.DataFrame(
    {
        "user": ["ann", "bo", "ann", "cy"],
        "site": [1, 2, 2, 1],
        "plan": ["free", "pro", "free", "free"],
        "tags": [["x", "y"], ["y"], [], ["y"]],
        "age": [20.0, 30, 40, None],
        "t": [0, 1, 2, 3],
        "pet": ["cat", "dog", "dog", "eel"],
        "spend": [10.0, 300, 20, 50],
    }
)
NEW = OLD.assign(
    user=["al", "al", "bo", "di"],
    site=[0, 2, 2, 3],
    plan=["basic", "pro", "zero", "free"],
    tags=[["a"], ["y", "b"], [], ["y"]],
    age=[90.0, 91, 92, 93],
    pet=["ant", "dog", "dog", "bee"],
)
INPUTS = {
    "ids": [Index("user", unseen="ignore"), Hash("user", 3), Index("site", unseen="ignore")],
    "tags": Tags("tags", unseen="ignore"),
    "other": [OneHot("plan", unseen="ignore"), Standardize("age"), OneHot("site", unseen="ignore")],
}


def model_of(net, vec):
    """With no param or statistic at its starting value."""
    variables = net.init(jax.random.key(0), vec.transform(OLD))
    rng = np.random.default_rng(0)
    moved = jax.tree.map(lambda a: a + rng.random(a.shape, np.float32) / 4, variables)
    return jaxdl.Model(net, *moved, vec)


@pytest.fixture(scope="module")
def model():
    vec = Vectorizer(INPUTS, {"pet": Classes("pet"), "spend": Log("spend", standardize=True)})
    vec = vec.fit(OLD)
    nodes = {
        "rows": (jaxdl.Sequential([L.Embedding(vec.size("ids"), 2), L.Flatten()]), "ids"),
        "bag": (jaxdl.Sequential([L.Embedding(9, 2, sparse=True), L.GlobalAvgPool()]), "tags"),
        "norm": (L.BatchNorm(), "other"),
        "merge": (L.Merge(), "rows", "norm", "bag"),
        "hidden": (jaxdl.Sequential([L.Activation("tanh"), L.Dense(4)]).freeze("*"), "merge"),
        "pet": (L.Output(3, loss=losses.CrossEntropy(class_weights=[1, 2, 3])), "hidden"),
        "spend": (L.Output(1, loss="mse"), "merge"),
    }
    return model_of(jaxdl.Graph(list(INPUTS), nodes, ["pet", "spend"]), vec)


def test_a_request_in_any_form_gives_what_the_file_does(model, tmp_path):
    OLD.to_csv(tmp_path / "rows.csv")
    expected, rows = model.predict(tmp_path / "rows.csv"), OLD.to_dict("records")
    spelled = [{f" {name.upper()}": cell for name, cell in row.items()} for row in rows]
    named = list(OLD.itertuples())
    assert model.predict([])["pet"].shape == (0, 3)
    for given_rows in (rows, spelled, named, OLD.to_dict("list"), Table(rows), rows * 20):
        np.testing.assert_allclose(model.predict(given_rows)["pet"][:4], expected["pet"], rtol=1e-5)
    for one in (rows[1], named[1], OLD.iloc[1], Table(rows[1])):
        np.testing.assert_allclose(model.predict(one)["pet"], expected["pet"][1:2], rtol=1e-5)


def test_a_faulty_request_is_named(model):
    row = OLD.to_dict("records")[0]
    with pytest.raises(ValueError, match="no column 'age'.*Did you mean 'ages'.*give None"):
        model.predict({name.replace("age", "ages"): cell for name, cell in row.items()})
    with pytest.raises(ValueError, match="'age' holds 'old' in row 1"):
        model.predict([row, row | {"age": "old"}])
    with pytest.raises(ValueError, match="no column 'user'"):
        model.predict({"something": 1, "else": 2})


def test_a_request_of_plain_values_never_reaches_arrow(model, monkeypatch):
    monkeypatch.setattr(Vectorizer, "transform", None)
    row = OLD.to_dict("records")[0] | {"user": "New-7", "age": None}
    assert model.predict(row)["pet"].shape == (1, 3)
    assert model.predict({name: [cell] * 2 for name, cell in row.items()})["pet"].shape == (2, 3)


def test_a_request_whose_cells_are_all_lists():
    vec = Vectorizer({"tags": Tags("tags")}).fit(OLD)
    model = model_of(jaxdl.Sequential([L.Embedding(3, 2), L.GlobalAvgPool()]), vec)
    expected = model.predict(OLD)
    np.testing.assert_allclose(model.predict({"tags": ["x", "y"]}), expected[:1], rtol=1e-6)
    np.testing.assert_allclose(model.predict({"tags": list(OLD["tags"])}), expected, rtol=1e-6)
    np.testing.assert_allclose(model.predict({"tags": OLD["tags"]}), expected, rtol=1e-6)
    with pytest.warns(UnseenValuesWarning, match="'z'"):
        model.predict({"tags": ["z"]})


WORDS = ["a", " A. ", "a  b", "é", "e\u0301", "TRUE", "y", "No", "", " ", "NA", "nan", "a\x1f", "-"]
DIGITS = ["7", "7.0", "007", "-0.0", "1e5", "1.2E+15", "1,5", " 3", "2.50", "1_0", "٣", "-1"]
SCALARS = st.one_of(
    st.sampled_from([None, True, False, *WORDS, *DIGITS, 2**70, np.float32(0.1), np.int64(7)]),
    st.integers(-2, 8),
    st.floats(),
)
TIMES = st.one_of(
    st.sampled_from([None, "", "01/02/2024", "1/2/2024 1:30 PM", "2024-12-25", 5, pd.NaT]),
    st.datetimes(timezones=st.none() | st.just(dt.UTC)).flatmap(
        lambda time: st.sampled_from([time, time.date(), time.isoformat()])
    ),
)
CASES = [
    *(
        ([e], ["a", 7, True, None, "é", "a b"], SCALARS)
        for e in (Index("c"), OneHot("c", fold=True))
    ),
    ([Index("c", unseen="error")], [True, False], SCALARS),
    ([Hash("c", 999), Hash("c", 99, fold=True), Cross(["c", "d"], 999)], [1], SCALARS),
    ([Standardize("c", missing="indicator"), Bucketize("c", 3)], range(7), SCALARS),
    ([Log("c", missing=2), Bucketize("c", 3, smooth=True), "d"], range(7), SCALARS),
    ([PassThrough("c", missing=0)], [[1, 2]], st.lists(SCALARS, min_size=1, max_size=2)),
    (Tags("c"), [["a", "7"]], st.lists(SCALARS, max_size=3)),
    (
        [
            DatePart("c", part, timezone="Asia/Tokyo", missing="zeros")
            for part in ("weekday", "hour", "day", "month", "year")
        ]
        + [DatePart("c", "working_day", holidays=["2024-12-25"], timezone="UTC", missing="zeros")],
        ["13/01/2024 10:00"],
        TIMES,
    ),
]


@pytest.mark.parametrize(("encoders", "known", "cells"), CASES, ids=range(len(CASES)))
def test_the_quick_way_gives_what_the_general_one_does(encoders, known, cells):
    vec = Vectorizer({"x": encoders}).fit({"c": known, "d": [1] * len(known)})
    quick_rows = []

    @settings(max_examples=70)
    @given(cells)
    def check(cell):
        rows = [{"c": cell, "d": 1}]
        with warnings.catch_warnings(record=True, action="always") as quick_warnings:
            quick = vec.requests.encode(rows)
        if quick is not None:
            with warnings.catch_warnings(record=True, action="always") as others:
                general = vec.transform(rows)
            expected = general.features, general.feature_masks or {}
            jax.tree.map(np.testing.assert_array_equal, quick, expected)
            assert [str(w.message) for w in quick_warnings] == [str(w.message) for w in others]
            quick_rows.append(cell)

    check()
    assert len(quick_rows) >= 3


def test_evaluation_is_in_the_labels_units(model):
    found = model.evaluate(OLD, metrics={"spend/worst": lambda guess, label: label})
    guesses = model.vectorizer.decode("spend", model.predict(OLD))
    assert found["spend/mae"] == pytest.approx(
        metrics.mean_absolute_error(OLD["spend"], guesses), 1e-5
    )
    assert found["spend/r2"] == pytest.approx(metrics.r2_score(OLD["spend"], guesses), 1e-5)
    assert found["spend/worst"] == pytest.approx(OLD["spend"].mean(), 1e-5)
    encoded = model.vectorizer.transform(OLD)
    plain = jaxdl.evaluate(model.net, model.params, model.state, encoded)
    assert found["loss"] == pytest.approx(plain["loss"])
    assert found["pet/accuracy"] == plain["pet/accuracy"]
    for table in (OLD.to_dict("list"), OLD.to_dict("records"), encoded):
        assert model.evaluate(table)["spend/mse"] == pytest.approx(found["spend/mse"])
    with pytest.raises(ValueError, match="no column 'spend'"):
        model.evaluate(OLD.drop(columns="spend"))


def test_extending_keeps_every_id_feature_class_and_scale(model):
    vec = model.vectorizer
    wider = vec.extend(NEW)
    old, new = vec.transform(OLD), wider.transform(OLD)
    jax.tree.map(np.testing.assert_array_equal, old.labels, new.labels)
    for name in ("ids", "tags"):
        np.testing.assert_array_equal(new.features[name], old.features[name])
    np.testing.assert_array_equal(
        new.features["other"], np.pad(old.features["other"], ((0, 0), (0, 4)))
    )
    assert wider.feature_names("other")[5:] == ["plan=basic", "plan=zero", "site=0", "site=3"]
    assert wider.vocabulary("pet") == ("cat", "dog", "eel", "ant", "bee")
    rows = wider.transform(NEW).features
    assert rows["ids"][:, [0, 2]].tolist() == [[10, 12], [10, 9], [2, 9], [11, 13]]
    assert rows["other"][0, 5:].tolist() == [1, 0, 1, 0]
    assert (wider.unseen(NEW), wider.extend(OLD)) == ({}, wider)
    request = wider.requests.encode(NEW.to_dict("records"))[0]
    jax.tree.map(np.testing.assert_array_equal, request, rows)
    assert wider.stream(OLD).encoding_checksum != vec.stream(OLD).encoding_checksum


def test_extending_follows_the_limits():
    vec = Vectorizer({"x": Index("c", min_count=2, max_size=3)}).fit({"c": list("aab")})
    assert vec.extend({"c": list("aaaabccdddeeef")}).vocabulary("x") == ("a", "d", "e")
    with pytest.raises(ValueError, match="more than 1,000 values"):
        Vectorizer({"x": OneHot("c")}).fit({"c": range(999)}).extend({"c": [-1, -2]})


@pytest.mark.slow
def test_a_grown_model_scores_as_before_and_learns_the_rest(model, tmp_path):
    grown = model
    for month in (NEW[:2], NEW):
        grown = grown.grow(grown.vectorizer.extend(month))
    jaxdl.save(tmp_path, grown.net, grown.params, grown.state, vectorizer=grown.vectorizer)
    grown = jaxdl.load(tmp_path)
    for table in (OLD, NEW):  # what is new starts as what was unknown
        before, after = model.predict(table), grown.predict(table)
        np.testing.assert_allclose(after["spend"], before["spend"], atol=1e-5)
        np.testing.assert_allclose(after["pet"], np.pad(before["pet"], ((0, 0), (0, 2))), atol=3e-6)
    assert grown.net.frozen_paths == model.net.frozen_paths
    start = {"params": grown.params, "state": grown.state, "progress": False}
    result = jaxdl.fit(
        grown.net, optax.adam(0.2), grown.vectorizer.transform(NEW), epochs=150, **start
    )
    trained = jaxdl.Model(grown.net, result.params, result.state, grown.vectorizer)
    assert trained.evaluate(NEW)["pet/accuracy"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "layers",
    [
        [L.GRU(3, return_sequences=False)],
        [L.Bidirectional(L.SimpleRNN(2)), L.GlobalAvgPool()],
        [L.Conv1D(2, 2), L.GlobalMaxPool()],
        [L.PReLU(), L.Flatten(), L.Dropout(0.5), L.Dense(2)],
        [L.Subset(0, 2), L.Flatten()],
    ],
)
def test_windows_are_saved_served_and_grown(layers, tmp_path):
    window = Window([OneHot("plan"), Standardize("age")], 3, time="t", step=1, by="site")
    model = model_of(jaxdl.Sequential(layers), Vectorizer({"x": window}).fit(OLD))
    expected = jaxdl.predict(model.net, model.params, model.state, model.vectorizer.transform(OLD))
    grown = model.grow(model.vectorizer.extend(NEW))
    with warnings.catch_warnings(action="error"):
        jaxdl.save(tmp_path, grown.net, grown.params, grown.state, vectorizer=grown.vectorizer)
    found = jaxdl.load(tmp_path).predict(OLD[::-1].to_dict("records"))
    np.testing.assert_allclose(found[::-1], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("encoder", "layers", "message"),
    [
        (
            OneHot("plan"),
            [L.LayerNorm(), L.Output(3)],
            r"'layer_norm_0' \(LayerNorm\): new features",
        ),
        (OneHot("plan"), [L.Activation("softmax"), L.Dense(3)], "'activation_0'"),
        (OneHot("plan"), [L.Lambda(abs), L.Output(3)], "'lambda_0'"),
        (OneHot("plan"), [L.Dropout(0.1)], "it is an output"),
        ("t", [L.Output(1, loss="binary_cross_entropy")], "5 classes need a unit each"),
        ("t", [L.Dense(3), L.Loss()], r"'loss_0' \(Loss\)"),
        (
            Index("user"),
            [L.Embedding(4, 2), L.Output(4, tied_to="embedding_0")],
            "'output_0'.*tied",
        ),
    ],
)
def test_a_layer_that_cannot_be_followed_is_named(encoder, layers, message):
    model = model_of(
        jaxdl.Sequential(layers), Vectorizer({"x": encoder}, {"y": Classes("pet")}).fit(OLD)
    )
    with pytest.raises(ValueError, match=f"Cannot grow .*{message}"):
        model.grow(model.vectorizer.extend(NEW))


@pytest.mark.slow
def test_growing_needs_an_extension_and_one_meaning_for_each_weight(model):
    with pytest.raises(ValueError, match=r"old values of 'user' otherwise.*extend\(table\)"):
        model.grow(model.vectorizer.fit(pd.concat([OLD, NEW])))
    with pytest.raises(ValueError, match="merge_lora"):
        model.lora("spend/kernel", rank=1).grow(model.vectorizer.extend(NEW))
    nodes = {"one": (L.Embedding(4, 2), "a"), "two": (L.Shared("one"), "b")}
    vec = Vectorizer({"a": Index("user"), "b": Index("site")}).fit(OLD)
    with pytest.raises(ValueError, match="'two'.*shares the weights of 'one'"):
        model_of(jaxdl.Graph(["a", "b"], nodes, ["one", "two"]), vec).grow(vec.extend(NEW))
