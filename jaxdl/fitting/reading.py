"""Reads a run's batches: none that it will not train on, and after a resume the right ones."""

import itertools
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping

import jax
import numpy as np

from jaxdl._util.warning import warn
from jaxdl.data import batching
from jaxdl.data.dataset import MultiDataSet

_SAMPLED_VALUES = 64  # of a row
_OTHER_ORDER = (
    "The run resumes after batch {position} of epoch {epoch}, but the data's order differs from "
    "before, or its batches do. So in this epoch some rows may be seen twice and others not at "
    "all. Make the order depend on the epoch alone, pass arrays for fit to shuffle, or save and "
    "stop only at the ends of epochs."
)


class Reader:
    """The user's iterables are read on demand, since a batch that is read ahead may be lost.

    That still overlaps with the steps, which the device runs in the background.

    Args:
      tracks_order: whether `order` will be asked for.
    """

    def __init__(
        self, batches: batching.Batches, shuffle_seed: int | None, tracks_order: bool
    ) -> None:
        self.batches, self._shuffle_seed = batches, shuffle_seed
        self._tracks_order = tracks_order and batches.is_iterable
        self._length = batches.stated_length
        self._opened: Iterator[MultiDataSet] | None = None
        self._peeked = self._start = 0  # checksums of the first batch of this call, and of the run
        self._stored: Mapping[str, int] = {}
        self._checksums: list[int] = []  # of the epoch's first batch, its first two, and so on

    def seed(self, epoch: int) -> tuple[int, int] | None:
        return None if self._shuffle_seed is None else (self._shuffle_seed % 2**63, epoch)

    def first(self) -> MultiDataSet | None:
        first, self._opened = batching.peek(self.batches.epoch(self.seed(1)))
        if first is not None and self._tracks_order:
            self._peeked = self._start = _checksum(first)
        return first

    def resume(
        self, epoch: int, position: int, order: Mapping[str, int] | None, may_be_prepared: bool
    ) -> bool:
        """Whether to go on with the pass over the data that `first` began.

        Starting another would advance a seeded loader to its next order, or lose a batch of a
        shared iterator. It is needed only if a listener may yet tell the data which epoch it is.
        """
        self._stored = order or {}
        self._start = self._stored.get("start", self._peeked)
        if self.batches.single_pass:
            return epoch == 1
        if position:
            return self._stored.get("first") == self._peeked
        return self._peeked != self._start and not may_be_prepared

    def begin_afresh(self) -> None:
        self._opened = None

    def order(self, position: int) -> dict[str, int]:
        """What `resume` needs to tell whether the data repeats the epoch's first batches."""
        if not self._tracks_order:
            return {}
        done = self._checksums[:position]
        if position and not done:  # it has resumed, and read nothing yet
            return dict(self._stored)
        return {"start": self._start} | ({"first": done[0], "all": done[-1]} if done else {})

    def epoch(
        self, epoch: int, position: int, is_wanted: Callable[[int], bool], ahead: int
    ) -> Generator[MultiDataSet | None, None, None]:
        """The batches after `position`. A last None stands for one that was left unread.

        A thread prepares up to `ahead` of them, unless they are the user's own.
        """
        opened, self._opened = self._opened, None
        if self.batches.is_iterable:
            if opened or not self.batches.single_pass:
                yield from self._on_demand(
                    opened or self.batches.epoch(), epoch, position, is_wanted
                )
            return
        opened = opened or self.batches.epoch(self.seed(epoch), position)
        yield from batching.prefetch(opened, ahead) if ahead else opened

    def _on_demand(
        self,
        batches: Iterator[MultiDataSet],
        epoch: int,
        position: int,
        is_wanted: Callable[[int], bool],
    ) -> Iterator[MultiDataSet | None]:
        checksums: list[int] = []
        for number in itertools.count():
            if number == position:
                self._check_order(checksums, epoch, position)
            # Where the data should end, reading on loses no batch and shows that the epoch is over.
            costs_nothing = number == self._length or self.batches.per_epoch is not None
            if number >= position and not is_wanted(number) and not costs_nothing:
                yield None
                return
            if (batch := next(batches, None)) is None:
                if number < position:
                    self._check_order(checksums, epoch, position)
                self._length = number
                return
            if self._tracks_order:
                checksums.append(_checksum(batch, *checksums[-1:]))
            if number >= position:
                yield batch

    def _check_order(self, checksums: list[int], epoch: int, position: int) -> None:
        if position and "all" in self._stored and checksums[-1:] != [self._stored["all"]]:
            warn(_OTHER_ORDER.format(position=position, epoch=epoch))
        self._checksums = checksums


def _checksum(batch: MultiDataSet, earlier: int = 0) -> int:
    """Of some values from each row that is not padding."""
    for array in jax.tree.leaves((batch.features, batch.labels)):
        rows = array.reshape(len(array), array.size // len(array))
        sample = np.asarray(rows[:, :: rows.shape[1] // _SAMPLED_VALUES + 1])
        earlier = zlib.crc32(sample[np.asarray(batch.row_mask)].tobytes(), earlier)
    return earlier
