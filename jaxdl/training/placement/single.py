"""The state on one device, stepped at the least cost in Python and in buffers.

A small model's step takes tens of microseconds, and each new result adds several. So the device
gives back the loss alone, and the host works out the rest of the report where it can.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec, Sharding, make_single_device_sharding
from jax.tree_util import tree_leaves

from jaxdl._util import paths
from jaxdl._util.types import Array, PyTree, Scalar
from jaxdl.data.dataset import MultiDataSet, as_dataset
from jaxdl.layers.base import Params, State
from jaxdl.parallel.partitioning import mesh_sharding, shardings_like
from jaxdl.training.placement import base
from jaxdl.training.placement.base import (
    CompiledStep,
    LoopedSteps,
    Placed,
    Placement,
    RunState,
    Storable,
)
from jaxdl.training.placement.looping import is_worth_looping, looped
from jaxdl.training.placement.packing import Packed, pack, through, unpack
from jaxdl.training.placement.workspace import ReusingJit, Workspace, is_debugging
from jaxdl.training.step import Observer, PureStep, StepInfo, TrainState
from jaxdl.training.weight_average import Variables

_FIELDS = tuple(field.name for field in dataclasses.fields(MultiDataSet))
_fields_of = operator.attrgetter(*_FIELDS)
_ROW_MASK = _FIELDS.index("row_mask")
_ABSENT = (None,) * (len(_FIELDS) - 2)
_NO_BYTES = np.float32(0)


class Single(Placement[RunState]):
    """`ts` is a `Packed` state. Params that the user has sharded stay as they were given."""

    def __init__(self, pure: PureStep) -> None:
        super().__init__(pure)
        self.workspace = Workspace()
        self._usual = self._jitted((), counts_rows=pure.augment is not None)
        self._looped = looped(self._usual.plain)

    def init(
        self, key: jax.Array, batch: object, params: Params | None, state: State | None
    ) -> Packed:
        sample = self.pure.sample(batch)
        start = self.pure.starting_point(key, sample, params, state)
        begin = functools.partial(self.pure.start, sample=sample)
        ts = _packed(begin, start, start[1])
        ts.steps = np.int32(0)
        return ts

    def step(
        self,
        ts: RunState,
        batch: object,
        observers: Sequence[Observer] = (),
        extra: PyTree = None,
    ) -> tuple[RunState, StepInfo]:
        if not isinstance(ts, Packed):  # from `pure_init`, so it may hold the caller's own params
            ts = _packed(base.copied, (ts,), ts.variables[0])
        return super().step(ts, batch, observers, extra)

    def _jitted(self, observers: tuple[Observer, ...], counts_rows: bool) -> ReusingJit:
        pure = self.pure

        def train_step(
            ts: Packed, fields: tuple[PyTree, ...]
        ) -> tuple[Packed, jax.Array, Scalar | None, PyTree]:
            """After the batch's fields may come the `extra` of `Trainer.step`."""
            batch = MultiDataSet(**dict(zip(_FIELDS, fields, strict=False)))
            extra = fields[len(_FIELDS) :]
            new, info = through(lambda ts: pure.step(ts, batch, None, observers, *extra), ts)
            options = info.skipped, info.figures, info.sums
            return new, info.loss, info.examples if counts_rows else None, options

        return ReusingJit(train_step, self.workspace)

    def _compile(self, observers: tuple[Observer, ...]) -> CompiledStep[RunState]:
        pure, counting = self.pure, self._jitted(observers, True)
        usual = self._jitted(observers, pure.augment is not None) if observers else self._usual

        def step(ts: Any, batch: object, extra: PyTree) -> tuple[Packed, StepInfo]:
            fields = _fields(batch) if extra is None else (*_fields(batch), extra)
            mask = fields[_ROW_MASK]
            known = pure.augment is not None or mask is None or type(mask) is np.ndarray
            new, loss, examples, options = (usual if known else counting)(ts, fields)
            if examples is None:
                rows = len(tree_leaves(fields[0])[0]) if mask is None else np.count_nonzero(mask)
                examples = np.int32(rows)
            return new, _report(ts, new, 1, loss, examples, options)

        return step

    def placer(self, ts: RunState) -> Callable[[MultiDataSet], MultiDataSet]:
        on_mesh = next(filter(None, map(mesh_sharding, tree_leaves(ts))), None)
        device = next(iter(tree_leaves(ts)[0].devices()))
        whole = on_mesh and NamedSharding(on_mesh.mesh, PartitionSpec())
        target = whole or make_single_device_sharding(device)

        def put(array: Array) -> Array:
            if isinstance(array, jax.Array):
                return array if array.sharding == target else jax.device_put(array, target)
            # To name the device would commit the state to it, and compile the step a second time.
            with jax.default_device(device):
                return jax.device_put(array)

        def place(batch: MultiDataSet) -> MultiDataSet:
            mask = batch.row_mask  # the host counts its rows
            return jax.tree.map(lambda array: array if array is mask else put(array), batch)

        return place

    def can_loop(self, ts: RunState, batch: MultiDataSet) -> bool:
        if is_debugging() or any(map(mesh_sharding, tree_leaves(ts))):
            return False
        traced = self._usual.plain.trace(ts, _fields_of(batch))  # JAX keeps it for the step
        return is_worth_looping(traced, ts) and not self._usual.kept(ts, _fields_of(batch))

    def loop_over(self, stack: MultiDataSet) -> LoopedSteps:
        fields, loop = jax.device_put(_fields_of(stack)), self._looped
        mask, shape = stack.row_mask, tree_leaves(stack)[0].shape[:2]
        rows = (np.ones(shape, bool) if mask is None else mask).sum(1, np.int32)

        def steps(ts: Packed, start: int, stop: int) -> tuple[Packed, StepInfo, StepInfo]:
            span = np.array((start, stop), np.int32)
            new, last, (losses, examples, options) = loop(ts, fields, span)
            if examples is None:
                last[1], examples = rows[stop - 1], rows
            report = _report(ts, new, stop - start, *last)
            return new, report, StepInfo(losses, report.step, examples, None, None, *options)

        return steps

    def check_alive(self, ts: RunState) -> None:
        if not isinstance(ts, Packed):
            super().check_alive(ts)
        elif ts.steps is None:
            base.check_not_consumed(ts.buffers[-1])

    def variables(self, ts: RunState, *, borrow: bool = False, averaged: bool = True) -> Variables:
        return _copied_variables(ts, averaged)

    def opt_state(self, ts: RunState, *, borrow: bool = False) -> optax.OptState:
        is_packed = type(ts) is Packed and len(ts.buffers) < len(ts.layout.shapes)
        return unpack(ts).replica.opt_state if borrow and not is_packed else _copied_opt_state(ts)

    def with_extra(self, ts: RunState, name: str, value: np.ndarray) -> Packed:
        new, _ = through(lambda ts: (base.with_extras(ts, {name: jnp.array(value)}), None), ts)
        new.steps = ts.steps if isinstance(ts, Packed) else None
        return new

    def finite(self, ts: RunState) -> dict[str, bool]:
        return paths.flatten(jax.device_get(_all_finite(ts)))

    def template(self, ts: RunState) -> TrainState:
        if not any(map(mesh_sharding, tree_leaves(ts))):
            return jax.eval_shape(unpack, ts)
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=mesh_sharding(a)), unpack(ts)
        )

    def to_storage(self, ts: RunState) -> Storable:
        state = unpack(ts if any(map(mesh_sharding, tree_leaves(ts))) else jax.device_get(ts))
        return Storable(state, state.variables)

    def shardings_to_read(
        self,
        template: TrainState,
        stored: Mapping[str, jax.ShapeDtypeStruct],
        split: Collection[str],
    ) -> dict[str, Sharding]:
        leaves = paths.flatten(template).items()
        return {path: leaf.sharding for path, leaf in leaves if mesh_sharding(leaf)}

    def from_storage(self, stored: TrainState, template: TrainState) -> Packed:
        return _packed(base.copied, (stored,), template.variables[0])


