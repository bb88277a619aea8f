"""A run as its listeners see it."""

import dataclasses
from typing import Any

from jaxdl.data.dataset import MultiDataSet
from jaxdl.fitting.history import History
from jaxdl.layers.base import Params, State
from jaxdl.network.graph import Graph
from jaxdl.training.step import StepInfo
from jaxdl.training.trainer import Trainer


@dataclasses.dataclass(eq=False, kw_only=True)
class Run:
    """A live view of `fit`, which every call to a listener gets.

    Attributes:
      trainer: with `.net`, `.optimizer` and `.strategy`.
      sample: a batch like those that are trained on.
      step: how many steps have been taken. After a resume it goes on counting.
      epoch: the current epoch, from 1.
      total_steps: how many are planned, or None if that is not known.
      info: of the latest step. Reading its fields waits for the device.
      recent_loss: the loss of two steps ago, which takes no waiting; None before the third step.
      metrics: in `on_epoch_end`, the epoch's entry in the history. Listeners may add to it.
      history: the finished epochs.
      is_chief: True on one process only, which should do the writing and printing.
      stop_reason: why the run is to stop early, or None.
    """

    trainer: Trainer
    sample: MultiDataSet
    step: int = 0
    epoch: int = 1
    total_steps: int | None = None
    info: StepInfo | None = None
    recent_loss: float | None = None
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    history: History = dataclasses.field(default_factory=History)
    is_chief: bool = True
    stop_reason: str | None = None
    # The other fields are for `fit`, and not public. The state is in its placement's own form.
    train_state: Any = dataclasses.field(default=None, repr=False)
    call: Any = dataclasses.field(default=None, repr=False)  # the latest `chunks.Call`
    # Prefixes of figures that some epochs lack, because they are not evaluated after each.
    pending: set[str] = dataclasses.field(default_factory=set, repr=False)
    returned: tuple[Params, State] | None = dataclasses.field(default=None, repr=False)

    @property
    def net(self) -> Graph:
        return self.trainer.net

    def variables(self) -> tuple[Params, State]:
        """Copies of `(params, state)` as they are now. With several processes, all must call it."""
        return self.returned or self.trainer.variables(self.train_state)

    def stop(self, reason: str = "a listener asked to stop") -> None:
        """Ends the run after the current step."""
        self.stop_reason = self.stop_reason or reason

    def return_variables(self, params: Params, state: State) -> None:
        """In `on_fit_end`, makes `fit` return these and not the last ones."""
        self.returned = params, state
