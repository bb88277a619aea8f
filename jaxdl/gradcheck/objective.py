"""Evaluates the function under test: its gradient once, and its value at very many points."""

import copy
from collections.abc import Callable
from concurrent.futures import Executor

import jax
import jax.numpy as jnp
import numpy as np

from jaxdl.gradcheck import dataflow, sweeps, widening
from jaxdl.gradcheck.options import Options
from jaxdl.gradcheck.problem import Problem
from jaxdl.gradcheck.programs import Function, Point, Program
from jaxdl.gradcheck.report import PrecisionDrop


class Objective:
    """The problem's function, compiled where it can be.

    Attributes:
      point: the checked leaves.
      value, gradient: there; the gradient is one float64 NumPy array per leaf.
      with_entries_moved: gives the values at many points that differ in one entry.
      replayed: whether it had to be traced in float32; see `widening`.
      drops: where the function rounds to a coarser type than the check's.
    """

    def __init__(self, problem: Problem, options: Options, pool: Executor) -> None:
        self.point: Point = problem.variables
        self.dtype = options.dtype
        self._problem, self._pool = problem, pool
        self.replayed = False
        try:
            self._forward, self._backward = self._trace(), self._trace(jax.value_and_grad)
        except TypeError as error:
            self._replay_or_raise(error)
        self.with_entries_moved = sweeps.Sweeps(self._forward, problem, options, pool)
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
        return self(sweeps.with_leaf(point, slot, self.place(values.reshape(point[slot].shape))))

    def _trace(self, transform: Callable[[Function], Function] = lambda f: f) -> Program:
        # A new function each time, so that JAX has no cached trace of it.
        def objective(point: Point, constants: Point) -> jax.Array:
            return self._problem(point, constants)

        function = widening.widened(transform(objective)) if self.replayed else transform(objective)
        return Program(function, self._problem.variables, self._problem.constants, self._pool)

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

    def _find_drops(self, program: Program) -> tuple[PrecisionDrop, ...]:
        if program.jaxpr is None:
            return ()
        drops = dataflow.precision_drops(program.jaxpr, range(len(self.point)), self.dtype)
        return tuple(dict.fromkeys(drops))
