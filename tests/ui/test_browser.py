import shutil

import numpy as np
import optax
import pytest

import jaxdl
from experiments.benchmarks.dashboard import chromium, serving, wait_until_drawn
from jaxdl import cli, stats
from jaxdl import layers as L
from tests.ui.runs import ENDS_SCRIPT, MARKUP, open_run, write_run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH"),
]
expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A page on which no script may fail, and from which no request may leave the machine."""
    problems = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda line: line.type == "error" and problems.append(line.text))
        local = ("http://127.0.0.1:", "file:", "data:", "blob:")
        page.on("request", lambda r: r.url.startswith(local) or problems.append(r.url))
        yield page
    assert problems == []


def go_to(page, name):
    page.click(f"nav >> text={name}")
    wait_until_drawn(page, name)


def chart(page, title):
    return page.locator(f".card:has(h2:text-matches('^{title}')) .plot").first


def lines(page, title):
    return chart(page, title).evaluate("plot => plot.data.map(({x, y}) => [x, y])")


def wait_for_one_line(page, title):
    expect(chart(page, title).locator(".scatterlayer .trace")).to_have_count(1)


def tile(page, label):
    return page.locator(f".tile:has(span:text-is('{label}')) b")


def click_through(page):
    """Expects the runs of `two_runs`, with the broken one shown."""
    wait_until_drawn(page, "overview")
    expect(tile(page, "step")).to_have_text("40")
    assert lines(page, "Loss") == [[[20, 40], [5, 2.5]], [[20, 40], [10, 5]]]
    assert lines(page, "scalar: __proto__") == [[[20, 40], [3, 3]]]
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
    assert lines(page, "Learning rate") == [[[20, 40], [0.01, 0.01]]]
    assert page.locator("main img, main h2 b, header img").count() == 0
    page.click(".node:has-text('head')")
    expect(page.locator(".model h2").first).to_have_text("headOutput")

    go_to(page, "system")
    assert lines(page, "Memory of gpu:0") == [[[20, 40], [10**6, 10**6]]]
    expect(page.locator("main")).to_contain_text(ENDS_SCRIPT)

    go_to(page, "communication")
    expect(tile(page, "smaller than dense by")).to_have_text("100×")  # noqa: RUF001
    expect(tile(page, "format")).to_have_text("bitmap")

    go_to(page, "compare")
    assert [x for x, _ in lines(page, "Loss")] == [[20, 40], [10, 20, 30]]
    page.get_by_label("healthy").uncheck()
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


def test_every_page_of_the_dashboard(page, two_runs):
    with serving(two_runs) as dashboard:
        page.goto(dashboard.url)
        click_through(page)
        page.close()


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
        ((steps, losses),) = lines(page, "Loss")
        assert steps == [10, 20, 30, 40]
        assert losses == pytest.approx([r.loss for r in stats.read(tmp_path / "live")], rel=1e-4)
        assert chart(page, "Loss").evaluate("plot => plot.layout.xaxis.range[1]") < 21
        page.close()
