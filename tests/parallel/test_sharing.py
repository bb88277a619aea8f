"""`threshold_sharing` on its own, in pmap and shard_map."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxdl import parallel
from tests.helpers import assert_close, normal

SIZE = 1024


@functools.cache
def stepper(**options):
    tx = parallel.threshold_sharing("d", **options)
    return jax.pmap(tx.init), jax.pmap(tx.update, "d")


def share(steps, **options):
    """For updates of (steps, workers, size): each step's result and figures, and the last state."""
    init, update = stepper(**options)
    steps = np.asarray(steps, "f4")
    state, results, figures = init(steps[0]), [], []
    for updates in steps:
        result, state = update(updates, state)
        result = np.asarray(result)
        assert len({row.tobytes() for row in result}) == 1
        results.append(result[0])
        figures.append(jax.tree.map(lambda a: np.asarray(a)[0], parallel.sharing_figures(state)))
    return np.array(results), figures, jax.device_get(state)


def test_a_fixed_threshold_by_hand():
    results, _, state = share([[[0.4, -1.5]]] * 3, threshold=1.0)
    assert results.sum(0).tolist() == [1, -3]
    assert_close(state.residual[0], np.array([0.2, -1.5]))


def test_a_numpy_number_is_a_threshold():
    assert share([[[0.7, -0.2]]], threshold=np.float32(0.5))[0].tolist() == [[0.5, 0]]


def test_a_state_made_for_other_params_is_refused():
    tx = parallel.threshold_sharing("d")
    with pytest.raises(ValueError, match=r"params have 5 values, .* shape \(3,\)"):
        parallel.lookahead(jnp.ones(5), tx.init(jnp.ones(3)))
    with pytest.raises(ValueError, match=r"updates have 1 values, .* shape \(3,\)"):
        tx.update(jnp.ones(1), tx.init(jnp.ones(3)))


def test_messages_are_averaged_or_summed():
    updates = np.zeros((1, 4, SIZE))
    updates[0, :3, 5] = 1
    assert share(updates, threshold=1.0)[0][0, 5] == 0.75
    assert share(updates, threshold=1.0, average=False)[0][0, 5] == 3


def bursts(counts, seed=0):
    """Steps in which `count` entries of each worker reach 1, over a trickle that does not."""
    rng = np.random.default_rng(seed)
    steps = rng.uniform(-0.01, 0.01, (len(counts), 4, SIZE))
    for step, count in zip(steps, counts, strict=True):
        for row in step:
            row[rng.choice(SIZE, count, replace=False)] = rng.choice([-1.0, 1.0], count)
    return steps.astype("f4")


def test_the_format_switches_both_ways_and_the_bucket_fits():
    _, figures, _ = share(bursts([3, 30, 600, 0, 50]).round(), threshold=1.0)
    assert [int(f.format) for f in figures] == [3, 3, 1, 3, 3]
    # Room for 16, 32 and 64 entries takes 9, 8 and 7 bits each.
    assert [int(f.bytes_sent) // 4 - 4 for f in figures] == [5, 8, 64, 5, 14]
    assert [round(f.density * SIZE) for f in figures] == [3, 30, 600, 0, 50]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"threshold": 0.9},
        {"threshold": 0.9, "boundary": 0.1},
        {"threshold": parallel.Adaptive(initial=0.5, decay=0.5)},
        {},
    ],
    ids=["fixed", "boundary", "adaptive", "quantile"],
)
@settings(max_examples=15)
@given(
    st.lists(st.sampled_from([0, 1, 20, 63, 64, 500, SIZE]), min_size=2, max_size=8),
    st.integers(0, 99),
)
def test_sent_plus_residual_is_what_was_put_in(options, counts, seed):
    steps = bursts(counts, seed)
    results, _, state = share(steps, **options)
    assert_close(results.sum(0) + state.residual.mean(0), steps.sum(0).mean(0))


def test_the_default_on_a_model_large_enough_to_be_sampled():
    size = 100_003
    steps = normal(6, 4, size)
    results, figures, state = share(steps)
    assert_close(results.sum(0) + state.residual.mean(0), steps.sum(0).mean(0))
    for found in figures:
        assert found.bytes_sent < 4 * size / 750
        assert 0.003 < found.density <= 0.0035


def test_one_worker_is_idle_and_another_overflows():
    updates = np.zeros((1, 2, SIZE))
    updates[0, 1, :100] = 1
    (result,), _, state = share(updates, threshold=1.0, boundary=10 / SIZE)
    assert np.count_nonzero(result) == 10
    assert state.residual.sum(1).tolist() == [0, 90]


def test_overflow_is_not_always_taken_from_the_front():
    results, _, _ = share(np.ones((30, 2, SIZE)), threshold=1.0, boundary=0.05)
    assert min(np.count_nonzero(half) for half in np.split(results.sum(0), 2)) > 300


