"""ThresholdSharing: the strategy that trains with `threshold_sharing`."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxdl._util import paths, sparse_rows
from jaxdl.parallel import messages, rounds, sharing, thresholds
from jaxdl.parallel.rounds import Round
from jaxdl.parallel.sharing import SharingState
from jaxdl.parallel.strategy import (
    Gradients,
    Outcome,
    Replica,
    Strategy,
    Task,
    byte_count,
    mean_of,
    spread,
)
from jaxdl.parallel.thresholds import Clipping, Quantile

_MAX_RESCALING = 4  # so Adam's step is at most twice as long where the workers agree
_MAX_RESCALING_IN_ROUNDS = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class ThresholdSharing(Strategy, sharing.SharingOptions):
    """Each device runs its own optimiser, and they share packed signs of their updates.

    It takes the options of `threshold_sharing`, and these:

    Attributes:
      lookahead: take each gradient at the params plus the worker's share of its unsent update.
      rescale_adam: a worker's Adam divides by the size of its own gradient, whose noise is that of
        1/K of the batch, so the mean of K workers' steps is up to sqrt(K) times too short. This
        divides its second moment by K, at most 4. With `every` it divides by 2K - 1, at most 16,
        since the steps of a round partly undo each other. By default it is on with `Quantile` only.
      log_seconds: the least time between the lines that `fit` gives the "jaxdl" logger at INFO.

    The loss and batch norm's statistics are those of the global batch. Sparse embeddings' rows are
    exchanged exactly.

    With `every` above 1 nothing crosses between exchanges, so the loss and batch norm are each
    device's own. The run ends with an exchange. The rows of sparse embeddings are averaged at each
    exchange, and batch norm's running statistics whenever the variables are read.
    """

    lookahead: bool = True
    rescale_adam: bool | None = None
    log_seconds: float = 10.0

    def __post_init__(self) -> None:
        Strategy.__post_init__(self)
        sharing.SharingOptions.__post_init__(self)

    @property
    def synchronous(self) -> bool:
        return self.every == 1

    @property
    def per_device(self) -> tuple[str, ...]:
        return super().per_device or ("opt_state", "memory")

    @property
    def period(self) -> int:
        return self.every

    @property
    def update_rule(self) -> str:
        return super().update_rule + " with every=" * (not self.synchronous)

    @property
    def other_causes(self) -> tuple[str, ...]:
        own = {
            "threshold= gave NaN or a negative number": thresholds.is_own(self.threshold),
            "residual= gave NaN": not isinstance(self.residual, Clipping | None),
            "codec= gave NaN": self.codec is not None,
        }
        return tuple(cause for cause, is_possible in own.items() if is_possible)

    def init(
        self, params: optax.Params, touched: Mapping[str, jax.ShapeDtypeStruct]
    ) -> SharingState | Round:
        dense = sparse_rows.without(params, touched)
        if not dense:
            raise ValueError("Only sparse embeddings are trained, so use AllReduce: it sends rows.")
        shared = sharing.init(self, dense)
        return shared if self.synchronous else Round.first(self.every, touched, shared)

    def step(
        self, replica: Replica, task: Task, axis_name: Hashable | None
    ) -> tuple[Replica, Outcome]:
        step = self._step_together if self.synchronous else self._step_alone
        return step(replica, task, axis_name)

    def _step_together(
        self, replica: Replica, task: Task, axis_name: Hashable
    ) -> tuple[Replica, Outcome]:
        found = task.gradients(self._ahead(replica.params, replica.memory, task), replica.state)
        own, rows = sparse_rows.split(found.grads, task.tables)
        found = dataclasses.replace(found, grads=paths.merge(own, mean_of(rows, axis_name)))
        _, updates, opt_state, memory = self._share(
            task, found, replica.params, replica.opt_state, replica.memory, axis_name
        )
        new = Replica(task.apply(replica.params, updates), found.state, opt_state, memory)
        sent = memory.figures.bytes_sent + jnp.float32(byte_count(rows))
        return new, Outcome(found, updates, sent, memory.figures)

    def _step_alone(
        self, replica: Replica, task: Task, axis_name: Hashable
    ) -> tuple[Replica, Outcome]:
        """The dense params stay those that all share; the worker's own are `ahead` of them."""
        before = replica.memory
        ahead = self._ahead(replica.params, before.kept, task)
        found = task.gradients(ahead, replica.state, local=True)
        own, updates, opt_state, kept = self._share(
            task, found, ahead, replica.opt_state, before.kept, axis_name
        )
        # `worked` outlasts its round, to tell whose statistics `variables` should average.
        worked = before.worked & (before.kept.waiting > 0)
        memory = Round(worked, before.touched, kept).after(task, found)
        new = Replica(task.apply(replica.params, updates), found.state, opt_state, memory)

        due = (task.step + 1) % self.every == 0
        new, size = _with_the_rest_averaged(new, due, task.statistics, axis_name)
        memory = dataclasses.replace(memory.cleared(due), worked=memory.worked)
        sent = kept.figures.bytes_sent + due * jnp.float32(size)
        return dataclasses.replace(new, memory=memory), Outcome(found, own, sent, kept.figures)

    def _ahead(self, params: Any, shared: SharingState, task: Task) -> Any:
        dense, tables = sparse_rows.split(params, task.tables)
        return paths.merge(sharing.ahead(dense, shared, with_residual=self.lookahead), tables)

    def _share(
        self,
        task: Task,
        found: Gradients,
        params: optax.Params,
        before: optax.OptState,
        shared: SharingState,
        axis_name: Hashable,
    ) -> tuple[optax.Updates, optax.Updates, optax.OptState, SharingState]:
        """This worker's own updates, those to apply, and both new states."""
        calmer = self._calmed(before, lax.axis_size(axis_name)) if self._rescales else before
        own, opt_state = task.updates(found, calmer, params)
        dense, rows = sparse_rows.split(own, task.tables)
        dense, shared = sharing.update(self, axis_name, dense, shared)
        if self._rescales:
            # The true moment is the one to keep. It waits for the exchange, so that XLA can
            # overwrite the old one, which the update reads, without a copy.
            failed, true = shared.figures.non_finite > 0, task.updates(found, before, params)[1]
            opt_state = _with_adam_moments(
                lambda _, old, new: jnp.where(failed, old, new), opt_state, before, true
            )
        return own, paths.merge(dense, rows), opt_state, shared

    def _calmed(self, opt_state: optax.OptState, workers: int) -> optax.OptState:
        """Rescales through the moment and not the update, which would scale weight decay too."""
        in_rounds = min(2 * workers - 1, _MAX_RESCALING_IN_ROUNDS)
        divisor = min(workers, _MAX_RESCALING) if self.synchronous else in_rounds
        return _with_adam_moments(lambda nu: nu / divisor, opt_state)

    @property
    def _rescales(self) -> bool:
        by_default = self.codec is None and isinstance(self.algorithm, Quantile)
        return by_default if self.rescale_adam is None else self.rescale_adam

    def variables(self, replica: Replica, axis_name: Hashable | None) -> tuple[Any, Any]:
        ended = replica if self.synchronous else self._with_the_round_ended(replica, axis_name)
        return ended.params, ended.state

    def _with_the_round_ended(self, replica: Replica, axis_name: Hashable) -> Replica:
        memory = replica.memory
        dense, tables = sparse_rows.split(replica.params, memory.touched)
        dense, kept = sharing.flush(self, axis_name, dense, memory.kept)
        memory = dataclasses.replace(memory, kept=kept)
        replica = dataclasses.replace(replica, params=paths.merge(dense, tables), memory=memory)
        return _with_the_rest_averaged(replica, True, (), axis_name)[0]

    def regroup(self, stacked: Replica, count: int, fresh: Replica) -> Replica:
        """An open round ends early with its exchange, and the residuals are split evenly."""
        if self.synchronous:
            if len(stacked.memory.residual) == count:
                return stacked
            opt_state, memory = spread(stacked.opt_state, count), self._split(stacked.memory, count)
            return dataclasses.replace(stacked, opt_state=opt_state, memory=memory)
        if stacked.memory.fits(count, fresh.memory):
            return stacked
        end = jax.vmap(lambda each: self._with_the_round_ended(each, "all"), axis_name="all")
        ended = jax.device_get(jax.jit(end)(dataclasses.replace(stacked, opt_state=None)))
        memory = fresh.memory.blank(count, self._split(ended.memory.kept, count))
        params, state, opt_state = spread((ended.params, ended.state, stacked.opt_state), count)
        return Replica(params, state, opt_state, memory)

    def _split(self, old: SharingState, count: int) -> SharingState:
        """For `count` workers, whose residuals will add to the params what the old ones would."""
        if len(old.residual) == count:
            return old
        share = np.full(count, 1 / count if self.average else 1, np.float32)
        pending = np.tensordot(old.share, old.residual, 1)
        residual = np.tile(pending / share.sum(), (count, 1))
        return spread(old, count)._replace(residual=residual, share=share)

    def logger(self) -> Callable[[int, Mapping[str, float]], None]:
        last = -math.inf

        def log(step: int, figures: Mapping[str, float]) -> None:
            nonlocal last
            if figures["bytes_sent"] and (now := time.monotonic()) - last >= self.log_seconds:
                logging.getLogger("jaxdl").info("step %d: %s", step, self.describe(figures))
                last = now

        return log

    def describe(self, figures: Mapping[str, float]) -> str:
        """A log line for one step's figures."""
        parts = [f"{figures['bytes_sent']:,.0f} bytes"]
        threshold = figures.get("threshold")
        if threshold is not None:
            (kind,) = (name for name, code in messages.CODES.items() if code == figures["format"])
            parts += [kind, f"threshold {threshold:.3g}", f"density {figures['density']:.3g}"]
        parts += [
            f"{name} {value:.3g}" + (f" ({value / threshold:.3g}x)" if threshold else "")
            for name, value in figures.items()
            if name.startswith("residual_") and name != "residual_norm"
        ]
        return ", ".join(parts)


