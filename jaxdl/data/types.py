"""What users may pass as data. `kinds.py` tells these apart."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from jaxdl._util.types import PyTree
from jaxdl.data.dataset import MultiDataSet
from jaxdl.data.kinds import Stream
from jaxdl.data.matching import GroupLike

# What a network reads: an array, a list by position, a dict by name, or a MultiDataSet.
Inputs: TypeAlias = MultiDataSet | GroupLike
# Some rows: also `(inputs, labels)`, or a dict by the names of a network's inputs and outputs.
Batch: TypeAlias = MultiDataSet | Sequence[PyTree] | Mapping[str, PyTree]
# All the rows as one batch, or a source of batches.
Data: TypeAlias = Batch | Stream | Iterable[object] | Callable[[], Iterable[object]]
