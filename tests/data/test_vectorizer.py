import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import optax
import pandas as pd
import pytest

import jaxdl
from jaxdl import layers as L
from jaxdl.data import (
    Classes,
    DatePart,
    Hash,
    Index,
    OneHot,
    PassThrough,
    Standardize,
    Vectorizer,
)

TABLE = {
    "user": ["ann", "bo", "ann", "cy"],
    "ip": [10, 11, 12, 13],
    "plan": ["free", "pro", "free", "free"],
    "when": ["2024-12-24T23:30Z", "2024-12-26T09:00Z", "2024-12-28T09:00Z", "2024-12-30T09:00Z"],
    "price": [2.0, 6.0, None, None],
    "visits": [1, 2, None, 4],
    "pet": ["dog", "cat", "Dog", None],
    "spend": [10, 30, 10, 30],
    "weight": [1, 2, 0.5, 0],
}


def everything():
    return Vectorizer(
        {
            "user": Index("user", min_count=1, max_size=2, unseen="ignore"),
            "ids": [Index("plan"), Hash("ip", 100)],
            "other": [
                OneHot("plan"),
                DatePart("when", "working_day", holidays=["2024-12-25"], timezone="Europe/Oslo"),
                Standardize("price", missing="indicator"),
                PassThrough("visits", missing=-1),
            ],
        },
        {"pet": Classes("pet", aliases={"Dog": "dog"}), "spend": Standardize("spend")},
        weights={"spend": "weight"},
        missing_labels="mask",
    )


def assert_reads_the_table(vec):
    data = vec.transform(TABLE)
    assert data.features["user"].tolist() == [1, 2, 1, 0]
    assert data.features["ids"].tolist() == [[1, 4], [2, 77], [1, 14], [1, 71]]
    assert data.features["other"].tolist() == [
        [1, 0, 0, -1, 0, 1],
        [0, 1, 1, 1, 0, 2],
        [1, 0, 0, 0, 1, -1],
        [1, 0, 1, 0, 1, 4],
    ]
    assert data.labels["pet"].tolist() == [1, 0, 1, 0]
    assert data.label_masks["pet"].tolist() == [True, True, True, False]
    assert data.labels["spend"].tolist() == [-1, 1, -1, 1]
    assert data.weights["spend"].tolist() == [1, 2, 0.5, 0]
    assert data.features["ids"].dtype == data.labels["pet"].dtype == np.int32
    assert data.features["other"].dtype == np.float32


def test_every_kind_of_column():
    vec = everything().fit(TABLE)
    assert_reads_the_table(vec)
    assert [vec.size(name) for name in ("user", "ids", "other", "pet")] == [3, 103, 6, 2]
    assert vec.feature_names("other") == [
        *("plan=free", "plan=pro", "when working_day=true", "price", "price is missing", "visits"),
    ]


def test_fit_returns_a_copy_that_ignores_the_order_of_rows():
    vec = everything()
    assert vec.fit(TABLE) == vec.fit(pd.DataFrame(TABLE)[::-1]) != vec
    with pytest.raises(ValueError, match=r"not fitted.*vec = vec.fit\(table\)"):
        vec.transform(TABLE)


def test_rows_without_labels():
    vec, table = everything().fit(TABLE), pd.DataFrame(TABLE).drop(columns=["pet", "weight"])
    with pytest.raises(ValueError, match="no column 'pet', 'weight'.*pass labels=False"):
        vec.transform(table)
    data = vec.transform(table, labels=False)
    assert (len(data), data.labels, data.weights) == (4, None, None)
    assert vec.transform(table[:0], labels=False).features["other"].shape == (0, 6)


@pytest.mark.parametrize("label", ["y", Standardize("y"), Classes("y"), OneHot("y")])
def test_a_label_is_never_made_up(label):
    table = {"x": [1, 2, 3], "y": [5, None, 7]}
    with pytest.raises(ValueError, match=r"'y' holds None in row 1 .*missing_labels='mask'"):
        Vectorizer({"x": "x"}, {"y": label}).fit(table).transform(table)
    vec = Vectorizer({"x": "x"}, {"y": label}, missing_labels="mask").fit(table)
    assert vec.transform(table).label_masks["y"].tolist() == [True, False, True]
    assert not vec.transform({"x": [1], "y": [None]}).label_masks["y"].any()


