"""Applies the optimiser: to dense params whole, and to the touched rows of sparse tables."""

import dataclasses
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdl._util import paths, sparse_rows
from jaxdl._util.sparse_rows import SparseRows, SplitState
from jaxdl._util.types import Array, PyTree, Scalar
from jaxdl.layers import Embedding
from jaxdl.layers.base import Params
from jaxdl.network.plan import Plan
from jaxdl.training import optimizers

T = TypeVar("T")

ACCUMULATING = (optax.MultiStepsState, optax.ApplyEvery)


@dataclasses.dataclass(frozen=True)
class Updater:
    """`tables` maps the path of each trained sparse table to the values that hold its ids."""

    dense: optax.GradientTransformationExtraArgs
    sparse: optax.GradientTransformationExtraArgs
    tables: dict[str, list[str]]

    @classmethod
    def of(
        cls,
        plan: Plan,
        optimizer: optax.GradientTransformation,
        sparse_optimizer: optax.GradientTransformation | None,
    ) -> "Updater":
        tables: dict[str, list[str]] = {}
        for step in plan.steps:
            if isinstance(step.layer, Embedding) and step.layer.sparse and not step.frozen_paths:
                tables.setdefault(f"{step.owner}/embedding", []).append(step.inputs[0])
        if sparse_optimizer is not None and not tables:
            raise ValueError(
                "sparse_optimizer= was given, but no Embedding(sparse=True) is trained."
            )
        dense, sparse = map(optimizers.adapted, (optimizer, sparse_optimizer or optimizer))
        for path in tables:
            if not _works_row_by_row(sparse, path):
                raise ValueError(
                    f"The sparse table {path!r} is updated a few rows at a time, but this "
                    "optimiser is not elementwise: it takes norms, factors its moments or gathers "
                    "several steps (as clip_by_global_norm, LAMB, LARS, Adafactor and MultiSteps "
                    "do). Give the table one that is, such as sparse_optimizer=optax.adam(1e-3)."
                )
        return cls(dense, sparse, tables)

    def split(self, params: Params) -> tuple[Params, Params]:
        """What the dense optimiser updates, and the sparse tables."""
        return sparse_rows.split(params, self.tables)

    def init(self, params: Params) -> optax.OptState:
        dense_params = sparse_rows.without(params, self.tables)
        dense = self.dense.init(dense_params)
        optimizers.check_steps(self.dense, dense, dense_params)
        own = {p: self.sparse.init(_alone(p, paths.get(params, p))) for p in self.tables}
        return SplitState(dense, own) if self.tables else dense

    def update(
        self,
        grads: Params,
        opt_state: optax.OptState,
        params: Params,
        loss: jax.Array,
        objective: optimizers.Objective,
        skip: jax.Array | None = None,
    ) -> tuple[Params, optax.OptState]:
        """`objective` takes the dense params. With `skip` true, nothing is to change."""
        dense_grads, dense_params = (sparse_rows.without(t, self.tables) for t in (grads, params))
        extra = optimizers.extra_arguments(loss, dense_grads, objective)
        before = opt_state.dense if self.tables else opt_state
        found = self.dense.update(dense_grads, before, dense_params, **extra)
        updates, dense = _unless_skipped(skip, found, before)
        if not self.tables:
            return updates, dense
        own = {}
        for path, state in opt_state.tables.items():
            table, gradient = paths.get(params, path), paths.get(grads, path)
            rows, own[path] = _update_rows(self.sparse, path, gradient, state, table, loss, skip)
            updates = paths.put(updates, path, rows)
        return updates, SplitState(dense, own)

    def damped(
        self,
        factor: jax.Array,
        updates: Params,
        params: Params,
        before: optax.OptState,
        after: optax.OptState,
    ) -> tuple[Params, optax.OptState]:
        """The updates and the new state for a step `factor` times as long."""

        def times(update: PyTree) -> PyTree:
            if sparse_rows.is_sparse(update):
                return dataclasses.replace(update, rows=times(update.rows))
            return update * factor.astype(update.dtype)

        scaled = jax.tree.map(times, updates, is_leaf=sparse_rows.is_sparse)
        if not optimizers.evaluates_apart(after):
            return scaled, after
        (dense, _), (dense_params, _) = self.split(updates), self.split(params)
        dense, after = optimizers.damped_apart(factor, dense, dense_params, before, after)
        return paths.merge(dense, self.split(scaled)[1]), after

    def apply(self, params: Params, updates: Params) -> Params:
        def add(update: jax.Array | SparseRows, param: jax.Array) -> jax.Array:
            if sparse_rows.is_sparse(update):
                return update.added_to(param)
            return optax.apply_updates(param, update)

        return jax.tree.map(add, updates, params, is_leaf=sparse_rows.is_sparse)


