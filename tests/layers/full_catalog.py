"""The catalog, and the layers that cannot be imported wherever jaxdl can."""

import equinox as eqx
import jax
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


class EquinoxBlock(eqx.Module):
    """For one sequence, (time, 4)."""

    dense: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout

    def __init__(self, mode="batch", rate=0.3):
        self.dense = eqx.nn.Linear(4, 3, use_bias=False, key=jax.random.key(0))
        self.norm = eqx.nn.BatchNorm(3, "batch", momentum=0.9, mode=mode)
        self.dropout = eqx.nn.Dropout(rate)

    def __call__(self, x, state, *, key=None):
        x, state = self.norm(jax.vmap(self.dense)(x).T, state)
        return self.dropout(jnp.tanh(x.T), key=key), state


CATALOG = [
    *catalog.CATALOG,
    catalog.entry(L.Flax(NnxBlock()), "vector"),
    catalog.entry(L.Equinox(EquinoxBlock()), "sequence"),
]

every_layer = pytest.mark.parametrize(
    "entry", CATALOG, ids=lambda entry: f"{type(entry.layer).__name__}-{entry.kinds[0]}"
)
