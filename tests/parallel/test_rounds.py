"""Workers that meet only every few steps: `every=` and `outer_optimizer=`."""

import dataclasses
import functools
import logging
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

import jaxdl
from jaxdl import layers as L
from jaxdl import parallel
from tests.fitting.test_fit import KEY, LINEAR, NOISY, fit
from tests.helpers import assert_close, assert_identical, normal
from tests.parallel.test_sharing import SIZE, bursts, share
from tests.storage import samples
from tests.training import test_sparse

X, Y, IDS = normal(24, 3), normal(24, 1), np.arange(24) % 9
NESTEROV = optax.sgd(0.7, momentum=0.9, nesterov=True)
EVERY_3 = functools.partial(parallel.ThresholdSharing, every=3, threshold=0.05)
DILOCO = functools.partial(parallel.ParameterAveraging, 3, outer_optimizer=NESTEROV)
both = pytest.mark.parametrize(
    "strategy", [EVERY_3, pytest.param(DILOCO, marks=pytest.mark.slow)], ids=["sharing", "DiLoCo"]
)


@pytest.mark.slow
@settings(max_examples=15)
@given(st.lists(st.sampled_from([0, 1, 20, SIZE]), min_size=3, max_size=10), st.integers(0, 99))
def test_a_round_is_one_exchange_of_its_summed_updates(counts, seed):
    steps = bursts(counts, seed) * np.random.default_rng(seed).uniform(1, 2, (4, SIZE))  # no ties
    results, figures, state = share(steps, every=3)
    whole = len(steps) // 3 * 3
    expected, wanted, _ = share(steps[:whole].reshape(-1, 3, 4, SIZE).sum(1))
    due = np.arange(len(steps)) % 3 == 2
    assert not results[~due].any()
    assert [f.bytes_sent > 0 for f in figures] == due.tolist()
    assert_close((results[due], figures[2::3]), (expected, wanted))
    waiting = state.residual + state.recent
    assert_close(results.sum(0) + waiting.mean(0), steps.sum(0).mean(0), floor=1)


def test_the_figures_last_until_the_next_exchange():
    _, figures, _ = share(normal(5, 4, SIZE), every=3)
    assert [f.threshold > 0 for f in figures] == [False, False, True, True, True]
    assert figures[4] == figures[2].replace(bytes_sent=0)


def test_a_nan_shows_at_once_in_its_workers_figures_and_then_everywhere():
    steps = normal(6, 4, SIZE)
    steps[0, 0, 7] = np.nan
    results, figures, state = share(steps, every=3)
    assert [f.non_finite for f in figures] == [1, 1, 1, 0, 0, 0]
    assert [np.isnan(result).all() for result in results] == [False, False, True] + [False] * 3
    assert np.isfinite(state.residual).all()


def test_a_loop_of_ones_own_in_a_default_shard_map_ends_its_last_round():
    tx = optax.chain(optax.sgd(0.5), parallel.threshold_sharing("d", every=4, threshold=0.25))
    mesh, targets = Mesh(np.array(jax.devices()[:2]), "d"), np.float32([[1, 0.1], [-0.1, -2]])

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P("d"), P("d"), P()), out_specs=(P(), P("d")))
    def step(w, state, target, last):
        state = jax.tree.map(lambda leaf: leaf[0], state)
        gradient = parallel.lookahead(w, state) - target[0]
        updates, state = tx.update(gradient, state, exchange_now=last)
        return w + updates, jax.tree.map(lambda leaf: leaf[None], state)

    state = jax.vmap(tx.init)(targets)
    w, state = step(jnp.zeros(2), state, targets, False)
    assert w.tolist() == [0, 0]
    w, (_, state) = step(w, state, targets, True)
    # Each has come three quarters of the way to its target, and sends one entry.
    assert w.tolist() == [0.125, -0.125]
    assert_close(state.residual, np.array([[0.5, 0.075], [-0.075, -1.25]]))


def test_the_lookahead_moves_each_part_of_a_partition():
    parts = {
        "a": parallel.threshold_sharing("d", every=4),
        "b": optax.set_to_zero(),
        "c": optax.chain(optax.scale(10), parallel.threshold_sharing("d", every=2)),
    }
    params = {"a": jnp.ones(2), "b": jnp.ones(2), "c": {"w": jnp.ones(3), "absent": None}}
    tx = optax.partition(parts, {name: name for name in parts})

    @jax.jit
    @functools.partial(jax.vmap, axis_name="d")
    def ahead(update):
        _, state = tx.update(jax.tree.map(lambda p: update * p, params), tx.init(params))
        alone = parallel.lookahead(params["a"], state.inner_states["a"])
        return parallel.lookahead(params, state), alone

    found, alone = jax.tree.map(lambda stack: stack[1].tolist(), ahead(jnp.array([1.0, 2.0])))
    assert found == {"a": [3, 3], "b": [1, 1], "c": {"w": [21, 21, 21], "absent": None}}
    assert alone == [3, 3]


