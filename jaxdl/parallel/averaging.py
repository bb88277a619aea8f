"""ParameterAveraging: devices train alone, and meet every few steps."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from jaxdl._util import paths, sparse_rows
from jaxdl._util.meshes import vary_like
from jaxdl._util.sparse_rows import SplitState
from jaxdl.parallel.strategy import Outcome, Replica, Strategy, Task, byte_count, spread


@struct.dataclass
class _Round:
    """Since the last average: whether this device had rows, and each table's ids by step."""

    worked: Any
    touched: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class ParameterAveraging(Strategy):
    """Averages params and state every `frequency` steps, and once more at the end.

    Between averages nothing is communicated, so batch norm sees each device's own rows. The mean
    is unweighted, over the devices that had rows. Of a sparse embedding only the rows that some
    device touched are averaged.

    Attributes:
      average_optimizer_state: average the optimiser's moments too; with False each keeps its own.
    """

    frequency: int = 5
    _: dataclasses.KW_ONLY
    average_optimizer_state: bool = True

    synchronous = False
    per_device = ("params", "state", "opt_state", "memory")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.frequency, int | np.integer) or self.frequency < 1:
            raise ValueError(f"frequency must be a positive int, got {self.frequency!r}.")

    @property
    def period(self) -> int:
        return self.frequency

    def init(self, params: Any, touched: Mapping[str, jax.ShapeDtypeStruct]) -> Any:
        unused = {path: jnp.full((self.frequency, *ids.shape), -1) for path, ids in touched.items()}
        return _Round(jnp.zeros((), bool), jax.tree.map(jnp.int32, unused))

    def step(
        self, replica: Replica, task: Task, axis_name: Hashable | None
    ) -> tuple[Replica, Outcome]:
        found = task.gradients(replica.params, replica.state, local=True)
        updates, opt_state = task.updates(found, replica.opt_state, replica.params)
        slot = task.step % self.frequency
        touched = {
            path: _note(ids, slot, paths.get(found.grads, path).ids, path)
            for path, ids in replica.memory.touched.items()
        }
        memory = _Round(replica.memory.worked | (task.rows > 0), touched)
        replica = Replica(task.apply(replica.params, updates), found.state, opt_state, memory)

        due = slot == self.frequency - 1
        replica, sent = _average(replica, due, self.average_optimizer_state, axis_name)
        cleared = _Round(
            memory.worked & ~due, jax.tree.map(lambda i: jnp.where(due, -1, i), touched)
        )
        outcome = Outcome(found, updates, due * jnp.float32(sent))
        return dataclasses.replace(replica, memory=cleared), outcome

    def variables(self, replica: Replica, axis_name: Hashable | None) -> tuple[Any, Any]:
        averaged, _ = _average(replica, jnp.bool_(True), False, axis_name)
        return averaged.params, averaged.state

    def regroup(self, stacked: Replica, count: int, fresh: Replica) -> Replica:
        """On another number of devices or size of batch, the round ends early with its average."""
        wanted = jax.tree.map(lambda leaf: (count, *leaf.shape), fresh.memory)
        if jax.tree.map(np.shape, stacked.memory) == wanted:
            return stacked
        average = functools.partial(
            _average, due=True, with_opt_state=self.average_optimizer_state, axis_name="workers"
        )
        averaged = jax.vmap(lambda replica: average(replica)[0], axis_name="workers")(stacked)
        memory = _Round(
            np.zeros(count, bool),
            {
                path: np.full((count, *ids.shape), -1, np.int32)
                for path, ids in fresh.memory.touched.items()
            },
        )
        return dataclasses.replace(spread(averaged, count), memory=memory)


def _note(touched: jax.Array, slot: jax.Array, ids: jax.Array, path: str) -> jax.Array:
    if len(ids) > touched.shape[1]:
        raise ValueError(
            f"This batch has {len(ids)} ids per device for {path!r}, but the first had "
            f"{touched.shape[1]}. Under ParameterAveraging the first batch must be the largest."
        )
    return touched.at[slot, : len(ids)].set(ids)


def _average(
    replica: Replica, due: Any, with_opt_state: bool, axis_name: Hashable | None
) -> tuple[Replica, int]:
    """The replica, averaged if `due`, and the bytes that an average sends."""
    touched, opt_state = replica.memory.touched, replica.opt_state
    dense, tables = sparse_rows.split(replica.params, touched)
    moments = opt_state if isinstance(opt_state, SplitState) else SplitState(opt_state, {})
    whole = dense, replica.state, moments.dense if with_opt_state else None
    # Each table, with the moments that have its shape.
    by_rows = {
        path: (paths.get(tables, path), moments.tables[path] if with_opt_state else None)
        for path in touched
    }

    def rows_at(ids: Mapping[str, jax.Array]) -> Any:
        return {path: sparse_rows.gather(by_rows[path], ids[path]) for path in touched}

    def union(path: str, ids: jax.Array) -> jax.Array:
        return sparse_rows.distinct(ids, len(by_rows[path][0]))

    def average() -> Any:
        ids = {path: union(path, lax.all_gather(own, axis_name)) for path, own in touched.items()}
        (dense, state, moments), rows = _mean_over_workers(
            (whole, rows_at(ids)), replica.memory.worked, axis_name
        )
        return ids, ((dense, jax.tree.map(unless_agreed, state, replica.state), moments), rows)

    def unless_agreed(mean: jax.Array, own: jax.Array) -> jax.Array:
        """A mean of equal values can round, and frozen layers' statistics must not move."""
        if not _is_float(own):
            return own
        return jnp.where(lax.pmax(own, axis_name) == lax.pmin(own, axis_name), own, mean)

    # Tables stay outside the branches, where XLA can update them in place.
    shapes = jax.eval_shape(average)

    def wait() -> Any:
        ids = {
            path: jnp.full(shapes[0][path].shape, len(by_rows[path][0]), jnp.int32)
            for path in touched
        }
        rows = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes[1][1])
        return ids, (whole, rows)

    like = replica.memory.worked
    ids, ((dense, state, dense_moments), rows) = lax.cond(
        due, lambda: vary_like(average(), like), lambda: vary_like(wait(), like)
    )
    table_moments = dict(moments.tables)
    for path in touched:
        table, own = sparse_rows.scatter(by_rows[path], ids[path], rows[path], scalars=False)
        dense = paths.put(dense, path, table)
        table_moments[path] = own if with_opt_state else table_moments[path]
    if with_opt_state:
        opt_state = SplitState(dense_moments, table_moments) if touched else dense_moments
    floats = [leaf for leaf in jax.tree.leaves(shapes[1]) if _is_float(leaf)]
    return Replica(dense, state, opt_state, replica.memory), byte_count((floats, touched))


def _is_float(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact)


def _mean_over_workers(tree: Any, worked: jax.Array, axis_name: Hashable | None) -> Any:
    """Floats only; counters are the same everywhere. If no device worked, nothing changes."""
    leaves, structure = jax.tree.flatten(tree)
    own = [jnp.where(worked, leaf, 0) if _is_float(leaf) else None for leaf in leaves]
    sums, workers = lax.psum((own, worked.astype(jnp.float32)), axis_name)
    means = (
        leaf if total is None else jnp.where(workers > 0, total / workers, leaf).astype(leaf.dtype)
        for leaf, total in zip(leaves, sums, strict=True)
    )
    return jax.tree.unflatten(structure, means)
