"""When `fit` saves, and what it keeps in a checkpoint besides the trainer's state."""

import math
from typing import Any

from jaxdl._util.text import did_you_mean, listing
from jaxdl.fitting.history import History
from jaxdl.fitting.listener_group import ListenerGroup
from jaxdl.fitting.run import Run
from jaxdl.storage.checkpoints import Checkpoints

# These decide only where an epoch's batches begin, so they may change between epochs.
_BATCHING = ("batch_size", "the number of processes")


class Saver:
    """Saves and restores one call of `fit`. `data` is what `identity.of_data` gave."""

    def __init__(
        self, checkpoints: Checkpoints, listener_group: ListenerGroup, data: dict[str, Any]
    ) -> None:
        self._checkpoints, self._listener_group, self._data = checkpoints, listener_group, data
        self._saved_step = 0
        self._best = -math.inf

    def restore(self, run: Run) -> tuple[int, int]:
        """Loads the latest checkpoint, if any. Returns the epoch and the batches done in it."""
        checkpoints = self._checkpoints
        if not checkpoints.steps:
            return 1, 0
        run.train_state, extra = checkpoints.restore(run.trainer, run.train_state)
        if not isinstance(extra, dict) or "fit" not in extra:
            checkpoints._refuse(["it was saved by a loop of your own, not by fit"], False)
        stored = extra["fit"]
        changed = [
            f"{name} was {stored['data'].get(name)} and is now {value}"
            for name, value in self._data.items()
            if stored["data"].get(name) != value and (stored["position"] or name not in _BATCHING)
        ]
        checkpoints._refuse(changed if checkpoints.strict else [])
        run.step = self._saved_step = checkpoints.steps[-1]
        run.history = History.restore(stored["epochs"], stored["steps"])
        self._best = stored["best"]
        self._listener_group.load(stored["listeners"])
        return stored["epoch"], stored["position"]

    def due(self, run: Run, *, epoch_ended: bool = False) -> bool:
        every_steps, every_epochs = self._checkpoints.every_steps, self._checkpoints.every_epochs
        if every_steps and run.step % every_steps == 0 and self.unsaved(run):
            return True
        by_epochs = every_epochs is not None and run.epoch % every_epochs == 0
        return epoch_ended and (self._score(run) > self._best or by_epochs)

    def unsaved(self, run: Run) -> bool:
        return run.step > self._saved_step

    def save(self, run: Run, epoch: int, position: int) -> None:
        score = self._score(run) if position == 0 else math.nan
        self._best = score if score > self._best else self._best
        stored = {
            "epoch": epoch,
            "position": position,
            "data": self._data,
            "epochs": run.history.epoch_rows,
            "steps": run.history.steps,
            "best": self._best,
            "listeners": self._listener_group.state(),
        }
        metric = self._checkpoints._sign * score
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
        return self._checkpoints._sign * run.metrics.get(name or "val_loss", math.nan)
