"""Tags, vectors, crosses, buckets, logarithms, days and years, and windows."""

import datetime as dt
import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.preprocessing import KBinsDiscretizer, StandardScaler

from jaxdl import data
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
    Tags,
    Vectorizer,
    Window,
)
from jaxdl.data.vectorizing import buckets
from tests.data.test_encoders import chunks_of, encode, encoded, fitted

TAGS = [["b", "a", "a"], [], None, [" a", "", "c"]]


def with_mask(vec, table):
    rows = vec.transform(table, labels=False)
    return np.where(rows.feature_masks["x"], rows.features["x"].reshape(len(rows), -1), -1).tolist()


@pytest.mark.parametrize(
    ("cells", "sep"),
    [
        (TAGS, None),
        (pd.Series([tags and np.array(tags) for tags in TAGS]), None),
        (pl.Series(TAGS, dtype=pl.List(pl.Categorical)).to_arrow(), None),
        ([tags if tags is None else str(tags) for tags in TAGS], None),
        (["b|a|a", "", None, " a||c"], "|"),
    ],
)
def test_tags_are_ids_with_a_mask(cells, sep):
    vec = fitted(Tags("c", sep=sep), cells)
    assert (vec.vocabulary("x"), vec.size("x")) == (("a", "b", "c"), 4)
    assert with_mask(vec, {"c": cells}) == [[2, 1, 1], [-1] * 3, [-1] * 3, [1, 3, -1]]
    assert encode(vec, cells)[1].tolist() == [0, 0, 0]


def test_tags_that_are_unknown_or_too_many():
    vec = fitted(Tags("c"), [[7, 8], [7]])
    with pytest.warns(data.UnseenValuesWarning, match="'9'"):
        assert with_mask(vec, {"c": [["9", 8.0]]}) == [[0, 2]]
    with pytest.warns(UserWarning, match="cut to the 2 tags"):
        assert with_mask(vec, {"c": [[8, 8, 7]]}) == [[2, 2]]
    assert fitted(Tags("c", length=1), [["a", "b"]]).vocabulary("x") == ("a",)
    with pytest.raises(ValueError, match=r"\['a', 'z'\] in row 1 .*not seen"):
        encode(fitted(Tags("c", unseen="error"), [["a", "b"]]), [["a", "b"], ["a", "z"]])
    with pytest.raises(ValueError, match="over 1,000 tags"):
        fitted(Tags("c"), [list(range(1001))])
    with pytest.raises(ValueError, match="give Tags a sep="):
        fitted(Tags("c"), ["a,b"])


VECTORS = [[0.5, 0, 2], [0, 3, 0]]
AS_IN_SPARK = [
    {"type": 1, "size": None, "indices": None, "values": VECTORS[0]},
    {"type": 0, "size": 3, "indices": [1], "values": [3.0]},
]


@pytest.mark.parametrize(
    "cells",
    [
        VECTORS,
        np.array(VECTORS),
        pd.Series(list(np.array(VECTORS))),
        pa.array(VECTORS, pa.list_(pa.float32(), 3)),
        list(map(str, VECTORS)),
        pa.array(AS_IN_SPARK),
    ],
)
def test_a_bare_name_takes_vectors(cells):
    vec = fitted("c", cells)
    assert vec.feature_names("x") == ["c[0]", "c[1]", "c[2]"]
    assert encode(vec, cells).tolist() == VECTORS
    assert encode(vec, cells[1:]).tolist() == VECTORS[1:]


def test_vectors_that_are_absent_or_of_another_size(monkeypatch):
    assert encoded(PassThrough("c", missing=9), [None, [1, None]]).tolist() == [[9, 9], [1, 9]]
    with pytest.raises(ValueError, match="None in row 1 .*no value"):
        encoded("c", [[1, 2], None])
    with pytest.raises(ValueError, match="the fitted vectors have 3 entries"):
        encode(fitted("c", VECTORS), [[1, 2]])
    chunks_of(monkeypatch, 1)
    with pytest.raises(ValueError, match=r"sizes \[1, 2\]"):
        fitted("c", [[1, 2], [3]])


def test_a_cross_is_the_hash_of_both_values():
    table = {"a": ["x", "xy", "x", None], "b": ["yz", "z", "yz", 7.0]}
    ids = Vectorizer({"x": Cross(["a", "b"], 10**6)}).fit(table).transform(table).features["x"]
    joined = ["x\x1fyz", "xy\x1fz"]
    assert ids[:2].tolist() == encoded(Hash("c", 10**6), joined).tolist()
    assert (ids[0] == ids[2], len(set(ids))) == (True, 3)


def test_buckets_are_the_quantiles():
    values = np.random.default_rng(0).lognormal(size=1000)
    oracle = KBinsDiscretizer(8, encode="onehot-dense", quantile_method="averaged_inverted_cdf")
    expected = oracle.fit_transform(values[:, None])
    np.testing.assert_array_equal(encoded(Bucketize("c", 8), values), expected)
    vec = fitted(Bucketize("c", 2), [1, 2, 3, 4])
    assert vec.feature_names("x") == ["c in [-inf, 3)", "c in [3, inf)"]
    assert encode(vec, [-9, 3, 99, None]).tolist() == [[1, 0], [0, 1], [0, 1], [0, 0]]


