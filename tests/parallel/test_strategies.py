import dataclasses
import logging
import re

import jax
import numpy as np
import optax
import pytest

import jaxdl
from jaxdl import layers as L
from jaxdl import parallel
from jaxdl.parallel.replicas import Replicas
from jaxdl.parallel.strategy import Replica
from tests.fitting.test_fit import KEY, LINEAR, fit, spy
from tests.helpers import assert_close, assert_identical, normal

CNN = jaxdl.Sequential([
    L.Conv2D(3, 3), L.BatchNorm(), L.Activation("relu"), L.MaxPool2D(2),
    L.Flatten(), L.Dropout(0.3), L.Output(2, l2=0.1),
])  # fmt: skip
IMAGES = jaxdl.MultiDataSet(normal(22, 4, 4, 1), np.arange(22) % 2, weights=np.arange(22.0))
X, Y = normal(24, 3), normal(24, 1)


def test_all_reduce_does_not_depend_on_the_device_count():
    # 22 rows in tens: no batch divides by 4, and the last leaves two devices without a row.
    options = {"data": IMAGES, "optimizer": optax.sgd(0.1, 0.9), "batch_size": 10, "epochs": 2}
    alone = fit(CNN, **options)
    for devices in (1, 2, 4):
        shared = fit(CNN, **options, strategy=parallel.AllReduce(devices=devices))
        assert_close((shared.params, shared.state), (alone.params, alone.state))
        assert_close(shared.history.steps["loss"], alone.history.steps["loss"])
        assert set(shared.history["bytes_sent"]) == {4 * CNN.summary(IMAGES).total_params}


def test_one_compile_on_four_devices():
    traces = []
    fit(
        jaxdl.Sequential([spy(traces), *LINEAR.layers]), batch_size=8, strategy=parallel.AllReduce()
    )
    assert traces == [(2, 3)]


@pytest.mark.parametrize("strategy", [parallel.AllReduce, parallel.ThresholdSharing])
def test_a_step_updates_its_state_in_place(strategy):
    """It needs room for the gradients and one more such vector, and none for copies of moments."""
    net = jaxdl.Sequential([L.Dense(1024), L.Dense(1024), L.Output(2)])
    batch = jaxdl.MultiDataSet(normal(2, 1024), np.arange(2))
    trainer = jaxdl.Trainer(net, optax.adam(0.1), strategy=strategy(devices=2))
    replicas = Replicas(np.int64(2))
    ts = jax.eval_shape(jax.vmap(lambda _: trainer.pure_init(KEY, batch)), np.arange(2))
    step = replicas.map(trainer.pure_step, donate=True).lower(ts, replicas.split(batch)).compile()
    assert step.memory_analysis().temp_size_in_bytes < 2.4 * 4 * net.summary(batch).total_params


def local_sgd(steps, frequency, average_momentum):
    """Two workers with momentum, in NumPy, on the batches of 8 rows of X."""
    w, velocity = np.zeros((2, 3, 1)), np.zeros((2, 3, 1))
    for step in range(steps):
        x, y = (a[step % 3 * 8 :][:8].reshape(2, 4, -1) for a in (X, Y))
        velocity = 0.9 * velocity + 2 * x.swapaxes(1, 2) @ (x @ w - y) / 4
        w -= 0.1 * velocity
        if (step + 1) % frequency == 0:
            w[:] = w.mean(0)
            velocity[:] = velocity.mean(0) if average_momentum else velocity
    return w.mean(0)


@pytest.mark.parametrize(
    ("steps", "frequency", "momentum"), [(3, 5, True), (7, 2, True), (7, 2, False)]
)
def test_parameter_averaging_against_numpy(steps, frequency, momentum):
    strategy = parallel.ParameterAveraging(frequency, average_optimizer_state=momentum, devices=2)
    result = fit(
        data=(X, Y),
        optimizer=optax.sgd(0.1, 0.9),
        steps=steps,
        batch_size=8,
        shuffle=False,
        strategy=strategy,
    )
    assert_close(result.params["w"]["kernel"], local_sgd(steps, frequency, momentum))
    sent = [(n + 1) % frequency == 0 and 12 * (1 + momentum) for n in range(steps)]
    assert result.history.steps["bytes_sent"].tolist() == sent
    assert_close(result.history.steps["loss"][0], np.mean(Y[:8] ** 2))


