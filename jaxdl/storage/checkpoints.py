"""Checkpoints: a Trainer's whole state in a folder, for `fit` and for loops of your own."""

import os
from typing import Any

import jax
import numpy as np

from jaxdl._util import paths, trees
from jaxdl._util.options import check_counts
from jaxdl._util.text import listing
from jaxdl.layers.base import Params, State
from jaxdl.metrics import improves_upwards
from jaxdl.storage import identity
from jaxdl.storage.checkpoint_folder import CheckpointFolder
from jaxdl.training.trainer import Trainer


class Checkpoints:
    """A folder of checkpoints, and when to write and drop them. Pass it as `checkpoint_dir=`.

    With several processes, all make the same calls and must see the same folder.

    Args:
      directory: holds one run.
      every_steps, every_epochs: when `fit` saves; by default after each epoch. It also saves when
        it ends, on SIGTERM and Ctrl-C, and after an epoch that is the best so far.
      keep_last: how many of the latest to keep; None keeps all. The best is kept besides.
      best: the figure of the history that ranks them; by default "val_loss", if there is one.
      mode: "min" or "max"; needed only for a figure of your own.
      strict: False resumes any checkpoint whose arrays have the right shapes.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        every_steps: int | None = None,
        every_epochs: int | None = None,
        keep_last: int | None = 3,
        best: str | None = None,
        mode: str | None = None,
        strict: bool = True,
    ) -> None:
        check_counts(every_steps=every_steps, every_epochs=every_epochs, keep_last=keep_last)
        self.every_steps = every_steps
        self.every_epochs = every_epochs or (None if every_steps else 1)
        self.best, self.strict = best, strict
        self._sign = 1 if improves_upwards(best or "val_loss", mode) else -1
        self._folder = CheckpointFolder(directory, keep_last)
        self._known: tuple[Trainer, dict[str, Any]] | None = None

    @property
    def directory(self) -> os.PathLike[str]:
        return self._folder.directory

    @property
    def steps(self) -> list[int]:
        """The steps of the checkpoints that are there, in order."""
        return self._folder.steps()

    @property
    def best_step(self) -> int | None:
        scores = {step: self._folder.meta(step)["score"] for step in self.steps}
        ranked = [step for step, score in scores.items() if score is not None]
        return max(ranked, key=scores.__getitem__, default=None)

    def save(
        self, trainer: Trainer, ts: Any, *, extra: Any = None, metric: float | None = None
    ) -> int:
        """Writes `ts` and returns its step.

        `extra` is anything else to keep, as dicts, lists and tuples of arrays, numbers and text.
        `metric` ranks this checkpoint for the best, lower being better unless `mode` says not.
        """
        arrays: dict[str, np.ndarray] = {}
        storable = trainer.placement.to_storage(ts)
        host, stacked = storable.state, list(storable.per_device)
        stored = {
            path: trees.pack(leaf, arrays, f"trainer/{path}")
            for path, leaf in paths.flatten(host).items()
        }
        meta = {
            **self._identity(trainer, ts),
            "trainer": stored,
            "per_device": stacked,
            "variables": trees.pack(storable.variables, arrays, "variables"),
            "extra": trees.pack(extra, arrays, "extra"),
        }
        ranked = metric is not None and not np.isnan(metric)
        step = int(host.step)
        self._folder.write(step, meta, arrays, self._sign * float(metric or 0) if ranked else None)
        return step

    def restore(self, trainer: Trainer, ts: Any, *, step: int | None = None) -> tuple[Any, Any]:
        """`(state, extra)` of the latest checkpoint, or of `step`; `(ts, None)` if there is none.

        `ts` is what `trainer.init` gave. A checkpoint of another network, optimiser or strategy is
        refused. The learning rate and the number of devices may differ.
        """
        if step is None and not self.steps:
            return ts, None
        meta, arrays = self._folder.read(self.steps[-1] if step is None else step)
        if self.strict:
            self._refuse(identity.differences(meta, self._identity(trainer, ts)))
        stored = {path: trees.unpack(leaf, arrays) for path, leaf in meta["trainer"].items()}
        template = trainer.placement.template(ts)
        wanted = paths.flatten(template)
        found = {path: _one_device(leaf, path, meta["per_device"]) for path, leaf in stored.items()}
        # A strategy fits its own memory to the new devices and batch.
        ours = {p: leaf for p, leaf in wanted.items() if not _within(p, ["replica/memory"])}
        theirs = {p: leaf for p, leaf in found.items() if p in ours or p not in wanted}
        self._refuse(paths.shape_differences(ours, theirs), False)
        self._refuse([f"{p!r} is missing" for p in wanted if p not in stored], False)
        host = jax.tree.map_with_path(lambda keys, _: stored[paths.path_of(keys)], template)
        return trainer.placement.from_storage(host, template), trees.unpack(meta["extra"], arrays)

    def variables(self, step: int | None = None) -> tuple[Params, State]:
        """`(params, state)` of the latest checkpoint or of `step`, such as `best_step`."""
        if step is None and not self.steps:
            raise FileNotFoundError(f"There is no checkpoint in {self.directory}.")
        meta, arrays = self._folder.read(self.steps[-1] if step is None else step)
        return trees.unpack(meta["variables"], arrays)

    def _refuse(self, differences: list[str], can_override: bool = True) -> None:
        if differences:
            raise ValueError(
                f"{self.directory} holds a checkpoint of another run: {listing(differences, 8)}. "
                "Choose another folder to start afresh."
                + " Checkpoints(..., strict=False) resumes whatever has the same shapes."
                * can_override
            )

    def _identity(self, trainer: Trainer, ts: Any) -> dict[str, Any]:
        if self._known is None or self._known[0] is not trainer:
            self._known = (
                trainer,
                identity.of_trainer(trainer, trainer.placement.template(ts).replica),
            )
        return self._known[1]


def _within(path: str, parts: list[str]) -> bool:
    return any(part in parts for part in paths.ancestors(path))


def _one_device(leaf: Any, path: str, stacked: list[str]) -> Any:
    return leaf[0] if _within(path, stacked) else leaf
