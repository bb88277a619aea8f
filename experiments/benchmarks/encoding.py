"""The cost of encoding 4M floats at a density of 1e-3, in array copies."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from experiments.benchmarks.timing import machine, print_table, race
from jaxdl import parallel

SIZE, DENSITY = 4_000_000, 1e-3


def into_one_buffer(f, residual):
    """Reuses the result's memory. Faulting in fresh pages would swamp the copy, and flatter us."""
    compiled = jax.jit(lambda old, residual: f(residual), donate_argnums=0, keep_unused=True)
    last = [None, jnp.copy(residual)]

    def run():
        last[:] = compiled(last[1], residual)
        return last

    return run


def main() -> None:
    values = np.random.default_rng(0).standard_normal(SIZE, np.float32)
    threshold = np.quantile(abs(values), 1 - DENSITY).astype(np.float32)
    residual, capacity = jnp.asarray(values), round(SIZE * DENSITY)
    encode = functools.partial(parallel.encode, capacity=capacity)

    def choose_and_encode(residual):
        context = parallel.ThresholdContext(residual, 0, 0.0, 0.0, jax.random.key(0))
        return encode(residual, parallel.Quantile(DENSITY).choose(context), format="packed")

    count = int(encode(residual, threshold)[0].count)
    rivals = {
        "copy": lambda residual: (None, jnp.copy(residual)),
        "encode, with a new residual": lambda residual: encode(residual, threshold),
        "the same, packed": lambda residual: encode(residual, threshold, format="packed"),
        "the same, choosing the threshold too": choose_and_encode,
    }
    times = race({name: into_one_buffer(f, residual) for name, f in rivals.items()}, rounds=15)
    print(f"{machine()}. {count:,} of {SIZE:,} entries are sent.")
    print_table(
        ("", "time", "copies"),
        ((name, time, f"{times['copy'].speedup_over(time):.1f}") for name, time in times.items()),
    )


if __name__ == "__main__":
    main()
