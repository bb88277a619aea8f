import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jaxdl import stats
from jaxdl._util.sparse_rows import SparseRows
from jaxdl.stats import Measures, StatsConfig
from jaxdl.stats.encoding import to_json
from tests.stats.oracle import assert_describes

summarize = jax.jit(stats.summarize, static_argnums=1, static_argnames="kind")


def test_figures_agree_with_numpy_for_arrays_of_many_shapes_and_dtypes():
    rng = np.random.default_rng(0)
    tree = {
        "kernel": rng.normal(3, 2, (3, 3, 5, 7)).astype("float32"),
        "large": np.maximum(rng.normal(size=(700, 300)), 0).astype("float32"),
        "nested": {"half": jnp.asarray(rng.normal(size=50), jnp.bfloat16), "one": np.float32(4)},
        "ids": [np.arange(21)],
        "constant": np.ones(9, "float32"),
    }
    found = summarize(tree)
    assert set(found) == {"kernel", "large", "nested/half", "nested/one", "ids/0", "constant"}
    for path, array in zip(sorted(found), jax.tree.leaves(tree), strict=True):
        assert found[path].shape == array.shape
        assert not found[path].sampled
        assert_describes(found[path], array)


SPECIAL = st.sampled_from([0.0, np.nan, np.inf, -np.inf])


@settings(max_examples=60)
@given(
    arrays("float32", (6, 5), elements=st.integers(-1000, 1000).map(float) | SPECIAL),
    st.sampled_from([1e-30, 1e-3, 1.0, 1e30, 3e35]),
    arrays(bool, 6),
)
def test_any_values_at_any_scale_under_any_mask_agree_with_numpy(x, scale, mask):
    x = x * np.float32(scale)
    assert_describes(summarize({"x": x}, mask=mask)["x"], x[mask])


def test_a_nan_is_counted_not_binned_and_the_summary_is_valid_json():
    found = stats.summarize({"x": jnp.array([1.0, 2.0, jnp.nan]), "all": jnp.array([jnp.inf])})
    x = found["x"]
    assert (x.histogram.sum(), x.count, x.non_finite, x.mean) == (2, 2, 1, 1.5)
    text = to_json(jax.tree.map(lambda leaf: leaf.tolist(), found))
    assert json.loads(text, parse_constant=pytest.fail)["all"]["mean"] == "nan"


@pytest.mark.parametrize("bins", [1, 7, 64, 65])
def test_any_number_of_bins_counts_as_numpy_does_even_where_one_bin_takes_all(bins):
    # Halves lie in the middle of bins, and a long run of one value fills a block's tally.
    x = np.float32([0, bins, *np.arange(bins) + 0.5, *[min(3, bins - 1) + 0.5] * 1000]) - 9
    config = StatsConfig(parameters=Measures.only(histogram=True, bins=bins))
    found = summarize({"x": np.append(x, np.float32([np.nan, -np.inf])), "y": x[:2]}, config)
    np.testing.assert_array_equal(found["x"].histogram, np.histogram(x, bins)[0])
    np.testing.assert_array_equal(found["y"].histogram, np.histogram(x[:2], bins)[0])
    assert (found["x"].min, found["x"].max) == (-9, bins - 9)


def test_a_small_spread_about_a_large_mean_is_kept():
    assert summarize({"x": np.float32([9999, 10001] * 4000)})["x"].std == pytest.approx(1)


def test_float64_keeps_its_range(x64):
    x = np.array([1e100, 3e100])
    assert_describes(summarize({"x": x})["x"], x)


def test_an_empty_array_has_no_values():
    found = summarize({"x": np.zeros((0, 3), "float32")}, kind="activations")["x"]
    assert (found.count, found.non_finite, found.histogram.sum()) == (0, 0, 0)


def test_leaves_that_are_not_numbers_are_passed_over():
    tree = {"f": jax.nn.relu, "key": jax.random.key(0), "name": "a", "w": jnp.ones(2), "no": None}
    assert list(jax.eval_shape(lambda: stats.summarize(tree))) == ["w"]


def test_dead_and_saturated_units_ignore_padding():
    relu = np.float32([[0, 2, 0, 0], [0, 0, 3, 0], [5, 5, 5, 5]])
    tanh = np.float32([[-1, 0.995, 0.5, 0.001], [1, 0, 0, 0], [7, 7, 7, 7]])
    sigmoid = np.float32([[0.001, 0.995, 0.5, 0], [0.5, 0.5, 0.5, 0.5], [7, 7, 7, 7]])
    tree = {"relu": relu, "tanh": tanh, "sigmoid": sigmoid}
    found = summarize(tree, kind="activations", mask=np.array([True, True, False]))
    assert (found["relu"].dead_units, found["relu"].saturated) == (0.5, 0)
    assert (found["tanh"].dead_units, found["tanh"].saturated) == (0, 3 / 8)
    assert found["sigmoid"].saturated == 2 / 8


