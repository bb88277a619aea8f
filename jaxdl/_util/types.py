"""The types that recur throughout the package."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import jax
import numpy as np
from jax.typing import DTypeLike as DTypeLike
from numpy.typing import ArrayLike as ArrayLike  # nested lists too, which JAX's leaves out

# Any nesting of containers that JAX knows. Type checkers cannot express it, so use it for nothing
# else, and prefer a TypeVar where a function gives back the structure that it got.
PyTree: TypeAlias = Any
KeyPath: TypeAlias = tuple[Hashable, ...]  # the way to a leaf, from `jax.tree.leaves_with_path`

Array: TypeAlias = jax.Array | np.ndarray
# For a function that gives the kind of array that it got.
ArrayT = TypeVar("ArrayT", jax.Array, np.ndarray, Array)
Scalar: TypeAlias = Array | np.number | float  # an array has the shape ()
Mask: TypeAlias = Array | None  # boolean, False for padding; None stands for all True
Key: TypeAlias = jax.Array  # from `jax.random.key`
Shape: TypeAlias = tuple[int, ...]
AxisName: TypeAlias = Hashable | None  # of a `pmap`, `vmap` or `shard_map`; None outside one

# What `json.dumps` takes.
Json: TypeAlias = Mapping[str, "Json"] | Sequence["Json"] | str | float | None
# A document whose values differ by key, and are checked where they are read.
JsonObject: TypeAlias = dict[str, Any]


class Shaped(Protocol):
    """An array, or what stands for one in a trace, such as a `jax.ShapeDtypeStruct`."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...
