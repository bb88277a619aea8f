"""What a check returns."""

import dataclasses

from rich import box
from rich.table import Table

from jaxdl._util.text import render

_FAILURES_SHOWN = 5


@dataclasses.dataclass(frozen=True, kw_only=True)
class Failure:
    """A wrong entry of a gradient.

    Attributes:
      path, index: the leaf, and the place in it.
      analytic, numeric: the slope by differentiation, and by differences. If a kink hid the
        mistake, they are those just beside it.
      error: `|analytic - numeric| / (|analytic| + |numeric|)`.
      direction: with `directions=`, the number of the direction that the slopes are along. `index`
        is then one wrong entry, or `()` if no single entry is wrong enough to fail.
    """

    path: str
    index: tuple[int, ...]
    analytic: float
    numeric: float
    error: float
    direction: int | None = None

    def __str__(self) -> str:
        along = "" if self.direction is None else f", along direction {self.direction}"
        return (
            f"{self.path}{list(self.index) or ''}{along}: analytic {self.analytic:.9g}, "
            f"numeric {self.numeric:.9g}, relative error {self.error:.2g}"
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class LeafReport:
    """The outcome for one leaf.

    Attributes:
      checked: how many entries, or directions, were compared. It includes the next three.
      failed: those that are wrong.
      kinks: those with a kink within the step, whose slope is one that the kink allows.
      unresolved: those that round-off let neither be confirmed nor refuted.
      skipped, skip_reason: how many entries were not compared, and why.
      worst_error, worst_index: the largest relative error among the failures or, if there are
        none, among the entries that agree.
      pattern: what the failures have in common, in words.
      conclusive: False if round-off is large enough to hide a mistake in this leaf.
    """

    path: str
    shape: tuple[int, ...]
    checked: int = 0
    failed: int = 0
    kinks: int = 0
    unresolved: int = 0
    skipped: int = 0
    skip_reason: str | None = None
    worst_error: float | None = None
    worst_index: tuple[int, ...] | None = None
    pattern: str | None = None
    conclusive: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrecisionDrop:
    """A place where the function rounds to `dtype`: its source line and its `jax.named_scope`."""

    dtype: str
    source: str
    scope: str

    def __str__(self) -> str:
        return f"{self.dtype} at {self.source}" + (f", in {self.scope}" if self.scope else "")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """True if nothing failed and the check was conclusive. It prints as a table.

    The counts are sums of those in `leaves`.

    Attributes:
      value: of the checked scalar. `check_vjp`, and `assert_gradients` of a function, check a sum
        of the outputs under random weights, so this and the failures' slopes are that sum's.
      dtype: the name of the type in which it was checked.
      notes: anything else that bears on the result, in sentences.
    """

    leaves: tuple[LeafReport, ...]
    failures: tuple[Failure, ...]
    value: float
    dtype: str
    precision_drops: tuple[PrecisionDrop, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def checked(self) -> int:
        return sum(leaf.checked for leaf in self.leaves)

    @property
    def failed(self) -> int:
        return sum(leaf.failed for leaf in self.leaves)

    @property
    def kinks(self) -> int:
        return sum(leaf.kinks for leaf in self.leaves)

    @property
    def unresolved(self) -> int:
        return sum(leaf.unresolved for leaf in self.leaves)

    @property
    def skipped(self) -> int:
        return sum(leaf.skipped for leaf in self.leaves)

    @property
    def conclusive(self) -> bool:
        """False if round-off could hide a mistake in some leaf."""
        return all(leaf.conclusive for leaf in self.leaves)

    def __bool__(self) -> bool:
        return not self.failures and self.conclusive

    def __repr__(self) -> str:
        return f"<{self._headline()}>"

    def __str__(self) -> str:
        table = Table("leaf", "shape", box=box.MARKDOWN, show_edge=False)
        for title in ("checked", "failed", "kinks", "worst error"):
            table.add_column(title, justify="right")
        table.add_column("at")
        table.add_column("remarks")
        for leaf in self.leaves:
            table.add_row(*_row(leaf))
        return render(self._headline(), table, *self._worst_failures(), *self.notes)

    def _headline(self) -> str:
        verdict = "passed" if self else "FAILED" if self.failures else "INCONCLUSIVE"
        counts = {"checked": self.checked, "failed": self.failed, "at kinks": self.kinks}
        rare = {"unresolved": self.unresolved, "skipped": self.skipped}
        counts |= {name: count for name, count in rare.items() if count}
        listed = ", ".join(f"{count:,} {name}" for name, count in counts.items())
        return f"Gradient check {verdict} in {self.dtype}: {listed}"

    def _worst_failures(self) -> list[str]:
        worst = {(leaf.path, leaf.worst_index) for leaf in self.leaves}
        by_leaf = {f.path: f for f in reversed(self.failures) if (f.path, f.index) in worst}
        return [str(failure) for failure in reversed(by_leaf.values())][:_FAILURES_SHOWN]


def _row(leaf: LeafReport) -> list[str]:
    remarks = (
        leaf.pattern,
        f"{leaf.unresolved:,} unresolved" if leaf.unresolved else None,
        None if leaf.conclusive else "inconclusive",
        f"{leaf.skipped:,} skipped ({leaf.skip_reason})" if leaf.skip_reason else None,
    )
    return [
        leaf.path,
        str(leaf.shape),
        *(f"{count:,}" for count in (leaf.checked, leaf.failed, leaf.kinks)),
        "" if leaf.worst_error is None else f"{leaf.worst_error:.1e}",
        str(list(leaf.worst_index)) if leaf.worst_index else "",
        "; ".join(filter(None, remarks)),
    ]
