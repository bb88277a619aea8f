"""The vision transformer (Dosovitskiy and others, 2021)."""

from jaxdl import layers as L
from jaxdl.pretrained import parts
from jaxdl.pretrained.blueprint import Blueprint
from jaxdl.pretrained.config import Config

# To the names of the modules in transformers 5, from the older ones that most files have.
SPELLINGS = {
    r"^vit\.": "",
    r"^encoder\.layer\.": "layers.",
    r"attention\.attention\.([qkv])\w+": r"attention.\1_proj",
    r"attention\.output\.dense": "attention.o_proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
}
_NAMES = {
    "patches": "embeddings.patch_embeddings.projection",
    "class_token/embedding": "embeddings.cls_token",
    "positions/embedding": "embeddings.position_embeddings",
    "norm": "layernorm",
    "head": "classifier",
}
_BLOCK = {
    "attention_norm": "layernorm_before",
    **{f"attention/{p}": f"attention.{p[0]}_proj" for p in ("query", "key", "value", "out")},
    "mlp_norm": "layernorm_after",
    "mlp/dense_0": "mlp.fc1",
    "mlp/dense_1": "mlp.fc2",
}


def build(config: Config) -> Blueprint:
    architecture = config.architecture("ViTModel", "ViTForImageClassification")
    config.forbid("is_causal", "is_decoder")
    width, depth = config.size("hidden_size", 768), config.size("num_hidden_layers", 12)
    heads, rate = config.size("num_attention_heads", 12), config.rate("hidden_dropout_prob", 0.0)
    image, patch = _pair(config, "image_size", 224), _pair(config, "patch_size", 16)
    count = (image[0] // patch[0]) * (image[1] // patch[1])
    norm = L.LayerNorm(epsilon=config.number("layer_norm_eps", 1e-12))
    attention = L.SelfAttention(
        heads,
        head_size=config.size("head_dim", width // heads),
        dropout=config.rate("attention_probs_dropout_prob", 0.0),
        use_bias=config.flag("qkv_bias", True) or ("out",),
    )
    inner, activation = (
        config.size("intermediate_size", 3072),
        config.activation("hidden_act", "gelu"),
    )
    block = parts.block(attention, parts.mlp(inner, width, activation), norm, rate)

    layers: parts.Chain = {
        "patches": L.Conv2D(width, patch, stride=patch, padding="VALID"),
        "sequence": L.Reshape((count, width)),  # which refuses images of another size
        "class_token": L.ClassToken(),
        "positions": L.PositionEmbedding(count + 1),
        "dropout": L.Dropout(rate),
        **{f"block_{n}": block for n in range(depth)},
        "norm": norm,
    }
    if architecture == "ViTForImageClassification":
        layers["first"] = L.FirstTimeStep()
        layers |= {"head": parts.classifier(config)} if config.labels() else {}
    return Blueprint(
        parts.chain("pixel_values", **layers),
        ((*image, config.size("num_channels", 3)), "float32"),
        _NAMES | parts.block_names(depth, "layers", _BLOCK),
        harmless=("pooler.*", "embeddings.mask_token"),  # neither leads to this output
    )


def _pair(config: Config, key: str, default: int) -> tuple[int, int]:
    sizes = config.sizes(key, (default, default))
    if len(sizes) != 2:
        config.refuse(key, "an int or [height, width]")
    return sizes[0], sizes[1]
