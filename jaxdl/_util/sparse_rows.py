"""Some rows of a table, standing in for its params, gradient or update in a pytree."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from jaxdl._util import paths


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
        """From ids in any order; the rows of a repeated one add up."""
        unique = distinct(ids, size)
        sums = jax.ops.segment_sum(rows, jnp.searchsorted(unique, ids), len(unique))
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

    dense: Any
    tables: dict[str, Any]


def distinct(ids: jax.Array, size: int) -> jax.Array:
    """The sorted, distinct ids that lie in a table of `size` rows, padded with `size`."""
    ids = ids.ravel()
    inside = jnp.where((ids >= 0) & (ids < size), ids, size).astype(jnp.int32)
    return jnp.unique(inside, size=min(ids.size, size), fill_value=size)


def is_sparse(node: Any) -> bool:
    return isinstance(node, SparseRows)


def gather(tree: Any, ids: jax.Array) -> Any:
    """The rows at `ids` of each table in `tree`; zeros for padding. Scalars pass through."""

    def rows(leaf: jax.Array) -> jax.Array:
        return jnp.take(leaf, ids, axis=0, mode="fill", fill_value=0) if leaf.ndim else leaf

    return jax.tree.map(rows, tree)


def scatter(tree: Any, ids: jax.Array, rows: Any, *, scalars: bool = True) -> Any:
    """The inverse of `gather`. With `scalars=False`, those of `tree` are kept."""

    def write(leaf: jax.Array, new: jax.Array) -> jax.Array:
        if leaf.ndim:
            return jnp.asarray(leaf).at[ids].set(new.astype(leaf.dtype), mode="drop")
        return new if scalars else leaf

    return jax.tree.map(write, tree, rows)


def split(tree: dict[str, Any], tables: Iterable[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Nested dicts as two: without the `tables`, and with them alone."""
    found: dict[str, Any] = {}
    for path in tables:
        found = paths.put(found, path, paths.get(tree, path))
    return without(tree, tables), found


def without(tree: dict[str, Any], tables: Iterable[str]) -> dict[str, Any]:
    for path in tables:
        tree = paths.drop(tree, path)
    return tree
