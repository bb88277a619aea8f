"""Every path through the kernels passes the checker."""

import functools

import jax
import numpy as np
import pytest

from jaxdl import kernels
from jaxdl.gradcheck import assert_gradients, check_function
from jaxdl.kernels import max_routing
from jaxdl.kernels.conv import cpu as conv_cpu
from jaxdl.kernels.conv import vendor as conv_vendor
from jaxdl.kernels.geometry import place_window
from tests.gradcheck.faults import with_gradient
from tests.helpers import normal

# The shapes of the images and filters, and the options.
CONVS = {
    "plain": ((2, 5, 4, 2), (3, 2, 2, 3), {}),
    "strided and dilated": ((1, 7, 6, 2), (2, 3, 2, 2), {"stride": (2, 3), "dilation": (2, 1)}),
    "grouped": ((1, 4, 4, 4), (2, 2, 2, 4), {"groups": 2, "padding": ((0, 2), (1, 0))}),
    "wider groups": ((1, 3, 3, 10), (2, 2, 5, 2), {"groups": 2}),
    "pointwise": ((2, 4, 3, 3), (1, 1, 3, 2), {"stride": 2, "padding": 1}),
    "depthwise": ((2, 4, 4, 2), (3, 3, 1, 2), {"groups": 2}),
    "depthwise times 2": ((1, 5, 5, 2), (2, 2, 1, 4), {"groups": 2, "stride": 2, "dilation": 2}),
    "NCHW": ((2, 2, 4, 3), (3, 2, 2, 2), {"layout": "NCHW", "padding": "VALID"}),
}
# These algorithms are chosen only at sizes where checking every entry would be slow.
LARGE_CONVS = {
    "direct": ((2, 12, 12, 5), (3, 3, 5, 2), {}),
    "subpixel": ((2, 24, 24, 2), (3, 3, 2, 2), {"stride": 2}),
    "winograd": ((4, 15, 14, 32), (3, 3, 32, 32), {}),
}
MAX_POOLS = {
    "tiled": ((2, 4, 5, 2), {"window": 2}),
    "overlapping": ((1, 5, 5, 2), {"window": 3, "stride": 2, "padding": "SAME"}),
    "with gaps": ((1, 2, 5, 5), {"window": (1, 2), "stride": 3, "layout": "NCHW"}),
    "large": ((1, 7, 7, 2), {"window": 6, "stride": 2, "padding": 1}),
}


def passes_in_full(op, *args, **options):
    report = assert_gradients(op, *args, **options)
    return report.unresolved == 0 and not report.precision_drops


def algorithms(op, *args):
    calls = kernels.explain(jax.grad(lambda args: op(*args).sum()), args, platform="cpu")
    return {(call.op, call.algorithm) for call in calls}


def conv_case(name):
    x, w, options = (CONVS | LARGE_CONVS)[name]
    return functools.partial(kernels.conv2d, **options), normal(*x), normal(*w)


def max_pool_case(name):
    shape, options = MAX_POOLS[name]
    return functools.partial(kernels.max_pool, **options), normal(*shape)


def test_the_cases_reach_every_algorithm():
    reached = set().union(*(algorithms(*conv_case(name)) for name in CONVS | LARGE_CONVS))
    assert reached == {(op, name) for op, names in conv_cpu.ALGORITHMS.items() for name in names}
    reached = set().union(*(algorithms(*max_pool_case(name)) for name in MAX_POOLS))
    only_for_accelerators = {"separable", "indexed|separable"}
    assert {name for _, name in reached} == set(max_routing.ALGORITHMS) - only_for_accelerators


def test_the_large_max_pool_of_accelerators(monkeypatch):
    monkeypatch.setattr(max_routing, "choose", lambda window: "separable")
    assert passes_in_full(*max_pool_case("large"))


@pytest.mark.parametrize("name", CONVS)
def test_conv(name):
    assert passes_in_full(*conv_case(name))


@pytest.mark.parametrize("name", LARGE_CONVS)
def test_large_conv(name):
    assert passes_in_full(*conv_case(name), directions=2)