def test_a_frequent_number_takes_only_one_bucket():
    assert encoded(Bucketize("c", 4), [0] * 91 + list(range(1, 10))).sum(0).tolist() == [
        91,
        3,
        3,
        3,
    ]


def test_smooth_buckets_rise_across_their_range():
    vec = fitted(Bucketize("c", 2, smooth=True), [0, 1, 2, 6])
    found = encode(vec, [-1, 1, 3, 7, None]).tolist()
    assert found == [[1, 0, 0], [1, 0.5, 0], [1, 1, 0.25], [1, 1, 1], [0, 0, 0]]


def test_quantiles_of_many_numbers_are_close_and_ignore_the_order(monkeypatch):
    monkeypatch.setattr(buckets, "_MOST_CELLS", 512)
    chunks_of(monkeypatch, 700)
    values = np.append(1.7e9 + np.random.default_rng(0).normal(size=4999), -5)
    vec = fitted(Bucketize("c", 5), values)
    assert vec == fitted(Bucketize("c", 5), np.sort(values))
    np.testing.assert_allclose(encode(vec, values).sum(0), 1000, rtol=0.05)


def test_logarithms_and_their_way_back():
    table = {"x": [0, 0, 0], "c": [0.0, 9, 999]}
    logs = np.log1p(table["c"])[:, None]
    np.testing.assert_allclose(encoded(Log("c"), table["c"]), logs, rtol=1e-6)
    vec = Vectorizer({"x": "x"}, {"y": Log("c", standardize=True)}).fit(table)
    labels = vec.transform(table).labels["y"]
    np.testing.assert_allclose(labels, StandardScaler().fit_transform(logs)[:, 0], atol=1e-6)
    np.testing.assert_allclose(vec.decode("y", labels), table["c"], rtol=1e-5, atol=1e-5)
    assert encoded(Log("c", shift=0, missing=1), [None]).item() == 0
    with pytest.raises(ValueError, match="-1 in row 1 .*no logarithm with shift=1"):
        fitted(Log("c"), [3, -1])


@settings(max_examples=15)
@given(st.lists(st.dates(dt.date(1900, 1, 1), dt.date(2200, 1, 1)), min_size=1))
def test_the_day_and_the_year(days):
    x = encoded([DatePart("c", "day"), DatePart("c", "year")], days)
    assert (x[:, :31].argmax(1) + 1).tolist() == [day.day for day in days]
    years = StandardScaler().fit_transform([[day.year] for day in days])
    np.testing.assert_allclose(x[:, 31:], years, atol=1e-5)


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.integers(-4, 9)), min_size=1, unique=True),
    st.integers(1, 4),
    st.integers(0, 2),
    st.sampled_from([0.1, "1h", "1mo", None]),
)
def test_a_window_holds_its_own_series_at_the_right_times(rows, length, lag, step):
    def time(tick):
        if step == "1mo":
            return (pd.Timestamp("2024-01-31") + pd.DateOffset(months=tick)).strftime("%d/%m/%Y")
        start = pd.Timestamp("2024-03-31", tz="Europe/Oslo")  # the clocks change at 2
        return start + pd.Timedelta(hours=tick) if step == "1h" else tick * 0.1

    def expected(shop, tick):
        wanted = range(tick - lag - length + 1, tick - lag + 1)
        if step is None:
            ticks = sorted(t for s, t in rows if s == shop and t <= tick)
            wanted = ([None] * 9 + ticks)[-length - lag :][:length]
        return [rows.index((shop, t)) if (shop, t) in rows else -1 for t in wanted]

    table = [{"shop": s, "t": time(t), "n": n} for n, (s, t) in enumerate(rows)]
    window = Window("n", length, time="t", step=step, by="shop", lag=lag)
    with pytest.MonkeyPatch.context() as monkeypatch:
        chunks_of(monkeypatch, 3)
        found = with_mask(Vectorizer({"x": window}).fit(table), table)
    assert found == [expected(*row) for row in rows]


@pytest.mark.parametrize(
    ("step", "later", "earlier"),
    [
        (None, "2024-01-01 10:00:00.9", "2024-01-01 10:00:00.1"),
        ("1w", "2024-01-14", "2024-01-01"),  # the last and the first day of two weeks
        ("1D", "2024-01-02", "2024-01-01"),
        (np.timedelta64(15, "m"), "2024-01-01 10:15", "2024-01-01 10:00"),
    ],
)
def test_times_that_are_one_step_apart(step, later, earlier):
    table = {"t": [later, earlier], "n": [2, 1]}
    vec = Vectorizer({"x": Window("n", 2, time="t", step=step)}).fit(table)
    assert with_mask(vec, table) == [[1, 2], [-1, 1]]


