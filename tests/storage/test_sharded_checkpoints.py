"""Checkpoints of a state that is split over devices, and the samples of each format."""

import collections
import gc
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdl
from jaxdl import layers as L
from jaxdl import listeners, parallel
from jaxdl.storage import checkpoint_arrays
from tests.helpers import assert_close, assert_identical, normal
from tests.parallel import launcher
from tests.storage import samples, stand_ins

NET = jaxdl.Sequential([L.Dense(128), L.Output(64, loss="mse")])
BATCH = normal(8, 64), normal(8, 64, seed=1)
KEY = jax.random.key(0)
PARAM_BYTES = 4 * (2 * 64 * 128 + 128 + 64)


def started(strategy):
    trainer = jaxdl.Trainer(NET, optax.adam(0.1), strategy=strategy)
    return trainer, trainer.init(KEY, BATCH)


def on_host(trainer, ts):
    return jax.tree.map(np.array, trainer.placement.to_storage(ts).state)


def two_by_two():
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    return parallel.Sharded(mesh=mesh, rules={"dense_0/kernel": P(None, "model")})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    checkpoints = jaxdl.Checkpoints(tmp_path_factory.mktemp("sharded"))
    trainer, ts = started(parallel.Sharded())
    ts, _ = trainer.step(ts, BATCH)
    params = trainer.variables(ts)[0]
    wide = {"dense_0": {"kernel": normal(64, 128, dtype=np.float64)}}
    extra = {"best": params, "other": params["dense_0"]["kernel"].T, "wide": wide}
    checkpoints.save(trainer, ts, extra=extra)
    return checkpoints, on_host(trainer, ts), jax.tree.map(np.array, extra)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [two_by_two, parallel.AllReduce, lambda: None])
def test_it_resumes_on_any_devices_and_back(strategy, saved, tmp_path):
    checkpoints, expected, expected_extra = saved
    trainer, ts = started(strategy())
    ts, extra = checkpoints.restore(trainer, ts)
    assert_identical((on_host(trainer, ts), extra), (expected, expected_extra))
    jaxdl.Checkpoints(tmp_path).save(trainer, ts)
    trainer, ts = started(parallel.Sharded())
    ts, _ = jaxdl.Checkpoints(tmp_path).restore(trainer, ts)
    assert_identical(on_host(trainer, ts), expected)


def test_extra_comes_back_split_and_only_an_accepted_checkpoint_consumes_the_state(saved):
    other = jaxdl.Trainer(NET, optax.nadam(0.1), strategy=parallel.Sharded())
    trainer, ts = started(parallel.Sharded())
    with pytest.raises(ValueError, match="another rule"):
        saved[0].restore(other, ts)
    trainer.variables(ts)
    _, extra = saved[0].restore(trainer, ts)
    for array in (extra["best"]["dense_0"]["kernel"], extra["other"]):
        assert {shard.data.size for shard in array.addressable_shards} == {64 * 128 // 4}
    with pytest.raises(ValueError, match="consumed"):
        trainer.variables(ts)


def test_an_optimisers_random_key_is_resumed(tmp_path):
    def start(seed):
        noisy = optax.chain(optax.add_noise(1.0, 0.5, jax.random.key(seed)), optax.sgd(0.1))
        trainer = jaxdl.Trainer(samples.WIDE, noisy, strategy=parallel.Sharded())
        return trainer, trainer.init(KEY, BATCH)

    checkpoints = jaxdl.Checkpoints(tmp_path, strict=False)
    checkpoints.save(*start(1))
    restored, _ = checkpoints.restore(*start(2))
    assert jax.random.key_data(restored.replica.opt_state[0].rng_key).tolist() == [0, 1]


def held_bytes():
    """By each device, counting every buffer once."""
    shards = (shard for array in jax.live_arrays() for shard in array.addressable_shards)
    buffers = {(s.device, s.data.unsafe_buffer_pointer()): s.data.nbytes for s in shards}
    held = collections.Counter()
    for (device, _), size in buffers.items():
        held[device] += size
    return held


@pytest.fixture
def moved(monkeypatch):
    """For each write and read: the arrays' bytes on the host, and on the fullest device."""
    gc.collect()
    found, before = [], held_bytes()
    write, read = checkpoint_arrays.write, checkpoint_arrays.read

    def note(arrays):
        host = sum(a.nbytes for a in arrays.values() if isinstance(a, np.ndarray))
        found.append((host, max((held_bytes() - before).values())))
        return arrays

    monkeypatch.setattr(checkpoint_arrays, "write", lambda f, a, **o: write(f, note(a), **o))
    monkeypatch.setattr(checkpoint_arrays, "read", lambda *args: note(read(*args)))
    return found


def test_fit_gathers_nothing_to_save_or_resume(tmp_path, moved):
    def run(epochs, **options):
        options |= {"strategy": parallel.Sharded(), "listeners": [listeners.EarlyStopping("loss")]}
        result = jaxdl.fit(NET, optax.adam(1e-3), BATCH, epochs=epochs, progress=False, **options)
        return jax.tree.map(np.array, result.params)

    run(1, checkpoint_dir=tmp_path)
    gc.collect()
    resumed = run(2, checkpoint_dir=tmp_path)
    # The params, two moments, the best params and, until the epoch's end is saved, the former best.
    whole = 5 * PARAM_BYTES
    assert len(moved) == 3
    assert all(host < 0.02 * whole and device <= 0.3 * whole for host, device in moved), moved
    assert_identical(resumed, run(2))


def test_each_device_writes_and_reads_its_own_row_of_a_stack(tmp_path, moved):
    trainer, ts = started(parallel.ThresholdSharing())
    jaxdl.Checkpoints(tmp_path).save(trainer, ts)
    held = [ts]
    del ts
    jaxdl.Checkpoints(tmp_path).restore(trainer, held.pop())
    (written, one_state), (read, while_reading) = moved
    assert written == read < 1.01 * PARAM_BYTES  # the params, which all devices share
    assert while_reading < one_state


def by_the_formula(array):
    words = array.ravel().view(f"u{min(array.itemsize, 4)}").tolist()
    return sum(w * pow(0x9E3779B97F4A7C15, i, 2**64) for i, w in enumerate(words)) % 2**64


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8, bool, np.complex64])
def test_the_checksum_does_not_depend_on_the_sharding(dtype, monkeypatch):
    monkeypatch.setattr(checkpoint_arrays, "_WORDS_AT_ONCE", 10)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
    array = (normal(4, 3, 8) * 9).round().astype(dtype)
    specs = [P(), P("a"), P("b", None, "a"), P(None, None, ("a", "b"))]
    split = [jax.device_put(array, NamedSharding(mesh, spec)) for spec in specs]
    found = checkpoint_arrays.checksums([array, np.asfortranarray(array), *split])
    assert set(found) == {by_the_formula(array)}
    odd = [array[0, 0, 0, ...], array[:0], array.T]
    assert checkpoint_arrays.checksums(odd) == list(map(by_the_formula, odd))


