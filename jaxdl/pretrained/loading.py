"""from_pretrained."""

import os

from jaxdl.pretrained import bert, gpt2, llama, resnet, vit
from jaxdl.pretrained.config import Config
from jaxdl.pretrained.source import Source
from jaxdl.pretrained.tensors import Tensors
from jaxdl.storage.models import Model

_FAMILIES = {"bert": bert, "gpt2": gpt2, "llama": llama, "resnet": resnet, "vit": vit}
_OLD_SPELLINGS = {r"\.gamma$": ".weight", r"\.beta$": ".bias"}
# With any of these a model of any family would compute something else.
_NOT_IMPLEMENTED = (
    *("add_cross_attention", "is_encoder_decoder", "sliding_window", "attention_chunk_size"),
    *("pruned_heads", "per_layer_config", "quantization_config", "transformers_weights"),
)


def from_pretrained(name: str | os.PathLike[str], *, revision: str | None = None) -> Model:
    """A GPT-2, Llama, BERT, ViT or ResNet of Hugging Face's, as a Graph of built-in layers.

    Only config.json and safetensors files are read, so none of the checkpoint's code is run. The
    inputs are "input_ids" (for BERT also "token_type_ids") or "pixel_values", which are NHWC. The
    output is the head's logits, or with no head the last hidden states. Params are float32.

    Args:
      name: a folder, or a name on the hub, which needs the extra `hub`.
      revision: the branch, tag or commit on the hub.

    Raises:
      FileNotFoundError: there is no such model, or it lacks a file.
      ConnectionError: a file is not in the hub's cache, and cannot be fetched.
      ValueError: an option is not implemented, or the weights do not fit the config.
    """
    source = Source(name, revision)
    config = Config(source.config())
    family = _FAMILIES[config.choice("model_type", None, _FAMILIES)]
    config.forbid(*_NOT_IMPLEMENTED)
    if any(key.startswith("AutoModel") for key in config.section("auto_map").values):
        config.refuse("auto_map", "absent, since a checkpoint's own code is never run")
    blueprint = family.build(config)  # first, so that a refusal costs no download
    tensors = Tensors(source.weights(), _OLD_SPELLINGS | family.SPELLINGS)
    return Model(blueprint.net, *blueprint.variables(tensors))
