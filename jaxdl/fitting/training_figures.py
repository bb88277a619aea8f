"""An epoch's `train_metrics` and figures of the `loss_fn`, from the sums that its steps report."""

import collections
import math
from collections.abc import Mapping

import jax
import numpy as np

from jaxdl._util.types import PyTree
from jaxdl.fitting.run import Run
from jaxdl.parallel import processes
from jaxdl.parallel.devices import STEPS_IN_FLIGHT
from jaxdl.training import figures
from jaxdl.training.figures import StepSums


class TrainingFigures:
    """A listener, which hears of an epoch's end before the others. A ratio of the epoch's sums,
    such as its Dice score, is not the mean of the steps' ratios."""

    def __init__(self) -> None:
        self._waiting: collections.deque[tuple[StepSums, slice | None]] = collections.deque()
        self._totals: dict[str, np.ndarray] = {}  # by their paths in the sums
        self._latest: StepSums | None = None
        self._stored: dict[str, float] = {}  # the results, for an epoch that ends on a resume

    def on_fit_start(self, run: Run) -> None:
        pure = run.trainer.placement.pure
        self._tallies = pure.tallies(pure.sample(run.sample))

    def steps_until_needed(self, run: Run) -> float:
        return math.inf

    def on_step(self, run: Run) -> None:
        assert run.info is not None
        if run.info.sums:
            self._waiting.append(((run.call.each or run.info).sums, run.call.part))
            self._read(keep=STEPS_IN_FLIGHT)

    def _read(self, keep: int = 0) -> None:
        while len(self._waiting) > keep:
            self._latest, part = self._waiting.popleft()
            for keys, leaf in jax.tree.leaves_with_path(self._latest):
                path, rows = jax.tree_util.keystr(keys), np.asarray(leaf, np.float64)
                rows = rows[None] if part is None else rows[part]
                if path in self._totals and self._totals[path].shape == rows.shape[1:]:
                    rows[0] += self._totals[path]
                # `cumsum` adds in order, where `sum` adds in pairs. So the rounding does not
                # depend on how the steps were grouped into compiled calls.
                self._totals[path] = np.asarray(rows.cumsum(0)[-1])

    def _results(self, of_all_processes: bool = False) -> dict[str, float]:
        self._read()
        if self._latest is None:
            return self._stored

        def total(keys: jax.tree_util.KeyPath, _: object) -> np.ndarray:
            own = self._totals[jax.tree_util.keystr(keys)]
            if not of_all_processes:
                return own
            return processes.gather(own.ravel().tolist(), np.float32).sum(0).reshape(own.shape)

        with np.errstate(all="ignore"):
            found = figures.results(jax.tree.map_with_path(total, self._latest), self._tallies)
        return {name: float(value) for name, value in found.items()}

    def on_epoch_end(self, run: Run) -> None:
        placement = run.trainer.placement
        are_apart = placement.processes > 1 and not placement.pure.strategy.synchronous
        run.metrics |= self._results(are_apart)
        self._totals, self._latest, self._stored = {}, None, {}

    def state_dict(self) -> dict[str, PyTree]:
        return {"results": self._results(), "totals": list(self._totals.items())}

    def load_state_dict(self, state: Mapping[str, PyTree]) -> None:
        self._stored = dict(state["results"])
        self._totals = {path: np.asarray(total) for path, total in state["totals"]}
