import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxdl
from tests.helpers import assert_close, assert_identical, normal
from tests.training.test_fit import KEY, NOISY

BATCH = jaxdl.MultiDataSet(normal(8, 3), normal(8))
TRAINER = jaxdl.Trainer(NOISY, optax.sgd(0.1, momentum=0.9))


def stepped(key, steps):
    ts = TRAINER.init(key, BATCH)
    for _ in range(steps):
        ts, _ = TRAINER.step(ts, BATCH)
    return TRAINER.variables(ts)


def test_a_step_consumes_the_state_but_not_copies_of_its_variables():
    ts = TRAINER.init(KEY, BATCH)
    before = TRAINER.variables(ts)
    _, info = TRAINER.step(ts, BATCH)
    assert (info.step, info.examples, info.bytes_sent) == (1, 8, 0)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(ts))
    assert_identical(before, stepped(KEY, 0))
    with pytest.raises(ValueError, match="consumed by an earlier step"):
        TRAINER.step(ts, BATCH)


def test_an_optimiser_whose_state_is_the_params_themselves():
    trainer = jaxdl.Trainer(
        NOISY, optax.GradientTransformation(lambda p: (p, p), lambda g, s, p: (g, s))
    )
    assert trainer.step(trainer.init(KEY, BATCH), BATCH)[1].step == 1


def test_the_step_is_traced_once_whatever_holds_the_batch():
    trainer = jaxdl.Trainer(NOISY, optax.adam(0.1), loss_fn=chex.assert_max_traces(NOISY.loss, n=1))
    ts = trainer.init(KEY, BATCH)
    for batch in (BATCH, jax.device_put(BATCH), (BATCH.features.astype(float), BATCH.labels)):
        ts, info = trainer.step(ts, batch)
    assert info.step == 3


def test_each_step_draws_new_noise():
    trainer = jaxdl.Trainer(NOISY, optax.sgd(0.0))
    ts, first = trainer.step(trainer.init(KEY, BATCH), BATCH)
    assert first.loss != trainer.step(ts, BATCH)[1].loss


def test_pure_step_under_vmap_and_scan():
    def train(key):
        ts = TRAINER.pure_init(key, BATCH)
        ts, _ = jax.lax.scan(lambda ts, _: TRAINER.pure_step(ts, BATCH), ts, length=3)
        return TRAINER.variables(ts)

    keys = jax.random.split(KEY, 2)
    together = jax.jit(jax.vmap(train))(keys)
    assert_close(together, jax.tree.map(lambda *a: jnp.stack(a), *(stepped(k, 3) for k in keys)))


def test_pure_step_under_shard_map():
    step = jax.shard_map(
        lambda ts, batch: TRAINER.pure_step(ts, batch, axis_name="d"),
        mesh=Mesh(np.array(jax.devices()), ("d",)),
        in_specs=(P(), P("d")),
        out_specs=P(),
    )
    ts, info = jax.jit(step)(TRAINER.pure_init(KEY, BATCH), BATCH)
    assert info.examples == 8
    assert_close(TRAINER.variables(ts), stepped(KEY, 1))
