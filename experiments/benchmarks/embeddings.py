"""Steps of a click model with 512 ids a batch, by the size of its table and how it is updated.

`--huge` trains a 1.14M x 512 table with SGD on two devices instead, which takes about 12 GB.
"""

import argparse

import jax
import numpy as np
import optax

import jaxdl
from experiments.benchmarks.timing import machine, print_table, race
from jaxdl import layers as L
from jaxdl import parallel

ROWS = 512


def click_model(size: int, width: int, sparse: bool = True) -> jaxdl.Graph:
    nodes = {
        "embed": (L.Embedding(size, width, sparse=sparse), "ip"),
        "merge": (L.Merge(), "embed", "other"),
        "hidden": (L.Dense(10, activation="leaky_relu"), "merge"),
        "click": (L.Output(1, loss="binary_cross_entropy"), "hidden"),
    }
    return jaxdl.Graph(["ip", "other"], nodes, ["click"])


class Stepper:
    """Takes a step on each call, going round 16 batches of random ids."""

    def __init__(self, net: jaxdl.Graph, optimizer, strategy=None) -> None:
        rng, size = np.random.default_rng(0), net.nodes["embed"][0].size
        ids = rng.integers(0, size, (16, ROWS), np.int32)
        others = rng.standard_normal((16, ROWS, 32), np.float32)
        self.batches = [
            jaxdl.MultiDataSet([ip, other], other[:, 0] > 0)
            for ip, other in zip(ids, others, strict=True)
        ]
        self.trainer = jaxdl.Trainer(net, optimizer, strategy=strategy)
        self.ts = self.trainer.init(jax.random.key(0), self.batches[0])

    def __call__(self):
        self.batches.append(self.batches.pop(0))
        self.ts, info = self.trainer.step(self.ts, self.batches[0])
        return info


def table_sizes() -> None:
    nets = {
        "sparse, 10,000 x 64": click_model(10_000, 64),
        "sparse, 1M x 64": click_model(1_000_000, 64),
        "dense, 1M x 64": click_model(1_000_000, 64, sparse=False),
    }
    times = race({name: Stepper(net, optax.adam(1e-3)) for name, net in nets.items()})
    large = times["sparse, 1M x 64"]
    rows = ((name, each, f"{large.speedup_over(each):.2f}") for name, each in times.items())
    print_table(("Adam step", "time", "relative to sparse 1M"), rows)


def huge_rows():
    for strategy in (
        parallel.AllReduce(),
        parallel.ParameterAveraging(5),
        parallel.ThresholdSharing(),
    ):
        step = Stepper(click_model(1_140_000, 512), optax.sgd(0.1), strategy)
        first = float(step().loss)
        infos = jax.device_get([step() for _ in range(160)])
        largest = max(info.bytes_sent for info in infos)
        del step
        yield (
            type(strategy).__name__,
            f"{largest / 1e6:.2f} MB",
            f"{first:.3f} to {infos[-1].loss:.3f}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--huge", action="store_true")
    if parser.parse_args().huge:
        jax.config.update("jax_num_cpu_devices", 2)
        print_table(("1.14M x 512 on 2 devices", "largest message", "loss"), huge_rows())
    else:
        table_sizes()
    print(machine())


if __name__ == "__main__":
    main()
