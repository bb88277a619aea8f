"""Expected values are Equinox's own. The catalog adds padding, bfloat16 and the checker."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdl
from jaxdl import kernels, parallel, stats
from jaxdl import layers as L
from jaxdl._util import paths
from tests.helpers import assert_close, assert_identical, normal
from tests.layers.catalog import TIME_MASK
from tests.layers.full_catalog import EquinoxBlock

KEY = jax.random.key(0)
X, IMAGES = normal(4, 5, 4), normal(4, 2, 6, 6)


class Function(eqx.Module):
    """Calls `f(parts, *inputs, **options)`, with a key and a state if `parts` have one."""

    f: object
    parts: object = None

    def __call__(self, *xs, state=None, key=None):
        return self.f(self.parts, *xs, **{"key": key} if state is None else {"state": state})


def cnn(mode="batch"):
    return eqx.nn.Sequential(
        [
            eqx.nn.Conv2d(2, 3, 3, use_bias=False, key=KEY),
            eqx.nn.BatchNorm(3, "any name", momentum=0.8, mode=mode),
            eqx.nn.Conv2d(3, 2, 1, key=KEY),
            eqx.nn.MaxPool2d(2, 2),
            eqx.nn.Lambda(jnp.ravel),
        ]
    )


def applied(module, x, **options):
    net = jaxdl.Sequential([L.Equinox(module, name="it")])
    arrays = {name: options.pop(name) for name in ("key", "masks") if name in options}
    return jax.jit(functools.partial(net.apply, **options))(*net.init(KEY, x), x, **arrays)


@eqx.filter_jit
def by_equinox(module, state, x):
    return jax.vmap(module, (0, None), (0, None), axis_name="any name")(x, state)


@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_outputs_gradients_and_state_are_equinoxs(mode):
    module, own_state = eqx.nn.make_with_state(cnn)(mode)
    layer = L.Equinox((module, own_state), name="it")
    net = jaxdl.Sequential([layer])
    params, state = net.init(KEY, IMAGES)

    def scored(y, state):
        return jnp.sin(y).sum(), (y, state)

    ours = jax.jit(jax.grad(lambda *args: scored(*net.apply(*args, train=True)), has_aux=True))
    theirs = eqx.filter_jit(eqx.filter_grad(lambda *args: scored(*by_equinox(*args)), has_aux=True))
    for x in (IMAGES, 2 * IMAGES + 1):
        grads, (y, state) = ours(params, state, x)
        expected_grads, (expected, own_state) = theirs(module, own_state, x)
        assert_close(
            (y, paths.flatten(grads["it"])), (expected, paths.flatten(expected_grads)), 1e-4
        )
    back, back_state = layer.module_from(params, state)
    assert_close(back_state, own_state)
    expected = by_equinox(eqx.nn.inference_mode(back), back_state, IMAGES)[0]
    assert_close(jax.jit(net.apply)(params, state, IMAGES)[0], expected)


def test_convolutions_run_on_jaxdls_kernels_and_in_bfloat16():
    net = jaxdl.Sequential([L.Equinox(cnn())], compute_dtype=jnp.bfloat16)
    variables = net.init(KEY, IMAGES)
    for train in (False, True):
        run = functools.partial(net.apply, train=train)
        assert {"conv2d", "max_pool"} <= {c.op for c in kernels.explain(run, *variables, IMAGES)}
        assert jax.eval_shape(run, *variables, IMAGES)[0].dtype == jnp.bfloat16


def test_in_bfloat16_products_are_narrow_but_a_biass_gradient_is_summed_in_float32():
    conv, x = eqx.nn.Conv2d(1, 1, 1, key=KEY), np.full((4, 1, 30, 30), 1.1, np.float32)
    net = jaxdl.Sequential([L.Equinox(conv, name="it")], compute_dtype=jnp.bfloat16)
    params, state = net.init(KEY, x)
    gradient = jax.jit(jax.grad(lambda p: net.apply(p, state, x)[0].sum(dtype=jnp.float32)))
    assert gradient(params)["it"]["bias"] == x.size
    assert "bf16[1,1,1,1]" in str(gradient.trace(params).jaxpr)


def test_each_row_has_its_own_dropout_and_inference_has_none():
    ones = np.ones((2, 64), np.float32)
    dropout = eqx.nn.Dropout(0.5, inference=True)
    dropped, _ = applied(dropout, ones, train=True, key=KEY)
    assert set(np.unique(dropped)) == {0, 2}
    assert (dropped[0] != dropped[1]).any()
    splitting = Function(
        lambda drop, x, key: drop(x, key=jax.random.split(key)[0]), eqx.nn.Dropout()
    )
    assert_identical(applied(splitting, ones)[0], ones)
    for module in (dropout, splitting):
        with pytest.raises(ValueError, match="needs a key. Pass key="):
            applied(module, ones, train=True)


def test_several_inputs_and_a_mode_argument():
    attention = eqx.nn.MultiheadAttention(2, 4, dropout_p=0.5, key=KEY)
    net = jaxdl.Graph(
        ["x", "memory"], {"it": (L.Equinox(attention), "x", "memory", "memory")}, ["it"]
    )
    inputs = [X, normal(4, 3, 4)]
    expected = jax.jit(jax.vmap(lambda x, m: attention(x, m, m, inference=True)))(*inputs)
    assert_close(jax.jit(net.apply)(*net.init(KEY, inputs), inputs)[0], expected)


def test_a_batch_norm_that_is_mapped_over_time_skips_masked_steps():
    def each_step(norm, x, state):
        return jax.vmap(norm, (0, None), (0, None), axis_name="time")(x, state)

    norm = eqx.nn.BatchNorm(4, ("batch", "time"), mode="ema")
    _, state = applied(Function(each_step, norm), X, train=True, masks=TIME_MASK)
    found = state["it"]["parts"]["ema_state_index"]
    assert_close(found, {"0": X[TIME_MASK].mean(0), "1": X[TIME_MASK].var(0)})


def test_a_state_of_its_own_and_integer_arrays():
    def count(parts, x, state):
        return x[parts["order"]], state.set(parts["calls"], state.get(parts["calls"]) + 1)

    module = Function(count, {"calls": eqx.nn.StateIndex(0), "order": np.array([1, 0])})
    y, state = applied(module, X[:, 0], train=True)
    assert_identical((y, state["it"]["parts"]["calls"]), (X[:, 0, [1, 0]], 1))
    back = L.Equinox(module).module_from({}, state["it"])
    assert eqx.nn.State(back).get(back.parts["calls"]) == 1


def test_warnings():
    with pytest.warns(UserWarning, match="'it' .Equinox. mixes time steps"):
        applied(eqx.nn.Lambda(lambda x: x - x.mean(0, keepdims=True)), X, masks=TIME_MASK)
    with pytest.warns(UserWarning, match="BatchNorm in layer 'it' .* one row"):
        applied(eqx.nn.BatchNorm(4, "batch", mode="batch"), X[:1, 0], train=True)


def with_state(f):
    return Function(f, eqx.nn.StateIndex(jnp.zeros(4)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: eqx.nn.Linear, "got the class Linear"),
        (lambda: jnp.tanh, "Wrap a function in Lambda"),
        (lambda: eqx.nn.make_with_state(cnn)()[0], r"L.Equinox\(\(module, state\)\)"),
        (lambda: (cnn(), eqx.nn.State(cnn())), "belongs to another module"),
        (lambda: with_state(lambda _, x, state: x), r"must return \(output, state\)"),
        (lambda: with_state(lambda i, x, state: (x, state.set(i, x))), "differs from row to row"),
        (lambda: Function(lambda drop, x, key: drop(x), eqx.nn.Dropout()), "argument named `key`"),
        (lambda: Function(lambda _, x, key: (x, x)), "must be one array"),
        (lambda: eqx.nn.BatchNorm(3, "batch", mode="batch"), "channels first"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        applied(make(), X[:, 0], train=True, key=KEY)


# 13 rows in batches of 8, so that the second batch leaves a device with padding only.
REAL = np.arange(5) <= np.arange(13)[:, None] % 5
DATA = jaxdl.MultiDataSet(normal(13, 5, 4), normal(13, 5), feature_masks=REAL)


def network(**options):
    return jaxdl.Sequential(
        [L.Equinox(EquinoxBlock(**options), name="it"), L.Output(1, loss="mse")]
    )


def fit(net, steps=4, **options):
    result = jaxdl.fit(
        net, optax.sgd(0.1, 0.9), DATA, batch_size=8, steps=steps, progress=False, **options
    )
    return result.params, result.state


@functools.cache
def on_one_device():
    return fit(network())


@pytest.mark.slow
def test_checkpoints_saving_and_statistics(tmp_path):
    run = stats.MemoryStorage()
    fit(
        network(),
        2,
        checkpoint_dir=tmp_path / "run",
        listeners=[stats.StatsListener(run, stats.StatsConfig(reporting_frequency=2))],
    )
    assert "it/dense/weight" in stats.read(run)[0].gradients
    with pytest.raises(ValueError, match="module it was .*0.3.* and is now .*0.5"):
        fit(network(rate=0.5), checkpoint_dir=tmp_path / "run")
    assert_identical(fit(network(), checkpoint_dir=tmp_path / "run"), on_one_device())

    net = network()
    jaxdl.save(tmp_path / "model", net, *on_one_device())
    with pytest.raises(ValueError, match="custom={'EquinoxBlock': ...}"):
        jaxdl.load(tmp_path / "model")
    pair = eqx.nn.make_with_state(EquinoxBlock)()
    model = jaxdl.load(tmp_path / "model", custom={"EquinoxBlock": pair})
    assert_identical(model.predict(DATA), jaxdl.predict(net, *on_one_device(), DATA))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [parallel.AllReduce(), parallel.Sharded()], ids=repr)
def test_devices_change_nothing(strategy):
    assert_close(fit(network(), strategy=strategy), on_one_device())


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"strategy": parallel.ParameterAveraging(2)},
        {"strategy": parallel.ThresholdSharing(threshold=0.01)},
        {"microbatches": 2, "ema": 0.9},
    ],
    ids=["averaging", "sharing", "parts"],
)
def test_other_ways_to_train_resume_to_the_bit(options, tmp_path):
    net = network(mode="ema")
    fit(net, 2, checkpoint_dir=tmp_path, **options)
    params, state = fit(net, checkpoint_dir=tmp_path, **options)
    assert_identical((params, state), fit(net, **options))
    assert not state["it"]["norm"]["ema_first_time_index"]
    assert (params["it"]["dense"]["weight"] != net.layers[0].module.dense.weight).any()
