"""A program written against a release keeps working: the public API may only grow."""

import inspect

import pytest

from tests.api import pins, reference, surface

SECTIONS = surface.sections()
CURRENT = pins.lines(SECTIONS)


def test_nothing_that_was_released_is_removed_or_changed():
    assert pins.broken(pins.read(), CURRENT) == []


def test_everything_public_is_pinned():
    assert sorted(set(CURRENT) - set(pins.read())) == [], "If these are meant to last: make api"


def test_the_reference_is_up_to_date():
    assert reference.FILE.read_text(encoding="utf-8") == reference.page(SECTIONS), "Run: make api"


def test_every_exported_name_has_a_docstring_of_its_own():
    exported = (entry for module in surface.MODULES for entry in SECTIONS[module.__name__])
    assert [entry.name for entry in exported if not entry.doc] == []


@pytest.mark.parametrize("module", surface.MODULES, ids=lambda module: module.__name__)
def test_a_package_offers_no_name_that_it_does_not_export(module):
    offered = {
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and not inspect.ismodule(value)
    }
    assert set(module.__all__) <= set(vars(module))
    if hasattr(module, "__path__"):  # a plain module also holds what it imports for itself
        assert offered <= set(module.__all__)


@pytest.mark.parametrize(
    ("now", "serves"),
    [
        ("f(a, b=1, *, c=2, d)", True),
        ("f(a, b=1, *, d, new=0, c=2)", True),
        ("g(a, b=1, *, c=2, d)", False),
        ("f", False),
        ("f(x, b=1, *, c=2, d)", False),
        ("f(a, *, b=1, c=2, d)", False),
        ("f(a, b, *, c=2, d)", False),
        ("f(a, new=0, b=1, *, c=2, d)", False),
        ("f(a, b=1, *, d)", False),
        ("f(a, b=1, *, c=3, d)", False),
        ("f(a, b=1, *, c=2, d, new)", False),
    ],
)
def test_which_changes_count_as_breaks(now, serves):
    assert (pins.broken(["f(a, b=1, *, c=2, d)"], [now]) == []) is serves
