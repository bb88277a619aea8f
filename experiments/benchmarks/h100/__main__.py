"""Compiles Adam steps for an H100, beside Flax's: kernels, bytes moved and temporaries."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import jax

from experiments.benchmarks.h100 import compiler
from experiments.benchmarks.h100.programs import NAMES, programs
from experiments.benchmarks.steps.options import some_of
from experiments.benchmarks.timing import print_table

DTYPES = ("bfloat16", "float32")


def rows(keys: list[str], dtypes: list[str], folder: Path | None) -> Iterator[list[str]]:
    for dtype in dtypes:
        for key in keys:
            ours, theirs = (
                compiler.measure(compiler.lower(*program), folder, f"{key}-{dtype}-{library}")
                for library, program in programs(key, dtype).items()
            )
            yield [NAMES[key], dtype, *compiler.compared(ours, theirs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    listed = ", ".join(f"{key}: {name}" for key, name in NAMES.items())
    parser.add_argument("--models", type=some_of(NAMES), default=list(NAMES), help=listed)
    parser.add_argument("--dtypes", type=some_of(DTYPES), default=list(DTYPES))
    compiler.add_keep_option(parser)
    options = parser.parse_args()

    print(f"JAX {jax.__version__}, compiled for an H100 and not run. jaxdl / Flax.")
    header = ["Adam step", "dtype", *compiler.COMPARED]
    print_table(header, rows(options.models, options.dtypes, options.keep))


if __name__ == "__main__":
    main()