def test_predictions_map_back_to_names_and_scales():
    vec = everything().fit(TABLE)
    for predictions in ([[0.2, 0.8], [0.9, 0.1]], [[0.8], [0.1]], [0.8, 0.1], [1, 0]):
        assert vec.decode("pet", predictions).tolist() == ["dog", "cat"]
    assert vec.decode("spend", {"spend": np.array([[-1.0], [0.5]])}).tolist() == [[10], [25]]
    for wrong in ([2], [-1], [[0.1, 0.2, 0.7]], [np.nan]):
        with pytest.raises(ValueError, match="has 2 classes"):
            vec.decode("pet", wrong)


def test_classes_are_in_the_order_of_their_numbers_or_as_named():
    table = {"x": [0] * 3, "y": [10, 9, 2]}
    assert Vectorizer({"x": "x"}, {"y": Classes("y")}).fit(table).vocabulary("y") == (
        "2",
        "9",
        "10",
    )
    vec = Vectorizer({"x": "x"}, {"y": Classes("y", names=[10, 2, 9, 5])}).fit(table)
    assert vec.transform(table).labels["y"].tolist() == [0, 2, 1]
    with pytest.raises(ValueError, match="holds '10.' in row 0 .*Did you mean '10'.*aliases="):
        vec.transform({"x": [0], "y": ["10."]})
    with pytest.raises(ValueError, match="two or more classes"):
        Vectorizer({"x": "x"}, {"y": Classes("x")}).fit(table)


def test_one_column_of_weights_serves_every_output():
    vec = Vectorizer({"x": "ip"}, {"y": "spend"}, weights="weight").fit(TABLE)
    assert vec.transform(TABLE).weights.tolist() == TABLE["weight"]
    with pytest.raises(ValueError, match="'weight' holds -1 in row 2 .*negative"):
        vec.transform(TABLE | {"weight": [1, 1, -1, 1]})


