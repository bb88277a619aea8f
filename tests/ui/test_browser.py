import shutil

import numpy as np
import optax
import pytest

import jaxdl
from experiments.benchmarks.dashboard import serving, wait_until_drawn
from jaxdl import cli, stats
from jaxdl import layers as L
from tests.ui.browsing import chart, expect, go_to, lines, tile, visit
from tests.ui.runs import ENDS_SCRIPT, MARKUP, open_run, report, write_run

pytestmark = pytest.mark.slow


def wait_for_one_line(page, title):
    expect(chart(page, title).locator(".scatterlayer .trace")).to_have_count(1)


def click_through(page):
    """Expects the runs of `two_runs`, with the broken one shown."""
    wait_until_drawn(page, "overview")
    expect(tile(page, "step")).to_have_text("40")
    assert lines(page, "Loss") == {
        "training batch": {20: 5, 40: 2.5},
        "validation": {20: 10, 40: 5},
    }
    assert lines(page, "scalar: __proto__") == {"scalar: __proto__": {20: 3, 40: 3}}
    expect(page.locator(".findings")).to_contain_text("90% of the units")

    chart(page, "Update ratios").hover()
    expect(page.locator(".hoverlayer", has_text=MARKUP)).to_have_count(1)
    page.locator(".legend button", has_text="validation").click()
    wait_for_one_line(page, "Loss")

    page.click(".findings a")
    wait_until_drawn(page, "model")
    expect(page.locator(".node.selected.flagged title")).to_have_text(MARKUP)
    assert page.locator(".graph path").count() == 3
    assert page.locator(".heatmaplayer image").count() == 4
    assert list(lines(page, "Learning rate").values()) == [{20: 0.01, 40: 0.01}]
    assert page.locator("main img, main h2 b, header img").count() == 0
    page.click(".node:has-text('head')")
    expect(page.locator(".model h2").first).to_have_text("headOutput")

    go_to(page, "system")
    assert lines(page, "Memory of gpu:0") == {"in use": {20: 10**6, 40: 10**6}}
    expect(page.locator("main")).to_contain_text(ENDS_SCRIPT)

    go_to(page, "communication")
    expect(tile(page, "smaller than dense by")).to_have_text("100×")  # noqa: RUF001
    expect(tile(page, "format")).to_have_text("bitmap")

    go_to(page, "compare")
    assert list(map(list, lines(page, "Loss").values())) == [[20, 40], [10, 20, 30]]
    page.get_by_label("healthy").click()
    wait_for_one_line(page, "Loss")

    go_to(page, "overview")
    page.get_by_label("Run").select_option("healthy")
    expect(tile(page, "findings")).to_have_text("none")
    assert page.title() == "healthy · jaxdl"


@pytest.fixture
def two_runs(tmp_path):
    write_run(tmp_path / "runs" / "healthy")
    write_run(tmp_path / "runs" / MARKUP, (20, 40), MARKUP, dead=0.9)
    return tmp_path / "runs"


def test_every_page_of_a_report_with_no_server_and_no_runs_left(page, two_runs, tmp_path):
    assert cli.main(["report", str(two_runs), "-o", str(tmp_path / "report.html")]) == 0
    shutil.rmtree(two_runs)
    page.goto((tmp_path / "report.html").as_uri())
    click_through(page)


def test_every_page_of_a_run_with_no_report_yet(page, tmp_path):
    with open_run(tmp_path), serving(tmp_path) as dashboard:
        page.goto(dashboard.url)
        expect(page.locator(".note")).to_contain_text("No report yet")
        for name in ("model", "system", "communication", "compare"):
            go_to(page, name)
        expect(page.locator("main table")).to_contain_text("running")
        page.close()


def test_a_rare_figure_is_drawn_and_a_nan_is_not_shown_as_the_number_before(page, tmp_path):
    with open_run(tmp_path) as store, serving(tmp_path) as dashboard:
        for step in range(1, 101):
            rare = {} if step % 25 else {"test_loss": 1.0}
            store.add_evaluation(step, {"val_loss": 2.0 if step < 99 else np.nan, **rare})
        page.goto(dashboard.url)
        wait_until_drawn(page, "overview")
        assert chart(page, "Validation").locator(".point").count() == 4
        assert tile(page, "val_loss").inner_text() == "not finite"
        page.close()


