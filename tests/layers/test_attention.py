"""Attention's options against NumPy, one query at a time; RMSNorm; tied outputs."""

import dataclasses

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import jaxdl
from jaxdl import layers as L
from jaxdl.network import config
from tests.helpers import assert_close, assert_identical, normal

KEY = jax.random.key(0)
# Padding on the right, on the left, and in between.
MASK = np.array([[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1], [1, 0, 1, 0, 1, 1]], bool)


def by_hand(layer, params, x, memory):
    """For one row with no padding. Rotary pairs are complex numbers."""

    def dense(name, a):
        return a @ params[name]["kernel"] + params[name].get("bias", 0)

    size, rope = layer.head_size, getattr(layer, "rope", None)
    q, k, v = (
        dense(name, a).reshape(len(a), -1, size)
        for name, a in (("query", x), ("key", memory), ("value", memory))
    )
    if rope:
        rates = np.array(rope) if np.ndim(rope) else rope ** (-np.arange(size // 2) * 2 / size)
        n, turn = len(rates), np.exp(1j * np.arange(len(x))[:, None, None] * rates)
        for a in (q, k):
            turned = (a[..., :n] + 1j * a[..., n : 2 * n]) * turn
            a[..., :n], a[..., n : 2 * n] = turned.real, turned.imag
    out = np.zeros_like(q)
    for t, head in np.ndindex(q.shape[:2]):
        back = t - np.arange(len(memory))
        seen = abs(back) < (getattr(layer, "window", None) or 99)
        seen &= back >= (0 if getattr(layer, "causal", False) else -99)
        own = head * k.shape[1] // layer.heads
        weights = np.exp(k[seen, own] @ q[t, head] * (layer.scale or size**-0.5))
        out[t, head] = weights @ v[seen, own] / weights.sum()
    return dense("out", out.reshape(len(x), -1))


def alone(layer, *xs):
    names = [f"x{n}" for n in range(len(xs))]
    net = jaxdl.Graph(names, {"it": (layer, *names)}, ["it"])
    shapes = jax.eval_shape(net.init, KEY, xs)[0]
    return net, jax.tree.map(lambda a: 0.4 * normal(*a.shape, seed=a.size), shapes)


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True, "kv_heads": 2, "rope": 50, "use_bias": False},
        {"causal": True, "window": 2, "rope": [0.7], "scale": 1.0, "units": 2},
        {"window": 2, "kv_heads": 1, "dropout": 0.5},
    ],
    ids=str,
)
def test_self_attention_wherever_the_padding_is(options):
    layer, x = L.SelfAttention(4, head_size=4, **options), normal(3, 6, 5)
    net, params = alone(layer, x)
    found = np.asarray(jax.jit(net.apply)(params, {}, x, masks=MASK)[0])
    for row, real in enumerate(MASK):
        assert_close(found[row, real], by_hand(layer, params["it"], x[row, real], x[row, real]))
    assert not found[~MASK].any()


def test_cross_attention_has_the_mask_of_its_first_input(tmp_path):
    layer, xs = L.CrossAttention(2, head_size=3, kv_heads=1), [normal(3, 2, 5), normal(3, 6, 7)]
    net, params = alone(layer, *xs)
    own = MASK[:, 1:3]
    found = jax.jit(net.forward)(params, {}, xs, masks=[own, MASK])
    assert_identical(found.masks["it"], own)
    for row, y in enumerate(np.asarray(found.outputs)):
        expected = by_hand(layer, params["it"], xs[0][row, own[row]], xs[1][row, MASK[row]])
        assert_close(y[own[row]], expected)
    jaxdl.save(tmp_path / "model", net, params, {})
    assert jaxdl.load(tmp_path / "model").net == net


