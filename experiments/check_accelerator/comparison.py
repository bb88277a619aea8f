"""Runs the cases here, and in another process that has only the CPU."""

import contextlib
import functools
import math
import multiprocessing
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from experiments.check_accelerator import cases
from experiments.check_accelerator.forms import accelerator_forms

FAILED = "FAILED"
# An array that is zero but for rounding has no size of its own. The cases' values are near 1.
_SMALLEST_SCALE = 0.1


class Row(NamedTuple):
    check: str
    found: str
    wanted: str
    verdict: str


def gap(found: Any, expected: Any) -> float:
    """The largest difference in any array, as a share of that array's largest value.

    It is infinite unless shapes, integers, NaNs and infinities are the same.
    """
    if jax.tree.structure(found) != jax.tree.structure(expected):
        return math.inf
    return max(map(_gap_of_arrays, jax.tree.leaves(found), jax.tree.leaves(expected)))


def _gap_of_arrays(found: Any, expected: Any) -> float:
    exact = np.asarray(expected).dtype.kind in "biu"
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    near = np.isfinite(expected) & (not exact)
    if found.shape != expected.shape or not np.isfinite(found[near]).all():
        return math.inf
    if not np.array_equal(found[~near], expected[~near], equal_nan=True):
        return math.inf
    scale = np.abs(expected[near]).max(initial=_SMALLEST_SCALE)
    return float(np.abs(found[near] - expected[near]).max(initial=0) / scale)


def rows(groups: Sequence[str]) -> Iterator[Row]:
    """One for each group and dtype, and one for each case that fails.

    With no accelerator, this process takes the accelerators' formulations on the CPU.
    """
    forms = accelerator_forms if jax.default_backend() == "cpu" else contextlib.nullcontext
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, _use_the_cpu, (cases.device_count(),)) as cpu, forms():
        for group in groups:
            expected = [cpu.submit(_result, group, n) for n in range(len(_cases(group)))]
            yield from _compared(group, expected)


def _compared(group: str, expected: Sequence[Future[Any]]) -> Iterator[Row]:
    passed: dict[str, list[float]] = {}
    for number, case in enumerate(_cases(group)):
        name, tolerance = f"{group}: {case.name}", cases.TOLERANCES[case.dtype]
        try:
            found = gap(_result(group, number), expected[number].result())
        except Exception as error:  # the other cases still tell something
            traceback.print_exc()
            yield Row(name, type(error).__name__, "no error", FAILED)
            continue
        if found <= tolerance:
            passed.setdefault(case.dtype, []).append(found)
        else:
            yield Row(name, f"gap {found:.1e}", f"at most {tolerance}", FAILED)
    for dtype, gaps in passed.items():
        wanted = f"at most {cases.TOLERANCES[dtype]}"
        yield Row(f"{group}: {len(gaps)} in {dtype}", f"gap {max(gaps):.1e}", wanted, "ok")


@functools.cache
def _cases(group: str) -> list[cases.Case]:
    return list(cases.GROUPS[group]())


def _result(group: str, number: int) -> list[np.ndarray]:
    with jax.default_matmul_precision("highest"):
        return jax.device_get(jax.tree.leaves(_cases(group)[number].run()))


def _use_the_cpu(devices: int) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
