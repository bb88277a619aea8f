"""A run as its listeners see it."""

import dataclasses
import math
from typing import Any

import numpy as np
import optax

from jaxdl._util.text import did_you_mean, listing
from jaxdl.data.dataset import MultiDataSet
from jaxdl.fitting.history import History
from jaxdl.layers.base import Params, State
from jaxdl.metrics.choice import Choice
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
    choice: Choice = dataclasses.field(default_factory=lambda: Choice.of(None), repr=False)
    update_scales: dict[object, float] = dataclasses.field(default_factory=dict, repr=False)
    # For a `StatsListener`: some of `fit`'s options; each `PeriodicEvaluation`'s steps and figures;
    # the last step, if all processes know it and no checkpoint could take the run further; and
    # whether a signal has ended the run.
    options: dict[str, object] = dataclasses.field(default_factory=dict, repr=False)
    evaluations: list[tuple[int, dict[str, float]]] = dataclasses.field(
        default_factory=list, repr=False
    )
    final_step: int | None = dataclasses.field(default=None, repr=False)
    is_interrupted: bool = dataclasses.field(default=False, repr=False)

    @property
    def net(self) -> Graph:
        return self.trainer.net

    def variables(self, *, averaged: bool = True) -> tuple[Params, State]:
        """Copies of `(params, state)` as they are now; see `Trainer.variables`."""
        returned = self.returned if averaged else None
        return returned or self.trainer.variables(self.train_state, averaged=averaged)

    def opt_state(self) -> optax.OptState:
        """A copy of the optimiser's state as it is now; see `Trainer.opt_state`."""
        return self.trainer.opt_state(self.train_state)

    def stop(self, reason: str = "a listener asked to stop") -> None:
        """Ends the run after the current step."""
        self.stop_reason = self.stop_reason or reason

    def return_variables(self, params: Params, state: State) -> None:
        """In `on_fit_end`, makes `fit` return these and not the last ones."""
        self.returned = params, state

    # The rest is for the built-in listeners, and not public.

    @property
    def entry(self) -> int:
        """The number of the history's next entry: the epoch, unless `validate_every` was given."""
        return len(self.history.epoch_rows) + 1

    def watched(self, name: str, watcher: str) -> float | None:
        """That figure of the epoch that is ending. None if it is one that some epochs lack."""
        if name not in self.metrics and not name.startswith(tuple(self.pending)):
            raise ValueError(
                f"{watcher} watches {name!r}, but the epoch has: {listing(self.metrics, 99)}. It "
                "needs validation= or a PeriodicEvaluation before it, and a list of metrics= must "
                "name it." + did_you_mean(name, self.metrics)
            )
        return self.metrics.get(name)

    def scale_updates(self, owner: object, scale: float) -> None:
        """From now on, by the product of all owners' scales."""
        self.update_scales[owner] = scale
        product = np.array(math.prod(self.update_scales.values()), np.float32)
        placement = self.trainer.placement
        self.train_state = placement.with_extra(self.train_state, "update_scale", product)
