"""A run in a few figures, which are quick to read: enough to list it, and to rank it."""

import contextlib
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxdl.metrics.evaluation import improves_upwards
from jaxdl.stats import host
from jaxdl.stats.records import Report
from jaxdl.stats.storage import reading
from jaxdl.stats.tables import Tables
from jaxdl.ui.columns import View, names_in, short

UNREADABLE = (OSError, ValueError)

Evaluations = Sequence[Mapping[str, float]]

_LISTED = ("name", "status", "revision", "error", "step", "started", "updated")
# What `fit` adds to its history of its own, and of a strategy's.
_OF_TRAINING = {"epoch", "loss", "skipped", "rate_scale", "bytes_sent", "threshold", "density"}
_OF_TRAINING |= {"format", "residual_norm"}


def revision_of(folder: Path) -> str:
    """A text that changes whenever the run does."""
    try:
        with reading(folder) as tables:
            return f"{_status(tables)} {tables.revision()}"
    except UNREADABLE as error:
        return str(error)


def outline(name: str, folder: Path) -> View:
    try:
        with reading(folder) as tables:
            return {"name": name, **_outline(tables)}
    except UNREADABLE as error:
        return unreadable(name, folder, error)


def unreadable(name: str, folder: Path, error: Exception) -> View:
    message = str(error).replace(str(folder), name)
    return {"name": name, "status": "unreadable", "revision": message, "error": message}


def entry(outline: View) -> View:
    """A line in the list of runs."""
    idle = time.time() - outline["updated"] if outline.get("updated") else None
    return {key: outline[key] for key in _LISTED if key in outline} | {"idle": idle}


def _status(tables: Tables) -> str:
    # In this order, or a run that has just finished would be taken for killed.
    is_gone = host.has_ended(tables.value("process") or "")
    status = tables.status()
    return "killed" if is_gone and status == "running" else status


def _outline(tables: Tables) -> View:
    status, revision = _status(tables), tables.revision()
    info, last, evaluations = tables.info(), tables.last_measured(), tables.evaluations()
    first = tables.landmark("first_measured") or last
    names = held_out(evaluations, first) + ["loss"] * any(map(_is_entry, evaluations))
    return {
        "status": status,
        "revision": f"{status} {revision}",
        "step": last_step(last, evaluations),
        "started": info.started,
        "updated": last.time if last else info.started,
        "seconds": last.performance.total_seconds if last and last.performance else None,
        "loss": latest_loss(last, evaluations),
        "figures": {name: _extremes(name, evaluations) for name in names},
        "settings": info.settings,
        "nodes": info.model.get("nodes", []),
        "parameters": sum(map(math.prod, info.shapes.get("parameters", {}).values())) or None,
    }


def _is_entry(evaluation: Mapping[str, float]) -> bool:
    """Whether it is from the history of `fit`, whose "loss" is a mean over training steps."""
    return "epoch" in evaluation and "loss" in evaluation


def held_out(evaluations: Evaluations, first: Report | None) -> list[str]:
    """The figures that were found by evaluating, and are not means over the training steps."""
    others = {"step", "epoch"}
    if any(map(_is_entry, evaluations)):
        others |= _OF_TRAINING | ({*first.scalars, *first.sharing} if first else set())
    return [name for name in names_in(evaluations) if name not in others]


def last_step(last: Report | None, evaluations: Evaluations) -> int | None:
    if last is not None and not math.isfinite(last.loss):
        return last.step  # another listener may have evaluated after the run broke
    steps = [int(row["step"]) for row in evaluations[-1:]] + ([last.step] if last else [])
    return max(steps, default=None)


def latest_loss(last: Report | None, evaluations: Evaluations) -> View | None:
    """The history's if it reaches as far as the run, or else one batch's. "of" says which."""
    entries = list(filter(_is_entry, evaluations))
    if entries and entries[-1]["step"] == last_step(last, evaluations):
        loss, end = entries[-1]["loss"], entries[-1]["step"]
        start = entries[-2]["step"] + 1 if len(entries) > 1 else 1
        of = f"mean of steps {start:,}\N{EN DASH}{end:,}" if start < end else f"step {end:,}"
    elif last is not None:
        loss, of = last.loss, f"batch of step {last.step:,}"
    else:
        return None
    return {"value": short(loss), "text": f"{loss:.4g}", "of": of}


def _extremes(name: str, evaluations: Evaluations) -> View:
    """Each is a value and its step. "best" names the better one, unless that is not known."""
    found = [(short(row[name]), row["step"]) for row in evaluations if name in row]
    finite = [(value, step) for value, step in found if value is not None]
    best = None
    with contextlib.suppress(ValueError):
        best = "highest" if improves_upwards(name, None) else "lowest"
    return {
        "best": best,
        "lowest": min(finite, key=lambda pair: pair[0], default=None),
        "highest": max(finite, key=lambda pair: pair[0], default=None),
        "last": found[-1],
    }
