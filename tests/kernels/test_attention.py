"""Attention against its formula, PyTorch and Flax, in blocks of a few scores."""

import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from hypothesis import example, given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdl import kernels as K
from jaxdl._util import meshes
from jaxdl.gradcheck import assert_gradients
from jaxdl.kernels.sdpa import blocked, cudnn, pattern, whole
from tests.helpers import assert_close, normal, out_and_gradients, sweep

SUITS_WHOLE = whole.suits


@pytest.fixture(scope="module", autouse=True)
def small_tiles():
    """Up to 2 rows, 2 key heads, 3 queries and 4 keys a block, unless the sequence is long."""
    real = blocked.cpu_tile

    def tile(options, x):
        sizes = len(x.q), x.k.shape[2], x.q.shape[1], x.k.shape[1]
        small = blocked.Tile(*map(min, sizes, (2, 2, 3, 4)), real(options, x).dtype, sizes[2] > 5)
        return real(options, x) if sizes[3] > 100 else small

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocked, "cpu_tile", tile)
        patch.setattr(whole, "suits", lambda x: False)
        jax.clear_caches()
        yield


def attention_whole(*args, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(whole, "suits", SUITS_WHOLE)
        return K.attention(*args, **options)


def operands(batch=2, queries=7, keys=7, heads=4, key_heads=2, size=3, dtype=np.float64):
    shapes = (queries, heads), (keys, key_heads), (keys, key_heads)
    return [normal(batch, *s, size, seed=n, dtype=dtype) for n, s in enumerate(shapes)]


def lengths_mask(keys, *lengths):
    return np.arange(keys)[None] < np.array(lengths)[:, None]


def formula(q, k, v, mask=None, causal=False, window=None, scale=None):
    (batch, queries, heads, size), keys = q.shape, k.shape[1]
    allowed = np.ones((batch, heads, queries, keys), bool)
    for i, j in np.ndindex(queries, keys):
        own = keys - queries + i
        allowed[..., i, j] = not (causal and j > own) and abs(own - j) < (window or np.inf)
    if mask is not None:
        allowed &= mask if mask.ndim == 4 else mask[:, None, None]
    k, v = (jnp.repeat(array, heads // k.shape[2], 2) for array in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * (scale or size**-0.5)
    weights = jax.nn.softmax(jnp.where(allowed, scores, -1e30)) * allowed
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


@st.composite
def cases(draw):
    batch, queries, keys, key_heads = (draw(st.integers(1, most)) for most in (3, 10, 10, 3))
    heads = key_heads * draw(st.integers(1, 2))
    broadcast = st.tuples(*(st.sampled_from([n, 1]) for n in (batch, heads, queries, keys)))
    mask = draw(st.sampled_from([None, (batch, keys)]) | broadcast)
    options = {"causal": draw(st.booleans()), "window": draw(st.none() | st.integers(1, 6))}
    return (batch, queries, keys, heads, key_heads), mask, options


@sweep(18)
@given(cases())
@example(((3, 7, 10, 6, 3), (3, 6, 7, 10), {"causal": True, "window": 5, "scale": 0.3}))
@example(((2, 10, 5, 2, 2), (2, 5), {"causal": True}))
@example(((3, 1, 9, 4, 2), (3, 9), {}))
@example(((1, 10, 10, 1, 1), None, {"window": 2}))
def test_outputs_and_gradients_are_the_formulas(case):
    sizes, mask, options = case
    options = {**options, "mask": mask and normal(*mask) > -0.5}
    q, k, v = operands(*sizes)
    with jax.enable_x64():
        *found, expected = (
            out_and_gradients(functools.partial(f, **options), q, k, v[..., :2])
            for f in (K.attention, attention_whole, formula)
        )
    assert_close(found, [expected] * 2, 1e-12, floor=1)


@sweep(12)
@given(cases(), st.sampled_from([0.0, 0.3]))
@example(((3, 7, 10, 6, 3), (3, 6, 7, 10), {"causal": True, "window": 2}), 0.3)
@example(((2, 10, 5, 2, 2), (2, 5), {"causal": True, "window": None}), 0.0)
def test_the_strips_of_accelerators_give_what_blocks_do(case, dropout):
    (batch, queries, keys, heads, key_heads), mask, options = case
    options = pattern.Options(**options, scale=0.5, dropout=dropout)
    mask = mask and normal(*mask) > -0.5
    mask = mask[:, None, None] if np.ndim(mask) == 2 else mask
    seeds = np.arange(batch * heads * 2, dtype=np.uint32).reshape(batch, heads, 2)
    x = pattern.Operands(*operands(*case[0], dtype=np.float32), mask, seeds if dropout else None)

    @functools.partial(jax.jit, static_argnums=0)
    def passes(tile, x):
        out, log_total = blocked.forward(options, tile, x)
        return out, blocked.backward(options, tile, x, out, log_total, jnp.cos(x.q))

    strips = blocked.Tile(batch, key_heads, min(queries, 4), keys, x.q.dtype, True, strips=True)
    assert_close(passes(strips, x), passes(blocked.cpu_tile(options, x), x), floor=1)


@pytest.mark.parametrize(
    "attention", [K.attention, attention_whole, functools.partial(K.attention, forward_mode=True)]
)
def test_padding_reaches_nothing_and_an_empty_row_gives_zeros(attention, x64):
    clean, mask = operands(batch=3), lengths_mask(7, 7, 3, 0)
    mask[0, :2] = False
    dirty = [clean[0], *(np.where(mask[..., None, None], a, np.nan) for a in clean[1:])]
    options = {"mask": mask, "causal": True}
    attend = functools.partial(attention, **options)
    found = out_and_gradients(attend, *dirty)
    assert_close(found, out_and_gradients(functools.partial(formula, **options), *clean), 1e-12)
    assert not found[0][2].any()
    assert not found[0][0, :2].any()


def test_large_scores_do_not_overflow():
    q, k, v = operands(dtype=np.float32)
    assert_close(K.attention(1e4 * q, k, v), formula(1e4 * q, k, v))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_only_rounded(dtype):
    half = operands(dtype=dtype)
    found = out_and_gradients(K.attention, *half)
    assert {leaf.dtype for leaf in jax.tree.leaves(found)} == {jnp.dtype(dtype)}
    wide = [array.astype(np.float32) for array in half]
    assert_close(found, out_and_gradients(formula, *wide), 3 * float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
def test_an_empty_axis(empty):
    q, k, v = operands(**{empty: 0}, dtype=np.float32)
    np.testing.assert_array_equal(K.attention(q, k, v, causal=True), np.zeros_like(q))


def test_the_gradient_checker_passes_it_with_dropout():
    options = {"mask": lengths_mask(5, 5, 3), "causal": True, "dropout": 0.3}
    attend = functools.partial(K.attention, **options, keys=jax.random.split(jax.random.key(0)))
    report = assert_gradients(attend, *operands(2, 4, 5, 2, 1, 2, np.float32))
    assert report.unresolved == 0
    assert not report.precision_drops


def kept_weights(keys, steps, forward_mode=False):
    """Equal scores and one-hot values show the weights: (batch, queries, 4 heads, keys)."""
    zeros = np.zeros((len(keys), steps, 4, 1), np.float32)
    v = np.broadcast_to(np.eye(steps, dtype=np.float32)[:, None], (len(keys), steps, 4, steps))
    out = K.attention(zeros, zeros, v, dropout=0.25, keys=keys, forward_mode=forward_mode)
    return np.asarray(out) * steps


def test_dropout_is_fair_and_depends_on_neither_padding_nor_blocks():
    keys = jax.random.split(jax.random.key(1), 3)
    weights = kept_weights(keys, 128)
    kept = weights != 0
    np.testing.assert_allclose(weights[kept], 4 / 3, rtol=1e-5)
    assert kept.mean() == pytest.approx(0.75, abs=0.005)
    for other in (*(np.roll(kept, 1, axis) for axis in range(4)), kept.swapaxes(1, 3)):
        assert abs(np.corrcoef(kept.ravel(), other.ravel())[0, 1]) < 0.02
    for forward_mode in (False, True):
        assert ((kept_weights(keys[1:], 7, forward_mode) != 0) == kept[1:, :7, :, :7]).all()


def gradient_norm(f):
    return lambda *qkv: sum(jnp.square(g).sum() for g in jax.grad(f, (0, 1, 2))(*qkv))


TRANSFORMS = {
    "vmap": lambda f: (
        lambda q, k, v: jax.vmap(jax.grad(f, 1), (0, None, None))(jnp.stack([q, -q]), k, v)
    ),
    "remat": lambda f: jax.grad(jax.checkpoint(f), (0, 1, 2)),
    "grad of grad": lambda f: jax.grad(gradient_norm(f), (0, 1, 2)),
}


def loss_of(attend, **options):
    return lambda *qkv: jnp.sin(attend(*qkv, causal=True, **options)).sum()


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformation(name, x64):
    found, expected = (
        jax.jit(TRANSFORMS[name](loss_of(f, mask=lengths_mask(5, 4))))(*operands(1, 5, 5))
        for f in (K.attention, formula)
    )
    assert_close(found, expected, 1e-11)


def test_forward_mode_and_a_learnt_scale(x64):
    def tangent(attend):
        return jax.jit(lambda *args: jax.jvp(attend, args, args))(*operands(), 0.4)

    found = tangent(lambda q, k, v, s: K.attention(q, k, v, scale=s, forward_mode=True))
    assert_close(found, tangent(lambda q, k, v, s: formula(q * s, k, v, scale=1)), 1e-12)


@pytest.mark.parametrize("how", ["pmap", "shard_map", "explicit mesh", "automatic mesh"])
def test_devices_keep_their_rows_and_heads(how):
    arrays = (*operands(batch=4, dtype=np.float32), lengths_mask(7, 7, 2, 5, 0))
    arrays += (jax.random.split(jax.random.key(0), 4),)
    kind = AxisType.Explicit if how == "explicit mesh" else AxisType.Auto
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
    if how == "pmap":
        found = jax.pmap(noisy_gradients)(*(array[:, None] for array in arrays))
        found = jax.tree.map(lambda array: np.asarray(array)[:, 0], found)
    elif how == "shard_map":
        split = jax.shard_map(noisy_gradients, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
        found = jax.jit(split)(*arrays)
    else:
        rows, by_head = (NamedSharding(mesh, P("data", *rest)) for rest in ((), (None, "model")))
        placed = jax.device_put(arrays, (by_head,) * 3 + (rows,) * 2)
        with jax.set_mesh(mesh), meshes.rows_split_as(rows if kind == AxisType.Auto else None):
            compiled = noisy_gradients.lower(*placed).compile()
        assert not re.search("all-gather|all-reduce|all-to-all", compiled.as_text())
        found = compiled(*placed)
    assert_close(found, noisy_gradients(*arrays))


@jax.jit
def noisy_gradients(q, k, v, mask, keys):
    return jax.grad(loss_of(K.attention, mask=mask, dropout=0.2, keys=keys), (0, 1, 2))(q, k, v)


def shapes(queries, keys, heads=4, key_heads=4, dtype=jnp.float32):
    sizes = (queries, heads), (keys, key_heads), (keys, key_heads)
    return [jax.ShapeDtypeStruct((2, *size, 32), dtype) for size in sizes]


def test_memory_is_linear_and_the_program_does_not_grow():
    gradients = jax.jit(jax.grad(loss_of(K.attention), (0, 1, 2)))
    short, long = (gradients.lower(*shapes(steps, steps)) for steps in (2048, 16384))
    assert long.as_text().count("\n") < 1.1 * short.as_text().count("\n")
    queries = 2 * 16384 * 4 * 32 * 4  # in bytes; the scores would take 512 times as many
    assert long.compile().memory_analysis().temp_size_in_bytes < 10 * queries


@pytest.mark.parametrize(
    ("options", "blocks"),
    [({}, 64), ({"causal": True}, 36), ({"causal": True, "window": 1025}, 21)],
)
def test_blocks_that_nobody_sees_are_skipped(options, blocks):
    jaxpr = jax.make_jaxpr(functools.partial(K.attention, **options))(*shapes(4096, 4096))
    assert f"length={blocks}\n" in str(jaxpr)


def test_decoding_does_not_copy_the_cache():
    decode = jax.jit(lambda q, k, v, mask: K.attention(q, k, v, mask=mask))
    compiled = decode.lower(*shapes(1, 8192, heads=8), np.ones((2, 8192), bool)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < (2 * 8192 * 4 * 32 * 4) / 8


@pytest.mark.parametrize(
    ("attention", "algorithm"), [(K.attention, "blocked"), (attention_whole, "whole")]
)
def test_explain_lists_both_passes(attention, algorithm):
    calls = K.explain(jax.grad(loss_of(attention)), *shapes(5, 9))
    products = 2 * (2 * 4 * 5 * 9 * 32)
    assert [(call.op, call.algorithm, call.flops) for call in calls] == [
        ("attention", algorithm, 2 * products),
        ("attention_backward", algorithm, 4 * products),
    ]


@pytest.fixture
def hopper(monkeypatch):
    """Enough of a GPU to lower for it."""
    versions = types.SimpleNamespace(cudnn_get_version=lambda: 91000)
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.cuda_versions", versions)
    monkeypatch.setattr(cudnn, "compute_capability", lambda: 9.0)


@pytest.mark.parametrize(
    ("arrays", "options", "fused"),
    [
        (shapes(8, 8, key_heads=2, dtype=jnp.bfloat16), {"window": 3}, True),
        (shapes(8, 8, dtype=jnp.float16), {"mask": lengths_mask(8, 8, 3)}, True),
        (shapes(4, 8, dtype=jnp.bfloat16), {}, False),
        (shapes(8, 8), {}, False),
    ],
)
def test_half_precision_lowers_to_cudnn_where_it_means_the_same(hopper, arrays, options, fused):
    gradients = jax.jit(jax.grad(loss_of(K.attention, **options), (0, 1, 2)))
    text = gradients.trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("__cudnn$fmha") == 2 * fused  # one forward and one backward
    on_gpu, on_cpu = (K.explain(gradients, *arrays, platform=name) for name in ("gpu", "cpu"))
    assert [call.algorithm for call in on_gpu] == ["cudnn" if fused else "blocked"] * 2
    assert [call.algorithm for call in on_cpu] == ["blocked"] * 2


@pytest.mark.parametrize(
    "options",
    [{"window": 3}, {"mask": lengths_mask(7, 4, 0)}, {"mask": ~lengths_mask(7, 2, 0)}],
    ids=["window", "padded at the end", "padded at the start"],
)
def test_what_cudnn_is_asked_for_means_the_same(options, monkeypatch):
    """JAX's own implementation of the same call stands in for it."""
    stock = jax.nn.dot_product_attention
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *a, implementation, **k: stock(*a, **k)
    )
    monkeypatch.setattr(cudnn, "applies", lambda *_: True)
    monkeypatch.setattr(
        jax.lax, "platform_dependent", lambda *a, default, cuda=None, cpu=None: (cuda or cpu)(*a)
    )
    found, expected = (
        out_and_gradients(loss_of(f, **options), *operands(heads=2, dtype=np.float32))
        for f in (K.attention, formula)
    )
    assert_close(found, expected)


def test_flax_modules_take_it_as_their_attention():
    x = normal(2, 6, 8)
    mask = linen.make_causal_mask(x[..., 0])
    stock = linen.MultiHeadAttention(2)
    variables = jax.jit(stock.init)(jax.random.key(0), x)
    found, expected = (
        jax.jit(module.apply)(variables, x, mask=mask)
        for module in (stock.clone(attention_fn=K.attention), stock)
    )
    assert_close(found, expected)

    def attention_fn(q, k, v, mask, is_causal=False, **_):
        return K.attention(q, k, v, mask=mask, causal=is_causal)

    @jax.jit
    def both():
        modules = (
            nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0), **options)
            for options in ({"attention_fn": attention_fn}, {})
        )
        return [module(x, mask=mask) for module in modules]

    assert_close(*both())


@pytest.mark.slow
def test_against_pytorch_in_blocks_of_the_real_size(x64):
    torch = pytest.importorskip("torch")
    arrays = operands(queries=600, keys=600, size=8)
    out, gradients = out_and_gradients(functools.partial(K.attention, causal=True), *arrays)
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(leaf.transpose(1, 2) for leaf in leaves), is_causal=True, enable_gqa=True
    ).transpose(1, 2)
    expected.backward(torch.tensor(normal(*out.shape, seed=9, dtype=np.float32)).double())
    assert_close(out, expected.detach().numpy(), 1e-12)
    assert_close(list(gradients), [leaf.grad.numpy() for leaf in leaves], 1e-12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": np.ones((2, 7, 12))}, r"must be \(batch, time, heads, size\)"),
        ({"v": np.ones((2, 6, 2, 3))}, "k and v in batch, time and heads"),
        ({"q": np.ones((2, 7, 3, 3))}, "the 2 heads of k must divide the 3 of q"),
        ({"mask": np.tri(7, dtype=bool)}, r"pass mask\[None, None\]"),
        ({"mask": np.full((2, 7), -np.inf)}, "not added to the scores"),
        ({"window": 0}, "window must be a positive int"),
        ({"dropout": 1.0}, "below 1"),
        ({"dropout": 0.1}, r"keys=jax.random.split\(key, 2\)"),
    ],
)
def test_mistakes_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        K.attention(**dict(zip("qkv", operands(), strict=True)) | change)
