"""BERT (Devlin and others, 2019)."""

from jaxdl import layers as L
from jaxdl.pretrained import parts
from jaxdl.pretrained.blueprint import Blueprint
from jaxdl.pretrained.config import Config

SPELLINGS = {r"^bert\.": ""}
_LANGUAGE_MODELS = ("BertForMaskedLM", "BertForPreTraining", "BertLMHeadModel")
_CLASSIFIERS = ("BertForSequenceClassification", "BertForTokenClassification")
_DECODER = "cls.predictions.decoder"
_NAMES = {
    "embedding": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "positions": "embeddings.position_embeddings",
    "embedding_norm": "embeddings.LayerNorm",
    "pooler": "pooler.dense",
    "head_dense": "cls.predictions.transform.dense",
    "head_norm": "cls.predictions.transform.LayerNorm",
}
_BLOCK = {
    **{f"attention/{part}": f"attention.self.{part}" for part in ("query", "key", "value")},
    "attention/out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "mlp/dense_0": "intermediate.dense",
    "mlp/dense_1": "output.dense",
    "mlp_norm": "output.LayerNorm",
}


def build(config: Config) -> Blueprint:
    architecture = config.architecture("BertModel", *_LANGUAGE_MODELS, *_CLASSIFIERS)
    config.choice("position_embedding_type", "absolute", ["absolute"])
    width, depth = config.size("hidden_size", 768), config.size("num_hidden_layers", 12)
    table = L.Embedding(config.size("vocab_size", 30522), width)
    norm = L.LayerNorm(epsilon=config.number("layer_norm_eps", 1e-12))
    activation, rate = (
        config.activation("hidden_act", "gelu"),
        config.rate("hidden_dropout_prob", 0.1),
    )
    causal = config.flag("is_decoder", False)
    attention = L.SelfAttention(
        config.size("num_attention_heads", 12),
        causal=config.choice("is_causal", causal, [causal]),
        dropout=config.rate("attention_probs_dropout_prob", 0.1),
    )
    mlp = parts.mlp(config.size("intermediate_size", 3072), width, activation)
    block = parts.block(attention, mlp, norm, rate, norm_first=False)

    layers: parts.Chain = {
        "embedding": table,
        "token_types": (L.Embedding(config.size("type_vocab_size", 2), width), "token_type_ids"),
        "sum": (L.ElementWise("add"), "embedding", "token_types"),
        "positions": L.PositionEmbedding(config.size("max_position_embeddings", 512)),
        "embedding_norm": norm,
        "dropout": L.Dropout(rate),
        **{f"block_{n}": block for n in range(depth)},
    }
    tied = config.flag("tie_word_embeddings", True)
    if architecture in _LANGUAGE_MODELS:
        layers |= {"head_dense": L.Dense(width, activation=activation), "head_norm": norm}
        layers["head"] = parts.language_head(table, tied, use_bias=True)
    if architecture == "BertForSequenceClassification":
        layers |= {"first": L.FirstTimeStep(), "pooler": L.Dense(width, activation="tanh")}
    if architecture in _CLASSIFIERS:
        layers["head_dropout"] = L.Dropout(config.rate("classifier_dropout", rate))
        layers["head"] = parts.classifier(config)

    head = _DECODER if architecture in _LANGUAGE_MODELS else "classifier"
    return Blueprint(
        parts.chain("input_ids", "token_type_ids", **layers),
        parts.IDS,
        _NAMES | {"head": head} | parts.block_names(depth, "encoder.layer", _BLOCK),
        ties={f"{_NAMES['embedding']}.weight": f"{_DECODER}.weight"} if tied else {},
        fallbacks={f"{_DECODER}.bias": "cls.predictions.bias"},
        # Constants, and the next-sentence head of pretraining.
        harmless=("embeddings.*_ids", "pooler.*", "cls.seq_relationship.*"),
    )
