"""`accelerate` changes how a function is run, and nothing of what it computes."""

import functools
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxdl
from jaxdl import kernels, parallel
from jaxdl import layers as L
from tests.helpers import assert_close, normal, sweep

KEY = jax.random.key(0)
X, W = jnp.asarray(normal(4, 6, 6, 2)), jnp.asarray(normal(3, 3, 2, 2, seed=1)) / 3


@pytest.fixture
def rank_promotion():
    """Other libraries' layers rely on it."""
    with jax.numpy_rank_promotion("allow"):
        yield


def swapped(f, *args, **options):
    return {call.op for call in kernels.explain(f, *args, **options)}


def assert_alike(f, *args, ops=("conv2d",)):
    """In value and in all gradients, with these kernels among those that run."""

    def both(f):
        return jax.value_and_grad(lambda args: jnp.sin(f(*args)).sum())

    fast = both(kernels.accelerate(f))
    assert set(ops) <= swapped(fast, args)
    assert_close(jax.jit(fast)(args), jax.jit(both(f))(args), 1e-4, floor=1)


def conv(x, w):
    return lax.conv_general_dilated(
        x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def block(x, w):
    return nn.max_pool(jnp.tanh(conv(x, w)), (2, 2), padding="SAME")


@st.composite
def convolutions(draw):
    rank, groups = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 2]))

    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(rank))

    axes = [tuple(draw(st.permutations(range(rank + 2)))) for _ in range(3)]
    is_transposed = draw(st.booleans())
    options = {
        "window_strides": each(1, 1 if is_transposed and draw(st.booleans()) else 2),
        "padding": list(zip(each(-1, 3), each(0, 2), strict=True)),
        "lhs_dilation": each(1, 3 if is_transposed else 1),
        "rhs_dilation": each(1, 2),
        "dimension_numbers": lax.ConvDimensionNumbers(*axes),
        "feature_group_count": groups,
    }
    x, w = normal(2, 2 * groups, *each(6, 7)), normal(3 * groups, 2, *each(1, 3), seed=1) / 3
    operands = x.transpose(np.argsort(axes[0])), w.transpose(np.argsort(axes[1]))
    return functools.partial(lax.conv_general_dilated, **options), *operands


@sweep(30)
@given(convolutions())
def test_any_convolution_in_any_layout(case):
    assert_alike(*case, ops=("conv2d", "conv2d_backward_data", "conv2d_backward_filter"))


@sweep(18)
@given(st.data(), st.integers(1, 4), st.booleans())
def test_any_pool_over_any_axes(data, ndim, is_max):
    pooled = data.draw(st.sets(st.integers(0, ndim - 1), min_size=1, max_size=3))
    size = [data.draw(st.integers(2, 3)) if a in pooled else 1 for a in range(ndim)]
    stride = [data.draw(st.integers(1, n)) for n in size]
    edges = [(data.draw(st.integers(0, n - 1)), data.draw(st.integers(0, n - 1))) for n in size]
    start, reducer = (-jnp.inf, lax.max) if is_max else (0.0, lax.add)
    x = normal(*range(3, 3 + ndim)).round()  # with ties
    op = "max_pool_backward" if is_max else "avg_pool_backward"
    assert_alike(lambda x: lax.reduce_window(x, start, reducer, size, stride, edges), x, ops=[op])


WITHIN = {
    "jit": jax.jit(block),
    "scan": lambda x, w: lax.scan(lambda x, _: (block(x, w), None), x, length=2)[0],
    "cond": lambda x, w: lax.cond(x.sum() < 1e9, block, lambda x, w: x, x, w),
    "checkpoint": jax.checkpoint(block),
    "vmap of rows": lambda x, w: jax.vmap(lambda row: block(row[None], w))(x),
    "vmap of filters": lambda x, w: jax.vmap(block, (None, 0))(x, jnp.stack([w, -w])),
}


@pytest.mark.parametrize("f", WITHIN.values(), ids=WITHIN)
def test_it_looks_inside(f):
    assert_alike(f, X, W, ops=("conv2d", "conv2d_backward_filter", "max_pool_backward"))


