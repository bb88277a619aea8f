"""Classifies Fashion-MNIST: augmentation, AdamW, a warm-up and averaged weights.

The test set decides nothing: the figure reported is the last epoch's. fashion_data.py says where
the data is published.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax

import jaxdl
from experiments import fashion_data
from jaxdl import layers as L

BATCH_SIZE = 128


def block(filters: int) -> list[L.Layer]:
    return [L.Conv2D(filters, 3, use_bias=False), L.BatchNorm(), L.Activation("relu")]


def network() -> jaxdl.Sequential:
    return jaxdl.Sequential([
        *block(32), *block(32), L.MaxPool2D(2),
        *block(64), *block(64), L.MaxPool2D(2),
        *block(128), *block(128), L.MaxPool2D(2),
        L.Flatten(), L.Dropout(0.3),
        L.Output(10, loss=jaxdl.losses.CrossEntropy(label_smoothing=0.1)),
    ])  # fmt: skip


def augment(key: jax.Array, batch: jaxdl.MultiDataSet) -> jaxdl.MultiDataSet:
    """Mirrors half of the images, and moves each by up to a pixel either way."""

    def one(key: jax.Array, image: jax.Array) -> jax.Array:
        mirror_key, shift_key = jax.random.split(key)
        image = jnp.where(jax.random.bernoulli(mirror_key), image[:, ::-1], image)
        framed = jnp.pad(image, ((1, 1), (1, 1), (0, 0)), constant_values=image.min())
        top, left = jax.random.randint(shift_key, (2,), 0, 3)
        return jax.lax.dynamic_slice(framed, (top, left, 0), image.shape)

    return batch.replace(features=jax.vmap(one)(jax.random.split(key, len(batch)), batch.features))


def optimizer(steps: int) -> optax.GradientTransformation:
    """Biases and batch norm's scales have one axis, and do not decay."""
    rate = optax.warmup_cosine_decay_schedule(0.0, 4e-3, steps // 10, steps)
    return optax.adamw(rate, weight_decay=0.1, mask=lambda p: jax.tree.map(lambda a: a.ndim > 1, p))


def plot(history, path: Path) -> None:
    figure, axes = plt.subplots(figsize=(5, 3.2), layout="constrained")
    for name, label in (("accuracy", "training, augmented"), ("val_accuracy", "test, averaged")):
        axes.plot(history["epoch"], [100 * a for a in history[name]], "o-", label=label)
    axes.set(xlabel="epoch", ylabel="accuracy (%)", ylim=(85, 100))
    axes.legend()
    figure.suptitle("Fashion-MNIST")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    fashion_data.add_argument(parser)
    parser.add_argument("--epochs", type=int, default=14)
    parser.add_argument("--plot", type=Path, default=Path("fashion_mnist.png"))
    args = parser.parse_args()

    train, test = fashion_data.load(args.data)
    result = jaxdl.fit(
        network(),
        optimizer(args.epochs * -(-len(train) // BATCH_SIZE)),
        train,
        epochs=args.epochs,
        batch_size=BATCH_SIZE,
        augment=augment,
        ema=0.995,
        validation=test,
        metrics=["accuracy"],
        train_metrics=["accuracy"],
    )
    plot(result.history, args.plot)
    print(f"Test accuracy {result.history['val_accuracy'][-1]:.2%}; the curve is in {args.plot}.")


if __name__ == "__main__":
    main()
