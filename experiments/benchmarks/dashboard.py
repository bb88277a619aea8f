"""How long the dashboard takes to open a run of 10,000 reports of the two-convolution network,
and to compare 100 runs of 100 such reports.

It needs Playwright, and Chromium on the PATH. Each round has a new server and a browser profile
with an empty cache, and lasts from the request until every chart of the page is drawn.
"""

import contextlib
import dataclasses
import os
import queue
import shutil
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import optax

import jaxdl
from experiments.benchmarks.steps.models import two_conv_net
from experiments.benchmarks.timing import machine, print_table
from jaxdl import stats
from jaxdl.stats.storage import FILE_NAME, RunDatabase
from jaxdl.ui.server import Dashboard

REPORTS = 10_000
SWEEP_RUNS = SWEEP_REPORTS = 100
ROUNDS = 3
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextlib.contextmanager
def chromium():
    """The Chromium that is on the PATH, kept from the network."""
    from playwright.sync_api import sync_playwright  # the tests of the server do without it

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


@contextlib.contextmanager
def serving(*places, port=0):
    with Dashboard(places, port) as dashboard:
        threading.Thread(target=dashboard.serve_forever, args=(0.02,)).start()
        try:
            yield dashboard
        finally:
            dashboard.shutdown()


def wait_until_drawn(page, name):
    page.wait_for_selector(f'main[data-page="{name}"][aria-busy="false"]')


def short_run():
    rng = np.random.default_rng(0)
    data = rng.random((320, 28, 28, 1), np.float32), rng.integers(0, 10, 320)
    memory = stats.MemoryStorage()
    config = stats.StatsConfig(reporting_frequency=1)
    listeners = [stats.StatsListener(memory, config, learning_rate=1e-3)]
    optimizer = optax.adam(1e-3)
    jaxdl.fit(two_conv_net(), optimizer, data, batch_size=16, listeners=listeners, progress=False)
    return stats.read_run(memory)


def write_run(folder, short, reports):
    """Real reports, repeated under later steps."""
    rng = np.random.default_rng(0)
    with contextlib.closing(RunDatabase(folder)) as store:
        store.begin(short.info, None)
        for n in range(1, reports + 1):
            report = short.reports[n % len(short.reports)]
            store.add_report(dataclasses.replace(report, step=10 * n))
            if n % 50 == 0:
                store.add_evaluation(
                    10 * n, {"val_loss": report.loss, "val_accuracy": rng.random()}
                )


def seconds_under_playwright(browser, folder):
    with serving(folder) as dashboard, browser.new_context() as context:
        page = context.new_page()
        began = time.perf_counter()
        page.goto(dashboard.url, wait_until="commit")
        wait_until_drawn(page, "overview")
        seconds = time.perf_counter() - began
        assert page.locator(".plot .main-svg").count() >= 8
        assert f"{10 * REPORTS:,}" in page.inner_text(".tiles")
        return seconds


# Tells the server when the page is drawn, and with how many charts.
STOPWATCH = b""";new MutationObserver(() => fetch(`drawn?ms=${performance.now()}&charts=${
  document.querySelectorAll(".js-plotly-plot").length}`))
  .observe(document.querySelector("main"), { attributeFilter: ["data-page"] });"""


def seconds_as_for_a_user(folder, page="overview", charts=8):
    """With no debugger attached, under which Plotly takes much longer to load."""
    drawn = queue.SimpleQueue()
    with (
        serving(folder) as dashboard,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
    ):
        view, (kind, plotly) = dashboard.view, dashboard.files["/plotly.js"]
        dashboard.view = lambda path, q: drawn.put(q) if path == "/drawn" else view(path, q)
        dashboard.files["/plotly.js"] = kind, plotly + STOPWATCH
        # The browser has finished starting by the time that this leads to the dashboard.
        redirect = f'<meta http-equiv="refresh" content="2;url=/#page={page}">'
        dashboard.files["/wait"] = "text/html", redirect.encode()
        flags = ["--headless", "--no-first-run", f"--user-data-dir={profile}", *FLAGS]
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            flags.append("--no-sandbox")
        command = [shutil.which("chromium"), *flags, f"{dashboard.url}wait"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as browser:
            try:
                figures = drawn.get(timeout=20)
            finally:
                browser.terminate()
    assert int(figures["charts"]) >= charts
    return float(figures["ms"]) / 1000


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder, sweep, short = Path(temporary, "long"), Path(temporary, "sweep"), short_run()
        write_run(folder, short, REPORTS)
        write_run(sweep / "0", short, SWEEP_REPORTS)
        for n in range(1, SWEEP_RUNS):
            shutil.copytree(sweep / "0", sweep / str(n))
        compared = [seconds_as_for_a_user(sweep, "compare", 5) for _ in range(ROUNDS)]
        size = os.path.getsize(folder / FILE_NAME)
        times = {"Chromium alone": [seconds_as_for_a_user(folder) for _ in range(ROUNDS)]}
        with chromium() as browser:
            print(f"{machine()}, Chromium {browser.version}, a file of {size / 1e6:.0f} MB.")
            driven = [seconds_under_playwright(browser, folder) for _ in range(ROUNDS)]
    times["driven by Playwright"] = driven
    times[f"Chromium alone, {SWEEP_RUNS} runs compared"] = compared
    print_table(
        ("browser", "median", "slowest"),
        ((name, f"{np.median(s):.2f} s", f"{max(s):.2f} s") for name, s in times.items()),
    )


if __name__ == "__main__":
    main()
