"""The examples of the first release's manual run unchanged. The stored copies are never edited."""

import pytest

from tests.test_docs import PAGES, ROOT, examples, run_examples

TODAY = {page.name: examples(page) for page in PAGES}
RELEASED = sorted((ROOT / "tests" / "stored" / "manual-0.1").glob("*.md"))


def is_still_in_the_manual(page):
    """Then the manual's own test runs it."""
    released = examples(page)
    return TODAY.get(page.name, [])[: len(released)] == released


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in RELEASED if not is_still_in_the_manual(page)], ids=lambda p: p.name
)
def test_its_examples_run(page, tmp_path, monkeypatch):
    run_examples(page, tmp_path, monkeypatch)
