"""What a loss_fn takes and gives besides net.loss's own, and the optimiser's state."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdl
from jaxdl import layers as L
from jaxdl import parallel
from tests.helpers import assert_close, assert_identical, normal

KEY = jax.random.key(0)
NET = jaxdl.Sequential([L.Output(1, loss="mse")])
DATA = jaxdl.MultiDataSet(normal(10, 3), normal(10))
STRATEGIES = [None, parallel.AllReduce(), parallel.Sharded(), parallel.ParameterAveraging(1)]
each_strategy = pytest.mark.parametrize("strategy", STRATEGIES, ids=lambda s: type(s).__name__)


def towards(params, state, batch, *, extra, **mode):
    gap = optax.tree.sub(params, extra["params"])
    return extra["rate"] * optax.tree.vdot(gap, gap) / 2, state


@each_strategy
def test_a_step_sees_the_current_params_of_another(strategy):
    leader = jaxdl.Trainer(NET, optax.sgd(0.1), strategy=strategy)
    follower = jaxdl.Trainer(NET, optax.sgd(1.0), strategy=strategy, loss_fn=towards)
    first, second = leader.init(KEY, DATA), follower.init(jax.random.key(1), DATA)
    for _ in range(3):
        first, _ = leader.step(first, DATA)
        params = leader.variables(first)[0]
        second, _ = follower.step(second, DATA, extra={"params": params, "rate": 1.0})
        assert_close(follower.variables(second)[0], params, floor=1)


def test_extra_needs_a_loss_fn_and_reaches_the_pure_step():
    trainer = jaxdl.Trainer(NET, optax.sgd(1.0))
    with pytest.raises(TypeError, match="has none"):
        trainer.step(trainer.init(KEY, DATA), DATA, extra=1.0)
    trainer, params = jaxdl.Trainer(NET, optax.sgd(1.0), loss_fn=towards), NET.init(KEY, DATA)[0]
    ts, _ = trainer.pure_step(
        trainer.pure_init(KEY, DATA), DATA, extra={"params": params, "rate": 1}
    )
    assert_close(trainer.variables(ts)[0], params, floor=1)


def test_a_loss_fn_that_closes_over_changing_arrays_is_warned_of():
    other, fixed = {"w": jnp.ones(1)}, jnp.ones(1)

    def loss_fn(params, state, batch, **mode):
        return NET.loss(params, state, batch, **mode)[0] * (other["w"] * fixed).sum(), state

    trainer = jaxdl.Trainer(NET, optax.sgd(0.1), loss_fn=loss_fn)
    ts = trainer.init(KEY, DATA)
    for _ in range(3):
        ts, _ = trainer.step(ts, DATA)
    other["w"] = jnp.zeros(1)
    with pytest.warns(UserWarning, match="reads 'other'.*extra="):
        trainer.step(ts, DATA)


def with_figures(params, state, batch, **mode):
    real = 1 if batch.row_mask is None else batch.row_mask
    mean = (batch.labels * real).sum() / (jnp.ones_like(batch.labels) * real).sum()
    return *NET.loss(params, state, batch, **mode), {"label": mean}


@each_strategy
def test_a_loss_fns_figures_are_means_by_rows(strategy, capsys):
    options = {"batch_size": 7, "epochs": 1, "shuffle": False, "strategy": strategy}
    result = jaxdl.fit(
        NET, optax.sgd(0.1), DATA, loss_fn=with_figures, validation=DATA[:9], **options
    )
    assert_close(
        result.history.steps["label"], np.array([DATA.labels[:7].mean(), DATA.labels[7:].mean()])
    )
    assert result.history["label"] == pytest.approx([DATA.labels.mean()], abs=1e-6)
    assert result.history["val_label"] == pytest.approx([DATA.labels[:9].mean()], abs=1e-6)
    assert "val_mse" in result.history
    assert "  label " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("figures", "message"),
    [({"loss": 1.0}, "cannot be named 'loss'"), ({"a": np.ones(2)}, "one number"), (1.0, "a dict")],
)
def test_figures_that_are_none(figures, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxdl.fit(NET, optax.sgd(0.1), DATA, loss_fn=lambda p, s, b, **_: (0.0, s, figures))


@each_strategy
def test_the_optimisers_state_is_that_of_a_loop_by_hand(strategy):
    optimizer, params, seen = optax.sgd(0.1, momentum=0.9), NET.init(KEY, DATA)[0], []

    class Watch:
        def on_step(self, run):
            seen.append(run.opt_state())

    options = {"params": params, "steps": 2, "progress": False, "shuffle": False}
    result = jaxdl.fit(NET, optimizer, DATA[:8], strategy=strategy, listeners=[Watch()], **options)
    state = optimizer.init(params)
    for found in seen:
        grads = jax.grad(lambda params: NET.loss(params, {}, DATA[:8])[0])(params)
        updates, state = optimizer.update(grads, state)
        params = optax.apply_updates(params, updates)
        assert_close(found, state)
    assert len(seen) == 2
    assert_identical(result.opt_state, seen[-1])
