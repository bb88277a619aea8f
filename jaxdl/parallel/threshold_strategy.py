"""ThresholdSharing: the strategy that trains with `threshold_sharing`."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdl import paths, sparse_rows
from jaxdl.parallel import exchange, messages, sharing
from jaxdl.parallel.strategy import Outcome, Replica, Strategy, Task, byte_count, mean_of, spread


@dataclasses.dataclass(frozen=True, kw_only=True)
class ThresholdSharing(Strategy, sharing.SharingOptions):
    """Each device runs its own optimiser, and they share packed signs of their updates.

    It takes the options of `threshold_sharing`, and these:

    Attributes:
      lookahead: take each gradient at the params plus the worker's share of its unsent update.
      log_seconds: the least time between the lines that `fit` gives the "jaxdl" logger at INFO.

    The loss and batch norm's statistics are those of the global batch. Sparse embeddings' rows are
    exchanged exactly.
    """

    lookahead: bool = True
    log_seconds: float = 10.0

    per_device = ("opt_state", "memory")

    def __post_init__(self) -> None:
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

        updates, opt_state = task.updates(found, replica.opt_state, replica.params)
        own, row_updates = sparse_rows.split(updates, task.tables)
        shared, memory = sharing.update(self, axis_name, own, replica.memory)
        updates = paths.merge(shared, row_updates)
        new = Replica(task.apply(replica.params, updates), found.state, opt_state, memory)
        sent = memory.figures.bytes_sent + jnp.float32(byte_count(rows))
        return new, Outcome(found, updates, sent, memory.figures)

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
