"""Keeps the processes of one `fit` in step, whatever data each has and whichever wants to stop."""

import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxdl.data.batching import round_up
from jaxdl.data.dataset import MultiDataSet
from jaxdl.parallel import processes

_STEPS_BETWEEN_SYNCS = 10


class ProcessGroup:
    """`own_flags()` gives this process's flags, and `agreed` holds the greatest of each.

    Args:
      period: it synchronises at multiples of this, where the strategy communicates anyway.
      asks_before_reading: whether the run goes on, where batches that are read in vain are lost.
    """

    def __init__(
        self, period: int, own_flags: Callable[[], tuple[int, ...]], *, asks_before_reading: bool
    ) -> None:
        self.interval = sync_interval(period)
        self._own_flags, self._asks_before_reading = own_flags, asks_before_reading
        self.agreed: tuple[int, ...] = (0, 0, 0)

    def sample(self, own: MultiDataSet | None) -> MultiDataSet | None:
        """A batch that all can start from, even a process whose share is empty."""
        texts = processes.gather_text("" if own is None else _describe(own))
        if len(layouts := list(dict.fromkeys(filter(None, texts)))) > 1:
            raise ValueError(f"{_SAME_SHAPES} They have {layouts[0]} and {layouts[1]}.")
        if not layouts:
            return None
        self._layout = layouts[0]
        rows = int(processes.gather([0 if own is None else len(own)]).max())
        return self._blank(rows) if own is None else _padded(own, rows)

    def synchronize(self, *counts: int) -> list[int]:
        """The greatest of each count. It also updates `agreed`."""
        greatest = processes.gather([*counts, *self._own_flags()]).max(0).tolist()
        self.agreed = tuple(greatest[len(counts) :])
        return greatest[: len(counts)]

    def checked(self, own: Iterator[MultiDataSet | None]) -> Iterator[MultiDataSet | None]:
        for batch in own:
            if batch is not None and _describe(batch) != self._layout:
                raise ValueError(f"{_SAME_SHAPES} Got {_describe(batch)} after {self._layout}.")
            yield batch

    def batches(self, own: Iterator[MultiDataSet | None], step: int) -> Iterator[MultiDataSet]:
        """This process's batches, then masked ones for as long as another process has any.

        None stands for a batch that the run will stop before, and keeps the epoch from ending.
        """
        wanted = self.interval - step % self.interval
        while True:
            if self._asks_before_reading:
                self.synchronize()
            read = list(itertools.islice(own, wanted))
            chunk = [batch for batch in read if batch is not None]
            count, rows = self.synchronize(len(read), max(map(len, chunk), default=1))
            yield from (_padded(batch, rows) for batch in chunk)
            yield from (self._blank(rows) for _ in range(count - len(chunk)))
            if count < wanted:
                return
            wanted = self.interval

    def mean_loss(self, loss: float, examples: float) -> float:
        losses, counts = processes.gather([loss, examples], np.float32).T
        return float(losses @ counts / max(counts.sum(), 1))

    def _blank(self, rows: int) -> MultiDataSet:
        def zeros(node: Any) -> Any:
            if isinstance(node, str):
                dtype, *shape = node.split()
                return np.zeros((rows, *map(int, shape)), jax.numpy.dtype(dtype))
            if isinstance(node, dict):
                return {name: zeros(item) for name, item in node.items()}
            return node and tuple(map(zeros, node))

        return MultiDataSet(**zeros(json.loads(self._layout)), row_mask=np.zeros(rows, bool))


def sync_interval(period: int) -> int:
    return round_up(_STEPS_BETWEEN_SYNCS, period)


_SAME_SHAPES = (
    "With several processes all batches must agree in everything but their number of rows; "
    "pad sequences to one length."
)


def _padded(batch: MultiDataSet, rows: int) -> MultiDataSet:
    return batch if len(batch) == rows else batch.pad(rows)


def _describe(batch: MultiDataSet) -> str:
    def layout(array: Any) -> str:
        return " ".join(map(str, (jax.dtypes.canonicalize_dtype(array.dtype), *array.shape[1:])))

    fields = {
        name: value
        for name, value in vars(batch).items()
        if name != "row_mask" and value is not None
    }
    return json.dumps(jax.tree.map(layout, fields))
