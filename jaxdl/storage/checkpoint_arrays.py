"""A checkpoint's arrays, to and from Orbax. Each process handles only its own devices' shards."""

import contextlib
import dataclasses
import functools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, Sharding

from jaxdl._util import files, trees
from jaxdl._util.arrays import from_host
from jaxdl._util.types import Array, ArrayLike, Json, JsonObject
from jaxdl.parallel import processes

if TYPE_CHECKING:
    import orbax.checkpoint as ocp

# For `checksums`. An odd base detects every change of one word, and the powers of one that is 5
# modulo 8 take longest to repeat.
_BASE, _MODULUS = 0x9E3779B97F4A7C15, 1 << 64
_WORDS_AT_ONCE = 1 << 18
# A shard is read by decoding every chunk that it overlaps.
_CHUNK_BYTES = 16 << 20
# Orbax takes the local folder /gs/a for gs://a, and so on.
_TAKEN_FOR_BUCKETS = ("/gs/", "/s3/", "/az/", "/hf/")


@dataclasses.dataclass(frozen=True)
class Entry:
    """A stored array. Orbax confuses keys that hold a ".", so there it goes by its `number`."""

    number: int
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    checksum: int
    split: bool  # whether it was split over devices

    @classmethod
    def parse(cls, number: int, listed: JsonObject) -> "Entry":
        path, shape, dtype = listed["path"], tuple(listed["shape"]), listed["dtype"]
        if {type(path), type(dtype)} != {str} or any(type(n) is not int or n < 0 for n in shape):
            raise ValueError(f"array {number} has no valid path, shape or dtype")
        return cls(
            number, path, shape, jnp.dtype(dtype), listed["checksum"], bool(listed.get("split"))
        )


def as_stored(array: ArrayLike) -> Array:
    """An array that is split over devices stays there. Any other comes to the host."""
    if isinstance(array, jax.Array) and array.size and not array.is_fully_replicated:
        alone = jax.process_count() == 1 and isinstance(array.sharding, NamedSharding)
        if alone or not array.is_fully_addressable:
            return array
    return np.asarray(array, order="C")


def describe(arrays: Mapping[str, Array]) -> list[dict[str, Json]]:
    """What `Entry.parse` reads."""
    return [
        {
            "path": path,
            "dtype": str(array.dtype),
            "shape": list(array.shape),
            "checksum": checksum,
            "split": isinstance(array, jax.Array),
        }
        for (path, array), checksum in zip(
            arrays.items(), checksums([*arrays.values()]), strict=True
        )
    ]


def write(folder: files.Place, arrays: Mapping[str, Array], *, in_place: bool) -> None:
    """Makes "arrays" within `folder`. All processes must call it.

    Orbax needs files that can be locked, synced and renamed. Unless `in_place` says that these
    can, it writes to each process's own disk, and the files are copied from there.
    """
    import orbax.checkpoint as ocp  # takes seconds
    from etils import epath

    # Orbax refuses empty arrays.
    numbered = {f"a{n}": array for n, array in enumerate(arrays.values()) if array.size}
    chunks = dict.fromkeys(numbered, ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
    # A Checkpointer would commit by renaming a folder, and hang if one process failed.
    handler, target, is_first = _handler(), folder / "arrays", jax.process_index() == 0
    direct = _for_orbax(target) if in_place else None

    def write_shards() -> Path:
        local = direct or stack.enter_context(files.scratch())
        local.mkdir(exist_ok=True)
        with _os_errors(local):
            handler.save(epath.Path(local), args=ocp.args.PyTreeSave(numbered, chunks))
        if not direct and not is_first:
            files.copy(files.files_in(local), local, target)
        return local

    def join_shards(local: Path) -> None:
        of_others = [] if direct else files.files_in(target)
        files.copy(of_others, target, local)
        with _os_errors(local):
            handler.finalize(epath.Path(local))
        if not direct:
            files.copy(sorted({*files.files_in(local)} - {*of_others}), local, target)

    with contextlib.ExitStack() as stack:
        written: list[Path] = []
        processes.together(lambda: written.append(write_shards()))
        processes.together(lambda: join_shards(*written) if is_first else None)


@contextlib.contextmanager
def fetched(folder: files.Place) -> Iterator[Path]:
    """A folder with the same "arrays" that `read` can take: itself, or a copy on this machine."""
    if direct := _for_orbax(folder):
        yield direct
        return
    with files.scratch() as local:
        files.copy(files.files_in(folder / "arrays"), folder / "arrays", local / "arrays")
        yield local


def _for_orbax(folder: files.Place) -> Path | None:
    is_plain = isinstance(folder, Path) and not str(folder).startswith(_TAKEN_FOR_BUCKETS)
    return Path(str(folder)) if is_plain else None


@contextlib.contextmanager
def _os_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if failure := os_error(error, folder):
            raise failure from error
        raise


def read(
    folder: Path, entries: Sequence[Entry], shardings: Mapping[str, Sharding], version: int
) -> dict[str, Array]:
    """By path, and checked. Those that have a sharding go to the devices, and others to NumPy."""
    if version > 1:
        arrays = _restore(folder, entries, shardings)
        for entry, checksum in zip(entries, checksums([*arrays.values()]), strict=True):
            _check(entry, checksum)
        return arrays
    # Version 1 has an array in one chunk and under one CRC-32, so it passes through the host.
    arrays, rest = {}, [entry for entry in entries if entry.path not in shardings]
    for group in (rest, *([entry] for entry in entries if entry.path in shardings)):
        arrays |= _restore(folder, group, {})
        for entry in group:
            _check(entry, trees.checksum(np.asarray(arrays[entry.path])))
            if entry.path in shardings:
                arrays[entry.path] = from_host(
                    np.asarray(arrays[entry.path]), shardings[entry.path]
                )
    return arrays


def os_error(error: BaseException, folder: files.Place) -> OSError | None:
    """The system's error behind one of TensorStore's, which are all ValueErrors."""
    found = re.search(r"os_error_code='(\d+)'", str(error))
    return found and OSError(int(found[1]), os.strerror(int(found[1])), str(folder))


def _handler() -> "ocp.PyTreeCheckpointHandler":
    import orbax.checkpoint as ocp

    # By default the devices that hold the same shard would each cut out a copy of a part of it.
    on_devices = ocp.type_handlers.ArrayHandler(
        use_replica_parallel=False, enable_write_sharding_file=False
    )
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, ocp.type_handlers.NumpyHandler()), (jax.Array, on_devices)
    )
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry)


