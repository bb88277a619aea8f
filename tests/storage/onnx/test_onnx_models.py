"""The model's inputs and outputs, its file, and what is refused."""

import errno
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import jaxdl
from jaxdl import layers as L
from jaxdl._util import files
from jaxdl.storage.onnx import writing
from tests.helpers import assert_close, normal
from tests.pretrained import checkpoints
from tests.storage.onnx.running import (
    assert_predicts,
    ragged_mask,
    random_variables,
    run,
    session,
)

X = normal(3, 40)
DENSE = jaxdl.Sequential([L.Dense(20, activation="relu"), L.Output(3)])


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.onnx"


def exported(file, net, inputs, masks=None):
    variables = random_variables(net, inputs)
    jaxdl.export_onnx(file, net, *variables, inputs, masks=masks)
    return session(file), variables


def signature(values):
    return {value.name: (value.type, *value.shape) for value in values}


def ids(*shape):
    return np.random.default_rng(0).integers(0, 6, shape)


def test_names_dtypes_and_free_sizes(file):
    nodes = {
        "words": (L.Embedding(6, 4), "text"),
        "read": (L.CrossAttention(2), "words", "memory"),
        "tags": (L.Output(3), "read"),
        "price": (L.Output(1, loss="poisson"), "extra"),
    }
    net = jaxdl.Graph(["text", "memory", "extra"], nodes, ["tags", "price"])

    def data(rows, steps, remembered):
        inputs = {"text": ids(rows, steps), "memory": normal(rows, remembered, 2)}
        inputs["extra"] = normal(rows, 2, dtype=np.float64)
        return inputs, {"memory": ragged_mask(rows, remembered), "extra": np.arange(rows) != 2}

    model, variables = exported(file, net, *data(1, 4, 4))
    assert signature(model.get_inputs()) == {
        "text": ("tensor(int64)", "rows", "time_0"),
        "memory": ("tensor(float)", "rows", "time_1", 2),
        "memory_mask": ("tensor(bool)", "rows", "time_1"),
        "extra": ("tensor(double)", "rows", 2),
        "extra_mask": ("tensor(bool)", "rows"),
    }
    assert signature(model.get_outputs()) == {
        "tags": ("tensor(float)", "rows", "time_0", 3),
        "price": ("tensor(float)", "rows", 1),
    }
    assert_predicts(model, net, variables, *data(5, 1, 6))


def test_a_length_that_must_stay_is_declared_with_its_reason(file):
    net = jaxdl.Sequential([L.Flatten(), L.Dense(2, name="head")])
    model, _ = exported(file, net, normal(2, 5, 3))
    assert model.get_inputs()[0].shape == ["rows", 5, 3]
    assert "Layer 'head' (Dense)" in onnx.load(file).graph.input[0].doc_string


def test_a_language_model_with_adapters_at_any_length(file, tmp_path):
    start = jaxdl.from_pretrained(checkpoints.write(tmp_path / "gpt2"))
    tuned = start.lora("*/query/kernel", "*/mlp/dense_0/kernel", rank=2)
    model, variables = exported(file, tuned.net, ids(1, 3), ragged_mask(1, 3))
    assert_predicts(model, tuned.net, variables, ids(4, 10), ragged_mask(4, 10))

    def is_nan(text):
        return np.isnan(run(model, tuned.net, text, np.ones(text.shape, bool))).any()

    assert not is_nan(ids(1, 10))
    assert is_nan(ids(1, 11))
    assert all(is_nan(np.array([[1, bad]])) for bad in (-1, checkpoints.VOCABULARY, 2**32 + 1))


def test_no_rows(file):
    model, _ = exported(file, DENSE, X[:0])
    assert run(model, DENSE, X[:0]).shape == (0, 3)


def test_float64_is_computed_in_float32(file, x64):
    net = jaxdl.Sequential([L.Embedding(6, 4), L.SelfAttention(2, window=2), L.LastTimeStep()])
    variables = jax.tree.map(np.float64, random_variables(net, ids(1, 3)))
    jaxdl.export_onnx(file, net, *variables, ids(1, 3), masks=ragged_mask(1, 3))
    assert_predicts(session(file), net, variables, ids(3, 4), ragged_mask(3, 4))


