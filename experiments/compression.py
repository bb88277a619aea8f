"""Accuracy against bytes sent on Fashion-MNIST, for four workers of 64 rows each.

Each scheme has the same seeds, epochs and learning-rate schedule. Bytes are what a worker handed to
the collective, padding and headers included. fashion_data.py says where the data is published.
To choose between settings use --validate, which leaves the test set alone.
"""

import argparse
import json
from pathlib import Path

import jax
import numpy as np
import optax

import jaxdl
from experiments import fashion_data
from experiments.benchmarks.timing import machine, print_table
from experiments.compressors import PowerSGD, TopK
from jaxdl import layers as L
from jaxdl import parallel

WORKERS, BATCH_SIZE = 4, 256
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


def schemes(shapes=()):
    """By names of the form "family: settings". `shapes` are those of the params."""

    def sharing(every, density):
        return parallel.ThresholdSharing(every=every, threshold=parallel.Quantile(density))

    def coded(codec, every):
        return parallel.ThresholdSharing(codec=codec, every=every, rescale_adam=True)

    def diloco(frequency):
        outer = optax.sgd(0.7, momentum=0.9, nesterov=True)
        return parallel.ParameterAveraging(
            frequency, outer_optimizer=outer, average_optimizer_state=False
        )

    sharings = (8, 0.007), (32, 0.01), (64, 0.007), (128, 0.0035)
    return {
        "dense": parallel.AllReduce(),
        "averaging: every 5": parallel.ParameterAveraging(frequency=5),
        # Its defaults, but averaged: summing four workers' updates would quadruple the rate.
        "Deeplearning4j's": parallel.ThresholdSharing(
            threshold=parallel.Adaptive(), residual=parallel.Clipping(), lookahead=False
        ),
        "sharing: default": parallel.ThresholdSharing(),
        **{f"sharing: every {n}, {density}": sharing(n, density) for n, density in sharings},
        **{f"DiLoCo: every {n}": diloco(n) for n in (50, 200)},
        **{f"top-k: every {n}, 0.002": coded(TopK(0.002), n) for n in (1, 8, 32)},
        **{f"PowerSGD: every {n}, rank 1": coded(PowerSGD(shapes), n) for n in (1, 12, 48)},
    }


def mean_bytes(sent) -> float:
    """From each step's `bytes_sent`. A run that stops within a round ends with an exchange."""
    sent = np.asarray(jax.device_get(sent), float)
    return float((sent.sum() + (sent.max() if sent[-1] == 0 else 0)) / len(sent))


def measure(study, scheme, train, held_out, seeds):
    """Each seed's accuracy and mean bytes a step."""
    net, make_optimizer, rate, epochs = STUDIES[study]
    schedule = optax.cosine_decay_schedule(rate, epochs * -(-len(train) // BATCH_SIZE))
    params, _ = jax.eval_shape(net.init, jax.random.key(0), train[:1])
    strategy = schemes(tuple(leaf.shape for leaf in jax.tree.leaves(params)))[scheme]
    # One trainer for all seeds, so that the step is compiled once.
    trainer = jaxdl.Trainer(net, make_optimizer(schedule), strategy=strategy)
    for seed in seeds:
        ts, sent = trainer.init(jax.random.key(seed), train[:BATCH_SIZE]), []
        for epoch in range(epochs):
            for batch in train.batches(BATCH_SIZE, seed=(seed, epoch)):
                ts, info = trainer.step(ts, batch)
                sent.append(info.bytes_sent)
        accuracy = jaxdl.evaluate(net, *trainer.variables(ts), held_out)["accuracy"]
        yield {"accuracy": 100 * accuracy, "bytes": mean_bytes(sent)}


def summaries(found):
    """By scheme: how many times smaller than dense it is, and each seed's accuracy."""
    for scheme in filter(found.get, schemes()):
        smaller = found["dense"][0]["bytes"] / np.mean([run["bytes"] for run in found[scheme]])
        yield scheme, smaller, np.array([run["accuracy"] for run in found[scheme]])


def rows(results):
    for study, found in results.items():
        dense = np.mean([run["accuracy"] for run in found["dense"]])
        for scheme, smaller, each in summaries(found):
            accuracy = f"{each.mean():.2f}% ({each.min():.2f} to {each.max():.2f})"
            yield (
                study,
                scheme,
                f"{smaller:,.1f}x",
                len(each),
                accuracy,
                f"{each.mean() - dense:+.2f}",
            )


def plot(study, found, path: Path) -> None:
    """A line for each family of schemes, with the seeds' range."""
    import matplotlib.pyplot as plt

    figure, axis = plt.subplots(figsize=(8, 4.2), layout="constrained")
    families = {}
    for scheme, smaller, each in summaries(found):
        point = smaller, each.mean(), each.mean() - each.min(), each.max() - each.mean()
        families.setdefault(scheme.split(":")[0], []).append(point)
    for (family, points), marker in zip(families.items(), "s^vodPX", strict=False):
        x, y, *spread = zip(*points, strict=True)
        axis.errorbar(x, y, np.abs(spread), marker=marker, capsize=3, label=family)
    axis.axhline(families["dense"][0][1], color="grey", linestyle=":")
    axis.set(
        title=study, xscale="log", xlabel="times fewer bytes than dense", ylabel="accuracy (%)"
    )
    axis.xaxis.set_major_formatter("{x:,.0f}")
    axis.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    fashion_data.add_argument(parser)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--schemes", nargs="+", choices=schemes(), default=list(schemes()))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--validate", action="store_true", help="hold out a sixth of the rows")
    parser.add_argument("--results", type=Path, help="a JSON file to add to, for running in parts")
    parser.add_argument("--plot", type=Path, help="where to draw the first study")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", WORKERS)

    train, held_out = fashion_data.load(args.data)
    if args.validate:
        train, held_out = train.split(5 / 6, seed=0)
    results = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    for study in args.studies:
        key = study + ", validation" * args.validate
        for scheme in dict.fromkeys(["dense", *args.schemes]):
            done = results.setdefault(key, {}).setdefault(scheme, [])
            for run in measure(study, scheme, train, held_out, range(len(done), args.seeds)):
                done.append(run)
                print(key, scheme, run, flush=True)
                if args.results:
                    args.results.write_text(json.dumps(results))
    print(f"{machine()}, {jax.device_count()} workers")
    print_table(("study", "scheme", "smaller by", "seeds", "accuracy", "points"), rows(results))
    if args.plot:
        plot(*next(iter(results.items())), args.plot)


if __name__ == "__main__":
    main()
