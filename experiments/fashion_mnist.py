"""Trains a two-convolution network on Fashion-MNIST and plots its learning curve.

The test set decides nothing: the figure reported is the last epoch's. fashion_data.py says where
the data is published.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import optax

import jaxdl
from experiments import fashion_data
from jaxdl import layers as L

BATCH_SIZE = 128


def network() -> jaxdl.Sequential:
    return jaxdl.Sequential([
        L.Conv2D(32, 3), L.BatchNorm(), L.Activation("relu"), L.MaxPool2D(2),
        L.Conv2D(64, 3), L.BatchNorm(), L.Activation("relu"), L.MaxPool2D(2),
        L.Flatten(), L.Dense(128, activation="relu"), L.Dropout(0.3),
        L.Output(10, loss="cross_entropy"),
    ])  # fmt: skip


def plot(history, path: Path) -> None:
    figure, (losses, accuracy) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    losses.plot(history["epoch"], history["loss"], "o-", label="training")
    losses.plot(history["epoch"], history["val_loss"], "o-", label="test")
    losses.set(xlabel="epoch", ylabel="cross-entropy")
    losses.legend()
    accuracy.plot(history["epoch"], [100 * a for a in history["val_accuracy"]], "o-", color="C1")
    accuracy.set(xlabel="epoch", ylabel="test accuracy (%)")
    figure.suptitle("Fashion-MNIST")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    fashion_data.add_argument(parser)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--plot", type=Path, default=Path("fashion_mnist.png"))
    args = parser.parse_args()

    train, test = fashion_data.load(args.data)
    steps = args.epochs * -(-len(train) // BATCH_SIZE)
    optimizer = optax.adamw(optax.cosine_onecycle_schedule(steps, 2e-3, 0.15), weight_decay=0.05)
    result = jaxdl.fit(
        network(), optimizer, train, epochs=args.epochs, batch_size=BATCH_SIZE, validation=test
    )
    plot(result.history, args.plot)
    print(f"Test accuracy {result.history['val_accuracy'][-1]:.2%}; the curve is in {args.plot}.")


if __name__ == "__main__":
    main()
