"""One state, split over a mesh, stepped under `jit`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxdl._util import paths
from jaxdl._util.arrays import on_key_data
from jaxdl._util.meshes import SMALLEST_SPLIT
from jaxdl._util.text import listing
from jaxdl._util.types import Array, Key, PyTree
from jaxdl._util.warning import warn
from jaxdl.data.dataset import MultiDataSet
from jaxdl.layers.base import Params, State
from jaxdl.network import shapes
from jaxdl.parallel.partitioning import mesh_sharding, put
from jaxdl.training.placement.base import (
    CompiledStep,
    SharedPlacement,
    Storable,
    copied,
    with_extras,
)
from jaxdl.training.step import Observer, PureStep, StepInfo, TrainState
from jaxdl.training.weight_average import Variables

T = TypeVar("T")

_TOLERATED_UNSPLIT = 0.05  # of the params' values


class OnMesh(SharedPlacement):
    """`ts` is a `TrainState` of arrays that span the mesh. The step sees the global batch."""

    def __init__(self, pure: PureStep) -> None:
        self._split = pure.strategy.partitioning()
        super().__init__(pure, self._split.group)
        mesh = self._split.mesh
        # Each process feeds one block of rows to each of its devices. The mesh may order the
        # devices differently from the processes, so the step sorts the blocks by `_block_order`.
        self._fed = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        if self.processes == 1:
            self._fed = self._split.rows
        own = [d for d in mesh.devices.flat if d.process_index == jax.process_index()]
        self._own_blocks = NamedSharding(Mesh(np.array(own), "blocks"), PartitionSpec("blocks"))
        self._block_order = np.argsort([d.process_index for d in mesh.devices.flat], kind="stable")

    def init(
        self, key: jax.Array, batch: object, params: Params | None, state: State | None
    ) -> TrainState:
        self._check_same_start(key, params)
        key = on_key_data(jax.device_get)(key)
        with self._split.active():
            template = self._template_for(batch, params, state)
            self._warn_of_unsplit(template.variables[0])
            shardings, given = self._shardings(template), (params, state)
            given = put(given, self._split.shardings(given, template.variables[0]), copy=True)
            start = jax.jit(
                self._start(batch),
                donate_argnums=(1, 2),
                out_shardings=shardings,
                compiler_options=self._split.compiler_options,
            )
            return start(put(key, self._split.whole), *given)

    def _start(self, batch: object) -> Callable[[Key, Params | None, State | None], TrainState]:
        pure = self.pure
        sample = pure.sample(batch, self._global_rows(batch))

        def start(key: jax.Array, params: Params | None, state: State | None) -> TrainState:
            first = pure.starting_point(key, sample, params, state)
            return pure.start(*first, sample)

        return start

    def _global_rows(self, batch: object) -> int:
        return len(self._padded(batch)) * self.processes

    def _template_for(
        self, batch: object, params: Params | None = None, state: State | None = None
    ) -> TrainState:
        key = jax.eval_shape(lambda: jax.random.key(0))
        return jax.eval_shape(self._start(batch), key, *_unplaced((params, state)))

    def _shardings(self, ts: TrainState) -> TrainState:
        return self._split.shardings(ts, ts.variables[0])

    def _warn_of_unsplit(self, params: Params) -> None:
        leaves = paths.flatten(params)
        unsplit = {
            path: leaves[path]
            for path, sharding in paths.flatten(self._split.shardings(params, params)).items()
            if sharding.is_fully_replicated and leaves[path].size >= SMALLEST_SPLIT
            if not any(paths.matches(path, glob) for glob, _ in self._split.rules)
        }
        share = sum(a.size for a in unsplit.values()) / sum(a.size for a in leaves.values())
        if share > _TOLERATED_UNSPLIT and (count := self._split.mesh.size) > 1:
            warn(
                f"Every device holds all of {listing(f'{p} {a.shape}' for p, a in unsplit.items())}"
                f", since no axis divides by {count}. Make one a multiple of {count}, or accept "
                "this with a rule of P()."
            )

    def _jitted(self, ts: TrainState, observers: tuple[Observer, ...]) -> jax.stages.Wrapped:
        pure, rows, order = self.pure, self._split.rows, self._block_order

        def in_order(array: jax.Array) -> jax.Array:
            if (np.diff(order) < 0).any():
                array = array.reshape(len(order), -1, *array.shape[1:])[order].reshape(array.shape)
            return jax.lax.with_sharding_constraint(array, rows)

        def train_step(
            ts: TrainState, batch: MultiDataSet, extra: PyTree
        ) -> tuple[TrainState, StepInfo]:
            return pure.step(ts, jax.tree.map(in_order, batch), None, observers, extra)

        shardings = self._shardings(ts)
        return jax.jit(
            train_step,
            donate_argnums=0,
            in_shardings=(shardings, self._fed, None),
            out_shardings=(shardings, self._split.whole),
            compiler_options=self._split.compiler_options,
        )

    def _compile(self, observers: tuple[Observer, ...]) -> CompiledStep[TrainState]:
        by_shapes: dict[tuple[tuple[int, ...], ...], jax.stages.Wrapped] = {}

        def step(ts: TrainState, batch: MultiDataSet, extra: PyTree) -> tuple[TrainState, StepInfo]:
            sizes = tuple(leaf.shape for leaf in jax.tree.leaves(ts))
            if sizes not in by_shapes:
                by_shapes[sizes] = self._jitted(ts, observers)
            with self._split.active():
                return by_shapes[sizes](ts, batch, jax.tree.map(self._on_mesh, extra))

        return step

    def _on_mesh(self, leaf: jax.Array) -> jax.Array:
        own = mesh_sharding(leaf)
        return leaf if own and own.mesh == self._split.mesh else put(leaf, self._split.whole)

    def _divided(self, batch: MultiDataSet) -> MultiDataSet:
        return jax.tree.map(self._feed, batch)

    def placer(self, ts: TrainState) -> Callable[[MultiDataSet], MultiDataSet]:
        return self._divided

    def _feed(self, rows: Array) -> jax.Array:
        if self.processes == 1:
            return jax.device_put(rows, self._fed)
        shape = (len(rows) * self.processes, *rows.shape[1:])
        blocks = [shard.data for shard in jax.device_put(rows, self._own_blocks).addressable_shards]
        return jax.make_array_from_single_device_arrays(shape, self._fed, blocks)

    def lower(self, batch: MultiDataSet, observers: Sequence[Observer] = ()) -> jax.stages.Lowered:
        """The step for batches of these shapes, with no array made."""
        with self._split.active():
            template = self._template_for(batch)
            return self._jitted(template, tuple(observers)).lower(
                template, shapes.abstract(batch, self._global_rows(batch)), None
            )

    def variables(
        self, ts: TrainState, *, borrow: bool = False, averaged: bool = True
    ) -> Variables:
        with self._split.active():
            variables = (ts if averaged else ts.without_average()).variables
            return variables if borrow else copied(variables)

    def opt_state(self, ts: TrainState, *, borrow: bool = False) -> optax.OptState:
        with self._split.active():
            return ts.replica.opt_state if borrow else copied(ts.replica.opt_state)

    def with_extra(self, ts: TrainState, name: str, value: np.ndarray) -> TrainState:
        return with_extras(ts, {name: put(value, self._split.whole)})

    def finite(self, ts: TrainState) -> dict[str, bool]:
        with self._split.active():
            return super().finite(ts)

    def template(self, ts: TrainState) -> TrainState:
        return _unplaced(ts)

    def to_storage(self, ts: TrainState) -> Storable:
        return Storable(ts, ts.variables)

    def shardings_to_read(
        self,
        template: TrainState,
        stored: Mapping[str, jax.ShapeDtypeStruct],
        split: Collection[str],
    ) -> dict[str, Sharding]:
        params = template.variables[0]
        wanted = {*paths.flatten(template), *split}
        # Of the other arrays only copies of params, and not the history's long rows of numbers.
        sizes = {path: leaf.shape for path, leaf in paths.flatten(params).items()}
        chosen = {
            path: leaf
            for path, leaf in stored.items()
            if path in wanted or any(sizes.get(end) == leaf.shape for end in paths.endings(path))
        }
        return self._split.shardings(chosen, params)

    def make_room(self, ts: TrainState) -> None:
        """There may be no room for two states."""
        for leaf in jax.tree.leaves(ts):
            leaf.delete()

    def from_storage(self, stored: TrainState, template: TrainState) -> TrainState:
        with self._split.active():
            return put(stored, self._shardings(template))


def _unplaced(tree: T) -> T:
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(np.shape(a), jax.typeof(a).dtype), tree)
