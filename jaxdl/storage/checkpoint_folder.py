"""Numbered checkpoints in a folder, through Orbax: JSON and a flat dict of NumPy arrays."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdl._util import formats, trees
from jaxdl._util.files import local_path

VERSION = 1
_UNRANKED = -sys.float_info.max  # Orbax warns of a checkpoint that has no score


class CheckpointFolder:
    """Keeps the last `keep_last` checkpoints and the one with the highest score."""

    def __init__(self, directory: str | os.PathLike[str], keep_last: int | None) -> None:
        self.directory = local_path(directory)
        self._keep_last = keep_last

    def steps(self) -> list[int]:
        """Orbax writes under another name and renames, so these are whole."""
        if not self.directory.exists():
            return []
        return sorted(
            int(p.name) for p in self.directory.iterdir() if p.name.isdecimal() and p.is_dir()
        )

    @contextlib.contextmanager
    def _manager(self, *, writing: bool) -> Iterator[tuple[Any, Any]]:
        import orbax.checkpoint as ocp  # takes seconds

        policies = ocp.checkpoint_managers
        best = policies.BestN(
            get_metric_fn=lambda metrics: metrics["score"],
            n=1,
            keep_checkpoints_without_metrics=False,
        )
        options = ocp.CheckpointManagerOptions(
            best_fn=lambda metrics: metrics["score"],
            preservation_policy=policies.AnyPreservationPolicy(
                [policies.LatestN(self._keep_last), best]
            ),
            enable_async_checkpointing=False,
            cleanup_tmp_directories=writing,
            create=writing,
        )
        with ocp.CheckpointManager(self.directory, options=options) as manager:
            yield manager, ocp.args

    def write(
        self,
        step: int,
        meta: Mapping[str, Any],
        arrays: Mapping[str, np.ndarray],
        score: float | None,
    ) -> None:
        """With several processes, all must call it with the same arrays."""
        steps = self.steps()
        if steps and steps[-1] >= step:
            raise ValueError(
                f"{self.directory} already has a checkpoint of step {steps[-1]}, so one of step "
                f"{step} would be mixed into another run. Restore it, or choose another folder."
            )
        # Orbax refuses empty arrays and confuses keys that hold a ".", so they go by number.
        listed = [
            {"path": path, "dtype": str(a.dtype), "shape": a.shape, "checksum": trees.checksum(a)}
            for path, a in arrays.items()
        ]
        numbered = {f"a{n}": array for n, array in enumerate(arrays.values()) if array.size}
        record = {**formats.header("checkpoint", VERSION), **meta, "score": score, "arrays": listed}
        with self._manager(writing=True) as (manager, args):
            items = args.Composite(meta=args.JsonSave(record), arrays=args.StandardSave(numbered))
            manager.save(step, args=items, metrics={"score": _UNRANKED if score is None else score})

    def meta(self, step: int) -> dict[str, Any]:
        where = self.directory / str(step)
        if not where.is_dir():
            raise ValueError(f"There is no checkpoint of step {step}; there are: {self.steps()}.")
        if not (where / "meta").is_dir() and not (where / "arrays").is_dir():
            raise formats.foreign("checkpoint", where, "something else wrote it")
        with _reading(where):
            meta = json.loads((where / "meta" / "metadata").read_bytes())
        formats.check_header(meta, "checkpoint", VERSION, where)
        return meta

    def read(self, step: int) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        meta, arrays = self.meta(step), {}
        with _reading(self.directory / str(step)):
            empty = [np.empty(a["shape"], jnp.dtype(a["dtype"])) for a in meta["arrays"]]
            wanted = {f"a{n}": array for n, array in enumerate(empty) if array.size}
            with self._manager(writing=False) as (manager, args):
                found = manager.restore(
                    step, args=args.Composite(arrays=args.StandardRestore(wanted))
                )
            for n, listed in enumerate(meta["arrays"]):
                array = np.asarray(found["arrays"].get(f"a{n}", empty[n]))
                if trees.checksum(array) != listed["checksum"]:
                    raise ValueError(
                        f"{listed['path']!r} does not have the checksum that was stored"
                    )
                arrays[listed["path"]] = array
        return meta, arrays


@contextlib.contextmanager
def _reading(where: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax and TensorStore raise all kinds
        why = f"{str(error)[:300]}. Delete that folder to resume from the checkpoint before it"
        raise formats.damaged("checkpoint", where, why) from error
