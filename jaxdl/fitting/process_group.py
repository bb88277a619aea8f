"""Keeps the processes of one `fit` in step, whatever data each has and whichever wants to stop."""

import itertools
import json
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxdl._util.types import PyTree, Shaped
from jaxdl.data.batching import padded, round_up
from jaxdl.data.dataset import MultiDataSet
from jaxdl.parallel import processes

# Training runs in rounds. A round's steps are queued without a pause; then each process waits for
# its devices, and all exchange their flags and the sizes of their next batches.
_ROUND_SECONDS = 2.0
_FIRST_STEPS, _MOST_STEPS = 10, 1000
_MOST_BYTES = 512 << 20  # of a round's batches, which are read before it begins


class ProcessGroup:
    """`own_flags()` gives this process's flags, and `agreed` holds the greatest of each.

    Args:
      period: rounds end at multiples of this, where the strategy communicates anyway.

    Attributes:
      most_steps: of a round, once `sample` has told how large a batch is.
    """

    def __init__(self, period: int, own_flags: Callable[[], tuple[int, ...]]) -> None:
        self._period, self._own_flags = period, own_flags
        self._round_steps = self.most_steps = round_up(_FIRST_STEPS, period)
        self.agreed: tuple[int, ...] = (0, 0, 0)

    def sample(self, own: MultiDataSet | None) -> MultiDataSet | None:
        """A batch that all can start from, even a process whose share is empty."""
        texts = processes.gather_text("" if own is None else _describe(own))
        if len(layouts := list(dict.fromkeys(filter(None, texts)))) > 1:
            raise ValueError(f"{_SAME_SHAPES} They have {layouts[0]} and {layouts[1]}.")
        if not layouts:
            return None
        self._layout = layouts[0]
        self._first_rows = rows = int(processes.gather([0 if own is None else len(own)]).max())
        blank = self._blank(rows)
        fitting = _MOST_BYTES // sum(array.nbytes for array in jax.tree.leaves(blank))
        self.most_steps = round_up(min(max(fitting, _FIRST_STEPS), _MOST_STEPS), self._period)
        return blank if own is None else _padded(own, rows)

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

    def rounds(
        self, own: Iterator[MultiDataSet | None], step: int
    ) -> Iterator[Iterator[MultiDataSet]]:
        """This process's batches, then masked ones for as long as another process has any.

        None stands for a batch that the run will stop before, and keeps the epoch from ending.
        A round is read only when all are known to go on, so that no batch is read in vain.
        """
        while True:
            began = time.monotonic()
            wanted = 1 if any(self.agreed) else self._round_steps - step % self._period
            read = list(itertools.islice(own, wanted))
            rows = self._agree_on_rows([0 if batch is None else len(batch) for batch in read])
            if rows:
                yield itertools.starmap(self._filled, itertools.zip_longest(read, rows))
                self._agree_on_pace(began, len(rows))
            if len(rows) < wanted:
                return
            step += wanted

    def _agree_on_rows(self, own: list[int]) -> list[int]:
        """For each step of the round, the most rows that any process has."""
        sizes = [rows for rows in own if rows]
        count, most, least = self.synchronize(
            len(own), max(sizes, default=0), -min(sizes, default=2**31 - 1)
        )
        if most <= -least:
            each = [most] * count
        else:
            each = processes.gather(own + [0] * (count - len(own))).max(0).tolist()
        # A step for which no process has a batch still needs rows that divide among the devices.
        return [rows or self._first_rows for rows in each]

    def _agree_on_pace(self, began: float, steps: int) -> None:
        """The slowest clock sets the next round's length for all."""
        self._own_flags()  # which waits for the steps
        seconds = max(time.monotonic() - began, 1e-9)
        own = int(min(steps * _ROUND_SECONDS / seconds, self.most_steps))
        (negated,) = self.synchronize(-own)
        self._round_steps = round_up(max(-negated, 1), self._period)

    def _filled(self, batch: MultiDataSet | None, rows: int) -> MultiDataSet:
        return self._blank(rows) if batch is None else _padded(batch, rows)

    def mean_loss(self, loss: float, examples: float) -> float:
        losses, counts = processes.gather([loss, examples], np.float32).T
        return float(np.where(counts == 0, 0, losses) @ counts / max(counts.sum(), 1))

    def _blank(self, rows: int) -> MultiDataSet:
        def zeros(node: PyTree) -> PyTree:
            if isinstance(node, str):
                dtype, *shape = node.split()
                return np.zeros((rows, *map(int, shape)), jax.numpy.dtype(dtype))
            if isinstance(node, dict):
                return {name: zeros(item) for name, item in node.items()}
            return node and tuple(map(zeros, node))

        return MultiDataSet(**zeros(json.loads(self._layout)), row_mask=np.zeros(rows, bool))


_SAME_SHAPES = (
    "With several processes all batches must agree in everything but their number of rows; "
    "pad sequences to one length."
)


def _padded(batch: MultiDataSet, rows: int) -> MultiDataSet:
    return batch if len(batch) == rows else padded(batch, rows)


def _describe(batch: MultiDataSet) -> str:
    def layout(array: Shaped) -> str:
        return " ".join(map(str, (jax.dtypes.canonicalize_dtype(array.dtype), *array.shape[1:])))

    fields = {
        name: value
        for name, value in vars(batch).items()
        if name != "row_mask" and value is not None
    }
    return json.dumps(jax.tree.map(layout, fields))
