"""What is printed: the table, patterns, verbose lines and progress."""

import dataclasses

import jax.numpy as jnp
import pytest

from jaxdl.gradcheck import check_function, progress
from tests.gradcheck.faults import scaled, with_gradient
from tests.helpers import normal


def check(change, **options):
    def loss(p):
        return jnp.exp(with_gradient(change)(p["w"])).sum() + jnp.exp(p["b"]).sum()

    return check_function(loss, {"b": normal(2), "n": 3, "w": normal(3, 3)}, **options)


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (lambda g: g, None),
        (lambda g: g * 1.001, "too large by a factor of 1.001"),
        (lambda g: g / 4, "too small by a factor of 0.25"),
        (lambda g: -g, "the sign is flipped"),
        (lambda g: 0 * g, "the gradient is all zero"),
        (lambda g: g + 0.5, "off by a constant 0.5"),
        (lambda g: g.T, "axes 0 and 1 are transposed"),
        (lambda g: g[::-1, ::-1], "reversed along axes 0 and 1"),
        (lambda g: jnp.roll(g, 1), "the right values in the wrong places"),
        (lambda g: g.at[:, 2].set(0), "the wrong entries are zero, only in [:, 2]"),
        (lambda g: g.at[1, 1].add(1), "a single entry"),
        (lambda g: g**2, None),
    ],
)
def test_patterns(change, pattern):
    assert [leaf.pattern for leaf in check(change).leaves] == [None, None, pattern]


def test_the_table_has_a_row_for_each_leaf():
    report = check(lambda g: g.at[1, 2].multiply(3))
    headline, header, _, *rows, failure = str(report).splitlines()
    header, b, n, w = ([cell.strip() for cell in line.split("|")] for line in (header, *rows))
    assert (
        headline == "Gradient check FAILED in float64: 11 checked, 1 failed, 0 at kinks, 1 skipped"
    )
    assert header[:7] == ["leaf", "shape", "checked", "failed", "kinks", "worst error", "at"]
    assert b[:5] == ["b", "(2,)", "2", "0", "0"]
    assert (n[2], n[-1]) == ("0", "1 skipped (not an array)")
    assert w == ["w", "(3, 3)", "9", "1", "0", "5.0e-01", "[1, 2]", "a single entry"]
    assert failure.startswith("w[1, 2]: analytic")


def test_the_report_is_plain_frozen_data():
    report = check(lambda g: -g)
    assert dataclasses.asdict(report)["failures"][0]["index"] == (0, 0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.failures = ()


def test_only_verbose_prints(capsys):
    check(lambda g: -g)
    assert capsys.readouterr() == ("", "")
    report = check(lambda g: -g, verbose=True)
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[:11]] == ["agreed"] * 2 + ["failed"] * 9
    assert lines[11:] == str(report).splitlines()


@pytest.mark.parametrize("terminal", [False, True])
def test_a_long_check_shows_progress(terminal, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BEFORE_BAR", 0)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(progress.Console, "is_terminal", terminal)
    monkeypatch.setenv("TERM", "xterm")
    check_function(lambda x: scaled(1)(x).sum(), normal(300))
    assert ("256/300" if terminal else "256 of 300") in capsys.readouterr().err
    check_function(lambda x: scaled(1)(x).sum(), normal(300), progress=False)
    assert capsys.readouterr().err == ""
