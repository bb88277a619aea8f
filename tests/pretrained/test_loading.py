"""What from_pretrained reads and what it refuses. The hub is a stand-in, or is offline."""

import json
import sys

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from huggingface_hub import constants, errors
from safetensors.numpy import save_file

import jaxdl
from tests.helpers import assert_close, assert_identical
from tests.pretrained.checkpoints import TENSORS, logits, write

TABLE = TENSORS["wte.weight"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return jaxdl.from_pretrained(write(tmp_path_factory.mktemp("gpt2")))


def without(name):
    return {other: tensor for other, tensor in TENSORS.items() if other != name}


def write_shards(folder, tensors):
    places = {name: f"part-{n % 2}.safetensors" for n, name in enumerate(tensors)}
    write(folder, None)
    for shard in set(places.values()):
        save_file({n: t for n, t in tensors.items() if places[n] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def refusal(name, kind=ValueError, **options):
    with pytest.raises(kind) as raised:
        jaxdl.from_pretrained(name, **options)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def test_it_computes_what_the_paper_says(model):
    ids = np.array([3, 1, 4, 1, 5, 9])
    assert_close(jax.jit(model.net.apply)(model.params, {}, ids[None])[0][0], logits(ids))


@pytest.mark.parametrize(
    "tensors",
    [
        {f"transformer.{name}": tensor for name, tensor in TENSORS.items()},
        {**without("ln_f.bias"), "ln_f.beta": TENSORS["ln_f.bias"]},
        {**without("wte.weight"), "lm_head.weight": TABLE},
        {**TENSORS, "lm_head.weight": TABLE, "h.0.attn.bias": np.ones((1, 1, 3, 3), bool)},
    ],
)
def test_other_spellings_and_harmless_tensors(model, tmp_path, tensors):
    assert_identical(jaxdl.from_pretrained(write(tmp_path, tensors)).params, model.params)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_shards_in_half_precision_become_float32(model, tmp_path, dtype):
    write_shards(tmp_path, {name: tensor.astype(dtype) for name, tensor in TENSORS.items()})
    params = jaxdl.from_pretrained(str(tmp_path)).params
    assert {leaf.dtype for leaf in jax.tree.leaves(params)} == {np.dtype("float32")}
    assert_identical(params, jax.tree.map(lambda a: np.asarray(a).astype(dtype), model.params))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (without("ln_f.bias"), "'ln_f.bias' is missing"),
        ({**TENSORS, "h.1.ln_1.bias": TABLE[0]}, "'h.1.ln_1.bias' would go unused"),
        ({**TENSORS, "h.0.attn.c_attn.lora.bias": TABLE[0]}, "would go unused"),
        ({**TENSORS, "wte.weight": TABLE.reshape(8, 12)}, "is (8, 12), expected (12, 8)"),
        ({**TENSORS, "wte.weight": TABLE.astype(np.int8)}, "'wte.weight' is stored as I8"),
        ({**TENSORS, "transformer.wte.weight": TABLE}, "'wte.weight' twice"),
        ({**TENSORS, "lm_head.weight": -TABLE}, "tie_word_embeddings"),
    ],
)
def test_weights_that_do_not_fit_are_named(tmp_path, tensors, message):
    assert message in refusal(write(tmp_path, tensors))


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gpt2", "model_type", "t5"),
        ("gpt2", "architectures", ["GPT2DoubleHeadsModel"]),
        ("gpt2", "activation_function", "quick_gelu"),
        ("gpt2", "add_cross_attention", True),
        ("gpt2", "pruned_heads", {"0": [1]}),
        ("gpt2", "auto_map", {"AutoModel": "own.Model"}),
        ("gpt2", "n_layer", "2"),
        ("gpt2", "attn_pdrop", 1.5),
        ("gpt2", "scale_attn_weights", "no"),
        ("llama", "quantization_config", {"quant_method": "gptq"}),
        ("llama", "rope_scaling", {"type": "dynamic", "factor": 2.0}),
        ("llama", "rope_scaling", {"type": "linear"}),
        ("llama", "rope_parameters", {"rope_type": "yarn", "factor": 2.0}),
        ("llama", "rope_parameters", {"partial_rotary_factor": 0.5}),
        ("llama", "rope_interleaved", True),
        ("llama", "sliding_window", 4),
        ("bert", "position_embedding_type", "relative_key"),
        ("vit", "patch_size", [2, 2, 2]),
        ("resnet", "layer_type", "preactivation"),
        ("resnet", "depths", [1, 1]),
    ],
)
def test_an_option_is_refused_by_name_before_the_weights_are_sought(tmp_path, family, key, value):
    write(tmp_path, None, **{"model_type": family, "architectures": None, key: value})
    assert key in refusal(tmp_path)


def test_missing_and_damaged_files(tmp_path):
    assert "neither a folder" in refusal(tmp_path / "absent", FileNotFoundError)
    assert "has no config.json" in refusal(tmp_path, FileNotFoundError)
    (tmp_path / "config.json").write_text("{")
    assert "config.json is not JSON" in refusal(tmp_path)
    (write(tmp_path, None) / "pytorch_model.bin").touch()
    assert "Pickles" in refusal(tmp_path, FileNotFoundError)
    assert "revision= is for a name" in refusal(tmp_path, revision="main")

    shard = write_shards(tmp_path, TENSORS) / "part-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-4])
    assert "part-1.safetensors is not a whole" in refusal(tmp_path)
    shard.unlink()
    assert "has no part-1.safetensors" in refusal(tmp_path, FileNotFoundError)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../b"}}')
    assert "files beside it" in refusal(tmp_path)


def test_offline_it_reads_the_cache_or_says_that_it_cannot(model, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    assert "config.json is not in the cache" in refusal("someone/tiny", ConnectionError)

    cached, commit = tmp_path / "models--someone--tiny", "a" * 40
    write(cached / "snapshots" / commit, None)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    assert "model.safetensors is not in the cache" in refusal("someone/tiny", ConnectionError)
    write_shards(cached / "snapshots" / commit, TENSORS)
    assert_identical(jaxdl.from_pretrained("someone/tiny").params, model.params)


def fake(kind):
    """The hub's errors are built from a response, of which there is none."""
    error = kind.__new__(kind)
    error.args = ("503 Server Error.\n\nRequest ID: 1",)
    return error


def test_all_files_come_from_one_commit_and_no_others_are_fetched(tmp_path, monkeypatch):
    folder, asked = write_shards(tmp_path / "commit", TENSORS), []

    def download(name, file, revision):
        asked.append((file, revision))
        if not (folder / file).exists():
            raise fake(errors.RemoteEntryNotFoundError)
        return str(folder / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    jaxdl.from_pretrained("someone/tiny", revision="v1")
    assert asked[0] == ("config.json", "v1")
    assert all("safetensors" in file and revision == "commit" for file, revision in asked[1:])


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (errors.GatedRepoError, FileNotFoundError, "hf auth login"),
        (errors.RevisionNotFoundError, FileNotFoundError, "no revision 'v1'"),
        (errors.RemoteEntryNotFoundError, FileNotFoundError, "has no config.json"),
        (errors.HfHubHTTPError, ConnectionError, "503 Server Error"),
    ],
)
def test_what_the_hub_answers_becomes_one_line(monkeypatch, error, kind, message):
    def download(*_, **__):
        raise fake(error)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert message in refusal("someone/tiny", kind, revision="v1")


def test_only_a_name_needs_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    jaxdl.from_pretrained(write(tmp_path))
    assert "pip install huggingface_hub" in refusal("someone/tiny", ModuleNotFoundError)
