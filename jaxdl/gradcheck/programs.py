"""Compiles programs in the background, and keeps them between checks, found again by their code.

`jax.jit` finds them by the function's identity, and would go on running a backward rule that the
user has since repaired. So each check traces afresh, and only compiling is saved.
"""

import collections
import hashlib
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor, Future

import jax
from jax.extend import core

from jaxdl._util.types import Array, PyTree

Point = Sequence[Array]
Function = Callable[[Point, Point], PyTree]  # of the checked leaves and the constants

# What tracing raises for Python control flow on values, or NumPy inside a custom rule.
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
# Programs with these hold Python functions or arrays that their text does not show.
_HIDDEN_INPUTS = ("callback", "jax.const")
_CAPACITY = 64

_programs: collections.OrderedDict[Hashable, Future[jax.stages.Compiled]] = (
    collections.OrderedDict()
)
_lock = threading.Lock()


class Program:
    """`function(point, constants)`, compiled; or run eagerly, with no `jaxpr`, if it must be.

    Attributes:
      self_contained: whether it runs no Python, so that threads can share it.
      fingerprint: equal for two programs only if they compute the same thing in the same place.
    """

    def __init__(self, function: Function, point: Point, constants: Point, pool: Executor) -> None:
        self._function, self._constants = function, constants
        self.jitted = jax.jit(function)
        self.jaxpr: core.ClosedJaxpr | None = None
        self.self_contained = False
        self.fingerprint: Hashable = object()
        try:
            traced = self.jitted.trace(point, constants)
        except _NEEDS_VALUES:
            return
        lowered = traced.lower()
        text = lowered.as_text()
        self.jaxpr = traced.jaxpr
        self.self_contained = not any(mark in text for mark in _HIDDEN_INPUTS)
        if self.self_contained:
            types = tuple(jax.typeof(x) for x in (*point, *constants))
            digest = hashlib.sha256(text.encode()).digest()
            self.fingerprint = digest, lowered.in_tree, types, point[0].device
        self._compiled = compiled(self.fingerprint, lambda: lowered, pool)

    def __call__(self, point: Point) -> PyTree:
        if self.jaxpr is None:
            return self._function(jax.device_put(point), self._constants)
        return self._compiled.result()(point, self._constants)


def compiled(
    key: Hashable, lower: Callable[[], jax.stages.Lowered], pool: Executor
) -> Future[jax.stages.Compiled]:
    """The program kept under `key`, or else `lower().compile()`."""
    with _lock:
        program = _programs.pop(key, None)
    if program is None or (program.done() and program.exception()):
        program = pool.submit(lower().compile)
    with _lock:
        _programs[key] = program
        if len(_programs) > _CAPACITY:
            _programs.popitem(last=False)
    return program


def forget() -> None:
    with _lock:
        _programs.clear()
