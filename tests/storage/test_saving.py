import dataclasses
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdl
from jaxdl import layers as L
from jaxdl import losses
from tests.helpers import assert_close, assert_identical, normal
from tests.layers.full_catalog import every_layer
from tests.network.test_graph import KEY, X, siamese, two_heads

STORED = Path(__file__).parents[1] / "stored"
NET = jaxdl.Sequential([L.Dense(2), L.BatchNorm(), L.Output(2)])


@every_layer
def test_every_layer_comes_back(entry, tmp_path):
    net, variables = entry.net(), entry.variables()
    jaxdl.save(tmp_path, net, *variables)
    custom = {f"it.{name}": getattr(entry.layer, name, None) for name in ("module", "function")}
    model = jaxdl.load(tmp_path, custom=custom)
    assert_identical((model.params, model.state), variables)
    assert model.net == net


@pytest.mark.parametrize(
    "net",
    [
        two_heads(),
        siamese(compute_dtype=jnp.bfloat16, remat="left", l2=0.5, activation=jax.nn.relu).freeze(
            "*norm*"
        ),
        jaxdl.Graph(
            ['é "x"', "loss"],
            {
                "place": (L.Merge(), 'é "x"', "loss"),
                "type": (L.Loss(losses.Huber(delta=np.inf)), "place"),
            },
            ["type"],
        ),
    ],
)
def test_networks_come_back_equal(net, tmp_path):
    variables = net.init(KEY, [X, X])
    jaxdl.save(tmp_path / "new" / "folder", net, *variables)
    model = jaxdl.load(tmp_path / "new" / "folder")
    assert model.net == net
    assert_identical(model.predict([X, X]), jaxdl.predict(net, *variables, [X, X]))


@dataclasses.dataclass(frozen=True)
class Odd(L.Layer):
    sizes: tuple

    def init(self, key, x):
        params = {"a.b": jnp.ones(2, jnp.bfloat16), "list": [jnp.zeros(0), jnp.float32(3)]}
        return params, {"count": jnp.int32(7)}

    def apply(self, params, state, ctx, x):
        return L.Result(x * params["list"][1])


def halve(x):
    return x / 2


def test_layers_and_functions_of_ones_own_are_found_by_name(tmp_path):
    double, triple = (lambda x: 2 * x), (lambda x: 3 * x)
    net = jaxdl.Sequential([Odd((1, 2)), L.Activation(halve), L.Lambda(double), L.Lambda(triple)])
    variables = net.init(KEY, X)
    jaxdl.save(tmp_path, net, *variables)
    with pytest.raises(ValueError, match="custom={'Odd': ..., 'halve': ..., 'lambda_0.function': "):
        jaxdl.load(tmp_path)
    model = jaxdl.load(
        tmp_path,
        custom={
            "Odd": Odd,
            "halve": halve,
            "lambda_0.function": double,
            "lambda_1.function": triple,
        },
    )
    assert model.net == net
    assert_identical((model.params, model.state), variables)
    assert model.params["odd_0"]["a.b"].dtype == jnp.bfloat16
    assert_close(model.predict(X), 9 * X)


def test_two_functions_of_one_name_are_not_confused(tmp_path):
    def times(factor):
        def scale(x):
            return factor * x

        return scale

    jaxdl.save(tmp_path, jaxdl.Sequential([L.Lambda(times(2)), L.Lambda(times(3))]), {}, {})
    with pytest.raises(ValueError, match="'lambda_0.function'.*'lambda_1.function'"):
        jaxdl.load(tmp_path, custom=[times(2)])


@pytest.fixture
def saved(tmp_path):
    jaxdl.save(tmp_path, NET, *NET.init(KEY, X))
    return tmp_path


@pytest.mark.parametrize(
    "step", ["jaxdl.network.weights.save_file", "pathlib.Path.replace", "shutil.rmtree"]
)
def test_an_overwrite_that_dies_leaves_a_whole_model(step, saved, monkeypatch):
    old, new = NET.init(KEY, X), NET.init(jax.random.key(1), X)
    (saved / "notes.txt").write_text("mine")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(step, lambda *args, **options: 1 / 0)
        jaxdl.save(saved, NET, *new)
    assert_identical(jaxdl.load(saved).params, (new if "rmtree" in step else old)[0])
    jaxdl.save(saved, NET, *new)
    assert sorted(file.suffix for file in saved.iterdir()) == [".json", ".safetensors", ".txt"]


