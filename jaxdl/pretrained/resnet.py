"""ResNet (He and others, 2016), with basic or bottleneck blocks."""

from jaxdl import layers as L
from jaxdl.network.graph import Graph
from jaxdl.pretrained.blueprint import Blueprint
from jaxdl.pretrained.config import Config
from jaxdl.pretrained.parts import Chain, chain, classifier

SPELLINGS = {r"^resnet\.": ""}


def build(config: Config) -> Blueprint:
    architecture = config.architecture("ResNetModel", "ResNetForImageClassification")
    widths = config.sizes("hidden_sizes", (256, 512, 1024, 2048))
    depths = config.sizes("depths", (3, 4, 6, 3))
    if len(depths) != len(widths):
        config.refuse("depths", f"as long as hidden_sizes, {list(widths)}")
    channels = config.size("embedding_size", 64)
    activation = L.Activation(config.activation("hidden_act", "relu"))

    pool = L.MaxPool2D(3, stride=2, padding=1)
    layers: Chain = {
        "stem": chain("input", **_conv(channels, 7, 2), activation=activation, pool=pool)
    }
    modules = {"stem/{}": "embedder.embedder"}
    for n, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        blocks: Chain = {}
        for m in range(depth):
            halves = m == 0 and (n > 0 or config.flag("downsample_in_first_stage", False))
            blocks[f"block_{m}"] = _block(config, channels, width, 1 + halves, activation)
            channels = width
            ours, theirs = f"stage_{n}/block_{m}", f"encoder.stages.{n}.layers.{m}"
            modules |= {f"{ours}/{{}}_{k}": f"{theirs}.layer.{k}" for k in range(3)}
            modules[f"{ours}/shortcut/{{}}"] = f"{theirs}.shortcut"
        layers[f"stage_{n}"] = chain("input", **blocks)
    if architecture == "ResNetForImageClassification":
        layers["pool"] = L.GlobalAvgPool()
        layers |= {"head": classifier(config)} if config.labels() else {}

    names = {"head": "classifier.1"}
    for ours, theirs in modules.items():
        names[ours.format("conv")] = f"{theirs}.convolution"
        names[ours.format("norm")] = f"{theirs}.normalization"
    image = (32, 32, config.size("num_channels", 3)), "float32"  # no weight depends on its size
    return Blueprint(
        chain("pixel_values", **layers), image, names, harmless=("*.num_batches_tracked",)
    )


def _conv(filters: int, size: int, stride: int, suffix: str = "") -> Chain:
    conv = L.Conv2D(filters, size, stride=stride, padding=size // 2, use_bias=False)
    return {f"conv{suffix}": conv, f"norm{suffix}": L.BatchNorm()}


def _block(config: Config, channels: int, width: int, stride: int, activation: L.Layer) -> Graph:
    convs = [(width, 3, stride), (width, 3, 1)]
    if config.choice("layer_type", "bottleneck", ("basic", "bottleneck")) == "bottleneck":
        first, second = (
            (stride, 1) if config.flag("downsample_in_bottleneck", False) else (1, stride)
        )
        convs = [(width // 4, 1, first), (width // 4, 3, second), (width, 1, 1)]
    layers: Chain = {}
    for n, conv in enumerate(convs):
        if n:  # whatever hidden_act is, as in transformers
            layers[f"relu_{n - 1}"] = L.Activation("relu")
        layers |= _conv(*conv, f"_{n}")
    last, shortcut = list(layers)[-1], "input"
    if channels != width or stride != 1:
        shortcut = "shortcut"
        layers[shortcut] = chain("input", **_conv(width, 1, stride)), "input"
    return chain(
        "input", **layers, sum=(L.ElementWise("add"), last, shortcut), activation=activation
    )
