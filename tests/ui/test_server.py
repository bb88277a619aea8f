import contextlib
import dataclasses
import http.client
import json
import math
import shutil
import urllib.parse

import numpy as np
import pytest

from experiments.benchmarks.dashboard import serving
from jaxdl.stats import Report, host
from jaxdl.stats.layout import layers_of
from jaxdl.stats.settings import Stretch
from jaxdl.stats.storage import FILE_NAME
from jaxdl.ui import outline, page, views
from jaxdl.ui.catalog import find_runs
from jaxdl.ui.columns import to_json
from jaxdl.ui.histograms import heat_map
from tests.stats.test_storage import SAMPLES
from tests.ui.runs import MARKUP, open_run, report, summary, write_run


@pytest.fixture
def dashboard(tmp_path):
    (tmp_path / "runs").mkdir()
    with serving(tmp_path / "runs") as dashboard:
        yield dashboard


def ask(dashboard, path, method="GET", headers=None, **query):
    with contextlib.closing(http.client.HTTPConnection(*dashboard.server_address)) as connection:
        connection.request(method, f"{path}?{urllib.parse.urlencode(query)}", headers=headers or {})
        response = connection.getresponse()
        return response.status, response.read().decode()


def view(dashboard, name, **query):
    status, body = ask(dashboard, f"/api/{name}", **query)
    assert status == 200, body
    return json.loads(body, parse_constant=pytest.fail)


def test_it_listens_on_loopback_answers_only_to_its_own_name_and_only_reads(dashboard, tmp_path):
    write_run(tmp_path / "outside")
    assert dashboard.server_address[0] == "127.0.0.1"
    assert ask(dashboard, "/", headers={"Host": "localhost:1234"})[0] == 200
    assert ask(dashboard, "/api/runs", headers={"Host": "example.org"})[0] == 403
    assert ask(dashboard, "/api/runs", "POST")[0] == 501
    for name in ("../outside", tmp_path / "outside"):
        assert ask(dashboard, "/api/run", run=name)[0] == 404
    assert ask(dashboard, f"/../outside/{FILE_NAME}")[0] == 404


def test_runs_and_reports_show_up_as_they_are_written(dashboard, tmp_path):
    assert view(dashboard, "runs") == []
    revisions = []
    with open_run(tmp_path / "runs" / "a" / MARKUP, MARKUP) as store:
        name = f"a/{MARKUP}"
        for write in (
            lambda: None,
            lambda: store.add_report(report(10, MARKUP)),
            lambda: store.add_report(dataclasses.replace(report(20, MARKUP), loss=math.nan)),
            lambda: store.add_evaluation(20, {"val_loss": math.inf}),
            lambda: store.set("first_non_finite", Report(step=20, loss=math.nan)),
            lambda: store.set("status", "failed"),
        ):
            write()
            (entry,) = view(dashboard, "runs")
            revisions.append(entry["revision"])
            run = view(dashboard, "run", run=name)
    assert len(set(revisions)) == 6
    assert (entry["name"], entry["step"], entry["status"]) == (name, 20, "failed")
    assert (run["loss"]["step"], run["loss"]["mean"]) == ([10, 20], [10, None])
    assert [finding["kind"] for finding in run["findings"]] == ["non_finite"]
    arrays = view(dashboard, "layer", run=name, layer=MARKUP)
    assert [array["path"] for array in arrays] == [f"{MARKUP}/kernel"] * 3 + [MARKUP]


def test_a_damaged_run_is_listed_and_spoils_no_other(dashboard, tmp_path):
    write_run(tmp_path / "runs" / "good")
    (write_run(tmp_path / "runs" / "bad") / FILE_NAME).write_text("not a database, " * 20)
    bad, good = view(dashboard, "runs")
    assert (bad["status"], good["status"]) == ("unreadable", "finished")
    assert bad["error"].startswith(f"bad/{FILE_NAME} cannot be read")
    assert ask(dashboard, "/api/run", run="bad")[0] == 500


def test_runs_are_named_from_the_folder_that_they_share(tmp_path):
    first, second = write_run(tmp_path / "x" / "run"), write_run(tmp_path / "y" / "run")
    assert find_runs([first]) == find_runs([first / FILE_NAME]) == {"run": first}
    assert find_runs([first, second]) == find_runs([tmp_path]) == {"x/run": first, "y/run": second}


def test_thinning_a_long_run_hides_no_spike_in_the_loss(tmp_path):
    with open_run(tmp_path) as store:
        for step in range(1, 2001):
            store.add_report(Report(step=step, loss=50.0 if step == 1234 else 1.0))
    run = views.run_view(views.Snapshot.of(tmp_path))
    assert len(run["loss"]["step"]) <= 600
    assert len(run["steps"]) <= 200
    assert (max(run["loss"]["high"]), run["loss"]["step"][-1], run["steps"][-1]) == (50, 2000, 2000)


def test_thinning_keeps_a_figure_that_is_evaluated_less_often(tmp_path):
    with open_run(tmp_path) as store:
        for step in range(1, 702):
            rare = {} if step % 10 else {"test_loss": 1.0}
            store.add_evaluation(step, {"val_loss": 2.0, **rare})
    curves = views.run_view(views.Snapshot.of(tmp_path))["evaluations"]
    assert curves["test_loss"] == {"x": list(range(10, 701, 10)), "y": [1] * 70}
    assert len(curves["val_loss"]["x"]) < 600


