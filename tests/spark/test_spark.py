import os
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
import pyarrow as pa
import pytest

import jaxdl
from jaxdl import layers as L
from jaxdl import parallel
from jaxdl.data import Classes, DatePart, Hash, Index, OneHot, Standardize, Table, Vectorizer

pytestmark = pytest.mark.slow

UNFITTED = Vectorizer(
    inputs={
        "user": Index("user.id", min_count=2, max_size=30, unseen="ignore"),
        "other": [
            OneHot("plan`"),
            Standardize("price"),
            DatePart("time", "working_day", timezone="UTC"),
        ],
    },
    labels={"click": Classes("click")},
)


def click_log(rows, seed):
    """Even users click on working days, and odd ones on weekends."""
    rng = np.random.default_rng(seed)
    user = rng.integers(30, size=rows)
    times = pd.to_datetime(rng.integers(10**9, size=rows), unit="s", utc=True).as_unit("us")
    columns = {
        "user.id": user + 2**60,
        "plan`": rng.choice(["free", " free", "NA", ""], rows),
        "price": pa.array(rng.normal(1e9, size=rows), mask=rng.random(rows) < 0.1),
        "time": times,
        "click": np.where((user % 2 == 0) == (times.day_of_week < 5), "yes", "no"),
    }
    return pa.table(columns)


ROWS, HELD_OUT = click_log(600, 0), click_log(101, 1)
VEC = UNFITTED.fit(ROWS)


def network(rows=31, sparse=False):
    nodes = {
        "embed": (L.Embedding(rows, 8, sparse=sparse), "user"),
        "merge": (L.Merge(), "embed", "other"),
        "hidden": (L.Dense(16, activation="tanh"), "merge"),
        "click": (L.Output(1, loss="binary_cross_entropy"), "hidden"),
    }
    return jaxdl.Graph(inputs=["user", "other"], nodes=nodes, outputs=["click"])


def initial(net):
    return net.init(jax.random.key(1), VEC.transform(ROWS).features)


def on_spark(frame, net=None, optimizer=None, **options):
    options = {"vectorizer": VEC, "num_workers": 2, "progress": False} | options
    return jaxdl.spark.fit(net or network(), optimizer or optax.sgd(0.5), frame, **options)


@pytest.fixture(scope="module")
def frame(spark):
    return spark.createDataFrame(ROWS).repartition(3).cache()


def test_spark_fits_the_vectorizer_that_one_process_does(spark, frame):
    vec = UNFITTED.fit(frame)
    assert vec.vocabulary("user") == VEC.vocabulary("user")
    expected = VEC.transform(HELD_OUT)
    for found in (vec.transform(HELD_OUT), VEC.transform(spark.createDataFrame(HELD_OUT))):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)

    ties = pa.table({"c": ["é", "b", "Z", "😀", "\uff5a", "a", "a", None, "?"]})
    pruned = Vectorizer(
        {"a": Index("c", max_size=6), "b": Index("c", min_count=2), "c": Hash("c", 5)}
    )
    table = Table(spark.createDataFrame(ties), missing="?")
    assert pruned.fit(table) == pruned.fit(Table(ties, missing="?"))


def test_times_that_spark_saved_keep_their_zone(spark, tmp_path):
    noon = spark.sql("SELECT timestamp '2024-07-01 12:00:00Z' AS time")
    noon.write.parquet(str(tmp_path / "rows"))
    vec = Vectorizer({"x": DatePart("time", "hour", timezone="America/New_York")}).fit(HELD_OUT)
    assert vec.transform(tmp_path / "rows").features["x"].argmax() == 8


def test_fitting_a_vectorizer_names_its_errors(spark, frame):
    with pytest.raises(
        ValueError, match=r"^Column 'plan`' holds ' ?free' in row \d+ .* of partition"
    ):
        Vectorizer({"x": "plan`"}).fit(frame)
    with pytest.raises(ValueError, match=r"^OneHot\('id'\).*more than 1,000 values"):
        Vectorizer({"x": OneHot("id")}).fit(spark.range(1500, numPartitions=2))
    with pytest.raises(ValueError, match="no rows"):
        UNFITTED.fit(frame.limit(0))


@pytest.mark.parametrize("rows", [600, 1], ids=["even shares", "an empty partition"])
def test_two_tasks_take_the_steps_of_one_process(spark, rows):
    net, table = network(), ROWS[:rows]
    params, state = initial(net)
    # Each batch holds every row, so the order in which Spark deals them out does not matter.
    options = {"epochs": 3, "batch_size": 700, "params": params, "state": state, "progress": False}
    expected = jaxdl.fit(
        net, optax.sgd(0.5), VEC.transform(table), validation=VEC.transform(HELD_OUT), **options
    )
    validation = spark.createDataFrame(HELD_OUT) if rows > 1 else HELD_OUT
    result = on_spark(spark.createDataFrame(table), validation=validation, **options)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), result.params, expected.params
    )
    for name in ("loss", "val_loss", "val_auc"):
        np.testing.assert_allclose(result.history[name], expected.history[name], rtol=1e-4)


