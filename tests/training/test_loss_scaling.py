"""Training in float16, against values worked by hand and against float32."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jaxdl
from jaxdl import layers as L
from jaxdl import parallel, stats
from jaxdl.fitting.chunks import StepChunk
from jaxdl.training import loss_scaling
from tests.helpers import assert_close, assert_identical, normal
from tests.storage.samples import copy_of
from tests.storage.test_checkpoints import At

KEY, HALF = jax.random.key(0), 2e-3
WEIGHT = L.Output(1, loss="mse", use_bias=False, kernel_init="zeros", name="w")
LINEAR = jaxdl.Sequential([WEIGHT], compute_dtype="float16")
ONES = np.ones((8, 1), np.float32)
MOMENTUM = optax.sgd(0.1, momentum=0.5)


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow, id=type(value).__name__)


def fit(net, data, optimizer=MOMENTUM, **options):
    return jaxdl.fit(net, optimizer, data, **{"shuffle": False, "progress": False, **options})


def weight(result):
    return result.params["w"]["kernel"].item()


def skipped(result):
    return result.history.steps["skipped"].tolist()


def in_float32(net):
    return jaxdl.Graph(net.inputs, net.nodes, net.outputs)


def test_a_gradient_that_is_spread_over_a_million_pixels_is_not_lost():
    x = np.ones((16, 256, 256, 1), np.float32)
    assert_close(weight(fit(LINEAR, (x, 0.01 * x), optax.sgd(1.0), steps=1)), 0.02, HALF)


# Each row's gradient is 2e-8 / 8, of which float16 keeps nothing.
FAINT = jaxdl.Sequential([dataclasses.replace(WEIGHT, loss_weight=1e-6)], compute_dtype="float16")


@pytest.mark.parametrize(
    "strategy",
    [
        parallel.AllReduce(),
        slow(parallel.Sharded()),
        slow(parallel.ParameterAveraging(1)),
        slow(parallel.ThresholdSharing()),
    ],
)
def test_a_faint_gradient_arrives_and_one_devices_overflow_is_skipped(strategy):
    loud = np.where(np.arange(8)[:, None] == 7, 1e9, 0.01).astype(np.float32)
    result = fit(
        FAINT, [(ONES, loud), (ONES, 0.01 * ONES)], optax.sgd(1e6), epochs=1, strategy=strategy
    )
    if strategy.synchronous:
        assert skipped(result) == [1, 0]
        assert_close(weight(result), 0.02, HALF)
    else:  # three of four devices step to 0.02, and then all from their mean of 0.015
        assert skipped(result) == [0.25, 0]
        assert_close(weight(result), 0.005, 4 * HALF)


def test_one_nested_network_in_float16_is_enough_and_other_dtypes_keep_no_scale():
    def extras(net):
        return jax.eval_shape(jaxdl.Trainer(net, MOMENTUM).pure_init, KEY, (ONES, ONES)).extras

    assert list(extras(jaxdl.Sequential([L.Dense(1), LINEAR]))) == ["loss_scale"]
    for dtype in (None, "bfloat16"):
        assert extras(jaxdl.Sequential([WEIGHT], compute_dtype=dtype)) == {}


def test_the_scale_halves_until_the_gradient_fits_and_doubles_after_a_while(monkeypatch):
    monkeypatch.setattr(loss_scaling, "_UPDATES_TO_DOUBLE", 3)
    # The gradient is -6, which float16 holds at 2**13 times and not at 2**14.
    result = fit(LINEAR, (ONES, 3 * ONES), optax.sgd(0.0), steps=10)
    assert skipped(result) == [1, 1, 0, 0, 0, 1, 0, 0, 0, 1]


TABLE = jaxdl.Sequential(
    [L.Embedding(9, 4, sparse=True), L.Dense(4, use_bias=False), L.BatchNorm(), WEIGHT],
    compute_dtype="float16",
)
IDS = np.arange(8) % 5


@pytest.mark.parametrize(
    "strategy", [None, slow(parallel.AllReduce()), slow(parallel.ThresholdSharing())]
)
def test_an_overflow_leaves_params_state_and_optimiser_as_they_were(strategy):
    optimizer, labels = optax.adamw(0.01, eps=1e-3), 0.1 * normal(8, 1)
    good, loud = (IDS, labels), (IDS + 1, 1e4 * labels)
    broken = fit(TABLE, [loud, good, good], optimizer, epochs=1, strategy=strategy)
    clean = fit(TABLE, [good, good], optimizer, epochs=1, strategy=strategy)
    assert skipped(broken) == [1, 0, 0]
    assert_close((broken.params, broken.state), (clean.params, clean.state), HALF)


def test_a_sparse_table_gets_its_faint_gradient():
    net = jaxdl.Sequential(
        [L.Embedding(9, 1, sparse=True, name="table"), L.Loss("mse", loss_weight=1e-6)],
        compute_dtype="float16",
    )
    params = {"table": {"embedding": np.zeros((9, 1), np.float32)}}
    result = fit(net, (IDS, 0.01 * ONES), optax.sgd(1e6), steps=1, params=params)
    expected = 0.02 / 8 * np.bincount(IDS, minlength=9)[:, None]
    assert_close(result.params["table"]["embedding"], expected, HALF)


def test_steps_that_share_a_call_skip_as_lone_ones_do():
    data, calls = (np.tile(ONES, (4, 1)), np.full((32, 1), 3.0)), []
    together = fit(LINEAR, data, batch_size=2, epochs=1)
    alone = fit(LINEAR, data, batch_size=2, epochs=1, listeners=[At(3, calls.append)])
    assert isinstance(calls[0].call.work, StepChunk)
    assert skipped(together) == skipped(alone) == [1, 1] + [0] * 14
    assert together.history["skipped"] == [2 / 16]
    assert_identical(together.params, alone.params)


def test_each_piece_of_a_truncated_step_has_the_scale_that_the_last_one_left():
    x, scored = np.ones((2, 5, 1), np.float32), np.broadcast_to(np.arange(5) != 1, (2, 5))
    data = jaxdl.MultiDataSet(x, 3 * x, label_masks=scored)
    result = fit(LINEAR, data, optax.sgd(0.25), steps=1, truncate=1)
    assert skipped(result) == [2 / 4]
    assert weight(result) == 1.5 + 0.75


def test_statistics_see_true_gradients_and_no_failure():
    storage, config = stats.MemoryStorage(), stats.StatsConfig(reporting_frequency=1)
    listener = stats.StatsListener(storage, config)
    fit(LINEAR, (ONES, 3 * ONES), optax.sgd(0.25), steps=4, listeners=[listener])
    reports = stats.read(storage)
    assert [report.gradients["w/kernel"].mean for report in reports] == [0, 0, -6, -3]
    assert [report.updates["w/kernel"].mean for report in reports] == [0, 0, 1.5, 0.75]
    assert [report.scalars["skipped"] for report in reports] == [1, 1, 0, 0]
    assert not {"non_finite", "exploding_gradients"} & {f.kind for f in stats.diagnose(storage)}


def test_skipped_epochs_take_none_of_early_stoppings_patience():
    stopping = jaxdl.listeners.EarlyStopping("loss", patience=2)
    result = fit(LINEAR, (ONES, 24 * ONES), optax.sgd(0.25), epochs=9, listeners=[stopping])
    assert (sum(skipped(result)), result.stop_reason) == (5, None)


UNEVEN = ONES, np.repeat(np.float32([0.5, 3, 6, 24]), 2)[:, None]


@pytest.mark.parametrize(
    "strategy",
    [
        None,
        slow(parallel.Sharded()),
        slow(parallel.ParameterAveraging(8)),
        slow(parallel.ThresholdSharing(every=8)),
    ],
)
def test_a_resumed_run_has_the_scale_that_it_had(strategy, tmp_path):
    options = {"strategy": strategy, "checkpoint_dir": tmp_path}
    expected = fit(LINEAR, UNEVEN, steps=7, strategy=strategy)
    assert skipped(fit(LINEAR, UNEVEN, steps=5, **options))[0] > 0
    result = fit(LINEAR, UNEVEN, steps=7, **options)
    assert skipped(result) == skipped(expected)
    assert_identical(result.params, expected.params)


@pytest.mark.slow
def test_devices_that_train_alone_take_over_the_old_ones_scales(tmp_path):
    fit(LINEAR, UNEVEN, steps=2, strategy=parallel.ParameterAveraging(8), checkpoint_dir=tmp_path)
    fewer = parallel.ParameterAveraging(8, devices=2)
    result = fit(LINEAR, UNEVEN, steps=3, strategy=fewer, checkpoint_dir=tmp_path)
    # The first two had 2**15 and 2**13, and now meet gradients of about 3.5 and 30.
    assert skipped(result) == [0.75, 0.75, 1]


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        ("alone", None),
        pytest.param("averaging", parallel.ParameterAveraging(devices=2), marks=pytest.mark.slow),
    ],
)
def test_a_released_checkpoint_has_no_scale_and_resumes(name, strategy, tmp_path):
    """The same call with `steps=2` wrote it."""
    options = {"steps": 4, "strategy": strategy}
    folder = copy_of(f"checkpoint-1-float16/{name}", tmp_path)
    result = fit(LINEAR, (ONES, 0.5 * ONES), checkpoint_dir=folder, **options)
    np.testing.assert_equal(skipped(result), [np.nan, np.nan, 0, 0])
    assert_close(result.params, fit(in_float32(LINEAR), (ONES, 0.5 * ONES), **options).params, HALF)


def test_a_gradient_that_no_scale_mends_ends_the_run():
    root = L.Lambda(lambda x: jnp.sqrt(abs(x)))
    net = jaxdl.Sequential([L.Dense(1, kernel_init="zeros"), root, WEIGHT], compute_dtype="float16")
    with pytest.warns(UserWarning, match="all 30 steps were skipped"):
        fit(net, (ONES, ONES), steps=30)
    with pytest.raises(jaxdl.NonFiniteError, match="at step 32.*not been finite for 30 steps"):
        fit(net, (ONES, ONES), steps=40)


def test_an_overflow_of_the_forward_pass_is_an_error_that_names_float16():
    with pytest.raises(jaxdl.NonFiniteError, match=r"at step 1\..*float16"):
        fit(LINEAR, (1e5 * ONES, ONES))


@pytest.mark.slow
def test_gradients_that_an_optimiser_takes_itself_are_scaled_too():
    optimizer = optax.contrib.sam(optax.sgd(1e5), optax.sgd(1e5), opaque_mode=True)
    half, full = (fit(n, (ONES, 0.1 * ONES), optimizer) for n in (FAINT, in_float32(FAINT)))
    assert_close(half.params, full.params, 4 * HALF)


@pytest.mark.slow
def test_the_pure_step_scales_in_a_shard_map():
    trainer, batch = jaxdl.Trainer(FAINT, optax.sgd(1e6)), (ONES, 0.01 * ONES)
    shared = jax.shard_map(
        lambda ts, batch: trainer.pure_step(ts, batch, axis_name="rows")[0],
        mesh=jax.sharding.Mesh(jax.devices()[:2], "rows"),
        in_specs=(P(), P("rows")),
        out_specs=P(),
    )
    params, _ = jax.jit(shared)(trainer.pure_init(KEY, batch), batch).variables
    assert_close(params["w"]["kernel"].item(), 0.02, HALF)
