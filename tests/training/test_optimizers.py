"""Every optimiser of Optax equals a loop written by hand, or is refused by name."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import jaxdl
from jaxdl import layers as L
from jaxdl import parallel
from tests.fitting.test_fit import KEY, fit
from tests.helpers import assert_close, assert_identical, normal
from tests.training import test_sparse

X, Y = normal(16, 3), normal(16, 2)
NET = jaxdl.Sequential([L.Dense(4, activation="tanh", name="a"), L.Output(2, loss="mse", name="b")])
STEPS, RATE = 3, 0.05


def sam(**options):
    uphill = optax.chain(contrib.normalize(), optax.sgd(0.1))
    return contrib.sam(optax.sgd(RATE), uphill, **options)


SPECIAL = {
    "lbfgs": optax.lbfgs,
    "lookahead": lambda: optax.lookahead(optax.sgd(RATE), 2, 0.5),
    "schedule_free": lambda: contrib.schedule_free(optax.sgd(RATE), RATE),
    "sam": sam,
    "sophia": lambda: contrib.sophia(RATE, update_interval=2),
    "opaque sam": lambda: sam(opaque_mode=True),
}
OTHERS = {
    "backtracking": lambda: optax.chain(
        optax.sgd(1.0), optax.scale_by_backtracking_linesearch(9, store_grad=True)
    ),
    "reduce_on_plateau": lambda: optax.chain(
        optax.sgd(RATE), contrib.reduce_on_plateau(patience=1, rtol=0.9)
    ),
    "noisy_sgd": lambda: optax.noisy_sgd(RATE, key=jax.random.key(1)),
    "mechanize": lambda: contrib.mechanize(optax.adam(RATE)),
    "split_real_and_imaginary": lambda: contrib.split_real_and_imaginary(optax.adam(RATE)),
    "apply_if_finite": lambda: optax.apply_if_finite(optax.adam(RATE), 1),
    "flatten": lambda: optax.flatten(optax.adam(RATE)),
    "MultiSteps": lambda: optax.MultiSteps(optax.adam(RATE), STEPS),
}


def with_a_rate(module):
    """Optax's optimisers are the functions that take a learning rate, and need nothing else."""
    for name, make in inspect.getmembers(module, inspect.isfunction):
        options = inspect.signature(make).parameters
        needed = {n for n, option in options.items() if option.default is option.empty}
        has_rate = "learning_rate" in options or "max_learning_rate" in options
        if has_rate and needed <= {"learning_rate"} and not name.startswith("scale_by"):
            yield name, lambda make=make, needed=needed: make(**dict.fromkeys(needed, RATE))


ALL = dict(with_a_rate(optax)) | dict(with_a_rate(contrib)) | OTHERS | SPECIAL


@pytest.fixture(scope="module")
def start():
    return jax.jit(lambda: NET.init(KEY, X)[0])()


def loss_of(params):
    hidden = jnp.tanh(X @ params["a"]["kernel"] + params["a"]["bias"][None])
    return jnp.mean((hidden @ params["b"]["kernel"] + params["b"]["bias"][None] - Y) ** 2)


def by_hand(name, params):
    """As Optax's documentation has it."""
    optimizer = optax.with_extra_args_support(ALL[name]())
    params = optax.LookaheadParams.init_synced(params) if name == "lookahead" else params

    @jax.jit
    def step(params, state):
        value, grad = jax.value_and_grad(loss_of)(getattr(params, "fast", params))
        extra = {"value": value}
        if name in ("lbfgs", "backtracking"):
            extra |= {"grad": grad, "value_fn": loss_of}
        elif name == "sophia":
            extra = {"obj_fn": loss_of}
        elif name in ("sam", "opaque sam"):
            extra = {"grad_fn": lambda params, _: jax.grad(loss_of)(params)}
        updates, state = optimizer.update(grad, state, params, **extra)
        return optax.apply_updates(params, updates), state

    state = jax.tree.map(lambda a: jnp.asarray(a, a.dtype), jax.jit(optimizer.init)(params))
    for _ in range(STEPS - (name == "sam")):  # its third step only climbs, for the fourth
        params, state = step(params, state)
    if name.startswith("schedule_free"):
        return contrib.schedule_free_eval_params(state, params)
    return getattr(params, "slow", params)


@pytest.fixture(autouse=True)
def _optax_promotes_ranks():
    with jax.numpy_rank_promotion("allow"):
        yield


