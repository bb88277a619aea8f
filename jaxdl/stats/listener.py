"""StatsListener: a Recorder attached to `fit`."""

import collections
import math
import numbers
import statistics
import sys
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdl._util.types import PyTree
from jaxdl.stats import learning_rates
from jaxdl.stats.config import StatsConfig, as_config
from jaxdl.stats.hooks import FitRun
from jaxdl.stats.learning_rates import LearningRate
from jaxdl.stats.model import model_of, settings_of
from jaxdl.stats.recorder import INTERRUPTIONS, Recorder, checked_sinks, scalar_fields
from jaxdl.stats.settings import as_settings
from jaxdl.stats.storage import Location, check_location
from jaxdl.stats.writer import Sink

WATCHED_STEPS = 10
_ALARMING_RISE = 10


class StatsListener:
    """Records a run of `fit`, as in `listeners=[StatsListener("runs/a")]`.

    Reporting steps run a second compiled variant of the step, so the others cost nothing. So that
    the first layer to go non-finite can be named, that variant also runs, unreported, for the
    first ten steps and for ten steps after the loss has risen tenfold. It runs for the last step
    too, unless a checkpoint could take the run further, which must then round as an unbroken one.

    Args:
      run, config, sinks: as for `Recorder`.
      learning_rate: the number or schedule that the optimiser was given, or a mapping from globs
        of paths to these. It is not needed with `optax.inject_hyperparams`.
      watch_every_step: also names the layer when a NaN comes with no warning between reports.
        Every step then holds a host callback.
      settings: what tells this run from others, such as `{"decay": 0.01}`. They are stored beside
        `fit`'s own options; see `RunInfo`.
    """

    def __init__(
        self,
        run: Location,
        config: StatsConfig | None = None,
        *,
        sinks: Sequence[Sink] = (),
        learning_rate: LearningRate | None = None,
        watch_every_step: bool = False,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        check_location(run)
        self.config = as_config(config)
        self._location, self._sinks = run, checked_sinks(sinks)
        self._learning_rate, self._watch_every_step = learning_rate, watch_every_step
        self._settings = as_settings(settings)
        self._opened: Recorder | None = None
        self._run: FitRun | None = None
        self._final_step: int | None = None
        self._finished = False
        self._token: str | None = None
        self._watch_until = 0
        self._losses: collections.deque[float] = collections.deque(maxlen=WATCHED_STEPS)

    @property
    def _recorder(self) -> Recorder:
        if self._opened is None:
            raise RuntimeError("A StatsListener works within fit. In your own loop use a Recorder.")
        return self._opened

    def on_fit_start(self, run: FitRun) -> None:
        settings = self._settings | settings_of(run) | self._settings  # the user's come first
        self._opened = Recorder(
            self._location, self.config, sinks=self._sinks, writes=run.is_chief, settings=settings
        )
        self._run, self._final_step, self._finished = run, run.final_step, False
        self._outer_error = sys.exception()  # if `fit` is called from an `except` block
        self._evaluations_stored = 0
        self._entry_stored: dict[str, float] = {}
        self._token = self._token or uuid.uuid4().hex
        self._model = {**model_of(run), "run": self._token}
        self._watch_until = self._watch_until or run.step + WATCHED_STEPS
        strategy = run.trainer.strategy
        self._sends = strategy is not None and self.config.sharing
        # Whether a step's loss and examples cover all processes, and not this one alone.
        self._sees_all = strategy is None or strategy.synchronous or jax.process_count() == 1
        examples = int(sum(run.history.steps.get("examples", ()))) if self._sees_all else None
        self._recorder.start(step=run.step, examples=examples, model=self._model)

    def observes(self, step: int) -> bool:
        return self._recorder.due(step) or self._watch_every_step or bool(self._is_watched(step))

    def _is_watched(self, step: int | jax.Array) -> bool | jax.Array:
        return (step <= self._watch_until) | (step == (self._final_step or 0))

    def observe(self, trace: Any) -> None:
        info, axis_name = trace.info, trace.axis_name
        loss, examples = info.loss, info.examples
        if trace.local and axis_name is not None:
            loss, examples = lax.psum((loss * examples, examples), axis_name)
            loss /= jnp.maximum(examples, 1)
        sharing = None
        if axis_name is not None:
            sharing = {"bytes_sent": info.bytes_sent, **scalar_fields(info.sharing)}
        order = [node["path"] for node in self._model["nodes"] if node["path"] in trace.activations]
        rate, opt_state = _rate_at(self._learning_rate, trace.schedule_count), trace.opt_state
        if trace.update_scale is not None:
            rate = jax.tree.map(lambda given: given * trace.update_scale, rate)
            opt_state = learning_rates.scaled(opt_state, trace.update_scale)
        self._recorder.record(
            info.step,
            loss,
            params=trace.params,
            grads=trace.grads,
            updates=trace.updates,
            activations={path: trace.activations[path] for path in order},
            mask={path: trace.masks[path] for path in order},
            axis_name=axis_name,
            examples=examples,
            opt_state=opt_state,
            learning_rate=rate,
            scalars=info.figures | ({} if info.skipped is None else {"skipped": info.skipped}),
            sharing=sharing,
            conditional=self._watch_every_step,
            force=self._watch_every_step and self._is_watched(info.step),
        )

    def on_step(self, run: FitRun) -> None:
        # First, so that if it raises, a resumed run can make this call again.
        self._recorder.note_step(
            run.step,
            run.info.loss,
            examples=run.info.examples if self._sees_all else None,
            bytes_sent=run.info.bytes_sent if self._sends else None,
        )
        self._store_figures()
        # All processes must run the same variant of the step, so only a shared loss may decide.
        if self._sees_all and run.recent_loss is not None and math.isfinite(run.recent_loss):
            size = abs(run.recent_loss)
            if self._losses and size > _ALARMING_RISE * statistics.fmean(self._losses):
                self._watch_until = run.step + WATCHED_STEPS
            self._losses.append(size)

    def on_epoch_end(self, run: FitRun) -> None:
        self._recorder.add_evaluation(run.step, run.metrics)
        self._entry_stored = dict(run.metrics)

    def _store_figures(self) -> None:
        """What other listeners have found, whether they come before this one or after it."""
        run, stored = self._run, self._entry_stored
        assert run is not None
        found = run.evaluations[self._evaluations_stored :]
        self._evaluations_stored += len(found)
        if len(run.metrics) > len(stored) and run.metrics["step"] == stored.get("step"):
            added = {name: value for name, value in run.metrics.items() if name not in stored}
            scalars = {name: v for name, v in added.items() if isinstance(v, numbers.Real)}
            found.append((int(stored["step"]), scalars))
            stored |= added
        for step, figures in found:
            self._recorder.add_evaluation(step, figures)

    def on_fit_end(self, run: FitRun) -> None:
        self._finished = True

    def flush(self) -> None:
        if self._opened is not None:
            self._store_figures()
        self._recorder.flush()

    def state_dict(self) -> dict[str, object]:
        """Which steps are measured. These may round differently, so a resume must repeat them."""
        return {"watch_until": self._watch_until, "losses": list(self._losses), "run": self._token}

    def load_state_dict(self, state: Mapping[str, PyTree]) -> None:
        self._watch_until, self._token = state["watch_until"], state.get("run")
        self._losses.extend(state["losses"])

    def close(self) -> None:
        self._watch_until, self._token = 0, None
        self._losses.clear()
        recorder, run = self._opened, self._run
        if recorder is None or run is None:
            return
        error = None if sys.exception() is self._outer_error else sys.exception()
        interrupted = run.is_interrupted or isinstance(error, INTERRUPTIONS)
        failed = not interrupted and (error is not None or not self._finished)
        try:
            self._store_figures()
            if run.stop_reason and not (failed or interrupted):
                recorder._note_stop(str(run.stop_reason))
        finally:
            self._opened = self._run = self._outer_error = None
            recorder.close(failed=failed, interrupted=interrupted)


def _rate_at(learning_rate: LearningRate | None, count: jax.Array) -> PyTree:
    """Optax gives a schedule the number of updates before this one."""
    if isinstance(learning_rate, Mapping):
        return {glob: _rate_at(rate, count) for glob, rate in learning_rate.items()}
    return learning_rate(count) if callable(learning_rate) else learning_rate
