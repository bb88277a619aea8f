"""The layers for sequences and volumes against stock JAX, forward and forward plus backward."""

import argparse
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax import lax

from experiments.benchmarks.options import count
from experiments.benchmarks.timing import machine, print_table, race
from jaxdl import layers as L
from jaxdl.layers.base import Params

Function = Callable[[Params, jax.Array], jax.Array]


def conv3d(stride: int) -> Function:
    return lambda params, x: lax.conv_general_dilated(
        x, params["kernel"], (stride,) * 3, "SAME", dimension_numbers=("NDHWC", "DHWIO", "NDHWC")
    )


def conv1d_transpose(params: Params, x: jax.Array) -> jax.Array:
    return lax.conv_transpose(x, params["kernel"][::-1], (2,), "SAME")


def max_pool(window: tuple[int, ...], stride: tuple[int, ...]) -> Function:
    return lambda _, x: lax.reduce_window(
        x, -math.inf, lax.max, (1, *window, 1), (1, *stride, 1), "VALID"
    )


def avg_pool(window: tuple[int, ...]) -> Function:
    sizes = (1, *window, 1)
    return lambda _, x: lax.reduce_window(x, 0.0, lax.add, sizes, sizes, "VALID") / math.prod(sizes)


SEQUENCES, VOLUMES = (32, 512, 64), (4, 16, 32, 32, 16)
CASES: dict[str, tuple[L.Layer, tuple[int, ...], Function]] = {
    "Conv3D 3, first layer": (L.Conv3D(16, 3, use_bias=False), (2, 8, 32, 32, 1), conv3d(1)),
    "Conv3D 3": (L.Conv3D(32, 3, use_bias=False), (1, 8, 16, 16, 32), conv3d(1)),
    "Conv3D 3, stride 2": (
        L.Conv3D(32, 3, stride=2, use_bias=False),
        (2, 8, 16, 16, 16),
        conv3d(2),
    ),
    "Conv1DTranspose 4, stride 2": (
        L.Conv1DTranspose(32, 4, stride=2, use_bias=False),
        (8, 256, 64),
        conv1d_transpose,
    ),
    "MaxPool1D 2": (L.MaxPool1D(2), SEQUENCES, max_pool((2,), (2,))),
    "AvgPool1D 2": (L.AvgPool1D(2), SEQUENCES, avg_pool((2,))),
    "MaxPool3D 2": (L.MaxPool3D(2), VOLUMES, max_pool((2, 2, 2), (2, 2, 2))),
    "MaxPool3D 3, stride 2": (L.MaxPool3D(3, stride=2), VOLUMES, max_pool((3, 3, 3), (2, 2, 2))),
    "AvgPool3D 2": (L.AvgPool3D(2), VOLUMES, avg_pool((2, 2, 2))),
}


def with_gradients(f: Function) -> Callable[..., object]:
    def run(params: Params, x: jax.Array) -> object:
        y, pull_back = jax.vjp(f, params, x)
        return y, pull_back(y)

    return run


def compare(name: str, rounds: int) -> Iterator[str]:
    """The cells of a row. Raises unless the rivals agree."""
    layer, shape, stock = CASES[name]
    x = jax.device_put(np.random.default_rng(0).standard_normal(shape, np.float32))
    params, _ = layer.init(jax.random.key(0), x)

    def ours(params: Params, x: jax.Array) -> jax.Array:
        return layer.apply(params, {}, L.Context(), x).y

    yield from (name, str(shape))
    for pair in ((ours, stock), (with_gradients(ours), with_gradients(stock))):
        mine, theirs = (functools.partial(jax.jit(f), params, x) for f in pair)
        for a, b in zip(jax.tree.leaves(mine()), jax.tree.leaves(theirs()), strict=True):
            np.testing.assert_allclose(a, b, atol=1e-2 * np.abs(b).max(), err_msg=name)
        times = race({"jaxdl": mine, "stock": theirs}, rounds=rounds, seconds_per_turn=0.02)
        yield from (str(times["jaxdl"]), f"{times['jaxdl'].speedup_over(times['stock']):.2f}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=count, default=5, help="turns for each rival")
    rounds = parser.parse_args(arguments).rounds
    print(f"{machine()}. Above 1, jaxdl is faster than stock JAX.")
    header = ("layer", "input", "forward", "speed-up", "with backward", "speed-up")
    print_table(header, (list(compare(name, rounds)) for name in CASES))


if __name__ == "__main__":
    main()
