import dataclasses
import io
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdl
from jaxdl import layers as L
from jaxdl.data.batching import Batches
from tests.helpers import assert_close, assert_identical, normal

KEY = jax.random.key(0)
X, Y = normal(10, 3), normal(10, 1)
LINEAR = jaxdl.Sequential([L.Output(1, loss="mse", use_bias=False, kernel_init="zeros", name="w")])
NOISY = jaxdl.Sequential([L.Dense(4), L.BatchNorm(), L.Dropout(0.3), L.Output(1, loss="mse")])


def fit(net=LINEAR, data=(X, Y), optimizer=None, **options):
    return jaxdl.fit(net, optimizer or optax.sgd(0.1), data, **{"progress": False, **options})


def spy(seen):
    """A layer that notes each time it is traced for training."""

    class Spy(L.Layer):
        def apply(self, params, state, ctx, x):
            seen.extend([x.shape] * ctx.train)
            return L.Result(x)

    return Spy()


def test_agrees_with_gradient_descent_in_numpy():
    w, losses = np.zeros((3, 1)), []
    for _ in range(2):
        for rows in (slice(0, 4), slice(4, 8), slice(8, 10)):
            error = X[rows] @ w - Y[rows]
            losses.append(np.mean(error**2))
            w -= 0.1 * 2 * X[rows].T @ error / len(error)
    batches = [(X[:4], Y[:4]), (X[4:8], Y[4:8]), (X[8:], Y[8:])]
    for data in ((X, Y), batches):
        result = fit(data=data, epochs=2, batch_size=4, shuffle=False, validation=(X, Y))
        assert_close(result.params["w"]["kernel"], w)
        assert_close(result.history.steps["loss"], np.array(losses))
        assert_close(result.history["loss"][1], np.average(losses[3:], weights=[4, 4, 2]))
        assert_close(result.history["val_mse"][1], np.mean((X @ w - Y) ** 2))
        assert (result.history["step"], result.steps) == ([3, 6], 6)


def test_each_epoch_is_a_new_shuffle_of_all_rows():
    rows = np.arange(1.0, 9)
    options = {"data": (X[:8], rows), "optimizer": optax.sgd(0.0), "epochs": 2, "batch_size": 1}
    first, second = np.sqrt(fit(**options).history.steps["loss"]).reshape(2, 8)
    assert sorted(first) == sorted(second) == rows.tolist()
    assert len({tuple(first), tuple(second), tuple(rows)}) == 3


def test_the_seed_decides_everything():
    first, again, other = (fit(NOISY, batch_size=4, seed=seed).params for seed in (1, 1, 2))
    assert_identical(first, again)
    assert not np.allclose(first["dense_0"]["kernel"], other["dense_0"]["kernel"])


@pytest.mark.parametrize("data", [(X, Y), [(X[:8], Y[:8]), (X[8:], Y[8:])]])
def test_the_last_batch_causes_no_second_compile(data):
    traces = []
    optimizer = optax.inject_hyperparams(optax.adam)(learning_rate=0.1)
    fit(jaxdl.Sequential([spy(traces), *NOISY.layers]), data, optimizer, batch_size=8)
    assert traces == [(8, 3)]


def test_a_lone_last_row_leaves_the_running_statistics_alone():
    data = normal(33, 3), normal(33)
    after_one, after_two = (fit(NOISY, data, steps=n, batch_size=32) for n in (1, 2))
    assert_identical(after_two.state, after_one.state)
    assert after_two.history.steps["examples"].tolist() == [32, 1]


def test_steps_and_epochs():
    assert fit(steps=11, batch_size=4).history["step"] == [3, 6, 9, 11]
    assert fit(steps=11, epochs=1, batch_size=4).steps == 3
    assert fit(data=iter([(X, Y)] * 5), steps=2).steps == 2


