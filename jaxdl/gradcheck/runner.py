"""Runs a check from start to finish."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jaxdl._util.platforms import cpu_device
from jaxdl._util.text import listing
from jaxdl.gradcheck.judge import Judge
from jaxdl.gradcheck.leaf_check import LeafCheck
from jaxdl.gradcheck.objective import Objective
from jaxdl.gradcheck.options import Options, parse
from jaxdl.gradcheck.problem import Problem, Subject
from jaxdl.gradcheck.progress import CheckProgress
from jaxdl.gradcheck.report import Failure, LeafReport, Report
from jaxdl.gradcheck.sweeps import THREADS

_HAS_FLOAT64 = ("cpu", "gpu", "cuda", "rocm")


def run(subject: Subject, given: Mapping[str, object]) -> Report:
    options = parse(given)
    with _scope(options), ThreadPoolExecutor(THREADS) as pool:
        problem = Problem(subject, options)
        judge = Judge(Objective(problem, options, pool), options)
        with np.errstate(all="ignore"):  # NaN and infinity are findings here
            leaves, failures = _check_leaves(problem, judge)
            notes = tuple(_notes(judge, leaves))
    objective = judge.objective
    report = Report(
        leaves=tuple(leaves),
        failures=tuple(failures),
        value=objective.value,
        dtype=options.dtype.name,
        precision_drops=objective.drops,
        notes=notes,
    )
    if options.verbose:
        print(report)
    return report


@contextlib.contextmanager
def _scope(options: Options) -> Iterator[None]:
    """JAX's settings for the check. They hold in this thread only, and only until it ends."""
    wide = options.dtype == np.float64
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.enable_x64(wide))
        if not wide:  # accelerators would multiply float32 matrices with a 10-bit mantissa
            stack.enter_context(jax.default_matmul_precision("highest"))
        elif jax.default_backend() not in _HAS_FLOAT64:
            cpu = cpu_device("This device has no float64, so the gradient checker needs")
            stack.enter_context(jax.default_device(cpu))
        yield


def _check_leaves(problem: Problem, judge: Judge) -> tuple[list[LeafReport], list[Failure]]:
    options = judge.options
    total = sum(options.line_count(leaf.size) for leaf in problem.variables)
    leaves: list[LeafReport] = []
    failures: list[Failure] = []
    with contextlib.closing(CheckProgress(total, enabled=options.progress)) as progress:
        for leaf in problem.leaves:
            if leaf.slot is None or (failures and options.exit_on_first_error):
                size, reason = math.prod(leaf.shape), leaf.skip_reason or "stopped early"
                leaves.append(
                    LeafReport(path=leaf.path, shape=leaf.shape, skipped=size, skip_reason=reason)
                )
            else:
                report, wrong = LeafCheck(judge, leaf, leaf.slot).run(progress.advance)
                leaves.append(report)
                failures += wrong
    return leaves, failures


def _notes(judge: Judge, leaves: list[LeafReport]) -> Iterator[str]:
    objective, options = judge.objective, judge.options
    if not math.isfinite(objective.value):
        yield f"The function's value is {objective.value}, so no gradient can be right."
    if objective.replayed and any(leaf.failed for leaf in leaves):
        yield (
            "The function cannot be traced in float64, so its float32 trace was run in float64. "
            "Its constants are then rounded to float32, which explains errors near 1e-7."
        )
    if objective.drops:
        yield (
            f"The function drops to {listing(objective.drops, 3)}. If that is meant, pass "
            f"dtype={objective.coarsest.name!r} for a step and tolerances that suit it."
        )
    if not all(leaf.conclusive for leaf in leaves):
        yield (
            f"Round-off of up to {judge.noise:.1e} in a value of {objective.value:.6g} could hide "
            "a wrong gradient. Remove large constant terms, check a smaller part, or raise "
            "max_rel_error."
        )
    largest = max(abs(gradient).max() for gradient in objective.gradient)
    if largest < options.min_abs_error and not any(leaf.failed for leaf in leaves):
        yield (
            f"No gradient exceeds {largest:.1e}, and any below min_abs_error="
            f"{options.min_abs_error:g} passes. Lower that, or check at another point."
        )
