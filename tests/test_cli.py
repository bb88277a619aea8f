import json
import re
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from experiments.benchmarks.dashboard import serving
from jaxdl import cli
from jaxdl.stats.storage import FILE_NAME
from jaxdl.ui import page
from tests.ui.runs import ENDS_SCRIPT, MARKUP, damage_a_report, write_run


@pytest.fixture(autouse=True)
def _runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "runs" / "dead", layer=MARKUP, dead=1.0)
    write_run(tmp_path / "runs" / "healthy")
    (tmp_path / "empty").mkdir()


def test_a_report_is_one_file_that_holds_names_as_data_and_no_path(tmp_path):
    stored = Path("runs/dead", FILE_NAME).read_bytes()
    assert cli.main(["report", "runs/dead", "-o", "out/report.html"]) == 0
    html = Path("out/report.html").read_text(encoding="utf-8")
    data = json.loads(re.search(r'id="stored">(.*?)</script>', html)[1])
    assert [run["name"] for run in data["runs"]] == ["dead"]
    assert data["views"][0]["info"]["model"]["name"] == ENDS_SCRIPT
    assert data["views"][0]["findings"][0]["layer"] == MARKUP
    assert page.plotly_bundle() in html
    assert MARKUP not in html
    assert str(tmp_path) not in html
    assert Path("runs/dead", FILE_NAME).read_bytes() == stored


def test_diagnose_prints_findings_and_tells_by_its_status(capsys):
    assert cli.main(["diagnose", "runs/healthy"]) == 0
    assert capsys.readouterr().out == "healthy: no findings\n"
    assert cli.main(["diagnose", "runs"]) == 1
    assert capsys.readouterr().out.startswith("dead: dead_units: 100% of the units of")


def test_diagnose_does_not_call_an_unmeasured_run_healthy(capsys):
    write_run(Path("runs/new"), steps=())
    assert cli.main(["diagnose", "runs/new"]) == 0
    assert capsys.readouterr().out == "new: no step was measured\n"


def test_a_damaged_run_is_named_and_keeps_no_other_from_being_read(capsys, tmp_path):
    damage_a_report(write_run(Path("runs/damaged")), 10)
    assert cli.main(["diagnose", "runs/damaged", "runs/healthy"]) == 1
    printed = capsys.readouterr()
    assert (printed.out, "is damaged" in printed.err) == ("healthy: no findings\n", True)
    assert [cli.main([command, "runs/damaged"]) for command in ("diagnose", "report")] == [2, 2]
    assert not Path("report.html").exists()
    assert cli.main(["report", "runs"]) == 0
    html = Path("report.html").read_text(encoding="utf-8")
    runs = json.loads(re.search(r'id="stored">(.*?)</script>', html)[1])["runs"]
    assert [run["status"] for run in runs] == ["unreadable", "finished", "finished"]
    assert str(tmp_path) not in html


def test_a_run_that_was_set_aside_counts_only_if_it_is_named(capsys):
    write_run(Path("runs/healthy/earlier-1"), dead=1.0)
    assert cli.main(["diagnose", "runs/healthy"]) == 0
    assert capsys.readouterr().out == "healthy: no findings\n"
    assert cli.main(["diagnose", "runs/healthy/earlier-1"]) == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("ui nowhere", "nowhere is not a folder"),
        ("ui runs --port 70000", "--port must be"),
        ("report empty", "no stats.sqlite in or under empty"),
        (f"report runs -o runs/dead/{FILE_NAME}", "should end in .html"),
    ],
)
def test_mistakes_get_one_line_and_write_nothing(arguments, words, capsys):
    assert cli.main(arguments.split()) == 2
    assert words in capsys.readouterr().err
    assert not Path("report.html").exists()


def test_a_port_in_use_is_named(capsys):
    with serving(Path("runs")) as other:
        assert cli.main(["ui", "runs", "--port", str(other.server_port)]) == 2
    assert "is in use. Choose another with --port" in capsys.readouterr().err


def test_without_plotly_the_install_command_is_given(capsys, monkeypatch):
    page.plotly_bundle.cache_clear()
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    assert cli.main(["report", "runs"]) == 2
    assert "pip install plotly" in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_serves_until_it_is_interrupted(tmp_path, request):
    command = [sys.executable, "-m", "jaxdl", "ui", tmp_path / "runs", "--port", "0"]
    # A shell starts background jobs with Ctrl-C ignored, which the server would inherit.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    root = Path(__file__).parents[1]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=root) as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/", server.stdout.readline())[0]
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"{url}api/runs") as response:
                assert [run["name"] for run in json.load(response)] == ["dead", "healthy"]
            server.send_signal(signal.SIGINT)
            assert server.wait(30) == 0
        finally:
            server.kill()