def in_numpy(steps, meet, ahead=lambda: 0):
    """Two workers with momentum, in rounds of 3. `meet` makes a step of what they have moved."""
    w, moved, velocity = np.zeros((3, 1)), np.zeros((2, 3, 1)), 0
    for step in range(steps):
        x, y = (a[step % 3 * 8 :][:8].reshape(2, 4, -1) for a in (X, Y))
        velocity = 0.5 * velocity + x.swapaxes(1, 2) @ (x @ (w + ahead() + moved) - y) / 2
        moved -= 0.1 * velocity
        if step % 3 == 2 or step == steps - 1:
            w, moved = w + meet(moved), 0 * moved
    return w


def linear_fit(strategy, steps):
    options = {"batch_size": 8, "shuffle": False, "steps": steps, "strategy": strategy}
    return fit(LINEAR, (X, Y), optax.sgd(0.1, 0.5), **options)


@pytest.mark.parametrize(("steps", "lookahead"), [(8, True), (6, False)])
def test_sharing_against_numpy(steps, lookahead, caplog):
    residual = np.zeros((2, 3, 1))

    def meet(moved):
        residual[:] += moved
        sent = 0.05 * np.sign(residual) * (abs(residual) >= 0.05)
        residual[:] -= sent
        return sent.mean(0)

    with caplog.at_level(logging.INFO, "jaxdl"):
        result = linear_fit(EVERY_3(devices=2, lookahead=lookahead, log_seconds=0), steps)
    expected = in_numpy(steps, meet, lambda: residual / 2 * lookahead)
    assert_close(result.params["w"]["kernel"], expected)
    assert np.flatnonzero(result.history.steps["bytes_sent"]).tolist() == [2, 5]
    assert [line.split(":")[0] for line in caplog.messages] == ["step 3", "step 6"]
    # The steps before the first exchange have no figures, and stay out of the epoch's mean.
    assert np.isnan(result.history.steps["threshold"][:2]).all()
    assert result.history["threshold"] == pytest.approx([0.05] * len(result.history["loss"]))
    # Thresholds hide small differences, which the loss at the workers' own params does not.
    own = in_numpy(2, lambda moved: moved)
    x, y = (a[16:].reshape(2, 4, -1) for a in (X, Y))
    assert_close(result.history.steps["loss"][2], np.mean((x @ own - y) ** 2))


@pytest.mark.parametrize("steps", [6, 8])
def test_diloco_against_numpy(steps):
    momentum = np.zeros((3, 1))

    def meet(moved):
        momentum[:] = 0.9 * momentum + moved.mean(0)
        return 0.7 * (0.9 * momentum + moved.mean(0))

    result = linear_fit(DILOCO(devices=2, average_optimizer_state=False), steps)
    assert_close(result.params["w"]["kernel"], in_numpy(steps, meet))
    assert result.history.steps["bytes_sent"].tolist() == [0, 0, 12, 0, 0, 12, 0, 0][:steps]


def test_the_outer_optimiser_leaves_params_that_no_worker_moved():
    """A mean of three equal values rounds, and Adam would make a whole step of that."""
    net = jaxdl.Sequential([L.Output(1, loss="mse", use_bias=False, name="w")])
    params, strategy = {"w": {"kernel": normal(64, 1)}}, DILOCO(outer_optimizer=optax.adam(0.1))
    options = {"params": params, "steps": 3, "strategy": dataclasses.replace(strategy, devices=3)}
    result = fit(net, (normal(24, 64), Y), optax.set_to_zero(), **options)
    assert np.array_equal(result.params["w"]["kernel"], params["w"]["kernel"])


