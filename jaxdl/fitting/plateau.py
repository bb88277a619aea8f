"""ReduceOnPlateau: shortens the updates when a figure has ceased to improve."""

import math
from collections.abc import Mapping

import numpy as np

from jaxdl._util.options import check_counts
from jaxdl._util.types import PyTree
from jaxdl.fitting.run import Run
from jaxdl.metrics.evaluation import improves_upwards
from jaxdl.parallel import processes


class ReduceOnPlateau:
    """Multiplies the learning rate by `factor` when a figure of the history has ceased to improve.

    It scales the optimiser's updates, so it works with any optimiser and on top of its schedule.
    The history's "rate_scale" is the factor at which each epoch trained; `scale` is the next.

    Args:
      metric: such as "val_loss", "val_auc" or "loss".
      patience: reduce after this many scored epochs in a row without a gain, and count afresh.
      min_gain: a gain must exceed this to count.
      mode: "min" or "max"; needed only for figures of your own.
      min_scale: the product of the factors goes no lower.
    """

    def __init__(
        self,
        metric: str = "val_loss",
        *,
        factor: float = 0.1,
        patience: int = 3,
        min_gain: float = 0.0,
        mode: str | None = None,
        min_scale: float = 0.0,
    ) -> None:
        check_counts(patience=patience)
        if not 0 < factor < 1:
            raise ValueError(f"factor must be between 0 and 1, got {factor}.")
        if not (min_gain >= 0 and 0 <= min_scale <= 1):
            raise ValueError(
                f"min_gain must not be negative, and min_scale must be from 0 to 1; got {min_gain} "
                f"and {min_scale}."
            )
        self._sign = 1 if improves_upwards(metric, mode) else -1
        self.metric, self.factor, self.patience = metric, factor, patience
        self.min_gain, self.min_scale = min_gain, min_scale
        self.scale, self._to_beat, self._waited = 1.0, -math.inf, 0
        self._is_resumed = False

    def on_fit_start(self, run: Run) -> None:
        if not self._is_resumed:
            self.scale, self._to_beat, self._waited = 1.0, -math.inf, 0
        self._is_resumed = False
        run.scale_updates(self, self.scale)

    def on_epoch_end(self, run: Run) -> None:
        run.metrics["rate_scale"] = math.prod(run.update_scales.values())
        if (value := run.watched(self.metric, "ReduceOnPlateau")) is None:
            return
        if run.trainer.placement.processes > 1:  # each may have validation data of its own
            value = float(processes.gather([value], np.float32)[0, 0])
        self._waited += run.metrics.get("skipped") != 1
        if self._sign * value > self._to_beat:
            self._to_beat, self._waited = self._sign * value + self.min_gain, 0
        if self._waited >= self.patience:
            self.scale, self._waited = max(self.scale * self.factor, self.min_scale), 0
            run.scale_updates(self, self.scale)

    def state_dict(self) -> dict[str, object]:
        return {"metric": self.metric, "progress": (self.scale, self._to_beat, self._waited)}

    def load_state_dict(self, state: Mapping[str, PyTree]) -> None:
        self.scale, self._to_beat, self._waited = state["progress"]
        if state["metric"] != self.metric:
            self._to_beat, self._waited = -math.inf, 0
        self._is_resumed = True
