"""What a strategy is, and the plainest one: averaging gradients."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax


@struct.dataclass
class Replica:
    """One device's copy of what training changes. `memory` is the strategy's own."""

    params: Any
    state: Any
    opt_state: Any
    memory: Any = None


@struct.dataclass
class Gradients:
    """`extra` is passed on untouched."""

    loss: jax.Array
    state: Any
    grads: Any
    extra: Any = None


@struct.dataclass
class Outcome:
    """What a step did, as pytrees like the params and as figures."""

    gradients: Gradients
    updates: Any
    bytes_sent: Any = 0
    sharing: Any = None


class Task(Protocol):
    """The model and optimiser, as a strategy sees them during one step."""

    @property
    def step(self) -> jax.Array:
        """How many steps came before this one."""
        ...

    def gradients(self, params: Any, state: Any, *, local: bool = False) -> Gradients:
        """This device's gradients, whose mean over the devices is the global batch's gradient.

        With `local`, those of this device's rows alone, which takes no communication.
        """
        ...

    def updates(self, gradients: Gradients, opt_state: Any, params: Any) -> tuple[Any, Any]:
        """The optimiser's updates and its new state."""
        ...

    def apply(self, params: Any, updates: Any) -> Any: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Strategy:
    """A training step as a pure function of one device's replica and an axis name.

    Attributes:
      devices: how many devices to use, or which. By default all, of all processes.
    """

    devices: int | Sequence[Any] | None = None

    # Whether the devices meet in every step, and so hold the same loss and params.
    synchronous: ClassVar[bool] = True

    def init(self, params: Any, task_shapes: Any) -> Any:
        """The `memory` of a new replica."""
        return None

    def step(
        self, replica: Replica, task: Task, axis_name: Hashable | None
    ) -> tuple[Replica, Outcome]:
        raise NotImplementedError

    def variables(self, replica: Replica, axis_name: Hashable | None) -> tuple[Any, Any]:
        """The `(params, state)` that the replicas stand for together."""
        return replica.params, replica.state


@dataclasses.dataclass(frozen=True)
class AllReduce(Strategy):
    """Averages the gradients in every step. The result does not depend on the device count."""

    def step(
        self, replica: Replica, task: Task, axis_name: Hashable | None
    ) -> tuple[Replica, Outcome]:
        found, sent = task.gradients(replica.params, replica.state), 0
        if axis_name is not None:
            sent = byte_count(found.grads)
            found = dataclasses.replace(found, grads=lax.pmean(found.grads, axis_name))
        updates, opt_state = task.updates(found, replica.opt_state, replica.params)
        new = Replica(task.apply(replica.params, updates), found.state, opt_state)
        return new, Outcome(found, updates, jnp.float32(sent))


def byte_count(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
