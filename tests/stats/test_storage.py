import contextlib
import dataclasses
import json
import math
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxdl import FormatError, stats
from jaxdl.stats import Report, RunInfo, StatsConfig, Summary
from jaxdl.stats.storage import FILE_NAME, RunDatabase, reading

SAMPLES = Path(__file__).parent / "samples"


def record(run, steps, loss=1.0, frequency=1, **start):
    with stats.Recorder(run, StatsConfig(reporting_frequency=frequency)) as recorder:
        if start:
            recorder.start(**start)
        for step in steps:
            recorder.record(step, loss, examples=2)
            recorder.add_evaluation(step, {"val_loss": loss})


def losses(run):
    return [(report.step, report.loss) for report in stats.read(run)]


def connect(folder):
    return contextlib.closing(sqlite3.connect(folder / FILE_NAME, isolation_level=None))


@settings(max_examples=40)
@given(st.text(), st.floats(), st.integers(-(2**63), 2**63 - 1))
def test_any_name_and_number_comes_back_and_is_stored_as_strict_json(name, number, step):
    summary = Summary(shape=(2, 1), count=2, mean=number, histogram=(1, 1))
    report = Report(step=step, loss=number, gradients={name: summary}, scalars={name: number})
    run = stats.MemoryStorage()
    store = RunDatabase(run)
    store.begin(RunInfo(), None)
    store.add_report(report)
    (found,) = stats.read(run)
    assert repr(dataclasses.asdict(found)) == repr(dataclasses.asdict(report))
    (text,) = run._connection.execute("SELECT report FROM reports").fetchone()
    assert json.loads(text, parse_constant=pytest.fail)["step"] == step


@pytest.mark.parametrize("start", [{}, {"step": 2, "examples": 4}], ids=["inferred", "announced"])
def test_a_resume_drops_later_steps_and_repeats_none(tmp_path, start):
    record(tmp_path, range(1, 5), 1.0)
    record(tmp_path, [5], math.nan)
    assert stats.read_run(tmp_path).first_non_finite.step == 5
    record(tmp_path, [3], 2.0, **start)
    run = stats.read_run(tmp_path)
    assert losses(tmp_path) == [(1, 1), (2, 1), (3, 2)]
    assert [figures["val_loss"] for figures in run.evaluations] == [1, 1, 2]
    assert run.first_non_finite is None
    before, after = (report.performance for report in run.reports[1:])
    assert after.total_examples == 6
    assert after.total_seconds > before.total_seconds
    assert not list(tmp_path.glob("earlier*"))


def test_a_new_run_sets_the_old_one_aside(tmp_path, caplog):
    record(tmp_path, [1, 2, 3], 1.0)
    record(tmp_path, [1, 2], 2.0)
    record(tmp_path, [4], 3.0, frequency=4)
    other_model = {"nodes": [{"path": "a", "layer": "Dense", "inputs": []}]}
    record(tmp_path, [8], 4.0, frequency=4, step=7, model=other_model)
    assert losses(tmp_path / "earlier-1") == [(1, 1), (2, 1), (3, 1)]
    assert losses(tmp_path / "earlier-2") == [(1, 2), (2, 2)]
    assert losses(tmp_path / "earlier-3") == [(4, 3)]
    assert losses(tmp_path) == [(8, 4)]
    assert "earlier-1" in caplog.text


def test_an_evaluation_before_training_does_not_resume_a_run_that_counted_from_0(tmp_path):
    record(tmp_path, [0, 1, 2])
    with stats.Recorder(tmp_path, StatsConfig(reporting_frequency=1)) as recorder:
        recorder.add_evaluation(0, {"val_loss": 2.0})
        recorder.record(0, 2.0)
    assert losses(tmp_path) == [(0, 2)]
    assert losses(tmp_path / "earlier-1") == [(0, 1), (1, 1), (2, 1)]


def test_evaluations_of_one_step_add_up_and_a_reader_notices(tmp_path):
    revisions = set()
    with stats.Recorder(tmp_path) as recorder:
        for figures in ({"val_loss": 1, "worst": math.inf}, {"test_loss": 2}, {"val_loss": 3}):
            recorder.add_evaluation(5, figures)
            recorder.flush()
            with reading(tmp_path) as tables:
                revisions.add(tables.revision())
    expected = {"step": 5, "val_loss": 3, "worst": math.inf, "test_loss": 2}
    assert stats.read_run(tmp_path).evaluations == [expected]
    assert len(revisions) == 3