@pytest.mark.parametrize("steps", [3, 20])
def test_a_bad_loss_stops_the_run_with_its_step(steps):
    batches = [(X, Y)] * 2 + [(X * np.nan, Y)] + [(X, Y)] * 20
    with pytest.raises(jaxdl.NonFiniteError, match="nan at step 3.*'input' holds a NaN") as caught:
        fit(data=batches, steps=steps)
    assert caught.value.step == 3


def test_a_last_update_that_is_not_finite_is_not_returned():
    with pytest.raises(jaxdl.NonFiniteError, match="After step 1, 'params/w/kernel'"):
        fit(optimizer=optax.sgd(np.inf), steps=1)


def test_given_variables_are_copied_and_checked():
    params, state = NOISY.init(KEY, X)
    before = jax.tree.map(np.array, (params, state))
    assert_identical(
        fit(NOISY, optimizer=optax.sgd(0.0), params=params, state=state).params, before[0]
    )
    assert_identical((params, state), before)
    with pytest.raises(ValueError, match="'w/kernel' is missing"):
        fit(params=params)
    with pytest.raises(ValueError, match="without state=.*batch_norm_0"):
        fit(NOISY.freeze("batch*"), params=params)


def test_frozen_layers_bypass_weight_decay():
    params, state = NOISY.init(KEY, X)
    optimizer = optax.adamw(0.1, weight_decay=0.5)
    result = fit(NOISY.freeze("dense_0", "batch*"), optimizer=optimizer, params=params, state=state)
    assert_identical((result.params["dense_0"], result.state), (params["dense_0"], state))
    assert not np.allclose(result.params["output_0"]["kernel"], params["output_0"]["kernel"])


def test_loss_fn_and_augment():
    def doubled(params, state, batch, **mode):
        loss, state = LINEAR.loss(params, state, batch, **mode)
        return 2 * loss, state

    def negated(key, batch):
        return jaxdl.MultiDataSet(-batch.features, batch.labels)  # forgets the row mask

    plain = fit(batch_size=4, validation=(X, Y))
    changed = fit(
        optimizer=optax.sgd(0.05),
        batch_size=4,
        loss_fn=doubled,
        augment=negated,
        validation=(-X, Y),
    )
    assert_close(-changed.params["w"]["kernel"], plain.params["w"]["kernel"])
    assert_close(changed.history["val_loss"][-1], 2 * plain.history["val_loss"][-1])


def test_plain_lines_when_not_on_a_terminal(capsys):
    fit(epochs=2, progress=True, validation=(X, Y))
    out = capsys.readouterr().out
    assert [line.split("  ")[:2] for line in out.splitlines()] == [
        ["epoch 1", "step 1"],
        ["epoch 2", "step 2"],
    ]
    assert "val_loss" in out
    assert "\x1b" not in out


