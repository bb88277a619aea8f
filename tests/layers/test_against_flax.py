"""With copied weights, outputs and gradients agree with Flax Linen's or JAX's counterparts."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdl
from jaxdl import layers as L
from tests.helpers import assert_close, normal, out_and_gradients
from tests.layers.catalog import TIME_MASK, floor_for

VECTORS, SEQUENCES, IMAGES = normal(4, 6), normal(4, 5, 4), normal(2, 7, 6, 4)
LENGTHS = TIME_MASK.sum(1)


def linen(module, convert=lambda p: p, **kwargs):
    return lambda p, x: module.apply({"params": convert(p)}, x, **kwargs)


def gates(p, names):
    kernels, recurrent, biases = (
        dict(zip(names, jnp.split(p[part], len(names), -1), strict=True))
        for part in ("kernel", "recurrent_kernel", "bias")
    )
    return kernels, recurrent, biases


def lstm(p):
    kernels, recurrent, biases = gates(p, "ifgo")
    cell = {f"i{g}": {"kernel": kernels[g]} for g in kernels}
    return {"cell": cell | {f"h{g}": {"kernel": recurrent[g], "bias": biases[g]} for g in kernels}}


def gru(p):
    kernels, recurrent, biases = gates(p, "rzn")
    cell = {f"i{g}": {"kernel": kernels[g], "bias": biases[g]} for g in kernels}
    cell |= {f"h{g}": {"kernel": recurrent[g]} for g in kernels}
    cell["hn"]["bias"] = p["recurrent_bias"]
    return {"cell": cell}


def simple(p):
    inputs = {"kernel": p["kernel"], "bias": p["bias"]}
    return {"cell": {"i": inputs, "h": {"kernel": p["recurrent_kernel"]}}}


def attention(p):
    split = {
        name: {"kernel": p[name]["kernel"].reshape(4, 2, 2), "bias": p[name]["bias"].reshape(2, 2)}
        for name in ("query", "key", "value")
    }
    return split | {"out": {**p["out"], "kernel": p["out"]["kernel"].reshape(2, 2, 4)}}


def transposed(p):
    return {**p, "kernel": p["kernel"].swapaxes(2, 3)}


def separable(p, x):
    depthwise = nn.Conv(8, (3, 3), 2, feature_group_count=4, use_bias=False)
    x = depthwise.apply({"params": {"kernel": p["depthwise_kernel"]}}, x)
    return nn.Conv(5, (1, 1)).apply({"params": {"kernel": p["kernel"], "bias": p["bias"]}}, x)


def batch_norm(**kwargs):
    def apply(p, x):
        stats = {"mean": np.zeros(4), "var": np.ones(4)}
        module = nn.BatchNorm(use_running_average=False)
        return module.apply({"params": p, "batch_stats": stats}, x, mutable=True, **kwargs)[0]

    return apply


def bidirectional(p, x):
    module = nn.Bidirectional(nn.RNN(nn.LSTMCell(3)), nn.RNN(nn.LSTMCell(3)))
    params = {"forward_rnn": lstm(p["forward"]), "backward_rnn": lstm(p["backward"])}
    return module.apply({"params": params}, x, seq_lengths=LENGTHS)


KEYS = TIME_MASK[:, None, None, :]
UNMASKED = [
    (L.Dense(3, activation="relu"), VECTORS, lambda p, x: nn.relu(linen(nn.Dense(3))(p, x))),
    (L.Output(3, use_bias=False), VECTORS, linen(nn.Dense(3, use_bias=False))),
    (L.AutoEncoder(3), VECTORS, lambda p, x: nn.sigmoid(x @ p["kernel"] + p["bias"][None])),
    (
        L.Conv2D(6, (3, 2), stride=2, groups=2),
        IMAGES,
        linen(nn.Conv(6, (3, 2), 2, feature_group_count=2)),
    ),
    (
        L.Conv2D(3, 2, dilation=2, padding="VALID"),
        IMAGES,
        linen(nn.Conv(3, (2, 2), padding="VALID", kernel_dilation=2)),
    ),
    (L.DepthwiseConv2D(3, multiplier=2), IMAGES, linen(nn.Conv(8, (3, 3), feature_group_count=4))),
    (L.SeparableConv2D(5, 3, stride=2, multiplier=2), IMAGES, separable),
    *[
        (
            L.Conv2DTranspose(3, size, stride=stride, padding=padding),
            IMAGES,
            linen(nn.ConvTranspose(3, size, stride, padding, transpose_kernel=True), transposed),
        )
        for size, stride in [((3, 4), (2, 2)), ((1, 2), (3, 1))]
        for padding in ("SAME", "VALID")
    ],
    (L.Conv1D(3, 4), SEQUENCES, linen(nn.Conv(3, (4,)))),
    (L.Conv1D(3, 3, stride=2), SEQUENCES, linen(nn.Conv(3, (3,), 2, 1))),
    (
        L.Conv1D(3, 2, padding="CAUSAL", dilation=2),
        SEQUENCES,
        linen(nn.Conv(3, (2,), padding="CAUSAL", kernel_dilation=2)),
    ),
    (
        L.MaxPool2D(3, stride=2, padding="SAME"),
        IMAGES,
        lambda p, x: nn.max_pool(x, (3, 3), (2, 2), "SAME"),
    ),
    (L.AvgPool2D(2, padding="SAME"), IMAGES, lambda p, x: nn.avg_pool(x, (2, 2), (2, 2), "SAME")),
    (L.GlobalAvgPool(), IMAGES, lambda p, x: x.mean((1, 2))),
    (L.GlobalMaxPool(), IMAGES, lambda p, x: x.max((1, 2))),
    (L.BatchNorm(), IMAGES, batch_norm()),
    (L.LayerNorm(), IMAGES, linen(nn.LayerNorm(epsilon=1e-5))),
    (L.GroupNorm(2), IMAGES, linen(nn.GroupNorm(2, epsilon=1e-5))),
    (L.PReLU(), VECTORS, lambda p, x: nn.leaky_relu(x, p["slope"][None])),
    (L.Upsampling2D((2, 3)), IMAGES, lambda p, x: jax.image.resize(x, (2, 14, 18, 4), "nearest")),
    (L.ZeroPadding2D((1, 2)), IMAGES, lambda p, x: jnp.pad(x, ((0, 0), (1, 1), (2, 2), (0, 0)))),
    (L.Cropping2D(((1, 2), (0, 1))), IMAGES, lambda p, x: x[:, 1:-2, :-1]),
    (
        L.PositionEmbedding(8),
        SEQUENCES,
        lambda p, x: x + linen(nn.Embed(8, 4))(p, np.arange(5)[None]),
    ),
    (
        L.SelfAttention(2, causal=True),
        SEQUENCES,
        linen(nn.MultiHeadAttention(2), attention, mask=np.tri(5)[None, None]),
    ),
]
MASKED = [
    (L.SimpleRNN(3), linen(nn.RNN(nn.SimpleCell(3)), simple, seq_lengths=LENGTHS)),
    (L.LSTM(3), linen(nn.RNN(nn.LSTMCell(3)), lstm, seq_lengths=LENGTHS)),
    (L.GRU(3), linen(nn.RNN(nn.GRUCell(3)), gru, seq_lengths=LENGTHS)),
    (L.Bidirectional(L.LSTM(3)), bidirectional),
    (L.SelfAttention(2), linen(nn.MultiHeadAttention(2), attention, mask=KEYS)),
    (L.BatchNorm(), batch_norm(mask=TIME_MASK[..., None])),
]


def name_of(value):
    return type(value).__name__ if isinstance(value, L.Layer) else ""


def compare(layer, x, counterpart, mask=None):
    net = jaxdl.Graph(["x"], {"it": (layer, "x")}, ["it"])
    params, state = net.init(jax.random.key(0), x)
    params = jax.tree.map(lambda a: np.asarray(a) + 0.2 * normal(*a.shape), params).get("it", {})
    keep = 1 if mask is None else mask[..., None]

    def ours(p, x):
        return keep * net.apply({"it": p}, state, x, train=True, masks=mask)[0]

    with jax.numpy_rank_promotion("allow"):
        expected = out_and_gradients(lambda p, x: keep * counterpart(p, x), params, x)
    assert_close(out_and_gradients(ours, params, x), expected, floor=floor_for(layer))


@pytest.mark.parametrize(("layer", "x", "counterpart"), UNMASKED, ids=name_of)
def test_without_a_mask(layer, x, counterpart):
    compare(layer, x, counterpart)


@pytest.mark.parametrize(("layer", "counterpart"), MASKED, ids=name_of)
def test_with_a_mask(layer, counterpart):
    compare(layer, SEQUENCES, counterpart, TIME_MASK)


def test_embedding():
    ids, params = np.array([[1, 4, 1], [0, 1, 2]]), {"embedding": normal(5, 3)}
    net = jaxdl.Sequential([L.Embedding(5, 3, name="it")])
    assert_close(
        out_and_gradients(lambda p: net.apply({"it": p}, {}, ids)[0], params),
        out_and_gradients(lambda p: linen(nn.Embed(5, 3))(p, ids), params),
    )
