"""GPT-2 (Radford and others, 2019)."""

from jaxdl import layers as L
from jaxdl.pretrained import parts
from jaxdl.pretrained.blueprint import Blueprint
from jaxdl.pretrained.config import Config

SPELLINGS = {r"^transformer\.": ""}
_HEADS = {
    "GPT2Model": "",
    "GPT2LMHeadModel": "lm_head",
    "GPT2ForSequenceClassification": "score",
    "GPT2ForTokenClassification": "classifier",
}
_BLOCK = {
    "attention_norm": "ln_1",
    **{f"attention/{part}": "attn.c_attn" for part in ("query", "key", "value")},
    "attention/out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp/dense_0": "mlp.c_fc",
    "mlp/dense_1": "mlp.c_proj",
}


def build(config: Config) -> Blueprint:
    architecture = config.architecture(*_HEADS)
    # Each size also goes by the name that the other families give it.
    width = config.size("hidden_size", config.size("n_embd", 768))
    heads = config.size("num_attention_heads", config.size("n_head", 12))
    depth = config.size("num_hidden_layers", config.size("n_layer", 12))
    length = config.size("max_position_embeddings", config.size("n_positions", 1024))
    table = L.Embedding(config.size("vocab_size", 50257), width)
    norm = L.LayerNorm(epsilon=config.number("layer_norm_epsilon", 1e-5))
    activation = config.activation("activation_function", "gelu_new")
    mlp = parts.mlp(config.size("n_inner", 4 * width), width, activation)

    layers: parts.Chain = {
        "embedding": table,
        "positions": L.PositionEmbedding(length),
        "dropout": L.Dropout(config.rate("embd_pdrop", 0.1)),
    }
    for n in range(depth):
        scale = (width / heads) ** -0.5 if config.flag("scale_attn_weights", True) else 1.0
        attention = L.SelfAttention(
            heads,
            causal=config.flag("is_causal", True),
            scale=scale / (n + 1)
            if config.flag("scale_attn_by_inverse_layer_idx", False)
            else scale,
            dropout=config.rate("attn_pdrop", 0.1),
        )
        layers[f"block_{n}"] = parts.block(attention, mlp, norm, config.rate("resid_pdrop", 0.1))
    layers["norm"] = norm
    tied = config.flag("tie_word_embeddings", True)
    if architecture == "GPT2LMHeadModel":
        layers["head"] = parts.language_head(table, tied)
    elif architecture != "GPT2Model":
        layers |= parts.decoder_classifier(config, architecture)

    names = {"embedding": "wte", "positions": "wpe", "norm": "ln_f", "head": _HEADS[architecture]}
    return Blueprint(
        parts.chain("input_ids", **layers),
        parts.IDS,
        names | parts.block_names(depth, "h", _BLOCK),
        ties={"wte.weight": "lm_head.weight"} if tied else {},
        harmless=("h.*.attn.bias", "h.*.attn.masked_bias"),  # the causal mask
        inputs_first=("h.*",),
    )
