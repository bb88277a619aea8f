import jax.numpy as jnp
import numpy as np
import pytest

from jaxdl import kernels as K
from tests.helpers import assert_close, normal


def test_channels_are_last_by_default():
    x, bias = normal(2, 3, 3, 3), normal(3)
    assert_close(K.bias_add(x, bias, multiplier=2), x + 2 * bias)
    assert_close(K.bias_multiply(x, bias), x * bias)
    assert_close(K.channel_sums(x), x.sum((0, 1, 2)))


def test_long_sums_stay_accurate():
    assert_close(K.channel_sums(np.full((512, 64, 64, 2), 0.1, "f4")), np.full(2, 0.1 * 2**21))
    assert K.channel_sums(jnp.ones((4096, 1), jnp.bfloat16)).item() == 4096


def test_relu_backward_at_zero_and_nan():
    x, dout = np.array([-1, 0, np.nan, 2]), np.array([np.nan, 5, 5, 5])
    assert K.relu_backward(x, dout).tolist() == [0, 0, 0, 5]


def test_nothing_broadcasts():
    with pytest.raises(ValueError, match=r"3 channels.*got \(1,\)"):
        K.bias_add(np.ones((2, 3)), np.ones(1))
    with pytest.raises(ValueError, match="scalar"):
        K.bias_add(np.ones((2, 3)), np.ones(3), multiplier=np.ones(3))
    with pytest.raises(ValueError, match=r"\(2, 1\), got \(2,\)"):
        K.relu_backward(np.ones((2, 1)), np.ones(2))