def test_thinning_keeps_an_evaluations_best_its_spike_its_nan_and_its_ends():
    marked = {0: 0.5, 701: 0.999996, 702: 0.01, 703: math.nan, 1999: 0.5}
    rows = [{"step": step, "val_auc": marked.get(step, 0.5)} for step in range(2000)]
    curve = views._evaluation_curves(rows)["val_auc"]
    drawn = dict(zip(curve["x"], curve["y"], strict=True))
    assert len(drawn) <= 600
    assert {step: drawn[step] for step in marked} == marked | {703: None}


@pytest.mark.parametrize(("model", "steps"), [({}, [20, 30, 50]), ({"run": "of fit"}, [30, 50])])
def test_throughput_leaves_out_compiling_and_parts_of_a_period(tmp_path, model, steps):
    with open_run(tmp_path, model=model) as store:
        store.set("stretches", [Stretch(-1, {}), Stretch(30, {})])
        store.set("first_measured", report(1))
        for step in range(10, 51, 10):
            store.add_report(report(step))
        store.set("last_measured", report(52))
    run = views.run_view(views.Snapshot.of(tmp_path))
    rates = zip(run["steps"], run["performance"]["examples_per_second"], strict=True)
    assert [step for step, rate in rates if rate] == steps


@pytest.mark.parametrize(
    ("ends", "by_epoch", "name"),
    [
        ((15, 30), False, "mean of 15 steps"),
        ((15, 30, 32), False, "mean of 15 steps (last: 2 steps)"),
        ((2,), False, "mean of 2 steps"),
        ((15, 17, 30), False, "mean of up to 15 steps"),
        ((8, 16, 17), True, "epoch mean (last: 1 step)"),
    ],
)
def test_a_mean_is_named_for_the_steps_that_it_covers(ends, by_epoch, name):
    rows = [{"step": step, "epoch": 1, "loss": 1.0} for step in ends]
    assert outline.mean_name(rows, by_epoch=by_epoch) == name


def test_histograms_of_different_ranges_are_put_on_shared_bins(tmp_path):
    with open_run(tmp_path) as store:
        for step, own in ((1, summary(0.0, 2.0, (30, 10))), (2, summary(0.0, 4.0, (0, 8)))):
            store.add_report(Report(step=step, loss=1.0, activations={"hidden": own}))
    snapshot = views.Snapshot.of(tmp_path)
    (array,) = views.layer_view(snapshot, layers_of(snapshot.run)[1])
    heat = array["histograms"]
    assert (heat["edges"][0], heat["edges"][-1]) == (0, 4)
    by_unit = np.reshape(heat["shares"], (4, -1, 2)).sum(1).T
    np.testing.assert_allclose(by_unit, [[0.75, 0.25, 0, 0], [0, 0, 0.5, 0.5]], atol=1e-3)


def test_links_to_runs_are_followed_and_a_link_back_lists_nothing_twice(tmp_path):
    runs = write_run(tmp_path / "runs" / "own").parent
    (runs / "one").symlink_to(write_run(tmp_path / "elsewhere" / "a"))
    (runs / "many").symlink_to(tmp_path / "elsewhere")
    (runs / "own" / "back").symlink_to(runs)
    (runs / "broken").symlink_to(tmp_path / "nowhere")
    assert list(find_runs([runs])) == ["many/a", "one", "own"]


def test_only_its_own_machine_can_tell_that_a_run_was_killed(dashboard, tmp_path):
    machine, _ = host.this_process().split()
    unused = 2**22 + 1  # above Linux's limit
    with open_run(tmp_path / "runs") as store:
        statuses = [view(dashboard, "runs")[0]["status"]]
        for process in (f"another {unused}", f"{machine} {unused}"):
            store.set("process", process)
            statuses.append(view(dashboard, "runs")[0]["status"])
    assert statuses == ["running", "running", "killed"]


def test_steps_that_send_nothing_count_in_the_mean_and_describe_no_message(tmp_path):
    def sending(step, now, mean):
        sharing = {"bytes_sent": now, "mean_bytes_sent": mean, "density": now / 1000}
        return Report(step=step, loss=1.0, sharing=sharing)

    with open_run(tmp_path) as store:
        store.add_report(sending(10, 0, 8.0))
        store.set("last_measured", sending(12, 40, 20.0))
    run = views.run_view(views.Snapshot.of(tmp_path))
    assert (run["sent"]["mean"], run["sharing"]["density"]) == ((80 + 40) / 12, [None, 0.04])


def test_an_array_that_starts_at_0_does_not_stretch_its_histograms():
    heat = heat_map({1: summary(0.0, 0.0, (0, 4)), 10: summary(-1e-3, 2e-3)})
    assert (heat["edges"][0], heat["edges"][-1], heat["wild"]) == (-1e-3, 2e-3, [])
    np.testing.assert_allclose(np.sum(heat["shares"], 0), 1, atol=1e-2)


@pytest.mark.parametrize("version", [1, 2])
def test_stored_samples_are_shown_up_to_their_last_step(version, tmp_path):
    shutil.copytree(SAMPLES / f"version-{version}", tmp_path / "run")
    stored = json.loads(to_json(page.report_data({"run": tmp_path / "run"})))
    assert stored["runs"][0]["step"] == stored["views"][0]["loss"]["step"][-1] == 5
    assert stored["views"][0]["denseBytes"] == 16
