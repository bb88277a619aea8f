"""The manual is true: its examples run, its links lead somewhere and its names exist."""

import functools
import inspect
import re
import sys
import types
from pathlib import Path

import optax
import pytest

import jaxdl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def as_param(page):
    slow = "<!-- slow examples -->" in page.read_text(encoding="utf-8")
    return pytest.param(page, id=page.name, marks=[pytest.mark.slow] * slow)


def skip_without_the_hub():
    pytest.importorskip("tokenizers")
    try:
        jaxdl.from_pretrained("distilbert/distilgpt2")
    except ConnectionError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("page", [as_param(page) for page in PAGES if examples(page)])
def test_examples_run(page, tmp_path, monkeypatch):
    if "<!-- needs the hub -->" in page.read_text(encoding="utf-8"):
        skip_without_the_hub()
    run_examples(page, tmp_path, monkeypatch)


def run_examples(page, tmp_path, monkeypatch):
    """In order, and in one namespace."""
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for number, code in enumerate(examples(page), start=1):
        exec(compile(code, f"{page.name}, example {number}", "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    for file, anchor in links:
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name} has no #{anchor}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_names_and_options_given_to_those_who_migrate_exist():
    text = (ROOT / "docs" / "coming-from-dl4j.md").read_text(encoding="utf-8")
    known = {"jaxdl": jaxdl, "L": jaxdl.layers, "optax": optax, **vars(jaxdl)}
    calls = re.findall(r"`(\w+)\.([\w.]+)(\(.*?\))?`", text)
    assert len(calls) > 80
    for module, path, options in calls:
        *owners, name = path.split(".")
        owner = functools.reduce(getattr, owners, known[module])
        assert hasattr(owner, name) or name in inspect.get_annotations(owner), path
        for option in re.findall(r"(\w+)=", options):
            assert option in inspect.signature(getattr(owner, name)).parameters, path
