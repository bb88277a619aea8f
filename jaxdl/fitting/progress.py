"""Shows how far a run is: a bar on a terminal, plain lines elsewhere."""

import math
import time
from collections.abc import Iterable, Mapping

from rich.console import Console
from rich.progress import Progress

from jaxdl._util.progress import can_show_bar, new_bar
from jaxdl.fitting.run import Run

_SECONDS_BETWEEN_LINES = 30
_SHOWN = ("loss", "accuracy", "auc", "mse")
_USUAL = {"skipped": 0, "rate_scale": 1}


def describe(figures: Mapping[str, float], named: Iterable[str] = ()) -> str:
    """On one line: the headline figures, those that were asked for, and any that is unusual."""
    wanted = {*_SHOWN, *(name.rpartition("/")[2] for name in named)}
    wanted |= {name for name, usual in _USUAL.items() if figures.get(name, usual) != usual}
    shown = (name for name in figures if name.removeprefix("val_").rpartition("/")[2] in wanted)
    return "  ".join(f"{name} {figures[name]:.4f}" for name in shown)


class ProgressDisplay:
    """A listener. It shows losses that have already arrived, so it never waits for the device."""

    def __init__(self) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._bar: Progress | None = None
        self._epoch_began = self._last_line = time.monotonic()

    def on_fit_start(self, run: Run) -> None:
        if can_show_bar(self._console):
            self._bar = new_bar(self._console, refresh_per_second=4)
            self._task = self._bar.add_task("compiling", total=run.total_steps, completed=run.step)
            self._bar.start()

    def steps_until_needed(self, run: Run) -> float:
        return math.inf

    def on_step(self, run: Run) -> None:
        now = time.monotonic()
        if now - self._last_line < (_SECONDS_BETWEEN_LINES if self._bar is None else 0.1):
            return
        self._last_line = now
        latest = run.history.latest(["loss", *_own_figures(run)])
        loss = f"  {describe(latest, latest)}" if latest else ""
        if self._bar is None:
            total = "" if run.total_steps is None else f"/{run.total_steps}"
            self._console.print(f"epoch {run.epoch}  step {run.step}{total}{loss}")
        else:
            self._bar.update(self._task, completed=run.step, description=f"epoch {run.epoch}{loss}")

    def on_epoch_end(self, run: Run) -> None:
        now, named = time.monotonic(), [*run.choice.items, *_own_figures(run)]
        self._console.print(
            f"epoch {run.epoch}  step {run.step}  {describe(run.metrics, named)}  "
            f"({now - self._epoch_began:.1f} s)"
        )
        self._epoch_began = self._last_line = now

    def on_fit_end(self, run: Run) -> None:
        if run.stop_reason is not None:
            self._console.print(f"Stopped at step {run.step}: {run.stop_reason}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()


def _own_figures(run: Run) -> Iterable[str]:
    return () if run.info is None else run.info.figures
