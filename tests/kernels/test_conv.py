import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from numpy.lib.stride_tricks import sliding_window_view

from jaxdl import gradcheck
from jaxdl import kernels as K
from jaxdl.kernels.conv import cpu
from tests.helpers import assert_close, normal, out_and_gradients, sweep


def stock(x, w, stride=(1, 1), padding="SAME", dilation=(1, 1), groups=1, layout="NHWC"):
    numbers = (layout, "HWIO" if layout == "NHWC" else "OIHW", layout)
    return lax.conv_general_dilated(
        x, w, stride, padding, None, dilation, numbers, feature_group_count=groups
    )


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


PATHS = [
    "general", "vendor", "depthwise", "grouped", "pointwise", "few_channels", "patches", "subpixel",
    "winograd",
]  # fmt: skip


@st.composite
def convolutions(draw, path):
    size = {"pointwise": (1, 1), "winograd": (3, 3)}.get(path) or draw(pairs(1, 4))
    grouped = path in ("general", "vendor", "depthwise", "grouped", "patches")
    groups = draw(st.integers(1, 3)) if grouped else 1
    per_group = 1 if path == "depthwise" else draw(st.integers(1, 3))
    options = {
        "stride": (1, 1) if path == "winograd" else draw(pairs(1, 3)),
        "dilation": (1, 1) if path in ("winograd", "subpixel") else draw(pairs(1, 2)),
        "padding": draw(st.sampled_from(["SAME", "VALID"]) | st.tuples(pairs(0, 3), pairs(0, 3))),
        "groups": groups,
        "layout": draw(st.sampled_from(["NHWC", "NCHW"])),
    }
    image = [
        d * (k - 1) + draw(st.integers(1, 9))
        for k, d in zip(size, options["dilation"], strict=True)
    ]
    x = normal(draw(st.integers(1, 3)), *image, groups * per_group, dtype=np.float64)
    w = normal(*size, per_group, groups * draw(st.integers(1, 2)), dtype=np.float64)
    if options["layout"] == "NCHW":
        x, w = x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1)
    return x, w, options


def test_no_path_goes_untested():
    names = {name for algorithms in cpu.ALGORITHMS.values() for name in algorithms}
    assert names - {"direct", "blocked"} <= set(PATHS)


@pytest.mark.parametrize("path", PATHS)
@sweep(12)
@given(data=st.data())
def test_every_path_agrees_with_lax_autodiff(path, data, force_conv, x64):
    force_conv(path)
    x, w, options = data.draw(convolutions(path))
    expected = out_and_gradients(functools.partial(stock, **options), x, w)
    assert_close(out_and_gradients(functools.partial(K.conv2d, **options), x, w), expected, 1e-11)


# Per path: the filter's size, the groups and the stride.
TUNED = {
    "general": (3, 2, 2),
    "depthwise": (3, 4, 2),
    "grouped": (2, 2, 2),
    "pointwise": (1, 1, 2),
    "few_channels": (3, 1, 1),
    "patches": (3, 2, 2),
    "subpixel": (3, 1, 2),
    "winograd": (3, 1, 1),
}


