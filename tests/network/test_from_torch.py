import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdl
from jaxdl import layers as L
from tests.helpers import assert_close, assert_identical, normal

KEY = jax.random.key(0)
IMAGES, SEQUENCES = normal(2, 4, 3, 2), normal(2, 5, 4)
CONV = L.Conv2D(3, 1, use_bias=False, name="conv")
WEIGHTS = {"conv.weight": normal(3, 2, 1, 1), "fc.weight": normal(2, 36), "fc.bias": normal(2)}
REORDERED = WEIGHTS["fc.weight"].reshape(2, 3, 4, 3).transpose(2, 3, 1, 0).reshape(36, 2)


def load(net, x, weights, **options):
    blank = jax.tree.map(lambda a: np.full(a.shape, 7, a.dtype), jax.eval_shape(net.init, KEY, x))
    return jaxdl.load_weights(net, *blank, weights, from_torch=True, **options)


def classifier(*between):
    return jaxdl.Sequential([CONV, *between, L.Dense(2, name="fc")])


def test_a_flattened_image_is_warned_of_and_reordered_on_request():
    net = classifier(L.Flatten())
    with pytest.warns(UserWarning, match="'flatten_0'.*reorder_flattened=True.*=False") as caught:
        as_before = load(net, IMAGES, WEIGHTS)
    assert caught[0].filename == __file__
    assert_identical(as_before[0]["fc"]["kernel"], WEIGHTS["fc.weight"].T)
    assert_identical(load(net, IMAGES, WEIGHTS, reorder_flattened=False), as_before)
    for option in (True, IMAGES):
        params, _ = load(net, IMAGES, WEIGHTS, reorder_flattened=option)
        assert_identical(params["fc"]["kernel"], REORDERED)


@pytest.mark.filterwarnings("error")
def test_no_warning_where_the_order_cannot_differ():
    conv = {"conv.weight": WEIGHTS["conv.weight"]}
    head = {"fc.weight": normal(2, 3), "fc.bias": normal(2)}
    load(classifier(L.Flatten()), IMAGES, conv, allow_missing="fc")
    load(classifier(L.GlobalAvgPool(), L.Flatten()), IMAGES, conv | head)
    load(classifier(L.MaxPool2D((4, 3)), L.Flatten()), IMAGES, conv | head)
    steps = jaxdl.Sequential([L.Embedding(4, 1, name="conv"), L.Flatten(), L.Dense(2, name="fc")])
    load(steps, np.zeros((1, 3), int), {"conv.weight": normal(4, 1)} | head)


@pytest.mark.filterwarnings("error")
def test_an_input_is_reordered_only_given_a_sample():
    net, x = jaxdl.Sequential([L.Flatten(), L.Dense(2, name="fc")]), normal(1, 4, 3, 3)
    weights = {name: WEIGHTS[name] for name in ("fc.weight", "fc.bias")}
    load(net, x, weights)
    with pytest.raises(ValueError, match="channels of 'input' are unknown. Pass sample inputs"):
        load(net, x, weights, reorder_flattened=True)
    assert_identical(load(net, x, weights, reorder_flattened=x)[0]["fc"]["kernel"], REORDERED)


def test_what_cannot_be_reordered_is_named():
    net = classifier(L.Flatten(), L.Lambda(lambda x: x.cumsum(1)))
    with pytest.warns(UserWarning, match="reorder_flattened"):
        load(net, IMAGES, WEIGHTS)
    with pytest.raises(ValueError, match=r"through 'lambda_0' \(Lambda\). Reorder .* yourself"):
        load(net, IMAGES, WEIGHTS, reorder_flattened=True)
    with pytest.raises(TypeError, match="True, False or sample inputs"):
        load(net, IMAGES, WEIGHTS, reorder_flattened="yes")
    with pytest.raises(ValueError, match="from_torch=True too"):
        jaxdl.load_weights(net, {}, {}, {}, reorder_flattened=True)


def cell(suffix="_l0", rows=8):
    shapes = {
        "weight_ih": (rows, 4),
        "weight_hh": (rows, 2),
        "bias_ih": (rows,),
        "bias_hh": (rows,),
    }
    return {f"rnn.{n}{suffix}": normal(*s, seed=len(n)) for n, s in shapes.items()}


