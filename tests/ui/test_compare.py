"""The comparison page, in a browser."""

import math

import pytest

from experiments.benchmarks.dashboard import serving, wait_until_drawn
from jaxdl.stats import Report
from jaxdl.stats.storage import FILE_NAME
from tests.ui.browsing import axis, chart, expect, lines, visit
from tests.ui.runs import MARKUP, damage_a_report, open_run, write_run, write_sweep

pytestmark = pytest.mark.slow


def column(page, key):
    return page.locator(f'tbody td[data-key="{key}"]')


def ticked(page):
    return {box.get_attribute("aria-label") for box in page.locator("tbody :checked").all()}


def test_a_sweep_of_a_hundred_runs(page, tmp_path):
    write_sweep(tmp_path, 99)
    with open_run(tmp_path / "died", started=2e9, settings={"batch_size": 32}) as store:
        store.set("first_non_finite", Report(step=3, loss=math.nan))
        store.set("status", "failed")
    with serving(tmp_path) as dashboard:
        visit(page, dashboard, "compare")
        names = column(page, "run").all_inner_texts()
        assert (len(names), names[:2], names[-1]) == (100, ["run-1", "run-2"], "died")
        assert column(page, "best val_loss").first.inner_text() == "0.316at 20"
        assert column(page, "last val_loss").first.inner_text() == "0.601"
        assert page.locator("th.setting").all_inner_texts() == ["learning_rate", "seed", MARKUP]
        assert ticked(page) == {"died", *(f"run-{n}" for n in range(92, 99))}
        assert axis(page, "Learning rate")["type"] == "log"
        expect(chart(page, "Loss")).to_be_in_viewport(ratio=0.9)

        page.click("th >> text=last val_loss")
        expect(column(page, "run").first).to_have_text("run-0")
        for first in ("0", "98"):
            page.click("th >> text=seed")
            expect(column(page, "setting seed").first).to_have_text(first)

        page.get_by_label("Filter").press_sequentially("seed=1")
        expect(column(page, "run")).to_have_text(["run-1"])
        page.get_by_label("Filter").fill("rate=0.1")
        expect(column(page, "run")).to_have_count(19)
        page.click("button:text-is('all')")
        expect(page.locator("tbody :checked")).to_have_count(19)
        page.get_by_label("run-4", exact=True).click()
        expect(chart(page, "Validation").locator(".scatterlayer .trace")).to_have_count(18)
        page.reload()
        wait_until_drawn(page, "compare")
        assert ticked(page) == set(lines(page, "Loss")) == {f"run-{n}" for n in range(9, 99, 5)}
        assert column(page, "run").first.inner_text() == "run-94"
        colours = chart(page, "Loss").evaluate("plot => plot.data.map(({line}) => line.color)")
        assert len(set(colours)) == 18

        page.click("button:text-is('none')")
        expect(page.locator(".note")).to_have_text("Tick runs to see their curves.")
        page.close()


def test_runs_that_are_damaged_or_missing_are_named(page, tmp_path):
    write_run(tmp_path / "good")
    damage_a_report(write_run(tmp_path / "inwardly"), 10)
    (write_run(tmp_path / "wholly") / FILE_NAME).write_text("not a database, " * 20)
    with serving(tmp_path) as dashboard:
        visit(page, dashboard, "compare", ticked=["good", "inwardly", "gone"], sort="run")
        expect(column(page, "status")).to_have_text(["finished", "unreadable", "unreadable"])
        expect(page.locator(".problem")).to_contain_text(["is damaged", "cannot be read"])
        expect(page.locator(".caption")).to_have_text("There is no run named “gone”.")
        assert list(lines(page, "Loss")) == ["good"]
        page.close()