def tuned_case(path, batch, dtype=np.float32):
    size, groups, stride = TUNED[path]
    x, w = normal(batch, 6, 5, 4, dtype=dtype), normal(size, size, 4 // groups, 4, dtype=dtype)
    return x, w, {"stride": (stride, stride), "groups": groups}


@pytest.mark.parametrize("path", ["general", "depthwise", "pointwise", "patches", "winograd"])
@pytest.mark.parametrize("batch", [6, 7])
def test_in_blocks(path, batch, force_conv, small_blocks):
    force_conv(path)
    x, w, options = tuned_case(path, batch)
    ours = functools.partial(K.conv2d, **options)
    assert "while" in jax.jit(jax.grad(lambda w: ours(x, w).sum())).lower(w).as_text()
    expected = out_and_gradients(functools.partial(stock, **options), x, w)
    assert_close(out_and_gradients(ours, x, w), expected)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_winograds_gradients_are_the_same_alone_as_together(layout, force_conv, small_blocks):
    force_conv("winograd")
    options = {"padding": ((0, 3), (2, 1)), "layout": layout}
    x, w = normal(5, 3, 6, 3), normal(3, 3, 3, 3)
    out, pull_back = jax.vjp(functools.partial(stock, **options), x, w)
    dx = K.conv2d_backward_data(w, out, x.shape, **options)
    dw = K.conv2d_backward_filter(x, out, w.shape, **options)
    assert_close((dx, dw), pull_back(out))
    assert_close(jax.vjp(functools.partial(K.conv2d, **options), x, w)[1](out), (dx, dw))


@pytest.mark.parametrize("path", TUNED)
def test_every_path_passes_the_gradient_checker(path, force_conv):
    force_conv(path)
    x, w, options = tuned_case(path, 1)
    report = gradcheck.check_vjp(functools.partial(K.conv2d, **options), x, w)
    assert report, report
    assert report.checked == x.size + w.size


@pytest.mark.parametrize("path", ["grouped", "few_channels", "patches", "subpixel", "winograd"])
def test_every_path_under_transformations(path, force_conv, small_blocks, x64):
    force_conv(path)
    x, w, options = tuned_case(path, 24, np.float64)
    mesh = Mesh(np.array(jax.devices()), ("d",))

    def results(conv):
        def loss(x, w):
            return jnp.sin(conv(x, w, **options)).sum()

        def curvature(w):
            return sum(jnp.square(g).sum() for g in jax.grad(loss, (0, 1))(x[:6], w))

        def summed(x, w):
            return jax.grad(lambda *args: lax.psum(loss(*args), "d"), (0, 1))(x, w)

        specs = (P("d"), P())
        return (
            jax.shard_map(summed, mesh=mesh, in_specs=specs, out_specs=specs)(x, w),
            jax.vmap(jax.grad(loss, (0, 1)), (None, 0))(x[:6], jnp.stack([w, w**2])),
            jax.grad(curvature)(w),
        )

    assert_close(jax.jit(lambda: results(K.conv2d))(), jax.jit(lambda: results(stock))(), 1e-9)


def test_winograd_rounds_nearly_as_well_as_a_direct_sum():
    x, w = normal(4, 16, 16, 64), normal(3, 3, 64, 64, seed=1)
    assert K.explain(K.conv2d, x, w)[0].algorithm == "winograd"
    found = K.conv2d(x, w)
    padded = np.pad(x.astype(np.float64), ((0, 0), (1, 1), (1, 1), (0, 0)))
    exact = np.einsum(
        "nhwcij,ijcf->nhwf", sliding_window_view(padded, (3, 3), (1, 2)), w, optimize=True
    )
    assert np.abs(found - exact).max() < 3e-6 * np.abs(exact).max()


@pytest.mark.parametrize("path", TUNED)
def test_a_nan_stays_within_its_image(path, force_conv):
    force_conv(path)
    x, w, options = tuned_case(path, 3)
    x[1] = np.nan
    out, pull_back = jax.vjp(lambda x: K.conv2d(x, w, **options), x)
    for result in (out, *pull_back(out)):
        assert np.isnan(result).any((1, 2, 3)).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("x", "w", "options", "expected"),
    [
        ((32, 56, 56, 64), (3, 3, 64, 64), {}, "winograd winograd winograd"),
        ((32, 56, 56, 16), (3, 3, 16, 16), {}, "direct direct blocked"),
        ((4, 56, 56, 128), (3, 3, 4, 128), {"groups": 32}, "grouped grouped grouped"),
        ((32, 64, 64, 3), (3, 3, 3, 24), {"stride": 2}, "few_channels subpixel blocked"),
        ((128, 2, 2, 256), (3, 3, 256, 256), {}, "patches patches patches"),
        ((8, 28, 28, 64), (3, 3, 16, 64), {"groups": 4}, "patches patches patches"),
        ((2, 1024, 1024, 64), (3, 3, 64, 64), {}, "direct direct blocked"),
        ((4, 224, 224, 3), (32, 32, 3, 192), {"stride": 32}, "direct subpixel blocked"),
        ((1, 900, 900, 64), (3, 3, 16, 64), {"groups": 4}, "direct direct blocked"),
    ],
)
def test_which_algorithms_are_chosen(x, w, options, expected):
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (x, w)]
    calls = K.explain(jax.grad(lambda *args: K.conv2d(*args, **options).sum(), (0, 1)), *shapes)
    assert " ".join(call.algorithm for call in calls) == expected


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(("size", "groups"), [(3, 1), (3, 8), (1, 1)])
def test_half_floats_are_rounded_only_once(dtype, size, groups):
    x, w = normal(4, 12, 12, 8).astype(dtype), normal(size, size, 8 // groups, 8).astype(dtype)
    dout = np.ones(x.shape, dtype)
    out, pull_back = jax.vjp(functools.partial(K.conv2d, groups=groups), x, w)
    wide, wide_pull_back = jax.vjp(
        functools.partial(stock, groups=groups), x.astype("f4"), w.astype("f4")
    )
    for got, exact in zip(
        (out, *pull_back(dout)), (wide, *wide_pull_back(dout.astype("f4"))), strict=True
    ):
        assert got.dtype == dtype
        np.testing.assert_allclose(got.astype("f4"), exact, float(jnp.finfo(dtype).eps), 1e-4)


def test_a_nan_that_no_window_reads_stays_out_of_the_depthwise_gradient():
    x, w = np.ones((1, 3, 36, 2), np.float32), np.ones((3, 3, 1, 2), np.float32)
    x[0, :, -1] = np.nan
    dw = jax.grad(lambda w: K.conv2d(x, w, groups=2, stride=2, padding="VALID").sum())(w)
    assert_close(dw, np.full(w.shape, 17))


def test_a_batch_on_an_explicit_mesh():
    x, w = normal(8, 16, 16, 32), normal(3, 3, 32, 32)
    expected = stock(x, w)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Explicit,))):
        found = jax.jit(K.conv2d)(jax.device_put(x, P("d")), w)
    assert found.sharding.spec[0] == "d"
    assert_close(found, expected)


