"""A whole copy of the state on each device, stepped under `pmap`."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Sharding

from jaxdl._util import masking, paths
from jaxdl._util.arrays import on_key_data
from jaxdl._util.types import PyTree
from jaxdl.data.dataset import MultiDataSet
from jaxdl.layers.base import Params, State
from jaxdl.parallel.replicas import AXIS, Replicas
from jaxdl.training.placement.base import (
    CompiledStep,
    SharedPlacement,
    Storable,
    copied,
    with_extras,
)
from jaxdl.training.placement.workspace import ReusingMap, Workspace
from jaxdl.training.step import Observer, PureStep, StepInfo, TrainState
from jaxdl.training.weight_average import Variables


class Replicated(SharedPlacement):
    """`ts` is a `TrainState` whose leaves are stacks, with a row for each local device."""

    def __init__(self, pure: PureStep) -> None:
        self._strategy, self._replicas = pure.strategy, Replicas(pure.strategy.devices)
        super().__init__(pure, self._replicas)
        self.workspace = Workspace()

    def init(
        self, key: jax.Array, batch: object, params: Params | None, state: State | None
    ) -> TrainState:
        sample = self.pure.sample(batch, len(self._padded(batch)) // len(self._replicas.local))
        start = self.pure.starting_point(key, sample, params, state)
        self._check_same_start(*start[:2])
        # The variables leave the first device before it gets its replica, and each device then
        # makes its own optimiser state around them.
        start = jax.tree.map(on_key_data(jax.device_get), start)
        key, params, state = self._replicas.replicate(start)

        def around(variables: tuple[Params, State], key: jax.Array) -> tuple[TrainState]:
            ts = self.pure.start(key, *variables, sample)
            return (ts,)

        return self._replicas.map(around, donate=True)((params, state), key)[0]

    def _compile(self, observers: tuple[Observer, ...]) -> CompiledStep[TrainState]:
        pure, replicas = self.pure, self._replicas

        def train_step(
            ts: TrainState, batch: MultiDataSet, extra: PyTree
        ) -> tuple[TrainState, StepInfo]:
            return pure.step(ts, batch, AXIS, observers, extra)

        same = False, pure.strategy.synchronous
        mapped = ReusingMap(train_step, replicas, self.workspace, in_axes=(0, 0, None), same=same)

        def step(ts: TrainState, batch: MultiDataSet, extra: PyTree) -> tuple[TrainState, StepInfo]:
            ts, info = mapped(ts, batch, extra)
            return ts, info if pure.strategy.synchronous else _merge_local(info)

        return step

    def _divided(self, batch: MultiDataSet) -> MultiDataSet:
        return self._replicas.split(batch)

    def placer(self, ts: TrainState) -> Callable[[MultiDataSet], MultiDataSet]:
        return self._replicas.scatter

    def variables(
        self, ts: TrainState, *, borrow: bool = False, averaged: bool = True
    ) -> Variables:
        ts = ts if averaged else ts.without_average()
        if ts.step.ndim == 0:  # from `pure_init`
            return copied(ts.variables)
        return self._replicas.first(self._joint_variables(ts))

    def _joint_variables(self, ts: TrainState) -> Variables:
        """Stacks of the variables that the replicas stand for together."""
        return ts.variables if self._strategy.synchronous else self._joined(ts)

    @functools.cached_property
    def _joined(self) -> Callable[[TrainState], Variables]:
        return self._replicas.map(functools.partial(self.pure.joint_variables, axis_name=AXIS))

    def opt_state(self, ts: TrainState, *, borrow: bool = False) -> optax.OptState:
        return (self._replicas.first if ts.step.ndim else copied)(ts.replica.opt_state)

    def with_extra(self, ts: TrainState, name: str, value: np.ndarray) -> TrainState:
        return with_extras(ts, {name: self._replicas.replicate(value)})

    def template(self, ts: TrainState) -> TrainState:
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), ts)

    def to_storage(self, ts: TrainState) -> Storable:
        replicas, own = self._replicas, self._strategy.per_device
        stacks = {name: replicas.to_global(getattr(ts.replica, name)) for name in own}
        state = _with(replicas.first_on_host(_with(ts, dict.fromkeys(own))), stacks)
        apart = "params" in own
        variables = replicas.first_on_host(self._joint_variables(ts)) if apart else state.variables
        extras = {name: replicas.to_global(ts.extras[name]) for name in self._own_extras(ts)}
        per_device = *self._per_device, *(f"extras/{name}" for name in extras)
        return Storable(with_extras(state, extras), variables, per_device)

    def _own_extras(self, ts: TrainState) -> list[str]:
        """Devices that train apart each have a loss scale of their own."""
        return [] if self._strategy.synchronous else [n for n in ts.extras if n == "loss_scale"]

    @property
    def _per_device(self) -> tuple[str, ...]:
        return tuple(f"replica/{name}" for name in self._strategy.per_device)

    def shardings_to_read(
        self,
        template: TrainState,
        stored: Mapping[str, jax.ShapeDtypeStruct],
        split: Collection[str],
    ) -> dict[str, Sharding]:
        """Each device reads its own row, unless the strategy must regroup them on the host."""
        count = len(self._replicas.devices)
        stacks = {
            path: (count, *leaf.shape)
            for path, leaf in paths.flatten(template).items()
            if set(self._per_device).intersection(paths.ancestors(path))
        }
        fit = all(path in stored and stored[path].shape == s for path, s in stacks.items())
        return dict.fromkeys(stacks, self._replicas.global_stack) if fit else {}

    def from_storage(self, stored: TrainState, template: TrainState) -> TrainState:
        replicas, strategy = self._replicas, self._strategy
        replica = strategy.regroup(stored.replica, len(replicas.devices), template.replica)
        stacks = {n: replicas.from_global(getattr(replica, n)) for n in strategy.per_device}
        # Each device takes over from an old one in turn, or all from a fresh start.
        extras = jax.tree.map(
            lambda leaf: replicas.from_global(np.resize(leaf, len(replicas.devices))),
            {name: stored.extras[name] for name in self._own_extras(stored)},
        )
        shared = replicas.replicate(_with(stored, dict.fromkeys(stacks)))
        return with_extras(_with(shared, stacks), extras)


def _with(ts: TrainState, fields: Mapping[str, PyTree]) -> TrainState:
    return dataclasses.replace(ts, replica=dataclasses.replace(ts.replica, **fields))


@jax.jit
def _merge_local(info: StepInfo) -> StepInfo:
    """One report from those of this process's devices."""
    counts = jnp.asarray(info.examples)
    examples = counts.sum()
    loss = (info.loss * counts).sum() / jnp.maximum(examples, 1)
    first = jax.tree.map(lambda leaf: leaf[0], info)
    skipped = info.skipped
    if skipped is not None:
        skipped = masking.weighted_mean(skipped, (counts > 0).astype(skipped.dtype))
    rows = counts.astype(jnp.float32)
    figures = {name: masking.weighted_mean(v, rows) for name, v in info.figures.items()}
    sums = jax.tree.map(lambda stack: stack.sum(0), info.sums)
    if info.sharing is not None:  # between exchanges each device counts its own
        sharing = dataclasses.replace(first.sharing, non_finite=info.sharing.non_finite.max())
        first = dataclasses.replace(first, sharing=sharing)
    return dataclasses.replace(
        first, loss=loss, examples=examples, skipped=skipped, figures=figures, sums=sums
    )
