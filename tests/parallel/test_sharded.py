"""`Sharded` against one device, and what each device then holds."""

import collections
import functools
import gc
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdl
from jaxdl import kernels, listeners, parallel, stats
from jaxdl import layers as L
from tests.helpers import assert_close, normal

KEY = jax.random.key(0)
IDS = np.arange(63).reshape(21, 3) * 37 % 512
# 21 rows leave a last batch of 5, which the devices cannot split evenly.
DATA = jaxdl.MultiDataSet(
    {"image": normal(21, 4, 4, 2), "ids": IDS},
    np.arange(21) % 3,
    feature_masks={"ids": IDS % 5 > 0},
)


def network(sparse=False, **options):
    images = [L.Conv2D(4, 3), L.BatchNorm(), L.Activation("relu"), L.MaxPool2D(2), L.Flatten()]
    mlp = [L.Dense(256, activation="tanh"), L.Dropout(0.3), L.Dense(16)]
    nodes = {
        "cnn": (jaxdl.Sequential(images), "image"),
        "table": (L.Embedding(512, 8, sparse=sparse), "ids"),
        "mean": (L.GlobalAvgPool(), "table"),
        "merge": (L.Merge(), "cnn", "mean"),
        "mlp": (jaxdl.Sequential(mlp), "merge"),
        "out": (L.Output(3), "mlp"),
    }
    return jaxdl.Graph(["image", "ids"], nodes, ["out"], **options)


NET = network()


def grid(kind):
    return jax.make_mesh((2, 2), ("data", "model"), (kind, kind))


def train(net=NET, **options):
    defaults = {"epochs": 2, "batch_size": 8, "progress": False}
    return jaxdl.fit(net, optax.sgd(0.1, 0.9), DATA, **defaults | options)


def outcome(result):
    return result.params, result.state, dict(result.history)


@functools.cache
def on_one_device():
    return train(validation=DATA)


@functools.cache
def fully_sharded():
    return train(validation=DATA, strategy=parallel.Sharded())


def part(leaf):
    return leaf.addressable_shards[0].data.shape


@pytest.mark.slow
def test_it_trains_and_validates_as_one_device_does():
    result = fully_sharded()
    assert_close(outcome(result), outcome(on_one_device()), 1e-4)
    assert part(result.params["table"]["embedding"]) == (128, 8)
    assert part(result.params["mlp"]["dense_0"]["kernel"]) == (6, 256)
    assert part(result.params["out"]["kernel"]) == (16, 3)


@pytest.mark.slow
def test_rules_on_an_explicit_mesh_that_is_also_the_current_one():
    rules = {"*/dense_0/kernel": P(None, "model"), "mlp/dense_?/kernel": P("model")}
    with jax.set_mesh(mesh := grid(AxisType.Explicit)):
        result = train(validation=DATA, strategy=parallel.Sharded(mesh=mesh, rules=rules))
    assert_close(outcome(result), outcome(on_one_device()), 1e-4)
    assert part(result.params["mlp"]["dense_0"]["kernel"]) == (24, 128)
    assert part(result.params["mlp"]["dense_1"]["kernel"]) == (128, 16)
    assert part(result.params["table"]["embedding"]) == (128, 8)


def test_predict_and_evaluate_spread_params_or_use_them_where_they_lie():
    alone, sharded = on_one_device(), fully_sharded()
    expected = jaxdl.predict(NET, alone.params, alone.state, DATA)
    assert_close(jaxdl.predict(NET, sharded.params, sharded.state, DATA), expected, 1e-4)
    strategy = parallel.Sharded()
    found = jaxdl.evaluate(NET, alone.params, alone.state, DATA, batch_size=8, strategy=strategy)
    assert found["loss"] == pytest.approx(alone.history["val_loss"][-1], 1e-5)


@pytest.mark.slow
def test_sparse_tables_freezing_bfloat16_statistics_and_given_params_together():
    net, start = network(True, compute_dtype="bfloat16").freeze("mlp/dense_1"), on_one_device()
    config = stats.StatsConfig(reporting_frequency=1)

    def watched(strategy):
        run = stats.MemoryStorage()
        given = {"params": start.params, "state": start.state}
        watch = [stats.StatsListener(run, config)]
        result = train(net, steps=2, listeners=watch, strategy=strategy, **given)
        spreads = [
            {
                path: summary.std
                for path, summary in (report.parameters | report.activations).items()
            }
            for report in stats.read(run)
        ]
        return result.params, spreads

    found = watched(parallel.Sharded())
    assert_close(found, watched(None), 5e-2)
    assert len(found[1]) == 2
    np.testing.assert_array_equal(
        *(p["mlp"]["dense_1"]["kernel"] for p in (found[0], start.params))
    )
    assert part(found[0]["table"]["embedding"]) == (128, 8)


