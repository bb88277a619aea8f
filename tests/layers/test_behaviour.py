"""Values worked by hand, for what has no counterpart elsewhere."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdl
from jaxdl import layers as L
from tests.helpers import assert_close, assert_identical, normal, out_and_gradients
from tests.layers.catalog import LinenBlock
from tests.layers.full_catalog import NnxBlock

KEY = jax.random.key(0)
A, B = np.array([[3.0, -4.0]]), np.array([[0.0, 2.0]])
SEQUENCE = np.arange(8.0).reshape(2, 4, 1)
GAPPY = np.array([[False, True, True, False], [False] * 4])


def run(layer, *xs, masks=None, **options):
    names = [f"x{n}" for n in range(len(xs))]
    net = jaxdl.Graph(names, {"it": (layer, *names)}, ["it"])
    return net.forward(*net.init(KEY, list(xs)), list(xs), masks=masks, **options)


@pytest.mark.parametrize(
    ("layer", "inputs", "expected"),
    [
        (L.Merge(), (A, B), [[3, -4, 0, 2]]),
        (L.ElementWise("add"), (A, B, B), [[3, 0]]),
        (L.ElementWise("subtract"), (A, B), [[3, -6]]),
        (L.ElementWise("product"), (A, B), [[0, -8]]),
        (L.ElementWise("average"), (A, B, B), [[1, 0]]),
        (L.ElementWise("max"), (A, B), [[3, 2]]),
        (L.Subset(1, 2), (A,), [[-4]]),
        (L.Stack(), (A, B), [[3, -4], [0, 2]]),
        (L.Unstack(1, 2), (np.vstack([A, B]),), [[0, 2]]),
        (L.Scale(2), (A,), [[6, -8]]),
        (L.Shift(2), (A,), [[5, -2]]),
        (L.L2Distance(), (A + B, B), [[5]]),
        (L.L2Normalize(), (A,), [[0.6, -0.8]]),
        (L.Reshape((-1, 1)), (A,), [[[3], [-4]]]),
        (L.RepeatOverTime(2), (A,), [[[3, -4], [3, -4]]]),
        (L.Lambda(jnp.minimum), (A, B), [[0, -4]]),
        (L.LastTimeStep(), (SEQUENCE,), [[3], [7]]),
        (
            L.Upsampling2D((1, 2), method="bilinear"),
            (4 * SEQUENCE[:1, None, :2],),
            [[[[0], [1], [3], [4]]]],
        ),
    ],
)
def test_vertices(layer, inputs, expected):
    assert_close(run(layer, *inputs).outputs, np.array(expected))


@pytest.mark.parametrize(
    ("layer", "expected"),
    [(L.LastTimeStep(), 2), (L.GlobalAvgPool(), 1.5), (L.GlobalMaxPool(), 2)],
)
def test_reducing_time_skips_gaps_and_keeps_empty_sequences(layer, expected):
    found = run(layer, SEQUENCE, masks=GAPPY)
    assert found.outputs.tolist() == [[expected], [0]]
    assert found.masks["it"] is None


@pytest.mark.parametrize(
    "layer", [L.LSTM(2), L.Bidirectional(L.GRU(2)), L.PositionEmbedding(4), L.Conv1D(2, 3)]
)
def test_padding_in_front_is_skipped_too(layer):
    net = jaxdl.Sequential([layer])
    variables, apply = net.init(KEY, SEQUENCE), jax.jit(net.apply)
    padded, _ = apply(*variables, SEQUENCE, masks=GAPPY)
    assert_close(padded[:1, 1:3], apply(*variables, SEQUENCE[:1, 1:3])[0])


def test_attention_takes_a_batch_of_no_rows():
    assert run(L.SelfAttention(2), np.ones((0, 3, 4))).outputs.shape == (0, 3, 4)


def test_the_final_state_is_the_last_real_output():
    final = run(L.LSTM(2, return_sequences=False), SEQUENCE, masks=GAPPY).outputs
    assert_close(final, run(L.LSTM(2), SEQUENCE, masks=GAPPY).outputs[:, 2])


@pytest.mark.parametrize("layer", [L.L2Distance(), L.L2Normalize()])
def test_norms_have_a_finite_gradient_at_zero(layer):
    count = layer.arity[0]
    gradient = jax.grad(lambda x: run(layer, *[x] * count).outputs.sum())(jnp.zeros((1, 2)))
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize(
    "layer",
    [L.Dense(1), L.Conv1D(1, 1), L.PReLU(), L.PositionEmbedding(600), L.GRU(1), L.SelfAttention(1)],
)
@pytest.mark.parametrize("shape", [(600, 1, 1), (1, 600, 1)])
def test_long_sums_of_gradients_do_not_stall_in_bfloat16(layer, shape):
    x = -np.ones(shape, "f4")

    def gradient(**options):
        net = jaxdl.Sequential([layer], kernel_init="zeros", **options)
        params, _ = jax.eval_shape(lambda: net.init(KEY, x))
        params = jax.tree.map(lambda a: np.full(a.shape, 0.25, "f4"), params)
        return jax.jit(jax.grad(lambda p: net.apply(p, {}, x)[0].astype("f4").sum()))(params)

    assert_close(gradient(compute_dtype="bfloat16"), gradient(), 0.05)


def test_dropout_drops_its_rate_and_keeps_the_mean():
    x = np.ones((200, 100), "f4")
    y = run(L.Dropout(0.3), x, train=True, key=KEY).outputs
    assert (y == 0).mean() == pytest.approx(0.3, abs=0.01)
    assert y.mean() == pytest.approx(1, abs=0.02)
    assert len(np.unique(y, axis=0)) == 200
    assert_identical(run(L.Dropout(0.3), x).outputs, x)
    with jax.enable_x64():
        assert_identical(run(L.Dropout(0.3), x, train=True, key=KEY).outputs == 0, y == 0)
    with pytest.raises(ValueError, match="Layer 'it'.*needs a key"):
        run(L.Dropout(0.3), x, train=True)


def test_a_bad_id_under_jit_gives_nan_and_no_other_row():
    net = jaxdl.Sequential([L.Embedding(3, 2)])
    y, _ = jax.jit(net.apply)(*net.init(KEY, np.zeros(1, int)), np.array([2, 3, -1]))
    assert np.isnan(y).all(1).tolist() == [False, True, True]


def test_ids_are_neither_floats_nor_wrapped():
    with pytest.raises(TypeError, match="Layer 'it'.*integer ids, got float32"):
        run(L.Embedding(3, 2), np.zeros(2))
    with pytest.raises(ValueError, match="'x0' holds 4294967297"):
        run(L.Embedding(3, 2), np.array([2**32 + 1]))
    table = run(L.Embedding(300, 2), np.array([200])).outputs
    assert_identical(run(L.Embedding(300, 2), np.array([200], np.uint8)).outputs, table)


def test_autoencoder_reconstructs_the_clean_input():
    layer, x = L.AutoEncoder(2, corruption=0.999, l2=0.5), normal(6, 3)
    params = {"kernel": normal(3, 2), "bias": np.zeros(2, "f4"), "visible_bias": normal(3)}
    decoded = 0.5 * params["kernel"].sum(1) + params["visible_bias"]  # from an all-zero input
    expected = np.mean((decoded - x) ** 2) + 0.25 * np.sum(params["kernel"] ** 2)
    assert_close(layer.pretrain_loss(params, x, key=KEY), expected)
    assert_close(layer.decode(params, np.full((1, 2), 0.5)), decoded[None])


@pytest.mark.parametrize("distribution", ["gaussian", "bernoulli", "exponential"])
def test_variational_loss_is_the_negative_elbo(distribution):
    from scipy import stats

    layer = L.VariationalAutoencoder(
        1, encoder=[], decoder=[], distribution=distribution, num_samples=20_000
    )
    x = np.array([[1.0]], "f4")
    params, _ = layer.init(KEY, x)
    params["encoder"]["dense_0"]["kernel"] = np.array([[0.5, np.log(0.25)]], "f4")
    decoder = params["decoder"]["dense_0"]
    decoder["kernel"] = np.eye(1, decoder["bias"].size, dtype="f4")
    likelihood = {
        "gaussian": lambda z: stats.norm.logpdf(1, z),
        "bernoulli": lambda z: -np.log1p(np.exp(-z)),
        "exponential": lambda z: stats.expon.logpdf(1, scale=np.exp(-z)),
    }[distribution]
    code = stats.norm(0.5, 0.5)
    elbo = code.expect(lambda z: likelihood(z) + stats.norm.logpdf(z) - code.logpdf(z), lb=-4, ub=5)
    assert layer.pretrain_loss(params, x, key=KEY) == pytest.approx(-elbo, abs=0.02)


def test_linen_module_with_existing_weights_and_state():
    x = normal(8, 3)
    variables = jax.tree.map(lambda a: a + 0.5, LinenBlock().init(KEY, x, train=False))
    layer = L.Flax(LinenBlock(), variables=variables)
    assert_close(run(layer, x).outputs, LinenBlock().apply(variables, x, train=False))
    _, changed = LinenBlock().apply(variables, x, train=True, mutable="batch_stats", rngs=KEY)
    trained = run(layer, x, train=True, key=KEY)
    assert_close(trained.state["it"], changed)
    assert 0 < (trained.outputs == 0).mean() < 0.7
    with pytest.raises(ValueError, match=r"'params/Dense_0/kernel' has shape \(3, 3\)"):
        run(layer, normal(8, 5))


def test_nnx_module_keeps_its_weights_and_is_not_changed():
    module, x = NnxBlock(), normal(8, 3) + 2
    trained, other = (run(L.Flax(module), x, train=True, key=jax.random.key(n)) for n in (1, 2))
    assert not np.array_equal(trained.outputs == 0, other.outputs == 0)
    assert not module.layers[1].mean[...].any()
    assert type(module.layers[1]) is nnx.BatchNorm
    inferred = run(L.Flax(module), x).outputs
    module.eval()
    assert_close(inferred, module(x))
    module.train()
    module(x)
    assert_close(trained.state["it"]["layers"]["1"]["var"], module.layers[1].var[...])


@pytest.mark.parametrize(
    "module",
    [nn.Dropout(0.5, broadcast_dims=(1,)), nnx.Dropout(0.5, broadcast_dims=(1,), rngs=nnx.Rngs(0))],
)
def test_a_flax_module_draws_from_the_key_that_it_is_given(module):
    x = np.ones((32, 2), "f4")
    first, again, other = (
        run(L.Flax(module), x, train=True, key=jax.random.key(n)).outputs for n in (1, 1, 2)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@dataclasses.dataclass(frozen=True)
class LogScale(L.Layer):
    def init(self, key, x):
        return {"scale": jnp.ones(())}, {}

    def apply(self, params, state, ctx, x):
        return L.Result(jnp.log(x) * params["scale"])


@pytest.mark.parametrize("real", [0, 1])
def test_a_users_layer_never_sees_padding_that_would_spoil_its_gradient(real):
    net = jaxdl.Sequential([LogScale(), L.Loss("mse")])
    batch = jaxdl.MultiDataSet([[np.e], [0.0]], [0.0, 0.0], row_mask=np.arange(2) < real)
    grads = jax.grad(lambda p: net.loss(p, {}, batch)[0])(net.init(KEY, batch)[0])
    assert_close(grads, {"log_scale_0": {"scale": 2.0 * real}})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: L.Dense(0), "units must be a positive int, got 0"),
        (lambda: L.Dense(2, activation="rleu"), "Did you mean 'relu'"),
        (lambda: L.Dense(2, kernel_init=jax.nn.initializers.he_normal), "call it"),
        (lambda: L.Dense(2, l2=-1), "l2 must not be negative"),
        (lambda: L.Dense(2, l1=np.float32(-1)), "l1 must not be negative"),
        (lambda: L.VariationalAutoencoder(2, encoder=8), "encoder must be a list"),
        (lambda: L.VariationalAutoencoder(2, decoder=[4, 0]), "decoder must be a list of positive"),
        (lambda: L.Reshape((-1, -1)), "at most one -1"),
        (lambda: L.Reshape((1.5, 2)), "positive ints"),
        (lambda: jaxdl.losses.Huber(delta=0), "delta must be positive"),
        (lambda: L.Dropout(1), "share dropped"),
        (lambda: L.Conv2D(2, (3, 0)), "kernel_size"),
        (lambda: L.Conv1D(2, 3, padding=2), "at most 2 steps"),
        (lambda: L.Output(2, loss="crossentropy"), "Did you mean 'cross_entropy'"),
        (lambda: L.ElementWise("sum"), "must be one of add"),
        (lambda: L.Subset(2, 2), "stop is excluded"),
        (lambda: L.Bidirectional(L.Dense(2)), "SimpleRNN, LSTM or GRU"),
        (lambda: L.Flax(nn.Dense), "module instance"),
        (lambda: run(L.Conv2D(2, 3), np.ones((2, 8, 8))), r"x\[..., None\]"),
        (lambda: run(L.Dense(2), np.ones(4)), r"x\[:, None\]"),
        (lambda: run(L.SelfAttention(3), SEQUENCE), "3 heads do not divide"),
        (lambda: run(L.PositionEmbedding(3), SEQUENCE), "4 steps, but max_length=3"),
        (lambda: run(L.ElementWise("add"), A, A[:, :1]), "same shape"),
        (lambda: run(L.Subset(0, 3), A), "past the 2 features"),
        (lambda: run(L.Lambda(lambda x: x.sum(1)), SEQUENCE, masks=GAPPY), "keeps_time=False"),
        (lambda: run(L.Lambda(jnp.sum), A), "must keep the 1 rows"),
        (lambda: run(L.MaxPool2D(1), SEQUENCE[..., None], masks=GAPPY), "Conv1D follows"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize("cell", [L.SimpleRNN, L.LSTM, L.GRU])
def test_a_recurrent_layer_gives_the_same_for_few_rows_and_for_many(cell):
    net, x = jaxdl.Sequential([cell(3)]), normal(40, 4, 2)
    params, state = net.init(jax.random.key(0), x)

    def first_rows(rows):
        return out_and_gradients(lambda p: net.apply(p, state, x[:rows])[0][:5], params)

    assert_close(first_rows(40), first_rows(5))


def test_group_norm_of_no_rows():
    net, x = jaxdl.Sequential([L.GroupNorm(2)]), normal(1, 3, 4)
    assert net.apply(*net.init(jax.random.key(0), x), x[:0])[0].shape == (0, 3, 4)


def test_the_first_step_and_the_last_that_is_not_skipped_lie_within_the_mask():
    nodes = {
        "first": (L.FirstTimeStep(), "x"),
        "last": (L.LastTimeStep(skip=0), "x", "ids"),
        "token": (L.ClassToken(), "x"),
        "start": (L.FirstTimeStep(), "token"),
    }
    net = jaxdl.Graph(["x", "ids"], nodes, ["first", "last", "start"])
    inputs = {"x": np.arange(10.0).reshape(2, 5, 1), "ids": np.array([[7, 7, 0, 7, 0], [7] * 5])}
    masks = {"x": np.array([[0, 1, 1, 1, 1], [0, 0, 1, 0, 0]], bool)}
    params = {"token": {"embedding": np.array([-1.0])}}
    found, _ = jax.jit(net.apply)(params, {}, inputs, masks=masks)
    expected = {"first": [1, 7], "last": [3, 7], "start": [-1, -1]}
    assert {name: y.ravel().tolist() for name, y in found.items()} == expected
