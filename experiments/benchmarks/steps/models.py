"""The suite's networks, weights and batches. The peers translate these graphs node by node."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jaxdl
from experiments.benchmarks.embeddings import click_model
from jaxdl import layers as L

LEARNING_RATE = 1e-3


def two_conv_net(**options: Any) -> jaxdl.Graph:
    return jaxdl.Sequential([
        L.Conv2D(32, 3), L.BatchNorm(), L.Activation("relu"), L.MaxPool2D(2),
        L.Conv2D(64, 3), L.BatchNorm(), L.Activation("relu"), L.MaxPool2D(2),
        L.Flatten(), L.Dense(128, activation="relu"), L.Output(10, loss="cross_entropy"),
    ], **options)  # fmt: skip


def conv(filters: int, size: int = 3, stride: int = 1) -> L.Layer:
    # With a stride, "SAME" pads one side only, which PyTorch's convolution cannot.
    padding = "SAME" if stride == 1 else size // 2
    return L.Conv2D(filters, size, stride=stride, padding=padding, use_bias=False)


def normalized(layer: L.Layer) -> list[L.Layer]:
    return [layer, L.BatchNorm(), L.Activation("relu")]


def vgg(**options: Any) -> jaxdl.Graph:
    layers = []
    for filters in (32, 64, 128):
        layers += [*normalized(conv(filters)), *normalized(conv(filters)), L.MaxPool2D(2)]
    head = [L.Flatten(), L.Dense(128, activation="relu"), L.Output(10)]
    return jaxdl.Sequential(layers + head, **options)


class Wiring:
    """Builds a graph whose nodes are all single layers."""

    def __init__(self) -> None:
        self.nodes: dict[str, tuple[Any, ...]] = {}

    def chain(self, layers: list[L.Layer], *sources: str) -> str:
        for layer in layers:
            name = f"{type(layer).__name__.lower()}_{len(self.nodes)}"
            self.nodes[name], sources = (layer, *sources), (name,)
        return sources[0]

    def transformer(self, x: str, blocks: int, width: int, heads: int, causal: bool) -> str:
        attention = [L.LayerNorm(), L.SelfAttention(heads, causal=causal)]
        mlp = [L.LayerNorm(), L.Dense(4 * width, activation="gelu"), L.Dense(width)]
        for branch in [attention, mlp] * blocks:
            x = self.chain([L.ElementWise("add")], self.chain(branch, x), x)
        return self.chain([L.LayerNorm()], x)


def resnet(blocks_per_stage: int = 3, **options: Any) -> jaxdl.Graph:
    """ResNet-20 for CIFAR-10, with a projection on the shortcuts that halve the image."""
    chain = (wiring := Wiring()).chain
    x = chain(normalized(conv(16)), "image")
    for filters in (16, 32, 64):
        for block in range(blocks_per_stage):
            stride = 2 if filters > 16 and block == 0 else 1
            y = chain([*normalized(conv(filters, 3, stride)), conv(filters), L.BatchNorm()], x)
            shortcut = x if stride == 1 else chain([conv(filters, 1, stride), L.BatchNorm()], x)
            x = chain([L.ElementWise("add"), L.Activation("relu")], y, shortcut)
    output = chain([L.GlobalAvgPool(), L.Output(10)], x)
    return jaxdl.Graph(["image"], wiring.nodes, [output], **options)


def mobilenet(**options: Any) -> jaxdl.Graph:
    """The stem and the first five blocks of MobileNet v1."""
    layers = normalized(conv(32, 3, 2))
    for filters, stride in ((64, 1), (128, 2), (128, 1), (256, 2), (256, 1)):
        padding = "SAME" if stride == 1 else 1
        layers += normalized(L.DepthwiseConv2D(3, stride=stride, padding=padding, use_bias=False))
        layers += normalized(conv(filters, 1))
    return jaxdl.Sequential([*layers, L.GlobalAvgPool(), L.Output(10)], **options)


def mlp(**options: Any) -> jaxdl.Graph:
    hidden = [L.Dense(256, activation="relu"), L.Dense(128, activation="relu")]
    return jaxdl.Sequential([*hidden, L.Output(10)], **options)


def lstm(**options: Any) -> jaxdl.Graph:
    return jaxdl.Sequential([L.LSTM(128, return_sequences=False), L.Output(10)], **options)


def clicks(table_rows: int = 1_000_000, **options: Any) -> jaxdl.Graph:
    net = click_model(table_rows, 64)
    return jaxdl.Graph(net.inputs, net.nodes, net.outputs, **options)


def gpt(
    blocks: int, width: int, heads: int, vocabulary: int, length: int, **options: Any
) -> jaxdl.Graph:
    wiring = Wiring()
    x = wiring.chain([L.Embedding(vocabulary, width), L.PositionEmbedding(length)], "ids")
    x = wiring.transformer(x, blocks, width, heads, causal=True)
    return jaxdl.Graph(["ids"], wiring.nodes, [wiring.chain([L.Output(vocabulary)], x)], **options)


def vit(
    blocks: int = 4, width: int = 128, heads: int = 4, patches: int = 64, **options: Any
) -> jaxdl.Graph:
    wiring, cut = Wiring(), L.Conv2D(width, 4, stride=4, padding=0)
    x = wiring.chain([cut, L.Reshape((patches, width)), L.PositionEmbedding(patches)], "image")
    x = wiring.transformer(x, blocks, width, heads, causal=False)
    output = wiring.chain([L.GlobalAvgPool(), L.Output(10)], x)
    return jaxdl.Graph(["image"], wiring.nodes, [output], **options)


def stacked(cell: type[L.LSTM | L.GRU], units: int = 256, **options: Any) -> jaxdl.Graph:
    layers = [cell(units), cell(units, return_sequences=False), L.Output(10)]
    return jaxdl.Sequential(layers, **options)


def dilated(**options: Any) -> jaxdl.Graph:
    layers = [L.Conv1D(64, 5, dilation=2**n, activation="relu") for n in range(4)]
    return jaxdl.Sequential([*layers, L.GlobalAvgPool(), L.Output(10)], **options)


def encoder_decoder(**options: Any) -> jaxdl.Graph:
    """It gives each pixel one of three classes."""
    maps = [conv(16), conv(32, 3, 2), conv(64, 3, 2), L.Conv2DTranspose(32, 4, stride=2), conv(16)]
    layers = [layer for first in maps for layer in (first, L.GroupNorm(8), L.Activation("silu"))]
    layers.insert(-3, L.Upsampling2D(2))
    return jaxdl.Sequential([*layers, L.Output(3)], **options)


@dataclasses.dataclass(frozen=True)
class Problem:
    """What every rival is given, in NumPy. A batch is `(list of inputs, labels)`."""

    net: jaxdl.Graph
    params: dict[str, dict[str, np.ndarray]]
    batches: list[tuple[list[np.ndarray], np.ndarray]]

    @property
    def binary(self) -> bool:
        return self.net.nodes[self.net.outputs[0]][0].units == 1

    @property
    def bfloat16(self) -> bool:
        return self.net.compute_dtype == jax.numpy.bfloat16

    def nodes(self) -> Iterator[tuple[str, L.Layer, list[str]]]:
        """Each node's name, its layer and the names that it reads."""
        for name, (layer, *sources) in self.net.nodes.items():
            yield name, layer, sources


