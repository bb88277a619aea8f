"""What may differ between a run and its resumption, and what then takes effect."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdl
from jaxdl import data, parallel
from jaxdl import layers as L
from jaxdl.data.batching import Batches
from jaxdl.parallel.strategy import Replica
from jaxdl.storage import identity, optimizer_identity
from jaxdl.training.optimizers import adapted
from jaxdl.training.updater import Updater
from tests.fitting.test_fit import KEY, LINEAR, X, Y, fit
from tests.helpers import assert_close
from tests.storage import samples

injected = optax.inject_hyperparams
DENSE = {"w": {"kernel": np.ones((3, 1), np.float32), "bias": np.ones(1, np.float32)}}


def differences(*optimizers):
    """Between two optimisers, each of which may be a pair of a dense and a sparse one."""

    def describe(optimizer):
        sparse = type(optimizer) is tuple
        pair = map(adapted, optimizer if sparse else [optimizer] * 2)
        updater = Updater(*pair, {"e/embedding": []} if sparse else {})
        params = DENSE | {"e": {"embedding": np.ones((5, 2), np.float32)}} if sparse else DENSE
        replica = Replica(params, {}, jax.eval_shape(updater.init, params))
        return optimizer_identity.describe(updater, replica, 2)

    return optimizer_identity.differences(*map(describe, optimizers))


def by_name(kernel, bias):
    return optax.partition({"k": kernel, "b": bias}, {"w": {"kernel": "k", "bias": "b"}})


BIAS = {"w": {"kernel": False, "bias": True}}
WITH_A_RATE = {
    "partition": lambda rate: by_name(optax.adamw(0.1), optax.adamw(rate, weight_decay=0.1)),
    "masked": lambda rate: optax.chain(optax.sgd(0.1), optax.masked(optax.scale(rate), BIAS)),
    "sparse": lambda rate: (optax.sgd(0.1), optax.adam(rate)),
    "schedule-free": optax.contrib.schedule_free_sgd,
    "line search": lambda rate: optax.chain(
        optax.sgd(rate), optax.scale_by_backtracking_linesearch(2)
    ),
}


@pytest.mark.parametrize(
    ("name", "rate"), [*((name, 1e-5) for name in WITH_A_RATE), ("partition", 0.0)]
)
def test_one_rate_may_change(name, rate):
    assert differences(WITH_A_RATE[name](0.1), WITH_A_RATE[name](rate)) == []


@pytest.mark.parametrize(
    "build",
    [
        lambda nesterov: by_name(optax.sgd(1.0), optax.adam(1e-6, nesterov=nesterov)),
        lambda nesterov: (optax.sgd(0.1), optax.adam(0.1, nesterov=nesterov)),
        lambda nesterov: optax.chain(
            optax.sgd(0.01, 0.5, nesterov), optax.scale_by_backtracking_linesearch(2)
        ),
    ],
    ids=["partition", "sparse", "line search"],
)
def test_another_rule_for_any_param_is_refused(build):
    assert "another rule" in differences(build(False), build(True))[0]


def test_the_classes_of_the_state_are_those_that_version_1_stored():
    optimizer = by_name(optax.adam(0.1), optax.chain(optax.clip(1), optax.sgd(0.1, 0.9)))
    assert differences(optimizer, optax.identity()) == [
        "the optimiser's state was (PartitionState, MaskedState, EmptyState, TraceState, "
        "MaskedNode, EmptyState, MaskedState, ScaleByAdamState, MaskedNode, MaskedNode, "
        "EmptyState) and is now (EmptyState)"
    ]


def rates(folder, *optimizers, strategy=None):
    """The rate of one step with each in turn, from checkpoint to checkpoint. The gradient is 1."""

    def loss_fn(params, state, batch, **mode):
        return params["w"]["kernel"].sum(), state

    found = [0.0]
    for optimizer in optimizers:
        checkpoints = jaxdl.Checkpoints(folder)
        trainer = jaxdl.Trainer(LINEAR, optimizer, loss_fn=loss_fn, strategy=strategy)
        ts, _ = checkpoints.restore(trainer, trainer.init(KEY, (X, Y)))
        ts, _ = trainer.step(ts, (X, Y))
        checkpoints.save(trainer, ts)
        found.append(-float(checkpoints.variables()[0]["w"]["kernel"][0, 0]))
    return list(np.diff(found))


def halving(rate):
    """Changes its own injected rate, as a rule for plateaus would."""
    inner = optax.chain(optax.clip(9), injected(optax.sgd)(rate))

    def update(grads, state, params):
        updates, state = inner.update(grads, state, params)
        half = optax.tree.get(state, "learning_rate") / 2
        return updates, optax.tree.set(state, learning_rate=half)

    return optax.GradientTransformation(inner.init, update)


def test_an_injected_rate_is_the_new_one_only_if_it_was_changed(tmp_path):
    assert rates(tmp_path, *map(halving, (8.0, 8.0, 1.0, 1.0))) == [8, 4, 1, 0.5]


def test_an_injected_rate_changes_on_every_device(tmp_path):
    strategy = parallel.ParameterAveraging(1)
    assert rates(tmp_path, halving(8.0), halving(1.0), strategy=strategy) == [8, 1]


def test_an_injected_schedule_goes_on_from_its_step(tmp_path):
    optimizers = (injected(optax.sgd)(lambda n, rate=rate: rate / (n + 1)) for rate in (8.0, 2.0))
    assert rates(tmp_path, *optimizers) == [8, 1]


class Factors(NamedTuple):
    constant: jax.Array
    moving: jax.Array


def test_a_constant_in_a_state_of_ones_own_changes_and_a_moving_number_stays(tmp_path):
    def scaled(*factors):
        def update(grads, state, params):
            updates = optax.tree.scale(-state.constant * state.moving, grads)
            return updates, state._replace(moving=state.moving + 1)

        return optax.GradientTransformation(lambda _: Factors(*map(jnp.float32, factors)), update)

    with pytest.warns(UserWarning, match="starts 'moving' at 7, but .* moved it to 2"):
        assert rates(tmp_path, scaled(8, 1), scaled(3, 7)) == [8, 6]


def test_version_1_takes_a_new_injected_rate(tmp_path):
    folder = samples.copy_of("checkpoint-1-wide", tmp_path)
    before = jaxdl.Checkpoints(folder).variables()[0]["w"]
    after = samples.wide_run(0.0, steps=5, best=False, checkpoint_dir=folder).params["w"]
    assert_close(jaxdl.Checkpoints(folder).variables()[0]["w"]["kernel"], before["kernel"], 0)
    assert (after["bias"] != before["bias"]).any()


def test_the_stored_probe_of_version_1_still_tells_adam_from_nadam(tmp_path):
    with pytest.raises(ValueError, match="another rule"):
        fit(optimizer=optax.nadam(0.1), checkpoint_dir=samples.copy_of("checkpoint-1", tmp_path))


def test_version_1_keeps_the_runs_own_rate_and_refuses_another_rule():
    stored = {"optimizer_states": [], "optimizer_probe": [[1.0, 2.0, 3.0, 4.0]]}
    path = "replica/opt_state/hyperparams/learning_rate"
    same = {"optimizer_states": [], "sparse_probe": None, "optimizer_start": {path: "0.1"}}
    for second, changed, refused in [([3, 4], [], 0), ([6, 8], [path], 0), ([4, 3], [path], 1)]:
        current = same | {"optimizer_probe": [[[1, 2], second]]}
        assert optimizer_identity.changed_settings(stored, current) == changed
        assert len(optimizer_identity.differences(stored, current)) == refused


def test_a_refitted_vectorizer_with_other_ids_is_refused(tmp_path):
    def run(users, epochs):
        vectorizer = data.Vectorizer(
            {"input": data.Index("user")}, labels={"loss_0": data.PassThrough("y")}
        )
        vectorizer = vectorizer.fit({"user": users, "y": [0.0] * 3})
        stream = vectorizer.stream({"user": ["a", "b"], "y": [0.0, 1.0]})
        return fit(net, stream, epochs=epochs, batch_size=2, checkpoint_dir=tmp_path)

    net = jaxdl.Sequential([L.Embedding(4, 1), L.Flatten(), L.Loss("mse")])
    run(["a", "a", "b"], 1)
    with pytest.raises(ValueError, match="Vectorizer's encoding was.*that the run began with"):
        run(["b", "b", "a"], 2)
    assert run(["a", "b", "a"], 1).steps == 1


@pytest.mark.parametrize("listed", [False, True])
def test_one_changed_row_shows_where_both_sides_have_read_all(listed):
    def settings(ids):
        given = [(ids[:500], ids[:500]), (ids[500:], ids[500:])] if listed else (ids, ids)
        return identity.of_data(given, Batches(given, 8, lambda _: None), 0, True, 1)

    ids = np.arange(1000)
    was, now = settings(ids), settings(np.where(ids == 777, 0, ids))
    assert len(identity.data_differences(was, now, within_epoch=True)) == 1
    older = {name: value for name, value in was.items() if "every row" not in name}
    assert identity.data_differences(older, now, within_epoch=True) == []
    assert identity.data_differences(older, settings(-ids), within_epoch=True)
