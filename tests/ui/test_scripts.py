"""The page's functions that need no browser, in Node."""

import importlib.resources
import json
import shutil
import subprocess

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("node"), reason="node is not on the PATH")


def evaluate(expression, data):
    static = importlib.resources.files("jaxdl.ui") / "static"
    sources = [
        (static / f"{name}.js").read_text("utf-8") for name in ("elements", "pages", "compare")
    ]
    ending = f"const data = {json.dumps(data)}; console.log(JSON.stringify({expression}));"
    script = "\n".join(["const PALETTE = [];", *sources, ending])
    return json.loads(subprocess.check_output(["node"], input=script, encoding="utf-8"))


def test_the_filter_goes_by_values_and_not_by_how_they_are_written():
    big = 2**60
    a = {
        "lr": 1e-5,
        "seed": 1,
        "data_seed": 10,
        "id": str(big + 1),
        "size": "32 → 50 (after step 2)",
    }
    b = {"lr": 1, "seed": 10, "data_seed": 1, "id": str(big + 2), "size": 32}
    runs = [
        {"name": "a", "status": "finished", "settings": a | {"epochs": 3}},
        {"name": "b", "status": "failed", "settings": b | {"epochs": 3}, "nonFinite": True},
        {"name": "c/width=8", "status": "unreadable"},
    ]
    columns = [
        {"name": "on_non_finite", "values": {"a": "skip", "b": "raise"}},
        {"name": "drop_0.rate (+2)", "values": {"a": "1e-05", "b": None}},
    ]
    expected = {"lr=1e-5": "a", "lr=1.0": "b", "status=failed": "b", "non finite": "b", "": "abc"}
    expected |= {"seed=1": "a", f"id={big + 2}": "b", "size=50": "a", "epochs=3": "ab", "skip": "a"}
    expected |= {"rate=0.00001": "a", "rate=None": "b", "width=8": "c", "fail lr=1e-5": ""}
    found = evaluate(
        "data.queries.map((q) => filteredRuns(data.runs, data.columns, q).map((r) => r.name[0]))",
        {"runs": runs, "columns": columns, "queries": list(expected)},
    )
    assert dict(zip(expected, map("".join, found), strict=True)) == expected


def test_no_score_is_rounded_up_to_a_perfect_one():
    shown = evaluate("data.map(number)", [0.99996, 0.99999987, 99.996, 1, 0.123456])
    assert shown == ["0.99996", "0.9999999", "99.996", "1", "0.1235"]


def test_only_a_running_run_waits_for_a_report_and_a_stopped_one_says_why():
    view = {"loss": {}, "info": {"config": {"reporting_frequency": 10}}}
    entries = [{"status": "running"}, {"status": "finished"}, {"status": "stopped", "reason": "a"}]
    element = "{ setAttribute() {}, append(text) { this.text = text; } }"
    document = f"globalThis.document = {{ createElement: () => ({element}) }}"
    notes = evaluate(
        f"({document}, data[1].map((e) => progressNote(data[0], e).text))", [view, entries]
    )
    assert notes == [
        "No report yet: there is one every 10 steps.",
        "This run ended with no step recorded.",
        "Stopped early: a",
    ]
