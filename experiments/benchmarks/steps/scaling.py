"""How a small conv net's step grows with 10 times the batch, and with 10 times the depth."""

import argparse
import functools
from typing import Any

import jaxdl
from experiments.benchmarks.isolation import workers
from experiments.benchmarks.options import add_shared_options, print_conditions, write_figures
from experiments.benchmarks.steps.models import Model, conv, normalized
from experiments.benchmarks.steps.suite import RIVALS, Result, finish, start
from experiments.benchmarks.timing import megabytes, print_table
from jaxdl import layers as L

IMAGE = (32, 32, 16)  # as many channels as every layer has, so that the layers are all alike


def conv_stack(depth: int, **options: Any) -> jaxdl.Graph:
    layers = [layer for _ in range(depth) for layer in normalized(conv(IMAGE[-1]))]
    return jaxdl.Sequential([*layers, L.GlobalAvgPool(), L.Output(10)], **options)


MODELS = [
    Model(f"batch {rows}, depth {depth}", functools.partial(conv_stack, depth), (rows, *IMAGE))
    for rows, depth in ((32, 3), (320, 3), (32, 30))
]


def row(name: str, result: Result, base: Result) -> list[Any]:
    def memory(size: int | None, base_size: int | None) -> str:
        return megabytes(size) + (f", {size / base_size:.1f}x" if size and base_size else "")

    return [
        name,
        f"{result.timing}, {base.timing.speedup_over(result.timing):.1f}x",
        memory(result.peak_bytes, base.peak_bytes),
        memory(result.planned_bytes, base.planned_bytes),
        f"{result.timing.compile:.1f} s",
    ]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_shared_options(parser, rounds=7)
    options = parser.parse_args(arguments)

    print_conditions(options)
    with workers({model.name: RIVALS["jaxdl"] for model in MODELS}) as (rivals, _):
        starts = {m.name: start(rivals[m.name], m.problem(options.dtype, 1)) for m in MODELS}
        results = finish(rivals, starts, options.rounds)
    print_table(
        ("conv, batch norm, ReLU", "Adam step", "peak memory", "XLA's buffers", "compile"),
        (row(name, result, results[MODELS[0].name]) for name, result in results.items()),
    )
    write_figures(options, {"sizes": {name: result.record() for name, result in results.items()}})


if __name__ == "__main__":
    main()
