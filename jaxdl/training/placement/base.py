"""What every placement does."""

import abc
import collections
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Sharding

from jaxdl._util import paths, trees
from jaxdl._util.types import PyTree
from jaxdl.data.dataset import MultiDataSet, as_dataset
from jaxdl.layers.base import Params, State
from jaxdl.parallel import processes
from jaxdl.parallel.devices import STEPS_IN_FLIGHT, DeviceGroup
from jaxdl.training import microbatches
from jaxdl.training.optimizers import states_of
from jaxdl.training.placement.packing import Packed
from jaxdl.training.step import Observer, PureStep, StepInfo, TrainState
from jaxdl.training.updater import ACCUMULATING
from jaxdl.training.weight_average import Variables

# A run's state, in whichever form its placement keeps it. It is called `ts` throughout.
RunState = TrainState | Packed
S = TypeVar("S", bound=RunState)
T = TypeVar("T")

# From `(ts, batch, extra)`. Each placement has a form of its own for the batch.
CompiledStep = Callable[[S, Any, PyTree], tuple[S, StepInfo]]
# From `(ts, start, stop)`: the new state, the last step's report, and a report whose figures are
# stacks, with each step's value at the index of its batch.
LoopedSteps = Callable[[Any, int, int], tuple[RunState, StepInfo, StepInfo]]


@dataclasses.dataclass(frozen=True, slots=True)
class Placed:
    """A batch, and what a placement's `placer` made of it. `step` takes it for the batch."""

    batch: MultiDataSet
    on_devices: MultiDataSet


@dataclasses.dataclass(frozen=True)
class Storable:
    """A run's state as checkpoints keep it, whatever the placement.

    A leaf is a NumPy array that all processes have alike, or a `jax.Array` that may span them.

    Attributes:
      state: with one copy of what the devices share.
      variables: `(params, state)`; the same objects as in `state`, where they are equal.
      per_device: the paths in `state` under which leaves are stacks, with a row for each device.
    """

    state: TrainState
    variables: tuple[Params, State]
    per_device: tuple[str, ...] = ()


class Placement(abc.ABC, Generic[S]):
    """Owns a run's state: its form on the devices, its compiled step, and its way to storage.

    Only a placement looks inside the `ts` that it made.

    Attributes:
      process, processes: this process's index among those that share the run, and their number.
      row_multiple: the rows that this process feeds are padded to a multiple of it.
      has_begun_a_run: whether its Trainer has made a state, and not only been handed one.
    """

    process, processes, row_multiple = 0, 1, 1
    has_begun_a_run = False

    def __init__(self, pure: PureStep) -> None:
        self.pure = pure
        self._compiled: dict[tuple[int, ...], CompiledStep[S]] = {}

    @abc.abstractmethod
    def init(self, key: jax.Array, batch: object, params: Params | None, state: State | None) -> S:
        """The state before the first step. It shares no buffer with `params` or `state`."""

    def step(
        self, ts: S, batch: object, observers: Sequence[Observer] = (), extra: PyTree = None
    ) -> tuple[S, StepInfo]:
        """Consumes `ts`. Each set of observers has a compiled variant of its own."""
        variant = tuple(map(id, observers)) if observers else ()
        if variant not in self._compiled:
            self._compiled[variant] = self._compile(tuple(observers))
        return self._compiled[variant](ts, batch, extra)

    @abc.abstractmethod
    def _compile(self, observers: tuple[Observer, ...]) -> CompiledStep[S]: ...

    @abc.abstractmethod
    def placer(self, ts: S) -> Callable[[MultiDataSet], MultiDataSet]:
        """A function, for any thread, that starts to move a batch to where steps on `ts` read it.

        Its rows must be padded already. An array that is there already is not copied.
        """

    def can_loop(self, ts: S, batch: MultiDataSet) -> bool:
        """Whether steps on batches like this one are better taken by `loop_over`."""
        return False

    def loop_over(self, stack: MultiDataSet) -> LoopedSteps:
        """A function that steps through a part of `stack`, whose arrays are (steps, rows, ...)."""
        raise NotImplementedError

    @abc.abstractmethod
    def variables(self, ts: S, *, borrow: bool = False, averaged: bool = True) -> Variables:
        """Copies of `(params, state)`. With `borrow` they need only last until the next step."""

    @abc.abstractmethod
    def opt_state(self, ts: S, *, borrow: bool = False) -> optax.OptState:
        """The same for the optimiser's state; the first device's, where each has its own."""

    @abc.abstractmethod
    def with_extra(self, ts: S, name: str, value: np.ndarray) -> S:
        """Consumes `ts`, and gives it with that entry in its `extras`."""

    def check_alive(self, ts: S) -> None:
        if not isinstance(ts, TrainState):
            raise TypeError(
                f"Expected the state that Trainer.init() gave, got {type(ts).__name__}."
            )
        check_not_consumed(ts.step)

    def finite(self, ts: S) -> dict[str, bool]:
        """By path, whether each array of the params that are trained and of the state is finite."""
        return paths.flatten(jax.device_get(all_finite(ts)))

    def accumulates(self, ts: S) -> bool:
        """Whether the optimiser gathers several steps' gradients into one update."""
        return any(states_of(self.template(ts).replica.opt_state, ACCUMULATING))

    @abc.abstractmethod
    def template(self, ts: S) -> TrainState:
        """The `ShapeDtypeStruct`s of the state, without a leading axis for devices."""

    @abc.abstractmethod
    def to_storage(self, ts: S) -> Storable:
        """It may share buffers with `ts`, so store it before the next step."""

    def shardings_to_read(
        self,
        template: TrainState,
        stored: Mapping[str, jax.ShapeDtypeStruct],
        split: Collection[str],
    ) -> dict[str, Sharding]:
        """Those of the `stored` arrays that should be read straight to the devices, and how.

        The state's arrays go by their paths in it. Others, such as a listener's copy of the params,
        may have any path. `split` names those that were split over devices when they were saved.
        What is not named in the result is read into NumPy.
        """
        return {}

    def make_room(self, ts: S) -> None:
        """Called with a state that is about to be replaced by one from storage."""

    @abc.abstractmethod
    def from_storage(self, stored: TrainState, template: TrainState) -> S:
        """The inverse of `to_storage(ts).state`, for arrays read as `shardings_to_read` said."""


