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
from jaxdl import kernels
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
        case L.Conv1D(filters, size, dilation=dilation, activation=activation):
            conv = nn.Conv(filters, (size,), kernel_dilation=dilation, **common)
            return getattr(nn, activation)(conv(x))
        case L.Conv2DTranspose(filters, size, stride=stride):
            sizes = (size, size), (stride, stride)
            return nn.ConvTranspose(filters, *sizes, transpose_kernel=True, **common)(x)
        case L.Upsampling2D(size):
            return x.repeat(size, 1).repeat(size, 2)
        case L.LayerNorm(epsilon=epsilon):
            return nn.LayerNorm(epsilon, **common)(x)
        case L.GroupNorm(groups, epsilon=epsilon):
            return nn.GroupNorm(groups, epsilon=epsilon, **common)(x)
        case L.SelfAttention(heads, causal=causal):
            mask = nn.make_causal_mask(x[:1, :, 0]) if causal else None
            return nn.MultiHeadDotProductAttention(heads, **common)(x, mask=mask)
        case L.PositionEmbedding(length):
            return x + nn.Embed(length, x.shape[-1], **common).embedding[None, : x.shape[1]]
        case L.Reshape(shape):
            return x.reshape(len(x), *shape)
        case L.BatchNorm(momentum=momentum, epsilon=epsilon):
            return nn.BatchNorm(False, momentum=momentum, epsilon=epsilon, **common)(x)
        case L.Activation(function):
            return getattr(nn, function)(x)
        case L.MaxPool2D(window):
            return nn.max_pool(x, (window, window), (window, window))
        case L.GlobalAvgPool():
            return x.mean(range(1, x.ndim - 1))
        case L.Flatten():
            return x.reshape(len(x), -1)
        case L.Dense(units, activation=activation):
            return getattr(jax.nn, activation or "identity")(nn.Dense(units, **common)(x))
        case L.Output(units):
            return nn.Dense(units, **common)(x)
        case L.LSTM(units) | L.GRU(units):
            cell = nn.OptimizedLSTMCell if isinstance(layer, L.LSTM) else nn.GRUCell
            y = nn.RNN(cell(units, **common))(x)
            return y if layer.return_sequences else y[:, -1]
        case L.Embedding(size, features):
            # In float32, since given a dtype it would cast the whole table at each step.
            return nn.Embed(size, features, name=common["name"])(x)
        case L.ElementWise("add"):
            return x + others[0]
        case L.Merge():
            return jnp.concatenate([x, *others], -1)
    raise TypeError(f"{layer} has no translation to Flax.")


def as_flax_has_them(layer: L.Layer, ours: dict[str, Any]) -> dict[str, Any]:
    match layer:
        case L.LSTM() | L.GRU():
            return gate_by_gate(ours, "ifgo" if isinstance(layer, L.LSTM) else "rzn")
        case L.Conv2DTranspose():
            return ours | {"kernel": ours["kernel"].swapaxes(2, 3)}
        case L.SelfAttention(heads):
            out = ours["out"]["kernel"]
            split = jax.tree.map(lambda a: a.reshape(*a.shape[:-1], heads, -1), ours)
            return split | {"out": ours["out"] | {"kernel": out.reshape(heads, -1, out.shape[1])}}
    return ours


def gate_by_gate(cell: dict[str, np.ndarray], gates: str) -> dict[str, Any]:
    parts = (
        np.split(cell[name], len(gates), -1) for name in ("kernel", "recurrent_kernel", "bias")
    )
    params = {}
    for gate, kernel, recurrent, bias in zip(gates, *parts, strict=True):
        params |= {f"i{gate}": {"kernel": kernel}, f"h{gate}": {"kernel": recurrent}}
        params[f"i{gate}" if "recurrent_bias" in cell else f"h{gate}"]["bias"] = bias
    if "recurrent_bias" in cell:
        params["hn"]["bias"] = cell["recurrent_bias"]
    return params


class Flax(Rival):
    wrap = staticmethod(lambda loss: loss)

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
            if name in params:
                params[name] = as_flax_has_them(layer, params[name])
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
            differentiated = jax.value_and_grad(self.wrap(loss_of), has_aux=True)
            (loss, stats), grads = differentiated(params, stats, *batch)
            updates, moments = optimizer.update(grads, moments, params)
            return (optax.apply_updates(params, updates), stats, moments), loss

        params, stats = jax.tree.map(jnp.array, (params, stats))
        self.state, self.train_step = (params, stats, optimizer.init(params)), train_step
        self.batches = jax.device_put(problem.batches)

    def step(self, batch: Any) -> Any:
        self.state, loss = self.train_step(self.state, batch)
        return loss


class Accelerated(Flax):
    wrap = staticmethod(kernels.accelerate)
