"""The most arithmetic and memory traffic that JAX gets out of this machine."""

import dataclasses

import jax
import jax.numpy as jnp

from experiments.benchmarks.timing import race


@dataclasses.dataclass(frozen=True)
class Peaks:
    """Per second. Bytes count reads and writes alike."""

    flops: float
    bytes: float

    def share(self, flops: int, bytes_moved: int, seconds: float) -> tuple[float, str]:
        """The share of the peak that limits this work more, and that peak's name."""
        least = max((flops / self.flops, "FLOPs"), (bytes_moved / self.bytes, "bandwidth"))
        return least[0] / seconds, least[1]


def measure_peaks(dtype: str) -> Peaks:
    """The best rounds of a large matmul, and of a copy too large for the caches."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    source, target = jnp.ones(2**26), jnp.zeros(2**26)
    # Into reused memory, or it would time page faults.
    overwrite = jax.jit(lambda target, source: -source, donate_argnums=0, keep_unused=True)

    def copy() -> jax.Array:
        nonlocal target
        target = overwrite(target, source)
        return target

    times = race({"matmul": lambda: matrix @ matrix, "copy": copy}, rounds=5, seconds_per_turn=0.1)
    matmul_seconds, copy_seconds = (float(timing.rounds.min()) for timing in times.values())
    return Peaks(2 * size**3 / matmul_seconds, 2 * source.nbytes / copy_seconds)
