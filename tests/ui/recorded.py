"""Real runs for the browser's tests. Each function records one into a folder."""

import collections
import contextlib
import signal
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict

import jaxdl
from jaxdl import layers as L
from jaxdl import listeners, parallel, stats
from tests.parallel import launcher
from tests.pretrained import checkpoints

X = np.random.default_rng(0).normal(size=(1000, 6)).astype("float32")
Y = (X[:, 0] > X[:, 1]).astype("int32")
NET = jaxdl.Sequential([L.Dense(16, activation="relu", name="hidden"), L.Output(2, name="head")])


def fit(listener, *others, net=NET, optimizer=None, data=(X, Y), **options):
    all_listeners = [listener, *others]
    return jaxdl.fit(
        net, optimizer or optax.sgd(0.1), data, listeners=all_listeners, progress=False, **options
    )


def exploded(folder):
    net = jaxdl.Sequential([L.Dense(16, name="hidden"), L.Output(1, loss="mse", name="head")])
    listener = stats.StatsListener(folder, learning_rate=1e4)
    with pytest.raises(jaxdl.NonFiniteError) as caught:
        fit(listener, net=net, optimizer=optax.sgd(1e4), data=(X, X[:, :1]))
    return caught.value.step


def with_a_nan_in(step):
    x = X.copy()
    x[10 * step - 1, 0] = np.nan
    return {"data": (x, Y), "batch_size": 10, "shuffle": False, "epochs": 1}


def broken_at_94(folder):
    with pytest.raises(jaxdl.NonFiniteError):
        fit(stats.StatsListener(folder, learning_rate=0.1), **with_a_nan_in(94))


def twelve_epochs(folder):
    listener = stats.StatsListener(folder, learning_rate=0.1, settings={"note": "baseline"})
    testing = listeners.PeriodicEvaluation((X[:128], Y[:128]), every_steps=20, log=None)
    result = fit(listener, testing, epochs=12, validation=(X[-128:], Y[-128:]))
    return result.history, testing.results


def recipes(folder):
    """It skips step 34, and halves its rate after each entry but the first."""
    plateau = listeners.ReduceOnPlateau(factor=0.5, patience=1, min_gain=10)
    options = {"train_metrics": ["accuracy"], "ema": 0.9, "microbatches": 2, "validate_every": 25}
    options |= {"validation": (X[:50], Y[:50]), "on_non_finite": "skip", **with_a_nan_in(34)}
    with pytest.warns(UserWarning, match="skipped"):
        return fit(stats.StatsListener(folder, learning_rate=0.1), plateau, **options).history


def dead(folder):
    params, state = NET.init(jax.random.key(0), X[:1])
    params["hidden"]["bias"] -= 100
    fit(stats.StatsListener(folder, learning_rate=0.1), params=params, state=state, steps=30)


def terminated(folder):
    def on_step(run):
        if run.step == 13:
            signal.raise_signal(signal.SIGTERM)

    listener = stats.StatsListener(folder, learning_rate=0.1)
    with pytest.raises(SystemExit):
        fit(listener, types.SimpleNamespace(on_step=on_step), checkpoint_dir=folder)


KILLED = """
import os, signal, sys
from jaxdl import stats
recorder = stats.Recorder(sys.argv[1])
recorder.record(10, 1.0)
recorder.flush()
os.kill(os.getpid(), signal.SIGKILL)
"""


def killed(folder):
    child = subprocess.run([sys.executable, "-c", KILLED, folder], cwd=Path(__file__).parents[2])
    assert child.returncode == -signal.SIGKILL


def with_device_memory(folder):
    """CPUs report no memory, so two stand-ins answer as JAX's GPUs do."""
    recorder = stats.Recorder(folder)

    def device(number, used):
        figures = {"bytes_in_use": used, "peak_bytes_in_use": 2 * used, "bytes_limit": 8 * 10**9}
        figures |= {"num_allocs": 41, "largest_alloc_size": 10**6}
        return types.SimpleNamespace(platform="gpu", id=number, memory_stats=lambda: figures)

    with recorder:
        for step in (10, 20, 30):
            devices = [device(number, (number + 1) * step * 10**7) for number in (0, 1)]
            with mock.patch("jaxdl.stats.host.jax", local_devices=lambda d=devices: d):
                recorder.record(step, 1.0)
                recorder.flush()


def train_together(rank, folder):
    config = stats.StatsConfig(updates=False, gradients=False, update_ratios=False)
    net = NET.freeze("hidden")
    fit(stats.StatsListener(folder, config), net=net, strategy=parallel.AllReduce(), steps=25)


def two_processes(folder):
    folder.mkdir()
    statuses, logs = launcher.run(train_together, folder)
    assert statuses == [0, 0], logs


def transformer(folder):
    tensors = {
        name.replace("h.0.", f"h.{n}."): tensor / 4
        for n in range(12)
        for name, tensor in checkpoints.TENSORS.items()
    }
    rates = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    model = jaxdl.from_pretrained(checkpoints.write(folder / "gpt2", tensors, n_layer=12, **rates))
    ids = np.random.default_rng(0).integers(0, checkpoints.VOCABULARY, (8, 6))
    # Ten steps, so that only the measuring variant is compiled.
    config = stats.StatsConfig(gradients=False, updates=False, update_ratios=False)
    options = {"net": model.net, "data": (ids[:, :-1], ids[:, 1:]), "steps": 10}
    fit(stats.StatsListener(folder, config), params=model.params, state=model.state, **options)


class MlpBlock(nn.Module):
    is_faulty: bool

    @nn.compact
    def __call__(self, x):
        y = nn.LayerNorm()(jnp.log(x - 100) if self.is_faulty else x)
        return x + nn.Dense(4)(y)


class EncoderBlock(nn.Module):
    is_faulty: bool

    @nn.compact
    def __call__(self, x):
        return MlpBlock(self.is_faulty)(x)


class Encoder(nn.Module):
    """Its names are out of alphabetical order at each level. A NaN begins within block 2."""

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(4, name="stem")(x)
        for n in range(11):
            x = EncoderBlock(is_faulty=n == 2)(x)
        return nn.Dense(1, name="Classifier")(x)


def flax_model(folder, in_order=True, config=None):
    """As docs/statistics.md records one."""
    model, x = Encoder(), X[:8]
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    params = jax.tree.map(lambda leaf: np.resize(X, leaf.shape), shapes)

    def loss_of(params):
        y, seen = model.apply(params, x, capture_intermediates=True)
        return y.mean(), collections.OrderedDict(flatten_dict(seen, sep="/")) if in_order else seen

    with contextlib.closing(stats.Recorder(folder, config)) as recorder:

        @jax.jit
        def train(step, params):
            (loss, seen), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
            recorder.record(step, loss, params=params, grads=grads, activations=seen)

        train(1, params)
