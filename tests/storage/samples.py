"""The runs whose checkpoints lie in tests/stored/. Each sample was written by its own release."""

import shutil
from pathlib import Path

import numpy as np
import optax

import jaxdl
from jaxdl import layers as L
from jaxdl import listeners

STORED = Path(__file__).parents[1] / "stored"
WIDE = jaxdl.Sequential([L.Output(64, loss="mse", kernel_init="zeros", name="w")])
_X = np.arange(640, dtype=np.float32).reshape(10, 64) % 7 / 8


def copy_of(name, folder):
    shutil.copytree(STORED / name, folder, dirs_exist_ok=True)
    return folder


def wide_run(rate=0.5, **options):
    """With `steps=4` it wrote checkpoint-1-wide, and under `Sharded` on 4 devices checkpoint-2."""
    optimizer = optax.partition(
        {"kernel": optax.inject_hyperparams(optax.sgd)(rate), "bias": optax.adam(0.01)},
        lambda params: {"w": {name: name for name in params["w"]}},
    )
    return jaxdl.fit(
        WIDE,
        optimizer,
        (_X, _X[:, ::-1]),
        batch_size=4,
        shuffle=False,
        listeners=[listeners.EarlyStopping("loss", restore_best=options.pop("best", True))],
        progress=False,
        **options,
    )


def shared_run(strategy, **options):
    """With `steps=4` on 2 devices it wrote checkpoint-1-sharing, -2-every and -2-outer."""
    net = jaxdl.Sequential([L.Output(2, loss="mse", kernel_init="zeros", name="w")])
    x = np.random.default_rng(0).random((12, 64), np.float32)
    options = {"batch_size": 4, "shuffle": False, "progress": False} | options
    return jaxdl.fit(net, optax.sgd(0.01, 0.5), (x, x[:, :2]), strategy=strategy, **options)
