"""The formulations that are meant for GPUs and TPUs, run on the CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.sharding import PartitionSpec as P

from experiments.check_accelerator.forms import accelerator_forms
from jaxdl import kernels as K
from jaxdl._util.sparse_rows import SparseRows
from jaxdl.parallel import messages
from tests.helpers import assert_close, normal, out_and_gradients, sweep
from tests.kernels.test_normalization import textbook, vectors


@pytest.fixture(autouse=True, scope="module")
def _as_on_an_accelerator():
    with accelerator_forms():
        yield


def test_these_tests_leave_the_cpus_branches():
    assert lax.platform_dependent(cpu=lambda: 0, default=lambda: 1) == 1


@pytest.mark.parametrize(
    ("shape", "mask", "nchw"),
    [
        ((3, 20, 15, 2), np.array([True, False, True]), False),  # two parts to a row
        ((3, 4, 3, 2), np.array([False, True, True]), True),
        ((2, 12, 2), np.arange(12) < np.array([[12], [5]]), False),
    ],
)
def test_batch_norm_agrees_with_autodiff(x64, shape, mask, nchw):
    x, given_vectors = normal(*shape, dtype=np.float64), vectors(2, np.float64)
    spoilt = x.copy()
    spoilt[~mask] = np.nan

    def ours(x, *vectors):
        x, layout = (jnp.moveaxis(x, -1, 1), "NCHW") if nchw else (x, "NHWC")
        out, *rest = jax.tree.leaves(
            K.batch_norm(x, *vectors, train=True, mask=mask, layout=layout)
        )
        return [jnp.moveaxis(out, 1, -1) if nchw else out, *rest]

    expected = functools.partial(textbook, train=True, mask=mask)
    assert_close(
        out_and_gradients(ours, spoilt, *given_vectors),
        out_and_gradients(expected, x, *given_vectors),
        1e-11,
    )


def test_one_pass_keeps_the_variance_beside_a_large_mean():
    x = 1e4 + normal(16, 24, 24, 3)
    found = K.batch_norm(x, *vectors(3), train=True, momentum=0.0)
    assert_close(found.running_var, x.astype("f8").var((0, 1, 2)), 1e-4)


def test_batch_norm_in_a_shard_map():
    x, mesh = normal(4, 4, 4, 2), jax.sharding.Mesh(jax.devices()[:2], ("d",))

    def norm(x, axis_name=None):
        found = K.batch_norm_max_pool(x, *vectors(2), 2, train=True, axis_name=axis_name)
        return K.batch_norm(found.out, *vectors(2), train=True, axis_name=axis_name).out, (
            found.running_var
        )

    shared = jax.shard_map(
        functools.partial(norm, axis_name="d"), mesh=mesh, in_specs=P("d"), out_specs=(P("d"), P())
    )
    assert_close(out_and_gradients(shared, x), out_and_gradients(norm, x), 1e-4)


def test_a_large_max_pool_agrees_with_lax_autodiff():
    x = normal(2, 9, 11, 2).round()

    def stock(x):
        return lax.reduce_window(x, -np.inf, lax.max, (1, 5, 6, 1), (1, 2, 1, 1), "SAME")

    def ours(x):
        return K.max_pool(x, (5, 6), stride=(2, 1), padding="SAME")

    assert_close(out_and_gradients(ours, x), out_and_gradients(stock, x))
    algorithms = [K.explain(ours, x, platform=name)[0].algorithm for name in ("cpu", "gpu")]
    assert algorithms == ["indexed", "separable"]


@sweep(18)
@given(st.sampled_from([1, 5]), st.data())
def test_workers_rows_add_up(workers, data):
    size, own = 6, st.sets(st.integers(0, 5), max_size=3)
    ids = np.array([[*sorted(data.draw(own)), size, size, size][:3] for _ in range(workers)])
    rows = normal(workers, 3, 2) * (ids < size)[..., None]
    found = jax.jit(SparseRows.summed, static_argnums=2)(ids, rows, size)
    expected = np.zeros((size + 1, 2))
    np.add.at(expected, ids, rows)
    present = sorted(set(ids.ravel()) - {size})
    assert found.ids.tolist() == present + [size] * (len(found.ids) - len(present))
    assert_close(found.rows, expected[np.asarray(found.ids)])


def test_a_message_holds_the_entries_that_reach_the_threshold():
    residual = normal(1000)
    message, _ = messages.encode(residual, 2.0, capacity=60, format="indices")
    expected = np.where(abs(residual) >= 2, 2 * np.sign(residual), 0)
    np.testing.assert_array_equal(messages.decode(message), expected)
