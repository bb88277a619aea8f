"""Checkpoints: a Trainer's whole state in a folder, for `fit` and for loops of your own."""

import contextlib
import dataclasses
import os
import weakref
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from jaxdl._util import files, paths, trees
from jaxdl._util.options import check_counts
from jaxdl._util.text import listing
from jaxdl._util.types import ArrayLike, JsonObject, PyTree
from jaxdl.layers.base import Params, State
from jaxdl.metrics.evaluation import improves_upwards
from jaxdl.storage import identity, optimizer_identity
from jaxdl.storage.checkpoint_arrays import as_stored
from jaxdl.storage.checkpoint_folder import CheckpointFolder
from jaxdl.storage.checkpoint_record import VERSION, Record, reading
from jaxdl.training.placement import Placement
from jaxdl.training.placement.base import RunState
from jaxdl.training.step import TrainState
from jaxdl.training.trainer import Trainer

# For each Checkpoints and each Trainer, the latest step that it knows of in each folder.
_SEEN: weakref.WeakKeyDictionary[object, dict[files.Place, int]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Resumed:
    """What a checkpoint held. Within `decoding()`, any error is put down to damage to it."""

    ts: RunState
    extra: PyTree
    step: int
    decoding: Callable[[], contextlib.AbstractContextManager[None]]


class Checkpoints:
    """A folder of checkpoints, and when to write and drop them. Pass it as `checkpoint_dir=`.

    With several processes, all make the same calls and must see the same folder.

    Args:
      directory: holds one run. It may be a URL that `etils.epath` knows, such as a bucket's.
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
        self.sign = 1 if improves_upwards(best or "val_loss", mode) else -1
        self._is_fitting = False
        self._folder = CheckpointFolder(directory, keep_last)
        self._known: tuple[Trainer, int, JsonObject] | None = None

    @property
    def directory(self) -> os.PathLike[str]:
        return files.pathlike(self._folder.directory)

    @property
    def steps(self) -> list[int]:
        """The steps of the checkpoints that are there, in order."""
        return self._folder.steps()

    @property
    def best_step(self) -> int | None:
        return self._folder.best_step()

    def save(
        self, trainer: Trainer, ts: RunState, *, extra: PyTree = None, metric: float | None = None
    ) -> int:
        """Writes `ts` and returns its step.

        `extra` is anything else to keep, as dicts, lists and tuples of arrays, numbers and text.
        `metric` ranks this checkpoint for the best, lower being better unless `mode` says not.
        """
        trainer.placement.check_alive(ts)
        storable = trainer.placement.to_storage(ts)
        arrays: dict[str, ArrayLike] = {}
        # Apart, since a restored `extra` must share no array with a state that a step consumes.
        extra_arrays: dict[str, ArrayLike] = {}
        meta = {
            **self._identity(trainer, trainer.placement.template(ts), VERSION),
            "trainer": {
                path: trees.pack(leaf, arrays, f"trainer/{path}", _unchanged)
                for path, leaf in paths.flatten(storable.state).items()
            },
            "per_device": list(storable.per_device),
            "variables": trees.pack(storable.variables, arrays, "variables", _unchanged),
            "extra": trees.pack(extra, extra_arrays, "extra", _unchanged),
        }
        stored = {path: as_stored(array) for path, array in (arrays | extra_arrays).items()}
        ranked = metric is not None and not np.isnan(metric)
        score = self.sign * float(metric or 0) if ranked else None
        step = int(storable.state.step)
        self._folder.write(
            step, meta, stored, score, lambda latest: self._check_follows(trainer, step, latest)
        )
        self._note(trainer, step)
        return step

    def restore(
        self, trainer: Trainer, ts: RunState, *, step: int | None = None
    ) -> tuple[RunState, PyTree]:
        """`(state, extra)` of the latest checkpoint, or of `step`; `(ts, None)` if there is none.

        `ts` is what `trainer.init` gave. A checkpoint of another network, optimiser or strategy is
        refused. The learning rate and the devices may differ. Under `Sharded` a checkpoint that is
        not refused consumes `ts`, since there may be no room for two states.
        """
        held = [ts]
        del ts
        resumed = self.resume(trainer, held, step)
        return (held[0], None) if resumed is None else (resumed.ts, resumed.extra)

    def variables(self, step: int | None = None) -> tuple[Params, State]:
        """`(params, state)` of the latest checkpoint or of `step`, such as `best_step`."""

        def read(record: Record) -> tuple[Params, State]:
            with reading(record.folder):
                skeleton = record.meta["variables"]
                params, state = trees.unpack(skeleton, record.arrays(record.shapes(skeleton), {}))
            return params, state

        if (found := self._folder.read(step, read)) is None:
            raise FileNotFoundError(f"There is no checkpoint in {self.directory}.")
        return found

    # `sign` and the next three methods are for `fit`, and not public.

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Proves that the folder can be written, and meanwhile refuses every other writer.

        The latest checkpoint may meanwhile be replaced, for an epoch that ends after a resume.
        """
        with self._folder.claimed():
            self._is_fitting = True
            try:
                yield
            finally:
                self._is_fitting = False

    def resume(
        self, trainer: Trainer, held: list[RunState], step: int | None = None
    ) -> Resumed | None:
        """`restore` for the state in `held`, which is taken out before another is read."""
        placement = trainer.placement
        template = placement.template(held[0])

        def read(record: Record) -> Resumed:
            current = self._identity(trainer, template, record.meta["version"])
            self._check_same_run(record, current, template)
            if held:
                placement.make_room(held.pop())
            stored, extra = _read_state(record, current, placement, template)
            ts = placement.from_storage(stored, template)
            return Resumed(ts, extra, int(stored.step), lambda: reading(record.folder))

        resumed = self._folder.read(step, read)
        self._note(trainer, -1 if resumed is None else max(self.steps, default=-1))
        return resumed

    def refuse(self, differences: Sequence[str], *, can_override: bool = True) -> None:
        """Raises if there are any, unless `strict=False` overrides them."""
        if differences and (self.strict or not can_override):
            raise ValueError(
                f"{self.directory} holds a checkpoint of another run: {listing(differences, 8)}. "
                "Choose another folder to start afresh."
                + " Checkpoints(..., strict=False) resumes whatever has the same shapes."
                * can_override
            )

    def _check_same_run(self, record: Record, current: JsonObject, template: TrainState) -> None:
        wanted = paths.flatten(dataclasses.replace(template, extras={}))
        with reading(record.folder):
            differences = identity.differences(record.meta, current)
            found = {
                path: _one_device(record.leaf_shape(leaf), path, record.meta["per_device"])
                for path, leaf in record.meta["trainer"].items()
                if not _within(path, ["extras"])
            }
        if current["ema"] and not record.meta.get("ema"):
            advice = "pass its Checkpoints.variables() as params= and state= to go on with one"
            self.refuse([f"it has no moving average for ema= ({advice})"], can_override=False)
        self.refuse(differences)
        # A strategy fits its own memory to the new devices and batch.
        ours = {p: leaf for p, leaf in wanted.items() if not _within(p, ["replica/memory"])}
        theirs = {p: leaf for p, leaf in found.items() if p in ours or p not in wanted}
        self.refuse(paths.shape_differences(ours, theirs), can_override=False)
        self.refuse([f"{p!r} is missing" for p in wanted if p not in found], can_override=False)

    def _identity(self, trainer: Trainer, template: TrainState, version: int) -> JsonObject:
        if self._known is None or self._known[:2] != (trainer, version):
            self._known = trainer, version, identity.of_trainer(trainer, template.replica, version)
        return self._known[2]

    def _note(self, trainer: Trainer, latest: int) -> None:
        for witness in (self, trainer):
            _SEEN.setdefault(witness, {})[self._folder.directory] = latest

    def _check_follows(self, trainer: Trainer, step: int, latest: int) -> None:
        """Refuses to save after another run's checkpoint: between saves, a loop holds no lock."""
        seen = [_SEEN.get(witness, {}).get(self._folder.directory) for witness in (self, trainer)]
        # A Trainer that began a run, and has met no checkpoint since, cannot be continuing one.
        is_new_run = trainer.placement.has_begun_a_run and trainer not in _SEEN
        known = max((n for n in seen if n is not None), default=-1 if is_new_run else latest)
        if latest > step or (latest == step and not self._is_fitting) or latest > known:
            raise ValueError(
                f"{self.directory} already has a checkpoint of step {latest}, so one of step "
                f"{step} would be mixed into another run. Restore it, or choose another folder."
            )


def _read_state(
    record: Record, current: JsonObject, placement: Placement, template: TrainState
) -> tuple[TrainState, PyTree]:
    """The stored state and `extra`, each array where the placement wants it."""
    meta = record.meta
    with reading(record.folder):
        settings = optimizer_identity.changed_settings(meta, current)
        in_extra = record.shapes(meta["extra"])
    # The placement knows the state's arrays by their paths in it.
    offered = {path: record.leaf_shape(leaf) for path, leaf in meta["trainer"].items()} | in_extra
    stored_as = {path: leaf["array"] for path, leaf in meta["trainer"].items() if "array" in leaf}
    stored_as |= {path: path for path in in_extra}
    split = [name for name, path in stored_as.items() if record.entries[path].split]
    shardings = {
        stored_as[name]: sharding
        for name, sharding in placement.shardings_to_read(template, offered, split).items()
        # Random keys and changed settings are small, and are put together on the host.
        if name in stored_as and name not in settings and _fits_a_device(offered[name])
    }
    skeleton = {"tuple": [{"dict": meta["trainer"]}, meta["extra"]]}
    arrays = record.arrays(record.shapes(skeleton), shardings)
    with reading(record.folder):
        leaves, extra = trees.unpack(skeleton, arrays)
    leaves = paths.flatten({"extras": placement.pure.fresh_extras()}) | leaves
    for name in settings:
        leaves[name] = optimizer_identity.new_setting(name, np.asarray(leaves[name]), meta, current)
    return jax.tree.map_with_path(lambda keys, _: leaves[paths.path_of(keys)], template), extra


def _fits_a_device(array: jax.ShapeDtypeStruct) -> bool:
    """Whether JAX would keep its bits, as it does not those of a float64 by default."""
    return array.size > 0 and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype


def _unchanged(array: ArrayLike) -> ArrayLike:
    return array


def _within(path: str, parts: Sequence[str]) -> bool:
    return any(part in parts for part in paths.ancestors(path))


def _one_device(
    leaf: jax.ShapeDtypeStruct, path: str, stacked: Sequence[str]
) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape[_within(path, stacked) :], leaf.dtype)
