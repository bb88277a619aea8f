"""ResNet-50 and GPT-2 small: as `from_pretrained` builds them, and as plain Flax modules.

A module's params have the paths of the network's, so that both can be given the same ones.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import jaxdl
from jaxdl.pretrained import gpt2, resnet
from jaxdl.pretrained.config import Config


class Scope(nn.Module):
    """Gives the modules that `body` makes a common prefix."""

    body: Callable[[jax.Array], jax.Array]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return self.body(x)


class ResNet(nn.Module):
    dtype: DTypeLike
    widths: tuple[int, ...] = (256, 512, 1024, 2048)
    depths: tuple[int, ...] = (3, 4, 6, 3)
    classes: int = 1000

    def network(self) -> jaxdl.Graph:
        config = {"hidden_sizes": self.widths, "depths": self.depths, "num_labels": self.classes}
        return _build(resnet, "ResNetForImageClassification", config, self.dtype)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def conv(x: jax.Array, filters: int, size: int, stride: int, suffix: str = "") -> jax.Array:
            options = {"use_bias": False, "dtype": self.dtype, "name": f"conv{suffix}"}
            x = nn.Conv(filters, (size, size), stride, size // 2, **options)(x)
            return nn.BatchNorm(False, momentum=0.9, dtype=self.dtype, name=f"norm{suffix}")(x)

        def block(x: jax.Array, width: int, stride: int) -> jax.Array:
            y = nn.relu(conv(x, width // 4, 1, 1, "_0"))
            y = conv(nn.relu(conv(y, width // 4, 3, stride, "_1")), width, 1, 1, "_2")
            if x.shape != y.shape:
                x = Scope(lambda x: conv(x, width, 1, stride), name="shortcut")(x)
            return nn.relu(x + y)

        def stage(x: jax.Array, n: int) -> jax.Array:
            for m in range(self.depths[n]):
                stride = 2 if n and not m else 1
                x = Scope(lambda x, s=stride: block(x, self.widths[n], s), name=f"block_{m}")(x)
            return x

        x = nn.relu(Scope(lambda x: conv(x, 64, 7, 2), name="stem")(x))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for n in range(len(self.depths)):
            x = Scope(lambda x, n=n: stage(x, n), name=f"stage_{n}")(x)
        return nn.Dense(self.classes, dtype=self.dtype, name="head")(x.mean((1, 2)))


class GPT2(nn.Module):
    """With plain attention, and no dropout."""

    dtype: DTypeLike
    width: int = 768
    heads: int = 12
    depth: int = 12
    classes: int = 50257

    def network(self) -> jaxdl.Graph:
        config = {"n_embd": self.width, "n_head": self.heads, "n_layer": self.depth}
        config |= dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), 0)
        return _build(gpt2, "GPT2LMHeadModel", {**config, "vocab_size": self.classes}, self.dtype)

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        def dense(x: jax.Array, name: str, units: int = self.width) -> jax.Array:
            return nn.Dense(units, dtype=self.dtype, name=name)(x)

        def norm(x: jax.Array, name: str) -> jax.Array:
            return nn.LayerNorm(1e-5, dtype=self.dtype, name=name)(x)

        def attention(x: jax.Array) -> jax.Array:
            split = (*ids.shape, self.heads, -1)
            q, k, v = (dense(x, name).reshape(split) for name in ("query", "key", "value"))
            mixed = nn.dot_product_attention(q, k, v, mask=nn.make_causal_mask(ids, dtype=bool))
            return dense(mixed.reshape(x.shape), "out")

        def mlp(x: jax.Array) -> jax.Array:
            return dense(nn.gelu(dense(x, "dense_0", 4 * self.width)), "dense_1")

        def block(x: jax.Array) -> jax.Array:
            x += Scope(attention, name="attention")(norm(x, "attention_norm"))
            return x + Scope(mlp, name="mlp")(norm(x, "mlp_norm"))

        table = nn.Embed(self.classes, self.width, dtype=self.dtype, name="embedding")
        positions = nn.Embed(1024, self.width, dtype=self.dtype, name="positions")
        x = table(ids) + positions(jnp.arange(ids.shape[1])[None])
        for n in range(self.depth):
            x = Scope(block, name=f"block_{n}")(x)
        return table.attend(norm(x, "norm"))


def _build(family: Any, architecture: str, config: dict[str, Any], dtype: DTypeLike) -> jaxdl.Graph:
    net = family.build(Config({"architectures": [architecture], **config})).net
    return jaxdl.Graph(net.inputs, net.nodes, net.outputs, compute_dtype=dtype)


@dataclasses.dataclass(frozen=True)
class Large:
    name: str
    module: Callable[[DTypeLike], ResNet | GPT2]
    inputs: jax.ShapeDtypeStruct
    labels: jax.ShapeDtypeStruct


_IMAGES = jax.ShapeDtypeStruct((128, 224, 224, 3), jnp.float32)
_TOKENS = jax.ShapeDtypeStruct((8, 1024), jnp.int32)
LARGE = {
    "resnet": Large("ResNet-50", ResNet, _IMAGES, jax.ShapeDtypeStruct((128,), jnp.int32)),
    "gpt": Large("GPT-2 small", GPT2, _TOKENS, _TOKENS),
}