def test_a_time_mask_leaves_out_steps():
    x = np.random.default_rng(0).normal(size=(3, 4, 2)).astype("float32")
    mask = np.arange(4)[None] < np.array([[4], [1], [0]])
    found = summarize({"x": x, "y": x[..., 0]}, mask={"x": mask, "y": mask})
    assert_describes(found["x"], x[mask])
    assert_describes(found["y"], x[..., 0][mask])


def test_a_sample_says_so_and_reaches_every_image_row_and_column():
    # Each channel is live in one image, one row or one column only.
    places = np.indices((8, 8, 8))
    x = np.concatenate([np.eye(8, dtype="float32")[axis] for axis in places], axis=-1)
    config = StatsConfig(activations=Measures(max_values=x.size // 4))
    found = summarize({"x": x}, config, kind="activations")["x"]
    assert found.sampled
    assert x.size // 8 < found.count <= x.size // 4
    assert (float(found.dead_units), float(found.mean)) == pytest.approx((0, 1 / 8))


def test_devices_are_pooled_and_one_may_be_all_padding():
    x = np.random.default_rng(0).normal(size=(4, 5, 3)).astype("float32")
    x[0, 0, 0] = np.nan
    mask = np.arange(5)[None] < np.array([[5], [5], [2], [0]])

    def pooled(x, mask):
        return stats.summarize({"x": x}, kind="activations", mask=mask, axis_name="i")["x"]

    assert_describes(jax.pmap(pooled, "i", out_axes=None)(x, mask), x[mask])


def test_sparse_rows_are_summarised_without_their_padding():
    rows = np.float32([[1, 2], [3, 5], [0, 0]])
    found = summarize({"table": SparseRows(np.array([4, 7, 10**9]), rows, 10**9)})["table"]
    assert found.shape == (10**9, 2)
    assert_describes(found, rows[:2])


FIELDS = {
    "histogram": {"histogram", "min", "max"},
    "units": {"dead_units", "saturated"},
    **{name: {name} for name in ("mean", "std", "mean_magnitude", "zeros", "non_finite")},
}


@pytest.mark.parametrize("switch", FIELDS)
def test_each_switch_gives_its_own_figures_and_no_others(switch):
    config = StatsConfig(activations=Measures.only(**{switch: True}, bins=7))
    trace = jax.make_jaxpr(
        lambda x: stats.summarize({"x": x}, config, kind="activations")["x"], return_shape=True
    )
    jaxpr, found = trace(np.ones((4, 3), "float32"))
    given = {name for name, value in vars(found).items() if value is not None}
    assert given - {"shape", "sampled", "count"} == FIELDS[switch]
    assert ("shift_left" in str(jaxpr)) == (switch == "histogram")
    assert ("sqrt" in str(jaxpr)) == (switch == "std")
    assert found.histogram is None or found.histogram.shape == (7,)


def test_a_kind_that_is_off_computes_nothing():
    config = StatsConfig(gradients=False)
    jaxpr = jax.make_jaxpr(lambda x: stats.summarize(x, config, kind="gradients"))(jnp.ones(3))
    assert jaxpr.eqns == []


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: StatsConfig(reporting_frequency=0), ValueError, "reporting_frequency must be"),
        (lambda: StatsConfig(reporting_frequency=2.5), ValueError, "positive int, got 2.5"),
        (lambda: StatsConfig(memory="no"), TypeError, "memory is a switch"),
        (lambda: StatsConfig(gradients={"bins": 5}), TypeError, r"Measures\(bins=50\)"),
        (lambda: Measures(bins=0), ValueError, "bins must be"),
        (lambda: stats.summarize({}, 10), TypeError, "must be a StatsConfig"),
        (lambda: stats.summarize({}, kind="gradient"), ValueError, "Did you mean 'gradients'"),
        (lambda: stats.summarize({"x": np.ones(3)}, mask=np.ones(2, bool)), ValueError, "of 'x'"),
        (lambda: stats.summarize({"x": np.ones(3)}, mask={"y": None}), ValueError, "masks for y"),
        (lambda: stats.summarize({"a/b": 1.0, "a": {"b": 2.0}}), ValueError, "path 'a/b'"),
        (lambda: stats.Summary().edges, ValueError, "no histogram"),
    ],
)
def test_mistakes_are_named(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()
