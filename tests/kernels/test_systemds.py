"""The figures are Apache SystemDS 3.4.0's, in NCHW.

Its training running variance blends in the mean by mistake; the file has the intended value.
"""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxdl import kernels as K
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("x64")
CASES = json.loads(Path(__file__).with_name("systemds_vectors.json").read_text())


def cases(word):
    chosen = [case for case in CASES if word(case["op"])]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["name"])


def arrays(described):
    return {name: np.reshape(a["data"], a["shape"]) for name, a in described.items()}


def check(case, *results):
    for result, expected in zip(results, arrays(case["outputs"]).values(), strict=True):
        assert result.dtype == np.float64
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-10)


def pulled_back(f, x, dout):
    return jax.vjp(f, x)[1](dout)[0]


def test_all_cases_are_here():
    assert len(CASES) == 28


@cases(lambda op: "conv" in op)
@pytest.mark.parametrize("path", ["general", "vendor", "patches", "subpixel", "few_channels"])
def test_convolution(case, path, force_conv):
    force_conv(path)
    given, args = arrays(case["inputs"]), case["args"]
    options = {"stride": args["stride"], "padding": args["padding"], "layout": "NCHW"}
    x, w, dout = (given.get(name) for name in ("x", "filter", "dout"))
    if case["op"] == "conv2d":
        check(case, K.conv2d(x, w, **options))
        check(case, K.conv2d(x, w, **options, forward_mode=True))
    elif case["op"] == "conv2d_backward_data":
        x = np.zeros(args["input_shape"])
        check(case, K.conv2d_backward_data(w, dout, x.shape, **options))
        check(case, pulled_back(lambda x: K.conv2d(x, w, **options), x, dout))
    else:
        w = np.zeros(args["filter_shape"])
        check(case, K.conv2d_backward_filter(x, dout, w.shape, **options))
        check(case, pulled_back(lambda w: K.conv2d(x, w, **options), w, dout))


@cases(lambda op: op == "conv2d")
@pytest.mark.parametrize("path", ["depthwise", "pointwise"])
def test_special_convolutions_add_up_to_the_general_one(case, path):
    """The vectors hold no such case, but any convolution is a sum of them, in all three passes."""
    by_name = {other["name"]: other for other in CASES}
    suffix = case["name"].removeprefix("conv2d")
    stride, (top, left) = case["args"]["stride"], case["args"]["padding"]

    def convolve(x, w):
        (n, c, *_), (k, _, r, s) = x.shape, w.shape
        x = jax.numpy.pad(x, ((0, 0), (0, 0), (top, top), (left, left)))
        options = {"stride": stride, "padding": 0, "layout": "NCHW"}
        if path == "depthwise":
            parts = K.conv2d(x, w.swapaxes(0, 1).reshape(c * k, 1, r, s), groups=c, **options)
            return parts.reshape(n, c, k, *parts.shape[2:]).sum(1)
        height, width = x.shape[2] - r + 1, x.shape[3] - s + 1
        return sum(
            K.conv2d(x[..., i : i + height, j : j + width], w[..., i, j, None, None], **options)
            for i, j in np.ndindex(r, s)
        )

    x, w = arrays(case["inputs"]).values()
    assert {call.algorithm for call in K.explain(convolve, x, w)} == {path}
    check(case, jax.jit(convolve)(x, w))
    data, filter_ = (by_name[f"conv2d_backward_{part}{suffix}"] for part in ("data", "filter"))
    given = arrays(data["inputs"])
    check(
        data,
        jax.jit(lambda: pulled_back(lambda x: convolve(x, given["filter"]), x, given["dout"]))(),
    )
    given = arrays(filter_["inputs"])
    check(
        filter_, jax.jit(lambda: pulled_back(lambda w: convolve(given["x"], w), w, given["dout"]))()
    )


@cases(lambda op: "pool" in op)
def test_pooling(case, routing):
    given, options = arrays(case["inputs"]), {**case["args"], "layout": "NCHW"}
    window, relu = options.pop("window"), "relu" in case["op"]
    forward, backward = (
        (K.avg_pool, K.avg_pool_backward)
        if "avg" in case["op"]
        else (K.max_pool, K.max_pool_backward)
    )
    for forward_mode in (False, True):

        def pool(x, forward_mode=forward_mode):
            x = jax.nn.relu(x) if relu else x
            return forward(x, window, **options, forward_mode=forward_mode)

        if "dout" in given:
            check(case, jax.jit(lambda x, d, pool=pool: pulled_back(pool, x, d))(*given.values()))
        else:
            check(case, pool(given["x"]))
    if "dout" in given:
        check(
            case, backward(*given.values(), window, **options, **({"relu": True} if relu else {}))
        )


@cases(lambda op: "bias" in op or op in ("channel_sums", "relu_backward"))
def test_channel_operations(case):
    op = {"add_bias": "bias_add", "mult_bias": "bias_multiply"}.get(case["op"], case["op"])
    check(case, getattr(K, op)(*arrays(case["inputs"]).values(), **case["args"], layout="NCHW"))


@cases(lambda op: op == "batch_norm2d")
@pytest.mark.parametrize("forward_mode", [False, True])
def test_batch_norm(case, forward_mode):
    args = case["args"]
    result = K.batch_norm(
        *arrays(case["inputs"]).values(),
        train=args["phase"] == "train",
        epsilon=args["epsilon"],
        momentum=args["mu"],
        layout="NCHW",
        forward_mode=forward_mode,
    )
    check(case, *jax.tree.leaves(result))


@cases(lambda op: op == "batch_norm2d_backward")
def test_batch_norm_backward(case):
    x, dout, scale, mean, inv_std = arrays(case["inputs"]).values()
    gradients = K.batch_norm_backward(x, dout, scale, mean, inv_std, train=True, layout="NCHW")
    check(case, *gradients)

    def normalize(x, scale, bias):
        return K.batch_norm(x, scale, bias, mean, inv_std, train=True, layout="NCHW").out

    assert_close(jax.vjp(normalize, x, scale, scale)[1](dout), gradients, 1e-10)
