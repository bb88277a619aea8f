"""Each layer's ONNX form gives what `predict` gives, at other sizes than it was traced with."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdl
from jaxdl import kernels
from jaxdl import layers as L
from jaxdl.layers.activations import ACTIVATIONS
from tests.helpers import assert_close, normal
from tests.layers.catalog import SHAPES, STEPS, entry
from tests.layers.full_catalog import every_layer
from tests.storage.onnx.running import (
    assert_predicts,
    operators,
    ragged_mask,
    random_variables,
    run,
    session,
)

ROWS = 7
TIMED = ("sequence", "ids")


def other_batch(case, masked):
    """More rows and more steps, and junk where it is masked."""
    steps = STEPS if case.fixed_length else STEPS + 3
    inputs, masks = [], []
    for n, kind in enumerate(case.kinds):
        lead = (ROWS, steps) if kind in TIMED else (ROWS,)
        if kind in ("id", "ids"):
            x = np.random.default_rng(n).integers(0, 6, lead)
        else:
            x = normal(*lead, *SHAPES[kind][len(lead) - 1 :], seed=n)
        masks.append(ragged_mask(ROWS, steps) if masked and kind in TIMED else None)
        if masks[-1] is not None:
            x[~masks[-1]] = np.nan if x.dtype.kind == "f" else 10**6
        inputs.append(x)
    return inputs, masks


def check(case, folder, masked=True):
    net, sample, file = case.net(), case.batch(), folder / "model.onnx"
    variables = random_variables(net, sample)
    masks = sample.feature_masks if masked else None
    jaxdl.export_onnx(file, net, *variables, sample.features, masks=masks)
    assert_predicts(session(file), net, variables, *other_batch(case, masked))
    return operators(file)


@pytest.mark.slow
@every_layer
def test_the_catalog(entry, tmp_path):
    found, name = check(entry, tmp_path), type(entry.layer).__name__
    if "Conv" in name:
        assert ("ConvTranspose" if "Transpose" in name else "Conv") in found
    if name.startswith(("MaxPool", "AvgPool")):
        assert ("MaxPool" if "Max" in name else "AveragePool") in found


@pytest.mark.slow
@every_layer
def test_the_catalog_without_masks(entry, tmp_path):
    if set(entry.kinds) & set(TIMED):
        check(entry, tmp_path, masked=False)


def then(first, kind, *layers, **options):
    names = ["it", *(f"next_{n}" for n in range(len(layers)))]
    others = {names[n + 1]: (layer, names[n]) for n, layer in enumerate(layers)}
    return entry(first, kind, output=names[-1], **others, **options)


class Cnn(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(nn.relu(nn.Conv(4, (3, 3), padding="CIRCULAR")(x)), (2, 2), padding="SAME")
        x = nn.ConvTranspose(4, (2, 3), strides=(3, 2))(nn.GroupNorm(2)(x))
        return nn.Dense(2)(nn.avg_pool(x, (2, 2), (2, 2)).reshape(len(x), -1))


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, ids):
        x = nn.RNN(nn.OptimizedLSTMCell(4))(nn.Embed(6, 4)(ids))
        mask = nn.make_causal_mask(ids)
        return nn.LayerNorm()(x + nn.MultiHeadDotProductAttention(2)(x, mask=mask))


def grouped_transposed(x):
    w, numbers = normal(2, 3, 1, 4), ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w, (2, 1), ((3, 0), (1, 2)), (2, 3), (2, 1), numbers, 2)


def indexing(x):
    best = x.argmax(1)
    picked = jax.vmap(lambda row, n: lax.dynamic_slice(row, (n,), (2,)))(x, best)
    written = jax.vmap(lambda row, n: row.at[n].set(7.0).at[n + 1].add(1.0))(x, best)
    spread = lax.pad(x, 1.0, ((0, 0, 0), (-1, 2, 1)))
    parts = picked, written, spread, jnp.sort(x), lax.top_k(x, 2)[0], x[:, ::-1], x[:, ::2]
    return jnp.concatenate([*parts, jnp.tile(x, (1, 2)), jnp.stack(jnp.unstack(x, axis=1), 1)], 1)


def arithmetic(x):
    whole, small = (10 * x).astype(jnp.int32), (abs(x) * 50).astype(jnp.uint8)
    parts = [
        whole // 3 / 9,
        whole % 3,
        (whole & 5) ^ 1,
        (small + small * 3) / 255,
        x % 0.7,
        x**-2 > 1,
    ]
    parts += [jnp.round(x), lax.round(x), jnp.cbrt(x), jnp.exp2(x), jnp.isfinite(1 / x), x != 0]
    parts += [1e6 * jnp.log1p(1e-6 * x), 1e6 * jnp.expm1(1e-6 * x), lax.clamp(0.0, x, 1.0)]
    parts += [lax.fori_loop(0, 3, lambda n, y: jnp.sin(y + n), x)]
    parts += [lax.switch(jnp.int32(1), [jnp.sin, jnp.cos, jnp.tan], x)]
    return jnp.concatenate([part.astype(x.dtype) for part in parts], 1)


OTHERS = {
    "text CNN": then(
        L.Embedding(6, 3), "ids", L.Conv1D(3, 3, padding="VALID"), L.MaxPool1D(2), L.GlobalMaxPool()
    ),
    "fused": then(L.Conv2D(3, 2), "image", L.BatchNorm(), L.Activation("relu"), L.MaxPool2D(2)),
    "zeros are pooled": then(L.ZeroPadding2D(1), "image", L.MaxPool2D(2)),
    "zeros are averaged": then(L.ZeroPadding2D(1), "image", L.AvgPool2D(3, padding=1)),
    "dilated": entry(L.Conv1D(2, 3, dilation=2, padding="CAUSAL"), "sequence"),
    "wide stride": entry(L.Conv2DTranspose(2, 2, stride=3, padding="VALID"), "image"),
    "dilated transposed": entry(L.Conv1DTranspose(2, 3, stride=2, dilation=2), "sequence"),
    "nearest": entry(L.Upsampling2D((2, 3)), "image"),
    "bidirectional": entry(L.Bidirectional(L.LSTM(2)), "sequence"),
    "two-sided window": entry(L.SelfAttention(2, window=2, scale=0.3), "sequence"),
    "a mask that a reshape keeps": then(
        L.Dense(10), "sequence", L.Reshape((STEPS, -1)), L.GlobalAvgPool(), fixed_length=True
    ),
    "Flax CNN": entry(L.Flax(Cnn()), "image"),
    "Flax encoder": entry(L.Flax(Encoder()), "ids"),
    "a kernel": entry(L.Lambda(lambda x: kernels.conv2d(x, normal(2, 2, 2, 3))), "image"),
    "a pooling kernel": entry(L.Lambda(lambda x: kernels.max_pool(x, 2)), "image"),
    "grouped transposed": entry(L.Lambda(grouped_transposed), "image"),
    "indexing": entry(L.Lambda(indexing), "vector"),
    "arithmetic": entry(L.Lambda(arithmetic), "vector"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_other_options_and_users_code(name, tmp_path):
    check(OTHERS[name], tmp_path)


@pytest.mark.slow
def test_every_activation(tmp_path):
    nodes = {name: (L.Activation(name), "x") for name in ACTIVATIONS}
    net, x = jaxdl.Graph(["x"], nodes, list(nodes)), 3 * normal(ROWS, 6)
    jaxdl.export_onnx(tmp_path / "m", net, {}, {}, x[:1])
    assert_predicts(session(tmp_path / "m"), net, ({}, {}), x)


@pytest.mark.slow
def test_bfloat16_is_computed_in_float32_and_stored_as_it_is(tmp_path):
    layers = [L.Conv1D(32, 3), L.MaxPool1D(), L.SelfAttention(2), L.GRU(4), L.Output(3)]
    net, x = jaxdl.Sequential(layers, compute_dtype=jnp.bfloat16), 0.1 * normal(ROWS, 6, 4)
    params, state = random_variables(net, x)
    half = jax.tree.map(lambda a: (0.3 * a).astype(jnp.bfloat16), params)
    jaxdl.export_onnx(tmp_path / "half", net, half, state, x[:1])
    jaxdl.export_onnx(tmp_path / "full", net, params, state, x[:1])
    assert (tmp_path / "half").stat().st_size < (tmp_path / "full").stat().st_size - 8000

    model = session(tmp_path / "half")
    assert_predicts(model, net, (half, state), x, tolerance=0.02)
    assert_close(run(model, net, x), jaxdl.predict(jaxdl.Sequential(layers), half, state, x))
