"""Tiny random checkpoints that transformers wrote, with unusual options, give its results."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxdl
from jaxdl import layers as L
from jaxdl._util import paths
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.slow

IDS = np.random.default_rng(0).integers(3, 40, (3, 7))
TYPES = np.random.default_rng(1).integers(0, 2, IDS.shape)
MASK = np.arange(7) < np.array([[7], [4], [1]])

TEXT = {"vocab_size": 40, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL = {
    "GPT2": {**TEXT, "n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 20},
    "Llama": {**TEXT, **SIZES, "intermediate_size": 12},
    "Bert": {**TEXT, **SIZES, "intermediate_size": 12, "max_position_embeddings": 20},
    "ViT": {**SIZES, "intermediate_size": 12, "image_size": 8, "patch_size": 4},
    "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 12], "depths": [1, 2]},
}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CASES = [
    ("GPT2Model", {"n_inner": 10, "activation_function": "relu", "scale_attn_weights": False}),
    ("GPT2LMHeadModel", {"scale_attn_by_inverse_layer_idx": True, "layer_norm_epsilon": 0.1}),
    ("GPT2LMHeadModel", {"tie_word_embeddings": False, "reorder_and_upcast_attn": True}),
    ("GPT2ForSequenceClassification", {"num_labels": 3, "pad_token_id": int(IDS[0, -1])}),
    ("GPT2ForTokenClassification", {"num_labels": 5, "is_causal": False}),
    ("LlamaModel", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "head_dim": 6}),
    ("LlamaForCausalLM", {"num_key_value_heads": 2, "tie_word_embeddings": True}),
    ("LlamaForSequenceClassification", {"num_labels": 1, "pad_token_id": 0, "rms_norm_eps": 0.1}),
    ("LlamaForTokenClassification", {"num_key_value_heads": 1, "is_causal": False}),
    ("BertModel", {"type_vocab_size": 3, "hidden_act": "gelu_new", "layer_norm_eps": 0.1}),
    ("BertForMaskedLM", {}),
    ("BertForPreTraining", {"tie_word_embeddings": False}),
    ("BertLMHeadModel", {"is_decoder": True, "hidden_act": "mish"}),
    ("BertForSequenceClassification", {"num_labels": 3}),
    ("BertForTokenClassification", {"num_labels": 4, "hidden_act": "leaky_relu"}),
    ("ViTModel", {"image_size": [8, 13], "patch_size": [2, 4], "num_channels": 1, "head_dim": 2}),
    ("ViTForImageClassification", {"qkv_bias": False, "num_labels": 3, "hidden_act": "hardswish"}),
    ("ViTForImageClassification", {"num_labels": 0}),
    ("ResNetModel", {"layer_type": "basic", "downsample_in_first_stage": True, "num_channels": 2}),
    ("ResNetForImageClassification", {"downsample_in_bottleneck": True, "hidden_act": "silu"}),
    ("ResNetForImageClassification", {"num_labels": 5}),
]


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def transformers(torch):
    return pytest.importorskip("transformers")


@pytest.fixture
def write(torch, transformers, tmp_path):
    def write(architecture, options, dtype="float32", **saving):
        """With every weight away from its initial value, which could hide a mistake."""
        family = next(family for family in SMALL if architecture.startswith(family))
        config = getattr(transformers, f"{family}Config")(**SMALL[family] | options)
        theirs = getattr(transformers, architecture)(config).eval()
        torch.manual_seed(0)
        for name, tensor in theirs.state_dict().items():
            if tensor.is_floating_point():
                tensor.uniform_(0.5, 2) if name.endswith("_var") else tensor.normal_(0, 0.4)
        theirs.to(getattr(torch, dtype)).save_pretrained(tmp_path, **saving)
        return type(theirs).from_pretrained(tmp_path, dtype=torch.float32)

    return write


def compare(torch, theirs, model):
    config, real = theirs.config, ...
    if "pixel_values" in model.net.inputs:
        size = np.broadcast_to(getattr(config, "image_size", (19, 22)), 2)
        inputs, masks = normal(2, *size, config.num_channels), None
        given = {"pixel_values": inputs.transpose(0, 3, 1, 2)}
    else:
        inputs = {n: {"input_ids": IDS, "token_type_ids": TYPES}[n] for n in model.net.inputs}
        if "SequenceClassification" in type(theirs).__name__:
            inputs["input_ids"] = np.where(MASK, IDS, config.pad_token_id)
        else:
            real = MASK
        masks, given = {"input_ids": MASK}, inputs | {"attention_mask": MASK.astype(int)}
    with torch.no_grad():
        expected = theirs(**{name: torch.tensor(a) for name, a in given.items()})[0].numpy()
    expected = expected.transpose(0, 2, 3, 1) if expected.ndim == 4 else expected
    found, _ = jax.jit(model.net.apply)(model.params, model.state, inputs, masks=masks)
    assert_close(np.asarray(found)[real], expected[real], 2e-5)


@pytest.mark.parametrize(("architecture", "options"), CASES, ids=[case[0] for case in CASES])
def test_outputs_and_parameter_counts(torch, write, tmp_path, architecture, options):
    theirs, model = write(architecture, options), jaxdl.from_pretrained(tmp_path)
    compare(torch, theirs, model)
    unused = ["seq_relationship", "pooler"] if "pooler" not in model.params else []
    unused += ["cls.predictions.bias"] * (not options.get("tie_word_embeddings", True))
    counts = [p.numel() for n, p in theirs.named_parameters() if not any(u in n for u in unused)]
    assert sum(leaf.size for leaf in jax.tree.leaves(model.params)) == sum(counts)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 30.0}},
        {"rope_parameters": {**LLAMA_3, "rope_theta": 9.0, "original_max_position_embeddings": 30}},
        {"rope_theta": 30.0, "rope_scaling": {"type": "linear", "factor": 3.0}},
        {"rope_theta": 9.0, "rope_scaling": LLAMA_3, "max_position_embeddings": 40},
    ],
)
def test_rotary_positions_in_both_spellings(torch, write, tmp_path, rope):
    architecture = type(write("LlamaModel", {"head_dim": 8, "num_hidden_layers": 1}))
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    (tmp_path / "config.json").write_text(json.dumps(config | rope))
    compare(torch, architecture.from_pretrained(tmp_path), jaxdl.from_pretrained(tmp_path))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_shards_in_half_precision(torch, write, tmp_path, dtype):
    theirs = write("LlamaForCausalLM", {}, dtype, max_shard_size="2KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    compare(torch, theirs, jaxdl.from_pretrained(tmp_path))


def test_older_and_newer_names_of_tensors(torch, write, tmp_path):
    file = tmp_path / "model.safetensors"
    theirs = write("BertForMaskedLM", {"num_hidden_layers": 1})
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in load_file(file).items()
    }
    save_file({name.removeprefix("bert."): tensor for name, tensor in old.items()}, file)
    compare(torch, theirs, jaxdl.from_pretrained(tmp_path))

    theirs = write("ViTModel", {"num_hidden_layers": 1})
    save_file({name: tensor.numpy() for name, tensor in theirs.state_dict().items()}, file)
    compare(torch, theirs, jaxdl.from_pretrained(tmp_path))


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("GPT2ForTokenClassification", {"attn_pdrop": 0.2, "resid_pdrop": 0.3, "embd_pdrop": 0.4}),
        ("LlamaForTokenClassification", {"attention_dropout": 0.2, "classifier_dropout": 0.3}),
        ("BertForSequenceClassification", {"hidden_dropout_prob": 0.2, "classifier_dropout": 0.3}),
        ("ViTModel", {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.3}),
    ],
)
def test_dropout_comes_in_the_same_order_at_the_same_rates(
    torch, write, tmp_path, monkeypatch, architecture, options
):
    theirs, net, rates = write(architecture, options), jaxdl.from_pretrained(tmp_path).net, []
    theirs.set_attn_implementation("eager")
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, p, *_, **__: rates.append(p) or x)
    theirs.train()(torch.tensor(IDS) if "input_ids" in net.inputs else torch.zeros(1, 3, 8, 8))
    layers = [s.layer for s in net.plan.steps if isinstance(s.layer, L.Dropout | L.SelfAttention)]
    assert [getattr(layer, "rate", None) or layer.dropout for layer in layers] == rates


def test_a_resnet_trains_its_statistics_alike(torch, write, tmp_path):
    theirs, x = write("ResNetModel", {}).train(), normal(4, 16, 16, 3)
    model = jaxdl.from_pretrained(tmp_path)
    theirs(torch.tensor(x.transpose(0, 3, 1, 2)))
    _, state = jax.jit(lambda *a: model.net.apply(*a, train=True))(model.params, model.state, x)
    mean = theirs.encoder.stages[1].layers[0].shortcut.normalization.running_mean
    assert_close(paths.get(state, "stage_1/block_0/shortcut/norm/mean"), mean.numpy())


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("GPT2LMHeadModel", {"tie_word_embeddings": False}),
        ("LlamaForCausalLM", {"num_key_value_heads": 2}),
    ],
)
def test_greedy_text(torch, write, tmp_path, architecture, options):
    theirs, model = write(architecture, options), jaxdl.from_pretrained(tmp_path)
    prompts = [ids[real].tolist() for ids, real in zip(IDS, MASK, strict=True)]
    found = jaxdl.generate(model.net, model.params, model.state, prompts, max_new_tokens=9)
    for prompt, new in zip(prompts, found, strict=True):
        expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=9, eos_token_id=None)
        assert prompt + list(new) == expected[0].tolist()
