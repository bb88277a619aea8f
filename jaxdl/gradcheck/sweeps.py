"""Evaluates a function at very many points that each differ from one point in a single entry.

experiments/benchmarks/gradcheck.py measures this.
"""

import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future

import jax
import jax.numpy as jnp
import numpy as np

from jaxdl._util.types import Array
from jaxdl.gradcheck import dataflow, programs
from jaxdl.gradcheck.options import Options
from jaxdl.gradcheck.problem import Problem
from jaxdl.gradcheck.programs import Point, Program

# XLA leaves cores idle on programs this small, so several run, or compile, at once.
THREADS = min(os.cpu_count() or 1, 4)
# Fewer evaluations than this take less time in a loop than a vmapped program takes to compile.
_WORTH_COMPILING = 256
_COMPILED_AHEAD = 3
# On a CPU, a chunk that stays in cache is three times as fast.
_CACHE_BYTES = 16 << 20
_MIN_CHUNK, _MAX_CHUNK = 16, 512


class Sweeps:
    def __init__(self, forward: Program, problem: Problem, options: Options, pool: Executor):
        self._forward, self._problem, self._options, self._pool = forward, problem, options, pool
        point = problem.variables
        self._on_cpu = all(device.platform == "cpu" for device in point[0].devices())
        self._threads = 1
        if forward.jaxpr is not None and forward.self_contained and self._on_cpu:
            each = dataflow.bytes_per_evaluation(forward.jaxpr, range(len(point)))
            self._threads = THREADS if THREADS * each <= options.memory_budget else 1

        self._vmapped: dict[int, tuple[Future[jax.stages.Compiled], int] | None] = {}
        self._upcoming = [
            slot
            for slot, leaf in enumerate(point)
            if not options.directions and 2 * options.line_count(leaf.size) >= _WORTH_COMPILING
        ]
        for slot in self._upcoming[:_COMPILED_AHEAD]:
            self._prepare(slot)

    def __call__(
        self, point: Point, slot: int, indices: np.ndarray, offsets: np.ndarray
    ) -> np.ndarray:
        """For each flat index and offset, the value when that entry alone moves by that much."""
        if len(indices) >= _WORTH_COMPILING:
            later = [other for other in self._upcoming if other > slot]
            for wanted in (slot, *later[:_COMPILED_AHEAD]):
                self._prepare(wanted)
        vmapped = self._vmapped.get(slot)
        if vmapped is None or len(indices) < vmapped[1] // 8:
            return self._one_by_one(point, slot, indices, offsets)
        program, chunk = vmapped[0].result(), vmapped[1]
        shape = (-(-len(indices) // chunk), chunk)
        chunks = np.resize(indices, shape), np.resize(offsets, shape).astype(self._options.dtype)
        run = functools.partial(program, point, self._problem.constants)
        return self._map(run, *chunks).ravel()[: len(indices)]

    def _one_by_one(
        self, point: Point, slot: int, indices: np.ndarray, offsets: np.ndarray
    ) -> np.ndarray:
        leaf = np.asarray(point[slot])

        def run(index: int, offset: float) -> jax.Array:
            moved = leaf.copy()
            moved.flat[index] = float(moved.flat[index]) + offset
            return self._forward(with_leaf(point, slot, moved))

        return self._map(run, indices, offsets)

    def _map(self, run: Callable[..., jax.Array], *columns: np.ndarray) -> np.ndarray:
        def work(share: Iterable[int]) -> list[np.ndarray]:
            with jax.enable_x64(self._options.dtype == np.float64):  # each thread has its own
                return [np.asarray(run(*(column[n] for column in columns))) for n in share]

        shares = np.array_split(np.arange(len(columns[0])), self._threads)
        results = self._pool.map(work, shares) if self._threads > 1 else map(work, shares)
        return np.array([value for share in results for value in share], np.float64)

    def _prepare(self, slot: int) -> None:
        if slot not in self._vmapped:
            self._vmapped[slot] = self._compile(slot)

    def _compile(self, slot: int) -> tuple[Future[jax.stages.Compiled], int] | None:
        """A vmap over one leaf only, so that whatever does not depend on it is computed once."""
        forward, problem = self._forward, self._problem
        if forward.jaxpr is None:
            return None
        each = dataflow.bytes_per_evaluation(forward.jaxpr, {slot})
        fastest = max(_CACHE_BYTES // each, _MIN_CHUNK) if self._on_cpu else _MAX_CHUNK
        fitting = min(fastest, self._options.memory_budget // (each * self._threads), _MAX_CHUNK)
        if fitting < 2:
            return None
        chunk = 1 << (fitting.bit_length() - 1)

        def moved(point: Point, constants: Point, index: jax.Array, offset: jax.Array) -> jax.Array:
            leaf = point[slot]
            chosen = jnp.arange(leaf.size).reshape(leaf.shape) == index
            leaf = jnp.where(chosen, leaf + offset, leaf)
            return forward.jitted(with_leaf(point, slot, leaf), constants)

        vmapped = jax.jit(jax.vmap(moved, in_axes=(None, None, 0, 0)))
        moves = np.zeros(chunk, int), np.zeros(chunk, self._options.dtype)
        lower = functools.partial(vmapped.lower, problem.variables, problem.constants, *moves)
        try:
            return programs.compiled((forward.fingerprint, slot, chunk), lower, self._pool), chunk
        except (NotImplementedError, ValueError):  # it calls something that has no vmap rule
            return None


def with_leaf(point: Point, slot: int, leaf: Array) -> Point:
    return [*point[:slot], leaf, *point[slot + 1 :]]
