"""Some rows of a table, standing in for its params, gradient or update in a pytree."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct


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
        rows = table.at[ids].get(mode="fill", fill_value=0, indices_are_sorted=True)
        return cls(ids, rows, table.shape[0])

    @classmethod
    def summed(cls, ids: jax.Array, rows: jax.Array, size: int) -> "SparseRows":
        """From ids in any order; the rows of a repeated one add up."""
        unique = distinct(ids, size)
        sums = jax.ops.segment_sum(rows, jnp.searchsorted(unique, ids), len(unique))
        return cls(unique, jnp.where((unique < size)[:, None], sums, 0), size)

    def added_to(self, table: jax.Array) -> jax.Array:
        return table.at[self.ids].add(self.rows.astype(table.dtype), mode="drop")

    def written_to(self, table: jax.Array) -> jax.Array:
        return table.at[self.ids].set(self.rows.astype(table.dtype), mode="drop")


def distinct(ids: jax.Array, size: int) -> jax.Array:
    """The sorted, distinct ids that lie in a table of `size` rows, padded with `size`."""
    ids = ids.ravel()
    inside = jnp.where((ids >= 0) & (ids < size), ids, size).astype(jnp.int32)
    return jnp.unique(inside, size=min(ids.size, size), fill_value=size)


def is_sparse(node: Any) -> bool:
    return isinstance(node, SparseRows)