class SharedPlacement(Placement[TrainState]):
    """What the placements over several devices have in common."""

    def __init__(self, pure: PureStep, group: DeviceGroup) -> None:
        super().__init__(pure)
        self.process, self.processes = group.process, group.processes
        self.row_multiple = len(group.local) * pure.microbatches
        self._in_flight: collections.deque[jax.Array] = collections.deque()

    def step(
        self,
        ts: TrainState,
        batch: object,
        observers: Sequence[Observer] = (),
        extra: PyTree = None,
    ) -> tuple[TrainState, StepInfo]:
        divided = (
            batch.on_devices if isinstance(batch, Placed) else self._divided(self._padded(batch))
        )
        ts, info = super().step(ts, divided, observers, extra)
        self._in_flight.append(info.loss)
        if len(self._in_flight) > STEPS_IN_FLIGHT:
            self._in_flight.popleft().block_until_ready()
        return ts, info

    @abc.abstractmethod
    def _divided(self, batch: MultiDataSet) -> MultiDataSet:
        """This process's rows as the compiled step takes them."""

    def _padded(self, batch: object) -> MultiDataSet:
        return microbatches.padded(as_dataset(batch), self.row_multiple)

    def _check_same_start(self, key: jax.Array, params: Params | None) -> None:
        """Compares a corner of each array, other than those that span the processes already."""
        if self.processes > 1:
            leaves = jax.tree.leaves((jax.random.key_data(key), params))
            own = [leaf for leaf in leaves if getattr(leaf, "is_fully_addressable", True)]
            corners = jax.device_get([leaf[(slice(8),) * leaf.ndim] for leaf in own])
            checksum = f"{sum(map(trees.checksum, corners)):x}"
            processes.check_same(
                checksum, "their starting checksums", "Give all the same seed and params."
            )


def check_not_consumed(leaf: object) -> None:
    if not isinstance(leaf, jax.core.Tracer) and getattr(leaf, "is_deleted", bool)():
        raise ValueError(
            "This state was consumed by an earlier step. Write ts, info = trainer.step(ts, batch)."
        )


def with_extras(ts: TrainState, extras: dict[str, PyTree]) -> TrainState:
    return dataclasses.replace(ts, extras=ts.extras | extras)


@jax.jit
def all_finite(ts: TrainState) -> dict[str, PyTree]:
    variables = {"params": ts.replica.params, "state": ts.replica.state}
    return jax.tree.map(lambda leaf: jnp.isfinite(leaf).all(), variables)


@jax.jit
def copied(tree: T) -> T:
    return jax.tree.map(jnp.copy, tree)
