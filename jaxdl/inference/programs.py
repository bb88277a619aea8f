"""The compiled programs of `predict` and `evaluate`, and how long they are kept."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
from jax.sharding import PartitionSpec

from jaxdl._util.types import PyTree
from jaxdl.data.dataset import MultiDataSet
from jaxdl.inference.padding import largest_array
from jaxdl.layers.base import Params, State
from jaxdl.network.plan import Plan
from jaxdl.network.user_code import has_user_code
from jaxdl.parallel.partitioning import Partitioning, put

T = TypeVar("T")
BatchFunction = Callable[[Plan, Params, State, MultiDataSet], PyTree]


class _Program:
    """`f`, jitted for one network on some devices."""

    def __init__(
        self, f: BatchFunction, plan: Plan, split: Partitioning | None, by_row: bool
    ) -> None:
        run: Callable[..., PyTree] = functools.partial(f, plan)
        options: dict[str, Any] = {}
        if split is not None:
            if by_row and not split.splits_params:
                whole, rows = PartitionSpec(), split.rows.spec
                specs: dict[str, Any] = {"in_specs": (whole, whole, rows), "out_specs": rows}
                run = jax.shard_map(run, mesh=split.mesh, check_vma=False, **specs)
            options["compiler_options"] = split.compiler_options
            options["out_shardings"] = split.whole if split.group.processes > 1 else None
        self.jitted = jax.jit(run, **options)
        self.largest_arrays: dict[tuple[tuple[int, ...], ...], int] = {}


_programs = functools.lru_cache(maxsize=32)(_Program)
_programs_with_user_code = functools.lru_cache(maxsize=32)(_Program)


class BoundProgram:
    """A program with its variables on the devices: a function of a batch."""

    def __init__(
        self,
        f: BatchFunction,
        plan: Plan,
        split: Partitioning | None,
        by_row: bool,
        params: Params,
        state: State,
    ) -> None:
        cache = _programs_with_user_code if has_user_code(plan) else _programs
        self._program, self._split = cache(f, plan, split, by_row), split
        if split is None:
            self._variables = jax.device_put((params, state))
        else:
            with split.active():
                self._variables = put((params, state), split.shardings((params, state), params))

    def __call__(self, batch: MultiDataSet) -> PyTree:
        return self._call(self._program.jitted, batch)

    def largest_array(self, batch: MultiDataSet) -> int:
        known, shapes = self._program.largest_arrays, tuple(a.shape for a in jax.tree.leaves(batch))
        if shapes not in known:
            traced = self._call(self._program.jitted.trace, batch)  # a later call reuses the trace
            weights = {leaf.size for leaf in jax.tree.leaves(self._variables)}
            known[shapes] = largest_array(traced.jaxpr.jaxpr, weights)
        return known[shapes]

    def _call(self, function: Callable[..., T], batch: MultiDataSet) -> T:
        if self._split is None:
            return function(*self._variables, batch)
        with self._split.active():
            return function(*self._variables, put(batch, self._split.rows))


@contextlib.contextmanager
def fresh_programs() -> Iterator[None]:
    """Neither uses nor leaves a program that holds what a user's function read when traced."""
    _programs_with_user_code.cache_clear()
    try:
        yield
    finally:
        _programs_with_user_code.cache_clear()
