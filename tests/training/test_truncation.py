"""Truncated back-propagation, against PyTorch and against a loop over `net.step`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jaxdl
from jaxdl import layers as L
from jaxdl import parallel, stats
from tests.helpers import assert_close, assert_identical, normal

ROWS, TIME, SIZE = 6, 7, 3
RNN = jaxdl.Sequential([L.SimpleRNN(3, name="rnn"), L.Output(1, loss="mse", name="out")])
X, Y = normal(ROWS, TIME, 2), normal(ROWS, TIME, 1)
IDS = np.random.default_rng(0).integers(0, 9, (ROWS, TIME))
REAL = np.arange(TIME) < np.array([7, 2, 7, 5, 4, 7])[:, None]
MOMENTUM = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1, momentum=0.5))


def fit(net, data, optimizer=MOMENTUM, **options):
    defaults = {"truncate": SIZE, "epochs": 1, "shuffle": False, "progress": False}
    return jaxdl.fit(net, optimizer, data, **defaults | options)


def start(net, data):
    return net.init(jax.random.key(1), data)[0]


def by_hand(net, params, inputs, masks, scored, optimizer=MOMENTUM):
    """One batch. `inputs(part)` and `masks(part)` are for a slice of time; `scored` weighs Y."""
    opt_state, carry = optimizer.init(params), net.init_carry(inputs(slice(None)), TIME)

    @jax.jit
    def update(params, opt_state, carry, inputs, masks, labels, weights):
        def loss(params):
            outputs, new = net.step(params, {}, carry, inputs, masks)
            return (weights * (outputs - labels)[..., 0] ** 2).sum() / weights.sum(), new

        grads, carry = jax.grad(loss, has_aux=True)(params)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, carry

    for part in (slice(first, first + SIZE) for first in range(0, TIME, SIZE)):
        piece = inputs(part), masks(part), Y[:, part], scored[:, part]
        *new, carry = update(params, opt_state, carry, *piece)
        params, opt_state = new if scored[:, part].any() else (params, opt_state)
    return params


def test_an_lstm_trains_as_in_pytorch():
    torch = pytest.importorskip("torch")
    net = jaxdl.Sequential([L.LSTM(3, name="lstm"), L.Output(1, loss="mse", name="out")])

    def transposed(p):
        lstm, out = p["lstm"], p["out"]
        arrays = lstm["kernel"], lstm["recurrent_kernel"], lstm["bias"], out["kernel"], out["bias"]
        return [np.array(array).T for array in arrays]

    params = start(net, X)
    lstm, out = torch.nn.LSTM(2, 3, batch_first=True), torch.nn.Linear(3, 1)
    trained = [lstm.weight_ih_l0, lstm.weight_hh_l0, lstm.bias_ih_l0, out.weight, out.bias]
    lstm.bias_hh_l0.data.zero_()
    for tensor, array in zip(trained, transposed(params), strict=True):
        tensor.data.copy_(torch.tensor(array))
    optimizer, losses = torch.optim.Adam(trained, 0.05), []
    for rows in (slice(4), slice(4, None)):
        carry, total = None, 0.0
        for x, y in zip(*(torch.tensor(a[rows]).split(SIZE, 1) for a in (X, Y)), strict=True):
            hidden, carry = lstm(x, carry)
            loss = torch.nn.functional.mse_loss(out(hidden), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            carry, total = tuple(c.detach() for c in carry), total + loss.item() * x.shape[1]
        losses.append(total / TIME)

    result = fit(net, (X, Y), optax.adam(0.05), params=params, batch_size=4)
    assert_close(transposed(result.params), [tensor.detach().numpy() for tensor in trained])
    assert_close(result.history.steps["loss"], np.array(losses))
    assert (result.steps, result.history.steps["examples"].tolist()) == (2, [4, 2])


MIXED = jaxdl.Graph(
    ["ids", "x", "context"],
    {
        "table": (L.Embedding(9, 2, sparse=True), "ids"),
        "both": (L.Merge(), "table", "x"),
        "places": (L.PositionEmbedding(TIME), "both"),
        "attention": (L.SelfAttention(2, causal=True, use_bias=False), "places"),
        "initial": (L.Dense(3), "context"),
        "rnn": (L.SimpleRNN(3), "attention", "initial"),
        "out": (L.Output(1, loss="mse"), "rnn"),
    },
    ["out"],
    remat=["attention"],
)
CONTEXT, WEIGHTS = normal(ROWS, TIME), abs(normal(ROWS, TIME, seed=1))
SCORED = REAL & (np.arange(TIME) != 1)
MIXED_DATA = jaxdl.MultiDataSet(
    [np.where(REAL, IDS, -5), np.where(REAL[..., None], X, np.nan), CONTEXT],
    np.where(SCORED[..., None], Y, np.nan),
    feature_masks=[REAL, REAL, None],
    label_masks=SCORED,
    weights=WEIGHTS,
)


@pytest.fixture(scope="module")
def mixed_by_hand():
    def inputs(part):
        return [IDS[:, part], X[:, part], CONTEXT]

    def masks(part):
        return [REAL[:, part], REAL[:, part], None]

    params = start(MIXED, MIXED_DATA)
    return params, by_hand(MIXED, params, inputs, masks, WEIGHTS * SCORED, optax.sgd(0.1))


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy",
    [
        parallel.AllReduce(),
        pytest.param(parallel.Sharded(), marks=pytest.mark.slow),
    ],
    ids=lambda strategy: type(strategy).__name__,
)
def test_attention_masks_weights_a_sparse_table_and_several_inputs(strategy, mixed_by_hand):
    params, expected = mixed_by_hand
    result = fit(MIXED, MIXED_DATA, optax.sgd(0.1), params=params, strategy=strategy)
    assert_close(result.params, expected)


def test_a_piece_without_labels_passes_its_carry_on_and_makes_no_update():
    """Momentum and decay would move the params even with no gradient."""
    params, last = start(RNN, X), np.broadcast_to(np.arange(TIME) == 4, (ROWS, TIME))
    result = fit(RNN, jaxdl.MultiDataSet(X, Y, label_masks=last), params=params)
    assert_close(result.params, by_hand(RNN, params, lambda t: X[:, t], lambda t: None, last))


@pytest.mark.slow
def test_the_result_does_not_depend_on_padding_in_time():
    net = jaxdl.Sequential([L.SimpleRNN(3), L.BatchNorm(), L.Output(1, loss="mse")])
    padded = jaxdl.MultiDataSet.from_sequences(list(X), list(Y), length=4 * SIZE)
    plain, longer = fit(net, (X, Y), epochs=2), fit(net, padded, epochs=2)
    assert_close((longer.params, longer.state), (plain.params, plain.state))
    assert_close(longer.history["loss"], plain.history["loss"])


@pytest.mark.slow
def test_pieces_as_long_as_the_sequences_change_nothing():
    net = jaxdl.Sequential([L.Dropout(0.5), L.SimpleRNN(3), L.Output(1, loss="mse")])
    whole, cut = (fit(net, (X, Y), epochs=2, truncate=n).params for n in (None, 100))
    assert_close(cut, whole)


@dataclasses.dataclass(frozen=True)
class RunningSum(L.Layer):
    """It also drops the mask, which must not make the filling of the last piece count."""

    def init_carry(self, max_length, x):
        return {"sum": jnp.zeros((x.shape[0], 1, x.shape[2]))}

    def apply(self, params, state, ctx, x):
        y = x.cumsum(1) + (0 if ctx.carry is None else ctx.carry["sum"])
        return L.Result(y, mask=None, carry={"sum": y[:, -1:]})


@pytest.mark.slow
def test_with_no_learning_the_loss_is_that_of_the_whole_sequences_of_any_length():
    net = jaxdl.Sequential([RunningSum(), L.Output(1, loss="mse")])
    batches = [(X, Y), (X[:, :2], Y[:, :2])]
    result = fit(net, batches, optax.sgd(0.0))
    expected = [net.loss(result.params, {}, batch)[0] for batch in batches]
    assert_close(result.history.steps["loss"], np.array(expected))


@pytest.mark.slow
def test_parameter_averaging_counts_updates():
    """With equal shares and SGD, an average after each update is an all-reduce."""
    data, optimizer = (X[:4], Y[:4]), optax.sgd(0.1)
    averaged = fit(RNN, data, optimizer, strategy=parallel.ParameterAveraging(1, devices=2))
    assert_close(averaged.params, fit(RNN, data, optimizer).params)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(averaged.params))
    rarer = fit(RNN, data, optimizer, epochs=2, strategy=parallel.ParameterAveraging(2, devices=2))
    assert rarer.history.steps["bytes_sent"].tolist() == [size, 2 * size]


@pytest.mark.parametrize(
    "strategy",
    [
        None,
        pytest.param(parallel.ParameterAveraging(2), marks=pytest.mark.slow),
        pytest.param(parallel.ThresholdSharing(), marks=pytest.mark.slow),
        pytest.param(parallel.ThresholdSharing(every=2), marks=pytest.mark.slow),
    ],
    ids=lambda strategy: type(strategy).__name__,
)
def test_a_resumed_run_has_the_same_bits_and_the_same_pieces(strategy, tmp_path):
    net = jaxdl.Sequential([L.Dropout(0.2), L.SimpleRNN(3), L.Output(1, loss="mse")])
    options = {"batch_size": 4, "strategy": strategy, "epochs": 2}
    expected = fit(net, (X, Y), **options)
    options["checkpoint_dir"] = tmp_path
    fit(net, (X, Y), steps=1, **options)
    for other in (2, None):
        with pytest.raises(ValueError, match=f"truncate was 3 and is now {other}"):
            fit(net, (X, Y), truncate=other, **options)
    assert_identical(fit(net, (X, Y), **options).params, expected.params)


@pytest.mark.slow
def test_a_checkpoint_that_is_not_strict_lets_truncation_begin_and_end(tmp_path):
    checkpoints, sgd, params = jaxdl.Checkpoints(tmp_path, strict=False), optax.sgd(0.1), None
    for epochs, n in enumerate((None, SIZE, None), start=1):
        result = fit(RNN, (X, Y), sgd, epochs=epochs, truncate=n, checkpoint_dir=checkpoints)
        params = fit(RNN, (X, Y), sgd, truncate=n, params=params).params
    assert_close(result.params, params)


def test_statistics_are_of_the_last_piece_with_labels():
    reports, schedule = [], optax.linear_schedule(0.1, 0.0, 10)
    config = stats.StatsConfig(reporting_frequency=1)
    listener = stats.StatsListener(
        stats.MemoryStorage(), config, sinks=[reports.append], learning_rate=schedule
    )
    data = jaxdl.MultiDataSet(X, Y, label_masks=np.broadcast_to(np.arange(TIME) < 6, REAL.shape))
    result = fit(RNN, data, optax.sgd(schedule), epochs=2, listeners=[listener])
    assert_close(result.params, fit(RNN, data, optax.sgd(schedule), epochs=2).params)
    assert [report.step for report in reports] == [1, 2]
    assert_close([report.loss for report in reports], result.history["loss"])
    assert_close([max(r.learning_rates.values()) for r in reports], [0.09, 0.07])
    before, update = (kind["out/bias"].mean for kind in (reports[1].parameters, reports[1].updates))
    assert_close(before + update, result.params["out"]["bias"][0])


@pytest.mark.slow
def test_a_nan_in_an_early_piece_is_traced_to_its_layer():
    root = L.Lambda(jnp.sqrt, name="root")
    net = jaxdl.Sequential([root, L.SimpleRNN(3), L.Output(1, loss="mse")])
    x, storage = np.where(np.arange(TIME)[:, None] == 0, -1, abs(X)), stats.MemoryStorage()
    with pytest.raises(jaxdl.NonFiniteError, match="at step 1"):
        fit(net, (x, Y), listeners=[stats.StatsListener(storage)])
    assert "'root' is the first layer" in str(stats.diagnose(storage))


@pytest.mark.slow
def test_the_pure_step_works_in_a_shard_map():
    trainer = jaxdl.Trainer(RNN, MOMENTUM, truncate=SIZE)
    ts = trainer.pure_init(jax.random.key(0), (X, Y))
    shared = jax.shard_map(
        lambda ts, batch: trainer.pure_step(ts, batch, axis_name="rows")[0],
        mesh=jax.sharding.Mesh(jax.devices()[:2], "rows"),
        in_specs=(P(), P("rows")),
        out_specs=P(),
    )
    assert_close(jax.jit(shared)(ts, (X, Y)).variables, trainer.pure_step(ts, (X, Y))[0].variables)


@pytest.mark.slow
def test_pieces_that_an_optimiser_still_gathers_are_warned_of():
    with pytest.warns(UserWarning, match="The last 1 pieces were dropped"):
        fit(RNN, (X, Y), optax.MultiSteps(optax.sgd(0.1), 2))


def chain(*layers, loss="mse"):
    return jaxdl.Sequential([*layers, L.Output(1, loss=loss)])


def whole_rows(outputs, labels):
    return ((outputs - labels) ** 2).sum((1, 2))


TWO = jaxdl.Graph(
    ["a", "b"], {"sum": (L.ElementWise("add"), "a", "b"), "out": (RNN, "sum")}, ["out"]
)
REFUSED = [
    (chain(L.GRU(2), L.LastTimeStep()), (X, Y[:, 0]), {}, "'output_0' gives .* label_masks="),
    (chain(L.Bidirectional(L.GRU(2))), (X, Y), {}, "truncate=.*'bidirectional_0'.*last step"),
    (chain(L.SelfAttention(1)), (X, Y), {}, "truncate=.*Set causal=True"),
    (chain(L.GRU(2), loss=whole_rows), (X, Y), {}, "truncate=.*scores whole sequences"),
    (TWO, ([X, X[:, :1]], Y), {}, "truncate=.*lengths are {'a': 7, 'b': 1}"),
    (RNN, (X, Y), {"loss_fn": RNN.loss}, "truncate= cannot be used with loss_fn="),
    (RNN, (X, Y), {"truncate": 0}, "truncate must be a positive int"),
]


@pytest.mark.parametrize(("net", "data", "options", "message"), REFUSED)
def test_what_cannot_be_truncated_is_refused_by_name(net, data, options, message):
    with pytest.raises(ValueError, match=message):
        fit(net, data, **options)
