"""What the families share: chains of layers, transformer blocks and heads."""

from collections.abc import Mapping

from jaxdl import layers as L
from jaxdl.network.graph import Graph, Sequential
from jaxdl.pretrained.config import Config

Link = L.Layer | Graph | tuple[L.Layer | Graph | str, ...]
Chain = dict[str, Link]
IDS = (1,), "int32"


def chain(*inputs: str, **layers: Link) -> Graph:
    """Each layer reads the one before, unless it is given as a node, with what it reads."""
    nodes = {
        name: layer if isinstance(layer, tuple) else (layer, before)
        for before, (name, layer) in zip((inputs[0], *layers), layers.items(), strict=False)
    }
    return Graph(inputs, nodes, list(nodes)[-1:])


def mlp(inner: int, width: int, activation: str) -> Graph:
    return Sequential([L.Dense(inner, activation=activation), L.Dense(width)])


def block(
    attention: L.Layer, mlp: Graph, norm: L.Layer, dropout: float, *, norm_first: bool = True
) -> Graph:
    """Attention and then the MLP, each added to its input, with a norm before it or after that."""
    nodes: dict[str, tuple[L.Layer | Graph | str, ...]] = {}

    def add(name: str, layer: L.Layer | Graph, *sources: str) -> str:
        nodes[name] = (layer, *sources)
        return name

    x = "input"
    branches: dict[str, L.Layer | Graph] = {"attention": attention, "mlp": mlp}
    for name, layer in branches.items():
        y = add(name, layer, add(f"{name}_norm", norm, x) if norm_first else x)
        y = add(f"{name}_dropout", L.Dropout(dropout), y) if dropout else y
        x = add(f"{name}_sum", L.ElementWise("add"), x, y)
        x = x if norm_first else add(f"{name}_norm", norm, x)
    return Graph(["input"], nodes, [x])


def block_names(count: int, stored: str, names: Mapping[str, str]) -> dict[str, str]:
    return {
        f"block_{n}/{ours}": f"{stored}.{n}.{theirs}"
        for n in range(count)
        for ours, theirs in names.items()
    }


def language_head(table: L.Embedding, tied: bool, *, use_bias: bool = False) -> L.Output:
    return L.Output(table.size, use_bias=use_bias, tied_to="embedding" if tied else None)


def classifier(config: Config, *, use_bias: bool = True) -> L.Output:
    return L.Output(config.labels(), loss=config.loss(), use_bias=use_bias)


def decoder_classifier(config: Config, architecture: str) -> Chain:
    """The layers after a decoder's "norm" that classify its last token, or each token."""
    if architecture.endswith("TokenClassification"):
        rate = config.rate("classifier_dropout", config.rate("hidden_dropout", 0.1))
        use_bias = config.flag("token_classification_bias", True)
        return {"head_dropout": L.Dropout(rate), "head": classifier(config, use_bias=use_bias)}
    pad = config.values.get("pad_token_id")
    if not isinstance(pad, int | None):
        config.refuse("pad_token_id", "an int")
    last = L.LastTimeStep() if pad is None else (L.LastTimeStep(skip=pad), "norm", "input_ids")
    return {"last": last, "head": classifier(config, use_bias=False)}
