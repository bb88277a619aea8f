"""Round-off, curvature and kinks raise no alarm, and hide no mistake either."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdl import kernels
from jaxdl.gradcheck import check_function, check_vjp
from tests.gradcheck.faults import places, relu_with, scaled
from tests.helpers import normal, sweep


def with_factor(f, x, factor, *args, **options):
    """The check of `f(x, *args)` with its gradient times `factor`; all factors share a program."""

    def loss(x, factor, *args):
        return f(x + (factor - 1) * (x - jax.lax.stop_gradient(x)), *args)

    return check_function(loss, x, args=[np.asarray(a, float) for a in (factor, *args)], **options)


HARD = {
    "large value": (lambda x: 1e8 + jnp.sin(x).sum(), normal(8)),
    "large term that cancels": (
        lambda x: jax.lax.optimization_barrier(1e8 + jnp.sin(x).sum()) - 1e8,
        normal(8),
    ),
    "fast wave": (lambda x: jnp.sin(1e5 * x).sum(), normal(8)),
    "beside a pole": (lambda x: jnp.log(x).sum(), np.array([1e-7, 3e-6, 1e-4])),
    "huge entries": (lambda x: (x**2).sum(), np.array([1e12, -3e11])),
    "steep": (lambda x: jnp.exp(x).sum(), np.array([30.0, 20.0, 15.0])),
    "kinks on both sides": (
        lambda x: (abs(x - 2e-7) + 3 * abs(x + 5e-7) + abs(x - 8e-7)).sum(),
        np.zeros(1),
    ),
    "jump within the step": (lambda x: (x + (x > 5e-7)).sum(), np.zeros(1)),
}


@pytest.mark.parametrize("name", HARD)
def test_where_one_difference_misleads(name):
    f, x = HARD[name]
    assert not with_factor(f, x, 1, refine=False)
    assert with_factor(f, x, 1)
    assert with_factor(f, x, 1.001).failed == x.size


@sweep(20)
@given(st.integers(0, 10**6), st.floats(0, 7), st.floats(-1, 3))
def test_any_offset_and_frequency(seed, digits, log_frequency):
    def f(x, offset, frequency):
        return offset + jnp.sin(frequency * x).sum()

    x, args = normal(6, seed=seed), (10**digits, 10**log_frequency)
    assert with_factor(f, x, 1, *args)
    assert with_factor(f, x, 1.001, *args).failed


@sweep(20)
@given(st.integers(0, 10**6), st.floats(-10, -5))
def test_any_kinks_around_the_step(seed, log_distance):
    def f(x, corners, weights):
        return (weights * jax.nn.relu(x[:, None] - corners)).sum() + 10 * x.sum()

    x = normal(4, seed=seed, dtype=float)
    args = x[:, None] + 10**log_distance * normal(4, 3, seed=seed), normal(4, 3, seed=seed + 1)
    assert with_factor(f, x, 1, *args)
    assert with_factor(f, x, 1.001, *args).failed


@pytest.mark.parametrize("offset", [1e12, 1e18])
@pytest.mark.parametrize("factor", [1.001, 0])
def test_overwhelming_round_off_is_never_a_pass(offset, factor):
    def f(x):
        return offset + jnp.sin(x).sum()

    right = with_factor(f, normal(8), 1)
    assert (right.failures, right.conclusive, right.unresolved) == ((), False, 8)
    assert "INCONCLUSIVE" in str(right)
    assert not with_factor(f, normal(8), factor)


def test_a_leaf_without_gradient_beside_a_large_value():
    def loss(p):
        x = normal(6, 3) * p["w"][None] + p["bias"][None]
        return 1e7 + jnp.sin(x - x.mean(0, keepdims=True)).sum()

    assert check_function(loss, {"w": normal(3), "bias": normal(3)})


def test_gradients_too_small_to_fail_are_pointed_out():
    def f(x):
        return 1e-10 * jnp.sin(x).sum()

    assert "any below min_abs_error" in str(with_factor(f, normal(3), 2))
    assert with_factor(f, normal(3), 1, min_abs_error=0)
    assert with_factor(f, normal(3), 1.001, min_abs_error=0).failed == 3


@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.parametrize("slope", [0, 0.5, 1, 1.001, 2, -0.001])
def test_relu_at_exactly_0(slope, offset):
    report = check_function(lambda x: offset + relu_with(slope)(x).sum(), np.array([-1.0, 0, 1]))
    if 0 <= slope <= 1:
        assert (bool(report), report.checked, report.kinks) == (True, 3, 1)
    else:
        assert (places(report), report.kinks) == ([("params", (1,))], 0)
        assert report.failures[0].numeric == pytest.approx(float(slope > 0), abs=1e-6)


@pytest.mark.parametrize("x", [1e-9, 3e-7, 9e-7])
def test_beside_a_kink_only_that_side_is_right(x):
    def f(x):
        return jax.nn.relu(x).sum()

    assert with_factor(f, np.array([x, -x]), 1).kinks == 2
    assert not any(with_factor(f, np.array([x]), factor) for factor in (0, 0.9, 1.001))


def test_curvature_is_not_a_kink():
    report = check_function(lambda x: (1e6 * x**2 + jnp.sin(1e4 * x)).sum(), np.array([0, 1e-7, 1]))
    assert (bool(report), report.kinks) == (True, 0)


@pytest.mark.parametrize("jump", [jnp.sign, jnp.floor])
def test_on_a_jump(jump):
    def f(x):
        return (jump(x) + x).sum()

    assert with_factor(f, np.zeros(2), 1).kinks == 2
    assert with_factor(f, np.zeros(2), 5).failed == 2


def tied_windows(w):
    images = (normal(3, 8, 8, 1) > 0).astype(float)
    return (kernels.max_pool(kernels.conv2d(images, w), 2) * normal(3, 4, 4, 2)).sum()


def zeros_before_relu(p):
    return (jax.nn.relu(normal(20, 6) * p[:1] + p[1:]) * normal(20, 6, seed=1)).sum()


@pytest.mark.parametrize("directions", [None, 4])
@pytest.mark.parametrize(
    ("f", "x"), [(tied_windows, np.ones((3, 3, 1, 2))), (zeros_before_relu, np.zeros((2, 6)))]
)
def test_many_kinks_at_one_point(f, x, directions):
    report = with_factor(f, x, 1, directions=directions)
    assert report
    assert report.kinks == report.checked
    assert not with_factor(f, x, 1.001, directions=directions)


def test_a_kink_does_not_excuse_a_mistake_that_fits_between_its_slopes():
    report = check_vjp(lambda x: jax.nn.relu(x) + scaled(1.001)(x), np.zeros(2))
    assert report.failed == 2


def test_kinks_that_cancel_leave_one_right_slope():
    (failure,) = check_function(lambda x: jax.nn.relu(x) - jax.nn.relu(-x), 0.0).failures
    assert (failure.analytic, failure.numeric) == pytest.approx((0, 1))
