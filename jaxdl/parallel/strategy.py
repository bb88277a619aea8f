"""What a strategy is, and the plainest one: averaging gradients."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from jaxdl._util.meshes import all_gather
from jaxdl._util.sparse_rows import SparseRows, is_sparse
from jaxdl._util.types import AxisName, PyTree
from jaxdl.parallel.devices import DeviceGroup, Devices
from jaxdl.parallel.figures import SharingFigures
from jaxdl.parallel.partitioning import Partitioning

T = TypeVar("T")


@struct.dataclass
class Replica:
    """One device's copy of what training changes. `memory` is the strategy's own."""

    params: PyTree
    state: PyTree
    opt_state: PyTree
    memory: PyTree = None


@struct.dataclass
class Gradients:
    """`extra` is passed on untouched."""

    loss: jax.Array
    state: PyTree
    grads: PyTree
    extra: PyTree = None


@struct.dataclass
class Outcome:
    """What a step did, as pytrees like the params and as figures."""

    gradients: Gradients
    updates: PyTree
    bytes_sent: Any = 0
    sharing: SharingFigures | None = None


class Task(Protocol):
    """The model and optimiser, as a strategy sees them during one step."""

    @property
    def step(self) -> jax.Array:
        """How many steps came before this one."""
        ...

    @property
    def rows(self) -> jax.Array:
        """How many of this device's rows are not padding."""
        ...

    @property
    def tables(self) -> Collection[str]:
        """The paths of the params whose gradients and updates are `SparseRows`."""
        ...

    @property
    def statistics(self) -> Collection[str]:
        """The paths of the state that no step depends on, such as batch norm's running means."""
        ...

    def gradients(self, params: PyTree, state: PyTree, *, local: bool = False) -> Gradients:
        """This device's gradients, whose mean over the devices is the global batch's gradient.

        With `local`, those of this device's rows alone, which takes no communication.
        """
        ...

    def updates(
        self, gradients: Gradients, opt_state: PyTree, params: PyTree
    ) -> tuple[PyTree, PyTree]:
        """The optimiser's updates and its new state."""
        ...

    def apply(self, params: PyTree, updates: PyTree) -> PyTree: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Strategy:
    """A training step as a pure function of one device's replica and an axis name.

    Attributes:
      devices: how many devices to use, or which. By default all, of all processes.
      timeout: with several processes, `fit` ends this one if no work finishes in so many seconds.
    """

    devices: Devices = None
    timeout: float = 1800.0

    # Whether each device holds a whole replica, or else a part of the only one.
    replicated: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not self.timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, got {self.timeout}.")

    @property
    def synchronous(self) -> bool:
        """Whether the devices communicate in every step, and so hold the same loss and params."""
        return True

    @property
    def per_device(self) -> tuple[str, ...]:
        """The fields of a replica that may differ between devices."""
        return () if self.synchronous else ("params", "state", "opt_state", "memory")

    @property
    def period(self) -> int:
        """The steps from one communication to the next."""
        return 1

    @property
    def update_rule(self) -> str:
        """Strategies with the same rule can resume each other's checkpoints."""
        return type(self).__name__

    @property
    def other_causes(self) -> tuple[str, ...]:
        """What among its options could have made a run's numbers not finite."""
        return ()

    def partitioning(self, *, all_processes: bool = False) -> Partitioning:
        """How inference is spread: over this process's devices, unless the params span more."""
        group = DeviceGroup(self.devices)
        return Partitioning.over(
            group.devices if all_processes else group.local, splits_params=False
        )

    def logger(self) -> Callable[[int, Mapping[str, float]], None]:
        """What `fit` calls with each step's number and figures."""
        return lambda step, figures: None

    def init(self, params: PyTree, touched: Mapping[str, jax.ShapeDtypeStruct]) -> PyTree:
        """The `memory` of a new replica. `touched` has the shape of each sparse table's ids."""
        return None

    def step(self, replica: Replica, task: Task, axis_name: AxisName) -> tuple[Replica, Outcome]:
        raise NotImplementedError

    def variables(self, replica: Replica, axis_name: AxisName) -> tuple[PyTree, PyTree]:
        """The `(params, state)` that the replicas stand for together."""
        return replica.params, replica.state

    def regroup(self, stacked: Replica, count: int, fresh: Replica) -> Replica:
        """A stored replica, whose `per_device` fields are stacks, for `count` devices.

        `fresh` has the shapes of a new replica.
        """
        return stacked


@dataclasses.dataclass(frozen=True)
class AllReduce(Strategy):
    """Averages the gradients in every step. The result does not depend on the device count."""

    def step(self, replica: Replica, task: Task, axis_name: AxisName) -> tuple[Replica, Outcome]:
        found, sent = task.gradients(replica.params, replica.state), 0
        if axis_name is not None:
            sent = byte_count(found.grads)
            found = dataclasses.replace(found, grads=mean_of(found.grads, axis_name))
        updates, opt_state = task.updates(found, replica.opt_state, replica.params)
        new = Replica(task.apply(replica.params, updates), found.state, opt_state)
        return new, Outcome(found, updates, jnp.float32(sent))


def mean_of(grads: T, axis_name: AxisName) -> T:
    """The mean over the devices. Of a sparse table only the touched rows travel."""

    def mean(leaf: jax.Array | SparseRows) -> jax.Array | SparseRows:
        if not is_sparse(leaf):
            return lax.pmean(leaf, axis_name)
        ids, rows = all_gather((leaf.ids, leaf.rows), axis_name)
        return SparseRows.summed(ids, rows / lax.axis_size(axis_name), leaf.size)

    return jax.tree.map(mean, grads, is_leaf=is_sparse)


def spread(stacked: T, count: int) -> T:
    """A stack for `count` devices, each of which takes over from an old one in turn."""
    return jax.tree.map(lambda leaf: leaf[np.arange(count) % len(leaf)], stacked)


def byte_count(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
