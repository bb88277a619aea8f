import sys

import pytest


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    session = pytest.importorskip("pyspark.sql").SparkSession
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
        running = (
            session.builder.master("local[2]")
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