@dataclasses.dataclass(frozen=True)
class Model:
    """`shape` is that of a batch's last input. A sparse table's ids come before it."""

    name: str
    network: Callable[..., jaxdl.Graph]
    shape: tuple[int, ...]

    def problem(self, dtype: str = "float32", batch_count: int = 8) -> Problem:
        net = self.network(compute_dtype=None if dtype == "float32" else dtype)
        rng, rows = np.random.default_rng(0), self.shape[0]
        layers = [layer for layer, *_ in net.nodes.values()]
        tables = [layer for layer in layers if isinstance(layer, L.Embedding)]

        def features() -> list[np.ndarray]:
            ids = [
                rng.integers(0, t.size, rows if t.sparse else self.shape, np.int32) for t in tables
            ]
            return [*ids, rng.standard_normal(self.shape, np.float32)][: len(net.inputs)]

        def batch() -> tuple[list[np.ndarray], np.ndarray]:
            return features(), rng.integers(0, max(layers[-1].units, 2), entries, np.int32)

        def weights(path: Any, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
            # No scale is 1 and no bias 0, so that a peer that mislays one gets another loss.
            noise = rng.standard_normal(leaf.shape, np.float32)
            if path[-1].key.endswith("kernel"):
                return noise / math.sqrt(math.prod(leaf.shape[:-1]))
            return 0.1 * noise + (path[-1].key == "scale")

        shapes, state = jax.eval_shape(net.init, jax.random.key(0), sample := features())
        entries = jax.eval_shape(net.apply, shapes, state, sample)[0].shape[:-1]
        batches = [batch() for _ in range(batch_count)]
        return Problem(net, jax.tree.map_with_path(weights, shapes), batches)


MODELS = {
    "a": Model("two-conv CNN", two_conv_net, (128, 28, 28, 1)),
    "b": Model("six-conv VGG", vgg, (64, 32, 32, 3)),
    "c": Model("ResNet-20", resnet, (64, 32, 32, 3)),
    "d": Model("MobileNet", mobilenet, (24, 48, 48, 3)),
    "e": Model("MLP", mlp, (128, 784)),
    "f": Model("LSTM", lstm, (64, 50, 32)),
    "g": Model("click model", clicks, (512, 32)),
    "h": Model("GPT", functools.partial(gpt, 4, 192, 6, 8000, 128), (8, 128)),
    "i": Model("long GPT", functools.partial(gpt, 2, 128, 4, 256, 2048), (1, 2048)),
    "j": Model("ViT", vit, (32, 32, 32, 3)),
    "k": Model("two LSTMs", functools.partial(stacked, L.LSTM), (32, 100, 64)),
    "l": Model("two GRUs", functools.partial(stacked, L.GRU), (32, 100, 64)),
    "m": Model("dilated Conv1D", dilated, (32, 512, 8)),
    "n": Model("encoder-decoder", encoder_decoder, (16, 64, 64, 3)),
}
CONVOLUTIONAL = tuple("abcd")
GROUPS = {"(a) to (d)": CONVOLUTIONAL, "(h) to (n)": tuple("hijklmn")}