def test_recurrent_weights_that_are_renamed_by_hand_load_as_before():
    net, weights = jaxdl.Sequential([L.LSTM(2, name="rnn")]), cell()
    summed = weights | {"rnn.bias": weights["rnn.bias_ih_l0"] + weights["rnn.bias_hh_l0"]}
    rename = {"weight_ih_l0": "kernel", "weight_hh_l0": "recurrent_kernel"}
    by_hand = load(net, SEQUENCES, summed, rename=rename, allow_extra="*_l0")
    assert_identical(by_hand, load(net, SEQUENCES, weights))


@pytest.mark.parametrize(
    ("layer", "weights", "message"),
    [
        (L.LSTM, cell() | cell("_l1"), "stacks 2 recurrent layers, but the network has 1"),
        (L.LSTM, cell() | cell("_l0_reverse"), "Wrap it in Bidirectional"),
        (L.GRU, cell(), r"\(GRU\) needs 6 rows"),
        (L.LSTM, cell() | {"rnn.weight_hr_l0": normal(1, 2)}, "proj_size"),
        (L.LSTM, cell() | {"rnn.kernel": normal(8, 4)}, "Both 'rnn.kernel' and 'rnn.weight_ih_l0'"),
        (L.SelfAttention, {"rnn.bias_k": normal(1, 1, 4)}, "add_bias_kv"),
        (L.Dense, cell(), "'rnn/weight_ih_l0', is extra"),
    ],
)
def test_mistakes(layer, weights, message):
    with pytest.raises(ValueError, match=message):
        load(jaxdl.Sequential([layer(2, name="rnn")]), SEQUENCES, weights)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    with torch.no_grad():
        yield torch


def shaken(module):
    """Its weights, moved off the zeros and ones that would hide a mistake."""
    weights = module.eval().state_dict()
    for tensor in weights.values():
        if tensor.is_floating_point():
            tensor += tensor.clone().uniform_(0, 0.2) * (1 if tensor.ndim == 1 else 0.1)
    return weights


def assert_same(net, x, module, expected, **options):
    variables = load(net, x, shaken(module), **options)
    assert_close(jax.jit(net.apply)(*variables, x)[0], expected().numpy())


