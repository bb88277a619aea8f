"""Forward plus backward of single kernels, against stock JAX and, if installed, PyTorch."""

import argparse
import dataclasses
import functools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from experiments.benchmarks.grid.cases import CASES, Case, Conv
from experiments.benchmarks.grid.peaks import Peaks, measure_peaks
from experiments.benchmarks.isolation import Worker, race_workers, workers
from experiments.benchmarks.options import add_shared_options, print_conditions, write_figures
from experiments.benchmarks.timing import Timing, print_table, race

RIVALS = {
    "jaxdl": "experiments.benchmarks.grid.rivals:Ours",
    "stock": "experiments.benchmarks.grid.rivals:Stock",
    "torch": "experiments.benchmarks.grid.torch_peer:Torch",
}
PEERS = {"stock": "stock JAX", "torch": "PyTorch"}


def check_results(case: Case, results: Mapping[str, Sequence[np.ndarray]], dtype: str) -> None:
    """Each rival's output and gradients must be jaxdl's, up to the rounding of the arithmetic."""
    tolerance = 2e-4 if jax.default_backend() == "cpu" else 3e-3  # TensorFloat-32
    for name, arrays in results.items():
        for ours, theirs in zip(results["jaxdl"], arrays, strict=True):
            allowed = (tolerance if dtype == "float32" else 5e-2) * float(abs(theirs).max())
            if ours.shape != theirs.shape or not abs(ours - theirs).max() <= allowed:
                raise ValueError(f"{case.name}: the results of jaxdl and {name} differ.")


def measure(case: Case, rivals: Mapping[str, Worker], dtype: str, rounds: int) -> dict[str, Timing]:
    first = {}
    for name, worker in rivals.items():
        worker.build(case, dtype)
        first[name] = worker.call("seconds", 1)
    times = race_workers(rivals, first, rounds=rounds, seconds_per_turn=0.06)
    check_results(case, {name: worker.call("results") for name, worker in rivals.items()}, dtype)
    return times


def record(case: Case, times: dict[str, Timing], peaks: Peaks, dtype: str) -> dict[str, Any]:
    ours = times["jaxdl"]
    bytes_moved = case.values_moved * jnp.dtype(dtype).itemsize
    share, limit = peaks.share(case.flops, bytes_moved, ours.median)
    return {
        "speedups": {peer: ours.speedup_over(times[peer]) for peer in PEERS if peer in times},
        "share_of_peak": share,
        "limit": limit,
        "rivals": {name: timing.record() for name, timing in times.items()},
    }


def run_grid(cases: Sequence[Case], dtype: str, rounds: int) -> dict[str, Any]:
    peaks, records = measure_peaks(dtype), {}
    print(f"Peaks: {peaks.flops / 1e9:.0f} GFLOP/s, {peaks.bytes / 1e9:.1f} GB/s.")

    def row(case: Case) -> tuple[Any, ...]:
        times = measure(case, rivals, dtype, rounds)
        found = records[case.name] = record(case, times, peaks, dtype)
        return (
            case.name,
            times["jaxdl"],
            *(f"{found['speedups'][p]:.2f}x" if p in times else "skipped" for p in PEERS),
            f"{found['share_of_peak']:.0%} of {found['limit']}",
            f"{times['jaxdl'].compile:.2f} / {times['stock'].compile:.2f} s",
        )

    against = [f"vs {title}" for title in PEERS.values()]
    with workers(RIVALS) as (rivals, skipped):
        header = ("kernel", "jaxdl", *against, "share of peak", "compile, jaxdl / stock")
        print_table(header, map(row, cases))
    print()
    for peer, title in PEERS.items():
        if peer in skipped:
            print(f"{title} was skipped: {skipped[peer]}.")
            continue
        ratios = {name: found["speedups"][peer] for name, found in records.items()}
        mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
        print(f"Against {title}: geometric mean {mean:.2f}x, least {ratios[worst]:.2f}x ({worst}).")
    return {"peaks": dataclasses.asdict(peaks), "skipped": skipped, "kernels": records}


def loop_rows(steps: int = 8) -> Iterator[tuple[Any, ...]]:
    """A gradient step on a convolution's filter, `steps` times from Python and in one scan."""
    case, rng = Conv("loop", (32, 16, 16, 16), 3, 16), np.random.default_rng(0)
    shapes = (steps, *case.x), case.shapes[1]
    xs, w = (jnp.array(rng.standard_normal(shape, np.float32)) for shape in shapes)
    batches = list(xs)
    for name, convolve in (("jaxdl", case.ours), ("stock JAX", case.stock)):

        def step(w, x, convolve=convolve):
            dw, dx = jax.grad(lambda w, x: jnp.square(convolve(x, w)).mean(), (0, 1))(w, x)
            return w - 1e-3 * dw, dx.sum()

        one, scanned = jax.jit(step), jax.jit(functools.partial(lax.scan, step))
        times = race(
            {
                "outside": lambda one=one: functools.reduce(lambda w, x: one(w, x)[0], batches, w),
                "inside": lambda scanned=scanned: scanned(w, xs),
            }
        )
        outside, inside = (f"{t.median / steps * 1e3:.2f} ms" for t in times.values())
        yield name, outside, inside, f"{times['outside'].speedup_over(times['inside']):.2f}x"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help='a part of the names to run, or "scan"')
    add_shared_options(parser, rounds=5)
    options = parser.parse_args(arguments)
    wanted = options.only.lower()
    cases = [case for case in CASES if wanted in case.name.lower()]
    if not cases and wanted != "scan":
        parser.error(f"no kernel's name holds {options.only!r}; one is {CASES[0].name!r}")

    print_conditions(options)
    report: dict[str, Any] = {}
    if cases:
        report |= run_grid(cases, options.dtype, options.rounds)
    if not wanted or not cases:
        report["loop"] = list(loop_rows())
        header = ("float32 conv step, 32x16x16x16", "outside", "in lax.scan", "slowdown")
        print_table(header, report["loop"])
    write_figures(options, report)


if __name__ == "__main__":
    main()
