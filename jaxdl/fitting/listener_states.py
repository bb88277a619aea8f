"""Gets the listeners' states for a checkpoint, even from one that has just failed."""

import contextlib
import copy
import dataclasses
import time
from collections.abc import Mapping
from typing import Protocol, TypeVar

import jax

from jaxdl._util.types import PyTree

T = TypeVar("T")

# The time allowed for copying states before steps: these seconds, plus this share of the run.
_FREE_SECONDS, _SHARE_OF_TIME = 0.2, 0.02


class Stateful(Protocol):
    """A listener of which checkpoints keep something."""

    def state_dict(self) -> PyTree: ...

    def load_state_dict(self, state: PyTree, /) -> object: ...


@dataclasses.dataclass
class Collected:
    """By the listeners' names.

    Attributes:
      behind: those whose state is from before the last `on_step`, which a resumed run makes up for.
      lost: those whose state is missing or has skipped a step.
      error: the first that a `state_dict` raised.
    """

    states: dict[str, PyTree] = dataclasses.field(default_factory=dict)
    behind: list[str] = dataclasses.field(default_factory=list)
    lost: list[str] = dataclasses.field(default_factory=list)
    error: Exception | None = None


class ListenerStates:
    """A hook may raise after changing half of a state, so states are copied before each step.

    The built-in listeners need no copies: they change their state last.
    """

    def __init__(self, listeners: Mapping[str, Stateful]) -> None:
        self._listeners = listeners
        self._users = {name: each for name, each in listeners.items() if not is_built_in(each)}
        self._copies: dict[str, PyTree] = {}
        self._interrupted: set[str] = set()
        self._skipped: set[str] = set()
        self._began, self._spent = time.monotonic(), 0.0

    def before_on_step(self) -> None:
        self._skipped |= self._interrupted  # only with several processes does a failed run go on
        for name, listener in self._users.items():
            if name not in self._copies or hasattr(listener, "on_step"):
                self._copies.pop(name, None)
                now = time.monotonic()
                if self._spent < _FREE_SECONDS + _SHARE_OF_TIME * (now - self._began):
                    with contextlib.suppress(Exception):  # it may have no state yet
                        self._copies[name] = _copy(listener.state_dict())
                    self._spent += time.monotonic() - now

    def note_interrupted(self, listener: object) -> None:
        """Its `on_step` has raised."""
        self._interrupted |= {name for name, each in self._listeners.items() if each is listener}

    def before_epoch_end(self) -> Collected:
        """Copies of the states, which the epoch's end may change."""
        found = self.collect()
        with contextlib.suppress(Exception):  # the save will say what is wrong with them
            found.states = _copy(found.states)
        self._copies = {}
        return found

    def collect(self) -> Collected:
        found = Collected(lost=sorted(self._skipped))
        for name, listener in self._listeners.items():
            is_behind = name in self._interrupted - self._skipped
            if not (is_behind and name in self._copies):
                try:
                    found.states[name] = listener.state_dict()
                except Exception as error:
                    found.error, is_behind = found.error or error, hasattr(listener, "on_step")
            if name not in found.states and name in self._copies:
                found.states[name] = self._copies[name]
            if name not in found.states:
                found.lost.append(name)
            elif is_behind:
                found.behind.append(name)
        return found


def is_built_in(listener: object) -> bool:
    return type(listener).__module__.startswith("jaxdl.")


def _copy(state: T) -> T:
    """JAX's arrays cannot change, and may be as large as the params, so they are shared."""
    shared = {id(leaf): leaf for leaf in jax.tree.leaves(state) if isinstance(leaf, jax.Array)}
    return copy.deepcopy(state, shared)