def test_a_tilde_is_the_home_folder_and_a_url_is_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    record("~/run", [1])
    assert losses(tmp_path / "home" / "run") == losses("~/run") == [(1, 1)]
    for use in (stats.Recorder, stats.StatsListener, stats.read):
        with pytest.raises(ValueError, match="is a URL"):
            use("nowhere://bucket/run")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


def test_a_second_run_in_memory_is_refused_and_the_first_kept():
    run = stats.MemoryStorage()
    record(run, [1, 2])
    with pytest.raises(ValueError, match="another run's reports"):
        record(run, [1], 2.0)
    assert losses(run) == [(1, 1), (2, 1)]
    assert stats.read_run(run).status == "finished"


def test_two_live_runs_never_mix(tmp_path):
    first = stats.Recorder(tmp_path, StatsConfig(reporting_frequency=1))
    first.record(1, 1.0)
    first.flush()
    record(tmp_path, [1], 2.0)
    first.record(2, 1.0)
    with pytest.raises(RuntimeError, match="Another run"):
        first.close()
    assert (losses(tmp_path), losses(tmp_path / "earlier-1")) == ([(1, 2)], [(1, 1)])


def test_an_open_reader_holds_up_neither_a_resume_nor_its_reports(tmp_path):
    record(tmp_path, [1, 2])
    with reading(tmp_path) as idle:
        assert len(idle.run().reports) == 2
        record(tmp_path, range(3, 30))
        assert len(idle.run().reports) == 29


def test_reports_queue_while_another_program_locks_the_file(tmp_path):
    recorder = stats.Recorder(tmp_path, StatsConfig(reporting_frequency=1))
    with recorder, connect(tmp_path) as other:
        other.execute("BEGIN")
        assert other.execute("SELECT count(*) FROM reports").fetchone() == (0,)
        for step in (1, 2, 3):
            recorder.record(step, 1.0)
    assert losses(tmp_path) == [(1, 1), (2, 1), (3, 1)]


@pytest.mark.parametrize("is_released", [False, True])
def test_a_live_run_needs_no_shared_memory_which_nfs_lacks(tmp_path, is_released):
    if is_released:
        shutil.copytree(SAMPLES / "version-1", tmp_path, dirs_exist_ok=True)
    with stats.Recorder(tmp_path, StatsConfig(reporting_frequency=1)) as recorder:
        recorder.record(1, 1.0)
        recorder.flush()
        assert losses(tmp_path) == [(1, 1)]
        assert [path.name for path in tmp_path.glob(f"{FILE_NAME}*")] == [FILE_NAME]


def test_a_commit_that_a_kill_cut_short_is_rolled_back_by_the_reader(tmp_path):
    record(tmp_path / "run", range(1, 40))
    with connect(tmp_path / "run") as writer:
        writer.executescript("PRAGMA cache_size = 1; BEGIN; UPDATE reports SET report = loss")
        writer.execute("INSERT INTO run VALUES ('filler', zeroblob(1000000))")
        shutil.copytree(tmp_path / "run", tmp_path / "killed")
    assert (tmp_path / "killed" / FILE_NAME).stat().st_size > 500_000
    assert losses(tmp_path / "killed") == [(step, 1) for step in range(1, 40)]


def test_a_long_run_is_thinned_to_its_first_its_latest_and_an_even_spread(tmp_path):
    record(tmp_path, range(1, 51))
    steps = [report.step for report in stats.read_run(tmp_path, max_reports=10).reports]
    assert steps == [1, 12, 23, 34, 45, 46, 47, 48, 49, 50]
    assert [r.step for r in stats.read_run(tmp_path, max_reports=1).reports] == [50]


def test_a_folder_with_an_awkward_name_is_read_and_gains_no_file(tmp_path):
    folder = tmp_path / "a?b#c %20'é"
    record(folder, [1])
    assert losses(folder) == losses(folder / FILE_NAME) == [(1, 1)]
    assert [path.name for path in folder.iterdir()] == [FILE_NAME]


