"""Ready-made listeners. None of them waits for the device on a step where it does not report.

Each says in `steps_until_needed` how many steps may pass before its next `on_step`.
"""

import csv
import datetime
import itertools
import math
import os
import shutil
import time
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from jaxdl._util.files import local_path
from jaxdl._util.options import check_counts
from jaxdl._util.types import PyTree, Scalar
from jaxdl.data.types import Data
from jaxdl.fitting.history import History
from jaxdl.fitting.listener_group import until_multiple
from jaxdl.fitting.progress import describe
from jaxdl.fitting.run import Run
from jaxdl.inference.evaluation import Evaluator
from jaxdl.metrics.choice import Choice, Metrics
from jaxdl.metrics.evaluation import Evaluation, improves_upwards
from jaxdl.training.weight_average import Variables

Log = Callable[[str], object]


class ScoreLog:
    """Passes a line with the step's loss to `log` every `every` steps.

    A line reads "step 20  loss 0.693147", and gives that batch's loss, not a mean.
    """

    def __init__(self, every: int = 10, *, log: Log = print) -> None:
        check_counts(every=every)
        self.every, self.log = every, log

    def steps_until_needed(self, run: Run) -> float:
        return until_multiple(run.step, self.every)

    def on_step(self, run: Run) -> None:
        if run.step % self.every == 0 and run.is_chief and run.info is not None:
            self.log(f"step {run.step}  loss {float(run.info.loss):.6g}")


class Throughput:
    """Logs the rate over the last `every` steps and the time left. Compiling is not counted."""

    def __init__(self, every: int = 100, *, log: Log = print) -> None:
        check_counts(every=every)
        self.every, self.log = every, log

    def on_fit_start(self, run: Run) -> None:
        self._since: float | None = None
        self._rows: list[tuple[Scalar, slice | tuple[()]]] = []

    def steps_until_needed(self, run: Run) -> float:
        return until_multiple(run.step, self.every)

    def on_step(self, run: Run) -> None:
        if not run.is_chief or run.info is None:
            return
        if self._since is None:
            self._since = time.perf_counter()
            return
        self._rows.append(((run.call.each or run.info).examples, run.call.part or ()))
        if run.step % self.every == 0:
            rows = np.hstack([np.asarray(examples)[part] for examples, part in self._rows])
            now = time.perf_counter()
            rate, examples = len(rows) / (now - self._since), rows.sum() / (now - self._since)
            line = f"step {run.step}  {rate:,.1f} steps/s  {examples:,.0f} examples/s"
            if run.total_steps is not None:
                left = datetime.timedelta(seconds=round((run.total_steps - run.step) / rate))
                line += f"  {left} left"
            self.log(line)
            self._since, self._rows = now, []


class PeriodicEvaluation:
    """Evaluates on `data` every so many steps or epochs; by default after each epoch.

    `results` maps the step to the figures. Those of an epoch's end also go into the history, as
    "<name>_loss" and so on. `metrics` are by default those of `fit`. `log=None` keeps it quiet.
    """

    def __init__(
        self,
        data: Data,
        *,
        every_steps: int | None = None,
        every_epochs: int | None = None,
        name: str = "test",
        batch_size: int = 128,
        metrics: Metrics | None = None,
        log: Log | None = print,
    ) -> None:
        check_counts(every_steps=every_steps, every_epochs=every_epochs)
        self.every_steps, self.every_epochs = (
            every_steps,
            every_epochs or (None if every_steps else 1),
        )
        self.data, self.name, self.batch_size, self.log = data, name, batch_size, log
        self._choice = None if metrics is None else Choice.of(metrics)
        self.results: dict[int, dict[str, float]] = {}

    def on_fit_start(self, run: Run) -> None:
        strategy = run.trainer.strategy
        self._evaluator = Evaluator(
            run.net,
            self.data,
            self.batch_size,
            choice=self._choice or run.choice,
            loss_fn=run.trainer.loss_fn,
            partitioning=None if strategy is None else strategy.partitioning(),
        )
        self._evaluator.check_shapes(run.trainer.placement.pure.sample(run.sample))
        self.results = {step: row for step, row in self.results.items() if step <= run.step}

    def steps_until_needed(self, run: Run) -> float:
        return until_multiple(run.step, self.every_steps)

    def on_step(self, run: Run) -> None:
        if self.every_steps and run.step % self.every_steps == 0:
            self._evaluate(run)

    def on_epoch_end(self, run: Run) -> None:
        if (
            self.every_epochs
            and run.entry % self.every_epochs == 0
            and run.step not in self.results
        ):
            self._evaluate(run)
        figures = self.results.get(run.step, {})
        if not figures:
            run.pending.add(f"{self.name}_")
        run.metrics |= {f"{self.name}_{metric}": value for metric, value in figures.items()}

    def _evaluate(self, run: Run) -> None:
        evaluation: Evaluation = self._evaluator(
            *run.trainer.placement.variables(run.train_state, borrow=True)
        )
        self.results[run.step] = figures = evaluation.scalars()
        run.evaluations.append((run.step, {f"{self.name}_{k}": v for k, v in figures.items()}))
        if self.log is not None and run.is_chief:
            line = describe(self.results[run.step], (self._choice or run.choice).items)
            self.log(f"step {run.step}  {self.name}: {line}")

    def state_dict(self) -> dict[str, PyTree]:
        return {"results": list(self.results.items())}

    def load_state_dict(self, state: Mapping[str, PyTree]) -> None:
        self.results = dict(state["results"])


