"""Llama (Touvron and others, 2023), and the models that share its layout, such as SmolLM."""

import numpy as np

from jaxdl import layers as L
from jaxdl.pretrained import parts
from jaxdl.pretrained.blueprint import Blueprint
from jaxdl.pretrained.config import Config

SPELLINGS = {r"^model\.": ""}
_HEADS = {
    "LlamaModel": "",
    "LlamaForCausalLM": "lm_head",
    "LLaMAForCausalLM": "lm_head",
    "LlamaForSequenceClassification": "score",
    "LlamaForTokenClassification": "score",
}
_BLOCK = {
    "attention_norm": "input_layernorm",
    **{f"attention/{p}": f"self_attn.{p[0]}_proj" for p in ("query", "key", "value", "out")},
    "mlp_norm": "post_attention_layernorm",
    "mlp/gate": "mlp.gate_proj",
    "mlp/dense_0": "mlp.up_proj",
    "mlp/dense_1": "mlp.down_proj",
}


def build(config: Config) -> Blueprint:
    architecture = config.architecture(*_HEADS)
    width, depth = config.size("hidden_size", 4096), config.size("num_hidden_layers", 32)
    heads = config.size("num_attention_heads", 32)
    head_size = config.size("head_dim", width // heads)
    table = L.Embedding(config.size("vocab_size", 32000), width)
    norm = L.RMSNorm(epsilon=config.number("rms_norm_eps", 1e-6))
    attention = L.SelfAttention(
        heads,
        head_size=head_size,
        kv_heads=config.size("num_key_value_heads", heads),
        causal=config.flag("is_causal", True),
        rope=_rope(config, head_size),
        dropout=config.rate("attention_dropout", 0.0),
        use_bias=config.flag("attention_bias", False),
    )
    inner, use_bias = config.size("intermediate_size", 11008), config.flag("mlp_bias", False)
    mlp = parts.chain(
        "input",
        gate=L.Dense(inner, activation=config.activation("hidden_act", "silu"), use_bias=use_bias),
        dense_0=(L.Dense(inner, use_bias=use_bias), "input"),
        product=(L.ElementWise("product"), "gate", "dense_0"),
        dense_1=L.Dense(width, use_bias=use_bias),
    )
    block = parts.block(attention, mlp, norm, dropout=0.0)

    layers: parts.Chain = {"embedding": table}
    layers |= {f"block_{n}": block for n in range(depth)}
    layers["norm"] = norm
    tied = config.flag("tie_word_embeddings", False)
    if _HEADS[architecture] == "lm_head":
        layers["head"] = parts.language_head(table, tied)
    elif architecture != "LlamaModel":
        layers |= parts.decoder_classifier(config, architecture)

    names = {"embedding": "embed_tokens", "norm": "norm", "head": _HEADS[architecture]}
    return Blueprint(
        parts.chain("input_ids", **layers),
        parts.IDS,
        names | parts.block_names(depth, "layers", _BLOCK),
        ties={"embed_tokens.weight": "lm_head.weight"} if tied else {},
        harmless=("*rotary_emb.inv_freq",),  # they follow from the config
    )


def _rope(config: Config, head_size: int) -> float | list[float]:
    """The base, or the frequencies if they are scaled for longer texts."""
    rope = config.section(
        "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    )
    config.forbid("rope_interleaved")
    for options in (config, rope):
        options.choice("partial_rotary_factor", 1, [1])
    if "full_attention" in rope.values:
        rope.refuse("full_attention", "absent, with one set of parameters for all layers")
    base = rope.number("rope_theta", config.number("rope_theta", 10_000))
    key = "rope_type" if "rope_type" in rope.values else "type"
    kind = rope.choice(key, "default", ("default", "linear", "llama3"))
    if kind == "default":
        return base
    frequencies = base ** (-np.arange(0, head_size, 2) / head_size)
    unscaled = np.zeros_like(frequencies)
    if kind == "llama3":  # features that turn many times within the original length are left alone
        key, usual = (
            "original_max_position_embeddings",
            config.size("max_position_embeddings", 2048),
        )
        turns = config.size(key, rope.size(key, usual)) * frequencies / (2 * np.pi)
        limits = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        unscaled = np.interp(turns, limits, (0, 1))
    return (frequencies * (unscaled + (1 - unscaled) / rope.number("factor"))).tolist()
