"""Says what is wrong with a run, in which layer, and what to try."""

import dataclasses
from collections.abc import Callable

from jaxdl.stats import checks
from jaxdl.stats.layout import layers_of
from jaxdl.stats.non_finite import explain_non_finite, first_bad_loss
from jaxdl.stats.records import StoredRun, is_measured
from jaxdl.stats.storage import Location, read_run

REPORTS_READ = 200


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that is wrong.

    Attributes:
      kind: "non_finite", "exploding_gradients", "dead_units", "saturation",
        "vanishing_gradients", "update_ratio" or "growing_residual".
      layer: None only where the reports do not tell.
      step: the last step that it rests on.
      message: what was seen, and a remedy.
    """

    kind: str
    layer: str | None
    step: int
    message: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


def diagnose(run: Location | StoredRun) -> list[Finding]:
    """The findings for a run, which may still be training: the gravest first, none if healthy."""
    if not isinstance(run, StoredRun):
        run = read_run(run, max_reports=REPORTS_READ)
    layers, failure = layers_of(run), run.first_non_finite
    findings = []
    if failure is not None:
        layer, message = explain_non_finite(failure, layers)
        if run.info.settings.get("on_non_finite") == "skip":
            message += " With on_non_finite='skip', that step updated nothing."
        findings.append(Finding(kind="non_finite", layer=layer, step=failure.step, message=message))
    reports, last = list(run.reports), run.last_measured
    if last is not None and is_measured(last) and (not reports or last.step > reports[-1].step):
        reports.append(last)
    bad = first_bad_loss([*run.evaluations, *(r.scalars | {"step": r.step} for r in reports)])
    if bad is not None and (failure is None or bad[0] < failure.step):
        step, name, value = bad
        message = (
            f"At step {step}, {name!r} is {value}. Check the data that it is computed from for "
            "NaN and for labels out of range, and any state that only evaluation uses, such as "
            "running averages."
        )
        findings.append(Finding(kind="non_finite", layer=None, step=step, message=message))
    # A step that was skipped has zeros for its updates, and for the gradients that overflowed.
    reports = [r for r in reports if r.is_finite and not r.scalars.get("skipped")]
    first = run.first_measured
    if first is None or first.scalars.get("skipped"):
        first = next(iter(reports), None)
    if first is None or not first.is_finite:
        return findings
    accumulates = bool(run.info.model.get("accumulates"))
    evidence = checks.Evidence(first, reports or [first], layers, accumulates)

    def found(kind: str, check: Callable[[checks.Evidence], checks.Found]) -> list[Finding]:
        return [
            Finding(kind=kind, layer=layer, step=evidence.reports[-1].step, message=message)
            for layer, message in check(evidence)
        ]

    findings += found("exploding_gradients", checks.exploding)
    stalled = found("dead_units", checks.dead) + found("saturation", checks.saturated)
    stalled += found("vanishing_gradients", checks.vanishing)
    findings += stalled + found("update_ratio", checks.too_fast)
    if not stalled:  # otherwise small updates are a symptom, and a higher rate is the wrong cure
        findings += found("update_ratio", checks.too_slow)
    return findings + found("growing_residual", checks.growing_residual)