def test_the_checksum_shows_swapped_shards_and_changed_signs():
    array = normal(4, 1024)
    variants = [array, array[[1, 0, 2, 3]], array[:, ::-1], -array, array.T, 0 * abs(array)]
    assert len(set(checkpoint_arrays.checksums(variants))) == len(variants)


@pytest.fixture(scope="module")
def unbroken():
    return samples.wide_run(epochs=2)


@pytest.mark.parametrize(
    ("name", "strategy"),
    [("checkpoint-1-wide", parallel.Sharded()), ("checkpoint-2", None)],
)
def test_the_sample_of_each_version_resumes(name, strategy, unbroken, tmp_path, capsys):
    checkpoints = jaxdl.Checkpoints(samples.copy_of(name, tmp_path), keep_last=2, best="loss")
    resumed = samples.wide_run(epochs=2, strategy=strategy, checkpoint_dir=checkpoints)
    assert "Resuming from step 4" in capsys.readouterr().out
    assert_close((resumed.params, dict(resumed.history)), (unbroken.params, dict(unbroken.history)))
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["4", "6"]
    assert checkpoints.variables(4)[0]["w"]["kernel"].shape == (64, 64)


def two_processes(rank, folder):
    def run(strategy, epochs, where=None):
        return jaxdl.fit(
            NET,
            optax.adam(1e-3),
            BATCH,
            epochs=epochs,
            strategy=strategy,
            listeners=[listeners.EarlyStopping("loss")],
            checkpoint_dir=where and jaxdl.Checkpoints(where, keep_last=1),
            progress=False,
        )

    def own(result):
        return jax.tree.map(lambda a: np.array(a.addressable_shards[0].data), result.params)

    for where, strategy in [
        (folder / "split", parallel.Sharded()),
        (stand_ins.bucket(folder / "stacks"), parallel.ThresholdSharing()),
    ]:
        run(strategy, 1, where)
        assert_identical(own(run(strategy, 3, where)), own(run(strategy, 3)))
    if rank == 1:  # one may read alone
        assert math.isfinite(
            jaxdl.Checkpoints(folder / "split").variables()[0]["dense_0"]["kernel"].sum()
        )
    with pytest.raises(ValueError, match="Another run is writing"):
        run(parallel.Sharded(), 1, folder / "taken")


@pytest.mark.slow
def test_two_processes_save_and_resume_and_one_goes_on_from_them(tmp_path):
    with jaxdl.Checkpoints(tmp_path / "taken").claimed():
        statuses, logs = launcher.run(two_processes, tmp_path)
    assert statuses == [0, 0], logs
    resumed, alone = (
        jaxdl.fit(NET, optax.adam(1e-3), BATCH, epochs=4, progress=False, checkpoint_dir=folder)
        for folder in (tmp_path / "split", None)
    )
    assert jaxdl.Checkpoints(tmp_path / "split").steps == [3, 4]
    assert_close(resumed.params, alone.params, 1e-4)
