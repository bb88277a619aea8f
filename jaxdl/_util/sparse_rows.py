"""Some rows of a table, standing in for its params, gradient or update in a pytree."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from jaxdl._util import paths
from jaxdl._util.searching import searchsorted
from jaxdl._util.types import PyTree

T = TypeVar("T")


@struct.dataclass
class SparseRows:
    """`rows[i]` belongs to row `ids[i]` of a table of `size` rows.

    `ids` are sorted and distinct, then padded with `size`. Padding rows are zeros.
    """

    ids: jax.Array
    rows: jax.Array
    size: int = struct.field(pytree_node=False)

    @classmethod
    def of(cls, table: jax.Array, ids: jax.Array) -> "SparseRows":
        """The table's rows at `ids`, which `distinct` gave."""
        return cls(ids, gather(table, ids), table.shape[0])

    @classmethod
    def summed(cls, ids: jax.Array, rows: jax.Array, size: int) -> "SparseRows":
        """From a stack of several workers' `ids` and `rows`. Every device gets the same bits."""
        workers, unique = len(ids), distinct(ids, size)
        ids, rows = ids.ravel(), lax.collapse(rows, 0, 2)
        sums = lax.platform_dependent(
            cpu=lambda: jax.ops.segment_sum(rows, searchsorted(unique, ids), len(unique)),
            default=lambda: _summed_in_order(ids, rows, unique, workers),
        )
        return cls(unique, jnp.where((unique < size)[:, None], sums, 0), size)

    def added_to(self, table: jax.Array) -> jax.Array:
        return table.at[self.ids].add(self.rows.astype(table.dtype), mode="drop")


@dataclasses.dataclass(frozen=True, eq=False)
class _Hidden:
    value: jax.Array


@struct.dataclass
class TouchedRows:
    """A table among a step's params. The ids are no leaf, or a sum over params would add them."""

    rows: jax.Array
    _ids: _Hidden = struct.field(pytree_node=False)

    @classmethod
    def of(cls, ids: jax.Array, rows: jax.Array) -> "TouchedRows":
        return cls(rows, _Hidden(ids))

    @property
    def ids(self) -> jax.Array:
        return self._ids.value


class SplitState(NamedTuple):
    """An optimiser's state for the dense params, and one for each sparse table, by its path."""

    dense: PyTree
    tables: dict[str, PyTree]


def distinct(ids: jax.Array, size: int) -> jax.Array:
    """The sorted, distinct ids that lie in a table of `size` rows, padded with `size`."""
    ids = ids.ravel()
    inside = jnp.where((ids >= 0) & (ids < size), ids, size).astype(jnp.int32)
    count = min(ids.size, size)

    def by_sorting_twice(ids: jax.Array) -> jax.Array:
        """`jnp.unique` scatters, and takes a GPU three times as many kernels."""
        ordered = lax.sort(ids, is_stable=False)
        repeated = ordered == jnp.pad(ordered, (1, 0), constant_values=-1)[:-1]
        return lax.sort(jnp.where(repeated, size, ordered), is_stable=False)[:count]

    return lax.platform_dependent(
        inside,
        cpu=lambda ids: jnp.unique(ids, size=count, fill_value=size),
        default=by_sorting_twice,
    )


def _summed_in_order(ids: jax.Array, rows: jax.Array, unique: jax.Array, most: int) -> jax.Array:
    """The sum of the rows of each id in `unique`, which comes at `most` so many times.

    A GPU's scatter adds repeated indices in any order, so replicas would round differently and
    drift apart. Here equal ids are put side by side, and each row takes in the 1, 2, 4, ... next.
    """
    order = jnp.argsort(ids, stable=True)
    ids, rows = ids[order], rows[order]
    for doubling in range((most - 1).bit_length()):
        reach = 1 << doubling
        same = ids == jnp.pad(ids, (0, reach), constant_values=-1)[reach:]
        rows += jnp.where(same[:, None], jnp.pad(rows, ((0, reach), (0, 0)))[reach:], 0)
    return jnp.take(rows, searchsorted(ids, unique), axis=0, mode="clip")


def is_sparse(node: object) -> TypeGuard[SparseRows]:
    return isinstance(node, SparseRows)


def gather(tree: T, ids: jax.Array) -> T:
    """The rows at `ids` of each table in `tree`; zeros for padding. Scalars pass through."""

    def rows(leaf: jax.Array) -> jax.Array:
        return jnp.take(leaf, ids, axis=0, mode="fill", fill_value=0) if leaf.ndim else leaf

    return jax.tree.map(rows, tree)


def scatter(tree: T, ids: jax.Array, rows: T, *, scalars: bool = True) -> T:
    """The inverse of `gather`. With `scalars=False`, those of `tree` are kept."""

    def write(leaf: jax.Array, new: jax.Array) -> jax.Array:
        if leaf.ndim:
            return jnp.asarray(leaf).at[ids].set(new.astype(leaf.dtype), mode="drop")
        return new if scalars else leaf

    return jax.tree.map(write, tree, rows)


def split(
    tree: dict[str, PyTree], tables: Iterable[str]
) -> tuple[dict[str, PyTree], dict[str, PyTree]]:
    """Nested dicts as two: without the `tables`, and with them alone."""
    found: dict[str, PyTree] = {}
    for path in tables:
        found = paths.put(found, path, paths.get(tree, path))
    return without(tree, tables), found


def without(tree: dict[str, PyTree], tables: Iterable[str]) -> dict[str, PyTree]:
    for path in tables:
        tree = paths.drop(tree, path)
    return tree
