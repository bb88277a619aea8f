"""Warns where an optimiser that gathers several batches drops some, or misweighs their rows."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdl._util.types import Array
from jaxdl._util.warning import warn
from jaxdl.fitting.run import Run
from jaxdl.layers.base import Params
from jaxdl.training.optimizers import extra_arguments, states_of
from jaxdl.training.updater import ACCUMULATING

_NAMES = "optax.MultiSteps and apply_every"
_STEPS_EXAMINED = 1 << 16


class AccumulationCheck:
    """A listener, which every run has."""

    def on_fit_start(self, run: Run) -> None:
        self._accumulates = run.trainer.placement.accumulates(run.train_state)
        self._update_ends: np.ndarray | None = None
        self._in_pieces = run.trainer.placement.pure.truncation is not None
        self._is_examined = self._in_pieces or not self._accumulates

    def on_epoch_end(self, run: Run) -> None:
        if self._is_examined:
            return
        self._is_examined = run.step >= _STEPS_EXAMINED
        rows = run.history.steps["examples"][:_STEPS_EXAMINED]
        if not len(changes := np.flatnonzero(np.diff(rows))):
            return
        if self._update_ends is None:
            self._update_ends = _update_ends(run)
        if len(within := changes[~self._update_ends[changes]]):
            first, self._is_examined = within[0], True
            warn(
                f"Steps {first + 1} and {first + 2} have {rows[first]:.0f} and "
                f"{rows[first + 1]:.0f} rows, but the optimiser gathers them into one update with "
                f"equal weight (as {_NAMES} do), so the rows are weighted unequally. Make all "
                "batches equally large, as with a batch_size that divides the number of rows."
            )

    def on_fit_end(self, run: Run) -> None:
        if not self._accumulates or run.returned is not None:
            return
        state = run.trainer.placement.to_storage(run.train_state).state.replica.opt_state
        if waiting := max(map(_on_host, _counters(state))):
            last = f"{waiting} pieces" if self._in_pieces else f"{waiting} of {run.step} batches"
            all_, parts = ("pieces", "pieces") if self._in_pieces else ("steps", "batches")
            warn(
                f"The last {last} were dropped: the optimiser was still gathering them for its "
                f"next update (as {_NAMES} do). Make the number of {all_} a multiple of the "
                f"{parts} in an update."
                + " Skipped steps do not count towards one."
                * ("skipped" in run.history)
            )


def _counters(state: optax.OptState) -> list[Array]:
    """How many batches each accumulating part of an optimiser holds."""
    return [
        part.mini_step if isinstance(part, optax.MultiStepsState) else part.count
        for part in states_of(state, ACCUMULATING)
    ]


def _on_host(counter: Array) -> int:
    return int(np.max(counter.addressable_data(0) if isinstance(counter, jax.Array) else counter))


def _update_ends(run: Run) -> np.ndarray:
    """Whether each step ends an update. Optax does not tell, so it is tried on tiny params."""
    placement = run.trainer.placement
    updater, shapes = placement.pure.updater, placement.template(run.train_state).replica.params
    shapes = updater.split(shapes)[0]

    def ends() -> jax.Array | bool:
        params = jax.tree.map(lambda a: jnp.full((1,) * a.ndim, 1e-3, a.dtype), shapes)

        def objective(point: Params, forward_mode: bool = False) -> jax.Array:
            return optax.tree.vdot(point, params)

        def step(state: optax.OptState, _: None) -> tuple[optax.OptState, jax.Array | bool]:
            extra = extra_arguments(objective(params), params, objective)
            state = updater.dense.update(params, state, params, **extra)[1]
            return state, sum(_counters(state)) == 0

        length = min(run.total_steps or math.inf, _STEPS_EXAMINED)
        return jax.lax.scan(step, updater.dense.init(params), length=int(length))[1]

    try:
        return np.asarray(jax.jit(ends)())
    except (TypeError, ValueError):
        # The optimiser does not run on these tiny params, so no step is known to end an update.
        return np.zeros(_STEPS_EXAMINED, bool)