def _packed(make: Callable[..., TrainState], arguments: Sequence[PyTree], params: Params) -> Packed:
    """`make(*arguments)` with buffers of its own, which a step may consume.

    Where `params` lie on a mesh, they and their moments keep their shardings.
    """
    sharded = {path: leaf for path, leaf in paths.flatten(params).items() if mesh_sharding(leaf)}
    if not sharded:
        return jax.jit(lambda *given: pack(make(*given)))(*arguments)
    whole = NamedSharding(next(iter(sharded.values())).sharding.mesh, PartitionSpec())
    shardings = shardings_like(jax.eval_shape(make, *arguments), sharded, lambda shape: whole)
    return pack(jax.jit(make, out_shardings=shardings)(*arguments), apart=True)


def _report(
    old: Packed,
    new: Packed,
    count: int,
    loss: jax.Array,
    examples: Array | np.integer,
    options: tuple[PyTree, ...],
) -> StepInfo:
    """It also moves the host's count of steps on to the new state."""
    new.steps = _steps(new) if old.steps is None else old.steps + count
    old.steps = None
    return StepInfo(loss, new.steps, examples, _NO_BYTES, None, *options)


def _fields(batch: object) -> tuple[PyTree, ...]:
    """A pair of arrays is checked once, when it is traced."""
    if type(batch) is tuple and len(batch) == 2 and all(map(_is_array, tree_leaves(batch))):
        return batch + _ABSENT
    return _fields_of(batch.on_devices if type(batch) is Placed else as_dataset(batch))


def _is_array(leaf: Any) -> bool:
    numeric = leaf.dtype.kind in "biuf" if type(leaf) is np.ndarray else isinstance(leaf, jax.Array)
    return numeric and leaf.ndim > 0


def _steps(ts: Packed) -> jax.Array | np.integer:
    steps = _read_steps(ts)
    return steps if isinstance(steps, jax.core.Tracer) else np.int32(steps)


@jax.jit
def _read_steps(ts: Packed) -> jax.Array:
    return unpack(ts).step


@functools.partial(jax.jit, static_argnums=1)
def _copied_variables(ts: RunState, averaged: bool) -> Variables:
    return base.copied((unpack(ts) if averaged else unpack(ts).without_average()).variables)


@jax.jit
def _copied_opt_state(ts: RunState) -> optax.OptState:
    return base.copied(unpack(ts).replica.opt_state)


@jax.jit
def _all_finite(ts: RunState) -> dict[str, PyTree]:
    return base.all_finite(unpack(ts))