def test_a_result_past_the_limit_is_refused():
    vec = Vectorizer({"x": OneHot("ip")}).fit(TABLE)
    assert vec.transform(TABLE, max_bytes=64).features["x"].nbytes == 64
    with pytest.raises(ValueError, match=r"max_bytes=63.*\.stream\(table\)"):
        vec.transform(TABLE, max_bytes=63)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Vectorizer({"x": [Index("user"), "price"]}), r"mixes the ids of Index\('user'\)"),
        (lambda: Vectorizer([Index("user")]), "must be a dict"),
        (lambda: Vectorizer({"x": Index}), r"inputs\['x'\] must be an encoder"),
        (lambda: Vectorizer({}), "at least one input"),
        (lambda: Vectorizer({"x": "a"}, {"click": "b"}, weights={"clik": "w"}), "mean 'click'"),
        (lambda: Vectorizer({"x": "a"}, weights=OneHot("w")), "weights must be"),
        (lambda: everything().fit(TABLE).size("users"), "Did you mean 'user'"),
        (lambda: everything().fit(TABLE).vocabulary("ids"), "not a lone Index"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_saving_loses_nothing(tmp_path):
    vec = everything().fit(TABLE | {"price": [0.1, 0.7, 1 / 3, None], "user": list('é"\n😀')})
    everything().fit(TABLE).save(tmp_path / "new" / "folder")
    vec.save(tmp_path / "new" / "folder")
    assert Vectorizer.load(tmp_path / "new" / "folder") == vec == pickle.loads(pickle.dumps(vec))
    assert os.listdir(tmp_path / "new" / "folder") == ["vectorizer.json"]


def test_a_tilde_is_the_home_folder_and_a_url_is_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    vec = Vectorizer({"x": "x"}).fit({"x": [1]})
    vec.save("~/vec")
    assert Vectorizer.load(tmp_path / "home" / "vec") == Vectorizer.load("~/vec") == vec
    with pytest.raises(ValueError, match="is a URL"):
        vec.save("nowhere://bucket/vec")


def test_the_first_format_still_opens():
    assert_reads_the_table(Vectorizer.load(Path(__file__).parent / "vectorizer_v1"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-20], "is damaged"),
        (lambda text: text.replace('"Hash"', '"eval"'), "is damaged.*eval"),
        (lambda text: json.dumps(json.loads(text) | {"version": 3}), "version 3.*Upgrade"),
    ],
)
def test_a_file_that_cannot_be_opened_says_why(change, message, tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no vectorizer.json"):
        Vectorizer.load(tmp_path)
    everything().fit(TABLE).save(tmp_path)
    path = tmp_path / "vectorizer.json"
    path.write_text(change(path.read_text()))
    with pytest.raises(jaxdl.FormatError, match=message):
        Vectorizer.load(tmp_path)


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    """A model, trained from a file, of clicks that even users make on weekends and odd ones not."""
    rng = np.random.default_rng(0)
    user, day = rng.integers(20, size=1000), rng.integers(7, size=1000)
    table = pd.DataFrame({"user": user + 2**60, "day": day, "click": (user % 2 == 0) == (day > 4)})
    path = tmp_path_factory.mktemp("clicks") / "clicks.csv"
    table.to_csv(path, index=False)
    vec = Vectorizer(
        {"user": Index("user"), "day": [OneHot("day")], "noise": Hash("day", 4)},
        {"click": Classes("click")},
    ).fit(path)
    nodes = {
        "users": (L.Embedding(vec.size("user"), 4), "user"),
        "hashes": (L.Embedding(vec.size("noise"), 2), "noise"),
        "merge": (L.Merge(), "users", "day", "hashes"),
        "hidden": (L.Dense(16, activation="relu"), "merge"),
        "click": (L.Output(1, loss="binary_cross_entropy"), "hidden"),
    }
    net = jaxdl.Graph(inputs=["user", "day", "noise"], nodes=nodes, outputs=["click"])
    result = jaxdl.fit(net, optax.adam(0.03), vec.stream(path), epochs=10, progress=False)
    return table, path, vec, (net, result.params, result.state)


def test_a_stream_trains_predicts_and_evaluates(clicks):
    table, path, vec, model = clicks
    predictions = jaxdl.predict(*model, vec.stream(path, labels=False))
    assert (vec.decode("click", predictions) == "true").tolist() == table["click"].tolist()
    assert jaxdl.evaluate(*model, vec.stream(table))["accuracy"] == 1


@pytest.mark.slow
def test_another_process_serves_raw_rows(clicks, tmp_path):
    table, _, vec, model = clicks
    jaxdl.save(tmp_path / "model", *model, vectorizer=vec)
    table[["day", "user"]].astype({"user": str, "day": float}).to_parquet(tmp_path / "new.parquet")
    code = "import jaxdl, numpy; numpy.save('out', jaxdl.load('model').predict('new.parquet'))"
    environment = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
    expected = jaxdl.predict(*model, vec.transform(table))
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-6)


@pytest.mark.slow
def test_the_extra_is_needed_only_to_read_rows():
    code = f"""if True:
        import sys
        sys.modules.update(dict.fromkeys(["pyarrow", "duckdb", "pandas", "polars", "pyspark"]))
        from jaxdl.data import Vectorizer
        vec = Vectorizer.load({str(Path(__file__).parent / "vectorizer_v1")!r})
        print(vec.size("user"))
        vec.transform({{}})
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "3\n"
    assert "extra 'tables'" in done.stderr.splitlines()[-1]


@pytest.mark.slow
def test_the_census_experiment_reaches_the_published_range(shared_data):
    from experiments import adult

    evaluation = adult.run(shared_data)
    assert np.sum(evaluation["confusion_matrix"]) == 16_281
    assert evaluation["auc"] >= 0.905
