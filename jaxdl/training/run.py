"""A run as its listeners see it, and the calls that they get."""

import collections
import contextlib
import dataclasses
import itertools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxdl.data.dataset import MultiDataSet
from jaxdl.layers.base import Params, State
from jaxdl.network.graph import Graph
from jaxdl.text import did_you_mean, listing
from jaxdl.training.history import History
from jaxdl.training.step import StepInfo
from jaxdl.training.trainer import Trainer

HOOKS = ("on_fit_start", "on_step", "on_epoch_end", "on_fit_end")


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
      recent_loss: the latest loss that has arrived without waiting, or None.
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
    _ts: Any = dataclasses.field(default=None, repr=False)
    # Prefixes of figures that some epochs lack, because they are not evaluated after each.
    _pending: set[str] = dataclasses.field(default_factory=set, repr=False)
    _returned: tuple[Params, State] | None = dataclasses.field(default=None, repr=False)

    @property
    def net(self) -> Graph:
        return self.trainer.net

    def variables(self) -> tuple[Params, State]:
        """Copies of `(params, state)` as they are now. With several processes, all must call it."""
        return self._returned or self.trainer.variables(self._ts)

    def stop(self, reason: str = "a listener asked to stop") -> None:
        """Ends the run after the current step."""
        self.stop_reason = self.stop_reason or reason

    def return_variables(self, params: Params, state: State) -> None:
        """In `on_fit_end`, makes `fit` return these and not the last ones."""
        self._returned = params, state


class Audience:
    """A run's listeners. jaxdl/listeners.py lists the methods that they may have."""

    def __init__(self, listeners: Sequence[Any], own: Sequence[Any] = ()) -> None:
        self.listeners = [
            *(listeners if isinstance(listeners, list | tuple) else [listeners]),
            *own,
        ]
        for listener in self.listeners:
            _check(listener)
        self._hooks = {name: self._methods(name) for name in HOOKS}
        self._observers = [each for each in self.listeners if hasattr(each, "observe")]

    def _methods(self, name: str) -> list[Callable[..., Any]]:
        return [getattr(each, name) for each in self.listeners if hasattr(each, name)]

    def tell(self, hook: str, run: Run) -> None:
        for method in self._hooks[hook]:
            method(run)

    def observers(self, step: int) -> list[Any]:
        return [observer for observer in self._observers if observer.observes(step)]

    def state(self) -> dict[str, Any]:
        for flush in self._methods("flush"):
            flush()
        return {name: listener.state_dict() for name, listener in self._stateful().items()}

    def load(self, state: Mapping[str, Any]) -> None:
        for name, listener in self._stateful().items():
            if name in state:
                listener.load_state_dict(state[name])

    def _stateful(self) -> dict[str, Any]:
        """Named by class and number, so that adding a listener does not disturb the others."""
        counts: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
        return {
            f"{type(each).__name__} {next(counts[type(each).__name__])}": each
            for each in self.listeners
            if hasattr(each, "state_dict")
        }

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for close in self._methods("close"):
                stack.callback(close)
            yield


def check_counts(**counts: Any) -> None:
    """Raises unless each is None or a positive int."""
    for name, count in counts.items():
        if count is not None and (not isinstance(count, numbers.Integral) or count < 1):
            raise ValueError(f"{name} must be a positive int, got {count!r}.")


def _check(listener: Any) -> None:
    if isinstance(listener, type):
        raise TypeError(f"The listener {listener.__name__} is a class; pass an instance of it.")
    kind = type(listener).__name__
    for name in dir(listener):
        if name.startswith("on_") and name not in HOOKS and callable(getattr(listener, name)):
            raise TypeError(
                f"The listener {kind} has {name}(), which would never be called. The hooks are: "
                f"{listing(HOOKS)}.{did_you_mean(name, HOOKS)}"
            )
    for pair in (("state_dict", "load_state_dict"), ("observes", "observe")):
        if hasattr(listener, pair[0]) != hasattr(listener, pair[1]):
            raise TypeError(
                f"The listener {kind} needs both {pair[0]}() and {pair[1]}(), or neither."
            )
    if not any(hasattr(listener, name) for name in (*HOOKS, "observe")):
        raise TypeError(f"The listener {kind} has none of the methods {listing(HOOKS)}.")
