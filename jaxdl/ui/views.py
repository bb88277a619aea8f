"""One stored run as the plain data that its pages draw."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxdl.stats.checks import is_between_exchanges
from jaxdl.stats.config import KINDS
from jaxdl.stats.diagnosis import REPORTS_READ, diagnose
from jaxdl.stats.layout import LayerArrays, layers_of
from jaxdl.stats.listener import WATCHED_STEPS
from jaxdl.stats.records import Report, StoredRun, is_measured
from jaxdl.stats.settings import Stretch
from jaxdl.stats.storage import reading
from jaxdl.ui import outline
from jaxdl.ui.columns import Columns, View, columns, names_in, short
from jaxdl.ui.histograms import heat_map

_LOSS_POINTS = 600
_IN_OVERVIEW = ("activations", "gradients", "updates")
_FIGURES = ("mean", "std", "mean_magnitude", "zeros", "dead_units", "saturated", "non_finite")
_OF_A_MESSAGE = ("threshold", "density", "format")


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A run at one moment, from its first step to its last.

    Attributes:
      losses: by step, all that are stored; None for NaN.
      reports: some of the reporting steps, and all other steps that were measured and stored.
    """

    run: StoredRun
    losses: list[tuple[int, float | None]]
    reports: list[Report]
    reported_steps: list[int]
    stretches: list[Stretch]

    @classmethod
    def of(cls, folder: Path) -> "Snapshot":
        with reading(folder) as tables:
            run, lead_up, losses = tables.run(REPORTS_READ), tables.lead_up(), tables.losses()
            stretches = tables.stretches()
        landmarks = run.first_measured, run.first_non_finite, run.last_measured
        others = [*lead_up, *filter(None, landmarks)]
        end = run.last_measured.step if run.last_measured else math.inf
        all_losses = {report.step: report.loss for report in others} | dict(losses)
        measured = {report.step: report for report in (*filter(is_measured, others), *run.reports)}
        return cls(
            run,
            [(step, all_losses[step]) for step in sorted(all_losses) if step <= end],
            [measured[step] for step in sorted(measured) if step <= end],
            [step for step, _ in losses],
            stretches,
        )


def run_view(snapshot: Snapshot) -> View:
    run, reports = snapshot.run, snapshot.reports
    last, failure = run.last_measured, run.first_non_finite
    devices = names_in(report.memory.devices for report in reports if report.memory)
    held_out = outline.held_out(run.evaluations, run.first_measured or last)
    by_epoch = not run.info.settings.get("validate_every")
    return {
        "info": dataclasses.asdict(run.info),
        "reportCount": len(snapshot.reported_steps),
        "settings": outline.shown_settings(run.info.settings, snapshot.stretches),
        "lastStep": outline.last_step(last, run.evaluations),
        "lastLoss": outline.latest_loss(last, run.evaluations),
        "totals": vars(last.performance) if last and last.performance else {},
        "brokeAt": failure and failure.step,
        "findings": [dataclasses.asdict(finding) for finding in diagnose(run)],
        "layers": [_layer(layer) for layer in layers_of(run)],
        "loss": _loss_curve(snapshot.losses),
        "evaluations": _evaluation_curves(run.evaluations),
        "heldOut": held_out,
        "leading": outline.leading(held_out),
        "meanName": outline.mean_name(run.evaluations, by_epoch=by_epoch),
        "steps": [report.step for report in reports],
        "ratios": columns([report.update_ratios for report in reports]),
        "rates": columns([report.learning_rates for report in reports]),
        "rateGroups": reports[-1].learning_rate_groups if reports else {},
        "sharing": columns([_sharing(report) for report in reports]),
        "sent": _bytes_sent(run),
        "denseBytes": _dense_bytes(run, reports),
        "scalars": columns([report.scalars for report in reports]),
        "spread": {
            kind: columns([{p: s.std for p, s in getattr(r, kind).items()} for r in reports])
            for kind in _IN_OVERVIEW
        },
        "performance": _performance(snapshot),
        "collection": _part(reports, "garbage_collection"),
        "memory": _part(reports, "memory"),
        "devices": {
            name: columns([r.memory.devices.get(name, {}) if r.memory else {} for r in reports])
            for name in devices
        },
    }


def layer_view(snapshot: Snapshot, layer: LayerArrays) -> list[View]:
    """The figures and histograms over time of each of the layer's arrays."""
    reports, views = snapshot.reports, []
    for kind in KINDS:
        for path in layer.paths[kind]:
            found = {r.step: getattr(r, kind)[path] for r in reports if path in getattr(r, kind)}
            if summaries := list(found.values()):
                figures = [{name: getattr(s, name) for name in _FIGURES} for s in summaries]
                views.append(
                    {
                        "kind": kind,
                        "path": path,
                        "sampled": summaries[-1].sampled,
                        "steps": list(found),
                        "figures": columns(figures),
                        "histograms": heat_map(found),
                    }
                )
    return views


