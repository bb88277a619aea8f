"""A large `Output`, scored in chunks, against the same head as a `Dense` and a `Loss`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdl
from jaxdl import gradcheck, kernels, losses, parallel
from jaxdl import layers as L
from jaxdl.inference.evaluation import _BatchScorer
from jaxdl.kernels import logits
from tests.helpers import assert_close, normal

UNITS = 1024
SMOOTHED = losses.CrossEntropy(label_smoothing=0.1)
REAL = np.arange(5)[None] < np.array([5, 2, 0, 4])[:, None]
LABELS = np.where(REAL, np.random.default_rng(0).integers(0, UNITS, REAL.shape), -1)
BATCH = jaxdl.MultiDataSet(
    normal(4, 5, 4), LABELS, feature_masks=REAL, weights=abs(normal(4, 5, seed=1))
)
PARAMS = {
    "body": {"kernel": normal(4, 4), "bias": normal(4)},
    "head": {"kernel": normal(4, UNITS), "bias": normal(UNITS)},
}


@pytest.fixture(scope="module", autouse=True)
def small_chunks():
    """Of 3 entries, which divide none of the batches, unless a head has other units."""
    real = logits.chunk_size
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logits, "chunk_size", lambda n, **o: 3 if n == UNITS else real(n, **o))
        yield


def nets(loss=SMOOTHED, **options):
    body, scoring = L.Dense(4, name="body"), {"loss": loss, "loss_weight": 0.5}
    return (
        jaxdl.Sequential([body, L.Output(UNITS, name="head", **scoring)], **options),
        jaxdl.Sequential([body, L.Dense(UNITS, name="head"), L.Loss(**scoring)], **options),
    )


def loss_and_gradients(net, params=PARAMS, batch=BATCH):
    return jax.jit(jax.value_and_grad(lambda p, b: net.loss(p, {}, b)[0]))(params, batch)


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), (jnp.bfloat16, 2e-2)])
def test_the_loss_and_gradients_are_the_same(dtype, tolerance):
    found, expected = map(loss_and_gradients, nets(compute_dtype=dtype))
    assert_close(found[0], expected[0], tolerance / 10)
    assert_close(found[1], expected[1], tolerance)


def test_forward_mode_and_second_derivatives_for_soft_labels_and_weights(x64):
    soft = jax.nn.softmax(normal(4, 5, UNITS, dtype=np.float64))
    point = jax.tree.map(np.float64, (PARAMS, soft, BATCH.weights))

    def derivatives(net):
        def loss(point):
            batch = BATCH.replace(labels=point[1], weights=point[2])
            return net.loss(point[0], {}, batch, forward_mode=True)[0]

        return jax.jit(lambda point: jax.jvp(jax.value_and_grad(loss), (point,), (point,)))(point)

    assert_close(*map(derivatives, nets()), 1e-11)


def test_a_tied_table_gets_both_its_gradients():
    table = L.Embedding(UNITS, 4, name="table")
    net = jaxdl.Sequential([table, L.Output(UNITS, tied_to="table", use_bias=False)])
    ids, rows = np.abs(LABELS), normal(UNITS, 4)

    def by_hand(rows):
        return -jax.nn.log_softmax(rows[ids] @ rows.T)[..., 7].mean()

    batch = ids, np.full(ids.shape, 7)
    loss, gradients = loss_and_gradients(net, {"table": {"embedding": rows}}, batch)
    assert_close(
        (loss, gradients["table"]["embedding"]), jax.jit(jax.value_and_grad(by_hand))(rows)
    )


def test_a_label_out_of_range_still_gives_nan():
    assert np.isnan(loss_and_gradients(nets()[0], batch=BATCH.replace(labels=LABELS + UNITS))[0])


def test_a_frozen_head_takes_no_gradient():
    def flops(net):
        (call,) = kernels.explain(jax.grad(lambda p: net.loss(p, {}, BATCH)[0]), PARAMS)
        return call.flops / (2 * 20 * 4 * UNITS)

    assert (flops(nets()[0]), flops(nets()[0].freeze("head"))) == (3, 2)


@pytest.mark.slow
def test_the_checker_passes_it():
    assert gradcheck.check_gradients(nets()[0], PARAMS, {}, BATCH)


@pytest.mark.parametrize("strategy", [None, parallel.Sharded()])
def test_evaluate_gives_the_same_metrics(strategy):
    net, plain = nets()
    best = np.argsort(-jaxdl.predict(plain, PARAMS, {}, BATCH.features), -1)
    near = np.take_along_axis(best, np.arange(20).reshape(4, 5, 1) % 7, -1)[..., 0]
    batch = BATCH.replace(labels=np.where(REAL, near, -1))
    found = jaxdl.evaluate(net, PARAMS, {}, batch, batch_size=4, strategy=strategy)
    assert 0 < found["accuracy"] < found["top_5_accuracy"] < 1
    assert_close(dict(found), dict(jaxdl.evaluate(plain, PARAMS, {}, batch, batch_size=4)))


def tensor_parallel():
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    return parallel.Sharded(mesh=mesh, rules={"head/kernel": P(None, "model")})


@pytest.mark.parametrize("strategy", [parallel.AllReduce, parallel.Sharded, tensor_parallel])
def test_a_step_on_several_devices_is_the_same(strategy):
    options = {"params": PARAMS, "state": {}, "epochs": 1, "batch_size": 4, "strategy": strategy()}
    result = jaxdl.fit(nets()[0], optax.sgd(1.0), BATCH, **options)
    assert_close(jax.tree.map(np.subtract, PARAMS, result.params), expected_step()[1], 1e-4)


@functools.cache
def expected_step():
    return loss_and_gradients(nets()[1])


def test_on_an_explicit_mesh_the_rows_stay_where_they_are():
    net, mesh = nets()[0], jax.make_mesh((4,), ("data",))
    batch = jax.device_put(BATCH, NamedSharding(mesh, P("data")))
    step = jax.jit(jax.value_and_grad(lambda p, b: net.loss(p, {}, b)[0]))
    with jax.set_mesh(mesh):
        compiled = step.lower(PARAMS, batch).compile()
        assert_close(compiled(PARAMS, batch), expected_step())
    assert not re.search("all-gather|all-to-all", compiled.as_text())


@pytest.mark.parametrize("program", ["training", "evaluating"])
def test_the_logits_are_never_all_held(program):
    net = jaxdl.Sequential([L.Output(50_000)])
    batch = jaxdl.MultiDataSet(np.zeros((8, 512, 16), np.float32), np.zeros((8, 512), np.int32))
    params, state = jax.eval_shape(net.init, jax.random.key(0), batch)
    run = {
        "training": jax.grad(lambda params, batch: net.loss(params, state, batch)[0]),
        "evaluating": lambda params, batch: _BatchScorer(None, False, False)(
            net.plan, params, state, batch
        ),
    }[program]
    memory = jax.jit(run).lower(params, batch).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 4096 * 50_000 * 4 / 4
