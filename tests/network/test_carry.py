"""Pieces of a sequence, with a carry between them, against the whole."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdl
from jaxdl import layers as L
from tests.helpers import assert_close, normal
from tests.layers.full_catalog import CATALOG

KEY = jax.random.key(0)
ROWS, STEPS = 3, 12
X = normal(ROWS, STEPS, 4)


@dataclasses.dataclass(frozen=True)
class RunningSum(L.Layer):
    def init_carry(self, max_length, x):
        return {"total": jnp.zeros((x.shape[0], 1, x.shape[2]), x.dtype)}

    def apply(self, params, state, ctx, x):
        y = x.cumsum(1) + (ctx.carry["total"] if ctx.carry else 0)
        return L.Result(y, carry={"total": y[:, -1:]})


BLOCK = jaxdl.Sequential([L.RMSNorm(), L.SelfAttention(2, causal=True, kv_heads=1, rope=20)])
MIXED = jaxdl.Graph(
    ["ids", "source", "start"],
    {
        "table": (L.Embedding(7, 4), "ids"),
        "places": (L.PositionEmbedding(STEPS), "table"),
        "conv": (L.Conv1D(4, 2, dilation=2, padding="CAUSAL"), "places"),
        "norm": (L.BatchNorm(), "conv"),
        "block": (BLOCK, "norm"),
        "again": (L.Shared("block"), "places"),
        "both": (L.ElementWise("add"), "block", "again", "places"),
        "near": (L.SelfAttention(2, causal=True, window=3, rope=[0.5]), "both"),
        "encoder": (L.SelfAttention(1), "source"),
        "cross": (L.CrossAttention(2), "both", "encoder"),
        "lstm": (L.LSTM(4), "near", "start"),
        "gru": (L.GRU(4), "cross"),
        "sum": (RunningSum(), "gru"),
        "all": (L.ElementWise("add"), "both", "near", "cross", "lstm", "sum"),
        "head": (L.Output(7, tied_to="table"), "all"),
    },
    ["head"],
    remat="block",
)
WHOLE = {"source": normal(ROWS, 5, 3), "start": normal(ROWS, 4)}
WHOLE_MASKS = {"source": np.arange(5) < np.array([[5], [2], [0]])}
IDS = np.random.default_rng(0).integers(0, 7, (ROWS, STEPS))


def variables_of(net, inputs):
    params, state = jax.eval_shape(net.init, KEY, inputs)
    params = jax.tree.map(lambda a: 0.5 * normal(*a.shape, seed=a.size), params)
    return params, jax.tree.map(lambda a: 1 + abs(normal(*a.shape)), state)


@functools.cache
def mixed():
    variables = variables_of(MIXED, {"ids": IDS, **WHOLE})
    return [functools.partial(jax.jit(f), *variables) for f in (MIXED.apply, MIXED.step)]


@pytest.mark.slow
@settings(max_examples=30)
@given(
    st.lists(st.sampled_from([1, 4]), min_size=STEPS, max_size=STEPS),
    st.lists(st.booleans(), min_size=ROWS * STEPS, max_size=ROWS * STEPS),
)
def test_any_split_with_any_masks_equals_the_whole(lengths, hidden):
    (apply, step), mask = mixed(), ~np.reshape(hidden, (ROWS, STEPS))
    ids = np.where(mask, IDS, 99)
    expected = apply({"ids": ids, **WHOLE}, masks={"ids": mask, **WHOLE_MASKS})[0]
    carry, parts, at = MIXED.init_carry({"ids": ids, **WHOLE}), [], 0
    for length in [4, *lengths]:
        if at + length <= STEPS:
            part, first = np.s_[:, at : at + length], at == 0
            inputs, masks = {"ids": ids[part]}, {"ids": mask[part]}
            y, carry = step(
                carry, inputs | WHOLE if first else inputs, masks | WHOLE_MASKS if first else masks
            )
            parts.append(y)
            at += length
    assert_close(np.concatenate(parts, axis=1)[mask], np.asarray(expected)[mask], floor=1)


def test_an_initial_state_that_comes_again_does_not_start_again():
    net = jaxdl.Graph(["x", "start"], {"it": (L.GRU(4), "x", "start")}, ["it"])
    inputs, step = [X, WHOLE["start"]], jax.jit(net.step)
    variables, carry = variables_of(net, inputs), net.init_carry(inputs)
    for part in np.split(X, 2, axis=1):
        y, carry = step(*variables, carry, [part, WHOLE["start"]])
    assert_close(y, np.asarray(jax.jit(net.apply)(*variables, inputs)[0])[:, 6:])


def test_a_window_runs_on_for_ever_with_rows_at_their_own_pace():
    net = jaxdl.Sequential([L.SelfAttention(2, causal=True, window=2, rope=9)])
    variables, step, carry = variables_of(net, X), jax.jit(net.step), net.init_carry(X)
    expected, at = np.asarray(jax.jit(net.apply)(*variables, X)[0]), np.zeros((ROWS, 1), int)
    assert carry["self_attention_0"]["key"].shape == (ROWS, 2, 2, 2)
    for counts in np.array([[3, 1, 0], [2, 0, 3], [3, 3, 1], [1, 2, 3]])[..., None]:
        where, mask = (np.arange(ROWS)[:, None], at + np.arange(3)), np.arange(3) < counts
        y, carry = step(*variables, carry, X[where], mask)
        assert_close(np.asarray(y)[mask], expected[where][mask])
        at += counts


def test_an_lstms_cell_goes_in_and_comes_out():
    net = jaxdl.Sequential([L.LSTM(2, name="it")])
    params, state = variables_of(net, X)
    hidden, cell, p = normal(ROWS, 2), normal(ROWS, 2, seed=1), params["it"]
    i, f, g, o = np.split(X[:, 0] @ p["kernel"] + hidden @ p["recurrent_kernel"] + p["bias"], 4, 1)
    new = cell / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
    _, carry = jax.jit(net.step)(params, state, {"it": {"hidden": hidden, "cell": cell}}, X[:, :1])
    assert_close(carry, {"it": {"cell": new, "hidden": np.tanh(new) / (1 + np.exp(-o))}})


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (L.SelfAttention(1, causal=True, name="it"), "overruns its cache of 3"),
        (L.PositionEmbedding(3, name="it"), "has more steps than its max_length=3"),
    ],
)
def test_overrunning_raises_or_gives_nan(layer, message):
    net, x, mask = jaxdl.Sequential([layer]), X[:2, :2], np.array([[1, 0], [1, 1]], bool)
    variables, step = variables_of(net, x), jax.jit(net.step)
    _, carry = step(*variables, net.init_carry(x, 3), x, mask)
    y, _ = step(*variables, carry, x, mask)
    assert np.isnan(y).any(-1).tolist() == [[False, False], [False, True]]
    with pytest.raises(ValueError, match=f"'it'.*row 1 {message}"):
        net.step(*variables, carry, x, mask)


def sinusoids(x):
    return x + np.sin(np.arange(x.shape[1], dtype=np.float32))[None, :, None]


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (L.Bidirectional(L.GRU(2)), "backward copy"),
        (L.LSTM(2, reverse=True), "reverse=True"),
        (L.LSTM(2, return_sequences=False), "return_sequences=True"),
        (L.SelfAttention(2), "causal=True"),
        (L.SelfAttention(2, causal=True), "Pass max_length="),
        (L.Conv1D(2, 3), "padding='CAUSAL'"),
        (L.GlobalAvgPool(), "does not keep the time axis"),
        (L.GroupNorm(2), "mixes time steps"),
        (L.Flax(nn.Conv(2, 2, padding="CAUSAL")), "mixes time steps.*init_carry"),
        (L.Flax(nn.RNN(nn.GRUCell(2))), "mixes time steps"),
        (L.Lambda(lambda x: x.cumsum(1)), "mixes time steps"),
        (L.Lambda(lambda x: jax.lax.cond(True, jnp.sort, jnp.flip, x)), "may mix"),
        (L.Lambda(lambda x: x[:, np.arange(x.shape[1]) // 2]), "may mix"),
        (L.Lambda(sinusoids), "position"),
        (L.Lambda(lambda x: x + jnp.arange(x.shape[1])[None, :, None]), "position"),
        (L.Lambda(lambda x: x + jnp.asarray(X)[:, : x.shape[1]]), "position"),
        (L.Lambda(lambda x: x * jnp.ones_like(x).cumsum(1)), "position"),
        (L.Lambda(lambda x: x / x.shape[1]), "length"),
        (L.Lambda(lambda x: x + X), "fails on a piece"),
    ],
)
def test_what_cannot_be_stepped_is_refused_by_name(layer, message):
    with jax.numpy_rank_promotion("allow"), pytest.raises(ValueError, match=f"'it'.*{message}"):
        jaxdl.Graph(["x"], {"it": (layer, "x")}, ["it"]).init_carry(X)


def routed(x):
    best = jnp.take_along_axis(x, jax.lax.top_k(x, 2)[1], axis=-1)
    pairs = jnp.stack([best, x[..., np.array([3, 1])]], axis=-1).sum(-1)
    return jnp.tile(pairs, 2) * jax.nn.one_hot(x.argmax(-1), 4)


def test_layers_that_treat_steps_alone_need_no_carry():
    stepwise = (L.BatchNorm, L.Dense, L.Dropout, L.ElementWise, L.Embedding, L.Flax, L.L2Distance)
    stepwise += (L.Lambda, L.LayerNorm, L.Merge, L.RepeatOverTime, L.Reshape, L.Subset)
    for entry in CATALOG:
        if isinstance(entry.layer, stepwise) and {"sequence", "ids"} & set(entry.kinds):
            assert entry.net().init_carry(entry.batch()) == {}
    others = [L.Lambda(routed), L.PReLU(), L.AutoEncoder(3), L.VariationalAutoencoder(2)]
    assert jaxdl.Sequential([*others, L.Activation("softmax"), L.Loss("mse")]).init_carry(X) == {}


def test_a_series_without_an_axis_of_features():
    net = jaxdl.Sequential([L.Reshape((-1, 1)), L.SimpleRNN(2, name="it")])
    assert net.init_carry(X[..., 0])["it"]["hidden"].shape == (ROWS, 2)


def test_mistakes_in_the_call():
    inputs = {"ids": IDS[:, :4], **WHOLE}
    variables, carry = variables_of(MIXED, inputs), MIXED.init_carry(inputs)
    abstract = functools.partial(jax.eval_shape, MIXED.step, *variables)
    with pytest.raises(ValueError, match="This network's carry holds"):
        abstract({}, inputs)
    with pytest.raises(ValueError, match=r"'places'.*must lead with the 2 rows"):
        abstract(carry, {"ids": IDS[:2]})
    with pytest.raises(ValueError, match="The inputs lack ids"):
        abstract(carry, WHOLE)
    with pytest.raises(ValueError, match="reads no sequence"):
        jaxdl.Sequential([L.Dense(2)]).init_carry(X[:, 0])
    with pytest.raises(ValueError, match=r"'it'.*needs all of 'x'"):
        jaxdl.Graph(["x"], {"it": (L.CrossAttention(1), "x", "x")}, ["it"]).init_carry(X)
    net = jaxdl.Graph(["x", "m"], {"it": (L.CrossAttention(1), "x", "m")}, ["it"])
    y, _ = jax.jit(net.step)(*variables_of(net, [X, X]), net.init_carry([X, X]), {"x": X})
    assert np.isnan(y).all()


def test_a_tied_output_can_be_stepped_with_any_number_of_rows():
    net = jaxdl.Sequential([L.Embedding(5, 2, name="table"), L.Output(5, tied_to="table")])
    for rows in (1, 10, 100):
        assert net.init_carry(np.zeros((rows, 1), np.int32)) == {}
