import shutil

import pytest

from experiments.benchmarks.dashboard import chromium


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on the PATH")
    with chromium() as browser:
        yield browser


def _checked_page(browser):
    """A page on which no script may fail, and from which no request may leave the machine."""
    problems = []
    with browser.new_context(viewport={"width": 1366, "height": 768}) as context:
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda line: _is_fault(line) and problems.append(line.text))
        local = ("http://127.0.0.1:", "file:", "data:", "blob:")
        page.on("request", lambda r: r.url.startswith(local) or problems.append(r.url))
        yield page
    assert problems == []


def _is_fault(line):
    return line.type == "error" and "status of 500" not in line.text  # as a damaged run is answered


page = pytest.fixture(_checked_page, name="page")
shared_page = pytest.fixture(_checked_page, name="shared_page", scope="module")
