"""How long a step takes to compile, against Flax. Each sample is from a new process."""

import argparse
from collections.abc import Iterator

import numpy as np

from experiments.benchmarks.isolation import workers
from experiments.benchmarks.options import add_shared_options, print_conditions, write_figures
from experiments.benchmarks.steps.models import MODELS, Problem
from experiments.benchmarks.steps.options import add_models_option
from experiments.benchmarks.steps.suite import RIVALS, start
from experiments.benchmarks.timing import Timing, print_table

LIBRARIES = ("jaxdl", "flax")


def compile_times(problem: Problem, rounds: int) -> dict[str, Timing]:
    """By library, the first step less a usual one: tracing, lowering and compiling."""
    seconds: dict[str, list[float]] = {name: [] for name in LIBRARIES}
    for n in range(rounds):
        with workers({name: RIVALS[name] for name in LIBRARIES}) as (rivals, _):
            for name in LIBRARIES[:: -1 if n % 2 else 1]:
                first, _ = start(rivals[name], problem)
                seconds[name].append(first - rivals[name].call("seconds", 1))
    return {name: Timing(np.array(samples), samples[0]) for name, samples in seconds.items()}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_models_option(parser, MODELS)
    add_shared_options(parser, rounds=5)
    options = parser.parse_args(arguments)
    figures = {}

    def rows() -> Iterator[list[str]]:
        for key in options.models:
            times = compile_times(MODELS[key].problem(options.dtype), options.rounds)
            figures[key] = {name: timing.rounds.tolist() for name, timing in times.items()}
            ratio = times["flax"].speedup_over(times["jaxdl"])
            yield [f"({key}) {MODELS[key].name}", *map(str, times.values()), f"{ratio:.2f}x"]

    print_conditions(options)
    print_table(["compile time", "jaxdl", "Flax", "jaxdl's over Flax's"], rows())
    write_figures(options, {"models": figures})


if __name__ == "__main__":
    main()