def _with_the_rest_averaged(
    replica: Replica, due: jax.Array | bool, left_out: Collection[str], axis_name: Hashable
) -> tuple[Replica, int]:
    """The tables and the state, for which messages have no room, and the bytes that they take."""
    dense, tables = sparse_rows.split(replica.params, replica.memory.touched)
    state, own = sparse_rows.split(replica.state, left_out)
    if not jax.tree.leaves((tables, state)):
        return replica, 0
    met = rounds.average(Replica(tables, state, None, replica.memory), due, False, axis_name)
    params, state = paths.merge(dense, met.replica.params), paths.merge(met.replica.state, own)
    return dataclasses.replace(replica, params=params, state=state), met.size


def _with_adam_moments(change: Callable[..., Any], *opt_states: Any) -> Any:
    """The first state, with `change` of all states' second moments. Sparse tables keep theirs."""

    def replace(first: Any, *others: Any) -> Any:
        if isinstance(first, sparse_rows.SplitState):
            return first._replace(
                dense=_with_adam_moments(change, *(s.dense for s in (first, *others)))
            )
        if isinstance(first, optax.ScaleByAdamState):
            return first._replace(nu=jax.tree.map(change, *(s.nu for s in (first, *others))))
        return first

    kinds = (sparse_rows.SplitState, optax.ScaleByAdamState)
    return jax.tree.map(replace, *opt_states, is_leaf=lambda node: isinstance(node, kinds))
