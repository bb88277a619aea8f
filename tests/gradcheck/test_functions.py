"""The pass rule, the options, and what can be checked."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxdl.gradcheck import assert_gradients, check_function, check_vjp, programs
from tests.gradcheck.faults import places, scaled, with_gradient
from tests.helpers import normal


def sines(tree):
    return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(tree))


def wrong_at(index, factor=1.001):
    return with_gradient(lambda dout: dout.at[index].multiply(factor))


def test_a_failure_has_its_place_and_both_slopes():
    params = {"a": normal(3), "deep": [{"w": normal(2, 3)}]}
    report = check_function(
        lambda p: sines((p["a"], wrong_at((1, 2), 2)(p["deep"][0]["w"]))), params
    )
    (failure,) = report.failures
    slope = np.cos(float(params["deep"][0]["w"][1, 2]))
    assert (bool(report), report.checked, report.failed) == (False, 9, 1)
    assert (failure.path, failure.index) == ("deep/0/w", (1, 2))
    assert (failure.analytic, failure.numeric, failure.error) == pytest.approx(
        (2 * slope, slope, 1 / 3)
    )
    assert (report.leaves[1].worst_index, report.leaves[1].worst_error) == ((1, 2), failure.error)


@pytest.mark.parametrize("refine", [True, False])
@pytest.mark.parametrize(
    ("slope", "factor", "options", "passes"),
    [
        (1.0, 1 + 1.9e-5, {}, True),
        (1.0, 1 + 2.1e-5, {}, False),
        (1e-6, 1.009, {}, True),
        (1e-6, 1.011, {}, False),
        (1.0, 1.001, {"max_rel_error": 1e-3}, True),
        (1e-12, 1.001, {"min_abs_error": 0}, False),
        (0.0, 2.0, {"min_abs_error": 0}, True),
    ],
)
def test_either_the_relative_or_the_absolute_error_must_be_small(
    slope, factor, options, passes, refine
):
    report = check_function(lambda x: slope * scaled(factor)(x), 0.5, refine=refine, **options)
    assert bool(report) == passes


def test_without_refinement_the_numeric_slope_is_one_central_difference():
    (failure,) = check_function(lambda x: x**3, 2.0, epsilon=0.1, refine=False).failures
    assert failure.numeric == pytest.approx((2.1**3 - 1.9**3) / 0.2, rel=1e-12)


@settings(max_examples=12)
@given(st.data(), st.sampled_from([(5,), (3, 4), (9, 8, 5)]), st.sampled_from([None, 2]))
def test_any_one_wrong_entry_is_found(data, shape, directions):
    index = tuple(data.draw(st.integers(0, size - 1)) for size in shape)
    factors = np.ones(shape)
    factors[index] = data.draw(st.sampled_from([0, -1, 1.01, 3]))

    def loss(x, factors):
        return jnp.exp(scaled(1)(x) + (factors - 1) * (x - jax.lax.stop_gradient(x))).sum()

    report = check_function(loss, normal(*shape) / 4, args=(factors,), directions=directions)
    assert set(places(report)) == {("params", index)}


@pytest.mark.parametrize("budget", [1, 40_000, 1 << 30])
def test_the_memory_budget_bounds_the_chunks_and_changes_no_result(budget, monkeypatch):
    kept = []
    compiled = programs.compiled

    def spy(*args):
        kept.append(compiled(*args))
        return kept[-1]

    monkeypatch.setattr(programs, "compiled", spy)
    report = check_function(lambda x: sines(wrong_at(299)(x)), normal(300), memory_budget=budget)
    assert (report.checked, places(report)) == (300, [("params", (299,))])
    vmapped = [program.result() for program in kept[2:]]
    assert len(vmapped) == (budget > 1)
    assert all(program.memory_analysis().temp_size_in_bytes <= budget for program in vmapped)


def test_a_leaf_that_is_wrong_throughout_still_spares_its_right_entries():
    x = np.where(np.arange(800) < 780, abs(normal(800)) + 0.1, -3e-7)
    report = check_function(lambda x: jax.nn.relu(wrong_at(slice(780), 2)(x)).sum(), x)
    assert (report.failed, report.kinks) == (780, 20)


def test_excluded_leaves_are_skipped_and_not_counted():
    params = {"good": normal(2), "bad": {"kernel": normal(3), "bias": normal(4)}}

    def loss(p):
        return sines((p["good"], jax.tree.map(scaled(2), p["bad"])))

    report = check_function(loss, params, exclude_params="bad")
    assert (bool(report), report.checked, report.skipped) == (True, 2, 7)
    assert check_function(loss, params, exclude_params=["*/bias"]).failed == 3
    with pytest.raises(ValueError, match="Did you mean 'good'"):
        check_function(loss, params, exclude_params=["goad"])


def test_max_per_param_is_seeded_and_reaches_every_leaf():
    def sample(seed):
        params = {"a": normal(50), "b": normal(2), "c": normal(6, 7)}
        return check_function(lambda p: scaled(2)(sines(p)), params, max_per_param=5, seed=seed)

    report = sample(0)
    assert [(leaf.checked, leaf.skipped) for leaf in report.leaves] == [(5, 45), (2, 0), (5, 37)]
    assert len(set(places(report))) == 12
    assert places(report) == places(sample(0)) != places(sample(1))


def test_exit_on_first_error_counts_the_rest_as_skipped():
    def loss(p):
        return sines((p["a"], wrong_at(slice(2, None))(p["b"]), scaled(2)(p["c"])))

    report = check_function(loss, dict.fromkeys("abc", normal(5)), exit_on_first_error=True)
    assert (places(report), report.checked, report.skipped) == ([("b", (2,))], 8, 7)


def test_directions_name_the_leaf_and_the_entry_among_a_million():
    params = {"big": normal(1000, 1000), "other": normal(100)}

    def loss(p, change):
        return (change(p["big"]) ** 2).sum() / 1e3 + sines(p["other"])

    good = check_function(lambda p: loss(p, scaled(1)), params, directions=2)
    bad = check_function(lambda p: loss(p, wrong_at((123, 456), -1)), params, directions=2)
    assert (bool(good), good.checked) == (True, 4)
    assert set(places(bad)) == {("big", (123, 456))}
    assert [failure.direction for failure in bad.failures] == [0, 1]


def test_other_leaves_are_skipped_with_a_reason():
    params = {"ids": np.arange(3), "key": jax.random.key(0), "name": "a", "none": np.zeros(0)}
    params |= {"python": 0.5, "w": normal(3)}

    def loss(p):
        return (p["w"][p["ids"]] * p["python"] * jax.random.normal(p["key"], (3,))).sum()

    report = check_function(loss, params)
    assert (bool(report), report.checked) == (True, 4)
    reasons = [leaf.skip_reason for leaf in report.leaves]
    assert reasons == ["int64", "a key", "not an array", "empty", None, None]


@pytest.mark.parametrize(
    ("params", "options"),
    [({}, {}), (np.arange(3), {}), ({"w": normal(2)}, {"exclude_params": "*"})],
)
def test_a_check_of_nothing_is_an_error(params, options):
    with pytest.raises(ValueError, match="nothing to check"):
        check_function(sines, params, **options)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: scaled(np.nan)(x).sum(),
        lambda x: scaled(np.inf)(x).sum(),
        lambda x: x.sum() + np.nan,
        lambda x: 0 * x.sum() + np.inf,
        lambda x: jnp.sqrt(x).sum(),
        lambda x: (x**1.5).sum(),
        lambda x: jnp.where(x > 0, jnp.log(x), 0).sum(),
    ],
)
def test_nan_never_passes(loss):
    report = check_function(loss, np.zeros(2))
    assert (bool(report), report.failed) == (False, 2)
    assert "NaN" in str(report)


@pytest.mark.parametrize("when", ["traced", "run", "eager"])
def test_a_function_that_is_not_deterministic_is_named_as_such(when):
    draw = np.random.default_rng(0).random
    noise = {
        "traced": lambda x: draw(),
        "run": lambda x: jax.pure_callback(lambda: np.float32(draw()), np.zeros((), np.float32)),
        "eager": lambda x: draw() if x[0] < 100 else 0,
    }[when]
    with pytest.raises(ValueError, match="not deterministic"):
        check_function(lambda x: x.sum() * (1 + noise(x)), normal(3))


@pytest.mark.parametrize("factor", [1, 1.001])
@pytest.mark.parametrize("kind", ["numpy", "callback"])
def test_rules_that_cannot_be_traced_or_vmapped(kind, factor):
    def host(f, x):
        return f(np.asarray(x)) if kind == "numpy" else jax.pure_callback(f, x, x)

    sine = jax.custom_vjp(lambda x: host(np.sin, x))
    sine.defvjp(lambda x: (sine(x), x), lambda x, dout: (dout * host(np.cos, x) * factor,))
    report = check_vjp(sine, np.linspace(0, 1, 130))
    assert (report.checked, report.failed) == (130, 0 if factor == 1 else 130)


def test_a_repaired_rule_is_seen_and_unchanged_code_is_not_compiled_again():
    rule = {"now": scaled(2)}

    def loss(x):
        return sines(rule["now"](x))

    assert not check_function(loss, normal(200))
    rule["now"] = scaled(1)
    assert check_function(loss, normal(200))

    events = []

    def listen(event, duration, **_):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        assert check_function(loss, normal(200, seed=1))
        again = sum("backend_compile" in event for event in events)
        programs.forget()
        assert check_function(loss, normal(200, seed=1))
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert (again, sum("backend_compile" in event for event in events)) == (0, 3)


def test_changed_data_in_a_closure_is_seen():
    for data in normal(2, 5000):
        report = check_function(lambda x, data=data: (x * jnp.asarray(data)).sum(), 1.0)
        assert report.value == pytest.approx(data.sum(dtype=float))


def test_other_threads_keep_their_precision_during_a_check():
    seen = []

    def loss(x):
        other = threading.Thread(target=lambda: seen.append(jnp.zeros(1).dtype))
        other.start()
        other.join()
        return sines(x)

    assert check_function(loss, normal(2))
    assert set(seen) == {np.dtype("float32")}


class TestCheckVjp:
    def test_paths_are_the_names_of_the_arguments(self):
        def op(x, w, power):
            return {"y": (x @ scaled(1.001)(w["k"])) ** power, "at": x.argmax()}

        report = check_vjp(op, normal(2, 3), {"k": normal(3, 2)}, 2.0)
        assert [(leaf.path, leaf.checked, leaf.failed) for leaf in report.leaves] == [
            ("x", 6, 0),
            ("w/k", 6, 6),
            ("power", 0, 0),
        ]
        assert check_vjp(lambda *xs: xs[0] * xs[1], normal(2), normal(2)).leaves[1].path == "arg1"

    @pytest.mark.parametrize("change", [jnp.flip, jnp.ones_like, jnp.abs])
    def test_mistakes_that_a_plain_sum_would_hide(self, change):
        assert check_function(lambda x: with_gradient(change)(x).sum(), normal(6))
        assert not check_vjp(with_gradient(change), normal(6))

    def test_complex_outputs(self):
        assert check_vjp(jnp.fft.rfft, normal(6))
        assert not check_vjp(lambda x: with_gradient(jnp.conj)(jnp.fft.rfft(x)), normal(6))


def test_assert_gradients_raises_with_the_table():
    assert assert_gradients(sines, {"w": normal(3)}).checked == 3
    assert assert_gradients(jnp.multiply, normal(3), normal(3)).checked == 6
    with pytest.raises(AssertionError, match=r"(?s)FAILED.*factor of 2.*params\[\d\]"):
        assert_gradients(scaled(2), normal(3))
    with pytest.raises(AssertionError, match="1 failed"):
        assert_gradients(check_function(scaled(2), 1.0))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"epsilon": 0}, ValueError, r"epsilon must be in \(0, 0.1\]"),
        ({"epsilon": np.nan}, ValueError, "epsilon"),
        ({"epsilon": "1e-6"}, TypeError, "epsilon must be a float, got '1e-6'"),
        ({"refine": "no"}, TypeError, "refine must be a bool"),
        ({"max_rel_error": 0.3}, ValueError, r"\(0, 0.25\]"),
        ({"min_abs_error": -1}, ValueError, "min_abs_error"),
        ({"max_per_param": 0}, ValueError, "at least 1"),
        ({"directions": True}, TypeError, "must be an int"),
        ({"directions": 2, "max_per_param": 2}, ValueError, "only one"),
        ({"dtype": jnp.int32}, ValueError, "float64, float32"),
        ({"epsilonn": 1e-3}, TypeError, "Did you mean 'epsilon'"),
        ({"args": np.ones(2)}, TypeError, "tuple"),
    ],
)
def test_bad_options(options, error, words):
    with pytest.raises(error, match=words):
        check_function(sines, normal(2), **options)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: check_function(jnp.sin, normal(2)), TypeError, r"shape \(2,\). Use check_vjp"),
        (lambda: check_function(lambda x: (x, x), 1.0), TypeError, "got tuple"),
        (lambda: check_function(normal(2), sines), TypeError, "takes a function"),
        (lambda: check_function(sines, np.ones(2, complex)), TypeError, "real and imaginary"),
        (lambda: check_function(lambda x: x @ jnp.ones(3), normal(2)), TypeError, "dot_general"),
        (lambda: check_vjp(jnp.argmax, normal(2)), ValueError, "no floating-point array"),
        (lambda: jax.jit(lambda x: check_function(sines, x))(1.0), TypeError, "outside jit"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()
    assert not jax.config.jax_enable_x64