def _alone(path: str, value: Array) -> Params:
    """Under its own path, so that an optimiser's masks and labels still find it."""
    return paths.put({}, path, value)


def unless(condition: jax.Array | None, new: T, old: T) -> T:
    """`new`, or `old` if `condition` is given and true."""
    if condition is None:
        return new
    return jax.tree.map(lambda a, b: jnp.where(condition, b, a), new, old)


def _unless_skipped(
    skip: jax.Array | None, found: tuple[Params, T], old_state: T
) -> tuple[Params, T]:
    """`found` is the updates and the new state."""
    if skip is None:
        return found
    return unless(skip, found, (optax.tree.zeros_like(found[0]), old_state))


def _update_rows(
    optimizer: optax.GradientTransformationExtraArgs,
    path: str,
    gradient: SparseRows,
    state: optax.OptState,
    table: jax.Array,
    loss: Scalar,
    skip: jax.Array | None = None,
) -> tuple[SparseRows, optax.OptState]:
    rows, before = sparse_rows.gather((_alone(path, table), state), gradient.ids)
    found = optimizer.update(_alone(path, gradient.rows), before, rows, value=loss)
    updates, moments = _unless_skipped(skip, found, before)
    real = jnp.where((gradient.ids < gradient.size)[:, None], paths.get(updates, path), 0)
    return dataclasses.replace(gradient, rows=real), sparse_rows.scatter(
        state, gradient.ids, moments
    )


def _works_row_by_row(optimizer: optax.GradientTransformationExtraArgs, path: str) -> bool:
    """Tries it on a small table: two rows must move the same with and without the others."""
    rng = np.random.default_rng(0)
    table = rng.standard_normal((130, 131), np.float32)  # large enough for Adafactor to factor
    scales = np.array([1e-3, 1e3, 1, 1e3], np.float32)[:, None, None]
    grads = scales * rng.standard_normal((4, *table.shape), np.float32)
    grads[:, :2] *= 10.0 ** rng.integers(-2, 1, (4, 2, 1))
    try:
        state = jax.eval_shape(optimizer.init, _alone(path, table))
    except optimizers.UnsupportedOptimizer:
        raise
    except ValueError as error:
        raise ValueError(
            f"The optimiser cannot start on the sparse table {path!r} alone. Give it masks and "
            f"labels as functions of the params, not as trees. It said: {error}"
        ) from error
    if name := optimizers.whole_model_name(state):
        raise ValueError(
            f"The sparse table {path!r} is updated a few rows at a time, which {name} cannot do. "
            "Give the table another optimiser, such as sparse_optimizer=optax.adam(1e-3)."
        )
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, ACCUMULATING))
    if any(isinstance(node, ACCUMULATING) or node.shape not in ((), table.shape) for node in nodes):
        return False

    def updates(count: int) -> jax.Array:
        def step(state: optax.OptState, rows: Array) -> tuple[optax.OptState, jax.Array]:
            gradient = SparseRows(jnp.arange(count), jnp.asarray(rows[:count]), len(table))
            found, state = _update_rows(optimizer, path, gradient, state, jnp.asarray(table), 1.0)
            return state, found.rows[:2]

        return jax.lax.scan(step, optimizer.init(_alone(path, jnp.asarray(table))), grads)[1]

    with jax.ensure_compile_time_eval():
        few, all_rows = jax.jit(lambda: (updates(2), updates(len(table))))()
    return np.allclose(few, all_rows, rtol=1e-4, atol=0)
