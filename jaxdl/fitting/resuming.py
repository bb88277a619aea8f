"""When `fit` saves, and what it keeps in a checkpoint besides the trainer's state."""

import contextlib
import math
import operator
from collections.abc import Iterator, Mapping

from jaxdl._util.text import did_you_mean, listing
from jaxdl._util.types import JsonObject
from jaxdl.fitting.history import History
from jaxdl.fitting.listener_group import ListenerGroup
from jaxdl.fitting.run import Run
from jaxdl.storage import identity
from jaxdl.storage.checkpoints import Checkpoints
from jaxdl.storage.identity import DataIdentity


class Saver:
    """Saves and restores one call of `fit`. `data` is what `identity.of_data` gave.

    Attributes:
      progress: after `restore`, what `save` was given under that name.
    """

    def __init__(
        self, checkpoints: Checkpoints, listener_group: ListenerGroup, data: DataIdentity
    ) -> None:
        self._checkpoints, self._listener_group, self._data = checkpoints, listener_group, data
        self.progress: JsonObject = {}
        self._saved_step = 0
        self._best = -math.inf
        self._unwritable: OSError | None = None

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other runs out of the folder, and proves that it can be written.

        A finished run may be read from a folder that cannot. Then `due` raises, before any step.
        """
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._checkpoints.claimed())
            except OSError as error:
                if not self._checkpoints.steps:
                    raise
                self._unwritable = error
            yield

    def restore(self, run: Run) -> tuple[int, int]:
        """Loads the latest checkpoint, if any. Returns the epoch and the batches done in it."""
        checkpoints = self._checkpoints
        held, run.train_state = [run.train_state], None  # so that no device holds two states
        if (resumed := checkpoints.resume(run.trainer, held)) is None:
            run.train_state = held[0]
            return 1, 0
        if not isinstance(resumed.extra, dict) or "fit" not in resumed.extra:
            why = "it was saved by a loop of your own, not by fit"
            checkpoints.refuse([why], can_override=False)
        with resumed.decoding():
            stored = resumed.extra["fit"]
            epoch, position = operator.index(stored["epoch"]), operator.index(stored["position"])
            changed = identity.data_differences(
                stored["data"], self._data, within_epoch=position > 0
            )
            history = History.restore([dict(row) for row in stored["epochs"]], stored["steps"])
            self._best, listeners = float(stored["best"]), dict(stored["listeners"])
            self.progress = dict(stored.get("progress", {}))
        checkpoints.refuse(changed)
        run.train_state, run.history = resumed.ts, history
        run.step = self._saved_step = resumed.step
        self._listener_group.load(listeners)
        return epoch, position

    def due(self, run: Run, *, epoch_ended: bool = False) -> bool:
        if self._unwritable is not None and not epoch_ended:
            raise self._unwritable
        every_steps, every_epochs = self._checkpoints.every_steps, self._checkpoints.every_epochs
        if every_steps and run.step % every_steps == 0 and self.unsaved(run):
            return True
        by_epochs = every_epochs is not None and run.entry % every_epochs == 0
        return epoch_ended and (self._score(run) > self._best or by_epochs)

    def unsaved(self, run: Run) -> bool:
        return run.step > self._saved_step

    def save(
        self, run: Run, epoch: int, position: int, progress: Mapping[str, object] | None = None
    ) -> None:
        """`progress` holds plain values that say more of how far the epoch has come."""
        score = self._score(run) if run.history.last_entry_step == run.step else math.nan
        self._best = score if score > self._best else self._best
        stored = {
            "epoch": epoch,
            "position": position,
            "data": self._data,
            "epochs": run.history.epoch_rows,
            "steps": run.history.steps,
            "best": self._best,
            "listeners": self._listener_group.state(),
            "progress": dict(progress or {}),
        }
        metric = self._checkpoints.sign * score
        self._saved_step = self._checkpoints.save(
            run.trainer, run.train_state, extra={"fit": stored}, metric=metric
        )

    def _score(self, run: Run) -> float:
        """Of the epoch that has just ended; higher is better."""
        name = self._checkpoints.best
        if name is not None and name not in run.metrics and not name.startswith(tuple(run.pending)):
            raise ValueError(
                f"Checkpoints are to be ranked by {name!r}, but the epoch has: "
                f"{listing(run.metrics, 99)}.{did_you_mean(name, run.metrics)}"
            )
        return self._checkpoints.sign * run.metrics.get(name or "val_loss", math.nan)