@pytest.mark.parametrize(
    "strategy", [parallel.ParameterAveraging(frequency=5), parallel.ThresholdSharing()]
)
def test_other_strategies_train_a_model_too_large_for_one_message(frame, strategy, monkeypatch):
    monkeypatch.setattr("jaxdl.spark.fitting._PIECE_BYTES", 100_000)
    net = network(rows=100_000, sparse=True)
    result = on_spark(
        frame,
        net,
        optax.adam(0.03),
        strategy=strategy,
        epochs=60,
        batch_size=64,
        validation=HELD_OUT,
        listeners=[jaxdl.listeners.EarlyStopping("val_accuracy", patience=60, target=0.9)],
    )
    assert result.stop_reason is not None
    assert result.params["embed"]["embedding"].nbytes == 3_200_000
    assert result.history.steps["bytes_sent"].max() < 100_000
    evaluation = jaxdl.evaluate(net, result.params, result.state, VEC.transform(HELD_OUT))
    assert evaluation["accuracy"] >= 0.9


@pytest.mark.parametrize(
    ("crash", "error", "message"),
    [(False, KeyError, "no luck"), (True, RuntimeError, "status 3|onnection")],
)
def test_a_failing_task_ends_the_job_and_its_processes(frame, tmp_path, crash, error, message):
    class Failing:
        def on_step(self, run):
            (tmp_path / str(os.getpid())).touch()
            if run.step == 3 and not run.is_chief:
                if crash:
                    os._exit(3)
                raise KeyError("no luck")

    with pytest.raises(error, match=message):
        on_spark(frame, listeners=[Failing()], epochs=10_000)

    def running():
        stats = [Path("/proc", path.name, "stat") for path in tmp_path.iterdir()]
        assert len(stats) == 2  # the stage was not run again
        return [stat for stat in stats if stat.exists() and ") Z " not in stat.read_text()]

    for _ in range(300):
        if running():
            time.sleep(0.1)
    assert not running()


def test_a_bad_cell_in_one_task_reaches_the_driver(spark):
    bad = ROWS.set_column(4, "click", pa.array(["yes"] * 599 + ["maybe"]))
    with pytest.raises(ValueError, match=r"Column 'click' holds 'maybe' in row \d+ .* of task \d"):
        on_spark(spark.createDataFrame(bad))


def test_one_worker_after_the_failures(frame):
    assert on_spark(frame, num_workers=1, epochs=1, batch_size=100).steps == 6


def test_mistakes_show_before_a_job_starts(frame, tmp_path):
    with (tmp_path / "log").open("w") as file:
        cases = [
            (frame, {"epoch": 1}, "unexpected keyword argument 'epoch'"),
            (frame, {"vectorizer": UNFITTED}, "not fitted"),
            (frame, {"listeners": [file]}, "cannot be pickled"),
            (frame.drop("price"), {}, "no column 'price'"),
            (frame.limit(0), {}, "training DataFrame has no rows"),
            (ROWS, {}, "takes a Spark DataFrame"),
        ]
        for data, options, message in cases:
            with pytest.raises((TypeError, ValueError), match=message):
                on_spark(data, **options)
    with pytest.raises(TypeError, match=r"jaxdl\.spark\.fit"):
        VEC.stream(frame)


def test_a_task_sees_only_the_gpus_that_it_was_given(spark, frame, tmp_path):
    driver = os.getpid()

    def note(x):
        if os.getpid() != driver:
            names = ("CUDA_VISIBLE_DEVICES", "XLA_PYTHON_CLIENT_PREALLOCATE")
            (tmp_path / str(os.getpid())).write_text(str([os.environ[name] for name in names]))
        return x

    vec = Vectorizer({"input": Standardize("price")}, {"output": Classes("click")}).fit(ROWS)
    net = jaxdl.Sequential([L.Lambda(note), L.Output(2)])
    result = on_spark(frame, net, vectorizer=vec, epochs=1)
    assert len(list(tmp_path.iterdir())) == 2
    jaxdl.spark.predict(net, result.params, result.state, frame, vectorizer=vec).collect()
    seen = [path.read_text() for path in tmp_path.iterdir()]
    own = "6" if spark.sparkContext.master.startswith("local-cluster") else ""
    assert len(seen) > 2
    assert set(seen) == {str([own, "false"])}


