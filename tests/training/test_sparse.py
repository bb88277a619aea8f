import re

import jax
import numpy as np
import optax
import pytest

import jaxdl
from jaxdl import layers as L
from jaxdl import parallel
from jaxdl.parallel.replicas import Replicas
from tests.fitting.test_fit import KEY, fit
from tests.helpers import assert_close, assert_identical, normal

STRATEGIES = [parallel.AllReduce(), parallel.ParameterAveraging(2), parallel.ThresholdSharing()]
ROUNDS = pytest.param(parallel.ThresholdSharing(every=2), marks=pytest.mark.slow)


def network(sparse, size=50):
    """One table, read by a masked sequence of ids and again by ids cut out of a pair."""
    nodes = {
        "table": (L.Embedding(size, 3, sparse=sparse), "words"),
        "pooled": (L.GlobalAvgPool(), "table"),
        "id": (L.Subset(1, 2), "pair"),
        "again": (L.Shared("table"), "id"),
        "flat": (L.Flatten(), "again"),
        "both": (L.Merge(), "pooled", "flat"),
        "out": (L.Output(1, loss="mse"), "both"),
    }
    return jaxdl.Graph(["words", "pair"], nodes, ["out"])


RNG = np.random.default_rng(0)
WORDS = np.where(RNG.random((22, 3)) < 0.3, -7, RNG.integers(1, 12, (22, 3)))
DATA = jaxdl.MultiDataSet(
    [WORDS, RNG.integers(8, 20, (22, 2))], normal(22), feature_masks=[WORDS > 0, None]
)


@pytest.mark.parametrize("strategy", [None, *STRATEGIES[:2]])
def test_with_sgd_it_equals_the_dense_table(strategy):
    sparse, dense = (
        fit(network(flag), DATA, batch_size=8, strategy=strategy) for flag in (True, False)
    )
    assert_close(sparse.params, dense.params)


def test_adamw_moves_only_touched_rows_and_their_moments():
    net = jaxdl.Sequential(
        [L.Embedding(4, 1, sparse=True, kernel_init="ones", name="e"), L.Loss("mse")]
    )
    batches = [np.array(ids) for ids in ([1, 1, 2], [2, 2, 2], [1, 2, 2])]
    table, m, v = np.ones(4), np.zeros(4), np.zeros(4)
    for t, ids in enumerate(batches, start=1):
        rows, counts = np.unique(ids, return_counts=True)
        g = 2 * table[rows] * counts / 3
        m[rows], v[rows] = 0.9 * m[rows] + 0.1 * g, 0.999 * v[rows] + 0.001 * g**2
        table[rows] -= 0.1 * (
            m[rows] / (1 - 0.9**t) / np.sqrt(v[rows] / (1 - 0.999**t)) + 0.5 * table[rows]
        )
    result = fit(
        net, [(ids, np.zeros(3)) for ids in batches], optax.adamw(0.1, weight_decay=0.5), epochs=1
    )
    assert_close(result.params["e"]["embedding"][:, 0], table)
    assert table[0] == table[3] == 1


@pytest.mark.parametrize("strategy", [None, *STRATEGIES, ROUNDS])
def test_nothing_the_size_of_the_table_is_made_or_sent(strategy):
    size = 100_003
    trainer = jaxdl.Trainer(network(True, size), optax.adam(0.1), strategy=strategy)
    batch = DATA[:8]
    ts = trainer.init(KEY, batch)
    before = np.array(trainer.variables(ts)[0]["table"]["embedding"])
    for _ in range(2):
        ts, info = trainer.step(ts, batch)
    assert info.bytes_sent < 3000
    moved = (trainer.variables(ts)[0]["table"]["embedding"] != before).any(1)
    assert set(np.flatnonzero(moved)) == {*WORDS[:8].ravel(), *batch.features[1][:, 1]} - {-7}

    if strategy is None:
        step = jax.jit(trainer.step, donate_argnums=0)
    else:
        replicas = Replicas(strategy.devices)
        step, batch = replicas.map(trainer.pure_step, donate=True), replicas.split(batch)
    compiled = step.lower(ts, batch).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < size
    assert not re.search(rf"{size},3\]\S* (copy|all-reduce|all-gather)\(", compiled.as_text())


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lamb(0.1),
        optax.lars(0.1),
        optax.adafactor(0.1),
        optax.MultiSteps(optax.sgd(0.1), 8),
        optax.chain(
            optax.clip_by_global_norm(1.0), optax.adam(optax.linear_schedule(0, 0.1, 1000))
        ),
    ],
)
def test_an_optimiser_that_is_not_elementwise_is_refused(optimizer):
    with pytest.raises(ValueError, match="'table/embedding'.*not elementwise.*sparse_optimizer="):
        jaxdl.Trainer(network(True), optimizer)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adagrad(0.1),
        optax.rmsprop(0.1, momentum=0.9),
        optax.inject_hyperparams(optax.adamw)(0.1),
        optax.chain(optax.clip(1.0), optax.lion(0.1)),
    ],
)
def test_elementwise_optimisers_are_taken(optimizer):
    trainer = jaxdl.Trainer(network(True), optimizer)
    ts = jax.eval_shape(trainer.pure_init, KEY, DATA)
    assert jax.tree.structure(jax.eval_shape(trainer.pure_step, ts, DATA)[0]) == jax.tree.structure(
        ts
    )


def test_sparse_optimizer_takes_over_the_table():
    params, _ = network(True).init(KEY, DATA)
    result = fit(
        network(True), DATA, optax.lamb(0.1), params=params, sparse_optimizer=optax.sgd(0.0)
    )
    assert_identical(result.params["table"], params["table"])
    assert not np.allclose(result.params["out"]["kernel"], params["out"]["kernel"])


def test_a_bad_id_in_a_step_gives_nan_and_moves_no_other_row():
    trainer = jaxdl.Trainer(
        jaxdl.Sequential([L.Embedding(3, 1, sparse=True), L.Loss("mse")]), optax.sgd(0.1)
    )
    batch = np.array([3, -1]), np.zeros(2)
    ts = trainer.init(KEY, batch)
    before = trainer.variables(ts)
    ts, info = trainer.step(ts, batch)
    assert np.isnan(info.loss)
    assert_identical(trainer.variables(ts), before)


def test_a_loss_fn_that_sums_over_params_sees_the_touched_rows_and_no_ids():
    net = jaxdl.Sequential([L.Embedding(99, 1, sparse=True, kernel_init="ones")], remat="*")

    def total(params, state, batch, **mode):
        looked_up = net.apply(params, state, batch, **mode)[0].sum()
        return looked_up + sum(leaf.sum() for leaf in jax.tree.leaves(params)), state

    data = jaxdl.MultiDataSet(np.array([70, 70, 90]))
    assert fit(net, data, loss_fn=total, steps=1).history["loss"] == [3 + 2]