def _restore(
    folder: Path, entries: Sequence[Entry], shardings: Mapping[str, Sharding]
) -> dict[str, Array]:
    import orbax.checkpoint as ocp
    from etils import epath

    how = {
        f"a{entry.number}": ocp.ArrayRestoreArgs(sharding=shardings[entry.path])
        if entry.path in shardings
        else ocp.RestoreArgs(restore_type=np.ndarray)
        for entry in entries
        if math.prod(entry.shape)
    }
    args = ocp.args.PyTreeRestore(dict.fromkeys(how, 0), how, partial_restore=True)
    # A Checkpointer would wait for the other processes, and one may read alone.
    found = _handler().restore(epath.Path(folder / "arrays"), args=args) if how else {}
    arrays = {}
    for entry in entries:
        name = f"a{entry.number}"
        array = found[name] if name in how else np.empty(entry.shape, entry.dtype)
        array = array if isinstance(array, jax.Array) else np.asarray(array)
        if (array.shape, array.dtype) != (entry.shape, entry.dtype):
            raise ValueError(f"{entry.path!r} does not have the shape and dtype that were stored")
        arrays[entry.path] = array
    return arrays


def _check(entry: Entry, checksum: int) -> None:
    if checksum != entry.checksum:
        raise ValueError(f"{entry.path!r} does not have the checksum that was stored")


def checksums(arrays: Sequence[Array]) -> list[int]:
    """For each array the sum of `word[i] * _BASE ** i` modulo 2**64, over its words in C order.

    A word is an element's bits, or 32 of them if it has more. Since it is a sum, shards add up to
    the same however the array is split. If an array spans processes, all must call this.
    """
    sums = np.array([_own_sum(array) for array in arrays], np.uint64)
    shared = [n for n, a in enumerate(arrays) if not getattr(a, "is_fully_addressable", True)]
    if shared:  # in halves, since JAX would cut them to 32 bits
        parts = processes.gather(sums[shared].view(np.uint32), np.uint32)
        sums[shared] = np.ascontiguousarray(parts).view(np.uint64).sum(0)
    return sums.tolist()


def _own_sum(array: Array) -> int:
    if isinstance(array, np.ndarray):
        return _block_sum(array, array.shape, [0] * array.ndim)
    shards = (shard for shard in array.addressable_shards if shard.replica_id == 0)
    sums = (
        _block_sum(np.asarray(shard.data), array.shape, [part.start or 0 for part in shard.index])
        for shard in shards
    )
    return sum(sums) % _MODULUS


def _block_sum(block: np.ndarray, shape: tuple[int, ...], corner: Sequence[int]) -> int:
    """The terms of `block`, which begins at `corner` in an array of `shape`."""
    width = min(block.itemsize, 4)
    words = np.ascontiguousarray(block).reshape(-1).view(f"u{width}")
    per_element = block.itemsize // width
    strides = [math.prod(shape[axis + 1 :]) * per_element for axis in range(len(shape))]
    first = sum(start * stride for start, stride in zip(corner, strides, strict=True))
    return _weighted_sum(words.reshape(*block.shape, per_element), [*strides, 1], first)


def _weighted_sum(words: np.ndarray, strides: Sequence[int], first: int) -> int:
    """`_BASE ** i` is a product with a factor for each axis, so they are summed out in turn."""
    if words.size > _WORDS_AT_ONCE:
        axis = next(axis for axis, size in enumerate(words.shape) if size > 1)
        half = words.shape[axis] // 2
        head, tail = np.split(words, [half], axis)
        rest = _weighted_sum(tail, strides, first + half * strides[axis])
        return (_weighted_sum(head, strides, first) + rest) % _MODULUS
    for stride in reversed(strides):
        if (size := words.shape[-1]) == 1:
            words = words[..., 0]
        else:
            words = np.einsum("...i,i->...", words, _powers(size, stride), dtype=np.uint64)
    return int(words) * pow(_BASE, first, _MODULUS) % _MODULUS


@functools.lru_cache(maxsize=8)  # the parts of a large array all need the same
def _powers(count: int, stride: int) -> np.ndarray:
    factors = np.full(count, pow(_BASE, stride, _MODULUS), np.uint64)
    factors[:1] = 1
    return factors.cumprod()
