"""What the browser's tests have in common."""

import urllib.parse

import pytest

from experiments.benchmarks.dashboard import wait_until_drawn

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)


def visit(page, dashboard, name="overview", **place):
    """In a page that is open already, this spares loading Plotly again."""
    query = urllib.parse.urlencode({"page": name, **place}, doseq=True)
    page.goto(f"{dashboard.url}#{query}")
    # Without waiting for a poll, which would then draw it again while the test reads it.
    page.evaluate("async () => { entries = await source.runs(); await render(); }")
    wait_until_drawn(page, name)


def go_to(page, name):
    page.click(f"nav >> text={name}")
    wait_until_drawn(page, name)


def card(page, title):
    return page.locator(f'.card[data-key="{title}"]')


def chart(page, title):
    return card(page, title).locator(".plot")


def lines(page, title):
    """Each line's value at each step, by its name."""
    traces = chart(page, title).evaluate("plot => plot.data.map(({name, x, y}) => [name, x, y])")
    return {name: dict(zip(x, y, strict=True)) for name, x, y in traces if name}


def axis(page, title, name="yaxis"):
    read = f"plot => (({{type, range}}) => ({{type, range}}))(plot._fullLayout.{name})"
    return chart(page, title).evaluate(read)


def tile(page, label, part="b"):
    return page.locator(f".tile:has(span:text-is('{label}')) {part}")
