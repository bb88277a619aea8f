import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from jaxdl import kernels as K
from jaxdl.kernels import conv_cpu
from tests.helpers import assert_close, normal, out_and_gradients


def stock(x, w, stride=(1, 1), padding="SAME", dilation=(1, 1), groups=1, layout="NHWC"):
    numbers = (layout, "HWIO" if layout == "NHWC" else "OIHW", layout)
    return lax.conv_general_dilated(
        x, w, stride, padding, None, dilation, numbers, feature_group_count=groups
    )


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def convolutions(draw, path):
    size = (1, 1) if path == "pointwise" else draw(pairs(1, 3))
    groups = 1 if path == "pointwise" else draw(st.integers(1, 3))
    per_group = 1 if path == "depthwise" else draw(st.integers(1, 3))
    options = {
        "stride": draw(pairs(1, 3)),
        "dilation": draw(pairs(1, 2)),
        "padding": draw(st.sampled_from(["SAME", "VALID"]) | st.tuples(pairs(0, 3), pairs(0, 3))),
        "groups": groups,
        "layout": draw(st.sampled_from(["NHWC", "NCHW"])),
    }
    image = [
        d * (k - 1) + draw(st.integers(1, 5))
        for k, d in zip(size, options["dilation"], strict=True)
    ]
    x = normal(draw(st.integers(1, 3)), *image, groups * per_group, dtype=np.float64)
    w = normal(*size, per_group, groups * draw(st.integers(1, 2)), dtype=np.float64)
    if options["layout"] == "NCHW":
        x, w = x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1)
    return x, w, options


@pytest.mark.parametrize("path", ["general", "vendor", "depthwise", "pointwise"])
@settings(max_examples=14)
@given(data=st.data())
def test_every_path_agrees_with_lax_autodiff(path, data, force_conv, x64):
    force_conv(path)
    x, w, options = data.draw(convolutions(path))
    expected = out_and_gradients(functools.partial(stock, **options), x, w)
    assert_close(out_and_gradients(functools.partial(K.conv2d, **options), x, w), expected, 1e-12)


@pytest.mark.parametrize(("size", "groups"), [(3, 1), (3, 2), (3, 4), (1, 1)])
@pytest.mark.parametrize("batch", [16, 19])
def test_filter_gradient_in_blocks(size, groups, batch, monkeypatch):
    monkeypatch.setattr(conv_cpu, "_BLOCK_BYTES", 4096)
    jax.clear_caches()
    x, w = normal(batch, 6, 5, 4), normal(size, size, 4 // groups, 8)
    ours = functools.partial(K.conv2d, stride=2, groups=groups)
    assert "while" in jax.jit(jax.grad(lambda w: ours(x, w).sum())).lower(w).as_text()
    expected = out_and_gradients(functools.partial(stock, stride=(2, 2), groups=groups), x, w)
    assert_close(out_and_gradients(ours, x, w), expected)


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
@pytest.mark.parametrize(("size", "groups"), [(3, 1), (3, 4), (1, 1)])
def test_accelerators_get_three_plain_convolutions(platform, size, groups):
    f = jax.value_and_grad(lambda x, w: jnp.square(K.conv2d(x, w, groups=groups)).sum(), (0, 1))
    shapes = [
        jax.ShapeDtypeStruct(s, jnp.bfloat16)
        for s in ((64, 64, 64, 4), (size, size, 4 // groups, 8))
    ]
    text = jax.export.export(jax.jit(f), platforms=[platform])(*shapes).mlir_module()
    assert text.count("stablehlo.convolution") == 3
    assert "stablehlo.while" not in text
