"""TableStream: a table of any size as shuffled batches, in bounded memory."""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxdl._util.options import check_count
from jaxdl.data.dataset import MultiDataSet, Seed
from jaxdl.data.vectorizing.checksum import encoding_checksum
from jaxdl.data.vectorizing.groups import Learnt
from jaxdl.data.vectorizing.schema import Schema
from jaxdl.data.vectorizing.unseen import UnseenCounter

if TYPE_CHECKING:
    from jaxdl.data.reading.chunks import Block, Chunk

_BUFFER_BYTES = 64 << 20
_MOST_BUFFER_ROWS = 1 << 18
_OPEN_BLOCKS = 4  # read in turns, so that one large file or row group does not fill the buffer
_UNEVEN = 1.25  # the most that a share of whole blocks may be above the mean


class TableStream:
    """What `Vectorizer.stream` returns. `fit`, `predict` and `evaluate` take it as their data."""

    def __init__(
        self, blocks: Sequence["Block"], schema: Schema, learnt: Learnt, buffer_rows: int | None
    ) -> None:
        if buffer_rows is None:
            buffer_rows = min(max(_BUFFER_BYTES // schema.row_bytes(learnt), 1), _MOST_BUFFER_ROWS)
        check_count("buffer_rows", buffer_rows)
        self._blocks, self._schema, self._learnt = blocks, schema, learnt
        self._buffer_rows = int(buffer_rows)

    @functools.cached_property
    def encoding_checksum(self) -> str:
        """Differs between streams that would turn the same rows into different arrays."""
        return encoding_checksum(self._schema, self._learnt)

    def read_batches(
        self, batch_size: int, *, seed: Seed = None, start: int = 0, share: tuple[int, int] = (0, 1)
    ) -> Iterator[MultiDataSet]:
        """One pass. Only the last batch may have fewer than `batch_size` rows.

        Args:
          seed: decides the order; None keeps the rows as they are stored.
          start: batches to skip. Their rows are read but not encoded.
          share: (index, count), for one of `count` disjoint parts of about equal size.
        """
        if batch_size < 1 or start < 0 or not 0 <= share[0] < share[1]:
            raise ValueError(
                "batch_size must be positive, start not negative and share (index, count) with "
                f"0 <= index < count; got {batch_size}, {start} and {share}."
            )
        return _in_batches(self._buffers(seed, start * batch_size, share), batch_size)

    def _buffers(self, seed: Seed, skip: int, share: tuple[int, int]) -> Iterator[MultiDataSet]:
        blocks, stride = _own_blocks(self._blocks, share)
        readers = [_own_rows(block, stride) for block in blocks]
        if seed is None:
            entropy, chunks = [], itertools.chain.from_iterable(readers)
        else:
            entropy = [int(np.random.default_rng(seed).integers(2**63)), share[0]]
            order = np.random.default_rng(entropy).permutation(len(readers))
            chunks = _in_turns(readers[number] for number in order)  # type: ignore[assignment]

        seen = UnseenCounter()
        for number, held in enumerate(_in_buffers(chunks, self._buffer_rows), start=1):
            count = sum(map(len, held))
            if skip < count:
                # Each buffer has its own generator, so that a skipped one need not be shuffled.
                rows: slice | np.ndarray = slice(skip, None)
                if seed is not None:
                    rows = np.random.default_rng([*entropy, number]).permutation(count)[rows]
                yield _rows(self._schema.encode(self._learnt, held, seen), rows)
            skip = max(skip - count, 0)
        seen.warn(self._learnt)


def _own_blocks(
    blocks: Sequence["Block"], share: tuple[int, int]
) -> tuple[Sequence["Block"], tuple[int, int]]:
    """Whole blocks if they divide evenly; otherwise all of them, and every nth row of each."""
    index, count = share
    loads, own = [0] * count, []
    for number in sorted(range(len(blocks)), key=lambda number: -blocks[number].weight):
        lightest = loads.index(min(loads))
        loads[lightest] += blocks[number].weight
        own += [number] * (lightest == index)
    if max(loads) <= _UNEVEN * sum(loads) / count:
        return [blocks[number] for number in sorted(own)], (0, 1)
    return blocks, share


def _own_rows(block: "Block", stride: tuple[int, int]) -> Iterator["Chunk"]:
    index, count = stride
    for chunk in block.read():
        if count == 1:
            yield chunk
        elif len(positions := np.flatnonzero(chunk.rows % count == index)):
            yield chunk.take(positions)


def _in_turns(readers: Iterator[Iterator["Chunk"]]) -> Iterator["Chunk"]:
    turns = collections.deque(itertools.islice(readers, _OPEN_BLOCKS))
    while turns:
        reader = turns.popleft()
        chunk = next(reader, None)
        if chunk is None:
            turns.extend(itertools.islice(readers, 1))
        else:
            turns.append(reader)
            yield chunk


def _in_buffers(chunks: Iterable["Chunk"], size: int) -> Iterator[list["Chunk"]]:
    held: list[Chunk] = []
    room = size
    for chunk in chunks:
        start = 0
        while start < len(chunk):
            held.append(chunk.slice(start, start + room))
            start, room = start + len(held[-1]), room - len(held[-1])
            if not room:
                yield held
                held, room = [], size
    if held:
        yield held


def _in_batches(buffers: Iterable[MultiDataSet], size: int) -> Iterator[MultiDataSet]:
    held: list[MultiDataSet] = []
    room = size
    for buffer in buffers:
        arrays, structure = jax.tree.flatten(buffer)
        start, count = 0, len(buffer)
        while start < count:
            stop = min(start + room, count)
            # Copies, so that a batch does not keep its whole buffer alive.
            held.append(jax.tree.unflatten(structure, [a[start:stop].copy() for a in arrays]))
            start, room = stop, room - (stop - start)
            if not room:
                yield _joined(held)
                held, room = [], size
        del buffer, arrays  # before the next one is made
    if held:
        yield _joined(held)


def _rows(data: MultiDataSet, rows: slice | np.ndarray) -> MultiDataSet:
    return jax.tree.map(lambda array: array[rows], data)


def _joined(parts: list[MultiDataSet]) -> MultiDataSet:
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *a: np.concatenate(a), *parts)
