import gc
import weakref

import chex
import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdl
from jaxdl import layers as L
from jaxdl import parallel
from jaxdl.training.placement import activations, workspace
from tests.helpers import assert_close, normal

KEY = jax.random.key(0)
BLOCK = [L.Conv2D(4, 3), L.BatchNorm(), L.Activation("relu")]
NET = jaxdl.Sequential([*BLOCK, *BLOCK, L.GlobalAvgPool(), L.Output(2)])
OPTIMIZER = optax.sgd(0.1)


def batch(rows):
    return normal(rows, 6, 6, 3), np.arange(rows) % 2


def trained(trainer, step, batches):
    ts = trainer.init(KEY, batches[0])
    for one in batches:
        ts, _ = step(ts, one)
    return trainer.variables(ts)


def kept_shapes(trainer):
    return [buffer.shape for buffer in trainer.placement.workspace.buffers]


@pytest.fixture
def every_step_is_large(monkeypatch):
    monkeypatch.setattr(activations, "_WORTH_KEEPING_BYTES", 0)


def test_a_small_step_keeps_nothing():
    trainer = jaxdl.Trainer(NET, OPTIMIZER)
    trained(trainer, trainer.step, [batch(4)])
    assert kept_shapes(trainer) == []


@pytest.mark.usefixtures("every_step_is_large")
class TestLargeSteps:
    def test_results_are_the_plain_steps_as_the_batch_size_changes(self):
        trainer, batches = jaxdl.Trainer(NET, OPTIMIZER), [batch(n) for n in (4, 4, 3, 4)]
        expected = trained(trainer, jax.jit(trainer.pure_step), batches)
        assert_close(trained(trainer, trainer.step, batches), expected)
        assert kept_shapes(trainer) == [(4, 6, 6, 4)] * 3  # two outputs, and the second's input

    def test_the_buffers_are_written_over_and_the_network_is_traced_once(self):
        chex.clear_trace_counter()
        loss_fn = chex.assert_max_traces(lambda *args, **kw: NET.loss(*args, **kw), 1)
        trainer = jaxdl.Trainer(NET, OPTIMIZER, loss_fn=loss_fn)
        ts, places = trainer.init(KEY, batch(4)), []
        for _ in range(3):
            ts, _ = trainer.step(ts, batch(4))
            places.append({b.unsafe_buffer_pointer() for b in trainer.placement.workspace.buffers})
        assert len(places[0]) == 3
        assert places[0] == places[1] == places[2]

    @pytest.mark.parametrize("device", [None, 0, 1])
    def test_it_compiles_once(self, device, caplog):
        trainer = jaxdl.Trainer(NET, OPTIMIZER)
        ts = trainer.init(KEY, batch(4))
        ts = ts if device is None else jax.device_put(ts, jax.devices()[device])
        with jax.log_compiles():
            for _ in range(3):
                ts, _ = trainer.step(ts, batch(4))
        assert caplog.text.count("XLA compilation of jit(train_step)") == 1

    @pytest.mark.parametrize(
        "broken", ["jax.core.eval_jaxpr", f"{activations.__name__}.kernels_of"]
    )
    def test_it_steps_plainly_if_jax_has_changed(self, broken, monkeypatch):
        trainer, batches = jaxdl.Trainer(NET, OPTIMIZER), [batch(4)] * 2
        expected = trained(trainer, jax.jit(trainer.pure_step), batches)
        monkeypatch.setattr(broken, None)
        assert_close(trained(trainer, trainer.step, batches), expected)
        assert kept_shapes(trainer) == []

    @pytest.mark.parametrize("strategy", [parallel.AllReduce, parallel.ThresholdSharing])
    def test_each_replica_writes_over_buffers_of_its_own(self, strategy, monkeypatch, caplog):
        trainer = jaxdl.Trainer(NET, OPTIMIZER, strategy=strategy(devices=2))
        ts, places = trainer.init(KEY, batch(4)), []
        with jax.log_compiles():
            for _ in range(3):
                ts, _ = trainer.step(ts, batch(4))
                shards = (
                    s for b in trainer.placement.workspace.buffers for s in b.addressable_shards
                )
                places.append({shard.data.unsafe_buffer_pointer() for shard in shards})
        assert caplog.text.count("Finished XLA compilation") == 1
        assert kept_shapes(trainer) == [(2, 2, 6, 6, 4)] * 3
        assert places[0] == places[1] == places[2]

        ts, _ = trainer.step(ts, batch(6))
        assert kept_shapes(trainer) == [(2, 3, 6, 6, 4)] * 3
        monkeypatch.setattr(workspace, "room_for", lambda _: activations.Room())
        plain = jaxdl.Trainer(NET, OPTIMIZER, strategy=strategy(devices=2))
        expected = trained(plain, plain.step, [*[batch(4)] * 3, batch(6)])
        assert kept_shapes(plain) == []
        assert_close(trainer.variables(ts), expected, floor=0.1)

    def test_replicas_step_plainly_under_a_trace_or_if_jax_has_changed(self, monkeypatch):
        trainer = jaxdl.Trainer(NET, OPTIMIZER, strategy=parallel.AllReduce(devices=2))
        ts = trainer.init(KEY, batch(4))
        assert jax.eval_shape(lambda: trainer.step(ts, batch(4))[1].loss).shape == ()
        monkeypatch.setattr(workspace, "_keeping", None)
        assert trainer.step(ts, batch(4))[1].step == 1
        assert kept_shapes(trainer) == []

    def test_a_large_head_has_room_for_a_chunk_and_its_gradient(self):
        trainer = jaxdl.Trainer(jaxdl.Sequential([L.Output(8192)]), OPTIMIZER)
        trained(trainer, trainer.step, [(normal(600, 2), np.arange(600))])
        assert kept_shapes(trainer) == [(256 * 8192,)] * 2

    def test_a_frozen_layers_activations_are_not_kept(self):
        trainer = jaxdl.Trainer(NET.freeze("conv2d_0", "batch_norm_0"), OPTIMIZER)
        trained(trainer, trainer.step, [batch(4)])
        assert len(kept_shapes(trainer)) == 2

    def test_under_a_users_jit_or_sharding_it_steps_plainly(self):
        trainer = jaxdl.Trainer(NET, OPTIMIZER)
        expected = trained(trainer, jax.jit(trainer.pure_step), [batch(4)])
        by_rows = NamedSharding(Mesh(np.array(jax.devices()), ("d",)), P("d"))
        assert_close(trained(trainer, jax.jit(trainer.step), [batch(4)]), expected)
        assert_close(trained(trainer, trainer.step, [jax.device_put(batch(4), by_rows)]), expected)
        assert kept_shapes(trainer) == []

    def test_one_trainer_on_two_devices(self):
        trainer = jaxdl.Trainer(NET, OPTIMIZER)
        for device in jax.devices()[:2]:
            trainer.step(jax.device_put(trainer.init(KEY, batch(4)), device), batch(4))
            assert trainer.placement.workspace.buffers[0].devices() == {device}

    def test_a_step_that_was_only_traced_leaves_nothing_behind(self):
        trainer = jaxdl.Trainer(NET, OPTIMIZER)
        ts = trainer.init(KEY, batch(4))
        assert jaxdl.kernels.explain(lambda: trainer.step(ts, batch(4))[1].loss).flops
        assert trainer.step(ts, batch(4))[1].step == 1

    def test_jaxs_debugging_modes_work(self):
        seen = []

        def loss_fn(params, state, data, **options):
            seen.append(float(data.features.sum()))
            return params["output_0"]["bias"].sum(), state

        trainer = jaxdl.Trainer(NET, OPTIMIZER, loss_fn=loss_fn)
        ts, (x, y) = trainer.init(KEY, batch(4)), batch(4)
        with jax.disable_jit():
            trainer.step(ts, (x, y))
        assert seen == [pytest.approx(x.sum(), rel=1e-4)]

        trainer = jaxdl.Trainer(NET, OPTIMIZER)
        ts = trainer.init(KEY, batch(4))
        with jax.debug_nans(True), pytest.raises(FloatingPointError):
            trainer.step(ts, (x * np.nan, y))

    def test_the_buffers_go_when_the_trainer_does(self):
        trainer = jaxdl.Trainer(NET, OPTIMIZER)
        trained(trainer, trainer.step, [batch(4)])
        gc.disable()
        try:
            alive = weakref.ref(trainer.placement.workspace)
            del trainer
            assert alive() is None
        finally:
            gc.enable()


def test_a_transformers_temporaries_go_into_spare_buffers():
    layers = [L.LayerNorm(), L.SelfAttention(2), L.Dense(512, activation="gelu"), L.Output(2)]
    trainer = jaxdl.Trainer(jaxdl.Sequential(layers), optax.sgd(0.1))
    batch = jaxdl.MultiDataSet(normal(64, 32, 32), np.zeros((64, 32), int))
    ts = trainer.init(jax.random.key(0), batch)
    expected = jax.jit(trainer.pure_step)(trainer.pure_init(jax.random.key(0), batch), batch)[0]
    ts, _ = trainer.step(ts, batch)
    assert kept_shapes(trainer).count((64 * 32 * 512,)) == 2
    assert_close(trainer.variables(ts), trainer.variables(expected), floor=1)
