"""Threshold algorithms, schedules and residual functions of the user's."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdl
from jaxdl import parallel
from tests.fitting.test_fit import fit
from tests.helpers import assert_close, normal
from tests.parallel.test_sharing import SIZE, share


@pytest.mark.parametrize(("every", "expected"), [(1, [4, 3, 2, 1]), (2, [0, 3, 0, 1])])
def test_a_schedule_counts_steps(every, expected):
    schedule = optax.linear_schedule(4, 0, 4)
    results, _, _ = share(np.full((4, 1, 2), 9), threshold=schedule, every=every)
    assert results[:, 0].tolist() == expected


class Steering:
    def choose(self, context):
        return context.threshold + context.density + context.residual[0] + 100 * context.step


def test_an_algorithm_is_told_its_residual_and_its_past():
    updates = np.float32([[[1, -3, 0.5, 0]], [[2, 0, 0, 200]]])
    results, figures, _ = share(updates, threshold=Steering())
    assert [f.threshold for f in figures] == [1, 1 + 0.5 + 2 + 100]
    assert results.tolist() == [[1, -1, 0, 0], [0, 0, 0, 103.5]]


class Drawing:
    def choose(self, context):
        return jax.random.uniform(context.key)


def test_each_worker_and_step_has_a_key_of_its_own():
    found = [share(np.ones((steps, 2, 4)), threshold=Drawing())[2].threshold for steps in (1, 2)]
    assert len(np.unique(found)) == 4


@dataclasses.dataclass(frozen=True)
class Largest:
    count: object
    mean_magnitude = True

    def capacity(self, size):
        return self.count

    def choose(self, context):
        return jnp.sort(abs(context.residual))[-3]


def test_a_capacity_and_the_mean_magnitude():
    updates = normal(1, 1, SIZE)
    (result,), (figures,), _ = share(updates, threshold=Largest(3))
    top = np.argsort(abs(updates[0, 0]))[-3:]
    assert sorted(top) == np.flatnonzero(result).tolist()
    assert_close(result[top], np.sign(updates[0, 0, top]) * abs(updates[0, 0, top]).mean())
    assert figures.bytes_sent == 4 * (4 + 2)


@pytest.mark.parametrize("value", [np.nan, -1])
def test_a_threshold_that_is_nan_or_negative_is_a_failure_and_not_a_silence(value):
    (result,), (figures,), _ = share(np.ones((1, 2, 4)), threshold=lambda step: value)
    assert np.isnan(result).all()
    assert figures.non_finite == 2


def test_a_schedule_may_pass_through_zero_and_infinity():
    values = jnp.array([0, jnp.inf, 3])
    results, _, _ = share(np.ones((3, 1, 1)), threshold=lambda step: values[step])
    assert_close(results[:, 0], np.float32([0, 0, 3]), floor=1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"threshold": lambda step: -1}, "Or threshold= gave NaN or a negative number.$"),
        ({"residual": lambda r, t, step: r * jnp.nan}, r"global_norm\. Or residual= gave NaN.$"),
    ],
)
def test_a_failure_names_the_users_function(options, cause):
    with pytest.raises(jaxdl.NonFiniteError, match=cause):
        fit(steps=2, strategy=parallel.ThresholdSharing(devices=2, **options))


@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_an_array_of_one_number_is_a_threshold(array):
    tx, updates = parallel.threshold_sharing("d", threshold=array(0.5)), jnp.array([[0.7, -0.2]])
    result, _ = jax.vmap(lambda u: tx.update(u, tx.init(u)), axis_name="d")(updates)
    assert result.tolist() == [[0.5, 0]]


class Fixed(Steering):
    capacity = 10


def test_the_residuals_function_counts_exchanges():
    def noting(residual, threshold, step):
        return residual.at[0].set(10 * threshold + step)

    _, _, state = share(np.ones((7, 1, 2)), threshold=2.0, residual=noting, every=2)
    assert state.residual.tolist() == [[22, 0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": lambda step: jnp.ones(2)}, r"one number, but .* gave the shape \(2,\)"),
        ({"threshold": lambda step: None}, "one number, but .* gave None"),
        ({"threshold": Largest(0.1)}, r"capacity\(4\) of Largest.* positive int"),
        ({"residual": lambda r, t, step: r[:1]}, r"of shape \(4,\); got \(1,\)"),
        ({"residual": lambda r, t, step: None}, "got NoneType"),
        ({"threshold": parallel.Clipping()}, r"choose\(context\)"),
        ({"threshold": np.ones(2)}, "must be a number"),
        ({"threshold": Fixed()}, r"must be a method capacity\(size\)"),
        ({"threshold": lambda context: context.residual}, r"object with choose\(context\)"),
        ({"threshold": lambda step: 1 if step else 2}, "branch with jnp.where"),
        ({"threshold": Steering}, r"choose\(context\)"),
        ({"residual": lambda residual: residual}, r"\(residual, threshold, step\)"),
    ],
)
def test_mistakes_are_named(options, message):
    def step(updates):
        tx = parallel.threshold_sharing("d", **options)
        return tx.update(updates, tx.init(updates))

    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        jax.eval_shape(jax.vmap(step, axis_name="d"), jnp.ones((2, 4)))