def test_a_bar_on_a_terminal(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setenv("TERM", "xterm")
    fit(epochs=2, progress=True)
    assert "━" in terminal.getvalue()
    assert sys.stdout is terminal


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs must be a positive int"),
        ({"batch_size": 0.5}, "batch_size must be a positive int"),
        ({"data": X}, "pair"),
        ({"data": (X[:0], Y[:0])}, "no rows"),
        ({"data": iter([(X, Y)]), "epochs": 2}, "only once"),
        ({"data": [(X, Y), (X, Y * np.nan)]}, "In batch 2.*holds nan"),
        ({"optimizer": optax.adam}, r"optax.adam\(1e-3\)"),
        ({"net": LINEAR.freeze("*")}, "nothing to train"),
        ({"net": jaxdl.Sequential([L.Dense(1)])}, "End it with Output or Loss"),
        ({"loss_fn": lambda *a, **k: jnp.zeros(())}, "scalar loss, new state"),
        ({"augment": lambda key, batch: batch.features}, "must return a MultiDataSet"),
        ({"validation": (X, Y[:, [0, 0]])}, "labels must too"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(**options)


def test_importing_starts_no_backend_and_loads_no_extra():
    code = """
import sys, jax, jaxdl
heavy = {"orbax", "pyarrow", "duckdb", "pandas", "plotly", "tensorboardX", "pyspark", "torch"}
heavy |= {"equinox"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
assert jax.device_count("cpu") == 3
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_short_iterator_that_reuses_its_buffer():
    def batches():
        labels = np.zeros(10, "f4")
        for value in range(6):
            labels[:] = value
            yield X, labels

    result = fit(data=batches(), optimizer=optax.sgd(0.0), steps=99)
    assert result.history.steps["loss"].tolist() == [0, 1, 4, 9, 16, 25]


@pytest.mark.parametrize(
    ("validation", "message"), [((X[:, :1], Y), "do not fit"), (iter([(X, Y)]), "only once")]
)
def test_bad_validation_data_fails_before_any_training(validation, message):
    traces = []
    with pytest.raises(ValueError, match=message):
        fit(jaxdl.Sequential([spy(traces), *LINEAR.layers]), validation=validation)
    assert traces == []


def test_padding_rows_do_not_reach_a_users_activation_as_zeros():
    logged = fit(
        jaxdl.Sequential([L.Activation(jnp.log), *LINEAR.layers]), (np.exp(X), Y), batch_size=4
    )
    assert_close(logged.params, fit(batch_size=4).params)


def test_validation_on_labels_that_only_the_loss_fn_understands():
    net, data = jaxdl.Sequential([L.Output(2)]), (X, np.arange(10) % 3 - 1)

    def skip_unknown(params, state, batch, **mode):
        return net.loss(params, state, batch.replace(label_masks=batch.labels >= 0), **mode)

    result = fit(net, data, loss_fn=skip_unknown, validation=data)
    known = jaxdl.evaluate(net, result.params, {}, jaxdl.MultiDataSet(*data)[data[1] >= 0])
    assert result.history["val_accuracy"][-1] == known["accuracy"]


def test_validation_sees_a_loss_fn_that_has_changed_since_the_last_run():
    @dataclasses.dataclass  # mutable, and so not hashable
    class Constant:
        value: float

        def __call__(self, params, state, batch, **mode):
            return jnp.float32(self.value), state

    constant = Constant(1)

    def closure(*args, **mode):
        return constant(*args, **mode)

    for value, loss_fn in ((1, closure), (2, closure), (3, constant)):
        constant.value = value
        history = fit(epochs=1, loss_fn=loss_fn, validation=(X, Y)).history
        assert history["val_loss"] == history["loss"] == [value]


def test_an_error_says_which_option_it_is_about():
    with pytest.raises(ValueError, match=r"(?s)holds nan.*In the validation data"):
        fit(validation=(X, Y * np.nan))
    with pytest.raises(TypeError, match="validation takes data.*split"):
        fit(validation=0.2)
    with pytest.raises(TypeError, match="seed must be an int"):
        fit(seed=None)


def test_data_is_not_checksummed_for_nobody(monkeypatch):
    monkeypatch.delattr("jaxdl._util.trees.checksum")
    assert fit(steps=1).steps == 1


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("size", "row_mask"), [(4, None), (5, None), (6, np.arange(12) % 3 > 0)])
def test_batches_of_wide_rows_are_the_data_sets_own(order, size, row_mask):
    wide = np.asarray(normal(12, 50, 60), order=order)
    data = jaxdl.MultiDataSet({"wide": wide, "id": np.arange(12)}, -wide, row_mask=row_mask)
    found = list(Batches(data, size, lambda _: None).epoch(seed=3, start=1))
    assert_identical(found, list(data.batches(size, seed=3, start=1)))
    second_half = Batches(data, size, lambda _: None, share=(1, 2), devices=4).epoch(3, 1)
    assert_identical(list(second_half), [batch.pad(8)[4:] for batch in found])


def test_a_batch_of_one_row_is_warned_of_though_it_is_padded_to_the_devices():
    net = jaxdl.Sequential([L.Dense(2), L.BatchNorm(), L.Output(1, loss="mse")])
    with pytest.warns(UserWarning, match="nothing before it can learn"):
        fit(net, batch_size=1, steps=1, strategy=jaxdl.parallel.AllReduce())