def test_a_device_without_rows_does_not_dilute_the_average():
    options = {"data": [jaxdl.MultiDataSet(X[:1], Y[:1]).pad(4)], "epochs": 2}
    assert_close(
        fit(**options, strategy=parallel.ParameterAveraging(1)).params, fit(**options).params
    )


def test_no_collective_between_averages():
    trainer = jaxdl.Trainer(CNN, optax.adam(0.1), strategy=parallel.ParameterAveraging())
    step = jax.make_jaxpr(trainer.pure_step, axis_env=[("devices", 4)])
    equations = step(trainer.pure_init(KEY, IMAGES), IMAGES).eqns
    communicating = [
        eqn.primitive.name for eqn in equations if re.search("psum|all_gather|pmax", str(eqn))
    ]
    assert communicating == ["cond"]


@pytest.mark.slow
@pytest.mark.parametrize("threshold", [None, parallel.Adaptive()], ids=["default", "adaptive"])
def test_a_thousand_steps_of_sharing_learn_and_keep_replicas_identical(threshold):
    net = jaxdl.Sequential(
        [
            L.Dense(64),
            L.BatchNorm(),
            L.Activation("relu"),
            L.Dense(32, activation="relu"),
            L.Output(1, loss="mse"),
        ]
    )
    x = normal(64, 8)
    batch = jaxdl.MultiDataSet(x, np.sin(x[:, 0]) + x[:, 1] * x[:, 2])
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, 1000))
    trainer = jaxdl.Trainer(net, optimizer, strategy=parallel.ThresholdSharing(threshold=threshold))
    ts, first = trainer.step(trainer.init(KEY, batch), batch)
    for _ in range(999):
        ts, info = trainer.step(ts, batch)
    assert info.loss < first.loss / 20
    assert info.bytes_sent < 4 * net.summary(batch).total_params / 14
    for stack in jax.device_get(jax.tree.leaves((ts.replica.params, ts.replica.state))):
        assert len({replica.tobytes() for replica in stack}) == 1


def test_the_strategy_is_the_transformation_with_its_lookahead():
    tx = optax.chain(optax.adam(0.1), parallel.threshold_sharing("d"))

    def train(x, y):
        def step(carry, _):
            w, state = carry
            gradient = jax.grad(lambda w: ((x @ w - y) ** 2).mean())(parallel.lookahead(w, state))
            updates, state = tx.update(gradient, state)
            return (w + updates, state), None

        start = np.zeros((3, 1), "f4")
        return jax.lax.scan(step, (start, tx.init(start)), length=12)[0][0]

    expected = jax.pmap(train, "d")(X.reshape(4, 6, 3), Y.reshape(4, 6, 1))[0]
    for lookahead in (True, False):
        strategy = parallel.ThresholdSharing(lookahead=lookahead, rescale_adam=False)
        found = fit(
            data=(X, Y), optimizer=optax.adam(0.1), steps=12, shuffle=False, strategy=strategy
        )
        assert np.allclose(found.params["w"]["kernel"], expected, atol=1e-6) == lookahead


@pytest.mark.parametrize(("every", "divisor"), [(1, 4), (4, 7)])
def test_rescaling_adam_shrinks_its_second_moment_and_leaves_weight_decay_alone(every, divisor):
    """One weight with a constant gradient of 1, so that each message is the whole update."""
    net = jaxdl.Sequential(
        [L.Output(1, loss=lambda out, _: out, use_bias=False, kernel_init="ones")]
    )
    w, m, v = 1.0, 0.0, 0.0
    for t in range(1, 7):
        m, used, v = 0.9 * m + 0.1, 0.5 * v / divisor + 0.5, 0.5 * v + 0.5
        w -= 0.1 * (m / (1 - 0.9**t) / np.sqrt(used / (1 - 0.5**t)) + 0.3 * w)
    optimizer, ones = optax.adamw(0.1, b2=0.5, weight_decay=0.3), np.ones((4, 1))
    strategy = parallel.ThresholdSharing(every=every)
    result = fit(net, (ones, ones), optimizer, steps=6, strategy=strategy)
    assert_close(result.params["output_0"]["kernel"], np.array([[w]]))


