"""Checks a run's listeners, and makes the calls that they get."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxdl._util.text import did_you_mean, listing
from jaxdl.fitting.run import Run

HOOKS = ("on_fit_start", "on_step", "on_epoch_end", "on_fit_end")


class ListenerGroup:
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

    def call(self, hook: str, run: Run) -> None:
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
