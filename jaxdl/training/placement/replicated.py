"""A whole copy of the state on each device, stepped under `pmap`."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxdl._util import masking, paths
from jaxdl._util.arrays import on_key_data
from jaxdl.data.dataset import MultiDataSet
from jaxdl.layers.base import Params, State
from jaxdl.parallel.replicas import AXIS, Replicas
from jaxdl.training.placement.base import CompiledStep, SharedPlacement, Storable, copied
from jaxdl.training.step import Observer, PureStep, StepInfo, TrainState


class Replicated(SharedPlacement):
    """`ts` is a `TrainState` whose leaves are stacks, with a row for each local device."""

    def __init__(self, pure: PureStep) -> None:
        self._strategy, self._replicas = pure.strategy, Replicas(pure.strategy.devices)
        super().__init__(pure, self._replicas)

    def init(
        self, key: jax.Array, batch: Any, params: Params | None, state: State | None
    ) -> TrainState:
        sample = self.pure.sample(batch, len(self._padded(batch)) // self.local_devices)
        start = self.pure.starting_point(key, sample, params, state)
        self._check_same_start(*start[:2])
        # The variables leave the first device before it gets its replica, and each device then
        # makes its own optimiser state around them.
        start = jax.tree.map(on_key_data(jax.device_get), start)
        key, params, state = self._replicas.replicate(start)

        def around(variables: tuple[Params, State], key: jax.Array) -> Any:
            ts = self.pure.start(key, *variables, sample)
            return (ts,)

        return self._replicas.map(around, donate=True)((params, state), key)[0]

    def _compile(self, observers: tuple[Observer, ...]) -> CompiledStep:
        pure, replicas = self.pure, self._replicas

        def train_step(ts: TrainState, batch: MultiDataSet) -> tuple[TrainState, StepInfo]:
            return pure.step(ts, batch, AXIS, observers)

        mapped = replicas.map(train_step, same=(False, pure.strategy.synchronous), donate=True)

        def step(ts: TrainState, batch: MultiDataSet) -> tuple[TrainState, StepInfo]:
            ts, info = mapped(ts, batch)
            return ts, info if pure.strategy.synchronous else _merge_local(info)

        return step

    def _divided(self, batch: MultiDataSet) -> MultiDataSet:
        return self._replicas.split(batch)

    def placer(self, ts: TrainState) -> Callable[[MultiDataSet], MultiDataSet]:
        return self._replicas.scatter

    def variables(self, ts: TrainState, *, borrow: bool = False) -> tuple[Params, State]:
        if ts.step.ndim == 0:  # from `pure_init`
            return copied(ts.variables)
        return self._replicas.first(self._joint_variables(ts))

    def _joint_variables(self, ts: TrainState) -> tuple[Params, State]:
        """Stacks of the variables that the replicas stand for together."""
        if self._strategy.synchronous:
            return ts.variables
        params, state = self._joined(ts.replica)
        return paths.merge(params, ts.frozen), state

    @functools.cached_property
    def _joined(self) -> Callable[..., tuple[Params, State]]:
        return self._replicas.map(functools.partial(self._strategy.variables, axis_name=AXIS))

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
        return Storable(_with_extras(state, extras), variables, per_device)

    def _own_extras(self, ts: TrainState) -> list[str]:
        """A device that trains alone also overflows alone."""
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
        return _with_extras(_with(shared, stacks), extras)


def _with(ts: TrainState, fields: Mapping[str, Any]) -> TrainState:
    return dataclasses.replace(ts, replica=dataclasses.replace(ts.replica, **fields))


def _with_extras(ts: TrainState, extras: dict[str, Any]) -> TrainState:
    return dataclasses.replace(ts, extras=ts.extras | extras)


@jax.jit
def _merge_local(info: StepInfo) -> StepInfo:
    """One report from those of this process's devices."""
    examples = info.examples.sum()
    loss = (info.loss * info.examples).sum() / jnp.maximum(examples, 1)
    first = jax.tree.map(lambda leaf: leaf[0], info)
    skipped = info.skipped
    if skipped is not None:
        skipped = masking.weighted_mean(skipped, (info.examples > 0).astype(skipped.dtype))
    return dataclasses.replace(first, loss=loss, examples=examples, skipped=skipped)