def total(f):
    return lambda x, w: jnp.sin(f(x, w)).sum()


def on_devices(f):
    mesh = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Auto,))
    own = jax.grad(total(f), 1)
    return jax.shard_map(own, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P())


AROUND = {
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (x**2, w**2)),
    "jacfwd": lambda f: jax.jacfwd(total(f), 1),
    "hessian": lambda f: jax.hessian(total(f), 1),
    "jacfwd twice": lambda f: jax.jacfwd(jax.jacfwd(total(f), 1), 1),
    "gradient penalty": lambda f: jax.grad(lambda x, w: (jax.grad(total(f))(x, w) ** 2).sum(), 1),
    "a gradient a row": lambda f: (
        lambda x, w: jax.vmap(jax.grad(total(f), 1), (0, None))(x[:, None], w)
    ),
    "grad of vmap": lambda f: (
        lambda x, w: jax.grad(total(jax.vmap(f, (0, None))), 1)(x[:, None], w)
    ),
    "shard_map": on_devices,
}


@pytest.mark.parametrize("transform", AROUND.values(), ids=AROUND)
def test_the_result_can_be_transformed_as_the_original_could(transform):
    found, expected = (jax.jit(transform(f))(X, W) for f in (kernels.accelerate(block), block))
    assert_close(found, expected, 1e-4)


def test_a_users_rules_hold():
    @jax.custom_vjp
    def halving(x, w):
        return conv(x, w)

    halving.defvjp(lambda x, w: jax.vjp(conv, x, w), lambda back, g: back(g / 2))
    assert_alike(lambda x, w: block(halving(x, w), w), X, W)
    assert not swapped(kernels.accelerate(halving), X, W)

    def closing_over(x, w):
        slope, scaled = jnp.cos(x), jax.custom_jvp(lambda y: y)
        scaled.defjvp(lambda ys, ts: (ys[0], ts[0] * slope))
        return scaled(conv(x, w))

    with pytest.warns(UserWarning, match="a derivative rule in it closes over"):
        found = jax.grad(total(kernels.accelerate(closing_over)), 1)(X, W)
    assert_close(found, jax.grad(total(closing_over), 1)(X, W))


@pytest.mark.parametrize("is_forward", [False, True])
@pytest.mark.parametrize(
    "within",
    [
        lambda f, y: jax.jit(f)(y),
        lambda f, y: jax.checkpoint(f)(y),
        lambda f, y: lax.cond(y.max() > 0, jax.checkpoint(f), jnp.zeros_like, y),
        lambda f, y: lax.scan(lambda y, _: (f(y), None), y, length=1)[0],
    ],
    ids=["jit", "checkpoint", "cond", "scan"],
)
def test_a_rule_that_closes_over_an_array_holds_at_any_depth(within, is_forward):
    def loss(w):
        slope = jnp.max(X)
        if is_forward:
            scaled = jax.custom_jvp(lambda y: y)
            scaled.defjvp(lambda ys, ts: (ys[0], ts[0] * slope))
        else:
            scaled = jax.custom_vjp(lambda y: y)
            scaled.defvjp(lambda y: (y, None), lambda _, g: (g * slope,))
        return within(lambda y: scaled(y), conv(X, w)).sum()

    with pytest.warns(UserWarning, match="leaves this function as it is"):
        found = jax.grad(kernels.accelerate(loss))(W)
    assert_close(found, X.max() * jax.grad(lambda w: conv(X, w).sum())(W))


def test_a_rule_that_closes_over_nothing_leaves_the_rest_to_be_swapped():
    reverse = jax.custom_vjp(lambda y: y)
    reverse.defvjp(lambda y: (y, None), lambda _, g: (-g,))
    assert_alike(jax.checkpoint(lambda x, w: reverse(conv(x, w))), X, W)


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda y: types.SimpleNamespace(ys=[y]), lambda o: o.ys[0]),
        (lambda y: lambda: y, lambda o: o()),
    ],
    ids=["attribute", "closure"],
)
def test_a_result_that_is_no_pytree_holds_real_arrays(pack, unpack):
    with pytest.warns(UserWarning, match="no pytree"):
        found = kernels.accelerate(lambda w: pack(conv(X, w)))(W)
    assert_close(unpack(found), conv(X, W))


