"""A run in a few figures, which are quick to read: enough to list it, and to rank it."""

import contextlib
import itertools
import math
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from jaxdl.metrics.evaluation import improves_upwards
from jaxdl.stats import host
from jaxdl.stats.non_finite import first_bad_loss
from jaxdl.stats.records import Report
from jaxdl.stats.settings import Setting, Settings, Stretch
from jaxdl.stats.storage import reading
from jaxdl.stats.tables import Tables
from jaxdl.ui.columns import View, names_in, short

UNREADABLE = (OSError, ValueError)

Evaluations = Sequence[Mapping[str, float]]

_LISTED = ("name", "status", "reason", "revision", "error", "step", "started", "updated")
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
    if status == "finished" and tables.value("stop_reason"):
        return "stopped"
    return "killed" if is_gone and status == "running" else status


def _outline(tables: Tables) -> View:
    status, revision = _status(tables), tables.revision()
    info, last, evaluations = tables.info(), tables.last_measured(), tables.evaluations()
    first = tables.landmark("first_measured") or last
    names = held_out(evaluations, first) + ["loss"] * any(map(_is_entry, evaluations))
    return {
        "status": status,
        "reason": tables.value("stop_reason") if status == "stopped" else None,
        "revision": f"{status} {revision}",
        "nonFinite": bool(tables.value("first_non_finite") or first_bad_loss(evaluations)),
        "step": last_step(last, evaluations),
        "started": info.started,
        "updated": last.time if last else info.started,
        "seconds": last.performance.total_seconds if last and last.performance else None,
        "loss": latest_loss(last, evaluations),
        "figures": {name: _extremes(name, evaluations) for name in names},
        "settings": shown_settings(info.settings, tables.stretches()),
        "nodes": info.model.get("nodes", []),
        "parameters": sum(map(math.prod, info.shapes.get("parameters", {}).values())) or None,
    }


def shown_settings(settings: Settings, stretches: Sequence[Stretch]) -> Settings:
    """One that changed on resuming is a text with its values and the steps between them."""

    def shown(name: str, latest: Setting) -> Setting:
        values = [(each.after, each.given[name]) for each in stretches if name in each.given]
        changes = [new for old, new in itertools.pairwise(values) if new[1] != old[1]]
        if changes:
            return str(values[0][1]) + "".join(f" → {v} (after step {s:,})" for s, v in changes)
        # JavaScript would round it.
        return str(latest) if isinstance(latest, int) and abs(latest) > 2**53 else latest

    return {name: shown(name, value) for name, value in settings.items()}


def _is_entry(evaluation: Mapping[str, float]) -> bool:
    """Whether it is from the history of `fit`, whose "loss" is a mean over training steps."""
    return "epoch" in evaluation and "loss" in evaluation


def held_out(evaluations: Evaluations, first: Report | None) -> list[str]:
    """The figures that were found by evaluating, and are not means over the training steps."""
    others = {"step", "epoch"}
    if any(map(_is_entry, evaluations)):
        others |= _OF_TRAINING | ({*first.scalars, *first.sharing} if first else set())
    return [name for name in names_in(evaluations) if name not in others]


def leading(names: Iterable[str]) -> list[str]:
    """The figures to judge a run by: validation's first, and the training set's only if alone."""

    def rank(name: str) -> int:
        words = set(re.findall("[a-z]+", name.lower()))
        if words & {"val", "valid", "validation", "dev"}:
            return 0
        return 2 if words & {"train", "training"} else 1

    ranked = sorted(names, key=rank)
    return [name for name in ranked if rank(name) < 2] or ranked


def mean_name(evaluations: Evaluations, *, by_epoch: bool) -> str:
    """What the history's figures of training are means of. A run may end within a period."""
    ends = [row["step"] for row in evaluations if _is_entry(row)]
    spans = [end - start for start, end in itertools.pairwise([0, *ends])] or [0]
    usual = spans[:-1] or spans
    bound = "up to " if len(set(usual)) > 1 else ""
    name = "epoch mean" if by_epoch else f"mean of {bound}{max(usual):,} steps"
    unit = "step" if spans[-1] == 1 else "steps"
    return name if min(usual) <= spans[-1] <= max(usual) else f"{name} (last: {spans[-1]:,} {unit})"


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
    values = [(row[name], row["step"]) for row in evaluations if name in row]
    found = [(value if math.isfinite(value) else None, step) for value, step in values]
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
