"""Whole Adam steps of fourteen models, against Flax, Keras and PyTorch where they are installed."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from typing import Any

from experiments.benchmarks.options import add_shared_options, print_conditions, write_figures
from experiments.benchmarks.steps.models import GROUPS, MODELS
from experiments.benchmarks.steps.options import add_models_option, some_of
from experiments.benchmarks.steps.suite import TITLES, Result, measure
from experiments.benchmarks.timing import megabytes, print_table

PEERS = ("flax", "keras", "torch", "compiled", "accelerated")


def speedups(results: dict[str, Result]) -> dict[str, float]:
    ours = results["jaxdl"].timing
    return {peer: ours.speedup_over(results[peer].timing) for peer in PEERS if peer in results}


class Report:
    """Each table has a row for each model and a column for each library."""

    def __init__(self, peers: list[str], dtype: str) -> None:
        self.peers, self.dtype = peers, dtype
        self.results: dict[str, dict[str, Result]] = {}
        self.skipped: dict[str, str] = {}

    def measured_rows(self, keys: list[str], **schedule: Any) -> Iterator[list[str]]:
        for key in keys:
            problem = MODELS[key].problem(self.dtype)
            self.results[key], skipped = measure(problem, self.peers, **schedule)
            self.skipped |= skipped
            yield self.row(key, lambda result: str(result.timing))

    def header(self, title: str) -> list[str]:
        return [title, *(TITLES[name] for name in ("jaxdl", *self.peers))]

    def row(self, key: str, cell: Callable[[Result], str]) -> list[str]:
        results = [self.results[key].get(name) for name in ("jaxdl", *self.peers)]
        return [f"({key}) {MODELS[key].name}", *(cell(r) if r else "skipped" for r in results)]

    def geometric_means(self) -> dict[str, dict[str, float]]:
        """For each group that was run whole, against the peers that ran all of it."""
        means = {}
        for title, keys in GROUPS.items():
            if set(keys) <= set(self.results):
                each = [speedups(self.results[key]) for key in keys]
                peers = [peer for peer in self.peers if all(peer in s for s in each)]
                means[title] = {p: statistics.geometric_mean(s[p] for s in each) for p in peers}
        return means

    def print_comparisons(self) -> None:
        ratios = {f"({k}) {MODELS[k].name}": speedups(r) for k, r in self.results.items()}
        ratios |= {f"{title}, geometric mean": m for title, m in self.geometric_means().items()}
        rows = [
            [title, *(f"{ratio[p]:.2f}x" if p in ratio else "skipped" for p in self.peers)]
            for title, ratio in ratios.items()
        ]
        if self.peers:
            print_table(["jaxdl's speed against", *(TITLES[peer] for peer in self.peers)], rows)
        if gains := self.gains_of_accelerating():
            print_table(["accelerate", "Flax's speed over its own without"], gains)
        for title, cell in (
            ("compile time", lambda result: f"{result.timing.compile:.2f} s"),
            ("peak memory", lambda result: megabytes(result.peak_bytes)),
            ("XLA's buffers for a step", lambda result: megabytes(result.planned_bytes)),
        ):
            print_table(self.header(title), (self.row(key, cell) for key in self.results))
        for peer, reason in self.skipped.items():
            print(f"\n{TITLES[peer]} was skipped: {reason}.")

    def gains_of_accelerating(self) -> list[list[str]]:
        return [
            [
                f"({key}) {MODELS[key].name}",
                f"{r['accelerated'].timing.speedup_over(r['flax'].timing):.2f}x",
            ]
            for key, r in self.results.items()
            if {"flax", "accelerated"} <= r.keys()
        ]

    def record(self) -> dict[str, Any]:
        models = {
            key: {
                "name": MODELS[key].name,
                "speedups": speedups(results),
                "rivals": {name: result.record() for name, result in results.items()},
            }
            for key, results in self.results.items()
        }
        return {
            "skipped": self.skipped,
            "geometric_means": self.geometric_means(),
            "models": models,
        }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_models_option(parser, MODELS)
    parser.add_argument("--peers", type=some_of(PEERS), default=list(PEERS), help=",".join(PEERS))
    add_shared_options(parser, rounds=7)
    options = parser.parse_args(arguments)

    print_conditions(options)
    report = Report(options.peers, options.dtype)
    rows = report.measured_rows(options.models, rounds=options.rounds)
    print_table(report.header("Adam step"), rows)
    report.print_comparisons()
    write_figures(options, report.record())


if __name__ == "__main__":
    main()
