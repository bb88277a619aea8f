import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdl
from jaxdl import layers as L
from tests.helpers import assert_close, normal
from tests.layers.catalog import ROWS, floor_for
from tests.layers.full_catalog import CATALOG, every_layer

KEY = jax.random.key(1)


def test_every_layer_is_in_the_catalog():
    exported = {getattr(L, name) for name in L.__all__} - {L.Layer, L.Context, L.Result}
    listed = {type(node[0]) for entry in CATALOG for node in entry.net().nodes.values()}
    assert exported == listed


def score(net, params, state, batch, axis_name=None, **options):
    """A number to differentiate, and the output with zeros in masked places and the new state."""
    found = net.forward(params, state, batch, train=True, key=KEY, axis_name=axis_name, **options)
    y, mask = found.outputs, found.masks[net.outputs[0]]
    if mask is not None:
        y = jnp.where(mask.reshape(mask.shape + (1,) * (y.ndim - mask.ndim)), y, 0)
    value = jnp.sin(y.astype(jnp.float32)).sum()
    return value if axis_name is None else jax.lax.psum(value, axis_name), (y, found.state)


def train_pass(net, params, state, batch, axis_name=None):
    """The output, the new state and the params' gradients."""
    grads, found = jax.grad(score, 1, has_aux=True)(net, params, state, batch, axis_name)
    return *found, grads if axis_name is None else jax.lax.pmean(grads, axis_name)


def of_params_and_floats(entry, params, state, **options):
    """`score` as a function of the params and of the inputs that are floats, and those."""
    batch = entry.batch()

    def f(params, floats):
        features = [x if f is None else f for f, x in zip(floats, batch.features, strict=True)]
        return score(entry.net(), params, state, features, masks=batch.feature_masks, **options)

    return f, (params, [x if x.dtype.kind == "f" else None for x in batch.features])


@functools.cache
def baseline(index):
    variables = CATALOG[index].variables()
    f, args = of_params_and_floats(CATALOG[index], *variables)
    (grads, input_grads), found = jax.jit(jax.grad(f, (0, 1), has_aux=True))(*args)
    return variables, *jax.device_get(((*found, grads), input_grads))


def reference(entry):
    """Its variables, what `train_pass` should give, and the inputs' gradients."""
    return baseline(next(n for n, other in enumerate(CATALOG) if other is entry))


@every_layer
def test_padding_full_of_junk_changes_nothing(entry):
    variables, expected, _ = reference(entry)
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
    y = np.asarray(y)
    real = tuple(slice(size) for size in expected[0].shape)
    assert_close((y[real], *rest), expected, floor=floor_for(entry.layer))
    assert np.count_nonzero(y) == np.count_nonzero(y[real])


@pytest.mark.slow
@every_layer
def test_vmap_as_devices_gives_the_same(entry):
    variables, expected, _ = reference(entry)
    halves = jax.tree.map(lambda a: a.reshape(2, ROWS // 2, *a.shape[1:]), entry.batch())
    on_half = functools.partial(train_pass, entry.net(), *variables, axis_name="halves")
    y, *rest = jax.device_get(jax.jit(jax.vmap(on_half, axis_name="halves"))(halves))
    found = y.reshape(ROWS, *y.shape[2:]), *jax.tree.map(lambda a: a[1], rest)
    assert_close(found, expected, floor=floor_for(entry.layer))


@pytest.mark.slow
@every_layer
def test_bfloat16(entry):
    variables, expected, _ = reference(entry)
    net = entry.net(compute_dtype=jnp.bfloat16)
    y, *rest = jax.jit(functools.partial(train_pass, net))(*variables, entry.batch())
    assert y.dtype == jnp.bfloat16
    assert {leaf.dtype for leaf in jax.tree.leaves(rest)} <= {np.dtype("float32")}
    assert_close((y, *rest), expected, 0.08, floor=floor_for(entry.layer))


@pytest.mark.slow
@every_layer
def test_forward_mode_agrees_with_reverse_mode(entry):
    variables, (y, state, grads), input_grads = reference(entry)
    f, args = of_params_and_floats(entry, *variables, forward_mode=True)
    leaves, tree = jax.tree.flatten(args)
    direction = [normal(*leaf.shape, seed=100 + n) for n, leaf in enumerate(leaves)]
    along = functools.partial(jax.jvp, f, has_aux=True)
    _, slope, found = jax.jit(along)(args, tree.unflatten(direction))
    assert_close(found, (y, state))
    pairs = zip(jax.tree.leaves((grads, input_grads)), direction, strict=True)
    terms = np.concatenate([(gradient * step).ravel() for gradient, step in pairs])
    assert terms.any()
    assert_close(slope, terms.sum(), floor=abs(terms).sum())
