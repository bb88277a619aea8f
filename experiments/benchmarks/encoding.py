"""The cost of encoding 4M floats at a density of 1e-3, in array copies, and what packing
adds to a training step."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdl
from experiments.benchmarks.timing import machine, print_table, race
from jaxdl import layers as L
from jaxdl import parallel
from jaxdl.parallel import messages

SIZE, DENSITY = 4_000_000, 1e-3


def into_one_buffer(f, residual):
    """Reuses the result's memory. Faulting in fresh pages would swamp the copy, and flatter us."""
    compiled = jax.jit(lambda old, residual: f(residual), donate_argnums=0, keep_unused=True)
    last = [None, jnp.copy(residual)]

    def run():
        last[:] = compiled(last[1], residual)
        return last

    return run


def training_step(format: str):
    """Adam on an MLP of 4M parameters, with `ThresholdSharing()` held to one format."""
    net = jaxdl.Sequential([L.Dense(2048), L.Dense(1024), L.Output(10)], activation="relu")
    batch = np.random.default_rng(0).standard_normal((128, 1024), np.float32), np.arange(128) % 10
    trainer = jaxdl.Trainer(net, optax.adam(1e-4), strategy=parallel.ThresholdSharing())
    with mock.patch.object(messages, "smallest_format", return_value=format):
        last = list(trainer.step(trainer.init(jax.random.key(0), batch), batch))
    assert last[1].sharing.format == messages.CODES[format]

    def run():
        last[:] = trainer.step(last[0], batch)
        return last

    return run


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 4)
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
    steps = race({format: training_step(format) for format in ("indices", "packed")}, rounds=25)
    print_table(
        ("a step on 4 devices", "time", "relative"),
        ((name, t, f"{steps['indices'].speedup_over(t):.3f}") for name, t in steps.items()),
    )


if __name__ == "__main__":
    main()