def edit_manifest(change):
    def spoil(folder):
        (folder / "model.json").write_text(change((folder / "model.json").read_text()))

    return spoil


def edit_weights(change):
    def spoil(folder):
        (file,) = folder.glob("*.safetensors")
        file.write_bytes(change(file.read_bytes()))

    return spoil


@pytest.mark.parametrize(
    ("spoil", "reason", "message"),
    [
        (edit_weights(lambda data: data[:-9]), "damaged", "not a whole safetensors file"),
        (edit_weights(lambda data: data[:-1] + b"\x01"), "damaged", "checksum"),
        (lambda folder: next(folder.glob("weights*")).unlink(), "damaged", "is missing"),
        (lambda folder: (folder / "model.json").unlink(), "damaged", "model.json is missing"),
        (edit_manifest(lambda text: text[:99]), "damaged", "not JSON"),
        (
            edit_manifest(lambda text: text.replace('"Dense"', '"os.system"')),
            "damaged",
            "'os.system'.*unknown",
        ),
        (
            edit_manifest(lambda text: text.replace('"weights-', '"../weights-')),
            "damaged",
            "is missing",
        ),
        (
            edit_manifest(lambda text: text.replace('"version": 1', '"version": 2')),
            "newer",
            "Upgrade",
        ),
        (edit_manifest(lambda text: '{"format": "layers-model"}'), "foreign", "not a jaxdl model"),
        (
            lambda folder: [file.unlink() for file in folder.iterdir()],
            "foreign",
            "not a jaxdl model",
        ),
    ],
)
def test_a_bad_folder_says_what_is_wrong(spoil, reason, message, saved):
    spoil(saved)
    with pytest.raises(jaxdl.FormatError, match=message) as caught:
        jaxdl.load(saved)
    assert caught.value.reason == reason


def test_a_manifest_saved_by_a_windows_editor(saved):
    text = (saved / "model.json").read_text()
    (saved / "model.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert jaxdl.load(saved).net == NET


def test_saving_refuses_to_lose_anything(tmp_path):
    params, state = NET.init(KEY, X)
    with pytest.raises(ValueError, match="batch_norm_0 are missing"):
        jaxdl.save(tmp_path, NET, params, {})
    with pytest.raises(ValueError, match="is a URL"):
        jaxdl.save("nowhere://bucket/model", NET, params, state)
    (tmp_path / "model.json").write_text("{}")
    with pytest.raises(jaxdl.FormatError, match="something else wrote it"):
        jaxdl.save(tmp_path, NET, params, state)


def test_the_stored_sample_of_version_1(tmp_path):
    shutil.copytree(STORED / "model-1", tmp_path, dirs_exist_ok=True)
    recorded = json.loads((tmp_path / "predictions.json").read_text())
    inputs = {name: np.array(value) for name, value in recorded["inputs"].items()}
    assert_close(jaxdl.load(tmp_path).predict(inputs), np.array(recorded["outputs"]))


def test_export_takes_any_number_of_rows_after_serialising():
    nodes = {
        "conv": (
            jaxdl.Sequential([L.Conv2D(2, 3), L.BatchNorm(), L.MaxPool2D(2), L.Flatten()]),
            "image",
        ),
        "rnn": (L.GRU(2, return_sequences=False), "steps"),
        "both": (L.Merge(), "conv", "rnn"),
        "out": (L.Output(3), "both"),
    }
    net = jaxdl.Graph(["image", "steps"], nodes, ["out"])
    inputs, masks = (
        {"image": normal(5, 4, 4, 1), "steps": normal(5, 3, 2)},
        {"steps": normal(5, 3) > 0},
    )
    variables = net.init(KEY, inputs)
    sample = jax.tree.map(lambda a: a[:2], (inputs, masks))
    exported = jaxdl.export(
        net, *variables, sample[0], masks=sample[1], platforms=["cpu", "cuda", "tpu"]
    )
    found = jax.export.deserialize(exported.serialize()).call(inputs, masks)
    assert_close(found, jaxdl.predict(net, *variables, inputs, masks=masks))
