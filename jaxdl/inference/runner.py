"""Runs a function over batches in inference mode, for `predict` and `evaluate`."""

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from jaxdl._util import trees
from jaxdl._util.types import PyTree
from jaxdl.data import batching, kinds
from jaxdl.data.dataset import MultiDataSet
from jaxdl.inference.padding import rows_to_pad_to
from jaxdl.inference.programs import BatchFunction, BoundProgram
from jaxdl.layers.base import Params, State
from jaxdl.layers.checks import is_size
from jaxdl.network import feeding
from jaxdl.network.plan import Plan
from jaxdl.network.value_checks import check_values
from jaxdl.parallel import processes
from jaxdl.parallel.devices import STEPS_IN_FLIGHT
from jaxdl.parallel.partitioning import BATCH_AXIS, Partitioning
from jaxdl.parallel.strategy import Strategy


def partitioning_for(strategy: Strategy | None, params: Params) -> Partitioning | None:
    """With no strategy, sharded params are used where they lie."""
    return Partitioning.of(params) if strategy is None else strategy.partitioning()


class Runner:
    """Runs a function of a batch in inference mode, on one device or on a mesh.

    Args:
      by_row: whether the function treats each row alone, so that each device can run it by itself.
    """

    def __init__(self, plan: Plan, partitioning: Partitioning | None, by_row: bool = True) -> None:
        self._plan, self._partitioning, self._by_row = plan, partitioning, by_row
        self._parts = partitioning.mesh.shape[BATCH_AXIS] if partitioning else 1

    def batches(
        self, data: object, batch_size: int, *, labels: bool | None, most: int | None = None
    ) -> batching.Batches:
        """`labels` is as for `feeding.naming`. Data in memory comes `most` labels to a device."""
        naming = feeding.naming(self._plan, labels=labels)
        dataset = kinds.in_memory(data, naming)
        if dataset is not None and len(dataset) and is_size(batch_size):  # else Batches refuses
            per_row = sum(math.prod(a.shape[1:]) for a in jax.tree.leaves(dataset.labels))
            if most and per_row:
                batch_size = min(batch_size, max(most // per_row, 1) * self._parts)
            arrays = jax.tree.leaves(dataset.features)
            row_bytes = sum(math.prod(a.shape[1:]) * a.dtype.itemsize for a in arrays)
            batch_size = rows_to_pad_to(len(dataset), batch_size, row_bytes)
            data = dataset.pad(len(dataset))  # with a row mask, whatever the number of rows
        check = functools.partial(check_values, self._plan, labels=bool(labels))
        return batching.Batches(data, batch_size, check, naming=naming, devices=self._parts)

    def map(
        self, f: BatchFunction, params: Params, state: State, batches: Iterable[MultiDataSet]
    ) -> Iterator[tuple[MultiDataSet, PyTree]]:
        """Each batch with `f(plan, params, state, batch)`, whose arrays all lead with the rows."""
        split, batches = self._partitioning, iter(batches)
        run = BoundProgram(f, self._plan, split, self._by_row, params, state)
        if (first := next(batches, None)) is not None:
            batches = itertools.chain([self._trimmed(first, run)], batches)
        if split is not None and split.group.processes > 1:
            # The processes work together for as long as they have the same batches.
            while processes.agree(_checksum(batch := next(batches, None))):
                if batch is None:
                    return
                yield _fetched(batch, run(batch))
            if split.splits_params:
                raise ValueError(
                    "The params are split over several processes, so all must predict or evaluate "
                    "the same rows in the same order, but their batches differ."
                )
            alone = Partitioning.over(split.group.local, splits_params=False)
            run = BoundProgram(f, self._plan, alone, self._by_row, params, state)
            batches = itertools.chain([] if batch is None else [batch], batches)

        waiting: collections.deque[tuple[MultiDataSet, PyTree]] = collections.deque()
        for batch in batches:
            waiting.append((batch, run(batch)))
            if len(waiting) > STEPS_IN_FLIGHT:
                yield _fetched(*waiting.popleft())
        yield from itertools.starmap(_fetched, waiting)

    def _trimmed(self, batch: MultiDataSet, program: BoundProgram) -> MultiDataSet:
        """With less padding, if it is mostly that and the arrays within the network are large."""
        used = len(batch) if batch.row_mask is None else len(np.trim_zeros(batch.row_mask, "b"))
        if not 0 < used <= len(batch) // 2:
            return batch
        rows = rows_to_pad_to(used, len(batch), program.largest_array(batch) / len(batch))
        return batch if rows == len(batch) else batch[: batching.round_up(rows, self._parts)]


def _fetched(batch: MultiDataSet, result: PyTree) -> tuple[MultiDataSet, PyTree]:
    result = jax.device_get(result)
    processes.heartbeat()
    return batch, result


def _checksum(batch: MultiDataSet | None) -> int:
    """0 for no batch."""
    leaves = jax.tree.leaves(batch)
    sizes = np.array([size for leaf in leaves for size in leaf.shape], np.int64)
    return batch is not None and sum(map(trees.checksum, (sizes, *leaves))) % (2**32 - 1) + 1
