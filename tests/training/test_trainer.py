import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxdl
from jaxdl import layers as L
from tests.fitting.test_fit import KEY, LINEAR, NOISY
from tests.helpers import assert_close, assert_identical, normal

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


@pytest.mark.parametrize("axes", ["a", ("a", "b")])
def test_pure_step_on_a_copy_of_the_state_for_each_device(axes):
    def step(ts, batch):
        new, _ = TRAINER.pure_step(jax.lax.pcast(ts, axes, to="varying"), batch, axis_name=axes)
        return jax.lax.pmean(TRAINER.variables(new), axes)

    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
    step = jax.shard_map(step, mesh=mesh, in_specs=(P(), P(axes)), out_specs=P())
    assert_close(jax.jit(step)(TRAINER.pure_init(KEY, BATCH), BATCH), stepped(KEY, 1))


def test_states_pass_between_the_compiled_and_the_pure_functions():
    ts, _ = TRAINER.step(TRAINER.pure_init(KEY, BATCH), BATCH)
    ts, _ = jax.lax.scan(lambda ts, _: TRAINER.pure_step(ts, BATCH), ts, length=2)
    ts, info = TRAINER.step(jax.device_get(ts), BATCH)
    assert (info.step, TRAINER.step(jax.tree.map(jnp.copy, ts), BATCH)[1].step) == (4, 5)
    assert_close(TRAINER.variables(ts), stepped(KEY, 4))


def test_examples_are_the_rows_that_were_trained_on():
    def halved(key, batch):
        return batch.replace(row_mask=batch.row_mask & (jnp.arange(8) % 2 == 0))

    padded = BATCH[:5].pad(8)
    for trainer, batch, rows in (
        (TRAINER, padded, 5),
        (TRAINER, jax.device_put(padded), 5),
        (jaxdl.Trainer(NOISY, optax.sgd(0.1), augment=halved), padded, 3),
    ):
        assert trainer.step(trainer.init(KEY, batch), batch)[1].examples == rows


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((BATCH.features, BATCH.labels[:3]), "same number of rows"),
        ((BATCH.features, np.array(list("abcdefgh"))), "must hold numbers"),
        ((BATCH.features, np.ma.masked_less(BATCH.labels, 0)), "masked array"),
        ((None, None), "needs features"),
    ],
)
def test_a_bad_pair_is_refused_and_leaves_the_state_usable(batch, message):
    ts = TRAINER.init(KEY, BATCH)
    with pytest.raises((TypeError, ValueError), match=message):
        TRAINER.step(ts, batch)
    assert TRAINER.step(ts, BATCH)[1].step == 1


def test_an_optimiser_state_of_many_kinds_survives_packing():
    def update(grads, state, params):
        key, wide, *rest = state
        noise = jax.random.normal(key) + wide.sum() + sum(leaf.sum() for leaf in rest)
        state = jax.random.fold_in(key, 1), wide + 1, *(leaf + leaf for leaf in rest)
        return jax.tree.map(lambda g: jnp.full_like(g, noise), grads), state

    def init(params):
        small = jnp.zeros((2, 0)), jnp.ones((1, 2), "bfloat16"), jnp.arange(3), jnp.ones(2, bool)
        return jax.random.key(1), jnp.zeros((40, 40)), *small

    trainer = jaxdl.Trainer(LINEAR, optax.GradientTransformation(init, update))
    ts, state, expected = trainer.init(KEY, BATCH), init(None), np.zeros((3, 1), "f4")
    for _ in range(3):
        ts, _ = trainer.step(ts, BATCH)
        change, state = update(expected, state, None)
        expected = expected + change
    assert_close(trainer.variables(ts)[0]["w"]["kernel"], expected)


def test_a_step_from_pure_init_leaves_the_callers_params_alive():
    net, batch = jaxdl.Sequential([L.Output(2)]), (normal(4, 600), np.arange(4) % 2)
    trainer, (params, state) = jaxdl.Trainer(net, optax.adam(0.1)), net.init(KEY, batch[0])
    trainer.step(trainer.pure_init(KEY, batch, params=params, state=state), batch)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(params))


def test_labels_as_a_list_of_scalars():
    def loss(labels):
        return TRAINER.step(TRAINER.init(KEY, BATCH), (BATCH.features, labels))[1].loss

    assert loss(list(jnp.asarray(BATCH.labels))) == loss(BATCH.labels)