def test_a_result_may_hold_functions_and_modules():
    fast = kernels.accelerate(lambda w: (conv(X, w), jax.nn.relu, jnp.tanh, nn.Dense(1), conv))
    assert swapped(lambda w: fast(w)[0], W) == {"conv2d"}


@pytest.mark.parametrize("shape", ["rows, 6, 6, 2", "4, 2 * side, 6, 2"])
def test_it_exports_with_symbolic_sizes(shape):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), X.dtype)
    exported = jax.export.export(jax.jit(kernels.accelerate(block)))(x, W)
    assert_close(exported.call(X, W), block(X, W))


def test_explain_takes_the_arguments_that_accelerate_does():
    layers = eqx.nn.Conv1d(2, 3, 3, key=KEY), eqx.nn.Lambda(jax.nn.relu), eqx.nn.Dropout(0.5)
    module = eqx.nn.inference_mode(eqx.nn.Sequential(layers))
    loss = kernels.accelerate(lambda module, x, name: getattr(module(x), name)())
    x = jax.ShapeDtypeStruct((2, 5), jnp.float32)
    assert swapped(eqx.filter_grad(loss), module, x, "sum") == {"conv2d", "conv2d_backward_filter"}
    assert swapped(lambda w, on: kernels.conv2d(X, w) if on else w, W, True) == {"conv2d"}


def test_what_it_does_not_know_runs_as_it_was():
    def f(x, w, *, name):
        dilated = lax.reduce_window(
            x, -jnp.inf, lax.max, (1, 2, 2, 1), (1,) * 4, "VALID", None, (1, 2, 2, 1)
        )
        return {"name": name, "whole": conv(x.astype(int), (9 * w).astype(int)), "pool": dilated}

    found, expected = kernels.accelerate(f)(X, W, name="a"), f(X, W, name="a")
    jax.tree.map(np.testing.assert_array_equal, found, expected)
    assert not swapped(lambda: kernels.accelerate(f)(X, W, name=None))
    with pytest.warns(UserWarning, match="cannot be traced"):
        assert kernels.accelerate(lambda x: 1 if x.max() > 0 else 2)(X) == 1
    with pytest.raises(KeyError, match="mine"):
        kernels.accelerate(lambda: {}["mine"])()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_other_platforms_get_the_original_operations(platform):
    def counts(f):
        traced = jax.jit(jax.grad(total(f), (0, 1))).trace(X, W)
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        ops = ("convolution", "reduce_window", "select_and_scatter", "while", "slice", "dot")
        return [text.count(f"stablehlo.{op}") for op in ops]

    assert counts(kernels.accelerate(block)) == counts(block)
    assert not swapped(kernels.accelerate(block), X, W, platform="gpu")


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.avg_pool(nn.relu(nn.Conv(4, (3, 3), padding="CIRCULAR")(x)), (2, 2), (2, 2))
        x = nn.ConvTranspose(4, (3, 3), (2, 2))(nn.Conv(4, (3, 3), feature_group_count=4)(x))
        return nn.max_pool(nn.Conv(3, 2)(x.reshape(len(x), -1, 4)), (3,), (2,)).mean(1)


@pytest.mark.usefixtures("rank_promotion")
def test_linen():
    assert_alike(
        Linen().apply, jax.jit(Linen().init)(KEY, X), X, ops=("conv2d", "avg_pool", "max_pool")
    )


@pytest.mark.usefixtures("rank_promotion")
def test_equinox():
    layers = [eqx.nn.Conv2d(2, 3, 3, key=KEY), eqx.nn.Lambda(jnp.tanh), eqx.nn.MaxPool2d(2, 2)]
    model = eqx.nn.Sequential([*layers, eqx.nn.ConvTranspose2d(3, 2, 3, 2, key=KEY)])

    def loss(model, x):
        return (jax.vmap(model)(x) ** 2).mean()

    x, fast = X.transpose(0, 3, 1, 2), kernels.accelerate(loss)
    assert swapped(lambda: fast(model, x)) == {"conv2d", "max_pool"}
    assert_close(*(eqx.filter_jit(eqx.filter_value_and_grad(f))(model, x) for f in (fast, loss)))