@pytest.mark.parametrize(("size", "groups"), [(2, 1), (1, 1), (2, 2)])
def test_filter_gradients_that_are_summed_block_by_block(size, groups):
    def loss(w, x, dout):  # as constants, images of this size would take seconds to compile
        return (kernels.conv2d(x, w, groups=groups) * dout).sum()

    x, dout = (normal(37, 128, 128, 2, seed=seed, dtype=float) for seed in (0, 1))
    w, args = normal(size, size, 2 // groups, 2, dtype=float), (x / 700, dout)
    with jax.enable_x64():
        assert "scan" in str(jax.make_jaxpr(jax.grad(loss))(w, *args))
    assert passes_in_full(check_function(loss, w, args=args, directions=1))


def test_the_vendor_passes_of_accelerators():
    window = place_window("conv2d", (5, 4), (2, 3), (2, 1), "SAME", (1, 2))
    conv = conv_vendor.Conv(window, 4, 2, 2)

    def op(x, w):
        vendor = jax.custom_vjp(functools.partial(conv_vendor.forward, conv))
        vendor.defvjp(
            lambda x, w: (vendor(x, w), (x, w)),
            lambda kept, dout: (
                conv_vendor.backward_data(conv, kept[1], dout),
                conv_vendor.backward_filter(conv, kept[0], dout),
            ),
        )
        return vendor(x, w)

    assert passes_in_full(op, normal(1, 5, 4, 4), normal(2, 3, 2, 2))


@pytest.mark.parametrize("name", MAX_POOLS)
def test_max_pool_with_and_without_ties(name):
    op, x = max_pool_case(name)
    assert passes_in_full(op, x)
    assert assert_gradients(op, np.sign(x), max_per_param=16).kinks > 0


@pytest.mark.parametrize(
    "options",
    [
        {"window": 2},
        {"window": 3, "stride": 2, "padding": "SAME"},
        {"window": (2, 3), "stride": 1, "padding": 1, "count_padding": False, "layout": "NCHW"},
    ],
)
def test_avg_pool(options):
    assert passes_in_full(functools.partial(kernels.avg_pool, **options), normal(1, 4, 5, 3))


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((4, 3), {}),
        ((3, 3, 2, 2), {"mask": np.array([True, False, True]), "layout": "NCHW"}),
        ((2, 3, 3), {"mask": np.array([[True, True, False], [True, False, False]])}),
        ((3, 2, 4, 3), {"mask": np.array([True, True, False]), "window": 2}),
    ],
    ids=["plain", "row mask", "time mask", "fused with max pool"],
)
def test_batch_norm_with_all_its_operands_and_results(shape, options, train):
    kernel = kernels.batch_norm_max_pool if "window" in options else kernels.batch_norm
    vectors = np.float32([1.5, -0.7, 0.3]), normal(3), normal(3, seed=1), np.float32([0.5, 1, 2])
    op = functools.partial(kernel, train=train, **options)
    assert passes_in_full(op, normal(*shape), *vectors)


def test_batch_norm_across_devices():
    def op(x, scale, mask):
        def shard(x, scale, mask):
            vectors = scale, np.zeros(2), np.zeros(2), np.ones(2)
            return kernels.batch_norm(x, *vectors, train=True, mask=mask, axis_name="shards").out

        mesh, rows = jax.sharding.Mesh(jax.devices()[:2], ("shards",)), jax.P("shards")
        sharded = jax.shard_map(shard, mesh=mesh, in_specs=(rows, jax.P(), rows), out_specs=rows)
        return sharded(x, scale, mask)

    assert passes_in_full(op, normal(6, 2), normal(2), np.arange(6) < 4)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_channel_operations(layout):
    def op(x, bias, multiplier):
        return (
            kernels.bias_add(x, bias, multiplier=multiplier, layout=layout),
            kernels.bias_multiply(x, bias, layout=layout),
            kernels.channel_sums(x, layout=layout),
        )

    assert passes_in_full(op, normal(2, 3, 2, 3), normal(3), np.array(0.7))


def test_the_backward_functions_of_relu():
    def op(x):
        gated = with_gradient(lambda dout: kernels.relu_backward(normal(1, 4, 4, 2), dout))
        pooled = jax.custom_vjp(lambda x: kernels.max_pool(jax.nn.relu(x), 2))
        pooled.defvjp(
            lambda x: (pooled(x), x),
            lambda x, dout: (kernels.max_pool_backward(x, dout, 2, relu=True),),
        )
        return gated(x + jax.lax.stop_gradient(jax.nn.relu(x) - x)), pooled(x)

    assert passes_in_full(op, normal(1, 4, 4, 2))


def test_forward_mode_variants():
    def op(x, w, scale):
        x = kernels.conv2d(x, w, forward_mode=True)
        x = kernels.batch_norm(x, scale, scale, scale, scale**2, train=True, forward_mode=True).out
        return [pool(x, 2, forward_mode=True) for pool in (kernels.max_pool, kernels.avg_pool)]

    assert passes_in_full(op, normal(2, 4, 4, 1), normal(2, 2, 1, 2), normal(2))
