"""Accuracy against bytes sent on Fashion-MNIST, for four workers of 64 rows each.

Each scheme has the same seeds, epochs and learning-rate schedule. Bytes are what a worker handed to
the collective, padding and headers included. fashion_data.py says where the data is published.
"""

import argparse
import json
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxdl
from experiments import fashion_data
from experiments.benchmarks.timing import machine, print_table
from jaxdl import layers as L
from jaxdl import parallel

WORKERS, BATCH_SIZE = 4, 256
SCHEMES = {
    "dense": parallel.AllReduce(),
    "averaging every 5": parallel.ParameterAveraging(frequency=5),
    # Its defaults, but averaged: summing four workers' updates would quadruple the learning rate.
    "DL4J's scheme": parallel.ThresholdSharing(
        threshold=parallel.Adaptive(), residual=parallel.Clipping(), lookahead=False
    ),
    "jaxdl's, rescale_adam=False": parallel.ThresholdSharing(rescale_adam=False),
    "jaxdl's default": parallel.ThresholdSharing(),
}
MLP = jaxdl.Sequential([L.Flatten(), L.Dense(256), L.Dense(128), L.Output(10)], activation="relu")
CNN = jaxdl.Sequential([
    L.Conv2D(8, 3), L.BatchNorm(), L.Activation("relu"), L.MaxPool2D(2),
    L.Conv2D(16, 3), L.BatchNorm(), L.Activation("relu"), L.MaxPool2D(2),
    L.Flatten(), L.Dense(128, activation="relu"), L.Output(10),
])  # fmt: skip
# The network, the optimiser for a schedule, the peak learning rate and the epochs.
STUDIES = {
    "mlp-adam": (MLP, optax.adam, 2e-3, 5),
    "mlp-sgd": (MLP, lambda rate: optax.sgd(rate, 0.9, nesterov=True), 0.05, 5),
    "cnn-adam": (CNN, optax.adam, 2e-3, 3),
}


def measure(study, strategy, train, test, seeds):
    """The test accuracy of each seed, and the mean bytes a step."""
    net, make_optimizer, rate, epochs = STUDIES[study]
    schedule = optax.cosine_decay_schedule(rate, epochs * -(-len(train) // BATCH_SIZE))
    # One trainer for all seeds, so that the step is compiled once.
    trainer = jaxdl.Trainer(net, make_optimizer(schedule), strategy=strategy)
    accuracies, sent = [], []
    for seed in range(seeds):
        ts = trainer.init(jax.random.key(seed), train[:BATCH_SIZE])
        for epoch in range(epochs):
            for batch in train.batches(BATCH_SIZE, seed=(seed, epoch)):
                ts, info = trainer.step(ts, batch)
                sent.append(info.bytes_sent)
        accuracies.append(jaxdl.evaluate(net, *trainer.variables(ts), test)["accuracy"])
    return {"accuracies": accuracies, "bytes": float(np.mean(jax.device_get(sent), dtype=float))}


def rows(results):
    for study, schemes in results.items():
        for scheme, found in ((name, schemes[name]) for name in SCHEMES if name in schemes):
            dense, accuracies = schemes["dense"], 100 * np.array(found["accuracies"])
            yield (
                study,
                scheme,
                f"{dense['bytes'] / found['bytes']:.3g}x",
                f"{accuracies.mean():.2f}% ({accuracies.min():.2f} to {accuracies.max():.2f})",
                f"{accuracies.mean() - 100 * np.mean(dense['accuracies']):+.2f}",
            )


def plot(results, path: Path) -> None:
    figure, axes = plt.subplots(
        1, len(results), figsize=(10, 3.3), layout="constrained", squeeze=False
    )
    for axis, (study, schemes) in zip(axes[0], results.items(), strict=True):
        for scheme, found in schemes.items():
            color = f"C{list(SCHEMES).index(scheme)}"
            accuracies = 100 * np.array(found["accuracies"])
            spread = [
                [accuracies.mean() - accuracies.min()],
                [accuracies.max() - accuracies.mean()],
            ]
            axis.errorbar(
                found["bytes"],
                accuracies.mean(),
                spread,
                fmt="o",
                color=color,
                capsize=3,
                label=scheme,
            )
        axis.set(title=study, xscale="log", xlabel="bytes a step from each worker")
    axes[0, 0].set(ylabel="test accuracy (%)")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    fashion_data.add_argument(parser)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--results", type=Path, help="a JSON file to add to, for running in parts")
    parser.add_argument("--plot", type=Path, default=Path("compression.png"))
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", WORKERS)

    train, test = fashion_data.load(args.data)
    results = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    for study in args.studies:
        done = results.setdefault(study, {})
        for scheme in dict.fromkeys([*({"dense"} - set(done)), *args.schemes]):
            if "rescale_adam" in scheme and study != "mlp-adam":
                continue
            done[scheme] = measure(study, SCHEMES[scheme], train, test, args.seeds)
            print(study, scheme, done[scheme], flush=True)
            if args.results:
                args.results.write_text(json.dumps(results))
    print(f"{machine()}, {jax.device_count()} workers")
    print_table(("study", "scheme", "smaller by", "accuracy (range)", "points"), rows(results))
    plot(results, args.plot)


if __name__ == "__main__":
    main()