def test_on_resuming_the_outer_rate_may_change_and_its_momentum_may_not(tmp_path):
    def trainer(rate, momentum):
        outer = optax.inject_hyperparams(optax.sgd, "momentum")(rate, momentum)
        strategy = parallel.ParameterAveraging(1, devices=2, outer_optimizer=outer)
        return jaxdl.Trainer(LINEAR, optax.sgd(1.0), strategy=strategy)

    old, slower, other = trainer(1.0, 0.9), trainer(0.25, 0.9), trainer(1.0, 0.5)
    checkpoints = jaxdl.Checkpoints(tmp_path)
    checkpoints.save(old, old.init(KEY, (X, Y)))
    ts, _ = slower.step(checkpoints.restore(slower, slower.init(KEY, (X, Y)))[0], (X, Y))
    assert_close(slower.variables(ts)[0]["w"]["kernel"][:, 0], 0.25 * 2 * (X * Y).mean(0))
    with pytest.raises(ValueError, match="the outer optimiser follows another rule"):
        checkpoints.restore(other, other.init(KEY, (X, Y)))


@pytest.mark.slow
def test_the_outer_optimiser_leaves_sparse_tables_to_the_average():
    def trained(outer):
        strategy = parallel.ParameterAveraging(3, outer_optimizer=outer)
        options = {"batch_size": 8, "steps": 3, "strategy": strategy}
        return fit(test_sparse.network(True), test_sparse.DATA, **options).params

    plain, still = trained(None), trained(optax.sgd(0.0))
    assert_close(trained(optax.sgd(1.0)), plain)
    assert_identical(still["table"], plain["table"])
    assert not still["out"]["bias"].any()
    assert plain["out"]["bias"].all()


def collectives(jaxpr):
    return re.findall(r"\b(psum|all_gather|pmax|pmin|all_to_all|ppermute)\w*\[", str(jaxpr))


def program(net, batch, strategy, **options):
    trainer = jaxdl.Trainer(net, optax.adam(0.1), strategy=strategy, **options)
    step = jax.make_jaxpr(trainer.pure_step, axis_env=[("devices", 4)])
    return step(trainer.pure_init(KEY, batch), batch)


@both
def test_nothing_crosses_between_exchanges(strategy):
    layers = [L.Embedding(9, 4, sparse=True), L.BatchNorm(), L.Dropout(0.1), L.Output(2)]
    net, batch = jaxdl.Sequential(layers, compute_dtype="float16"), (np.arange(8), np.arange(8) % 2)
    options = {"microbatches": 2, "ema": 0.9, "train_metrics": ["f1"], "on_non_finite": "skip"}
    found = [eqn for eqn in program(net, batch, strategy(), **options).eqns if collectives(eqn)]
    assert {eqn.primitive.name for eqn in found} == {"cond"}
    assert not any(collectives(eqn.params["branches"][False]) for eqn in found)


def test_an_exchange_is_one_collective_even_with_batch_norm():
    net = jaxdl.Sequential([L.Dense(64), *NOISY.layers])
    assert collectives(program(net, (X, Y), parallel.ThresholdSharing(every=8))) == ["all_gather"]


class Tally(L.Layer):
    """Its state is the sum of the means of the rows that it has seen."""

    def init(self, key, x):
        return {}, {"sum": jnp.zeros(())}

    def apply(self, params, state, ctx, x):
        return L.Result(x, state={"sum": state["sum"] + x.mean()})


def test_running_statistics_are_averaged_when_read_and_other_state_at_each_exchange():
    layers = [Tally(name="tally"), L.BatchNorm(momentum=0.5, name="norm"), *LINEAR.layers]
    trainer = jaxdl.Trainer(jaxdl.Sequential(layers), optax.sgd(0.1), strategy=EVERY_3(devices=2))
    ts = trainer.init(KEY, (X, Y))
    for step in range(1, 5):
        ts, info = trainer.step(ts, (X, Y))
        state = trainer.variables(ts)[1]
        assert_close(state["norm"]["mean"], (1 - 0.5**step) * X.mean(0))
        assert_close(state["tally"]["sum"], step * X.mean())
        assert (len(set(ts.replica.state["tally"]["sum"].tolist())) == 1) == (step == 3)
        assert info.bytes_sent - info.sharing.bytes_sent == 4 * (step == 3)


@pytest.mark.slow
@both
def test_a_checkpoint_within_a_round(strategy, tmp_path):
    net, batch = jaxdl.Sequential([L.Embedding(9, 2, sparse=True), *NOISY.layers]), (IDS, Y)
    four, two = (jaxdl.Trainer(net, optax.adam(0.1), strategy=strategy(devices=n)) for n in (4, 2))

    def advance(ts, steps):
        for _ in range(steps):
            ts, _ = four.step(ts, batch)
        return ts

    ts, checkpoints = advance(four.init(KEY, batch), 5), jaxdl.Checkpoints(tmp_path)
    checkpoints.save(four, ts)
    stored = four.variables(ts)
    assert_identical(checkpoints.variables(), stored)
    assert_close(two.variables(checkpoints.restore(two, two.init(KEY, batch))[0]), stored, floor=1)
    resumed = advance(checkpoints.restore(four, four.init(KEY, batch))[0], 4)
    assert_identical(resumed, advance(ts, 4))
    for stack in jax.device_get(jax.tree.leaves(resumed.replica.params)):
        assert len({replica.tobytes() for replica in stack}) == 1


