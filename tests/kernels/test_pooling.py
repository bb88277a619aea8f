import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from jaxdl import kernels as K
from tests.helpers import assert_close, normal, out_and_gradients, sweep

NAN, INF = np.nan, np.inf


def row(values):
    return np.asarray(values, np.float32).reshape(1, 1, -1, 1)


@st.composite
def poolings(draw):
    window = draw(st.tuples(st.integers(1, 4), st.integers(1, 4)))
    edges = st.tuples(*(st.tuples(st.integers(0, k - 1), st.integers(0, k - 1)) for k in window))
    stride = draw(st.just(window) | st.tuples(st.integers(1, 4), st.integers(1, 4)))
    padding = draw(st.sampled_from(["SAME", "VALID"]) | edges)
    x = normal(2, *(k + draw(st.integers(0, 5)) for k in window), 2, dtype=np.float64)
    return x, window, stride, padding


def reduced(x, start, op, window, stride, padding):
    edges = padding if isinstance(padding, str) else ((0, 0), *padding, (0, 0))
    return lax.reduce_window(x, start, op, (1, *window, 1), (1, *stride, 1), edges)


@sweep(20)
@given(poolings())
def test_max_pool_agrees_with_lax_autodiff(routing, x64, case):
    x, window, stride, padding = case
    x = x.round()  # many ties
    assert_close(
        out_and_gradients(lambda x: K.max_pool(x, window, stride=stride, padding=padding), x),
        out_and_gradients(lambda x: reduced(x, -INF, lax.max, window, stride, padding), x),
        1e-12,
    )


@sweep(20)
@given(poolings(), st.booleans())
def test_avg_pool_agrees_with_lax_autodiff(x64, case, count_padding):
    x, window, stride, padding = case

    def stock(x):
        cells = reduced(jnp.ones_like(x), 0.0, lax.add, window, stride, padding)
        sums = reduced(x, 0.0, lax.add, window, stride, padding)
        return sums / (np.prod(window) if count_padding else cells)

    options = {"stride": stride, "padding": padding, "count_padding": count_padding}
    ours = out_and_gradients(lambda x: K.avg_pool(x, window, **options), x)
    assert_close(ours, out_and_gradients(stock, x), 1e-12)


@pytest.mark.parametrize(
    ("values", "window", "padding", "out", "gradient"),
    [
        ([1, 2, 2, 2], 4, (0, 0), [2], [0, 1, 0, 0]),
        ([NAN, 1], 2, (0, 0), [NAN], [1, 0]),
        ([INF, NAN, NAN], 3, (0, 0), [NAN], [0, 1, 0]),
        ([-INF, -INF], 3, (1, 0), [-INF], [1, 0]),
        ([-INF, -INF], 2, (1, 1), [-INF, -INF], [1, 1]),
        ([-3, -5], 2, (1, 1), [-3, -5], [1, 1]),
    ],
)
def test_max_pool_winner(routing, values, window, padding, out, gradient):
    x, options = row(values), {"window": (1, window), "padding": ((0, 0), padding)}
    for forward_mode in (False, True):
        pool = functools.partial(K.max_pool, **options, forward_mode=forward_mode)
        result, pull_back = jax.vjp(pool, x)
        np.testing.assert_array_equal(result, row(out))
        np.testing.assert_array_equal(pull_back(np.ones_like(result))[0], row(gradient))
    np.testing.assert_array_equal(
        K.max_pool_backward(x, np.ones_like(row(out)), **options), row(gradient)
    )


def test_second_derivatives_break_ties_the_same_way(routing):
    hessian = jax.hessian(lambda x: jnp.square(K.max_pool(x, (1, 4))).sum())(row([1, 2, 2, 2]))
    np.testing.assert_array_equal(hessian.reshape(4, 4), np.diag([0, 2, 0, 0]))


def test_a_window_of_more_than_127_cells():
    x = np.arange(144, dtype=np.float32).reshape(1, 12, 12, 1)
    assert jax.grad(lambda x: K.max_pool(x, 12).sum())(x).argmax() == 143


def test_average_beside_padding():
    options = {"window": (1, 2), "stride": 1, "padding": "SAME"}
    assert K.avg_pool(row([2, 4, 6]), **options).ravel().tolist() == [3, 5, 3]
    assert K.avg_pool(row([2, 4, 6]), **options, count_padding=False).ravel().tolist() == [3, 5, 6]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_floats_accumulate_in_float32(dtype):
    mean = K.avg_pool(jnp.full((1, 64, 64, 1), 100, dtype), 64)
    assert (mean.dtype, mean.item()) == (dtype, 100)
    # The centre wins all 361 windows, more than bfloat16 can count by adding ones.
    x = jnp.zeros((1, 19, 19, 1), dtype).at[0, 9, 9].set(1)
    dx = K.max_pool_backward(x, jnp.ones_like(x), 19, stride=1, padding=9)
    assert (dx.dtype, dx.max()) == (dtype, dtype(361))


@pytest.mark.parametrize("pool", [K.max_pool, K.avg_pool])
def test_impossible_windows(pool):
    x = np.ones((1, 4, 4, 1))
    with pytest.raises(ValueError, match=r"padding \(\(2, 2\), \(2, 2\)\).*window \(2, 2\)"):
        pool(x, 2, padding=2)
    with pytest.raises(ValueError, match=r"window of \(5, 5\).*image of \(4, 4\)"):
        pool(x, 5)


@pytest.mark.parametrize("backward", [K.max_pool_backward, K.avg_pool_backward])
def test_backward_passes_check_dout(backward):
    with pytest.raises(ValueError, match=r"\(1, 3, 2, 2\), got \(1, 2, 2, 3\)"):
        backward(np.ones((1, 3, 4, 4)), np.ones((1, 2, 2, 3)), 2, layout="NCHW")