def test_an_open_page_follows_a_real_run_and_keeps_its_zoom(page, tmp_path):
    listener = stats.StatsListener(tmp_path / "live")

    class Looking:
        def on_step(self, run):
            if run.step in (20, 40):
                listener.flush()
                expect(tile(page, "step")).to_have_text(str(run.step))
                expect(page.locator("header .status")).to_have_text("running")
                wait_until_drawn(page, "overview")
            if run.step == 20:
                box = chart(page, "Loss").bounding_box()
                page.mouse.move(box["x"] + 100, box["y"] + 80)
                page.mouse.down()
                page.mouse.move(box["x"] + 200, box["y"] + 80, steps=3)
                page.mouse.up()

    net = jaxdl.Sequential([L.Dense(4, activation="tanh"), L.Output(2)])
    data = np.random.default_rng(0).normal(size=(64, 3)).astype("float32"), np.arange(64) % 2
    with serving(tmp_path) as dashboard:
        page.goto(dashboard.url)
        expect(page.locator(".note")).to_contain_text("No runs yet")
        listeners = [listener, Looking()]
        jaxdl.fit(net, optax.adam(1e-3), data, steps=40, listeners=listeners, progress=False)
        expect(page.locator("header .status")).to_have_text("finished")
        wait_until_drawn(page, "overview")
        run = stats.read_run(tmp_path / "live")
        expected = {each.step: each.loss for each in (run.first_measured, *run.reports)}
        assert lines(page, "Loss")["training batch"] == pytest.approx(expected, rel=1e-4)
        assert chart(page, "Loss").evaluate("plot => plot.layout.xaxis.range[1]") < 21
        page.close()


def test_an_address_that_names_what_is_missing_says_so(page, two_runs):
    with serving(two_runs) as dashboard:
        visit(page, dashboard, run="later")
        expect(page.locator("main")).to_have_text("There is no run named “later”.")
        write_run(two_runs / "later", steps=[70])
        expect(tile(page, "step")).to_have_text("70")
        visit(page, dashboard, "model", run="later", layer="gone")
        expect(page.locator(".note")).to_have_text("This run has no layer named “gone”.")
        page.close()


def test_a_page_that_could_not_load_does_once_the_server_is_back(browser, two_runs):
    with browser.new_context() as context:
        page = context.new_page()
        with serving(two_runs) as dashboard:
            visit(page, dashboard, run="healthy")
        page.click("nav >> text=model")
        expect(page.locator(".note")).to_contain_text("The server does not answer")
        with serving(two_runs, port=dashboard.server_port):
            expect(page.locator(".node.selected title")).to_have_text("hidden")
            expect(page.locator("header .status")).to_have_text("finished")
            page.close()


def test_an_update_keeps_the_focus_and_how_far_a_legend_is_scrolled(page, tmp_path):
    def add_report(step):
        rates = {f"a group with a long name {n}": 0.1 for n in range(30)}
        store.add_report(stats.Report(step=step, loss=1.0, learning_rates=rates))

    with open_run(tmp_path) as store, serving(tmp_path) as dashboard:
        add_report(10)
        visit(page, dashboard)
        legend = page.locator(".card[data-key='Learning rate'] .legend")
        final = legend.locator("button").last
        final.click()
        expect(final).to_have_attribute("aria-pressed", "false")
        scrolled = legend.evaluate("legend => legend.scrollTop")
        add_report(20)
        expect(tile(page, "step")).to_have_text("20")
        expect(final).to_be_focused()
        assert legend.evaluate("legend => legend.scrollTop") == scrolled > 100
        page.close()


CONTRAST = """element => {
  const canvas = document.createElement("canvas").getContext("2d");
  const luminance = (color) => {
    canvas.fillStyle = color;
    canvas.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((v) => v / 255)
      .map((v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const text = luminance(getComputedStyle(element).color);
  const ground = luminance(getComputedStyle(element.closest("li, header")).backgroundColor);
  return Math.max(text / ground, ground / text);
}"""


def test_findings_have_the_contrast_that_wcag_asks_for_in_light_and_dark(page, tmp_path):
    with open_run(tmp_path) as store, serving(tmp_path) as dashboard:
        store.add_report(report(10, dead=1.0))
        store.set("first_non_finite", stats.Report(step=11, loss=np.nan))
        visit(page, dashboard)
        texts = page.locator(".findings b, .findings a, header .status")
        expect(texts).to_have_count(4)
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            assert min(text.evaluate(CONTRAST) for text in texts.all()) >= 4.5
        page.close()
