"""Trains a U-Net to outline and name the items in scenes that are composed from Fashion-MNIST.

The validation scenes are made of the test set's items. fashion_data.py says where the data is
published.
"""

import argparse

import numpy as np
import optax

import jaxdl
from experiments import fashion_data
from jaxdl import layers as L

SIDE, ITEMS, CLASSES, BATCH_SIZE = 48, 3, 11, 16
UNCLEAR = 255


def scenes(items: jaxdl.MultiDataSet, count: int, seed: int) -> jaxdl.MultiDataSet:
    """Items that overlap on noise. Class 0 is the background, and faint pixels have no label."""
    rng = np.random.default_rng(seed)
    brightness = (items.features[..., 0] - items.features.min()) / np.ptp(items.features)
    images = rng.uniform(0, 0.2, (count, SIDE, SIDE)).astype(np.float32)
    labels = np.zeros(images.shape, np.uint8)
    for scene in np.repeat(np.arange(count), ITEMS):
        item, (top, left) = rng.integers(len(items)), rng.integers(SIDE - 27, size=2)
        place, pixels = np.s_[scene, top : top + 28, left : left + 28], brightness[item]
        images[place] = np.where(pixels > 0.02, pixels, images[place])
        labels[place][pixels > 0.02] = UNCLEAR
        labels[place][pixels > 0.1] = items.labels[item] + 1
    return jaxdl.MultiDataSet(images[..., None], labels)


def block(filters: int, *first: L.Layer) -> jaxdl.Sequential:
    unit = [L.Conv2D(filters, 3, use_bias=False), L.BatchNorm(), L.Activation("relu")]
    return jaxdl.Sequential([*first, *unit, *unit])


def u_net() -> jaxdl.Graph:
    widths = (16, 32, 48, 96)
    nodes, last = {"down_0": (block(widths[0]), "image")}, "down_3"
    for level in (1, 2, 3):
        nodes[f"down_{level}"] = (block(widths[level], L.MaxPool2D(2)), f"down_{level - 1}")
    for level in (2, 1, 0):
        nodes[f"wider_{level}"] = (L.Conv2DTranspose(widths[level], 2, stride=2), last)
        last = f"up_{level}"
        nodes[f"joined_{level}"] = (L.Merge(), f"wider_{level}", f"down_{level}")
        nodes[last] = (block(widths[level]), f"joined_{level}")
    loss = jaxdl.losses.CrossEntropy(class_weights=[0.5] + [1] * 10, ignore=UNCLEAR)
    return jaxdl.Graph(["image"], nodes | {"mask": (L.Output(CLASSES, loss=loss), last)}, ["mask"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    fashion_data.add_argument(parser)
    parser.add_argument("--steps", type=int, default=800)
    args = parser.parse_args()

    train, test = fashion_data.load(args.data)
    result = jaxdl.fit(
        u_net(),
        optax.adamw(optax.warmup_cosine_decay_schedule(0.0, 5e-3, args.steps // 10, args.steps)),
        scenes(train, args.steps * BATCH_SIZE, seed=0),
        epochs=1,
        batch_size=BATCH_SIZE,
        validation=scenes(test, 512, seed=1),
        validate_every=max(args.steps // 4, 1),
        metrics=["accuracy", jaxdl.metrics.Dice(classes=range(1, CLASSES))],
    )
    print(f"Dice over the ten kinds of item: {result.history['val_dice'][-1]:.3f}")


if __name__ == "__main__":
    main()
