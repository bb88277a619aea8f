"""Sharded: the strategy for models that are too large for one device."""

import dataclasses
from collections.abc import Mapping

from jax.sharding import Mesh, PartitionSpec

from jaxdl._util.text import listing
from jaxdl._util.types import AxisName
from jaxdl.parallel import partitioning
from jaxdl.parallel.devices import DeviceGroup
from jaxdl.parallel.partitioning import BATCH_AXIS, Partitioning
from jaxdl.parallel.strategy import AllReduce, Outcome, Replica, Strategy, Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sharded(Strategy):
    """Splits the batch, and each large param with its optimiser state, over the devices.

    The compiler places the collectives. The result equals one device's up to rounding.

    Attributes:
      mesh: with automatic or explicit axes; the batch goes over its axis "data". By default all
        `devices` lie along that axis.
      rules: for tensor parallelism, globs of params' paths and how those are split, such as
        `{"*/mlp/dense_0/kernel": P(None, "model")}`. The first that matches counts. Other params
        of 4,096 values or more are split over all devices.
    """

    mesh: Mesh | None = None
    rules: Mapping[str, PartitionSpec] | None = dataclasses.field(default=None, hash=False)

    replicated = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mesh is not None:
            if not isinstance(self.mesh, Mesh):
                raise TypeError(f"mesh must be what jax.make_mesh gives, got {self.mesh!r}.")
            if self.devices is not None:
                raise ValueError("Give mesh= or devices=, not both: a mesh names its devices.")
            if BATCH_AXIS not in self.mesh.axis_names:
                raise ValueError(
                    f"The batch goes over the mesh's axis {BATCH_AXIS!r}, but its axes are: "
                    f"{listing(self.mesh.axis_names)}. Rename one, or add that axis with size 1."
                )
            if self.mesh.is_multi_process and self.mesh.devices.flat[0].process_index != 0:
                raise ValueError(
                    "The mesh's first device must belong to process 0, which writes the "
                    "statistics: JAX sends them there. jax.make_mesh gives such an order."
                )
        if not isinstance(self.rules, Mapping | None):
            raise TypeError(f"rules must be a dict of glob: PartitionSpec, got {self.rules!r}.")
        object.__setattr__(self, "rules", self.rules and dict(self.rules))
        axes = (BATCH_AXIS,) if self.mesh is None else self.mesh.axis_names
        partitioning.check_rules(tuple((self.rules or {}).items()), axes)

    @property
    def update_rule(self) -> str:
        return AllReduce().update_rule

    def partitioning(self, *, all_processes: bool = False) -> Partitioning:
        rules = tuple((self.rules or {}).items())
        if self.mesh is None:
            return Partitioning.over(DeviceGroup(self.devices).devices, rules=rules)
        return Partitioning(partitioning.automatic(self.mesh), rules)

    def step(self, replica: Replica, task: Task, axis_name: AxisName) -> tuple[Replica, Outcome]:
        new, outcome = AllReduce().step(replica, task, axis_name)
        # Only the compiler knows what is sent.
        return new, dataclasses.replace(outcome, bytes_sent=None)
