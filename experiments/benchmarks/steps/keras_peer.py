"""The suite in Keras 3 on JAX, which has no sparse update.

The step is Keras's stateless calls, jitted and donated: `train_on_batch` would wait for each loss.
"""

import functools
from typing import Any

import jax
import keras

from experiments.benchmarks.isolation import Unavailable
from experiments.benchmarks.steps.models import LEARNING_RATE, Problem
from experiments.benchmarks.steps.rival import Rival
from jaxdl import layers as L

K = keras.layers


def apply_layer(layer: L.Layer, x: Any, *others: Any, name: str) -> Any:
    match layer:
        case L.Conv2D() | L.DepthwiseConv2D():
            if layer.padding not in ("SAME", 0):
                x = K.ZeroPadding2D(layer.padding)(x)
            padding = "same" if layer.padding == "SAME" else "valid"
            options = {"padding": padding, "use_bias": layer.use_bias, "name": name}
            if isinstance(layer, L.DepthwiseConv2D):
                return K.DepthwiseConv2D(layer.kernel_size, layer.stride, **options)(x)
            return K.Conv2D(layer.filters, layer.kernel_size, layer.stride, **options)(x)
        case L.BatchNorm(momentum=momentum, epsilon=epsilon):
            return K.BatchNormalization(momentum=momentum, epsilon=epsilon, name=name)(x)
        case L.Activation("relu"):
            return K.ReLU()(x)
        case L.MaxPool2D(window):
            return K.MaxPooling2D(window)(x)
        case L.GlobalAvgPool():
            return K.GlobalAveragePooling2D()(x)
        case L.Flatten():
            return K.Flatten()(x)
        case L.Dense(units, activation="leaky_relu"):
            return K.LeakyReLU(0.01)(K.Dense(units, name=name)(x))
        case L.Dense(units, activation=activation):
            return K.Dense(units, activation, name=name)(x)
        case L.Output(units):
            return K.Dense(units, name=name)(x)
        case L.LSTM(units, return_sequences=sequences):
            return K.LSTM(units, return_sequences=sequences, name=name)(x)
        case L.Embedding(size, features):
            return K.Embedding(size, features, embeddings_initializer="zeros", name=name)(x)
        case L.ElementWise("add"):
            return K.Add()([x, *others])
        case L.Merge():
            return K.Concatenate()([x, *others])
    raise Unavailable(f"{type(layer).__name__} has no translation to Keras here")


def compiled_model(problem: Problem, **options: Any) -> keras.Model:
    """With the problem's weights. `options` are for `Model.compile`."""
    keras.config.set_dtype_policy("mixed_bfloat16" if problem.bfloat16 else "float32")
    inputs = [keras.Input(x.shape[1:], dtype=x.dtype.name) for x in problem.batches[0][0]]
    values = dict(zip(problem.net.inputs, inputs, strict=True))
    for name, layer, sources in problem.nodes():
        values[name] = apply_layer(layer, *(values[source] for source in sources), name=name)
    model = keras.Model(inputs, values[name])
    for name, arrays in problem.params.items():
        for variable in model.get_layer(name).trainable_variables:
            ours = {"gamma": "scale", "beta": "bias", "embeddings": "embedding"}
            variable.assign(arrays[ours.get(variable.name, variable.name)].reshape(variable.shape))
    losses = keras.losses
    loss = losses.BinaryCrossentropy if problem.binary else losses.SparseCategoricalCrossentropy
    # Keras adds epsilon before the bias correction; at the first step this equals the others' 1e-8.
    optimizer = keras.optimizers.Adam(LEARNING_RATE, epsilon=1e-8 * (1 - 0.999) ** 0.5)
    loss = loss(from_logits=True, dtype="float32")
    model.compile(optimizer, loss, jit_compile=True, auto_scale_loss=False, **options)
    return model


class Keras(Rival):
    @classmethod
    def prepare(cls, platform: str) -> None:
        if keras.backend.backend() != "jax":
            raise Unavailable("Keras was imported with another backend than JAX")
        super().prepare(platform)

    def build(self, problem: Problem) -> None:
        model = compiled_model(problem)
        optimizer = model.optimizer
        optimizer.build(model.trainable_variables)

        def loss_of(params, stats, inputs, labels):
            logits, stats = model.stateless_call(params, stats, inputs, training=True)
            return model.loss(labels, logits), stats

        @functools.partial(jax.jit, donate_argnums=0)
        def train_step(state, batch):
            params, stats, moments = state
            (loss, stats), grads = jax.value_and_grad(loss_of, has_aux=True)(params, stats, *batch)
            params, moments = optimizer.stateless_apply(moments, grads, params)
            return (params, stats, moments), loss

        groups = model.trainable_variables, model.non_trainable_variables, optimizer.variables
        self.state = tuple([variable.value for variable in group] for group in groups)
        self.train_step, self.batches = train_step, jax.device_put(problem.batches)

    def step(self, batch: Any) -> Any:
        self.state, loss = self.train_step(self.state, batch)
        return loss