class EarlyStopping:
    """Stops when a figure of the history has ceased to improve, or a limit is reached.

    Args:
      metric: such as "val_loss", "val_auc" or "loss"; None to use only the limits.
      patience: stop after this many scored epochs in a row without a gain.
      min_gain: a gain must exceed this to count.
      mode: "min" or "max"; needed only for figures of your own.
      restore_best: make `fit` return the variables of the best epoch.
      target: stop once the metric is at least this good.
      max_seconds: stop when this call of `fit` has run for so long.
      max_loss: stop when a step's loss exceeds this.

    Afterwards `best`, `best_epoch` and `best_step` say how the best epoch did.

    Example:
      >>> import numpy as np, optax
      >>> import jaxdl, jaxdl.layers as L
      >>> x, y = np.eye(2, dtype="float32"), np.array([0, 1])
      >>> net = jaxdl.Sequential([L.Output(2, loss="cross_entropy")])
      >>> stop = jaxdl.listeners.EarlyStopping("loss", target=0.2)
      >>> sgd = optax.sgd(1.0)
      >>> jaxdl.fit(net, sgd, (x, y), epochs=99, listeners=[stop], progress=False).stop_reason
      'loss reached 0.2'
    """

    def __init__(
        self,
        metric: str | None = "val_loss",
        *,
        patience: int = 3,
        min_gain: float = 0.0,
        mode: str | None = None,
        restore_best: bool = True,
        target: float | None = None,
        max_seconds: float | None = None,
        max_loss: float | None = None,
    ) -> None:
        check_counts(patience=patience)
        if not min_gain >= 0:
            raise ValueError(f"min_gain must not be negative, got {min_gain}.")
        self._sign = 1 if metric is None or improves_upwards(metric, mode) else -1
        self.metric, self.patience, self.min_gain = metric, patience, min_gain
        self.restore_best, self.target = restore_best, target
        self.max_seconds, self.max_loss = max_seconds, max_loss
        self._reset()

    def _reset(self) -> None:
        self.best: float | None = None
        self.best_epoch: int | None = None
        self.best_step: int | None = None
        self._to_beat, self._waited = -math.inf, 0
        self._variables: Variables | None = None

    def on_fit_start(self, run: Run) -> None:
        self._began = time.monotonic()
        if run.step == 0:
            self._reset()
        self._judge(run)

    def steps_until_needed(self, run: Run) -> float:
        return math.inf if self.max_loss is None else 1

    def on_step(self, run: Run) -> None:
        if self.max_seconds is not None and time.monotonic() - self._began > self.max_seconds:
            run.stop(f"it ran for more than {self.max_seconds} s")
        if self.max_loss is not None and (run.recent_loss or -math.inf) > self.max_loss:
            run.stop(f"the loss {run.recent_loss:.6g} exceeded {self.max_loss}")

    def on_epoch_end(self, run: Run) -> None:
        if self.metric is None or (value := run.watched(self.metric, "EarlyStopping")) is None:
            return
        score = self._sign * value  # a NaN is never better
        if score > (-math.inf if self.best is None else self._sign * self.best):
            self.best, self.best_epoch, self.best_step = value, run.epoch, run.step
            self._variables = run.variables() if self.restore_best else None
        self._waited += run.metrics.get("skipped") != 1  # float16's scale may still be falling
        if score > self._to_beat:
            self._to_beat, self._waited = score + self.min_gain, 0
        self._judge(run)

    def _judge(self, run: Run) -> None:
        if self._waited >= self.patience:
            run.stop(f"{self.metric} has not improved for {self._waited} epoch(s)")
        if (
            self.best is not None
            and self.target is not None
            and self._sign * (self.best - self.target) >= 0
        ):
            run.stop(f"{self.metric} reached {self.target}")

    def on_fit_end(self, run: Run) -> None:
        if self._variables is not None:
            run.return_variables(*self._variables)

    def state_dict(self) -> dict[str, PyTree]:
        return {
            "metric": self.metric,
            "best": (self.best, self.best_epoch, self.best_step),
            "progress": (self._to_beat, self._waited),
            "variables": self._variables,
        }

    def load_state_dict(self, state: Mapping[str, PyTree]) -> None:
        if state["metric"] == self.metric:
            self.best, self.best_epoch, self.best_step = state["best"]
            self._to_beat, self._waited = state["progress"]
            self._variables = state["variables"]


