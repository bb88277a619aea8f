"""The lines through one leaf along which slopes are compared: its axes, or random directions."""

import math
from typing import Protocol

import jax.numpy as jnp
import numpy as np

from jaxdl._util.types import Array, DTypeLike
from jaxdl.gradcheck.objective import Objective
from jaxdl.gradcheck.programs import Point

# How many step sizes to try, by a float's bytes. Each is about 4 times the last; 2 for half floats.
_RUNGS = {8: 17, 4: 9, 2: 5}
_LARGEST_STEP = 0.5


class Lines(Protocol):
    """Numbered lines through the checked point. `rows` picks some; `analytic` has every slope."""

    analytic: np.ndarray

    def through(self, objective: Objective) -> "Lines":
        """The parallel lines through the point of another objective."""

    def step(self, rows: np.ndarray, size: float) -> np.ndarray:
        """For each row, the step to take when `size` is asked for."""

    def ladder(self, rows: np.ndarray) -> np.ndarray:
        """(rows, rungs): growing steps, from the smallest that makes sense to the largest."""

    def values(self, point: Point, rows: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """The function at `offsets`, (rows, any), along each line drawn through `point`."""


class Entries:
    """One line for each of a leaf's entries at the flat `indices`."""

    def __init__(self, objective: Objective, slot: int, indices: np.ndarray) -> None:
        self._objective, self._slot = objective, slot
        self._sizes = magnitudes(objective.point[slot]).ravel()[indices]
        self.indices = indices
        self.analytic = objective.gradient[slot].ravel()[indices]

    def through(self, objective: Objective) -> "Entries":
        return Entries(objective, self._slot, self.indices)

    def step(self, rows: np.ndarray, size: float) -> np.ndarray:
        return self._exact(self._sizes[rows], size)

    def ladder(self, rows: np.ndarray) -> np.ndarray:
        sizes, dtype = self._sizes[rows], self._objective.dtype
        smallest = fine_steps(sizes, dtype)
        largest = _LARGEST_STEP * np.maximum(sizes, 1)
        steps = np.geomspace(smallest, largest, _RUNGS[dtype.itemsize], axis=1)
        return self._exact(sizes[:, None], steps)

    def values(self, point: Point, rows: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        indices = np.repeat(self.indices[rows], offsets.shape[1])
        values = self._objective.with_entries_moved(point, self._slot, indices, offsets.ravel())
        return values.reshape(offsets.shape)

    def _exact(self, sizes: np.ndarray, steps: np.ndarray | float) -> np.ndarray:
        """Steps that survive being added to the entries, however large those are."""
        dtype = self._objective.dtype
        steps = np.maximum(steps, 4 * float(jnp.finfo(dtype).eps) * sizes)
        return (sizes + steps).astype(dtype).astype(np.float64) - sizes


class Directions:
    """One line for each row of `vectors`, (lines, entries), which move a whole leaf at once."""

    def __init__(self, objective: Objective, slot: int, vectors: np.ndarray) -> None:
        self._objective, self._slot = objective, slot
        # A step of this times epsilon has the length of an entry's, so it crosses as few kinks.
        self._unit = 1 / math.sqrt(vectors.shape[1])
        self.vectors = vectors
        self.analytic = vectors @ objective.gradient[slot].ravel()

    def through(self, objective: Objective) -> "Directions":
        return Directions(objective, self._slot, self.vectors)

    def step(self, rows: np.ndarray, size: float) -> np.ndarray:
        return np.full(len(rows), size * self._unit)

    def ladder(self, rows: np.ndarray) -> np.ndarray:
        dtype = self._objective.dtype
        steps = np.geomspace(fine_steps(np.ones(()), dtype), _LARGEST_STEP, _RUNGS[dtype.itemsize])
        return np.tile(steps * self._unit, (len(rows), 1))

    def values(self, point: Point, rows: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        leaf = np.asarray(point[self._slot], np.float64).ravel()
        values = [
            self._objective.with_leaf(point, self._slot, leaf + offset * self.vectors[row])
            for row, along in zip(rows, offsets, strict=True)
            for offset in along
        ]
        return np.reshape(values, offsets.shape)


def magnitudes(leaf: Array) -> np.ndarray:
    """|leaf|, with 0 for the NaN or infinity that a masked place may hold."""
    return np.nan_to_num(abs(np.asarray(leaf, np.float64)), posinf=0)


def fine_steps(sizes: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """The smallest useful step for entries of these sizes: 1e-10 for a 1 in float64.

    It shrinks with the entry, which may lie next to a pole at 0.
    """
    eps = float(jnp.finfo(dtype).eps)
    scale = np.where(sizes == 0, 1, np.clip(sizes, eps**0.25, 1))
    return np.maximum(eps**0.64 * scale, 4 * eps * sizes)


def random_signed(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Random weights of either sign. None is near 0, where it would hide what it multiplies."""
    uniform = rng.uniform(-1, 1, shape)
    return uniform + np.copysign(0.5, uniform)