def test_figures_reach_the_history_and_a_rate_limited_log(caplog):
    with caplog.at_level(logging.INFO, "jaxdl"):
        strategy = parallel.ThresholdSharing(threshold=0.01, debug=True, log_seconds=3600)
        history = fit(steps=5, strategy=strategy).history
    assert {"threshold", "density", "format", "bytes_sent", "residual_p99"} < set(history)
    assert_close(history.steps["threshold"], np.full(5, 0.01))
    (line,) = caplog.messages
    assert re.match(r"step 1: 12 bytes, dense, threshold 0.01, density .*residual_p99 .*x\)", line)


def test_an_update_that_is_not_finite_stops_the_run_at_its_step():
    optimizer = optax.sgd(lambda step: jax.numpy.where(step == 2, np.inf, 0.1))
    with pytest.raises(jaxdl.NonFiniteError, match="updates are not finite at step 3"):
        fit(optimizer=optimizer, steps=9, strategy=parallel.ThresholdSharing())


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [parallel.ParameterAveraging(2), parallel.ThresholdSharing()])
def test_masks_frozen_layers_and_bfloat16(strategy):
    layers = [L.Dense(3, name="fixed"), L.GRU(4), L.BatchNorm(), L.Output(1, loss="mse")]
    net = jaxdl.Sequential(layers, compute_dtype="bfloat16").freeze("fixed")
    x, mask = normal(10, 3, 2), np.arange(3) < np.arange(10)[:, None] % 4
    data = jaxdl.MultiDataSet(
        np.where(mask[..., None], x, np.nan), np.where(mask, x[..., 0], np.nan), feature_masks=mask
    )
    params, state = net.init(KEY, data)
    result = fit(
        net,
        data,
        optax.adamw(0.03),
        params=params,
        state=state,
        epochs=25,
        batch_size=8,
        strategy=strategy,
    )
    assert_identical(result.params["fixed"], params["fixed"])
    assert result.history["loss"][-1] < result.history["loss"][0] / 2


def test_more_devices_than_there_are():
    with pytest.raises(ValueError, match="devices=9, but JAX sees 4"):
        fit(strategy=parallel.AllReduce(devices=9))


def test_averaging_three_ways_leaves_frozen_statistics_alone():
    net, x = jaxdl.Sequential([L.BatchNorm(), *LINEAR.layers]).freeze("batch*"), normal(6, 64)
    params, state = jax.tree.map(lambda a: abs(normal(*a.shape)), net.init(KEY, x))
    strategy = parallel.ParameterAveraging(2, devices=3)
    result = fit(net, (x, Y[:6]), optax.sgd(1e-4), params=params, state=state, strategy=strategy)
    assert_identical(result.state, state)


def test_complex_params_are_averaged():
    strategy, values = parallel.ParameterAveraging(), np.complex64([1 + 2j, 3 + 6j])
    memory = dataclasses.replace(strategy.init({}, {}), worked=np.True_)
    joint = jax.vmap(
        lambda w: strategy.variables(Replica({"w": w}, {}, (), memory), "d"), axis_name="d"
    )
    assert joint(values)[0]["w"].tolist() == [2 + 4j] * 2


@pytest.mark.parametrize("strategy", [parallel.ParameterAveraging, parallel.ThresholdSharing])
def test_an_optimisers_random_key_is_resumed_on_more_devices(strategy, tmp_path):
    def start(devices, seed):
        optimizer = optax.noisy_sgd(0.1, key=seed)
        trainer = jaxdl.Trainer(LINEAR, optimizer, strategy=strategy(devices=devices))
        return trainer, trainer.init(KEY, (X, Y))

    checkpoints = jaxdl.Checkpoints(tmp_path, strict=False)
    checkpoints.save(*start(2, seed=7))
    restored, _ = checkpoints.restore(*start(3, seed=8))
    keys = jax.random.key_data(restored.replica.opt_state[0].rng_key)
    assert keys.tolist() == [jax.random.key_data(jax.random.key(7)).tolist()] * 3
