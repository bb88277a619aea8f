"""Reports as a dataframe and as TensorBoard's event files."""

import math
import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxdl._util.extras import require
from jaxdl.stats.config import KINDS
from jaxdl.stats.records import Report, RunInfo, Summary
from jaxdl.stats.storage import Location, read_run

if TYPE_CHECKING:
    import pandas

_NOT_FIGURES = ("shape", "sampled", "histogram")


def scalars_of(report: Report) -> dict[str, float]:
    """Every number of a report, under names such as "gradients/hidden/kernel/std"."""
    groups: dict[str, Mapping[str, float | None]] = {
        name: getattr(report, name)
        for name in ("scalars", "learning_rates", "sharing", "update_ratios")
    }
    for name in ("performance", "memory", "garbage_collection"):
        if part := getattr(report, name):
            groups[name] = {key: value for key, value in vars(part).items() if key != "devices"}
    for device, figures in report.memory.devices.items() if report.memory else ():
        groups[f"memory/{device}"] = figures
    for kind in KINDS:
        for path, summary in getattr(report, kind).items():
            own = vars(summary).items()
            groups[f"{kind}/{path}"] = {key: v for key, v in own if key not in _NOT_FIGURES}
    return {"loss": report.loss} | {
        f"{group}/{name}": value
        for group, figures in groups.items()
        for name, value in figures.items()
        if value is not None
    }


def to_dataframe(run: Location) -> "pandas.DataFrame":
    """A pandas DataFrame with a row for each step that has a report or an evaluation.

    Its columns are "step", "time", "loss", and such as "gradients/hidden/kernel/std" and
    "evaluation/val_loss".
    """
    library = require("pandas", "dataframe")
    stored = read_run(run)
    rows = {r.step: {"step": r.step, "time": r.time, **scalars_of(r)} for r in stored.reports}
    for figures in stored.evaluations:
        step = int(figures["step"])
        named = {f"evaluation/{name}": value for name, value in figures.items() if name != "step"}
        rows.setdefault(step, {"step": step}).update(named)
    columns = dict.fromkeys(["step", "time", "loss", *(n for row in rows.values() for n in row)])
    return library.DataFrame([rows[step] for step in sorted(rows)], columns=list(columns))


class TensorBoard:
    """A sink that writes every figure and histogram for TensorBoard, into the folder `logdir`.

    Pass it as in `StatsListener("runs/a", sinks=[TensorBoard("logs/a")])`.
    """

    def __init__(self, logdir: str | os.PathLike[str]) -> None:
        self._library = require("tensorboardX", "tensorboard")
        self._logdir = os.path.expanduser(logdir)
        self._writer: Any = None

    def start(self, info: RunInfo, after_step: int | None) -> None:
        """After a resume, tells TensorBoard to forget the steps that are taken again."""
        self.close()
        purge_step = None if after_step is None else after_step + 1
        # Files are named by the second, so without a suffix a quick resume would overwrite one.
        self._writer = self._library.SummaryWriter(
            self._logdir, purge_step=purge_step, filename_suffix=f".{time.time_ns()}"
        )

    def __call__(self, report: Report) -> None:
        """Writes a report's figures and histograms at its step."""
        if self._writer is None:
            self.start(RunInfo(), None)
        for tag, value in scalars_of(report).items():
            if math.isfinite(value) or tag == "loss":  # tensorboardX logs a warning for each NaN
                self._writer.add_scalar(tag, value, report.step, report.time)
        for kind in KINDS:
            for path, summary in getattr(report, kind).items():
                if summary.histogram is not None and summary.count:
                    self._writer.add_histogram_raw(
                        f"{kind}/{path}",
                        **_histogram(summary),
                        global_step=report.step,
                        walltime=report.time,
                    )

    def add_evaluation(self, step: int, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(f"evaluation/{name}", value, step)

    def flush(self) -> None:
        if self._writer is not None:
            self._writer.flush()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()


def _histogram(summary: Summary) -> dict[str, object]:
    mean, std = (math.nan if value is None else value for value in (summary.mean, summary.std))
    return {
        "min": summary.min,
        "max": summary.max,
        "num": summary.count,
        "sum": mean * summary.count,
        "sum_squares": (std * std + mean * mean) * summary.count,
        "bucket_limits": summary.edges[1:].tolist(),
        "bucket_counts": list(summary.histogram),
    }