def test_the_row_to_forecast_needs_no_value_and_sees_none_of_its_time():
    window = Window("n", 2, time="t", step=None, lag=1)
    vec = Vectorizer({"x": window}, {"y": "n"}).fit({"t": [1], "n": [1]})
    table = {"t": [1, 2, 3, 3], "n": [10, 20, None, None]}
    assert with_mask(vec, table) == [[-1, -1], [-1, 10], [10, 20], [10, 20]]


@pytest.mark.parametrize(
    ("options", "times", "message"),
    [
        ({"step": 1}, [1, 1], "in row 1 .*same step.*by="),
        ({"step": "1d"}, ["2024-01-01 08:00", "2024-01-01 09:00"], "same step of 1d"),
        ({"step": 1}, [1, None], "needs a time in every row"),
        ({"step": 1}, ["2024-01-01", "2024-01-02"], "a step like '1h'"),
        ({"step": "1d"}, ["2024-01-01T08:00Z"] * 2, "timezone="),
        ({"step": "hourly"}, [1, 2], "step must be like"),
    ],
)
def test_times_that_make_no_window(options, times, message):
    table = {"t": times, "n": [1, 2]}
    with pytest.raises(ValueError, match=message):
        Vectorizer({"x": Window("n", 2, time="t", **options)}).fit(table).transform(table)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Vectorizer({"x": Window("n", 2, time="t", step=1)}, {"y": Log("N")}), "lag=1"),
        (lambda: Vectorizer({"x": [Tags("a"), Index("b")]}), "an input of its own"),
        (lambda: Vectorizer({"x": "x"}, {"y": Tags("a")}), "not labels"),
        (lambda: EVERYTHING.fit(TABLE).stream(TABLE), "Window of past .*transform"),
        (lambda: Cross("a", "b"), r"Cross\(\['site', 'hour'\]"),
        (lambda: Bucketize("a", 1), "from 2 to 1,000"),
        (lambda: Log("a", missing="mean"), "needs standardize=True"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


TABLE = {
    "shop": ["A", "a.", "b", "a"],
    "day": ["13/01/2023", "14/01/2023", "14/01/2025", "16/01/2025"],
    "tags": ["x|y", "y", "", "y"],
    "point": [[1, 2], [3, 4], [5, 6], [7, 8]],
    "sold": [0, 1, 3, 7],
    "good": [True, False, True, True],
}
LATER = TABLE | {"shop": ["c"] * 4, "good": ["maybe"] * 4}
EVERYTHING = Vectorizer(
    {
        "past": Window(["sold"], 2, time="day", step=dt.timedelta(days=1), by="shop", lag=1),
        "tags": Tags("tags", sep="|"),
        "ids": [Index("shop", fold=True), Cross(["shop", "good"], 1)],
        "other": [
            OneHot("shop", fold=True),
            "point",
            Bucketize("sold", 2),
            DatePart("day", "year"),
        ],
    },
    {"sold": Log("sold"), "good": Classes("good")},
    weights="sold",
)


def test_the_second_format_still_opens(tmp_path):
    vec = Vectorizer.load(Path(__file__).parent / "vectorizer_v2")
    rows = vec.transform(TABLE | {"shop": ["a", "a", "b", "c"], "sold": [5, 1, 3, 7]})
    assert rows.features["past"][1].tolist() == [[0], [5]]
    assert rows.feature_masks["past"].sum() == 1
    assert rows.features["tags"].tolist() == [[2, 1], [1, 0], [0, 0], [1, 0]]
    assert rows.features["ids"].tolist() == [[1, 3], [1, 3], [2, 3], [4, 3]]
    assert rows.features["other"][[1, 3]].tolist() == [
        [1, 0, 3, 4, 1, 0, -1, 0],
        [0, 0, 7, 8, 0, 1, 1, 1],
    ]
    np.testing.assert_allclose(rows.labels["sold"], np.log([6, 2, 4, 8]), rtol=1e-6)
    assert vec.vocabulary("good") == ("false", "true", "maybe")
    vec.save(tmp_path)
    again = EVERYTHING.fit(TABLE).extend(LATER)
    assert Vectorizer.load(tmp_path) == vec == again == pickle.loads(pickle.dumps(vec))


def test_a_vectorizer_prints_as_its_code():
    assert eval(repr(EVERYTHING.fit(TABLE)), vars(data)) == EVERYTHING
    plain = Vectorizer({"x": [Standardize("a"), "b'"]}, missing_labels="mask")
    assert repr(plain).count("[Standardize('a'), \"b'\"]") == 1
    assert eval(repr(plain), vars(data)) == plain


def test_no_rows_have_the_shapes_of_some():
    vec = EVERYTHING.fit(TABLE)
    some, none = vec.transform(TABLE), vec.transform({name: [] for name in TABLE})
    assert jax.tree.map(np.shape, some[:0]).features == jax.tree.map(np.shape, none).features