def test_clipping_bounds_the_residual():
    _, _, state = share(np.full((6, 2, 8), 9.0), threshold=1.0, residual=parallel.Clipping())
    assert (state.residual == 5).all()


def test_a_nan_is_reported_and_not_kept():
    steps = bursts([5, 5])
    steps[0, 2, 7] = np.nan
    results, figures, state = share(steps)
    assert np.isnan(results[0]).all()
    assert [f.non_finite for f in figures] == [1, 0]
    assert np.isfinite(results[1]).all()
    assert np.isfinite(state.residual).all()


def test_only_packed_words_cross_the_collective():
    init, update = stepper(threshold=0.9)
    updates = bursts([3])[0]
    text = update.lower(updates, init(updates)).as_text()
    assert "all_reduce" not in text
    gathered = re.findall(r"all_gather.*: \(tensor<1x(\d+)x(\w+)>\)", text)
    assert sorted((int(size), dtype) for size, dtype in gathered) == [
        (4 + 4 + body, "i32")
        for body in (5, 8, 14, 24, 40, 64)  # and a report, a header
    ]


@pytest.mark.slow
def test_many_workers_fall_back_on_an_all_reduce():
    tx = parallel.threshold_sharing("d", threshold=1.0)
    step = jax.jit(jax.vmap(lambda u: tx.update(u, tx.init(u)), axis_name="d"))
    for updates, code, size in (
        (np.eye(40, SIZE, dtype="f4"), 3, 36),
        (np.ones((40, SIZE), "f4"), 2, 4 * SIZE),
    ):
        result, state = step(updates)
        assert (state.figures.format[0], state.figures.bytes_sent[0]) == (code, size)
        assert_close(result[0], updates.mean(0))


def test_debug_percentiles():
    updates = normal(1, 2, SIZE)
    _, (figures,), _ = share(updates, debug=True)
    own = abs(updates[0, 0])
    found = [
        figures.residual_p50,
        figures.residual_p99,
        figures.residual_p99_99,
        figures.residual_mean,
    ]
    assert_close(found, [*np.percentile(own, [50, 99, 99.99], method="inverted_cdf"), own.mean()])


class Halves:
    def encode(self, residual, key):
        return residual.astype(jnp.float16)

    def decode(self, message, size):
        return message


def test_a_codec_gets_error_feedback():
    steps = normal(3, 2, SIZE)
    results, figures, state = share(steps, codec=Halves())
    assert figures[0].bytes_sent == 2 * SIZE
    assert 0 < abs(state.residual).max() < 0.01
    assert_close(results.sum(0) + state.residual.mean(0), steps.sum(0).mean(0), 1e-6)


def test_the_lookahead_adds_the_workers_share_of_its_residual():
    tx = optax.chain(optax.sgd(1.0), parallel.threshold_sharing("d", threshold=9.0))
    params = {"a": jnp.ones(2, jnp.bfloat16), "b": jnp.ones(())}

    def ahead(gradient):
        _, state = tx.update(
            jax.tree.map(lambda p: (p * gradient).astype(p.dtype), params), tx.init(params)
        )
        return parallel.lookahead(params, state)

    found = jax.pmap(ahead, "d")(np.array([1.0, 4.0], "f4"))
    assert (found["a"].dtype, found["a"].tolist(), found["b"].tolist()) == (
        jnp.bfloat16,
        [[0.5] * 2, [-1] * 2],
        [0.5, -1],
    )


@pytest.mark.slow
@pytest.mark.parametrize("look_ahead", [True, False])
def test_in_a_default_shard_map(look_ahead):
    tx = optax.chain(optax.sgd(1.0), parallel.threshold_sharing("d", threshold=0.9))
    params, x = jnp.zeros(SIZE), bursts([3])[0]

    @functools.partial(
        jax.shard_map,
        mesh=Mesh(np.array(jax.devices()), "d"),
        in_specs=(P(), P("d"), P("d")),
        out_specs=P(),
    )
    def step(params, state, x):
        state = jax.tree.map(lambda leaf: leaf[0], state)
        point = parallel.lookahead(params, state) if look_ahead else params
        return tx.update(jax.grad(lambda p: -(p * x[0]).sum())(point), state)[0]

    states = jax.vmap(lambda _: tx.init(params))(x)
    if look_ahead:
        assert_close(jax.jit(step)(params, states, x), share([x], threshold=0.9)[0][0])
    else:
        with pytest.raises(ValueError, match="summed already"):
            jax.jit(step)(params, states, x)


def test_summed_gradients_are_refused_over_several_axes():
    tx = parallel.threshold_sharing(("hosts", "cores"))
    step = jax.shard_map(
        lambda updates: tx.update(updates, tx.init(updates))[0],
        mesh=Mesh(np.reshape(jax.devices(), (2, 2)), ("hosts", "cores")),
        in_specs=P(),
        out_specs=P(("hosts", "cores")),
    )
    with pytest.raises(ValueError, match="summed already"):
        jax.eval_shape(step, jnp.ones(SIZE))
