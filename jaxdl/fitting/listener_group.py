"""Checks a run's listeners, and makes the calls that they get."""

import collections
import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxdl._util.text import did_you_mean, listing
from jaxdl._util.types import PyTree
from jaxdl.fitting.failure import HeldFailure
from jaxdl.fitting.listener_states import is_built_in
from jaxdl.fitting.run import Run
from jaxdl.training.step import Observer

HOOKS = ("on_fit_start", "on_step", "on_epoch_end", "on_fit_end")


class ListenerGroup:
    """A run's listeners. jaxdl/listeners.py lists the methods that they may have."""

    def __init__(
        self, listeners: Sequence[object], own: Sequence[object] = (), first: Sequence[object] = ()
    ) -> None:
        self.listeners: list[Any] = [
            *first,
            *(listeners if isinstance(listeners, list | tuple) else [listeners]),
            *own,
        ]
        for listener in self.listeners:
            _check(listener)
        self._hooked = {h: [each for each in self.listeners if hasattr(each, h)] for h in HOOKS}
        self._observers = [each for each in self.listeners if hasattr(each, "observe")]
        watching = [*self._hooked["on_step"], *self._observers]
        # None if one of them must be called after every step.
        self._chunkable = watching if all(map(_says_when_needed, watching)) else None
        # Named by class and number, so that adding a listener does not disturb the others.
        counts: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
        self.stateful = {
            f"{type(each).__name__} {next(counts[type(each).__name__])}": each
            for each in self.listeners
            if hasattr(each, "state_dict")
        }
        self.on_step_error: Callable[[object], None] = lambda listener: None
        self._to_store: dict[str, PyTree] = {}

    @property
    def may_prepare_data(self) -> bool:
        """Whether the user's code runs between a resume and its first step."""
        return not all(map(is_built_in, [*self._hooked["on_fit_start"], *self.stateful.values()]))

    def methods(self, name: str) -> list[Callable[[], object]]:
        return [getattr(each, name) for each in self.listeners if hasattr(each, name)]

    def call(self, hook: str, run: Run, failure: HeldFailure | None = None) -> None:
        """If `failure` holds an error back, the other listeners still hear of the step.

        A resumed run repeats a failed `on_epoch_end`, so there the others are called only with
        several processes, which must all make the same calls.
        """
        for listener in self._hooked[hook]:
            try:
                getattr(listener, hook)(run)
            except BaseException as error:
                if failure is None or not failure.note(error):
                    raise
                if hook == "on_step":
                    self.on_step_error(listener)
                elif failure.alone:
                    return

    def steps_until_needed(self, run: Run) -> float:
        """How many steps may share a call to the device, with one `on_step` after the last."""
        if self._chunkable is None:
            return 1
        return min((each.steps_until_needed(run) for each in self._chunkable), default=math.inf)

    def observers(self, step: int) -> list[Observer]:
        return [observer for observer in self._observers if observer.observes(step)]

    @contextlib.contextmanager
    def storing(self, states: dict[str, PyTree]) -> Iterator[None]:
        """Within the block, `state` gives these."""
        self._to_store = states
        try:
            yield
        finally:
            self._to_store = {}

    def state(self) -> dict[str, PyTree]:
        return self._to_store

    def load(self, state: Mapping[str, PyTree]) -> None:
        for name, listener in self.stateful.items():
            if name in state:
                listener.load_state_dict(state[name])

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """An error in `close` does not take the place of one that ended the run."""
        with contextlib.ExitStack() as stack:
            for close in self.methods("close"):
                stack.callback(close)
            try:
                yield
            except BaseException as error:
                try:
                    stack.close()
                except Exception as later:
                    error.add_note(f"Closing a listener then failed too: {later!r}")
                raise


def until_multiple(step: int, every: int | None) -> float:
    """The steps from `step` to the next multiple of `every`."""
    return every - step % every if every else math.inf


def _says_when_needed(listener: object) -> bool:
    """Built-in listeners do. A subclass, or one whose hook was replaced, gets every step."""
    changed = not is_built_in(listener) or vars(listener).keys() & {"on_step", "observes"}
    return not changed and hasattr(listener, "steps_until_needed")


def _check(listener: object) -> None:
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
