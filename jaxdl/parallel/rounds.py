"""Rounds, in which devices train alone: what is recorded during one, and the closing average."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import lax

from jaxdl._util import paths, sparse_rows
from jaxdl._util.meshes import vary_like
from jaxdl._util.sparse_rows import SplitState
from jaxdl._util.types import AxisName, PyTree, Shaped
from jaxdl.parallel.strategy import Gradients, Replica, Task, byte_count


@struct.dataclass
class Round:
    """A replica's `memory`.

    Attributes:
      worked: whether this device has had rows in the round.
      touched: each sparse table's ids, by step of the round; -1 where there are none.
      kept: what the strategy keeps from round to round.
    """

    worked: jax.Array
    touched: dict[str, jax.Array]
    kept: PyTree = None

    @classmethod
    def first(
        cls, steps: int, touched: Mapping[str, jax.ShapeDtypeStruct], kept: PyTree
    ) -> "Round":
        unused = {p: jnp.full((steps, *ids.shape), -1, jnp.int32) for p, ids in touched.items()}
        return cls(jnp.zeros((), bool), unused, kept)

    def after(self, task: Task, found: Gradients) -> "Round":
        def noted(path: str, touched: jax.Array) -> jax.Array:
            ids = paths.get(found.grads, path).ids
            if len(ids) > touched.shape[1]:
                raise ValueError(
                    f"This batch has {len(ids)} ids per device for {path!r}, but the first had "
                    f"{touched.shape[1]}. Under ParameterAveraging, and ThresholdSharing with "
                    "every=, the first batch must be the largest."
                )
            return touched.at[task.step % len(touched), : len(ids)].set(ids)

        touched = {path: noted(path, ids) for path, ids in self.touched.items()}
        return Round(self.worked | (task.rows > 0), touched, self.kept)

    def cleared(self, due: jax.Array) -> "Round":
        touched = {path: jnp.where(due, -1, ids) for path, ids in self.touched.items()}
        return Round(self.worked & ~due, touched, self.kept)

    def fits(self, count: int, fresh: "Round") -> bool:
        """Whether this stack can go on, on `count` devices with batches such as `fresh` is for."""
        return len(self.worked) == count and all(
            ids.shape[1:] == fresh.touched[path].shape for path, ids in self.touched.items()
        )

    def blank(self, count: int, kept: PyTree) -> "Round":
        """A stack of new rounds with the shapes of this one. `kept` is a stack already."""
        touched = {p: np.full((count, *ids.shape), -1, np.int32) for p, ids in self.touched.items()}
        return Round(np.zeros(count, bool), touched, kept)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class Averaged:
    """`happened` is whether it was due and a device had rows; `size` is an average's, in bytes."""

    replica: Replica
    happened: jax.Array
    size: int


def average(
    replica: Replica,
    due: jax.Array | bool,
    with_opt_state: bool,
    axis_name: AxisName,
    origin: optax.Params | None = None,
) -> Averaged:
    """If `due`, the mean over the devices that had rows. Of a table only touched rows travel.

    With `origin`, the dense params become the mean of `origin - params`. That is exactly 0 where
    no device has moved, whereas a mean of equal values can round.
    """
    touched, opt_state = replica.memory.touched, replica.opt_state
    dense, tables = sparse_rows.split(replica.params, touched)
    moments = opt_state if isinstance(opt_state, SplitState) else SplitState(opt_state, {})
    whole = dense, replica.state, moments.dense if with_opt_state else None
    # Each table, with the moments that have its shape.
    by_rows = {
        path: (paths.get(tables, path), moments.tables[path] if with_opt_state else None)
        for path in touched
    }

    def rows_at(ids: Mapping[str, jax.Array]) -> PyTree:
        return {path: sparse_rows.gather(by_rows[path], ids[path]) for path in touched}

    def union(path: str, ids: jax.Array) -> jax.Array:
        return sparse_rows.distinct(ids, len(by_rows[path][0]))

    def meet() -> PyTree:
        ids = {path: union(path, lax.all_gather(own, axis_name)) for path, own in touched.items()}
        sent = whole if origin is None else (optax.tree.sub(origin, whole[0]), *whole[1:])
        ((dense, state, moments), rows), any_worked = _mean_over_workers(
            (sent, rows_at(ids)), replica.memory.worked, axis_name
        )
        state = jax.tree.map(unless_agreed, state, replica.state)
        return ids, ((dense, state, moments), rows), any_worked

    def unless_agreed(mean: jax.Array, own: jax.Array) -> jax.Array:
        """A mean of equal values can round, and frozen layers' statistics must not move."""
        if not _is_float(own):
            return own
        return jnp.where(lax.pmax(own, axis_name) == lax.pmin(own, axis_name), own, mean)

    # Tables stay outside the branches, where XLA can update them in place.
    shapes = jax.eval_shape(meet)

    def wait() -> PyTree:
        ids = {
            path: jnp.full(shapes[0][path].shape, len(by_rows[path][0]), jnp.int32)
            for path in touched
        }
        rows = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes[1][1])
        return ids, (whole, rows), jnp.bool_(False)

    like = replica.memory.worked
    ids, ((dense, state, dense_moments), rows), happened = lax.cond(
        due, lambda: vary_like(meet(), like), lambda: vary_like(wait(), like)
    )
    table_moments = {}
    for path in touched:
        table, table_moments[path] = sparse_rows.scatter(
            by_rows[path], ids[path], rows[path], scalars=False
        )
        dense = paths.put(dense, path, table)
    if with_opt_state:
        opt_state = SplitState(dense_moments, table_moments) if touched else dense_moments
    floats = [leaf for leaf in jax.tree.leaves(shapes[1]) if _is_float(leaf)]
    averaged = Replica(dense, state, opt_state, replica.memory)
    return Averaged(averaged, happened, byte_count((floats, touched)))


def _is_float(leaf: Shaped) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact)


def _mean_over_workers(tree: PyTree, worked: jax.Array, axis_name: AxisName) -> PyTree:
    """Floats only; counters are the same everywhere. If no device worked, nothing changes."""
    leaves, structure = jax.tree.flatten(tree)
    own = [jnp.where(worked, leaf, 0) if _is_float(leaf) else None for leaf in leaves]
    sums, workers = lax.psum((own, worked.astype(jnp.float32)), axis_name)
    means = (
        leaf if total is None else jnp.where(workers > 0, total / workers, leaf).astype(leaf.dtype)
        for leaf, total in zip(leaves, sums, strict=True)
    )
    return jax.tree.unflatten(structure, means), workers > 0
