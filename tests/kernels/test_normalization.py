import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdl import kernels as K
from tests.helpers import assert_close, assert_identical, normal, out_and_gradients, sweep

PLAIN = (np.ones(1), np.zeros(1), np.zeros(1), np.ones(1))


def column(values):
    return np.asarray(values, np.float32)[..., None]


def vectors(channels, dtype=np.float32):
    scale, bias, mean, var = (normal(channels, seed=seed, dtype=dtype) for seed in range(4))
    return scale, bias, mean, var**2 + 0.5


def textbook(x, scale, bias, old_mean, old_var, *, train, mask):
    real = x[mask].reshape(-1, x.shape[-1])
    mean, var = (real.mean(0), real.var(0)) if train else (old_mean, old_var)
    inv_std = (var + 1e-5) ** -0.5
    with jax.numpy_rank_promotion("allow"):
        out = jnp.zeros_like(x).at[mask].set((x[mask] - mean) * inv_std * scale + bias)
    return [out, 0.9 * old_mean + 0.1 * mean, 0.9 * old_var + 0.1 * var, mean, inv_std]


@sweep(16)
@given(
    st.lists(st.integers(3, 4), min_size=2, max_size=4),
    st.integers(0, 2),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)
def test_all_results_and_gradients_agree_with_autodiff(
    x64, shape, mask_rank, train, nchw, forward_mode
):
    x = normal(*shape, dtype=np.float64)
    mask_shape = shape[: max(1, min(mask_rank, len(shape) - 1))]
    mask = np.arange(np.prod(mask_shape)).reshape(mask_shape) % 3 != (1 if mask_rank else 3)
    spoilt = x.copy()
    spoilt[~mask] = np.nan

    def ours(x, *vectors):
        out, *statistics = jax.tree.leaves(
            K.batch_norm(
                jnp.moveaxis(x, -1, 1) if nchw else x,
                *vectors,
                train=train,
                mask=mask if mask_rank else None,
                layout="NCHW" if nchw else "NHWC",
                forward_mode=forward_mode,
            )
        )
        return [jnp.moveaxis(out, 1, -1) if nchw else out, *statistics]

    given_vectors = vectors(shape[-1], np.float64)
    expected = out_and_gradients(
        functools.partial(textbook, train=train, mask=mask), x, *given_vectors
    )
    assert_close(out_and_gradients(ours, spoilt, *given_vectors), expected, 1e-11)


@pytest.mark.parametrize("train", [True, False])
def test_the_public_backward_pass_is_the_rule(train):
    x, (scale, bias, mean, var), mask = normal(5, 3, 2), vectors(2), np.arange(5) < 4
    options = {"train": train, "mask": mask}
    result = K.batch_norm(x, scale, bias, mean, var, **options)
    _, pull_back = jax.vjp(lambda *a: K.batch_norm(*a, mean, var, **options).out, x, scale, bias)
    saved = result.saved_mean, result.saved_inv_std
    assert_identical(K.batch_norm_backward(x, x**2, scale, *saved, **options), pull_back(x**2))


def test_a_large_mean_does_not_cancel_the_variance():
    out = K.batch_norm(column([9999, 10001] * 4), *PLAIN, train=True).out
    assert_close(out, column([-1, 1] * 4), 1e-4)


def test_statistics_over_unequal_shards():
    def on_shard(x, mask):
        return K.batch_norm(x, *PLAIN, train=True, mask=mask, axis_name="d", momentum=0.0)

    x, mask = column([[1, 2, 3], [10, np.nan, np.nan]]), np.array([[1, 1, 1], [1, 0, 0]], bool)
    result = jax.pmap(on_shard, "d")(x, mask)
    assert result.running_mean.tolist() == [[4], [4]]
    assert result.running_var.tolist() == [[12.5], [12.5]]


@pytest.mark.parametrize("real", [0, 1])
def test_too_few_values_leave_the_running_statistics_alone(real):
    given_vectors = vectors(3)
    norm = functools.partial(K.batch_norm, train=True, mask=np.arange(4) < real)
    result, gradients = out_and_gradients(norm, normal(4, 3), *given_vectors)
    assert_identical((result.running_mean, result.running_var), given_vectors[2:])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((result, gradients)))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_floats_have_float32_statistics(dtype):
    x = (200 * normal(4096, 2) + 300).astype(dtype)
    result = K.batch_norm(x, *vectors(2), train=True)
    assert (result.out.dtype, result.running_var.dtype) == (dtype, np.float32)
    assert_close(result.saved_inv_std**-2, x.astype("f8").var(0))


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize(("window", "options"), [(2, {}), (3, {"stride": 2, "padding": 1})])
def test_fused_with_max_pool(x64, train, window, options):
    x, given_vectors = normal(3, 5, 6, 6, dtype=np.float64), vectors(6, np.float64)
    assert given_vectors[0].min() < 0 < given_vectors[0].max()
    x[1] = np.nan
    mode = {"train": train, "mask": np.array([True, False, True])}

    def apart(*args):
        result = K.batch_norm(*args, **mode)
        return result.replace(out=K.max_pool(result.out, window, **options))

    def fused(*args):
        return K.batch_norm_max_pool(*args, window, **mode, **options)

    expected = out_and_gradients(apart, x, *given_vectors)
    assert_close(out_and_gradients(fused, x, *given_vectors), expected, 1e-11)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scale": np.ones(4)}, r"3 channels, so scale must have shape \(3,\), got \(4,\)"),
        ({"running_var": np.ones((3, 1))}, "running_var"),
        ({"mask": np.ones(3, bool)}, r"leading axes of \(2,\)"),
        ({"mask": np.ones(2)}, "must be boolean"),
        ({"momentum": 9}, "between 0 and 1"),
        ({"epsilon": -1.0}, "not be negative"),
        ({"train": "test"}, "True or False"),
        ({"x": np.ones(3)}, "a batch axis and a channel axis"),
    ],
)
def test_bad_arguments(changes, message):
    named = dict(zip(("scale", "bias", "running_mean", "running_var"), vectors(3), strict=True))
    with pytest.raises((ValueError, TypeError), match=message):
        K.batch_norm(**{"x": np.ones((2, 3)), "train": True, **named, **changes})


def test_devices_merge_their_moments_without_cancelling():
    x = 1e4 + normal(4, 64, 1) + column([[0], [1], [2], [3]])
    mask = np.arange(64) < np.array([[64], [0], [7], [64]])

    def on_shard(x, mask):
        return K.batch_norm(x, *PLAIN, train=True, mask=mask, axis_name="d", momentum=0.0)

    found = jax.pmap(on_shard, "d")(x, mask).running_var
    assert_close(found, np.full((4, 1), x[mask].astype("f8").var()), 1e-3)