@pytest.mark.slow
@both
@pytest.mark.parametrize("devices", [4, 3])
def test_fit_resumes_within_a_round_with_a_moving_average(strategy, devices, tmp_path):
    def run(steps, devices, **options):
        options |= {"batch_size": 12, "ema": 0.9, "validation": (X, Y), "validate_every": 2}
        return fit(NOISY, (X, Y), steps=steps, strategy=strategy(devices=devices), **options)

    run(4, 4, checkpoint_dir=tmp_path)
    resumed, unbroken = run(8, devices, checkpoint_dir=tmp_path), run(8, 4)
    assert resumed.history["val_loss"][:2] == unbroken.history["val_loss"][:2]
    assert np.isfinite(resumed.history["val_loss"]).all()
    if devices == 4:
        assert_identical((resumed.params, resumed.state), (unbroken.params, unbroken.state))


def test_on_fewer_devices_what_the_exchange_leaves_is_kept(tmp_path):
    old, new = (jaxdl.Trainer(LINEAR, optax.sgd(1.0), strategy=EVERY_3(devices=n)) for n in (4, 2))
    jaxdl.Checkpoints(tmp_path).save(old, old.step(old.init(KEY, (X, Y)), (X, Y))[0])
    ts, _ = jaxdl.Checkpoints(tmp_path).restore(new, new.init(KEY, (X, Y)))
    left = np.asarray(ts.replica.memory.kept.residual).mean(0)
    assert abs(left).max() > 0.01
    assert_close(new.variables(ts)[0]["w"]["kernel"][:, 0] + left, 2 * (X * Y).mean(0))


@pytest.mark.parametrize(
    ("was", "now", "named"),
    [
        (EVERY_3(every=1), EVERY_3(), "now ThresholdSharing with every="),
        (DILOCO(), parallel.ParameterAveraging(3), "was ParameterAveraging with outer_optimizer="),
    ],
)
def test_a_run_cannot_gain_or_lose_these_options(was, now, named, tmp_path):
    old, new = (jaxdl.Trainer(LINEAR, optax.sgd(1.0), strategy=s) for s in (was, now))
    jaxdl.Checkpoints(tmp_path).save(old, old.init(KEY, (X, Y)))
    with pytest.raises(ValueError, match=named):
        jaxdl.Checkpoints(tmp_path).restore(new, new.init(KEY, (X, Y)))


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        ("1-sharing", parallel.ThresholdSharing(devices=2)),
        ("2-every", parallel.ThresholdSharing(devices=2, every=3)),
        ("2-outer", DILOCO(devices=2)),
    ],
)
@pytest.mark.slow
def test_the_stored_samples_resume(name, strategy, tmp_path, capsys):
    folder = samples.copy_of(f"checkpoint-{name}", tmp_path)
    resumed = samples.shared_run(strategy, steps=7, checkpoint_dir=folder, progress=True)
    assert "Resuming from step 4" in capsys.readouterr().out
    assert_close(resumed.params, samples.shared_run(strategy, steps=7).params)


def test_an_update_that_is_not_finite_on_one_device_stops_the_run_at_its_step():
    def spoil(updates, count, params=None):
        bad = (count == 3) & (jax.lax.axis_index("devices") == 1)
        return jax.tree.map(lambda u: jnp.where(bad, jnp.inf, -0.1 * u), updates), count + 1

    optimizer = optax.GradientTransformation(lambda params: jnp.int32(0), spoil)
    with pytest.raises(jaxdl.NonFiniteError, match="3 updates are not finite at step 4"):
        fit(optimizer=optimizer, steps=5, strategy=EVERY_3(devices=2))


def test_an_outer_optimiser_that_cannot_work_is_refused():
    for outer in (optax.lbfgs(), optax.lookahead(NESTEROV, 2, 0.5)):
        with pytest.raises(ValueError, match="outer_optimizer gets a gradient and the params"):
            DILOCO(outer_optimizer=outer).init({"w": jnp.ones(2)}, {})
    with pytest.raises(ValueError, match="Only sparse embeddings"):
        DILOCO().init({"table": jnp.ones((2, 2))}, {"table": jax.ShapeDtypeStruct((2,), "i4")})
