"""Trains a small diffusion model on Fashion-MNIST, and draws from its averaged weights.

The network is told a noise level, and predicts the velocity from the image to the noise, as in
rectified flow (Liu et al. 2022). fashion_data.py says where the data is published.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxdl
from experiments import fashion_data
from jaxdl import layers as L

SAMPLING_STEPS, ROWS = 40, 4


def condition(level: jax.Array, kind: jax.Array) -> jax.Array:
    angles = level[:, None] * (2.0 ** jnp.arange(6))[None]
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles), jax.nn.one_hot(kind, 10)], -1)


def network() -> jaxdl.Graph:
    nodes = {"told": (L.Dense(64, activation="silu"), "condition")}

    def stage(name: str, source: str, first: L.Layer, width: int) -> None:
        nodes[f"{name}_in"] = (first, source)
        shift = jaxdl.Sequential([L.Dense(width), L.Reshape((1, 1, width))])
        nodes[f"{name}_shift"] = (shift, "told")
        nodes[f"{name}_told"] = (L.Lambda(jnp.add), f"{name}_in", f"{name}_shift")
        residual = [L.LayerNorm(), L.Activation("relu"), L.Conv2D(width, 3, activation="relu")]
        nodes[f"{name}_more"] = (jaxdl.Sequential([*residual, L.Conv2D(width, 3)]), f"{name}_told")
        nodes[name] = (L.ElementWise("add"), f"{name}_told", f"{name}_more")

    stage("half", "noisy", L.Conv2D(32, 4, stride=2), 32)
    stage("quarter", "half", L.Conv2D(64, 3, stride=2), 64)
    stage("middle", "quarter", L.Conv2D(64, 3), 64)
    nodes["wider"] = (L.Conv2DTranspose(32, 2, stride=2), "middle")
    nodes["joined"] = (L.Merge(), "wider", "half")
    stage("up", "joined", L.Conv2D(32, 1), 32)
    nodes["pixels"] = (L.Conv2DTranspose(1, 4, stride=2), "up")
    nodes["velocity"] = (L.Loss("mse"), "pixels")
    return jaxdl.Graph(["noisy", "condition"], nodes, ["velocity"])


def add_noise(key: jax.Array, batch: jaxdl.MultiDataSet) -> jaxdl.MultiDataSet:
    level_key, noise_key = jax.random.split(key)
    images, level = batch.features, jax.random.uniform(level_key, (len(batch),))
    velocity = jax.random.normal(noise_key, images.shape) - images
    noisy = images + level[:, None, None, None] * velocity
    return jaxdl.MultiDataSet([noisy, condition(level, batch.labels)], velocity)


def sample(net: jaxdl.Graph, params, kinds: np.ndarray) -> np.ndarray:
    images = np.random.default_rng(0).standard_normal((len(kinds), 28, 28, 1), np.float32)
    for level in np.linspace(1, 0, SAMPLING_STEPS, endpoint=False):
        told = condition(jnp.full(len(kinds), level), kinds)
        images = images - jaxdl.predict(net, params, {}, [images, told]) / SAMPLING_STEPS
    return images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    fashion_data.add_argument(parser)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--plot", type=Path, default=Path("diffusion.png"))
    args = parser.parse_args()

    (train, test), net = fashion_data.load(args.data), network()
    result = jaxdl.fit(
        net,
        optax.adam(optax.linear_schedule(0.0, 2e-3, 100)),
        train,
        steps=args.steps,
        batch_size=64,
        augment=add_noise,
        ema=0.99,
        validation=add_noise(jax.random.key(0), test[:1024]),
        validate_every=500,
        metrics=[],
    )
    images = sample(net, result.params, np.tile(np.arange(10), ROWS))
    sheet = images.reshape(ROWS, 10, 28, 28).swapaxes(1, 2).reshape(ROWS * 28, -1)
    limits = {"vmin": train.features.min(), "vmax": train.features.max()}
    plt.imsave(args.plot, sheet.repeat(2, 0).repeat(2, 1), cmap="gray", **limits)
    print(f"Test loss {result.history['val_loss'][-1]:.4f}; the samples are in {args.plot}.")


if __name__ == "__main__":
    main()
