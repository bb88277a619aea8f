"""Evaluates the function under test: its gradient once, and its value at very many points."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdl.gradcheck import dataflow, programs
from jaxdl.gradcheck.options import Options
from jaxdl.gradcheck.problem import Problem
from jaxdl.gradcheck.report import PrecisionDrop

Point = Sequence[jax.Array]

# What tracing raises for Python control flow on values, or NumPy inside a custom rule.
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
# Fewer evaluations than this take less time in a loop than a vmapped program takes to compile.
_WORTH_COMPILING = 256
_MAX_CHUNK = 512


class Objective:
    """The problem's function, compiled where it can be.

    Attributes:
      point: the checked leaves.
      value, gradient: there; the gradient is one float64 NumPy array per leaf.
      drops: where the function rounds to a coarser type than the check's.
    """

    def __init__(self, problem: Problem, options: Options) -> None:
        self.point: Point = problem.variables
        self.dtype = options.dtype
        self._problem = problem
        self._budget = options.memory_budget
        self._batched: dict[int, tuple[Any, int] | None] = {}

        self._forward = _Program(self._fresh(), problem)
        backward = _Program(jax.value_and_grad(self._fresh()), problem)
        self.value = self(self.point)
        differentiated_value, gradient = backward(self.point)
        self.gradient = [np.asarray(leaf, np.float64) for leaf in gradient]
        self._check_deterministic(float(differentiated_value))
        self.drops = self._find_drops(self._forward) or self._find_drops(backward)

    def __call__(self, point: Point) -> float:
        return float(self._forward(point))

    def place(self, values: np.ndarray) -> jax.Array:
        return jax.device_put(np.asarray(values).astype(self.dtype))

    def with_leaf(self, point: Point, slot: int, values: np.ndarray) -> float:
        """The value when one leaf of `point` is replaced."""
        return self(_replace(point, slot, self.place(values.reshape(point[slot].shape))))

    def with_entries_moved(
        self, point: Point, slot: int, indices: np.ndarray, offsets: np.ndarray
    ) -> np.ndarray:
        """For each flat index and offset, the value when that entry alone moves by that much."""
        if slot not in self._batched and len(indices) >= _WORTH_COMPILING:
            self._batched[slot] = self._compile_batched(slot)
        batched = self._batched.get(slot)
        if batched is None or len(indices) < batched[1] // 8:
            return self._one_by_one(point, slot, indices, offsets)
        program, chunk = batched
        shape = (-(-len(indices) // chunk), chunk)
        chunks = np.resize(indices, shape), np.resize(offsets, shape).astype(self.dtype)
        values = [
            np.asarray(program(point, self._problem.constants, *moves), np.float64)
            for moves in zip(*chunks, strict=True)
        ]
        return np.concatenate(values)[: len(indices)]

    def _one_by_one(
        self, point: Point, slot: int, indices: np.ndarray, offsets: np.ndarray
    ) -> np.ndarray:
        leaf = np.asarray(point[slot], np.float64).ravel()
        values = np.empty(len(indices))
        for n, (index, offset) in enumerate(zip(indices, offsets, strict=True)):
            moved = leaf.copy()
            moved[index] += offset
            values[n] = self.with_leaf(point, slot, moved)
        return values

    def _compile_batched(self, slot: int) -> tuple[Any, int] | None:
        """A vmap over one leaf only, so that whatever does not depend on it is computed once."""
        forward = self._forward
        if forward.jaxpr is None:
            return None
        fitting = self._budget // dataflow.bytes_per_evaluation(forward.jaxpr, slot)
        if fitting < 2:
            return None
        chunk = min(1 << (fitting.bit_length() - 1), _MAX_CHUNK)

        def moved(point: Point, constants: Point, index: jax.Array, offset: jax.Array) -> Any:
            leaf = point[slot]
            chosen = jnp.arange(leaf.size).reshape(leaf.shape) == index
            leaf = jnp.where(chosen, leaf + offset, leaf)
            return forward.jitted(_replace(point, slot, leaf), constants)

        batched = jax.jit(jax.vmap(moved, in_axes=(None, None, 0, 0)))
        moves = np.zeros(chunk, int), np.zeros(chunk, self.dtype)
        lower = functools.partial(batched.lower, self.point, self._problem.constants, *moves)
        try:
            return programs.compiled((forward.fingerprint, slot, chunk), lower), chunk
        except (NotImplementedError, ValueError):  # it calls something that has no vmap rule
            return None

    def _fresh(self) -> Callable[[Point, Point], jax.Array]:
        """A function that JAX has never traced."""

        def objective(point: Point, constants: Point) -> jax.Array:
            return self._problem(point, constants)

        return objective

    def _check_deterministic(self, differentiated_value: float) -> None:
        again = self(self.point)
        if self._same(again) and not self._same(differentiated_value):
            # Either Python drew other numbers in the second trace, or it only rounds differently.
            again = float(_Program(self._fresh(), self._problem)(self.point))
        if not self._same(again):
            raise ValueError(
                f"The function is not deterministic: it gave {self.value!r} and then {again!r} "
                "for the same arguments, so differences mean nothing. Draw its random numbers "
                "from a fixed key, and keep no state between calls."
            )

    def _same(self, value: float) -> bool:
        # Not exactly, since a GPU may add in any order.
        slack = float(jnp.finfo(self.dtype).eps) ** 0.75
        return bool(np.isclose(value, self.value, rtol=slack, atol=0, equal_nan=True))

    def _find_drops(self, program: "_Program") -> tuple[PrecisionDrop, ...]:
        if program.jaxpr is None:
            return ()
        drops = dataflow.precision_drops(program.jaxpr, range(len(self.point)), self.dtype)
        return tuple(dict.fromkeys(drops))


class _Program:
    """`function(point, constants)`, compiled; or run eagerly, with no `jaxpr`, if it must be."""

    def __init__(self, function: Callable[[Point, Point], Any], problem: Problem) -> None:
        self._constants = problem.constants
        self._run = function
        self.jitted = jax.jit(function)
        self.jaxpr: Any = None
        try:
            traced = self.jitted.trace(problem.variables, problem.constants)
        except _NEEDS_VALUES:
            return
        lowered = traced.lower()
        self.jaxpr = traced.jaxpr
        self.fingerprint = programs.fingerprint(lowered, problem.variables[0].device)
        self._run = programs.compiled(self.fingerprint, lambda: lowered)

    def __call__(self, point: Point) -> Any:
        return self._run(point, self._constants)


def _replace(point: Point, slot: int, leaf: jax.Array) -> Point:
    return [*point[:slot], leaf, *point[slot + 1 :]]
