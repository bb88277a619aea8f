"""Statistics on a disk that is full, read-only or shared, and a report beside other files."""

import errno
import os
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import optax
import pytest

import jaxdl
from jaxdl import layers as L
from jaxdl import stats
from jaxdl.cli import main
from jaxdl.stats import Report, RunInfo
from jaxdl.stats.storage import RunDatabase


def write(folder, loss, steps=3):
    """Returns the steps that were accepted before another run took over."""
    store, accepted = RunDatabase(folder), []
    try:
        store.begin(RunInfo(), None)
        for step in range(steps):
            store.add_report(Report(step=step, loss=loss))
            accepted.append((loss, step))
    except RuntimeError:
        pass
    finally:
        store.close()
    return accepted


def test_runs_that_start_together_never_mix_and_lose_no_report(tmp_path):
    together = threading.Barrier(4)

    def run(loss):
        together.wait()
        return write(tmp_path, loss, steps=200)

    with ThreadPoolExecutor(4) as pool:
        accepted = [each for each in pool.map(run, range(4)) if each]
    stored = [[(r.loss, r.step) for r in stats.read(f)] for f in tmp_path.rglob("stats.sqlite")]
    assert sorted(filter(None, stored)) == accepted


def test_a_read_only_folder_is_read_and_not_written(tmp_path):
    write(tmp_path, 1.0)
    tmp_path.chmod(0o555)
    assert len(stats.read(tmp_path)) == 3
    tmp_path.chmod(0o755)
    assert os.listdir(tmp_path) == ["stats.sqlite"]


@pytest.fixture
def small_disk(monkeypatch):
    """SQLite gives the error of a full disk when a database would outgrow its empty tables."""
    connect = sqlite3.connect

    def limited(*args, **options):
        connection = connect(*args, **options)
        connection.execute("PRAGMA max_page_count = 7")
        return connection

    monkeypatch.setattr(sqlite3, "connect", limited)


def test_a_full_disk_is_an_oserror_and_keeps_the_reports_before(tmp_path, small_disk):
    with pytest.raises(OSError, match="disk is full") as caught:
        write(tmp_path, 1.0, steps=1000)
    assert caught.value.errno == errno.ENOSPC
    assert stats.read(tmp_path)[0].step == 0


def test_a_full_disk_does_not_keep_a_checkpoint_from_being_written(tmp_path):
    def sink(report):
        raise OSError(errno.ENOSPC, "No space left on device")

    sink.flush = lambda: sink(None)  # so that it strikes exactly when a checkpoint is due
    listener = stats.StatsListener(
        tmp_path, stats.StatsConfig(reporting_frequency=99), sinks=[sink]
    )
    net, x = jaxdl.Sequential([L.Output(1, loss="mse")]), np.ones((2, 1), np.float32)
    with pytest.raises(OSError, match="No space"):
        jaxdl.fit(net, optax.sgd(0.1), (x, x), listeners=[listener], checkpoint_dir=tmp_path / "c")
    assert jaxdl.Checkpoints(tmp_path / "c").steps == [1]


def test_a_report_replaces_only_a_report(tmp_path, capsys):
    pytest.importorskip("plotly")
    write(tmp_path / "run", 1.0)
    (tmp_path / "index.html").write_text("<html>mine</html>")
    names = ["report.html", "report.html", "index.html"]
    assert [main(["report", str(tmp_path), "-o", str(tmp_path / n)]) for n in names] == [0, 0, 2]
    assert "not a jaxdl report" in capsys.readouterr().err
    assert (tmp_path / "index.html").read_text() == "<html>mine</html>"