@pytest.mark.parametrize(
    ("function", "operation"),
    [
        (jax.lax.lgamma, "'lgamma'"),
        (lambda x: jnp.fft.fft(x).real, "'.*' on complex64"),
        (lambda x: jax.lax.while_loop(lambda y: y.sum() > 1, lambda y: y / 2, x), "'while'"),
        (lambda x: jax.lax.map(jax.lax.digamma, x), "'digamma'"),
    ],
)
def test_a_refusal_names_the_layer_and_the_operation(file, function, operation):
    inner = jaxdl.Sequential([L.Lambda(function, name="odd"), L.Scale(2.0)], name="block")
    with pytest.raises(ValueError, match=rf"Layer 'block/odd' \(Lambda\) uses {operation}, which"):
        jaxdl.export_onnx(file, jaxdl.Sequential([inner]), {}, {}, X)
    assert not file.exists()


@pytest.mark.parametrize(
    "function",
    [jnp.squeeze, lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)],
)
def test_a_layer_that_cannot_take_a_row_at_a_time_is_named(file, function):
    net = jaxdl.Sequential([L.Lambda(function, name="odd")])
    with pytest.raises(ValueError, match=r"on one row, .* Layer 'odd' \(Lambda\)"):
        jaxdl.export_onnx(file, net, {}, {}, X)


def test_what_no_output_needs_is_not_refused(file):
    net = jaxdl.Sequential([L.Lambda(lambda x: jax.jit(lambda: (jax.lax.lgamma(x), 2 * x))()[1])])
    jaxdl.export_onnx(file, net, {}, {}, X)
    assert_close(run(session(file), net, X), 2 * X)


def test_bad_input(file):
    variables = random_variables(DENSE, X)
    with pytest.raises(ValueError, match="Layer 'dense_0' .* params do not fit"):
        jaxdl.export_onnx(file, DENSE, *variables, X[:, :5])
    with pytest.raises(ValueError, match=r"its mask must be \(3,\) or"):
        jaxdl.export_onnx(file, DENSE, *variables, X, masks=np.ones((3, 2), bool))
    with pytest.raises(TypeError, match="params must be the dict"):
        jaxdl.export_onnx(file, DENSE, None, {}, X)
    with pytest.raises(TypeError, match="'input' is complex64"):
        jaxdl.export_onnx(file, DENSE, *variables, X * 1j)
    with pytest.raises(TypeError, match="For a Model, pass model.net"):
        jaxdl.export_onnx(file, jaxdl.Model(DENSE, *variables), *variables, X)
    with pytest.raises(IsADirectoryError, match="Name a file"):
        jaxdl.export_onnx(file.parent, DENSE, *variables, X)
    net = jaxdl.Graph(["x"], {"x_mask": (L.Scale(2.0), "x")}, ["x_mask"])
    with pytest.raises(ValueError, match="two values named 'x_mask'"):
        jaxdl.export_onnx(file, net, {}, {}, X, masks=np.ones(3, bool))
    assert not list(file.parent.iterdir())


def test_large_weights_lie_beside_the_model_and_are_replaced_with_it(file, monkeypatch):
    def names():
        return {each.name for each in file.parent.iterdir()}

    monkeypatch.setattr(writing, "_MOST_INLINE_BYTES", 1000)
    file.with_name("model.onnx.data").write_text("someone else's")
    exported(file, DENSE, X)
    first = names()
    model, variables = exported(file, DENSE, X)
    assert len(names()) == len(first) == 3
    assert names() & first == {"model.onnx", "model.onnx.data"}
    assert_predicts(model, DENSE, variables, X)


@pytest.mark.parametrize("most_inline", [1000, 10**6])
def test_a_full_disk_leaves_the_old_model(file, monkeypatch, most_inline):
    def fail(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    def contents():
        return {each.name: each.read_bytes() for each in file.parent.iterdir()}

    monkeypatch.setattr(writing, "_MOST_INLINE_BYTES", most_inline)
    _, variables = exported(file, DENSE, X)
    before = contents()
    monkeypatch.setattr(files, "sync", fail)
    with pytest.raises(OSError, match="No space"):
        jaxdl.export_onnx(file, DENSE, *jax.tree.map(np.negative, variables), X)
    assert contents() == before


def test_without_the_extra(file, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ModuleNotFoundError, match="pip install onnx"):
        jaxdl.export_onnx(file, DENSE, {}, {}, X)


@pytest.mark.slow
def test_importing_jaxdl_does_not_load_it():
    code = "import sys, jaxdl; assert 'onnx' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
