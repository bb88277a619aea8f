"""Without an accelerator, a step can still be lowered for one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdl
from jaxdl import layers as L

# Between them, these take every one of the CPU's convolution algorithms.
CONVOLUTIONS = [
    L.Conv2D(16, 3),
    L.Conv2D(32, 3, stride=2),
    L.Conv2D(32, 3),
    L.DepthwiseConv2D(3),
    L.Conv2D(32, 1),
    L.Conv2D(32, 3, groups=2),
]


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(("dtype", "name"), [(None, "f32"), (jnp.bfloat16, "bf16")])
def test_a_training_step_lowers_to_native_convolutions(platform, dtype, name):
    layers = [part for conv in CONVOLUTIONS for part in (conv, L.BatchNorm(), L.Activation("relu"))]
    head = [L.MaxPool2D(2), L.Flatten(), L.Dropout(0.1), L.Output(10)]
    trainer = jaxdl.Trainer(jaxdl.Sequential(layers + head, compute_dtype=dtype), optax.adam(1e-3))
    batch = np.zeros((64, 32, 32, 3), np.float32), np.zeros(64, np.int32)
    leaves, structure = jax.tree.flatten(
        jax.eval_shape(trainer.pure_init, jax.random.key(0), batch)
    )

    def step(leaves, batch):
        return jax.tree.leaves(trainer.pure_step(structure.unflatten(leaves), batch))

    text = jax.export.export(jax.jit(step), platforms=[platform])(leaves, batch).mlir_module()
    convolutions = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert len(convolutions) == 3 * len(CONVOLUTIONS) - 1  # the images need no gradient
    assert all(f"x{name}>" in line.rpartition("->")[2] for line in convolutions)
    assert text.count("stablehlo.dot_general") == 3  # the output layer's
