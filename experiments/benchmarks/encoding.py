"""The cost of encoding 4M floats at a density of 1e-3, in array copies."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from experiments.benchmarks.timing import machine, print_table, race
from jaxdl import parallel

SIZE, DENSITY = 4_000_000, 1e-3


def main() -> None:
    values = np.random.default_rng(0).standard_normal(SIZE, np.float32)
    threshold = np.quantile(abs(values), 1 - DENSITY).astype(np.float32)
    residual, capacity = jnp.asarray(values), round(SIZE * DENSITY)
    encode = jax.jit(functools.partial(parallel.encode, capacity=capacity))

    @jax.jit
    def choose_and_encode(residual, noise):
        chosen = parallel.Quantile(DENSITY).choose(0.0, 0.0, residual, noise)
        return encode(residual, chosen)

    count = int(encode(residual, threshold)[0].count)
    times = race(
        {
            "copy": functools.partial(jax.jit(jnp.copy), residual),
            "encode, with a new residual": functools.partial(encode, residual, threshold),
            "the same, choosing the threshold too": lambda: choose_and_encode(
                residual, np.uint32(1)
            ),
        },
        rounds=15,
    )
    print(f"{machine()}. {count:,} of {SIZE:,} entries are sent.")
    print_table(
        ("", "time", "copies"),
        ((name, time, f"{times['copy'].speedup_over(time):.1f}") for name, time in times.items()),
    )


if __name__ == "__main__":
    main()
