"""Evaluates the function under test: its gradient once, and its value at very many points."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdl.gradcheck import dataflow, programs, widening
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
# A chunk that stays in cache is three times as fast; see experiments/benchmarks/gradcheck.py.
_CACHE_BYTES = 16 << 20
_MIN_CHUNK, _MAX_CHUNK = 16, 512


class Objective:
    """The problem's function, compiled where it can be.

    Attributes:
      point: the checked leaves.
      value, gradient: there; the gradient is one float64 NumPy array per leaf.
      replayed: whether it had to be traced in float32; see `widening`.
      drops: where the function rounds to a coarser type than the check's.
    """

    def __init__(self, problem: Problem, options: Options) -> None:
        self.point: Point = problem.variables
        self.dtype = options.dtype
        self._problem = problem
        self._budget = options.memory_budget
        self._batched: dict[int, tuple[Any, int] | None] = {}

        self.replayed = False
        try:
            self._forward, self._backward = self._trace(), self._trace(jax.value_and_grad)
        except TypeError as error:
            self._replay_or_raise(error)
        self.value = self(self.point)
        differentiated_value, self.gradient = self._differentiate(self.point)
        self._check_deterministic(differentiated_value)
        self.drops = self._find_drops(self._forward) or self._find_drops(self._backward)

    @property
    def coarsest(self) -> np.dtype:
        """The least precise type that the checked values pass through."""
        types = self.dtype, *(jnp.dtype(drop.dtype) for drop in self.drops)
        return max(types, key=lambda dtype: float(jnp.finfo(dtype).eps))

    def at(self, point: Point) -> "Objective":
        """The same function, with the same compiled programs, around another point."""
        moved = copy.copy(self)
        moved.point, moved.value, moved.gradient = point, self(point), self._differentiate(point)[1]
        return moved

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
        each = dataflow.bytes_per_evaluation(forward.jaxpr, slot)
        on_cpu = all(device.platform == "cpu" for device in self.point[slot].devices())
        fastest = max(_CACHE_BYTES // each, _MIN_CHUNK) if on_cpu else _MAX_CHUNK
        fitting = min(fastest, self._budget // each, _MAX_CHUNK)
        if fitting < 2:
            return None
        chunk = 1 << (fitting.bit_length() - 1)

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

    def _trace(self, transform: Callable[[Any], Any] = lambda f: f) -> "_Program":
        def objective(
            point: Point, constants: Point
        ) -> jax.Array:  # new, so JAX has no trace of it
            return self._problem(point, constants)

        function = transform(objective)
        return _Program(widening.widened(function) if self.replayed else function, self._problem)

    def _replay_or_raise(self, error: TypeError) -> None:
        if self.dtype != np.float64:
            raise error
        self.replayed = True
        try:
            self._forward, self._backward = self._trace(), self._trace(jax.value_and_grad)
        except TypeError:  # float64 was not the cause
            raise error from error.__cause__

    def _differentiate(self, point: Point) -> tuple[float, list[np.ndarray]]:
        value, gradient = self._backward(point)
        return float(value), [np.asarray(leaf, np.float64) for leaf in gradient]

    def _check_deterministic(self, differentiated_value: float) -> None:
        again = self(self.point)
        if self._same(again) and not self._same(differentiated_value):
            # Either Python drew other numbers in the second trace, or it only rounds differently.
            again = float(self._trace()(self.point))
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