@pytest.mark.slow
def test_a_loss_fn_sees_the_global_batch_through_flax_and_recurrent_layers():
    net = jaxdl.Sequential([L.GRU(40), L.Flax(nn.Dense(128)), L.LastTimeStep()])

    def loss_fn(params, state, batch, **mode):
        y, state = net.apply(params, state, batch, **mode)
        return jnp.square(y @ y.T - jnp.eye(len(y))).mean(), state

    found = []
    for strategy in (parallel.Sharded(), None):
        trainer = jaxdl.Trainer(net, optax.sgd(0.01), loss_fn=loss_fn, strategy=strategy)
        batch = jaxdl.MultiDataSet(normal(8, 3, 2))
        ts, info = trainer.step(trainer.init(KEY, batch), batch)
        found.append((trainer.variables(ts), info.loss, info.examples))
    assert_close(*found, 1e-4)


DEEP = jaxdl.Sequential([*(L.Dense(64, use_bias=False) for _ in range(24)), L.Loss("mse")])
ROWS = jaxdl.MultiDataSet(normal(4, 64), normal(4, 64))
DEEP_BYTES = 3 * 24 * 64 * 64 * 4  # with Adam's moments


# Clipping needs all gradients at once, of which a device holds its part: a twelfth of the state.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "limit"),
    [(optax.adam(0.1), 0.3), (optax.chain(optax.clip_by_global_norm(1), optax.adam(0.1)), 0.38)],
)
def test_the_step_gathers_a_few_layers_at_a_time(optimizer, limit):
    trainer = jaxdl.Trainer(DEEP, optimizer, strategy=parallel.Sharded())
    memory = trainer.placement.lower(ROWS).compile().memory_analysis()
    new = memory.output_size_in_bytes - memory.alias_size_in_bytes
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes + new < limit * DEEP_BYTES


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy", [parallel.Sharded(devices=2), parallel.AllReduce(devices=2), None]
)
def test_sharded_params_outlive_a_run_on_some_of_their_devices(strategy):
    def fit(**options):
        net = jaxdl.Sequential([L.Dense(512), L.Loss("mse")])
        return jaxdl.fit(net, optax.sgd(0.1), WIDE_ROWS, steps=1, progress=False, **options)

    params = fit(strategy=parallel.Sharded()).params
    before = jax.tree.map(lambda param: np.array(param + 0), params)
    fit(strategy=strategy, params=params)
    assert_close(params, before, 0)


def held_bytes():
    """By device, of all live arrays."""
    gc.collect()
    shards = [shard for array in jax.live_arrays() for shard in array.addressable_shards]
    buffers = {(s.device, s.data.unsafe_buffer_pointer()): s.data.nbytes for s in shards}
    held = collections.Counter()
    for (device, _), size in buffers.items():
        held[device] += size
    return held


WIDE = jaxdl.Sequential([L.Dense(512, use_bias=False), L.Loss("mse")])
WIDE_ROWS = jaxdl.MultiDataSet(normal(4, 512), normal(4, 512))
WIDE_BYTES = 3 * 512 * 512 * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "limit"), [(parallel.Sharded(), 0.3), (parallel.AllReduce(), 1.05)]
)
def test_no_device_holds_more_than_its_share(strategy, limit, tmp_path, monkeypatch):
    """Looks whenever an array is put on a device or read from one, and at each hook."""
    before, shares = held_bytes(), []

    def note(*_):
        shares.append(max((held_bytes() - before).values(), default=0) / WIDE_BYTES)

    def noting(function):
        return lambda *args, **options: (function(*args, **options), note())[0]

    for name in ("make_array_from_single_device_arrays", "make_array_from_callback"):
        monkeypatch.setattr(jax, name, noting(getattr(jax, name)))
    hooks = dict.fromkeys(["on_fit_start", "on_step", "on_fit_end", "flush"], note)
    options = {"strategy": strategy, "checkpoint_dir": tmp_path, "progress": False}
    for epochs in (1, 2):
        watch = [type("Watch", (), hooks)()]
        jaxdl.fit(WIDE, optax.adam(0.1), WIDE_ROWS, epochs=epochs, listeners=watch, **options)
    assert 0.8 * limit < max(shares) < limit


@pytest.mark.slow
def test_a_checkpoint_resumes_on_another_mesh_and_on_one_device(tmp_path):
    options = {"validation": DATA, "checkpoint_dir": tmp_path}
    train(steps=2, strategy=parallel.Sharded(), **options)
    tensor_parallel = parallel.Sharded(mesh=grid(AxisType.Auto), rules={"table": P(None, "model")})
    resumed = train(steps=4, strategy=tensor_parallel, **options)
    assert part(resumed.params["table"]["embedding"]) == (512, 4)
    assert_close(outcome(train(**options)), outcome(on_one_device()), 1e-4)


