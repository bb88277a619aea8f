"""What a StatsListener with the default configuration adds to the time of a step in `fit`.

One run of `fit` goes through blocks of steps with the listener on and off in turn, so that drift in
the machine's speed hits both alike. A block ends only when its reports are stored. The batches have
Fashion-MNIST's shape; their values do not change the time.
"""

import argparse
import tempfile
import time

import jax
import numpy as np
import optax

import jaxdl
from experiments.benchmarks.steps.models import two_conv_net
from experiments.benchmarks.timing import Timing, machine, print_table
from jaxdl import layers as L
from jaxdl import stats

WARM_UP_BLOCKS = 4  # they compile both variants, and hold the first steps, which are all watched


class Alternating(stats.StatsListener):
    """Listens to the even blocks of steps, and times them all."""

    def __init__(self, block, *args, **options):
        super().__init__(*args, **options)
        self.block, self.ends = block, []

    def listens(self, step):
        return (step - 1) // self.block % 2 == 0

    def observes(self, step):
        return self.listens(step) and super().observes(step)

    def on_step(self, run):
        if self.listens(run.step):
            super().on_step(run)
        if run.step % self.block == 0:
            jax.block_until_ready(run.info)
            if self.listens(run.step):
                self.flush()
            self.ends.append(time.perf_counter())


def small_mlp():
    hidden = [L.Dense(units, activation="relu") for units in (256, 128)]
    return jaxdl.Sequential([L.Flatten(), *hidden, L.Output(10)])


def measure(net, block, rounds, frequency=10, **options):
    rng = np.random.default_rng(0)
    data = rng.random((128 * 100, 28, 28, 1), np.float32), rng.integers(0, 10, 128 * 100)
    config = stats.StatsConfig(reporting_frequency=frequency)
    with tempfile.TemporaryDirectory() as folder:
        listener = Alternating(block, folder, config, **options)
        steps = block * (WARM_UP_BLOCKS + 2 * rounds)
        jaxdl.fit(net, optax.adam(1e-3), data, steps=steps, listeners=[listener], progress=False)
        assert len(stats.read(folder)) == steps // 2 // frequency
    seconds = np.diff(listener.ends)[WARM_UP_BLOCKS - 1 :] / block
    low, middle, high = np.percentile(seconds[0::2] / seconds[1::2] - 1, [25, 50, 75])
    added = f"{middle:+.1%} ({low:+.1%} to {high:+.1%})"
    return Timing(seconds[1::2], 0), Timing(seconds[0::2], 0), added


CASES = {
    "cnn": lambda: measure(two_conv_net(), 10, 30),
    "mlp": lambda: measure(small_mlp(), 100, 12),
    "mlp-every-100": lambda: measure(small_mlp(), 100, 12, frequency=100),
    "mlp-watched": lambda: measure(small_mlp(), 100, 8, watch_every_step=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    names = parser.parse_args().cases
    print(f"{machine()}, batches of 128. Medians, with quartiles.")
    print_table(
        ("case", "step without", "step with", "added"), ((name, *CASES[name]()) for name in names)
    )


if __name__ == "__main__":
    main()
