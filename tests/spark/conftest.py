import sys

import pytest


def made_up_gpus(folder):
    """Settings that give each executor of a local cluster the GPU "1"."""
    script = folder / "find_gpus"
    script.write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["1"]}'\n""")
    script.chmod(0o755)
    amounts = {f"spark.{owner}.resource.gpu.amount": 1 for owner in ("worker", "executor", "task")}
    found = {"spark.worker.resource.gpu.discoveryScript": str(script)}
    return amounts | found | {"spark.executorEnv.CUDA_VISIBLE_DEVICES": "4,6"}


@pytest.fixture(scope="module")
def spark(tmp_path_factory, pytestconfig):
    master = pytestconfig.getoption("spark_master")
    is_cluster = master.startswith("local-cluster")
    session = pytest.importorskip("pyspark.sql").SparkSession
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
        monkeypatch.setenv("SPARK_SCALA_VERSION", "2.13")  # a local cluster's executors ask
        running = (
            session.builder.master(master)
            .config(map=made_up_gpus(tmp_path_factory.mktemp("gpus")) if is_cluster else {})
            .config("spark.ui.enabled", "false")
            .config("spark.sql.shuffle.partitions", "2")
            .config("spark.sql.session.timeZone", "Asia/Tokyo")
            # Less than the largest model here, which must reach the driver all the same.
            .config("spark.driver.maxResultSize", "2m")
            .config("spark.local.dir", str(tmp_path_factory.mktemp("spark")))
            .getOrCreate()
        )
        yield running
        running.stop()
