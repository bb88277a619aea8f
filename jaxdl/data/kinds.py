"""Tells apart what users pass as data: rows in memory, streams, iterables and functions."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol, runtime_checkable

from jaxdl._util.types import PyTree
from jaxdl.data.dataset import MultiDataSet, Seed, as_dataset
from jaxdl.data.naming import Naming

HOW_TO_BATCH = (
    "If the data gives single rows, batch it first: .batch(32) in Grain and Hugging Face's "
    "datasets, or DataLoader(dataset, batch_size=32) in PyTorch."
)


@runtime_checkable
class Stream(Protocol):
    """Data that is read batch by batch, and can shuffle, resume and be shared out by itself."""

    def read_batches(
        self, batch_size: int, *, seed: Seed = None, start: int = 0, share: tuple[int, int] = (0, 1)
    ) -> Iterator[MultiDataSet]:
        """One pass, in batches of at most `batch_size` rows.

        The order depends on `seed` alone (None: as stored). `start` skips that many batches.
        `share=(index, count)` gives one of `count` disjoint parts.
        """
        ...


class Restarting:
    """A function that returns an iterator, as a re-iterable."""

    def __init__(self, function: Callable[[], Iterable[object]]) -> None:
        self._function = function
        self._last: object = None

    def __iter__(self) -> Iterator[object]:
        batches = self._function()
        is_pair = isinstance(batches, tuple) and any(hasattr(part, "shape") for part in batches)
        if is_pair or not _is_iterable(batches):
            raise TypeError(
                "A function that is given as data must return an iterator of batches, got "
                f"{type(batches).__name__}. Have it yield them, or pass its result as the data."
            )
        if batches is self._last and isinstance(batches, Iterator):
            raise ValueError(
                "The function that is given as data returned the same iterator again, which can "
                "be read only once. Make the iterator inside the function."
            )
        self._last = batches
        return iter(batches)


def is_function(data: object) -> bool:
    return callable(data) and not isinstance(data, Iterable | Stream)


def is_source(data: object) -> bool:
    """Whether it gives batches, judged by its type. A list may also be one batch."""
    return isinstance(data, Stream) or is_function(data) or _is_iterable(data)


def is_array(data: object) -> bool:
    """Hugging Face's Dataset has a shape too."""
    return hasattr(data, "shape") and not hasattr(type(data), "with_format")


def _is_iterable(data: object) -> bool:
    is_one = is_array(data) or isinstance(data, MultiDataSet | Mapping | str)
    return isinstance(data, Iterable) and not is_one


def in_memory(data: object, naming: Naming) -> MultiDataSet | None:
    """`data` as a MultiDataSet; None if it is a source of batches."""
    if isinstance(data, MultiDataSet):
        return data
    if isinstance(data, tuple | list) and data:
        return None if _lists_batches(data, naming) else as_dataset(data)
    if is_source(data):
        return None
    if isinstance(data, Mapping) and not is_array(data):
        return naming(data)
    is_indexed = hasattr(data, "__getitem__") and not isinstance(data, Iterable)
    raise TypeError(
        "data must be a MultiDataSet, a pair (features, labels), a dict by name, an iterable of "
        f"batches or a function that returns one, got {type(data).__name__}. "
        + (HOW_TO_BATCH if is_indexed else "jaxdl.data.Vectorizer reads tables and files.")
    )


def _lists_batches(data: Sequence[PyTree], naming: Naming) -> bool:
    if all(isinstance(part, Mapping) and not is_array(part) for part in data):
        return naming.are_batches(data)
    nested = isinstance(data, list) and all(isinstance(part, tuple | list) for part in data)
    return nested or isinstance(data[0], MultiDataSet)