def _layer(layer: LayerArrays) -> View:
    labels = {path: layer.label(path) for path in names_in(layer.paths.values())}
    return dataclasses.asdict(layer) | {"labels": labels}


def _part(reports: Sequence[Report], name: str) -> Columns:
    parts = (getattr(report, name) for report in reports)
    return columns([vars(part) if part else {} for part in parts])


def _performance(snapshot: Snapshot) -> Columns:
    """With the rates only of whole periods between reports in which no compiling is expected."""
    steps = snapshot.reported_steps
    compiling = [stretch.after + 1 for stretch in snapshot.stretches]
    # A run of `fit` measures its first steps, and then compiles the step without measuring.
    if "run" in snapshot.run.info.model:
        compiling.append(WATCHED_STEPS + 1)
    skipped = {bisect.bisect_left(steps, step) for step in compiling}
    steady = {step for n, step in enumerate(steps) if n not in skipped}
    rows = [dict(vars(r.performance)) if r.performance else {} for r in snapshot.reports]
    for report, row in zip(snapshot.reports, rows, strict=True):
        if report.step not in steady:
            row |= {"batches_per_second": None, "examples_per_second": None}
    return columns(rows)


def _sharing(report: Report) -> Mapping[str, float]:
    """A step that sent nothing has no message to describe."""
    absent = _OF_A_MESSAGE if is_between_exchanges(report) else ()
    return {name: value for name, value in report.sharing.items() if name not in absent}


def _bytes_sent(run: StoredRun) -> View:
    """Per step. Each report has the mean since the one before, so they cover the whole run."""
    reports = {r.step: r for r in (*run.reports, *filter(None, [run.last_measured]))}
    sent = {
        step: short(report.sharing.get("mean_bytes_sent", report.sharing["bytes_sent"]))
        for step, report in sorted(reports.items())
        if "bytes_sent" in report.sharing
    }
    spans = [end - start for start, end in itertools.pairwise([0, *sent])]
    total = sum((size or 0) * span for size, span in zip(sent.values(), spans, strict=True))
    mean = total / sum(spans) if sum(spans) else None
    return {"x": list(sent), "y": list(sent.values()), "mean": mean}


def _dense_bytes(run: StoredRun, reports: Sequence[Report]) -> int:
    """Of all that is trained, in float32. Files of version 1 have no shapes of the updates."""
    shapes = run.info.shapes.get("parameters", {})
    seen = names_in([*r.updates, *r.gradients, *r.update_ratios] for r in reports[-1:])
    trained = run.info.shapes.get("updates") or {p: shapes.get(p, [0]) for p in seen or shapes}
    return 4 * sum(map(math.prod, trained.values()))


def _loss_curve(losses: Sequence[tuple[int, float | None]]) -> View:
    """Means of runs of reports, with their extremes, so that thinning hides no spike."""
    size = max(1, math.ceil(len(losses) / _LOSS_POINTS))
    rows = []
    for start in range(0, len(losses), size):
        part = losses[start : start + size]
        row: dict[str, float] = {"step": part[-1][0]}
        if finite := [loss for _, loss in part if loss is not None and math.isfinite(loss)]:
            row |= {"mean": sum(finite) / len(finite), "low": min(finite), "high": max(finite)}
        rows.append(row)
    return {"merged": size, **columns(rows)}


def _evaluation_curves(evaluations: outline.Evaluations) -> View:
    """Each figure has steps of its own, since some are found less often than others."""
    curves = {}
    for name in names_in(evaluations):
        rows = _with_extremes([row for row in evaluations if name in row], name)
        curves[name] = {"x": [row["step"] for row in rows], "y": [short(r[name]) for r in rows]}
    return curves


def _with_extremes(rows: outline.Evaluations, name: str) -> outline.Evaluations:
    """Thinned to both ends, and the lowest, the highest and a NaN among each few rows."""
    if len(rows) <= _LOSS_POINTS:
        return rows
    size, kept = math.ceil(2 * len(rows) / _LOSS_POINTS), {0, len(rows) - 1}
    for start in range(0, len(rows), size):
        part = [(row[name], n) for n, row in enumerate(rows[start : start + size], start)]
        finite = sorted(pair for pair in part if math.isfinite(pair[0]))
        gaps = [pair for pair in part if not math.isfinite(pair[0])]
        kept.update(n for _, n in (*finite[:1], *finite[-1:], *gaps[:1]))
    return [rows[n] for n in sorted(kept)]
