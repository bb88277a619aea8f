"""Keeps compiled programs between checks, found again by their code.

`jax.jit` finds them by the function's identity, and would go on running a backward rule that the
user has since repaired. So each check traces afresh, and only compiling is saved.
"""

import collections
import hashlib
import threading
from collections.abc import Callable, Hashable
from typing import Any

_CAPACITY = 64
# Programs with these hold Python functions or arrays that their text does not show.
_HIDDEN_INPUTS = ("callback", "jax.const")

_programs: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
_lock = threading.Lock()


def fingerprint(lowered: Any, device: Any) -> Hashable:
    """Equal for two lowered programs only if they compute the same thing in the same place."""
    text = lowered.as_text()
    if any(mark in text for mark in _HIDDEN_INPUTS):
        return object()
    return hashlib.sha256(text.encode()).digest(), lowered.in_tree, str(lowered.in_avals), device


def compiled(key: Hashable, lower: Callable[[], Any]) -> Any:
    """The program kept under `key`, or else `lower().compile()`."""
    with _lock:
        program = _programs.pop(key, None)
    if program is None:
        program = lower().compile()
    with _lock:
        _programs[key] = program
        if len(_programs) > _CAPACITY:
            _programs.popitem(last=False)
    return program


def forget() -> None:
    with _lock:
        _programs.clear()