def test_dropout_changes_training_and_keeps_the_mean():
    x = np.repeat(normal(1, 6, 4), 2000, axis=0)
    net, params = alone(L.SelfAttention(2, dropout=0.3), x)
    noisy, plain = jax.jit(
        lambda: [net.apply(params, {}, x, train=train, key=KEY)[0] for train in (True, False)]
    )()
    assert np.std(np.asarray(noisy), axis=0).min() > 0.01
    assert_close(np.mean(np.asarray(noisy), axis=0), np.asarray(plain)[0], 0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_heads": 3}, "kv_heads=3 must divide heads=4"),
        ({"window": 0}, "window must be a positive int"),
        ({"dropout": 1}, "dropout is the share dropped"),
        ({"rope": True}, "rope must be a positive base"),
        ({"rope": -1}, "rope must be a positive base"),
        ({"rope": 100, "head_size": 3}, "'it'.*pairs of features, but a head has 3"),
        ({"rope": [1, 2], "head_size": 2}, "1 to 1 frequencies, but rope has 2"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        alone(L.SelfAttention(4, **options), normal(1, 2, 8))


def test_an_option_that_a_checkpoint_predates_must_be_at_its_default():
    def described(**options):
        return config.describe(jaxdl.Sequential([L.SelfAttention(2, name="it", **options)]))

    old = described()
    for added in ("kv_heads", "scale", "dropout", "use_bias", "window", "rope"):
        del old["nodes"]["it"]["layer"]["options"][added]
    assert config.differences(old, described()) == []
    assert config.differences(old, described(rope=100)) == ["it rope was None and is now 100"]


def test_rms_norm_is_flaxs():
    x = normal(3, 5) + 1
    net, params = alone(L.RMSNorm(epsilon=0.1), x)
    expected = jax.jit(nn.RMSNorm(epsilon=0.1).apply)({"params": params["it"]}, x)
    assert_close(jax.jit(net.apply)(params, {}, x)[0], expected)


IDS = np.arange(12).reshape(4, 3) % 5
TRUNK = jaxdl.Sequential([L.Embedding(5, 4, name="table"), L.Dense(4, name="mix")], name="trunk")
HEAD = L.Output(5, tied_to="trunk/table", use_bias=False, name="head")
TIED = jaxdl.Sequential([TRUNK, HEAD])


def test_a_tied_table_is_held_once_and_gets_both_gradients(tmp_path):
    params, state = TIED.init(KEY, IDS)
    assert list(params) == ["trunk"]

    def plain(params):
        table, mix = params["trunk"]["table"]["embedding"], params["trunk"]["mix"]
        logits = (table[IDS] @ mix["kernel"] + mix["bias"][None, None]) @ table.T
        return optax.softmax_cross_entropy_with_integer_labels(logits, IDS[::-1]).mean()

    found = jax.jit(jax.value_and_grad(lambda p: TIED.loss(p, state, (IDS, IDS[::-1]))[0]))(params)
    assert_close(found, jax.jit(jax.value_and_grad(plain))(params))
    summary = TIED.summary(IDS)
    assert (summary.total_params, summary.nodes[-1].shares) == (40, "trunk/table")
    jaxdl.save(tmp_path / "model", TIED, params, state)
    assert jaxdl.load(tmp_path / "model").net == TIED


@pytest.mark.parametrize("glob", ["head", "trunk/table"])
def test_freezing_either_end_freezes_the_table(glob):
    net = jaxdl.Sequential([TIED.freeze(glob)])
    params, state = net.init(KEY, IDS)
    grads = jax.jit(jax.grad(lambda p: net.loss(p, state, (IDS, IDS))[0]))(params)
    trunk = jax.device_get(grads)["sequential_0"]["trunk"]
    assert not trunk["table"]["embedding"].any()
    assert trunk["mix"]["kernel"].any()
    assert "trunk/table" in TIED.freeze(glob).cut("trunk").frozen_paths


def test_ties_follow_sharing_and_need_no_order():
    nodes = {
        "head": (L.Output(5, tied_to="again/table"), "x"),
        "first": (TRUNK, "a"),
        "again": (L.Shared("first"), "a"),
    }
    net = jaxdl.Graph(["x", "a"], nodes, ["head", "first", "again"])
    inputs = [normal(4, 4), IDS]
    params, state = net.init(KEY, inputs)
    table = np.asarray(params["first"]["table"]["embedding"])
    assert_close(jax.jit(net.apply)(params, state, inputs)[0]["head"], inputs[0] @ table.T)
    with pytest.raises(ValueError, match="'head' is tied to 'again/table', which this cut"):
        net.cut("head")


@pytest.mark.parametrize(
    ("first", "changes", "message"),
    [
        (TRUNK, {"tied_to": "table"}, "not a layer of the same network.*trunk/table"),
        (TRUNK, {"tied_to": "trunk/mix"}, "which is a Dense"),
        (TRUNK, {"units": 6}, "has 5 rows"),
        (TRUNK, {"l2": 0.1}, "no kernel of its own"),
        (TRUNK.extend(L.Dense(3)), {}, "'head'.*takes 4 features"),
        (L.Embedding(5, 4, sparse=True), {"tied_to": "embedding_0"}, "a sparse table"),
    ],
)
def test_bad_ties(first, changes, message):
    with pytest.raises(ValueError, match=message):
        jaxdl.Sequential([first, dataclasses.replace(HEAD, **changes)]).summary(IDS)
