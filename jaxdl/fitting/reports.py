"""Reads steps' reports a little late, so that the device always has work queued."""

import collections
import math

import jax
import numpy as np

from jaxdl._util import masking
from jaxdl._util.types import Scalar
from jaxdl.data.dataset import MultiDataSet
from jaxdl.fitting.chunks import Call
from jaxdl.fitting.run import Run
from jaxdl.network import feeding
from jaxdl.parallel.devices import STEPS_IN_FLIGHT
from jaxdl.training.loss_scaling import HALVINGS, uses_float16
from jaxdl.training.step import StepInfo


class NonFiniteError(FloatingPointError, ValueError):
    """Training produced a NaN or an infinity. `step`, counted from 1, is the first that did."""

    def __init__(self, message: str, step: int = 0) -> None:
        super().__init__(message)
        self.step = step


class Reports:
    """Moves each step's figures into the history, and stops the run at a bad loss."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._log = run.trainer.placement.pure.strategy.logger()
        self._waiting: collections.deque[tuple[int, StepInfo, Call]] = collections.deque()
        self._read_until = run.step
        self._skips = run.trainer.placement.pure.skips_non_finite
        self._most_skips = _MANY_SKIPPED + HALVINGS * uses_float16(run.net.plan)
        others = run.trainer.placement.pure.strategy.other_causes
        self._advice = _ADVICE + "".join(f" Or {cause}." for cause in others)
        self._show_recent_loss()

    def add(self) -> None:
        """Of the run's latest call."""
        run, waiting = self._run, self._waiting
        assert run.info is not None
        waiting.append((run.step, run.info, run.call))
        while waiting[0][0] <= run.step - STEPS_IN_FLIGHT:
            self._read()
        self._show_recent_loss()

    def drain(self) -> None:
        while self._waiting:
            self._read()
        self._show_recent_loss()

    def _show_recent_loss(self) -> None:
        """Always the same number of steps behind, so that listeners see each loss once."""
        if (step := min(self._run.step - STEPS_IN_FLIGHT, self._read_until)) > 0:
            self._run.recent_loss = self._run.history.loss_at(step)

    def check_params(self) -> None:
        """The last update's damage shows in no loss yet."""
        self.drain()
        for path, is_finite in self._run.trainer.placement.finite(self._run.train_state).items():
            if not is_finite:
                raise NonFiniteError(
                    f"After step {self._run.step}, {path!r} is not finite. {self._advice}",
                    self._run.step,
                )

    def _read(self) -> None:
        step, info, call = self._waiting.popleft()
        if call.count == 1:
            self._read_one(step, info, call)
        else:
            self._read_several(step - call.count + 1, call)
        self._read_until = step

    def _read_several(self, first_step: int, call: Call) -> None:
        assert call.each is not None
        columns = {
            name: np.asarray(stack)[call.part] for name, stack in _figures(call.each).items()
        }
        if np.isfinite(columns["loss"]).all() and not np.any(columns.get("skipped", 0)):
            return self._run.history.add_steps(columns)
        for offset in range(call.count):
            figures = {name: float(column[offset]) for name, column in columns.items()}
            self._check(first_step + offset, figures, call, offset)
            self._run.history.add_step(figures)

    def _check(self, step: int, figures: dict[str, float], call: Call, offset: int) -> None:
        if not self._skips and not math.isfinite(loss := figures["loss"]):
            cause = self._cause(call.batch(offset))
            raise NonFiniteError(f"The loss is {loss} at step {step}. {cause}", step)
        if self._skips and figures["skipped"] == 1:
            count = self._run.history.streak("skipped") + 1
            if count >= self._most_skips:
                cause = (
                    _SLOPE if math.isfinite(figures["loss"]) else self._cause(call.batch(offset))
                )
                raise NonFiniteError(
                    f"{count} steps in a row were skipped, up to step {step}, since their losses "
                    f"or gradients were not finite. {cause}",
                    step - count + 1,
                )

    def _read_one(self, step: int, info: StepInfo, call: Call) -> None:
        figures = {name: _number(value) for name, value in _figures(info).items()}
        self._check(step, figures, call, 0)
        if info.sharing is not None:
            shared = {name: _number(v) for name, v in vars(info.sharing).items() if v is not None}
            if count := shared.pop("non_finite"):
                raise NonFiniteError(
                    f"{count:.0f} updates are not finite at step {step}. {self._advice}", step
                )
            # Before the first exchange there are no figures, and zeros would spoil the means.
            figures |= shared if any(shared.values()) else dict.fromkeys(shared, math.nan)
        if self._run.trainer.strategy is not None and info.bytes_sent is not None:
            figures["bytes_sent"] = _number(info.bytes_sent)
        if self._run.is_chief:
            self._log(step, figures)
        self._run.history.add_step(figures)

    def _cause(self, batch: MultiDataSet) -> str:
        batch = jax.tree.map(np.asarray, batch)
        for name, (array, mask) in feeding.features(self._run.net.plan, batch).items():
            if masking.combine(~np.isfinite(array), mask, batch.row_mask).any():
                return f"The input {name!r} holds a NaN or an infinity; fill it in or mask it."
        trainer = self._run.trainer
        if trainer.loss_fn is not None and trainer.placement.pure.updater.tables:
            return f"A sparse table gives NaN for ids that are not in the batch's inputs. {_ADVICE}"
        # The last step, at the least scale, is applied whatever its gradients are.
        skipped = self._run.history.steps.get("skipped", np.zeros(0))[:-1]
        streak = np.append(skipped[::-1] == 1, False).argmin()
        if streak >= _MANY_SKIPPED and not self._skips:
            return (
                f"The gradients have not been finite for {streak} steps, at any loss scale. "
                + _SLOPE
            )
        if uses_float16(trainer.net.plan):
            return f"{_ADVICE} Activations overflow float16 at 65,504; bfloat16 has far more range."
        return self._advice


_MANY_SKIPPED = 20
_SLOPE = "Look for an infinite slope, such as that of sqrt or of a norm at 0."
_ADVICE = "Try a lower learning rate, or clip gradients with optax.clip_by_global_norm."


def _figures(info: StepInfo) -> dict[str, Scalar]:
    skipped = {} if info.skipped is None else {"skipped": info.skipped}
    return {"loss": info.loss, "examples": info.examples, **skipped, **info.figures}


def _number(scalar: Scalar) -> float:
    return float(np.asarray(scalar))  # several times as fast as `float` of a JAX array