def test_padding_spellings():
    x, w = normal(1, 5, 6, 2), normal(3, 3, 2, 2)
    expected = stock(x, w, padding=((1, 1), (1, 1)))
    for padding in ("SAME", "same", 1, np.int64(1), (1, 1), [[1, 1], [1, 1]]):
        assert_close(K.conv2d(x, w, padding=padding), expected)
    assert_close(K.conv2d(x, w, padding=(0, 2)), stock(x, w, padding=((0, 0), (2, 2))))


def test_integer_images_are_not_convolved_as_integers():
    x = np.full((1, 3, 3, 1), 200, np.uint8)
    assert K.conv2d(x, np.ones((3, 3, 1, 1), np.uint8), padding=0).item() == 1800


def test_an_empty_batch():
    out, (dx, dw) = out_and_gradients(K.conv2d, normal(0, 4, 4, 2), normal(3, 3, 2, 5))
    assert (out.shape, dx.shape) == ((0, 4, 4, 5), (0, 4, 4, 2))
    assert not dw.any()


@pytest.mark.parametrize(
    ("x", "w", "options", "message"),
    [
        ((1, 4, 4, 3), (3, 3, 2, 8), {}, r"has 3 channels.*takes 2"),
        ((1, 3, 8, 8), (8, 3, 3, 3), {}, r"has 8 channels.*Check the layout"),
        ((1, 4, 4, 4), (3, 3, 2, 5), {"groups": 2}, r"groups=2.*4 channels.*5 filters"),
        ((1, 2, 4, 1), (3, 3, 1, 1), {"padding": 0, "stride": 2}, r"\(3, 3\).*\(2, 4\)"),
        ((1, 4, 4, 1), (3, 3, 1, 1), {"padding": 0, "dilation": 2}, r"dilated to \(5, 5\)"),
        ((4, 4, 1), (3, 3, 1, 1), {}, r"4 axes.*\(4, 4, 1\)"),
        ((1, 4, 4, 1), (3, 1, 1), {}, r"filter must have 4 axes"),
        ((1, 4, 4, 1), (3, 3, 1, 1), {"stride": 0}, "stride must be a positive int"),
        ((1, 4, 4, 1), (3, 3, 1, 1), {"stride": 1.5}, "got 1.5"),
        ((1, 4, 4, 1), (3, 3, 1, 1), {"padding": -1}, "none negative; got -1"),
        ((1, 4, 4, 1), (3, 3, 1, 1), {"padding": "FULL"}, "got 'FULL'"),
        ((1, 4, 4, 1), (3, 3, 1, 1), {"layout": "CHWN"}, "'NHWC' or 'NCHW'"),
    ],
)
def test_impossible_shapes(x, w, options, message):
    with pytest.raises(ValueError, match=message):
        K.conv2d(np.ones(x), np.ones(w), **options)


def test_backward_passes_check_dout():
    x, w, dout = np.ones((2, 6, 6, 1)), np.ones((3, 3, 1, 4)), np.ones((2, 6, 6, 4))
    with pytest.raises(ValueError, match=r"\(2, 3, 3, 4\), got \(2, 6, 6, 4\)"):
        K.conv2d_backward_data(w, dout, x.shape, stride=2)
    with pytest.raises(ValueError, match=r"\(2, 4, 4, 4\), got \(2, 6, 6, 4\)"):
        K.conv2d_backward_filter(x, dout, w.shape, padding="VALID")


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("size", "groups", "channels"), [(3, 1, 4), (3, 1, 32), (3, 4, 4), (1, 1, 4)]
)
def test_accelerators_get_three_plain_convolutions(platform, size, groups, channels):
    f = jax.value_and_grad(lambda x, w: jnp.square(K.conv2d(x, w, groups=groups)).sum(), (0, 1))
    shapes = [
        jax.ShapeDtypeStruct(s, jnp.bfloat16)
        for s in ((64, 64, 64, channels), (size, size, channels // groups, 2 * channels))
    ]
    text = jax.export.export(jax.jit(f), platforms=[platform])(*shapes).mlir_module()
    assert text.count("stablehlo.convolution") == 3
    assert "stablehlo.while" not in text
