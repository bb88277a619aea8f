"""ParameterAveraging: devices train alone, and average their params every few steps."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxdl._util import paths, sparse_rows
from jaxdl._util.masking import at_least_float32
from jaxdl._util.meshes import vary_like
from jaxdl._util.options import check_count
from jaxdl._util.types import AxisName, PyTree
from jaxdl.parallel import rounds
from jaxdl.parallel.rounds import Averaged, Round
from jaxdl.parallel.strategy import Outcome, Replica, Strategy, Task, spread


class _Outer(NamedTuple):
    """The dense params at the start of the round, and the outer optimiser's state."""

    start: optax.Params
    opt_state: optax.OptState


@dataclasses.dataclass(frozen=True)
class ParameterAveraging(Strategy):
    """Averages params and state every `frequency` steps, and once more at the end.

    Between averages nothing is communicated, so batch norm sees each device's own rows. The mean
    is unweighted, over the devices that had rows. Of a sparse embedding only the rows that some
    device touched are averaged.

    Attributes:
      average_optimizer_state: average the optimiser's moments too; with False each keeps its own.
      outer_optimizer: takes `params before the round - their average` for a gradient, and steps
        from the former. `optax.sgd(1.0)` is plain averaging, and with
        `optax.sgd(0.7, momentum=0.9, nesterov=True)` it is DiLoCo. Its schedules count rounds.
        Sparse tables and the state are averaged without it.
    """

    frequency: int = 5
    _: dataclasses.KW_ONLY
    average_optimizer_state: bool = True
    outer_optimizer: optax.GradientTransformation | None = None

    synchronous = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("frequency", self.frequency)
        outer = self.outer_optimizer
        if outer is not None and not (hasattr(outer, "init") and hasattr(outer, "update")):
            raise TypeError(
                "outer_optimizer must be one such as optax.sgd(0.7, momentum=0.9, nesterov=True), "
                f"got {outer!r}."
            )

    @property
    def period(self) -> int:
        return self.frequency

    @property
    def update_rule(self) -> str:
        return super().update_rule + " with outer_optimizer=" * (self.outer_optimizer is not None)

    @property
    def other_causes(self) -> tuple[str, ...]:
        return () if self.outer_optimizer is None else ("the outer_optimizer's rate is too high",)

    def init(self, params: optax.Params, touched: Mapping[str, jax.ShapeDtypeStruct]) -> Round:
        outer, dense = self.outer_optimizer, sparse_rows.without(params, touched)
        return Round.first(self.frequency, touched, outer and _first_outer(outer, dense))

    def step(self, replica: Replica, task: Task, axis_name: AxisName) -> tuple[Replica, Outcome]:
        found = task.gradients(replica.params, replica.state, local=True)
        updates, opt_state = task.updates(found, replica.opt_state, replica.params)
        memory = replica.memory.after(task, found)
        replica = Replica(task.apply(replica.params, updates), found.state, opt_state, memory)

        due = (task.step + 1) % self.frequency == 0
        met = self._average(replica, due, self.average_optimizer_state, axis_name)
        replica = dataclasses.replace(met.replica, memory=met.replica.memory.cleared(due))
        return replica, Outcome(found, updates, due * jnp.float32(met.size))

    def _average(
        self,
        replica: Replica,
        due: jax.Array | bool,
        with_opt_state: bool,
        axis_name: AxisName,
    ) -> Averaged:
        memory, outer = replica.memory, self.outer_optimizer
        if outer is None:
            return rounds.average(replica, due, with_opt_state, axis_name)
        met = rounds.average(replica, due, with_opt_state, axis_name, memory.kept.start)
        gradient, tables = sparse_rows.split(met.replica.params, memory.touched)
        own = sparse_rows.without(replica.params, memory.touched)
        dense, kept = lax.cond(
            met.happened,
            lambda: vary_like(_outer_step(outer, gradient, memory.kept), memory.worked),
            lambda: vary_like((own, memory.kept), memory.worked),
        )
        replica = dataclasses.replace(
            met.replica,
            params=paths.merge(dense, tables),
            memory=dataclasses.replace(memory, kept=kept),
        )
        return dataclasses.replace(met, replica=replica)

    def variables(self, replica: Replica, axis_name: AxisName) -> tuple[PyTree, PyTree]:
        averaged = self._average(replica, True, False, axis_name).replica
        return averaged.params, averaged.state

    def regroup(self, stacked: Replica, count: int, fresh: Replica) -> Replica:
        """On another number of devices or size of batch, the round ends early with its average."""
        if stacked.memory.fits(count, fresh.memory):
            return stacked

        def ended(replica: Replica) -> Replica:
            return self._average(replica, True, self.average_optimizer_state, "workers").replica

        new = spread(jax.vmap(ended, axis_name="workers")(stacked), count)
        return dataclasses.replace(new, memory=fresh.memory.blank(count, new.memory.kept))


def _first_outer(optimizer: optax.GradientTransformation, dense: optax.Params) -> _Outer:
    if not dense:
        raise ValueError(
            "Only sparse embeddings are trained, and they are averaged without the outer "
            "optimiser, whose momentum would move every row. Leave outer_optimizer= out."
        )
    first = _Outer(dense, optimizer.init(jax.tree.map(at_least_float32, dense)))
    try:
        jax.eval_shape(lambda: _outer_step(optimizer, dense, first))
    except (TypeError, AttributeError) as error:
        raise ValueError(
            "The outer_optimizer gets a gradient and the params as they are, and no loss. Use one "
            f"that needs no more, such as optax.sgd or optax.adam. It said: {error}"
        ) from error
    return first


def _outer_step(
    optimizer: optax.GradientTransformation, gradient: optax.Updates, before: _Outer
) -> tuple[optax.Params, _Outer]:
    start, gradient = jax.tree.map(at_least_float32, (before.start, gradient))
    updates, opt_state = optimizer.update(gradient, before.opt_state, start)
    params = optax.apply_updates(before.start, updates)
    return params, _Outer(params, opt_state)
