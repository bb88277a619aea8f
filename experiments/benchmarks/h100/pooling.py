"""Compiles max pooling with its gradient for an H100, beside `lax.reduce_window` as Flax has it."""

import argparse
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp

from experiments.benchmarks.h100 import compiler
from experiments.benchmarks.timing import print_table
from jaxdl import kernels

IMAGES = jax.ShapeDtypeStruct((128, 56, 56, 64), jnp.bfloat16)
WINDOWS_AND_STRIDES = ((2, 2), (3, 2), (3, 1), (5, 1), (7, 3), (13, 1))


def lower(pool: Callable[[jax.Array], jax.Array]) -> jax.stages.Lowered:
    def both_passes(x: jax.Array, dout: jax.Array) -> tuple[jax.Array, jax.Array]:
        out, pull_back = jax.vjp(pool, x)
        # In a network, the backward pass comes long after.
        out, pull_back, dout = jax.lax.optimization_barrier((out, pull_back, dout))
        return out, *pull_back(dout)

    return compiler.lower(jax.jit(both_passes), IMAGES, jax.eval_shape(pool, IMAGES))


def rows(folder: Path | None) -> Iterator[list[str]]:
    for size, stride in WINDOWS_AND_STRIDES:
        same = {"padding": "SAME"}
        pools = (
            functools.partial(kernels.max_pool, window=size, stride=stride, **same),
            functools.partial(nn.max_pool, window_shape=(size,) * 2, strides=(stride,) * 2, **same),
        )
        figures = (compiler.measure(lower(pool), folder, f"pool-{size}-{stride}") for pool in pools)
        yield [f"{size} x {size}, stride {stride}", *compiler.compared(*figures)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    compiler.add_keep_option(parser)
    options = parser.parse_args()
    print(f"JAX {jax.__version__}, compiled for an H100 and not run. jaxdl / Flax.")
    print_table(["Max pool", *compiler.COMPARED], rows(options.keep))


if __name__ == "__main__":
    main()
