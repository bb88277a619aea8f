"""One list of all layers, each with inputs to try it on. Shared tests run through it.

So does `make check-accelerator`, which has only the core dependencies: see full_catalog.py.
"""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jaxdl
from jaxdl import layers as L
from tests.helpers import normal

ROWS, STEPS = 4, 5
TIME_MASK = np.arange(STEPS) < np.array([[5], [3], [1], [4]])
SHAPES = {"vector": (3,), "sequence": (STEPS, 4), "image": (5, 4, 2), "volume": (3, 3, 2, 2)}
DECODER = {"causal": True, "kv_heads": 1, "window": 3, "rope": 100, "dropout": 0.2}


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(3, use_bias=False)(x))
        return nn.Dropout(0.3, deterministic=not train)(jnp.tanh(x))


@dataclasses.dataclass(frozen=True)
class Entry:
    """A node named "it" that reads one input of each kind, and any other nodes that it needs."""

    layer: L.Layer
    kinds: tuple[str, ...]
    others: dict
    output: str
    fixed_length: bool  # the number of time steps is part of its result

    @property
    def names(self):
        return [f"x{n}" for n in range(len(self.kinds))]

    def net(self, **options):
        nodes = {"it": (self.layer, *self.names), **self.others}
        return jaxdl.Graph(self.names, nodes, [self.output], **options)

    def batch(self, seed=0):
        def sample(kind, seed):
            if kind in ("id", "ids"):
                shape = (ROWS,) if kind == "id" else (ROWS, STEPS)
                return np.random.default_rng(seed).integers(0, 6, shape)
            return normal(ROWS, *SHAPES[kind], seed=seed)

        masks = [TIME_MASK if kind in ("sequence", "ids") else None for kind in self.kinds]
        features = [sample(kind, seed + 10 * n) for n, kind in enumerate(self.kinds)]
        return jaxdl.MultiDataSet(features, feature_masks=masks)

    def variables(self):
        """Away from their initial values, which are often 0 or 1 and so hide mistakes."""
        variables = self.net().init(jax.random.key(0), self.batch())
        return jax.tree.map(lambda a: np.asarray(a) + 0.1 * abs(normal(*a.shape)), variables)


def entry(layer, *kinds, output="it", fixed_length=False, **others):
    return Entry(layer, kinds, others, output, fixed_length)


def floor_for(layer):
    """For `assert_close`. Softmax ignores the keys' bias, so its gradient is only round-off."""
    return 0.5 if isinstance(layer, L.SelfAttention | L.CrossAttention) else 0.0


def stacked(output):
    """Layers between Stack and Unstack that need the rows' masks and ids."""
    return {
        "norm": (L.BatchNorm(), "it"),
        "drop": (L.Dropout(0.3), "norm"),
        "second": (output, "drop"),
        "output": "second",
    }


CATALOG = [
    entry(L.Activation("gelu"), "vector"),
    entry(L.AutoEncoder(2), "vector"),
    entry(L.AvgPool1D(3, stride=2, padding="SAME", count_padding=False), "sequence"),
    entry(L.AvgPool2D(2, padding="SAME", count_padding=False), "image"),
    entry(L.AvgPool3D(2, padding="SAME", count_padding=False), "volume"),
    entry(L.BatchNorm(), "image"),
    entry(L.BatchNorm(), "sequence"),
    entry(L.Bidirectional(L.GRU(2, return_sequences=False)), "sequence"),
    entry(L.ClassToken(), "sequence"),
    entry(L.Conv1D(3, 3, stride=2), "sequence"),
    entry(L.Conv1D(2, 2, padding="VALID", groups=2), "sequence"),
    entry(L.Conv1DTranspose(3, 3, stride=2, padding=(1, 0), output_padding=1), "sequence"),
    entry(L.Conv2D(3, 3, stride=2, activation="tanh"), "image"),
    entry(L.Conv2DTranspose(3, 3, stride=2), "image"),
    entry(L.Conv3D(2, 2, stride=(2, 1, 1), activation="tanh"), "volume"),
    entry(L.Cropping2D(((1, 0), (0, 2))), "image"),
    entry(L.CrossAttention(2, kv_heads=1, units=3), "sequence", "sequence"),
    entry(L.Dense(2, activation="tanh"), "sequence"),
    entry(L.DepthwiseConv2D(2, multiplier=2), "image"),
    entry(L.Dropout(0.4), "sequence"),
    entry(L.ElementWise("max"), "sequence", "sequence"),
    entry(L.Embedding(6, 3), "id"),
    entry(L.Embedding(6, 3), "ids", head=(L.Output(6, tied_to="it"), "it"), output="head"),
    entry(L.FirstTimeStep(), "sequence"),
    entry(L.Flatten(), "sequence", fixed_length=True),
    entry(L.Flax(LinenBlock()), "sequence"),
    entry(L.GRU(3, reverse=True), "sequence", "vector"),
    entry(L.GlobalAvgPool(), "sequence"),
    entry(L.GlobalMaxPool(), "sequence"),
    entry(L.GroupNorm(2), "sequence"),
    entry(L.L2Distance(), "sequence", "sequence"),
    entry(L.L2Normalize(), "vector"),
    entry(L.LSTM(3), "sequence"),
    entry(L.Lambda(lambda x: jnp.log(jnp.abs(x))), "sequence"),
    entry(L.LastTimeStep(), "sequence"),
    entry(L.LayerNorm(), "sequence"),
    entry(L.Loss("mse"), "vector"),
    entry(L.MaxPool1D(2, padding=1), "sequence"),
    entry(L.MaxPool2D(3, stride=2, padding=1), "image"),
    entry(L.MaxPool3D(2, padding="SAME"), "volume"),
    entry(L.Merge(), "sequence", "sequence"),
    entry(L.Output(3), "sequence"),
    entry(L.PReLU(), "image"),
    entry(L.PositionEmbedding(9), "sequence"),
    entry(L.RMSNorm(), "sequence"),
    entry(L.RepeatOverTime(), "vector", "sequence"),
    entry(L.Reshape((-1, 2, 2)), "sequence"),
    entry(L.Scale(2.5), "vector"),
    entry(L.SelfAttention(2), "sequence"),
    entry(L.SelfAttention(3, head_size=2, units=3, **DECODER), "sequence"),
    entry(L.SeparableConv2D(3, 3, multiplier=2), "image"),
    entry(L.Dense(3), "vector", again=(L.Shared("it"), "it"), output="again"),
    entry(L.Shift(-1.5), "vector"),
    entry(L.SimpleRNN(3), "sequence"),
    entry(L.Stack(), "vector", "vector", **stacked(L.Unstack(1, 2))),
    entry(L.Subset(1, 3), "sequence"),
    entry(L.Upsampling2D((2, 3), method="bilinear"), "image"),
    entry(L.VariationalAutoencoder(2, encoder=[3], decoder=[3]), "vector"),
    entry(L.ZeroPadding2D(((1, 0), (0, 2))), "image"),
]
