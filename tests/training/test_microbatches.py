"""A step in parts makes the update of the whole batch."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import jaxdl
from jaxdl import layers as L
from jaxdl import parallel
from tests.helpers import assert_close, normal, sweep

KEY = jax.random.key(0)


class Sparse(L.Layer):
    def apply(self, params, state, ctx, x):
        return L.Result(x, loss=jnp.abs(x).mean(-1))


def tagger(**options):
    """Three terms with three denominators, noise, a penalty and a sparse table."""
    nodes = {
        "words": (L.Embedding(11, 4, sparse=True), "x"),
        "noisy": (L.Dropout(0.3), "words"),
        "hidden": (L.Dense(5, activation="tanh", l2=0.1), "noisy"),
        "sparse": (Sparse(), "hidden"),
        "tag": (L.Output(3), "sparse"),
        "pool": (L.GlobalAvgPool(), "hidden"),
        "size": (L.Output(1, loss="mse", loss_weight=0.5), "pool"),
    }
    return jaxdl.Graph(["x"], nodes, ["tag", "size"], **options)


NET = tagger()


def rows(count, seed=0):
    rng = np.random.default_rng(seed)
    mask = np.arange(6) < rng.integers(1, 7, (count, 1))
    return jaxdl.MultiDataSet(
        rng.integers(0, 11, (count, 6)),
        {"tag": rng.integers(0, 3, (count, 6)), "size": normal(count, seed=seed)},
        feature_masks=mask,
        label_masks={"tag": mask & (rng.random((count, 6)) < 0.6), "size": rng.random(count) < 0.5},
        weights=rng.exponential(size=count).astype("f4"),
    )


def trained(batch, net=NET, optimizer=None, steps=2, **options):
    trainer = jaxdl.Trainer(net, optimizer or optax.sgd(0.3), **options)
    ts, found = trainer.init(KEY, batch), []
    for _ in range(steps):
        ts, info = trainer.step(ts, batch)
        found.append((info.loss, info.examples, info.figures))
    return jax.device_get((trainer.variables(ts), found))


@pytest.mark.slow
@sweep(6)
@given(st.integers(1, 13), st.integers(2, 5), st.integers(0, 99))
def test_whatever_the_masks_weights_noise_and_padding(count, parts, seed):
    batch, options = rows(count, seed), {"train_metrics": ["size/mae", "tag/accuracy"]}
    batch = batch.replace(
        label_masks=jax.tree.map(
            lambda m: m | (np.arange(len(m)) == 0).reshape(-1, *[1] * (m.ndim - 1)),
            batch.label_masks,
        )
    )
    assert_close(trained(batch, microbatches=parts, **options), trained(batch, **options), floor=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy",
    [
        parallel.AllReduce(),
        parallel.Sharded(),
        parallel.ParameterAveraging(2),
        parallel.ThresholdSharing(lookahead=False),  # or each worker has a penalty of its own
    ],
    ids=lambda strategy: type(strategy).__name__,
)
def test_under_each_strategy(strategy):
    batch = rows(13).pad(16)
    parts, whole = (trained(batch, strategy=strategy, microbatches=n) for n in (2, 1))
    assert_close(parts, whole, floor=1)


def test_in_a_shard_map_of_ones_own():
    batch, mesh = rows(16), jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Auto,))
    trainer = jaxdl.Trainer(NET, optax.sgd(0.3), microbatches=2)

    def step(ts, batch):
        return trainer.pure_step(ts, batch, axis_name="rows")[0]

    mapped = jax.shard_map(step, mesh=mesh, in_specs=(P(), P("rows")), out_specs=P())
    ts = jax.jit(mapped)(trainer.pure_init(KEY, batch[:4]), batch)
    assert_close(trainer.variables(ts), trained(batch, steps=1)[0], floor=1)


def test_devices_exchange_nothing_inside_the_loop():
    trainer = jaxdl.Trainer(NET, optax.sgd(0.3), microbatches=2)
    batch = rows(4)
    ts = trainer.pure_init(KEY, batch)

    def collectives(jaxpr):
        return len(re.findall("psum|all_gather", str(jaxpr)))

    step = jax.make_jaxpr(
        lambda ts: trainer.pure_step(ts, batch, axis_name="d"), axis_env=[("d", 2)]
    )
    jaxpr = step(ts)
    (loop,) = (e for e in jaxpr.eqns if e.primitive.name == "scan")
    assert collectives(loop.params["jaxpr"]) == 0 < collectives(jaxpr)


def test_a_quarter_of_the_activations_memory():
    net = jaxdl.Sequential([*(L.Dense(32, activation="tanh") for _ in range(12)), L.Output(2)])
    batch = jaxdl.MultiDataSet(normal(4096, 4), np.arange(4096) % 2)

    def temporaries(parts):
        trainer = jaxdl.Trainer(net, optax.sgd(0.1), microbatches=parts)
        ts = jax.eval_shape(trainer.pure_init, KEY, batch)
        return (
            jax.jit(trainer.pure_step)
            .lower(ts, batch)
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert temporaries(4) < 0.3 * temporaries(1)


@pytest.mark.parametrize("strategy", [None, parallel.AllReduce(), parallel.Sharded()])
def test_batch_norm_sees_every_second_row_alone_on_any_devices(strategy):
    net = jaxdl.Sequential([L.BatchNorm(), L.Output(1, loss="mse")])
    batch = jaxdl.MultiDataSet(normal(10, 3), normal(10))
    (_, state), ((loss, *_),) = trained(batch, net, steps=1, microbatches=2, strategy=strategy)
    trainer = jaxdl.Trainer(net, optax.sgd(0.3))
    params, start = trainer.variables(trainer.init(KEY, batch))
    first, middle = net.loss(params, start, batch[0::2], key=KEY)
    second, end = net.loss(params, middle, batch[1::2], key=KEY)
    assert_close((loss, state), ((first + second) / 2, end))


@pytest.mark.slow
def test_with_truncation_a_loss_fn_and_a_line_search():
    net = jaxdl.Sequential([L.GRU(3), L.Output(1, loss="mse", l2=0.1)])
    mask = np.arange(5) < np.array([5, 1, 2, 5, 4, 3, 1])[:, None]
    batch = jaxdl.MultiDataSet(normal(7, 5, 2), normal(7, 5), feature_masks=mask)
    for options in ({"truncate": 2}, {"loss_fn": net.loss}, {"optimizer": optax.lbfgs()}):
        parts, whole = (trained(batch, net, microbatches=n, **options) for n in (3, 1))
        assert_close(parts, whole, 1e-4, floor=1)


def test_in_float16():
    net, batch = tagger(compute_dtype=jnp.float16), rows(8)
    parts, whole = (trained(batch, net, steps=4, microbatches=n)[0] for n in (2, 1))
    assert_close(parts, whole, 5e-3, floor=1)
    assert not np.array_equal(parts[0]["tag"]["bias"], np.zeros(3))


def test_observers_get_the_part_where_a_nan_began():
    seen = []

    class Observer:
        def observe(self, trace):
            jax.debug.callback(seen.append, trace.activations["dense_0"])

    net = jaxdl.Sequential([L.Dense(1), L.Output(1, loss="mse")])
    x = np.where(np.arange(6)[:, None] == 4, np.nan, normal(6, 1))
    trainer = jaxdl.Trainer(net, optax.sgd(0.1), microbatches=3)
    trainer.step(trainer.init(KEY, (x, normal(6))), (x, normal(6)), observers=[Observer()])
    jax.effects_barrier()
    assert np.isnan(seen[0]).ravel().tolist() == [False, True]
