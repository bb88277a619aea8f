"""Whole Adam steps of seven models, against Flax, Keras and PyTorch where they are installed."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from typing import Any

from experiments.benchmarks.options import add_shared_options, print_conditions, write_figures
from experiments.benchmarks.steps.models import CONVOLUTIONAL, MODELS
from experiments.benchmarks.steps.options import add_models_option, some_of
from experiments.benchmarks.steps.suite import TITLES, Result, measure
from experiments.benchmarks.timing import megabytes, print_table

PEERS = ("flax", "keras", "torch")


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
            peers = [peer for peer in self.peers if peer not in self.skipped]
            self.results[key], skipped = measure(MODELS[key].problem(self.dtype), peers, **schedule)
            self.skipped |= skipped
            yield self.row(key, lambda result: str(result.timing))

    def header(self, title: str) -> list[str]:
        return [title, *(TITLES[name] for name in ("jaxdl", *self.peers))]

    def row(self, key: str, cell: Callable[[Result], str]) -> list[str]:
        results = [self.results[key].get(name) for name in ("jaxdl", *self.peers)]
        return [f"({key}) {MODELS[key].name}", *(cell(r) if r else "skipped" for r in results)]

    def geometric_means(self) -> dict[str, float]:
        """Over the convolutional models, and only if all of them were run."""
        if not set(CONVOLUTIONAL) <= set(self.results):
            return {}
        each = [speedups(self.results[key]) for key in CONVOLUTIONAL]
        return {peer: statistics.geometric_mean(s[peer] for s in each) for peer in each[0]}

    def print_comparisons(self) -> None:
        ratios = {f"({k}) {MODELS[k].name}": speedups(r) for k, r in self.results.items()}
        if means := self.geometric_means():
            ratios["(a) to (d), geometric mean"] = means
        rows = [
            [title, *(f"{ratio[p]:.2f}x" if p in ratio else "skipped" for p in self.peers)]
            for title, ratio in ratios.items()
        ]
        if self.peers:
            print_table(["jaxdl's speed against", *(TITLES[peer] for peer in self.peers)], rows)
        for title, cell in (
            ("compile time", lambda result: f"{result.timing.compile:.2f} s"),
            ("peak memory", lambda result: megabytes(result.peak_bytes)),
            ("XLA's buffers for a step", lambda result: megabytes(result.planned_bytes)),
        ):
            print_table(self.header(title), (self.row(key, cell) for key in self.results))
        for peer, reason in self.skipped.items():
            print(f"\n{TITLES[peer]} was skipped: {reason}.")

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
