"""The suite in Flax Linen and Optax, jitted and donated. Optax has no sparse update."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from experiments.benchmarks.steps.models import LEARNING_RATE, Problem
from experiments.benchmarks.steps.rival import Rival
from jaxdl import layers as L


def apply_layer(layer: L.Layer, x: jax.Array, *others: jax.Array, **common: Any) -> jax.Array:
    """`common` holds a module's name and dtype."""
    match layer:
        case L.Conv2D() | L.DepthwiseConv2D():
            depthwise = isinstance(layer, L.DepthwiseConv2D)
            return nn.Conv(
                x.shape[-1] if depthwise else layer.filters,
                (layer.kernel_size,) * 2,
                layer.stride,
                layer.padding,
                feature_group_count=x.shape[-1] if depthwise else 1,
                use_bias=layer.use_bias,
                **common,
            )(x)
        case L.BatchNorm(momentum=momentum, epsilon=epsilon):
            return nn.BatchNorm(False, momentum=momentum, epsilon=epsilon, **common)(x)
        case L.Activation("relu"):
            return nn.relu(x)
        case L.MaxPool2D(window):
            return nn.max_pool(x, (window, window), (window, window))
        case L.GlobalAvgPool():
            return x.mean((1, 2))
        case L.Flatten():
            return x.reshape(len(x), -1)
        case L.Dense(units, activation=activation):
            return getattr(nn, activation)(nn.Dense(units, **common)(x))
        case L.Output(units):
            return nn.Dense(units, **common)(x)
        case L.LSTM(units):
            return nn.RNN(nn.OptimizedLSTMCell(units, **common), return_carry=True)(x)[0][1]
        case L.Embedding(size, features):
            # In float32, since given a dtype it would cast the whole table at each step.
            return nn.Embed(size, features, name=common["name"])(x)
        case L.ElementWise("add"):
            return x + others[0]
        case L.Merge():
            return jnp.concatenate([x, *others], -1)
    raise TypeError(f"{layer} has no translation to Flax.")


def gate_by_gate(lstm: dict[str, np.ndarray]) -> dict[str, Any]:
    parts = (np.split(lstm[name], 4, -1) for name in ("kernel", "recurrent_kernel", "bias"))
    params = {}
    for gate, kernel, recurrent, bias in zip("ifgo", *parts, strict=True):
        params |= {f"i{gate}": {"kernel": kernel}, f"h{gate}": {"kernel": recurrent, "bias": bias}}
    return params


class Flax(Rival):
    def build(self, problem: Problem) -> None:
        class Network(nn.Module):
            @nn.compact
            def __call__(self, inputs):
                values = dict(zip(problem.net.inputs, inputs, strict=True))
                for name, layer, sources in problem.nodes():
                    xs = (values[source] for source in sources)
                    values[name] = apply_layer(layer, *xs, name=name, dtype=dtype)
                return values[name].astype(jnp.float32)

        dtype, optimizer = problem.net.compute_dtype, optax.adam(LEARNING_RATE)
        params, stats = dict(problem.params), {}
        for name, layer, _ in problem.nodes():
            if isinstance(layer, L.LSTM):
                params[name] = gate_by_gate(params[name])
            if isinstance(layer, L.BatchNorm):
                zeros = np.zeros_like(params[name]["scale"])
                stats[name] = {"mean": zeros, "var": zeros + 1}

        def loss_of(params, stats, inputs, labels):
            variables = {"params": params, "batch_stats": stats}
            logits, changed = Network().apply(variables, inputs, mutable="batch_stats")
            if problem.binary:
                losses = optax.sigmoid_binary_cross_entropy(logits[:, 0], labels)
            else:
                losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
            return losses.mean(), changed["batch_stats"]

        @functools.partial(jax.jit, donate_argnums=0)
        def train_step(state, batch):
            params, stats, moments = state
            (loss, stats), grads = jax.value_and_grad(loss_of, has_aux=True)(params, stats, *batch)
            updates, moments = optimizer.update(grads, moments, params)
            return (optax.apply_updates(params, updates), stats, moments), loss

        params, stats = jax.tree.map(jnp.array, (params, stats))
        self.state, self.train_step = (params, stats, optimizer.init(params)), train_step
        self.batches = jax.device_put(problem.batches)

    def step(self, batch: Any) -> Any:
        self.state, loss = self.train_step(self.state, batch)
        return loss
