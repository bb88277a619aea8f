"""ThresholdSharing: the strategy that trains with `threshold_sharing`."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxdl._util import paths, sparse_rows
from jaxdl.parallel import exchange, messages, sharing
from jaxdl.parallel.strategy import (
    Outcome,
    Replica,
    Strategy,
    Task,
    byte_count,
    mean_of,
    spread,
)
from jaxdl.parallel.thresholds import Quantile

_MAX_RESCALING = 4  # so Adam's step is at most twice as long where the workers agree


@dataclasses.dataclass(frozen=True, kw_only=True)
class ThresholdSharing(Strategy, sharing.SharingOptions):
    """Each device runs its own optimiser, and they share packed signs of their updates.

    It takes the options of `threshold_sharing`, and these:

    Attributes:
      lookahead: take each gradient at the params plus the worker's share of its unsent update.
      rescale_adam: a worker's Adam divides by the size of its own gradient, whose noise is that of
        1/K of the batch, so the mean of K workers' steps is up to sqrt(K) times too short. This
        divides its second moment by K, at most 4. By default it is on with `Quantile` only.
      log_seconds: the least time between the lines that `fit` gives the "jaxdl" logger at INFO.

    The loss and batch norm's statistics are those of the global batch. Sparse embeddings' rows are
    exchanged exactly.
    """

    lookahead: bool = True
    rescale_adam: bool | None = None
    log_seconds: float = 10.0

    per_device = ("opt_state", "memory")

    def __post_init__(self) -> None:
        Strategy.__post_init__(self)
        sharing.SharingOptions.__post_init__(self)

    def init(self, params: Any, touched: Mapping[str, jax.ShapeDtypeStruct]) -> Any:
        dense = sparse_rows.without(params, touched)
        if not dense:
            raise ValueError("Only sparse embeddings are trained, so use AllReduce: it sends rows.")
        return sharing.init(self, dense)

    def step(
        self, replica: Replica, task: Task, axis_name: Hashable | None
    ) -> tuple[Replica, Outcome]:
        dense, tables = sparse_rows.split(replica.params, task.tables)
        ahead = sharing.lookahead(dense, replica.memory) if self.lookahead else dense
        found = task.gradients(paths.merge(ahead, tables), replica.state)
        own, rows = sparse_rows.split(found.grads, task.tables)
        found = dataclasses.replace(found, grads=paths.merge(own, mean_of(rows, axis_name)))

        before = replica.opt_state
        calmer = _calmed(before, lax.axis_size(axis_name)) if self._rescales else before
        updates, opt_state = task.updates(found, calmer, replica.params)
        own, row_updates = sparse_rows.split(updates, task.tables)
        shared, memory = sharing.update(self, axis_name, own, replica.memory)
        if self._rescales:
            # The true moment is the one to keep. It waits for the exchange, so that XLA can
            # overwrite the old one, which the update reads, without a copy.
            failed, true = (
                memory.figures.non_finite > 0,
                task.updates(found, before, replica.params)[1],
            )
            opt_state = _with_adam_moments(
                lambda _, old, new: jnp.where(failed, old, new), opt_state, before, true
            )

        updates = paths.merge(shared, row_updates)
        new = Replica(task.apply(replica.params, updates), found.state, opt_state, memory)
        sent = memory.figures.bytes_sent + jnp.float32(byte_count(rows))
        return new, Outcome(found, updates, sent, memory.figures)

    @property
    def _rescales(self) -> bool:
        by_default = self.codec is None and isinstance(self.algorithm, Quantile)
        return by_default if self.rescale_adam is None else self.rescale_adam

    def regroup(self, stacked: Replica, count: int, fresh: Replica) -> Replica:
        """The pending update is split evenly, so that what it will add to the params is kept."""
        old = stacked.memory
        if len(old.residual) == count:
            return stacked
        share = np.full(count, 1 / count if self.average else 1, np.float32)
        pending = np.tensordot(old.share, old.residual, 1)
        residual = np.tile(pending / share.sum(), (count, 1))
        memory = spread(old, count)._replace(residual=residual, share=share)
        return dataclasses.replace(
            stacked, opt_state=spread(stacked.opt_state, count), memory=memory
        )

    def logger(self) -> Callable[[int, Mapping[str, float]], None]:
        last = -math.inf

        def log(step: int, figures: Mapping[str, float]) -> None:
            nonlocal last
            if (now := time.monotonic()) - last >= self.log_seconds:
                logging.getLogger("jaxdl").info("step %d: %s", step, self.describe(figures))
                last = now

        return log

    def describe(self, figures: Mapping[str, float]) -> str:
        """A log line for one step's figures."""
        parts = [f"{figures['bytes_sent']:,.0f} bytes"]
        threshold = figures.get("threshold")
        if threshold is not None:
            code = int(figures["format"])
            kind = "dense" if code == exchange.DENSE else messages.FORMATS[code]
            parts += [kind, f"threshold {threshold:.3g}", f"density {figures['density']:.3g}"]
        parts += [
            f"{name} {value:.3g}" + (f" ({value / threshold:.3g}x)" if threshold else "")
            for name, value in figures.items()
            if name.startswith("residual_") and name != "residual_norm"
        ]
        return ", ".join(parts)


def _calmed(opt_state: Any, workers: int) -> Any:
    """Rescales through the moment and not the update, which would scale weight decay too."""
    return _with_adam_moments(lambda nu: nu / min(workers, _MAX_RESCALING), opt_state)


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