def chains(nn):
    """For each name: an input, and pairs of PyTorch's module and jaxdl's layer."""
    flatten, conv = (nn.Flatten(), L.Flatten()), (nn.Conv2d(2, 3, 3, padding=1), L.Conv2D(3, 3))
    return {
        "1-D": [
            SEQUENCES,
            (nn.Conv1d(4, 3, 3, padding=1), L.Conv1D(3, 3)),
            (nn.MaxPool1d(2), L.MaxPool1D(2)),
            (nn.Flatten(), L.Reshape((-1,))),
            (nn.Linear(6, 2), L.Output(2)),
        ],
        "3-D": [
            normal(2, 2, 3, 4, 2),
            (nn.Conv3d(2, 3, 1), L.Conv3D(3, 1)),
            flatten,
            (nn.Linear(72, 2), L.Dense(2)),
        ],
        "layers between": [
            IMAGES,
            conv,
            (nn.Conv2d(3, 6, 1, groups=3), L.DepthwiseConv2D(1, multiplier=2)),
            (nn.BatchNorm2d(6), L.BatchNorm()),
            (nn.Tanh(), L.Lambda(jnp.tanh)),
            flatten,
            (nn.Dropout(), L.Dropout(0.5)),
            (nn.BatchNorm1d(72), L.BatchNorm()),
            (nn.PReLU(72), L.PReLU()),
            (nn.LayerNorm(72), L.LayerNorm()),
            (nn.ReLU(), L.Activation("relu")),
            (nn.Tanh(), L.Lambda(jnp.tanh)),
            (nn.Linear(72, 72), L.Dense(72)),
            (nn.Linear(72, 2), L.Dense(2)),
        ],
        "there and back": [
            IMAGES,
            conv,
            flatten,
            (nn.Linear(36, 24), L.Dense(24)),
            (nn.BatchNorm1d(24), L.BatchNorm()),
            (nn.Unflatten(1, (4, 2, 3)), L.Reshape((2, 3, -1))),
            (nn.ReLU(), L.Activation("relu")),
            (nn.ConvTranspose2d(4, 2, 2, 2), L.Conv2DTranspose(2, 2, stride=2)),
        ],
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", ["1-D", "3-D", "layers between", "there and back"])
def test_reordered_chains_agree_with_torch(name, torch):
    x, *pairs = chains(torch.nn)[name]
    module = torch.nn.Sequential(*(theirs for theirs, _ in pairs))
    nodes = {str(n): (ours, str(n - 1)) for n, (_, ours) in enumerate(pairs)}
    net = jaxdl.Graph(["-1"], nodes, list(nodes)[-1:])
    with pytest.warns(UserWarning, match="reorder_flattened"):
        load(net, x, module.state_dict())

    def expected():
        return module(torch.tensor(x).movedim(-1, 1)).movedim(1, -1)

    assert_same(net, x, module, expected, reorder_flattened=True)


@pytest.mark.slow
def test_shared_towers_merged_with_an_input_agree_with_torch(torch):
    nn = torch.nn
    parts = {"conv": nn.Conv2d(2, 3, 1), "skip": nn.Linear(36, 36), "fc": nn.Linear(77, 2)}
    tower = {
        "conv": (L.Conv2D(3, 1), "x"),
        "flat": (L.Flatten(), "conv"),
        "skip": (L.Dense(36), "flat"),
        "sum": (L.ElementWise("add"), "skip", "flat"),
    }
    nodes = {
        "left": (jaxdl.Graph(["x"], tower, ["sum"]), "a"),
        "right": (L.Shared("left"), "b"),
        "all": (L.Merge(), "left", "table", "right"),
        "fc": (L.Dense(2), "all"),
    }
    net = jaxdl.Graph(["a", "table", "b"], nodes, ["fc"])
    x, module, rename = [IMAGES, normal(2, 5), -IMAGES], nn.ModuleDict(parts), {"^(?!fc)": "left."}

    def expected():
        a, table, b = map(torch.tensor, x)
        a, b = (module.conv(image.movedim(-1, 1)).flatten(1) for image in (a, b))
        return module.fc(torch.cat([a + module.skip(a), table, b + module.skip(b)], 1))

    with pytest.raises(ValueError, match="width of 'table' is unknown. Pass sample inputs"):
        load(net, x, module.state_dict(), rename=rename, reorder_flattened=True)
    assert_same(net, x, module, expected, rename=rename, reorder_flattened=x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("theirs", "ours"), [("LSTM", L.LSTM), ("GRU", L.GRU), ("RNN", L.SimpleRNN)]
)
def test_recurrent_layers_agree_with_torch(theirs, ours, torch):
    make = functools.partial(getattr(torch.nn, theirs), 4, 3, batch_first=True)
    both = functools.partial(L.Bidirectional, ours(3))
    for rnn, layers, rename in [
        (make(bias=False), [ours(3)], {r"^rnn\.": ""}),
        (make(num_layers=2), [jaxdl.Sequential([ours(3), ours(3)], name="rnn")], None),
        (make(num_layers=2, bidirectional=True), [both(name="rnn"), L.Dropout(0.1), both()], None),
        (make(num_layers=2), [ours(3, name="r0"), ours(3, name="r1")], {r"rnn(.*(\d))": r"r\2\1"}),
    ]:
        module, net = torch.nn.ModuleDict({"rnn": rnn}), jaxdl.Sequential(layers)
        assert_same(
            net, SEQUENCES, module, lambda r=rnn: r(torch.tensor(SEQUENCES))[0], rename=rename
        )


@pytest.mark.slow
def test_attention_agrees_with_torch(torch):
    make = functools.partial(torch.nn.MultiheadAttention, 4, 2, batch_first=True)
    parts = {"own": make(), "cross": make(kdim=6, vdim=6), "plain": make(bias=False)}
    module = torch.nn.ModuleDict(parts | {"out_proj": torch.nn.Linear(4, 2)})
    nodes = {
        "own": (L.SelfAttention(2), "x"),
        "cross": (L.CrossAttention(2), "own", "memory"),
        "plain": (L.SelfAttention(2, use_bias=False), "cross"),
        "out_proj": (L.Dense(2), "plain"),
    }
    inputs = [SEQUENCES, normal(2, 3, 6)]

    def expected():
        x, memory = map(torch.tensor, inputs)
        x = module.cross(module.own(x, x, x)[0], memory, memory)[0]
        return module.out_proj(module.plain(x, x, x)[0])

    assert_same(jaxdl.Graph(["x", "memory"], nodes, ["out_proj"]), inputs, module, expected)
    x, bare = torch.tensor(SEQUENCES), jaxdl.Sequential([L.SelfAttention(2)])
    assert_same(bare, SEQUENCES, module.own, lambda: module.own(x, x, x)[0])
