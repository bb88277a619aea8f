"""Turns what users pass as data into epochs of equally shaped batches."""

import contextlib
import itertools
import operator
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from jaxdl._util.options import check_count
from jaxdl._util.types import Array
from jaxdl.data import kinds, sparse
from jaxdl.data.dataset import MultiDataSet, Seed
from jaxdl.data.kinds import Stream
from jaxdl.data.matching import RowsError
from jaxdl.data.naming import Naming

T = TypeVar("T")

_ALIGNMENT = 64  # bytes
_WORTH_ALIGNING = 1 << 15

READ_ONCE = (
    "The data is an iterator, which can be read only once. For several passes give a function that "
    "returns a new iterator, a list of batches, or an object whose __iter__ starts afresh."
)


class Batches:
    """Epochs of batches with the same number of rows.

    Args:
      data: a MultiDataSet, `(features, labels)`, a dict by name, a `Stream`, an iterable of
        batches, or a function that returns one for each pass.
      batch_size: of the global batch. An iterable's own batches are kept as they are.
      check: called on all of an in-memory set at once, or on each batch of anything else.
      naming: reads the batches that are not MultiDataSets.
      share: this process's index, and the number of processes. It gets its rows of each batch of
        in-memory data, its part of a stream, and all of an iterable.
      devices: of this process; the rows that it gets are padded to a multiple of this.
      shrink: make the batch no larger than an in-memory set.
      keep_on_device: leave an iterable's JAX arrays where they are, but for its masks.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int,
        check: Callable[[MultiDataSet], None],
        *,
        naming: Naming | None = None,
        share: tuple[int, int] = (0, 1),
        devices: int = 1,
        shrink: bool = False,
        keep_on_device: bool = False,
    ) -> None:
        check_count("batch_size", batch_size)
        self.naming = naming or Naming()
        self.dataset = kinds.in_memory(data, self.naming)
        data = kinds.Restarting(data) if kinds.is_function(data) else data
        self._data, self._check, self._share, self._devices = data, check, share, devices
        self.batch_size = int(batch_size)
        self._keep_on_device = keep_on_device
        self._rows = 0
        self._passes = 0
        if self.dataset is not None:
            self.dataset = sparse.on_host(self.dataset)
            if not len(self.dataset):
                raise ValueError("The data has no rows.")
            self._check_all(self.dataset)
            if shrink:
                self.batch_size = min(self.batch_size, len(self.dataset))

    def _check_all(self, dataset: MultiDataSet) -> None:
        if not sparse.holds_sparse(dataset):
            return self._check(dataset)
        for first in range(0, len(dataset), self.batch_size):
            try:
                self._check(sparse.dense(dataset[first : first + self.batch_size]))
            except ValueError as error:
                if not first:
                    raise
                raise ValueError(f"Counting from row {first}: {error}") from error

    @property
    def per_epoch(self) -> int | None:
        """The number of batches, if it is known beforehand."""
        if self.dataset is not None:
            return -(-len(self.dataset) // self.batch_size)
        return len(self._data) if isinstance(self._data, list | tuple) else None

    @property
    def single_pass(self) -> bool:
        return isinstance(self._data, Iterator)

    @property
    def is_iterable(self) -> bool:
        """Whether the batches are the user's own, and so neither shuffled nor sought here."""
        return self.dataset is None and not isinstance(self._data, Stream)

    @property
    def stated_length(self) -> int | None:
        """The `len` of a re-iterable, which need not be true."""
        known = self.is_iterable and not self.single_pass
        return (operator.length_hint(self._data) or None) if known else None

    def epoch(self, seed: Seed = None, start: int = 0) -> Iterator[MultiDataSet]:
        """One pass, shuffled by `seed` where the data allows it, less the first `start` batches."""
        self._passes += 1
        if self.single_pass and self._passes > 1:
            raise ValueError(READ_ONCE)
        if self.dataset is not None:
            return self._gathered(self.dataset, seed, start)
        if isinstance(self._data, Stream):
            self._rows = rows = -(-self.batch_size // self._share[1])
            own = self._data.read_batches(rows, seed=seed, start=start, share=self._share)
            return self._evened(own, 0)
        return self._evened(self._data, start)

    def first(self) -> MultiDataSet | None:
        """The first batch of an unshuffled pass."""
        return next(self.epoch(), None)

    def stacks(self, length: int, seed: Seed, start: int) -> Iterator[tuple[MultiDataSet, int]]:
        """The batches of `epoch` as arrays of (length, batch_size, ...), for one device.

        With each stack comes its number of batches. Any further ones only fill it up.
        """
        dataset, size = self.dataset, self.batch_size
        assert dataset is not None
        count = len(dataset)
        order = next(MultiDataSet(np.arange(count)).batches(count, seed=seed)).features
        given = dataset.row_mask
        masked = given is not None or count % size
        structure = jax.tree.structure(dataset.replace(row_mask=order >= 0) if masked else dataset)
        arrays = jax.tree.leaves(dataset.replace(row_mask=None))
        for first in range(start * size, count, length * size):
            places = np.arange(first, first + length * size)
            rows = order[np.minimum(places, count - 1)]
            flat = [_take(array, rows) for array in arrays]
            if masked:
                flat.append((places < count) & (True if given is None else given[rows]))
            stack = jax.tree.unflatten(
                structure, [a.reshape(length, size, *a.shape[1:]) for a in flat]
            )
            yield stack, min(length, -(-(count - first) // size))

    def _gathered(self, dataset: MultiDataSet, seed: Seed, start: int) -> Iterator[MultiDataSet]:
        """Batches the rows' numbers, so that only this process's rows are copied, and only once."""
        numbers = MultiDataSet(np.arange(len(dataset)), row_mask=dataset.row_mask)
        arrays, plain = jax.tree.flatten(dataset.replace(row_mask=None))
        masked = jax.tree.structure(dataset.replace(row_mask=np.ones(len(dataset), bool)))
        for own in map(self._own_rows, numbers.batches(self.batch_size, seed=seed, start=start)):
            rows = [_take(array, own.features) for array in arrays]
            if own.row_mask is None:
                yield jax.tree.unflatten(plain, rows)
            else:
                yield jax.tree.unflatten(masked, [*rows, own.row_mask])

    def _own_rows(self, batch: MultiDataSet) -> MultiDataSet:
        index, count = self._share
        if len(batch) % (count * self._devices):
            batch = batch.pad(round_up(len(batch), count * self._devices))
        rows = len(batch) // count
        return batch if count == 1 else batch[index * rows : (index + 1) * rows]

    def _evened(self, batches: Iterable[object], start: int) -> Iterator[MultiDataSet]:
        """Pads each batch to the largest so far, so that a short one is not compiled anew."""
        for number, batch in enumerate(filter(len, map(self._named, batches))):
            self._rows = round_up(max(self._rows, len(batch)), self._devices)
            if number >= start:
                batch = self._owned(sparse.dense(batch))
                try:
                    self._check(batch)
                except ValueError as error:
                    raise ValueError(f"In batch {number + 1} of this pass: {error}") from error
                yield padded(batch, self._rows)

    def _named(self, batch: object) -> MultiDataSet:
        try:
            return self.naming(batch)
        except RowsError as error:
            raise ValueError(f"{error} {kinds.HOW_TO_BATCH}") from error

    def _owned(self, batch: MultiDataSet) -> MultiDataSet:
        """NumPy's arrays are copied, since the source may fill them again. JAX's cannot change."""

        def owned(path: jax.tree_util.KeyPath, array: Array) -> Array:
            is_data = self._keep_on_device and not path[0].name.endswith(("mask", "masks"))
            return array if is_data and isinstance(array, jax.Array) else np.array(array)

        return jax.tree.map_with_path(owned, batch)


def is_on_device(batch: MultiDataSet) -> bool:
    """Whether any of its arrays is."""
    return any(isinstance(array, jax.Array) for array in jax.tree.leaves(batch))


def padded(batch: MultiDataSet, rows: int) -> MultiDataSet:
    """`batch.pad(rows)`. Rows that lie on several devices are regrouped by way of the host."""

    def whole(array: Array) -> Array:
        is_spread = isinstance(array, jax.Array) and len(array.devices()) > 1
        return np.asarray(array) if is_spread else array

    return (batch if len(batch) == rows else jax.tree.map(whole, batch)).pad(rows)


def _take(array: sparse.HostArray, rows: np.ndarray) -> np.ndarray:
    """`array[rows]`, at an address from which JAX on the CPU reads it without another copy."""
    if not isinstance(array, np.ndarray):
        return array[rows].toarray()
    size = array.nbytes // len(array) * len(rows)
    # `np.take` would first copy the whole of an array that is not contiguous.
    if not array.flags.c_contiguous or not array.flags.aligned:
        return array[rows]
    if size < _WORTH_ALIGNING:
        return array.take(rows, 0)
    room = np.empty(size + _ALIGNMENT, np.uint8)
    out = room[-room.ctypes.data % _ALIGNMENT :][:size].view(array.dtype)
    # The default mode would go through a buffer of its own.
    return np.take(array, rows, 0, out.reshape(len(rows), *array.shape[1:]), mode="clip")


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def peek(items: Iterator[T]) -> tuple[T | None, Iterator[T]]:
    """The first item, or None, and all the items."""
    first = list(itertools.islice(items, 1))
    return next(iter(first), None), itertools.chain(first, items)


def prefetch(items: Iterable[T], depth: int = 2) -> Generator[T, None, None]:
    """`items`, produced up to `depth` ahead on another thread. Its errors are raised here.

    Once this is closed nothing reads `items`, but what was produced ahead is lost.
    """
    ready: queue.Queue[tuple[bool, Any]] = queue.Queue(depth)
    abandoned = threading.Event()
    x64 = jax.enable_x64.value  # this setting is per thread

    def produce() -> None:
        try:
            with jax.enable_x64(x64):
                for item in items:
                    ready.put((True, item))
                    if abandoned.is_set():
                        return
            ready.put((False, None))
        except BaseException as error:
            ready.put((False, error))

    producer = threading.Thread(target=produce, name="jaxdl-prefetch", daemon=True)
    producer.start()
    try:
        while True:
            more, item = ready.get()
            if not more:
                break
            yield item
        if item is not None:
            raise item
    finally:
        abandoned.set()
        with contextlib.suppress(queue.Empty):  # makes room, so that the producer can see it
            while True:
                ready.get_nowait()
        if producer is not threading.current_thread():  # where the garbage collector may run this
            producer.join()
