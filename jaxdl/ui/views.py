"""Stored runs as the plain data that the pages draw, thinned to what a chart can show."""

import dataclasses
import json
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdl.stats.config import KINDS
from jaxdl.stats.diagnosis import REPORTS_READ, diagnose
from jaxdl.stats.layout import LayerArrays, layers_of
from jaxdl.stats.records import Report, StoredRun, Summary
from jaxdl.stats.storage import reading

UNREADABLE = (OSError, ValueError)

_LOSS_POINTS = 600
_HEAT_ROWS, _HEAT_COLUMNS = 40, 80
_IN_OVERVIEW = {"activations": "std", "gradients": "std", "updates": "std"}
_FIGURES = ("mean", "std", "mean_magnitude", "zeros", "dead_units", "saturated", "non_finite")


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A run at one moment, with all its losses and some of its reports."""

    run: StoredRun
    losses: list[tuple[int, float | None]]

    @classmethod
    def of(cls, folder: Path) -> "Snapshot":
        with reading(folder) as tables:
            return cls(tables.run(REPORTS_READ), tables.losses())


def to_json(view: Any) -> str:
    """Safe inside a script element too, which only a `<` could end."""
    return json.dumps(view, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")


def entry(name: str, folder: Path) -> dict[str, Any]:
    """A line in the list of runs. Its "revision" changes whenever the run does."""
    try:
        with reading(folder) as tables:
            latest, status, revision = tables.latest(), tables.status(), tables.revision()
    except UNREADABLE as error:
        message = str(error).replace(str(folder), name)
        return {"name": name, "status": "unreadable", "revision": message, "error": message}
    return {
        "name": name,
        "status": status,
        "revision": revision,
        "step": latest and latest.step,
        "updated": latest and latest.time,
        "idle": latest and time.time() - latest.time,
    }


def run_view(snapshot: Snapshot) -> dict[str, Any]:
    run, reports = snapshot.run, snapshot.run.reports
    devices = _names(report.memory.devices for report in reports if report.memory)
    return {
        "info": dataclasses.asdict(run.info),
        "status": run.status,
        "reportCount": len(snapshot.losses),
        "lastLoss": f"{reports[-1].loss:.4g}" if reports else None,
        "findings": [dataclasses.asdict(finding) for finding in diagnose(run)],
        "layers": [dataclasses.asdict(layer) for layer in layers_of(run)],
        "loss": _loss_curve(snapshot.losses),
        "evaluations": _evaluation_curves(run.evaluations),
        "steps": [report.step for report in reports],
        "ratios": _columns([report.update_ratios for report in reports]),
        "rates": _columns([report.learning_rates for report in reports]),
        "rateGroups": reports[-1].learning_rate_groups if reports else {},
        "sharing": _columns([report.sharing for report in reports]),
        "scalars": _columns([report.scalars for report in reports]),
        "spread": {
            kind: _columns([_figure_by_path(report, kind, figure) for report in reports])
            for kind, figure in _IN_OVERVIEW.items()
        },
        "performance": _part(reports, "performance"),
        "collection": _part(reports, "garbage_collection"),
        "memory": _part(reports, "memory"),
        "devices": {
            name: _columns([r.memory.devices.get(name, {}) if r.memory else {} for r in reports])
            for name in devices
        },
    }


def layer_view(snapshot: Snapshot, layer: LayerArrays) -> list[dict[str, Any]]:
    """The figures and histograms over time of each of the layer's arrays."""
    reports = snapshot.run.reports
    views = []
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
                        "figures": _columns(figures),
                        "histograms": _histograms(found),
                    }
                )
    return views


def _figure_by_path(report: Report, kind: str, figure: str) -> dict[str, Any]:
    return {path: getattr(summary, figure) for path, summary in getattr(report, kind).items()}


def _part(reports: Sequence[Report], name: str) -> dict[str, list[Any]]:
    parts = (getattr(report, name) for report in reports)
    return _columns([vars(part) if part else {} for part in parts])


def _names(rows: Iterable[Mapping[str, Any]], keep: Callable[[Any], bool] = bool) -> list[str]:
    return list({name: None for row in rows for name, value in row.items() if keep(value)})


def _columns(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """A list for each name that ever has a number."""
    names = _names(rows, lambda value: isinstance(value, int | float))
    return {name: [_short(row.get(name)) for row in rows] for name in names}


def _short(value: float | None) -> float | None:
    """With the digits that a chart can use; None, a gap, for what is not finite."""
    if value is None or isinstance(value, int):
        return value
    return float(f"{value:.5g}") if math.isfinite(value) else None


def _loss_curve(losses: Sequence[tuple[int, float | None]]) -> dict[str, Any]:
    """Means of runs of reports, with their extremes, so that thinning hides no spike."""
    size = max(1, math.ceil(len(losses) / _LOSS_POINTS))
    rows = []
    for start in range(0, len(losses), size):
        part = losses[start : start + size]
        finite = [loss for _, loss in part if loss is not None and math.isfinite(loss)]
        figures = finite and (sum(finite) / len(finite), min(finite), max(finite))
        rows.append(
            {"step": part[-1][0], **dict(zip(("mean", "low", "high"), figures or (), strict=False))}
        )
    return {"merged": size, **_columns(rows)}


def _evaluation_curves(evaluations: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    """Each figure has steps of its own, since some are found less often than others."""
    curves = {}
    for name in _names(evaluations, lambda _: True):
        rows = _thinned([row for row in evaluations if name in row], _LOSS_POINTS)
        curves[name] = {"x": [row["step"] for row in rows], "y": [_short(r[name]) for r in rows]}
    return curves


def _thinned(items: Sequence[Any], limit: int) -> Sequence[Any]:
    """Evenly spaced, with the last."""
    return items[:: -math.ceil(len(items) / limit)][::-1]


def _histograms(summaries: Mapping[int, Summary]) -> dict[str, Any] | None:
    """Each step's histogram has its own range; here they share one set of bins."""
    binned = [step for step, s in summaries.items() if s.histogram is not None and s.count]
    if not binned:
        return None
    steps = _thinned(binned, _HEAT_COLUMNS)
    edges = [summaries[step].edges for step in steps]
    # A few wild steps must not squeeze all the others into one bin.
    low = np.quantile([each[0] for each in edges], 0.1, method="lower")
    high = np.quantile([each[-1] for each in edges], 0.9, method="higher")
    shared = np.linspace(low, high, _HEAT_ROWS + 1)
    shares = [
        np.diff(np.interp(shared, own, np.cumsum((0, *summaries[step].histogram))))
        / summaries[step].count
        for step, own in zip(steps, edges, strict=True)
    ]
    return {
        "steps": steps,
        "edges": shared.tolist(),
        "shares": np.round(np.transpose(shares), 4).tolist(),
        "latest": {"edges": edges[-1].tolist(), "counts": summaries[steps[-1]].histogram},
    }
