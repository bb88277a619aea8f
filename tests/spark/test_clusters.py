"""What is decided from a cluster's settings, with no Spark running."""

import sys
from types import SimpleNamespace

import pytest

import jaxdl
from jaxdl.spark.fitting import _check_workers
from jaxdl.spark.gpus import visible_devices


@pytest.mark.parametrize(
    ("assigned", "executors", "expected"),
    [
        (["1", "3"], None, "1,3"),
        ([], None, ""),
        ([], "4,5", ""),
        (["1"], "4, 6", "6"),
        (["0"], "GPU-a1,GPU-b2", "GPU-a1"),
        (["6"], "4,6", "6"),
        (["GPU-b2"], "GPU-a1,GPU-b2", "GPU-b2"),
    ],
)
def test_addresses_count_within_the_executors_gpus(assigned, executors, expected):
    assert visible_devices(assigned, executors) == expected


def test_a_gpu_that_the_executor_lacks_is_refused():
    with pytest.raises(ValueError, match=r"GPUs \['2'\].*CUDA_VISIBLE_DEVICES='4,6'"):
        visible_devices(["2"], "4,6")


def test_tasks_that_cannot_all_run_at_once_are_refused():
    def context(master):
        settings = {"spark.dynamicAllocation.enabled": "True"}
        return SimpleNamespace(master=master, getConf=lambda: settings)

    _check_workers(2, context("local[2]"))  # a local master ignores that setting
    with pytest.raises(ValueError, match=r"'local\[2\]' runs 2"):
        _check_workers(3, context("local[2]"))
    with pytest.raises(ValueError, match="dynamicAllocation.enabled=false"):
        _check_workers(2, context("yarn"))


def test_spark_connect_is_refused_by_name(monkeypatch):
    classic = pytest.importorskip("pyspark.sql").DataFrame
    remote = type("DataFrame", (classic,), {})  # the real class needs gRPC
    module = SimpleNamespace(DataFrame=remote)
    monkeypatch.setitem(sys.modules, "pyspark.sql.connect.dataframe", module)
    frame = object.__new__(remote)
    with pytest.raises(TypeError, match="Spark Connect"):
        jaxdl.spark.fit(None, None, frame, vectorizer=None, num_workers=1)
    with pytest.raises(TypeError, match="Spark Connect"):
        jaxdl.spark.predict(None, {}, {}, frame, vectorizer=None)