def trained(name, start, steps=STEPS, **options):
    return fit(NET, (X, Y), ALL[name](), steps=steps, params=start, shuffle=False, **options)


def test_the_sweep_finds_the_optimisers():
    assert {"adam", "polyak_sgd", "muon", "prodigy", "momo", "schedule_free_adamw"} <= set(ALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in SPECIAL else pytest.mark.slow) for n in ALL]
)
def test_it_equals_a_loop_by_hand(name, start):
    result = trained(name, start, validation=(X, Y))
    assert_close(result.params, by_hand(name, start), 1e-3)
    assert_close(result.history["val_loss"][-1], float(loss_of(result.params)))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [None, parallel.AllReduce(), parallel.Sharded()], ids=str)
@pytest.mark.parametrize("name", [*SPECIAL, "noisy_sgd"])
def test_on_several_devices_and_across_a_resume(name, strategy, start, tmp_path):
    trained(name, start, 1, strategy=strategy, checkpoint_dir=tmp_path)
    result = trained(name, start, strategy=strategy, checkpoint_dir=tmp_path)
    assert_close(result.params, by_hand(name, start), 1e-3)
    assert_identical(jaxdl.Checkpoints(tmp_path).variables()[0], result.params)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lbfgs", "backtracking", "sophia", "opaque sam"])
def test_optimisers_that_look_around_work_through_the_kernels_and_beside_a_table(name):
    layers = [L.Conv2D(2, 3), L.BatchNorm(), L.MaxPool2D(2), L.Flatten(), L.Output(2, loss="mse")]
    with_table = {"sparse_optimizer": optax.sgd(RATE), "shuffle": False}
    for result in (
        fit(jaxdl.Sequential(layers), (normal(16, 4, 4, 1), Y), ALL[name](), steps=6),
        fit(test_sparse.network(True), test_sparse.DATA, ALL[name](), steps=6, **with_table),
    ):
        assert result.history["loss"][-1] < result.history["loss"][0]


def shapes_of_start(net, data, optimizer, **options):
    return jax.eval_shape(jaxdl.Trainer(net, optimizer, **options).pure_init, KEY, data)


@pytest.mark.parametrize("name", ["lbfgs", "lookahead", "sam", "sophia"])
def test_pairs_that_are_refused(name):
    with pytest.raises(ValueError, match=f"sparse table.*{name}.*sparse_optimizer="):
        jaxdl.Trainer(test_sparse.network(True), ALL[name]())
    for strategy in (parallel.ParameterAveraging(), parallel.ThresholdSharing()):
        with pytest.raises(ValueError, match=f"Under {type(strategy).__name__}.*{name}"):
            shapes_of_start(NET, (X, Y), ALL[name](), strategy=strategy)


def test_optimisers_that_are_refused():
    with pytest.raises(ValueError, match=r"dpsgd.*a gradient for each example"):
        shapes_of_start(NET, (X, Y), contrib.dpsgd(RATE, 1.0, 1.0, 0))
    in_part = optax.masked(optax.lbfgs(), {"a": True, "b": False})
    with pytest.raises(ValueError, match=r"lbfgs.*Give it all the params"):
        shapes_of_start(NET, (X, Y), in_part)


def test_a_schedule_free_optimiser_on_each_device_warns():
    with pytest.warns(UserWarning, match="schedule-free optimiser's average is not formed"):
        shapes_of_start(NET, (X, Y), ALL["schedule_free"](), strategy=parallel.ParameterAveraging())


def test_a_schedule_free_optimiser_for_some_params(start):
    def labels(params):
        return {"a": "free", "b": "plain"}

    rules = {"free": ALL["schedule_free"](), "plain": optax.sgd(RATE)}
    trainer = jaxdl.Trainer(NET, optax.partition(rules, labels))
    ts, step = trainer.pure_init(KEY, (X, Y), params=start), jax.jit(trainer.pure_step)
    for _ in range(STEPS):
        ts, _ = step(ts, (X, Y))
    y, z = ts.replica.params, ts.replica.opt_state.inner_states["free"].inner_state.z
    average = jax.tree.map(lambda y, z: (np.array(y) - 0.1 * np.array(z)) / 0.9, y["a"], z["a"])
    assert_close(trainer.variables(ts)[0], {"a": average, "b": y["b"]})
