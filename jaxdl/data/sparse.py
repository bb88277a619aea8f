"""SciPy's sparse arrays, which are kept as CSR and made dense a batch at a time."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import jax
import numpy as np

from jaxdl._util import trees

if TYPE_CHECKING:
    from scipy.sparse import csr_array, sparray

T = TypeVar("T")
HostArray: TypeAlias = "np.ndarray | csr_array"

_ROWS_AT_ONCE = 1 << 14


def is_sparse(value: object) -> bool:
    """Without the import: a library that is not loaded has made no objects."""
    issparse = getattr(sys.modules.get("scipy.sparse"), "issparse", None)
    return issparse is not None and issparse(value)


def holds_sparse(tree: object) -> bool:
    return any(map(is_sparse, jax.tree.leaves(tree)))


def by_rows(array: "sparray", what: str) -> HostArray:
    """In a form from which rows can be taken."""
    if not what.startswith(("features", "labels", "batch")):
        raise TypeError(f"{what} is sparse, as only features and labels may be. Use .toarray().")
    if array.ndim > 2:
        raise ValueError(
            f"{what} is sparse with shape {array.shape}, but must be (rows, columns). Reshape it, "
            "and begin the network with a Reshape."
        )
    return array.tocsr() if array.ndim == 2 else array.toarray()


def dense(tree: T) -> T:
    return jax.tree.map(lambda leaf: leaf.toarray() if is_sparse(leaf) else leaf, tree)


def on_host(tree: T) -> T:
    """With NumPy's arrays for all but the sparse ones."""
    return jax.tree.map(lambda leaf: leaf if is_sparse(leaf) else np.asarray(leaf), tree)


def concatenate(arrays: Sequence[HostArray]) -> HostArray:
    """Sparse if any part is."""
    if not holds_sparse(arrays):
        return np.concatenate(arrays)
    scipy = sys.modules["scipy.sparse"]
    return scipy.vstack([a if is_sparse(a) else scipy.csr_array(a) for a in arrays], format="csr")


def checksum(array: "HostArray | jax.Array") -> int:
    """That of a sparse array depends on its values, and not on how they are stored."""
    if isinstance(array, np.ndarray | jax.Array):
        return trees.checksum(np.asarray(array))
    sums = list(array.shape)
    for first in range(0, array.shape[0], _ROWS_AT_ONCE):
        part = array[first : first + _ROWS_AT_ONCE].copy()
        part.sum_duplicates()
        part.eliminate_zeros()
        places = (index.astype(np.int64) for index in (part.indptr, part.indices))
        sums += map(trees.checksum, (*places, part.data))
    return trees.checksum(np.array(sums, np.int64))
