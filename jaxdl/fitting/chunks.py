"""Cuts an epoch of small steps into chunks, each of which takes one call to the device."""

import dataclasses
import time
from collections.abc import Callable, Generator, Iterator, Sequence

import jax

from jaxdl.data.batching import Batches
from jaxdl.data.dataset import MultiDataSet
from jaxdl.fitting.run import Run
from jaxdl.training.placement.base import LoopedSteps, Placed
from jaxdl.training.step import Observer, StepInfo

_MOST_STEPS = 256
_MOST_BYTES = 16 << 20
_MOST_SECONDS = 0.05  # a signal waits for about two chunks


@dataclasses.dataclass(slots=True)
class StepChunk:
    """The batches from `start` to `stop` of a stack, and the compiled loop over that stack."""

    stack: MultiDataSet
    steps: LoopedSteps
    start: int
    stop: int

    def batch(self, index: int) -> MultiDataSet:
        return jax.tree.map(lambda array: array[index], self.stack)


Work = MultiDataSet | Placed | StepChunk


@dataclasses.dataclass(slots=True)
class Call:
    """The steps of one call to the device. Reading their figures waits for it.

    For several steps, the `part` of every stack in `each` has a value for each step.
    """

    work: MultiDataSet | StepChunk
    count: int = 1
    each: StepInfo | None = None
    part: slice | None = None

    def batch(self, offset: int) -> MultiDataSet:
        work = self.work
        return work.batch(work.start + offset) if isinstance(work, StepChunk) else work


def take_steps(run: Run, work: Work, observers: Sequence[Observer]) -> Call:
    """Updates the run's state and `info`. With observers, a chunk has one batch."""
    if isinstance(work, StepChunk) and not observers:
        run.train_state, run.info, each = work.steps(run.train_state, work.start, work.stop)
        if (count := work.stop - work.start) > 1:
            return Call(work, count, each, slice(work.start, work.stop))
    else:
        batch = work.batch(work.start) if isinstance(work, StepChunk) else work
        run.train_state, run.info = run.trainer.placement.step(run.train_state, batch, observers)
    return Call(work.batch if isinstance(work, Placed) else work)


class Chunker:
    """A run that is chunked at all takes every plain step in the compiled loop, even a lone one.

    So its rounding depends neither on its listeners nor on timing.
    """

    def __init__(self, run: Run, batches: Batches, length: int) -> None:
        self._placement, self._batches, self._length = run.trainer.placement, batches, length
        self._pace = 1  # the steps that seem to fit in `_MOST_SECONDS`

    @classmethod
    def of(cls, run: Run, batches: Batches) -> "Chunker | None":
        """None unless the rows are in memory and the steps are small."""
        if batches.dataset is None or (count := batches.per_epoch) is None:
            return None
        size = sum(array.nbytes for array in jax.tree.leaves(run.sample))
        most = min(_MOST_STEPS, _MOST_BYTES // size, count)
        if most < 2 or not run.trainer.placement.can_loop(run.train_state, run.sample):
            return None
        stacks = -(-count // most)
        return cls(run, batches, -(-count // stacks))

    def epoch(
        self, seed: tuple[int, int] | None, position: int, allowed: Callable[[], float]
    ) -> Generator[StepChunk, None, None]:
        """`allowed()` is how many steps may pass before the host is needed."""
        for stack, count in self._batches.stacks(self._length, seed, position):
            yield from self._cut(stack, count, allowed)

    def _cut(
        self, stack: MultiDataSet, count: int, allowed: Callable[[], float]
    ) -> Iterator[StepChunk]:
        steps, start = self._placement.loop_over(stack), 0
        while start < count:
            size, began = int(max(1, min(count - start, self._pace, allowed()))), time.monotonic()
            yield StepChunk(stack, steps, start, start + size)
            start += size
            if time.monotonic() - began > _MOST_SECONDS:
                self._pace = max(1, size // 2)
            elif size == self._pace:
                self._pace *= 2
