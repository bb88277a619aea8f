"""ema=: the moving average of the params and the state."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdl
from jaxdl import layers as L
from jaxdl import parallel
from tests.helpers import assert_close, assert_identical, normal

KEY, DECAY = jax.random.key(0), 0.8
NET = jaxdl.Sequential([L.Dense(4), L.BatchNorm(), L.Dense(3), L.Output(1, loss="mse")]).freeze(
    "dense_1"
)
DATA = jaxdl.MultiDataSet(normal(32, 3), normal(32))
STRATEGIES = [
    None,
    parallel.AllReduce(),
    parallel.Sharded(),
    parallel.ThresholdSharing(),
    parallel.ParameterAveraging(3),
]


def fit(**options):
    options = {"batch_size": 8, "ema": DECAY, "progress": False} | options
    return jaxdl.fit(NET, optax.adam(0.05), DATA, **options)


def walk(optimizer, **options):
    """The variables after each of 7 steps, and their average."""
    trainer = jaxdl.Trainer(NET, optimizer, ema=DECAY, **options)
    ts, each = trainer.init(KEY, DATA), []
    assert_identical(trainer.variables(ts), trainer.variables(ts, averaged=False))
    for _ in range(7):
        ts, _ = trainer.step(ts, DATA)
        each.append(jax.device_get(trainer.variables(ts, averaged=False)))
    return each, trainer.variables(ts)


def by_optax(each):
    ema = optax.ema(DECAY)
    state = ema.init(each[0])
    for variables in each:
        average, state = ema.update(variables, state)
    return average


@pytest.mark.parametrize("strategy", STRATEGIES[:4], ids=lambda s: type(s).__name__)
def test_it_is_optaxs_debiased_average(strategy):
    each, average = walk(optax.adam(0.05), strategy=strategy)
    assert_close(average, by_optax(each), floor=1)
    assert_identical(average[0]["dense_1"], each[0][0]["dense_1"])


def test_devices_that_train_alone_count_where_they_meet():
    each, average = walk(optax.adam(0.05), strategy=parallel.ParameterAveraging(3))
    assert_close(average, by_optax([each[n] for n in (2, 2, 2, 5, 5, 5, 6)]), floor=1)


def test_it_follows_the_params_that_an_optimiser_gives_for_use():
    each, average = walk(optax.lookahead(optax.sgd(0.1), 2, 0.5))
    assert_close(average, by_optax(each), floor=1)


def test_half_params_are_averaged_in_float32():
    net = jaxdl.Sequential([L.Output(1, loss="mse")])
    params = {
        "output": {"kernel": jnp.ones((3, 1), jnp.bfloat16), "bias": jnp.ones(1, jnp.bfloat16)}
    }
    params = dict(zip(net.init(KEY, DATA)[0], params.values(), strict=True))
    result = jaxdl.fit(
        net, optax.sgd(0.05), DATA, params=params, steps=600, ema=0.998, progress=False
    )
    (bias,) = (layer["bias"] for layer in result.params.values())
    assert bias.dtype == jnp.bfloat16
    assert float(bias[0]) == pytest.approx(
        np.linalg.lstsq(np.c_[DATA.features, np.ones(32)], DATA.labels)[0][3], abs=0.03
    )


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES, ids=lambda s: type(s).__name__)
def test_validation_checkpoints_and_a_resume_have_the_average(strategy, tmp_path):
    options = {"strategy": strategy, "validation": DATA}
    whole = fit(steps=8, **options)
    fit(steps=5, checkpoint_dir=tmp_path, **options)
    resumed = fit(steps=8, checkpoint_dir=tmp_path, **options)
    variables = whole.params, whole.state
    assert_identical((resumed.params, resumed.state), variables)
    assert_identical(jaxdl.Checkpoints(tmp_path).variables(), variables)
    loss = jaxdl.evaluate(NET, *variables, DATA)["loss"]
    assert whole.history["val_loss"][-1] == pytest.approx(loss, 1e-5)


def test_a_resume_neither_loses_an_average_nor_makes_one_up(tmp_path):
    fit(steps=2, checkpoint_dir=tmp_path / "with")
    with pytest.raises(ValueError, match="would be lost without ema="):
        fit(steps=3, ema=None, checkpoint_dir=tmp_path / "with")
    assert fit(steps=3, ema=0.9, checkpoint_dir=tmp_path / "with").steps == 3
    fit(steps=2, ema=None, checkpoint_dir=tmp_path / "without")
    with pytest.raises(ValueError, match="no moving average"):
        fit(steps=3, checkpoint_dir=jaxdl.Checkpoints(tmp_path / "without", strict=False))


@pytest.mark.parametrize("decay", [True, 1.0, 0.0, 999])
def test_a_decay_that_is_none(decay):
    with pytest.raises(ValueError, match="ema must be a decay"):
        fit(ema=decay)