def test_files_that_are_not_ours_to_read_are_named_and_left_alone(tmp_path):
    newer, foreign, text = (tmp_path / name for name in ("newer", "foreign", "text"))
    record(newer, [1])
    foreign.mkdir()
    text.mkdir()
    with connect(newer) as first, connect(foreign) as second:
        first.execute("PRAGMA user_version = 99")
        second.execute("CREATE TABLE reports (mine)")
    (text / FILE_NAME).write_text("some notes, which are not a database")
    for folder, words in ((newer, "version 99"), (foreign, "another program"), (text, "cannot be")):
        before = (folder / FILE_NAME).read_bytes()
        for use in (stats.read, stats.Recorder):
            with pytest.raises(FormatError, match=words):
                use(folder)
        assert (folder / FILE_NAME).read_bytes() == before
    with pytest.raises(FileNotFoundError, match="holds no stats.sqlite"):
        stats.read(tmp_path / "nowhere")
    assert not (tmp_path / "nowhere").exists()
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="kept in a folder"):
        stats.Recorder(tmp_path / "file")


def test_a_file_of_format_version_1_opens(tmp_path):
    """Never write this sample again: add one for each new version."""
    shutil.copytree(SAMPLES / "version-1", tmp_path / "run")
    run = stats.read_run(tmp_path / "run")
    assert (run.status, [report.step for report in run.reports]) == ("failed", [2, 4])
    report = run.reports[0]
    assert (report.loss, report.learning_rates, report.scalars) == (0.5, {"all": 0.25}, {"a": 7})
    kernel = report.parameters["dense/kernel"]
    assert (kernel.shape, kernel.mean, kernel.histogram) == ((2, 2), 2.5, (2, 2))
    assert report.update_ratios == {"dense/kernel": 2**-10}
    assert (report.performance.total_examples, report.sharing) == (4, {"bytes_sent": 16})
    assert run.evaluations == [{"val_loss": 0.75, "step": 4}]
    assert (run.first_measured.step, math.isnan(run.first_non_finite.loss)) == (2, True)
    assert [(f.kind, f.layer, f.step) for f in stats.diagnose(run)] == [("non_finite", "dense", 5)]
    record(tmp_path / "run", [5, 6], frequency=2, step=4, model=run.info.model)
    assert losses(tmp_path / "run") == [(2, 0.5), (4, 0.25), (6, 1)]
    assert (run.last_measured.step, run.info.settings) == (5, {})
    with connect(tmp_path / "run") as connection:
        assert connection.execute("PRAGMA user_version").fetchone() == (2,)


def test_a_file_of_format_version_2_opens(tmp_path):
    shutil.copytree(SAMPLES / "version-2", tmp_path / "run")
    run = stats.read_run(tmp_path / "run")
    assert (run.status, losses(tmp_path / "run")) == ("interrupted", [(3, 0.125)])
    assert run.info.settings == {"width": 2, "note": "a", "ema": None, "learning_rate": 0.25}
    assert (run.first_measured.step, run.first_non_finite.step, run.last_measured.step) == (1, 5, 5)
    assert run.last_measured.parameters["dense/kernel"].histogram == (2, 2)
    with reading(tmp_path / "run") as tables:
        assert [(report.step, report.loss) for report in tables.lead_up()] == [(4, 0.0625)]


ENDLESS_RUN = """
import itertools, sys
from jaxdl import FormatError
from jaxdl import stats
sinks = [lambda report: print(report.step, flush=True)]
with stats.Recorder(sys.argv[1], stats.StatsConfig(reporting_frequency=1), sinks=sinks) as recorder:
    for step in itertools.count(1):
        recorder.record(step, 1.0)
"""


@pytest.mark.slow
def test_a_killed_run_keeps_every_delivered_report_and_resumes(tmp_path):
    command = [sys.executable, "-c", ENDLESS_RUN, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as child:
        try:
            delivered = [int(child.stdout.readline()) for _ in range(100)]
            while_running = len(stats.read(tmp_path))
        finally:
            child.kill()
    steps = [step for step, _ in losses(tmp_path)]
    assert steps == list(range(1, len(steps) + 1))
    assert len(steps) >= while_running >= delivered[-1]
    with connect(tmp_path) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchone() == ("ok",)
    record(tmp_path, [51], 2.0, step=50)
    assert losses(tmp_path)[49:] == [(50, 1), (51, 2)]
