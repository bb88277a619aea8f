"""Saves a run at a point from which it can go on exactly, whatever has failed around it."""

import dataclasses
import math

import numpy as np

from jaxdl._util.text import listing
from jaxdl._util.warning import warn
from jaxdl.fitting.failure import HeldFailure
from jaxdl.fitting.listener_group import ListenerGroup, until_multiple
from jaxdl.fitting.listener_states import Collected, ListenerStates
from jaxdl.fitting.reading import Reader
from jaxdl.fitting.resuming import Saver
from jaxdl.fitting.run import Run
from jaxdl.training.step import StepInfo


class NoSaving:
    """For a run without checkpoints."""

    def restore(self, run: Run) -> tuple[int, int]:
        """The epoch, and the batches done in it."""
        return 1, 0

    def catch_up(self, run: Run) -> None:
        """Does what a failure left undone at the step that the run resumes from."""

    def steps_until_due(self, run: Run) -> float:
        return math.inf

    def due(self, run: Run, *, epoch_ended: bool = False) -> bool:
        return False

    def before_on_step(self) -> None:
        pass

    def before_epoch_end(self, run: Run, epoch: int, position: int) -> None:
        pass

    def unsaved(self, run: Run) -> bool:
        return False

    def save(self, run: Run, epoch: int, position: int) -> None:
        pass


@dataclasses.dataclass(frozen=True)
class _Point:
    epoch: int
    position: int
    finished_epochs: int
    stop_reason: str | None
    order: dict[str, int]
    listeners: Collected


class Saving(NoSaving):
    """For a run with checkpoints. If an epoch's end fails, the point just before it is saved."""

    def __init__(
        self,
        saver: Saver,
        every_steps: int | None,
        listener_group: ListenerGroup,
        reader: Reader,
        failure: HeldFailure,
    ) -> None:
        self._saver, self._every_steps, self._group = saver, every_steps, listener_group
        self._reader, self._failure = reader, failure
        self._states = ListenerStates(listener_group.stateful)
        listener_group.on_step_error = self._states.note_interrupted
        self._before_end: _Point | None = None
        self._outdated = False  # whether this step's checkpoint must be written again

    def restore(self, run: Run) -> tuple[int, int]:
        epoch, position = self._saver.restore(run)
        progress = self._saver.progress
        if run.step:
            order = progress.get("order") if run.is_chief else None  # others have other batches
            goes_on = self._reader.resume(epoch, position, order, self._group.may_prepare_data)
            if not self._failure.on_any_process(goes_on):
                self._reader.begin_afresh()
        if lost := progress.get("lost"):
            warn(
                f"The run was saved after a failure, without all the state of {listing(lost)}, so "
                "these listeners may not go on as they would have. The training state is whole."
            )
        return epoch, position

    def catch_up(self, run: Run) -> None:
        progress = self._saver.progress
        if reason := progress.get("stop_reason"):
            run.stop(reason)
            # Save again without the reason, or it would also stop every later call of `fit`.
            self._outdated = True
        if behind := [name for name in progress.get("behind", ()) if name in self._group.stateful]:
            (last,) = run.history.step_rows(run.step - 1)
            run.info = StepInfo(
                loss=np.float32(last["loss"]),  # type: ignore[arg-type]
                step=np.int32(run.step),
                examples=np.int32(last["examples"]),
                bytes_sent=np.float32(last.get("bytes_sent", 0)),
            )
            for name in behind:
                self._group.stateful[name].on_step(run)

    def steps_until_due(self, run: Run) -> float:
        return until_multiple(run.step, self._every_steps)

    def due(self, run: Run, *, epoch_ended: bool = False) -> bool:
        return self._saver.due(run, epoch_ended=epoch_ended)

    def before_on_step(self) -> None:
        self._before_end, self._outdated = None, False
        self._states.before_on_step()

    def before_epoch_end(self, run: Run, epoch: int, position: int) -> None:
        self._before_end = self._point(run, epoch, position, self._states.before_epoch_end())
        self._outdated = not self._saver.unsaved(run)

    def unsaved(self, run: Run) -> bool:
        return self._saver.unsaved(run) or self._outdated

    def save(self, run: Run, epoch: int, position: int) -> None:
        for flush in self._group.methods("flush"):
            with self._failure:
                flush()
        point = self._point(run, epoch, position, self._states.collect())
        if error := point.listeners.error:
            self._failure.note(error)
        incomplete = self._failure.on_any_process(error is not None)
        has_ended = run.history.last_entry_step == run.step
        if self._before_end is not None and (incomplete or not has_ended):
            point = self._before_end
            del run.history.epoch_rows[point.finished_epochs :]
        failed, self._outdated = self._failure.anywhere(), False
        progress = {
            "stop_reason": point.stop_reason if failed else None,
            "order": point.order,
            "behind": point.listeners.behind,
            "lost": point.listeners.lost,
        }
        with self._group.storing(point.listeners.states):
            self._saver.save(run, point.epoch, point.position, progress)

    def _point(self, run: Run, epoch: int, position: int, listeners: Collected) -> _Point:
        finished = len(run.history.epoch_rows)
        return _Point(
            epoch, position, finished, run.stop_reason, self._reader.order(position), listeners
        )
