"""Warns of a `loss_fn` that reads arrays from outside, which a compiled step cannot see change."""

import contextlib
import dis
import functools
import inspect
from collections.abc import Callable

import jax
import numpy as np

from jaxdl._util.warning import warn


class ClosureCheck:
    """It looks at steps 1, 2, 4, 8 and so on, which costs next to nothing."""

    def __init__(self, loss_fn: Callable[..., object] | None) -> None:
        while isinstance(loss_fn, functools.partial):
            loss_fn = loss_fn.func
        self._function = loss_fn if inspect.isfunction(loss_fn) else None
        self._first: dict[str, list[object]] = {}
        self._steps = 0

    def check(self) -> None:
        self._steps += 1
        if self._function is None or self._steps & (self._steps - 1):
            return
        for name, arrays in _arrays_read_by(self._function).items():
            if list(map(id, self._first.setdefault(name, arrays))) != list(map(id, arrays)):
                self._function, self._first = None, {}
                warn(
                    f"loss_fn reads {name!r}, whose arrays have changed since the step was "
                    "compiled, and the step goes on using the first ones. Pass them as "
                    "trainer.step(ts, batch, extra=...), and give loss_fn an argument extra."
                )
                return


def _arrays_read_by(function: Callable[..., object]) -> dict[str, list[object]]:
    code, found = function.__code__, {}
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            found[instruction.argval] = function.__globals__.get(instruction.argval)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            found[name] = cell.cell_contents
    with contextlib.suppress(TypeError, ValueError):  # a dict whose keys cannot be sorted
        return {name: list(filter(_is_array, jax.tree.leaves(v))) for name, v in found.items()}
    return {}


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and not isinstance(leaf, jax.core.Tracer)