def test_predict_adds_a_column(frame):
    net = network()
    model = (net, *initial(net))
    unlabelled = frame.drop("click")
    scored = jaxdl.spark.predict(*model, unlabelled, vectorizer=VEC).toArrow()
    assert scored.drop_columns("prediction").equals(unlabelled.toArrow())
    expected = jaxdl.predict(*model, VEC.transform(scored, labels=False))[:, 0]
    np.testing.assert_allclose(scored["prediction"], expected, atol=1e-6)

    named = jaxdl.spark.predict(*model, unlabelled, vectorizer=VEC, column="a.b", decode=True)
    assert named.toArrow()["a.b"].to_pylist() == np.where(expected > 0.5, "yes", "no").tolist()
    with pytest.raises(ValueError, match="has a column 'Price' already"):
        jaxdl.spark.predict(*model, frame, vectorizer=VEC, column="Price")


def test_several_outputs_make_a_struct(spark):
    vec = Vectorizer({"x": "id"}).fit({"id": [0]})
    nodes = {"kind": (L.Output(3), "x"), "size": (L.Output(1, loss="mse"), "x")}
    net = jaxdl.Graph(inputs=["x"], nodes=nodes, outputs=["kind", "size"])
    x = np.arange(2, dtype=np.float32)[:, None]
    model = (net, *net.init(jax.random.key(0), x))
    rows = jaxdl.spark.predict(*model, spark.range(2, numPartitions=3), vectorizer=vec).collect()
    expected = jaxdl.predict(*model, x)
    np.testing.assert_allclose([row.prediction.kind for row in rows], expected["kind"], atol=1e-6)
    np.testing.assert_allclose([[row.prediction.size] for row in rows], expected["size"], atol=1e-6)


def test_spark_learns_and_extends_the_other_encoders(spark):
    from pyspark.ml.linalg import Vectors

    rows = [
        ("01/02/2024", ["a", "b"], Vectors.dense([1, 2, 3]), 1.0),
        ("03/02/2024", ["a"], Vectors.sparse(3, {1: 5}), 2.0),
        ("13/02/2025", ["c", "a", "b"], Vectors.sparse(3, {}), 9.0),
    ]
    frame = spark.createDataFrame(spark.sparkContext.parallelize(rows, 4), ["d", "t", "v", "n"])
    local = pd.DataFrame(rows, columns=frame.columns)
    other = ["v", DatePart("d", "day"), jaxdl.data.Bucketize("n", 2)]
    unfitted = Vectorizer({"tags": jaxdl.data.Tags("t"), "other": other})
    vec = unfitted.fit(frame)
    assert vec == unfitted.fit(local)
    found = vec.transform(frame).features["other"]
    assert found[:, :3].tolist() == [[1, 2, 3], [0, 5, 0], [0, 0, 0]]
    assert found[:, 3:34].argmax(1).tolist() == [0, 2, 12]
    assert repr(Vectorizer.infer(frame, label="n")) == repr(Vectorizer.infer(local, label="n"))
    net = jaxdl.Graph(
        ["tags", "other"],
        {"y": (L.Output(1, loss="mse"), "other"), "z": (L.Embedding(4, 1), "tags")},
        ["y", "z"],
    )
    variables = net.init(jax.random.key(0), vec.transform(local))
    scored = jaxdl.spark.predict(net, *variables, frame, vectorizer=vec).collect()
    expected = jaxdl.Model(net, *variables, vec).predict(local)["y"][:, 0]
    np.testing.assert_allclose([row["prediction"]["y"] for row in scored], expected, rtol=1e-5)
    assert scored[1]["v"] == rows[1][2]
    small = Vectorizer({"tags": jaxdl.data.Tags("t", length=3)}).fit(local[1:2])
    assert small.extend(frame).vocabulary("tags") == ("a", "b", "c")


def test_spark_evaluates_as_one_process_does(spark, frame):
    vec = Vectorizer(
        {"user": Index("user.id")},
        {"a": Classes("click"), "b": Standardize("price")},
        missing_labels="mask",
    ).fit(ROWS)
    nodes = {
        "embed": (L.Embedding(31, 4), "user"),
        "a": (L.Output(2), "embed"),
        "b": (L.Output(1, loss="mse"), "embed"),
    }
    net = jaxdl.Graph(["user"], nodes, ["a", "b"])
    variables = net.init(jax.random.key(0), vec.transform(ROWS).features)
    expected = jaxdl.Model(net, *variables, vec).evaluate(ROWS)
    with_an_empty_partition = frame.repartition(3, "click")
    found = jaxdl.spark.evaluate(net, *variables, with_an_empty_partition, vectorizer=vec)
    assert found.scalars() == pytest.approx(expected.scalars(), rel=1e-4, abs=1e-6)
    assert found["a/confusion_matrix"].sum() == len(ROWS)
    with pytest.raises(ValueError, match="no rows"):
        jaxdl.spark.evaluate(net, *variables, frame.where("false"), vectorizer=vec)
