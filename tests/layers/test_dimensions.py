"""Convolution and pooling of sequences and volumes, and `output_padding`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import jaxdl
from jaxdl import layers as L
from jaxdl import parallel
from jaxdl._util import paths
from tests.helpers import assert_close, normal, out_and_gradients, sweep

KEY = jax.random.key(0)
NAN, INF = np.nan, np.inf
SEQUENCES, VOLUMES = normal(2, 7, 4), normal(2, 4, 5, 3, 4)


def alone(layer):
    return jaxdl.Graph(["x"], {"it": (layer, "x")}, ["it"])


def variables_of(net, x):
    """From NumPy, which spares compiling the initialisers. Variances must be positive."""
    params, state = jax.eval_shape(lambda: net.init(KEY, x))
    return (
        jax.tree.map(lambda a: normal(*a.shape) / 2, params),
        jax.tree.map(lambda a: np.ones(a.shape, a.dtype), state),
    )


def edges_below(limit):
    return st.tuples(st.integers(0, limit - 1), st.integers(0, limit - 1))


@st.composite
def time_pools(draw):
    window, stride = draw(st.integers(1, 4)), draw(st.integers(1, 3))
    options = {"stride": stride, "padding": draw(edges_below(window))}
    counting = [L.AvgPool1D(window, **options, count_padding=count) for count in (False, True)]
    return [L.MaxPool1D(window, **options), *counting]


def pooled_by_hand(layer, x):
    before, after = layer.padding
    starts = range(-before, len(x) + after - layer.window + 1, layer.stride) if len(x) else ()
    windows = [x[max(start, 0) : start + layer.window] for start in starts]
    if isinstance(layer, L.MaxPool1D):
        return [steps.max(0) for steps in windows]
    return [w.sum(0) / (layer.window if layer.count_padding else len(w)) for w in windows]


def check_each_length(layer, by_hand):
    """Rows of every length from 0 to 6, padded with NaN."""
    x, real = normal(7, 6, 2), np.arange(6) < np.arange(7)[:, None]
    net = alone(layer)
    params, _ = variables_of(net, x)
    found = jax.jit(net.forward)(params, {}, np.where(real[..., None], x, NAN), masks=real)
    y, mask = np.asarray(found.outputs), np.asarray(found.masks["it"])
    assert np.isfinite(y).all()
    for n in range(7):
        expected = np.reshape(by_hand(x[n, :n], **params.get("it", {})), (-1, 2))
        assert mask[n].tolist() == (np.arange(y.shape[1]) < len(expected)).tolist()
        assert_close(y[n, : len(expected)], expected, floor=1)
    assert mask[-1].all()


@sweep(12)
@given(time_pools())
def test_a_padded_sequence_is_pooled_as_it_is_alone(layers):
    for layer in layers:
        check_each_length(layer, lambda x, layer=layer: pooled_by_hand(layer, x))


@sweep(36)
@given(st.integers(1, 4), st.integers(1, 3), st.integers(1, 3), edges_below(3), st.data())
def test_a_padded_sequence_is_lengthened_as_it_is_alone(size, stride, dilation, crop, data):
    extra = data.draw(st.integers(0, max(stride, dilation) - 1))

    def by_hand(x, kernel, bias):
        length = (len(x) - 1) * stride + (size - 1) * dilation + 1 + extra if len(x) else 0
        full = np.zeros((length, 2))
        for step, tap in itertools.product(range(len(x)), range(size)):
            full[step * stride + tap * dilation] += x[step] @ kernel[tap]
        return full[crop[0] : max(length - crop[1], 0)] + bias

    options = {"stride": stride, "dilation": dilation, "padding": crop, "output_padding": extra}
    check_each_length(L.Conv1DTranspose(2, size, **options), by_hand)


@pytest.mark.parametrize(
    ("layer", "real"),
    [
        (L.MaxPool1D(3, stride=2, padding="SAME"), [0, 1, 1, 0]),
        (L.AvgPool1D(2, padding=1, count_padding=False), [0, 1, 1, 0]),
        (L.Conv1DTranspose(2, 3, stride=2), [0] * 4 + [1] * 6 + [0] * 4),
    ],
)
def test_padding_in_front_is_skipped_too(layer, real):
    net, mask = alone(layer), np.tile(np.array([0, 0, 1, 1, 1, 0, 0], bool), (2, 1))
    variables = variables_of(net, SEQUENCES)
    found = jax.jit(net.forward)(*variables, SEQUENCES, masks=mask)
    assert found.masks["it"].tolist() == [real] * 2
    expected, _ = jax.jit(net.apply)(*variables, SEQUENCES[:, 2:5])
    assert_close(np.asarray(found.outputs)[:, np.array(real, bool)], expected)


@st.composite
def volume_windows(draw):
    size, stride = (draw(st.tuples(*[st.integers(1, 3)] * 3)) for _ in range(2))
    edges = st.tuples(*map(edges_below, size))
    return size, stride, draw(edges | st.sampled_from(["SAME", "VALID"]))


@sweep(12)
@given(volume_windows(), st.integers(1, 2), st.integers(1, 2))
def test_conv3d_agrees_with_lax_autodiff(window, dilation, groups):
    (size, stride, padding), x = window, normal(2, 5, 6, 3, 4)
    options = {"stride": stride, "padding": padding, "dilation": (dilation, dilation, 1)}
    net = alone(L.Conv3D(6, size, **options, groups=groups, use_bias=False))

    def stock(w, x):
        layout = "NDHWC", "DHWIO", "NDHWC"
        return lax.conv_general_dilated(
            x, w, stride, padding, None, options["dilation"], layout, groups
        )

    w = normal(*size, 4 // groups, 6)
    ours = out_and_gradients(lambda w, x: net.apply({"it": {"kernel": w}}, {}, x)[0], w, x)
    assert_close(ours, out_and_gradients(stock, w, x))


@sweep(12)
@given(volume_windows(), st.booleans())
def test_pools_of_volumes_agree_with_lax_autodiff(window, count_padding):
    size, stride, padding = window
    edges = padding if isinstance(padding, str) else ((0, 0), *padding, (0, 0))
    options = {"stride": stride, "padding": padding}
    layers = L.MaxPool3D(size, **options), L.AvgPool3D(size, **options, count_padding=count_padding)

    def stock(x):
        def reduced(x, start, op):
            return lax.reduce_window(x, start, op, (1, *size, 1), (1, *stride, 1), edges)

        cells = np.prod(size) if count_padding else reduced(jnp.ones_like(x), 0.0, lax.add)
        return [reduced(x, -INF, lax.max), reduced(x, 0.0, lax.add) / cells]

    x = VOLUMES.round()  # many ties
    ours = out_and_gradients(lambda x: [alone(it).apply({}, {}, x)[0] for it in layers], x)
    assert_close(ours, out_and_gradients(stock, x))


def test_the_first_maximum_of_a_volume_wins_and_a_nan_before_all():
    rows = np.array([[0, 0, 0, 2, 2, 0, 2, 0], [INF, 0, 0, 0, 0, NAN, NAN, 0], [-INF] * 8])
    net = alone(L.MaxPool3D(3, padding=((1, 0),) * 3))
    x = rows.astype(np.float32).reshape(3, 2, 2, 2, 1)
    y, (dx,) = out_and_gradients(lambda x: net.apply({}, {}, x)[0], x)
    np.testing.assert_array_equal(y.ravel(), [2, NAN, -INF])
    np.testing.assert_array_equal(dx.reshape(3, 8) != 0, np.eye(8)[[3, 5, 0]])


def test_other_layers_take_a_volume_as_they_take_its_cells_in_a_sequence():
    layers = [L.BatchNorm(), L.GroupNorm(2), L.Dropout(0.3), L.GlobalAvgPool(), L.GlobalMaxPool()]
    nodes = {str(n): (layer, "x") for n, layer in enumerate([*layers, L.Flatten()])}
    net = jaxdl.Graph(["x"], nodes, list(nodes))
    variables = variables_of(net, VOLUMES)
    run = jax.jit(lambda x: jax.tree.map(jnp.ravel, net.apply(*variables, x, train=True, key=KEY)))
    assert_close(run(VOLUMES), run(VOLUMES.reshape(2, -1, 4)))


def both_kinds():
    volumes = [L.Conv3D(3, 2), L.BatchNorm(), L.MaxPool3D(2), L.AvgPool3D((2, 1, 1)), L.Flatten()]
    up = L.Conv1DTranspose(3, 3, stride=2)
    steps = [L.MaxPool1D(), up, L.BatchNorm(), L.AvgPool1D(count_padding=False), L.GlobalAvgPool()]
    nodes = {
        "a": (jaxdl.Sequential(volumes), "volume"),
        "b": (jaxdl.Sequential(steps), "series"),
        "merge": (L.Merge(), "a", "b"),
        "out": (L.Output(2), "merge"),
    }
    data = jaxdl.MultiDataSet(
        {"volume": normal(7, 4, 2, 2, 2), "series": normal(7, 6, 2)},
        np.arange(7) % 2,
        feature_masks={"series": np.arange(6) < np.arange(7)[:, None]},
    )
    return jaxdl.Graph(["volume", "series"], nodes, ["out"]), data


@pytest.mark.slow
def test_sharded_trains_as_one_device_does():
    net, data = both_kinds()
    one, many = (
        jaxdl.fit(net, optax.sgd(0.1), data, batch_size=4, progress=False, strategy=strategy)
        for strategy in (None, parallel.Sharded())
    )
    assert_close((many.params, many.state), (one.params, one.state), 1e-4, floor=0.01)


def test_adapters_compute_what_their_merged_kernels_do():
    net, data = both_kinds()
    tuned = jaxdl.Model(net, *variables_of(net, data)).lora("*conv*/kernel", rank=2)
    params = jax.tree.map(lambda a: normal(*a.shape) / 2, tuned.params)
    assert sum(path.endswith("kernel_b") for path in paths.flatten(params)) == 2
    tuned = jaxdl.Model(tuned.net, params, tuned.state)
    assert_close(
        *(jax.jit(m.net.apply)(m.params, m.state, data) for m in (tuned, tuned.merge_lora()))
    )


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (L.MaxPool1D(2, stride=1, padding="CAUSAL"), SEQUENCES),
        (L.AvgPool1D(), SEQUENCES),
        (L.Conv1DTranspose(2, 3), SEQUENCES),
        (L.Conv3D(2, 3), VOLUMES),
        (L.MaxPool3D(2, stride=1, padding="SAME"), VOLUMES),
        (L.AvgPool3D(2, stride=1, padding="SAME"), VOLUMES),
    ],
)
def test_windows_that_would_span_pieces_cannot_be_stepped(layer, x):
    with pytest.raises(ValueError, match=r"'it'.*cannot be stepped"):
        alone(layer).init_carry(x)


def shape_of(layer, x, masks=None):
    net = alone(layer)
    return jax.eval_shape(lambda: net.apply(*net.init(KEY, x), x, masks=masks))[0].shape


@pytest.mark.parametrize(
    ("layer", "x", "shape"),
    [
        (L.Conv1DTranspose(2, 3, stride=2), SEQUENCES, (2, 14, 2)),
        (L.Conv1DTranspose(2, 3, stride=2, padding="VALID"), SEQUENCES[:0], (0, 15, 2)),
        (L.Conv2DTranspose(2, 3, stride=2, output_padding=(1, 0)), VOLUMES[0], (4, 11, 6, 2)),
        (L.Conv3D(2, 3, stride=2), VOLUMES[:0], (0, 2, 3, 2, 2)),
        (L.MaxPool3D(), VOLUMES[:0], (0, 2, 2, 1, 4)),
    ],
)
def test_shapes(layer, x, shape):
    assert shape_of(layer, x) == shape


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: L.Conv3D(2, (3, 3)), r"kernel_size .* \(depth, height, width\)"),
        (lambda: L.MaxPool1D((2, 2)), "window must be a positive int, got"),
        (lambda: L.AvgPool1D(2, padding=2), "each from 0 to 1"),
        (lambda: L.Conv1DTranspose(2, 3, padding="CAUSAL"), "'SAME', 'VALID', an int"),
        (lambda: L.Conv1DTranspose(2, 3, output_padding=1), "smaller than stride=1"),
        (lambda: L.Conv2DTranspose(2, 3, output_padding=-1), "non-negative"),
        (lambda: shape_of(L.Conv1DTranspose(2, 2, padding=4), SEQUENCES), "crops away all"),
        (lambda: shape_of(L.Conv3D(2, 1), VOLUMES[..., 0]), r"depth.*x\[..., None\]"),
        (lambda: shape_of(L.MaxPool3D(4), VOLUMES), r"\(4, 4, 4\).*a volume of \(4, 5, 3\)"),
        (lambda: shape_of(L.MaxPool1D(8), SEQUENCES), r"a sequence of \(7,\)"),
        (lambda: shape_of(L.AvgPool3D(), VOLUMES, np.ones((2, 4), bool)), "volumes, whose mask"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.slow
def test_torch_gives_the_same_outputs_and_gradients():
    torch = pytest.importorskip("torch")
    nn, up = torch.nn, {"stride": 2, "padding": 1, "output_padding": 1}
    wide = {"stride": 2, "padding": 1}
    for module, layer, x in [
        (nn.Conv3d(4, 6, 3, groups=2, **wide), L.Conv3D(6, 3, groups=2, **wide), VOLUMES),
        (nn.ConvTranspose1d(4, 4, 3, **up), L.Conv1DTranspose(4, 3, **up), SEQUENCES),
        (nn.ConvTranspose2d(4, 4, 3, **up), L.Conv2DTranspose(4, 3, **up), VOLUMES[0]),
        (nn.MaxPool1d(3, **wide), L.MaxPool1D(3, **wide), SEQUENCES.round()),
        (nn.MaxPool3d(3, **wide), L.MaxPool3D(3, **wide), VOLUMES.round()),
        (nn.AvgPool1d(2, **wide), L.AvgPool1D(2, **wide), SEQUENCES),
        (nn.AvgPool3d(3, **wide), L.AvgPool3D(3, **wide), VOLUMES),
    ]:
        net, weights = alone(layer), module.state_dict(prefix="it.")
        variables = jaxdl.load_weights(net, *variables_of(net, x), weights, from_torch=True)
        given = torch.tensor(x, requires_grad=True)
        out = module(given.movedim(-1, 1)).movedim(1, -1)
        out.backward(torch.tensor(normal(*out.shape, seed=9)))
        ours = out_and_gradients(lambda x, net=net, v=variables: net.apply(*v, x)[0], x)
        assert_close(ours, (out.detach().numpy(), (given.grad.numpy(),)))