@pytest.mark.usefixtures("rank_promotion")
def test_nnx_with_its_changes_of_state():
    def loss(model, x):
        return jnp.sin(model(x)).mean()

    def stepped(loss):
        rngs = nnx.Rngs(0)
        layers = nnx.Conv(2, 3, (3, 3), rngs=rngs), nnx.BatchNorm(3, rngs=rngs)
        model = nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs))
        step = nnx.jit(nnx.value_and_grad(loss))
        return [step(model, X), step(model, X), nnx.state(model, nnx.BatchStat)]

    assert_close(stepped(kernels.accelerate(loss)), stepped(loss), floor=1)


@pytest.mark.slow
@pytest.mark.usefixtures("rank_promotion")
def test_keras(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    K = pytest.importorskip("keras").layers
    layers = [
        K.SeparableConv2D(4, 3),
        K.MaxPooling2D(),
        K.Conv2DTranspose(2, 3, 2),
        K.AveragePooling2D(2),
    ]
    model = pytest.importorskip("keras").Sequential([K.Input(X.shape[1:]), *layers])
    weights = [variable.value for variable in model.trainable_variables]
    assert_alike(
        lambda w, x: model.stateless_call(w, [], x)[0], weights, X, ops=("conv2d", "max_pool")
    )


@pytest.mark.usefixtures("rank_promotion")
def test_a_flax_layer_uses_it_unasked_and_keeps_its_forward_mode():
    net, data = jaxdl.Sequential([L.Flax(Linen()), L.Output(2)]), (X, np.arange(4) % 2)
    params, _ = net.init(KEY, X)

    def loss(params):
        return net.loss(params, {}, data, train=False)[0]

    assert "conv2d_backward_filter" in swapped(jax.grad(loss), params)
    slope = jax.jit(lambda: jax.jvp(loss, (params,), (params,))[1])()
    assert_close(slope, optax.tree.vdot(jax.jit(jax.grad(loss))(params), params), 1e-4)
    options = {"steps": 2, "batch_size": 3, "progress": False}
    assert_close(
        *(
            jaxdl.fit(net, optax.sgd(0.1), data, strategy=strategy, **options).params
            for strategy in (parallel.AllReduce(), parallel.Sharded())
        )
    )


def test_an_eager_call_shows_a_flax_modules_hooks_real_arrays():
    net, seen = jaxdl.Sequential([L.Flax(nn.Conv(2, (3, 3), use_bias=False), name="conv")]), []

    def record(method, args, kwargs, context):
        seen.append(method(*args, **kwargs))
        return seen[-1]

    with nn.intercept_methods(record):
        net.apply({"conv": {"kernel": W}}, {}, X)
    assert_close(seen[-1], conv(X, W))


def test_a_flax_convolution_over_time_still_gets_its_warning():
    net = jaxdl.Sequential([L.Flax(nn.Sequential([nn.Dense(2), nn.tanh, nn.Conv(2, 3)]))])
    x, mask = X[:, :, 0], np.arange(6) < np.array([[6], [3], [4], [5]])
    with pytest.warns(UserWarning, match="mixes time steps"):
        net.apply(*net.init(KEY, x), x, masks=mask)


def test_a_swapped_convolution_takes_no_more_memory_than_the_kernel():
    x, w = (jax.ShapeDtypeStruct(s, "float32") for s in ((64, 32, 32, 32), (3, 3, 32, 32)))

    def stock(x, w):
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))

    def temporaries(conv):
        gradient = jax.jit(jax.grad(lambda x, w: jnp.sin(conv(x, w)).sum(), (0, 1)))
        return gradient.lower(x, w).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(kernels.accelerate(stock)) < 1.2 * temporaries(kernels.conv2d)