class CSVLog:
    """Keeps the history in a CSV file, with a row `per` "epoch" or "step".

    A resumed run continues its own file without repeating a row. Any other file that is there is
    first moved aside, to "name.1.csv" or the next free number.
    """

    _STEPS_BETWEEN_WRITES = 100

    def __init__(self, path: str | os.PathLike[str], *, per: str = "epoch") -> None:
        if per not in ("epoch", "step"):
            raise ValueError(f"per must be 'epoch' or 'step', got {per!r}.")
        self.path, self.per = local_path(path), per

    def on_fit_start(self, run: Run) -> None:
        self._columns: list[str] = []
        self._written = 0
        if run.is_chief:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if self.path.exists() and not (run.step and self._is_log_of(run.history)):
                names = (
                    self.path.with_suffix(f".{n}{self.path.suffix}") for n in itertools.count(1)
                )
                shutil.move(self.path, next(name for name in names if not name.exists()))
        self._run = run

    def _is_log_of(self, history: History) -> bool:
        """Whether the file's first row is one that this run wrote."""
        try:
            with self.path.open(newline="", encoding="utf-8") as file:
                first = next(csv.DictReader(file))
            step, loss = int(first["step"]), float(first["loss"])
        except (StopIteration, LookupError, TypeError, ValueError, csv.Error):
            return False
        if ("epoch" in first) != (self.per == "epoch"):
            return False
        # The row may be of a part of an epoch, for which a resumed run has no entry.
        so_far = {name: values[:step] for name, values in history.steps.items()}
        written = [History.restore([], so_far).means(step), *history.epoch_rows[:1]]
        return any(math.isclose(loss, row["loss"]) for row in written)

    def steps_until_needed(self, run: Run) -> float:
        return until_multiple(run.step, self._STEPS_BETWEEN_WRITES if self.per == "step" else None)

    def on_step(self, run: Run) -> None:
        if self.per == "step" and run.step % self._STEPS_BETWEEN_WRITES == 0:
            self._write(run.history.step_rows)

    def on_epoch_end(self, run: Run) -> None:
        if self.per == "step":
            self._write(run.history.step_rows)
        else:
            self._write(lambda start: [*run.history.epoch_rows, run.metrics][start:])

    def close(self) -> None:
        if hasattr(self, "_run"):
            history = self._run.history
            if self.per == "epoch":  # afresh, with what later listeners added to the epochs
                self._columns = []
            self._write(
                history.step_rows if self.per == "step" else lambda n: history.epoch_rows[n:]
            )
            del self._run

    def _write(self, rows_from: Callable[[int], Iterable[Mapping[str, float]]]) -> None:
        if not self._run.is_chief:
            return
        rows = list(rows_from(self._written))
        afresh = not self._columns or any(name not in self._columns for row in rows for name in row)
        if afresh:
            rows, self._written = list(rows_from(0)), 0
            self._columns = list(dict.fromkeys(name for row in rows for name in row))
        if rows:
            with self.path.open("w" if afresh else "a", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, self._columns)
                if afresh:
                    writer.writeheader()
                writer.writerows(rows)
            self._written += len(rows)
