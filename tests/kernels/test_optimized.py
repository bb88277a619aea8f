"""Compiled as users compile. `make test-optimized` does so for all tests of the kernels."""

import functools

import jax
import numpy as np
import optax
import pytest

import jaxdl
from jaxdl import kernels as K
from jaxdl import layers as L
from jaxdl.kernels.blocking import stored
from tests.compiling import optimized_jit
from tests.helpers import assert_close, normal, out_and_gradients
from tests.kernels.test_conv import TUNED, stock, tuned_case


def test_a_stored_value_is_written_to_memory_and_not_fused_into_its_readers():
    x = normal(4096)

    def temporary_bytes(call):
        def differences(x):
            y = call(lambda x: x * x + 1, x)
            return y[1:] - y[:-1]

        compiled = optimized_jit(differences).lower(x).compile()
        assert_close(compiled(x), np.diff(x * x))
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(lambda f, x: f(x)) < x.nbytes <= temporary_bytes(stored)


@pytest.mark.parametrize("path", TUNED)
def test_every_path_of_the_convolution(path, force_conv):
    force_conv(path)
    x, w, options = tuned_case(path, 2)
    found = out_and_gradients(functools.partial(K.conv2d, **options), x, w, jit=optimized_jit)
    assert_close(found, out_and_gradients(functools.partial(stock, **options), x, w))


IMAGE_LAYERS = [
    L.Conv2D(4, 2, use_bias=False), L.BatchNorm(), L.Activation("relu"), L.MaxPool2D(2),
    L.AvgPool2D(2), L.Flatten(),
]  # fmt: skip
REAL = np.arange(5) < np.array([[5], [3], [1], [4]])
STEPS = {
    "images": (IMAGE_LAYERS, normal(4, 8, 8, 1), None),
    "padded sequences": (
        [L.LSTM(4), L.SelfAttention(2), L.GlobalAvgPool()],
        np.where(REAL[..., None], normal(4, 5, 3), np.nan),
        REAL,
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_whole_step_gives_what_the_other_tests_see(name):
    layers, x, mask = STEPS[name]
    trainer = jaxdl.Trainer(jaxdl.Sequential([*layers, L.Output(3)]), optax.sgd(1.0))
    batch = jaxdl.MultiDataSet(x, np.arange(4) % 3, feature_masks=mask)
    start = trainer.init(jax.random.key(0), batch)

    def stepped(jit):
        ts, info = jit(trainer.pure_step)(start, batch)
        return trainer.variables(ts), info.loss

    assert_close(stepped(optimized_jit), stepped(jax.jit), floor=0.1)  # the keys' bias stays 0