def test_early_stopping_keeps_the_best_params_sharded():
    strategy, stop = parallel.Sharded(), listeners.EarlyStopping("loss")
    result = jaxdl.fit(WIDE, optax.sgd(0.1), WIDE_ROWS, strategy=strategy, listeners=[stop])
    assert part(result.params["dense_0"]["kernel"]) == (128, 512)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_convolutions_keep_their_kernels_and_their_batch_is_not_gathered(kind):
    layers = [L.Conv2D(32, 3), L.BatchNorm(), L.MaxPool2D(2), L.Conv2D(32, 3), L.GlobalAvgPool()]
    net = jaxdl.Sequential([*layers, L.Output(2)])
    strategy = parallel.Sharded(mesh=jax.make_mesh((4,), ("data",), (kind,)))
    batch = jaxdl.MultiDataSet(np.zeros((68, 16, 16, 3), "f4"), np.zeros(68, int))
    lowered = jaxdl.Trainer(net, optax.sgd(0.1), strategy=strategy).placement.lower(batch)
    assert "jaxdl:conv2d:winograd" in lowered.as_text(debug_info=True)
    if kind is AxisType.Auto:
        assert not re.search(r"f32\[68,", lowered.compile().as_text())


def test_an_explicit_mesh_keeps_the_tuned_kernels_outside_a_trainer_too():
    net, x = jaxdl.Sequential([L.Conv2D(2, 1)]), normal(4, 2, 2, 3)
    variables = net.init(KEY, x)
    with jax.set_mesh(grid(AxisType.Explicit)):
        (call,) = kernels.explain(net.apply, *variables, jax.device_put(x, P("data")))
    assert (call.algorithm, call.input_shapes[0]) == ("pointwise", (2, 2, 2, 3))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_params_that_the_user_sharded_stay_so_with_no_strategy(kind, tmp_path):
    net, batch = jaxdl.Sequential([L.Dense(4), L.Output(1, loss="mse")]), (normal(4, 2), normal(4))
    params, state = net.init(KEY, batch[0])
    trainer, checkpoints = jaxdl.Trainer(net, optax.adam(0.1)), jaxdl.Checkpoints(tmp_path)
    expected, _ = trainer.step(trainer.init(KEY, batch, params=params), batch)

    given = jax.device_put(params, NamedSharding(mesh := grid(kind), P()))
    columns = NamedSharding(mesh, P(None, "model"))
    given["dense_0"]["kernel"] = jax.device_put(params["dense_0"]["kernel"], columns)
    ts, _ = trainer.step(trainer.init(KEY, batch, params=given, state=state), batch)
    checkpoints.save(trainer, ts)
    restored, _ = checkpoints.restore(trainer, trainer.init(KEY, batch, params=given))
    for found in (ts, restored):
        assert_close(trainer.variables(found), trainer.variables(expected))
        assert part(trainer.variables(found)[0]["dense_0"]["kernel"]) == (2, 2)
        assert [part(leaf) for leaf in jax.tree.leaves(found)].count((2, 2)) == 3


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"*/dense_0/kernal": P("data")}, "'\\*/dense_0/kernal' matches no param.*dense_0/kernel"),
        (
            {"out/kernel": P(None, "data")},
            r"'out/kernel', of shape \(16, 3\): axis 1, of 3.* 4 dev",
        ),
        ({"mlp/dense_0": P(None, "data")}, "'mlp/dense_0/bias'.*2 entries"),
        ({"out/kernel": P("model")}, "'out/kernel'.*those are: data"),
        ({"*/kernel": P(), "out/kernel": P("data")}, "'out/kernel' would have no effect"),
        ({"out/kernel": ("data",)}, "to PartitionSpecs"),
    ],
)
def test_a_rule_that_does_not_fit_is_refused_with_the_path(rules, message):
    with pytest.raises((ValueError, TypeError), match=message):
        train(strategy=parallel.Sharded(rules=rules))


def test_a_mesh_needs_an_axis_for_the_batch_and_no_other_devices():
    with pytest.raises(ValueError, match="axis 'data', but its axes are: model"):
        parallel.Sharded(mesh=jax.make_mesh((4,), ("model",)))
    with pytest.raises(ValueError, match="mesh= or devices=, not both"):
        parallel.Sharded(mesh=grid(AxisType.Auto), devices=2)


def test_a_large_param_that_cannot_be_split_gets_a_warning():
    trainer = jaxdl.Trainer(
        jaxdl.Sequential([L.Output(65)]), optax.sgd(1), strategy=parallel.Sharded()
    )
    with pytest.warns(UserWarning, match=r"all of output_0/kernel \(65, 65\).*multiple of 4"):
        trainer.init(KEY, jaxdl.MultiDataSet(normal(4, 65)))
