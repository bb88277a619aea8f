"""The catalog, and the layers that cannot be imported wherever jaxdl can."""

import jax.numpy as jnp
import pytest
from flax import nnx

from jaxdl import layers as L
from tests.layers import catalog


class NnxBlock(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List(
            [nnx.Linear(3, 3, use_bias=False, rngs=rngs), nnx.BatchNorm(3, rngs=rngs)]
        )
        self.dropout = nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, x):
        return self.dropout(jnp.tanh(self.layers[1](self.layers[0](x))))


CATALOG = [*catalog.CATALOG, catalog.entry(L.Flax(NnxBlock()), "vector")]

every_layer = pytest.mark.parametrize(
    "entry", CATALOG, ids=lambda entry: f"{type(entry.layer).__name__}-{entry.kinds[0]}"
)
