"""How batches reach the devices. The CPU stands in for an accelerator."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdl
from jaxdl import layers as L
from jaxdl import parallel
from jaxdl.fitting import prefetching
from jaxdl.training.placement import Placement
from jaxdl.training.placement.base import Placed
from tests.fitting.test_fit import NOISY, X, Y, fit
from tests.fitting.test_reading import STILL, labels, numbered
from tests.helpers import assert_close, assert_identical
from tests.storage.test_checkpoints import At, fail

BATCHES = [(X[:4], Y[:4]), (X[4:8], Y[4:8]), (X[8:], Y[8:])]
STRATEGIES = [
    None,
    pytest.param(parallel.AllReduce(), id="AllReduce"),
    pytest.param(parallel.Sharded(), id="Sharded", marks=pytest.mark.slow),
]


@pytest.fixture
def accelerator(monkeypatch):
    """Call it to have batches treated as for a GPU. Either way each step takes a call."""
    monkeypatch.setattr("jaxdl.fitting.chunks._MOST_STEPS", 1)
    return lambda: monkeypatch.setattr(prefetching, "_has_memory_of_its_own", lambda: True)


@pytest.fixture
def stepped(monkeypatch):
    """The batches that the compiled steps get."""
    seen, step = [], Placement.step

    def noting(self, ts, batch, *rest):
        seen.append(batch.on_devices if isinstance(batch, Placed) else batch)
        return step(self, ts, batch, *rest)

    monkeypatch.setattr(Placement, "step", noting)
    return seen


def test_a_batch_on_the_device_is_never_copied(stepped, monkeypatch):
    batches, fetched = jax.device_put(BATCHES[:2]), []
    for name in ("array", "asarray"):
        convert = getattr(np, name)
        monkeypatch.setattr(
            np, name, lambda a, *args, f=convert, **kw: fetched.append(a) or f(a, *args, **kw)
        )
    fit(data=batches, epochs=1)
    for (x, y), batch in zip(batches, stepped, strict=True):
        assert batch.features is x
        assert batch.labels is y
        assert not any(array is x for array in fetched)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_batches_may_lie_anywhere(strategy, tmp_path):
    expected = fit(data=BATCHES, strategy=strategy)
    spread = NamedSharding(jax.make_mesh((2,), ("rows",)), P("rows"))
    for number, place in enumerate((None, jax.devices()[3], spread)):
        batches, folder = jax.device_put(BATCHES, place), tmp_path / str(number)
        folder = folder if strategy is None and place is spread else None
        result = fit(data=batches, strategy=strategy, checkpoint_dir=folder)
        assert_identical(result.params, expected.params)
        assert result.history.steps["examples"].tolist() == [4, 4, 2] * 3


@pytest.mark.slow
def test_batches_on_one_device_reach_params_that_lie_on_a_mesh():
    whole = NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "model"), P())
    params = jax.device_put({"w": {"kernel": np.zeros((3, 1), np.float32)}}, whole)
    result = fit(data=jax.device_put(BATCHES, jax.devices()[3]), params=params)
    assert_close(result.params, fit(data=BATCHES).params)


def test_values_on_a_device_are_still_checked():
    net = jaxdl.Sequential([L.Embedding(3, 2), L.Output(2)])
    good, bad = jnp.array([0, 1]), jnp.array([0, 7])
    for batch, what in (((bad, good), "input"), ((good, bad), "label")):
        with pytest.raises(ValueError, match=f"The {what} .* holds 7 in row 1"):
            fit(net, [batch])
    with pytest.raises(jaxdl.NonFiniteError, match="holds a NaN"):
        fit(data=[(jnp.full((2, 3), jnp.nan), Y[:2])])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_batches_are_sent_ahead_to_an_accelerator_and_not_to_the_cpu(
    strategy, accelerator, stepped
):
    options = {"batch_size": 4, "strategy": strategy, "epochs": 2}
    threads, others = set(threading.enumerate()), []
    count = At(1, lambda run: others.append(len(set(threading.enumerate()) - threads)))
    expected = fit(NOISY, listeners=[count], **options)
    assert others == [0]
    if strategy is None or strategy.replicated:
        assert all(isinstance(batch.features, np.ndarray) for batch in stepped)

    accelerator()
    stepped.clear()
    result = fit(NOISY, **options)
    assert_identical((result.params, result.state), (expected.params, expected.state))
    assert {len(batch.features.devices()) for batch in stepped} == {4 if strategy else 1}


def test_a_thread_places_the_next_batches_during_a_step_and_ends_with_the_run(
    accelerator, monkeypatch
):
    accelerator()
    threads, placed = set(threading.enumerate()), threading.Semaphore(0)
    monkeypatch.setattr(prefetching, "Placed", lambda *parts: (placed.release(), Placed(*parts))[1])

    def wait_and_fail(run):
        assert all(placed.acquire(timeout=60) for _ in range(3))
        fail(run)

    with pytest.raises(KeyError):
        fit(batch_size=1, listeners=[At(1, wait_and_fail)])
    assert set(threading.enumerate()) <= threads


def test_a_generator_is_placed_but_never_read_ahead(accelerator, stepped):
    accelerator()
    options = {"data": numbered(), "optimizer": STILL}
    assert labels(fit(**options, steps=3)) == [0, 1, 2]
    assert labels(fit(**options, listeners=[At(2, lambda run: run.stop())])) == [3, 4]
    assert next(options["data"])[1] == 5
    assert all(isinstance(batch.features, jax.Array) for batch in stepped)
