"""How long the dashboard takes to open a run of 10,000 reports of the two-convolution network.

It needs Playwright, and Chromium on the PATH. Each round has a new server and a browser profile
with an empty cache, and lasts from the request until every chart of the overview is drawn.
"""

import contextlib
import dataclasses
import os
import shutil
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import optax
from playwright.sync_api import sync_playwright

import jaxdl
from experiments.benchmarks.cnn_step import two_conv_net
from experiments.benchmarks.timing import machine, print_table
from jaxdl import stats
from jaxdl.stats.storage import FILE_NAME, Store
from jaxdl.ui.server import Dashboard

REPORTS = 10_000


@contextlib.contextmanager
def chromium():
    """The Chromium that is on the PATH, kept from the network."""
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@contextlib.contextmanager
def serving(*places):
    with Dashboard(places, 0) as dashboard:
        threading.Thread(target=dashboard.serve_forever, args=(0.02,)).start()
        try:
            yield dashboard
        finally:
            dashboard.shutdown()


def wait_until_drawn(page, name):
    page.wait_for_selector(f'main[data-page="{name}"][aria-busy="false"]')


def write_long_run(folder):
    """Real reports, repeated under later steps."""
    rng = np.random.default_rng(0)
    data = rng.random((320, 28, 28, 1), np.float32), rng.integers(0, 10, 320)
    memory = stats.MemoryStorage()
    config = stats.StatsConfig(reporting_frequency=1)
    listeners = [stats.StatsListener(memory, config, learning_rate=1e-3)]
    optimizer = optax.adam(1e-3)
    jaxdl.fit(two_conv_net(), optimizer, data, batch_size=16, listeners=listeners, progress=False)
    short = stats.read_run(memory)
    with contextlib.closing(Store(folder)) as store:
        store.begin(short.info, None)
        for n in range(1, REPORTS + 1):
            report = short.reports[n % len(short.reports)]
            store.add_report(dataclasses.replace(report, step=10 * n))
            if n % 50 == 0:
                store.add_evaluation(
                    10 * n, {"val_loss": report.loss, "val_accuracy": rng.random()}
                )


def seconds_to_open(browser, folder):
    with serving(folder) as dashboard, browser.new_context() as context:
        page = context.new_page()
        began = time.perf_counter()
        page.goto(dashboard.url, wait_until="commit")
        wait_until_drawn(page, "overview")
        opened = time.perf_counter()
        assert page.locator(".plot .main-svg").count() >= 8
        assert f"{10 * REPORTS:,}" in page.inner_text(".tiles")
        clicked = time.perf_counter()
        page.click("nav >> text=model")
        wait_until_drawn(page, "model")
        return opened - began, time.perf_counter() - clicked


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary, chromium() as browser:
        folder = Path(temporary)
        write_long_run(folder)
        size = os.path.getsize(folder / FILE_NAME)
        rounds = np.array([seconds_to_open(browser, folder) for _ in range(7)])
        print(f"{machine()}, Chromium {browser.version}. {REPORTS:,} reports, {size / 1e6:.0f} MB.")
    print_table(
        ("page", "median", "slowest"),
        (
            (name, f"{np.median(seconds):.2f} s", f"{max(seconds):.2f} s")
            for name, seconds in zip(("overview, cold", "then the model"), rounds.T, strict=True)
        ),
    )


if __name__ == "__main__":
    main()
