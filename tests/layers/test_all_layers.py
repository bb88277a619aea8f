import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxdl
from jaxdl import layers as L
from tests.helpers import assert_close
from tests.layers.catalog import CATALOG, ROWS, every_layer

KEY = jax.random.key(1)


def test_every_layer_is_in_the_catalog():
    exported = {getattr(L, name) for name in L.__all__} - {L.Layer, L.Context, L.Result}
    listed = {type(node[0]) for entry in CATALOG for node in entry.net().nodes.values()}
    assert exported == listed


def train_pass(net, params, state, batch, axis_name=None):
    """The output with zeros in masked places, the new state, and the params' gradients."""

    def total(params):
        found = net.forward(params, state, batch, train=True, key=KEY, axis_name=axis_name)
        y, mask = found.outputs, found.masks[net.outputs[0]]
        if mask is not None:
            y = jnp.where(mask.reshape(mask.shape + (1,) * (y.ndim - mask.ndim)), y, 0)
        value = jnp.sin(y.astype(jnp.float32)).sum()
        return value if axis_name is None else jax.lax.psum(value, axis_name), (y, found.state)

    grads, (y, new_state) = jax.grad(total, has_aux=True)(params)
    return y, new_state, grads if axis_name is None else jax.lax.pmean(grads, axis_name)


@functools.cache
def baseline(index):
    entry = CATALOG[index]
    variables = entry.variables()
    return variables, jax.jit(functools.partial(train_pass, entry.net()))(*variables, entry.batch())


def reference(entry):
    return baseline(next(n for n, other in enumerate(CATALOG) if other is entry))


@every_layer
def test_padding_full_of_junk_changes_nothing(entry):
    variables, expected = reference(entry)
    batch = entry.batch()

    def padded(x, mask):
        junk = np.nan if x.dtype.kind == "f" else 10**6
        more = [(0, 2), (0, 0 if mask is None or entry.fixed_length else 3)]
        x = np.pad(x, (more + [(0, 0)] * x.ndim)[: x.ndim], constant_values=junk)
        if mask is not None:
            mask = np.pad(mask, more)
            x[~mask] = junk
            mask[ROWS:] = True  # only the row mask excludes these
        return x, mask

    features, masks = zip(*map(padded, batch.features, batch.feature_masks), strict=True)
    spoilt = jaxdl.MultiDataSet(features, feature_masks=masks, row_mask=np.arange(ROWS + 2) < ROWS)
    y, *rest = jax.jit(functools.partial(train_pass, entry.net()))(*variables, spoilt)
    real = tuple(slice(size) for size in expected[0].shape)
    assert_close((y[real], *rest), expected)
    assert np.count_nonzero(y) == np.count_nonzero(y[real])


@every_layer
def test_vmap_as_devices_gives_the_same(entry):
    variables, expected = reference(entry)
    halves = jax.tree.map(lambda a: a.reshape(2, ROWS // 2, *a.shape[1:]), entry.batch())
    on_half = functools.partial(train_pass, entry.net(), *variables, axis_name="halves")
    y, *rest = jax.jit(jax.vmap(on_half, axis_name="halves"))(halves)
    assert_close((y.reshape(ROWS, *y.shape[2:]), *jax.tree.map(lambda a: a[1], rest)), expected)


@every_layer
def test_bfloat16(entry):
    variables, expected = reference(entry)
    net = entry.net(compute_dtype=jnp.bfloat16)
    y, *rest = jax.jit(functools.partial(train_pass, net))(*variables, entry.batch())
    assert y.dtype == jnp.bfloat16
    assert {leaf.dtype for leaf in jax.tree.leaves(rest)} <= {np.dtype("float32")}
    assert_close((y, *rest), expected, 0.08)


@every_layer
def test_forward_mode_can_be_traced(entry):
    (params, state), _ = reference(entry)
    batch = entry.batch()

    def output(params, floats):
        features = [f if f is not None else x for f, x in zip(floats, batch.features, strict=True)]
        options = {"train": True, "key": KEY, "masks": batch.feature_masks, "forward_mode": True}
        return entry.net().apply(params, state, features, **options)[0]

    args = params, [x if x.dtype.kind == "f" else None for x in batch.features]
    primal, tangent = jax.jit(lambda *args: jax.jvp(output, args, args)).lower(*args).out_info
    assert primal.shape == tangent.shape
