"""Mixed precision for Equinox modules, which have no dtype to compute in but their weights'.

Casting all weights would sum the biases' gradients in half precision, where a sum stalls, and would
break modules that hold float32 constants. So only the products are narrowed.
"""

import dataclasses
import functools
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

T = TypeVar("T")

PRODUCTS = (
    *(eqx.nn.Linear, eqx.nn.Conv, eqx.nn.Conv1d, eqx.nn.Conv2d, eqx.nn.Conv3d),
    *(eqx.nn.ConvTranspose, eqx.nn.ConvTranspose1d, eqx.nn.ConvTranspose2d, eqx.nn.ConvTranspose3d),
)


def narrowed(layer: eqx.Module, dtype: DTypeLike) -> eqx.Module:
    """One of `PRODUCTS` that multiplies in `dtype`, and adds its bias in that of its weights."""
    return _copy_as(_narrow_subclass(type(layer), jnp.dtype(dtype)), layer)


@functools.cache
def _narrow_subclass(kind: Any, dtype: DTypeLike) -> type:
    """A subclass, since modules test their parts with `isinstance`."""

    class Narrow(kind):
        def __call__(self, x: jax.Array, *, key: jax.Array | None = None) -> jax.Array:
            bare = _copy_as(kind, self, weight=self.weight.astype(dtype), bias=None, use_bias=False)
            y = bare(x.astype(dtype)).astype(self.weight.dtype)
            return y if self.bias is None else (y + self.bias.reshape(self.bias.shape[: y.ndim]))

    return Narrow


def _copy_as(kind: type[T], layer: eqx.Module, **changes: object) -> T:
    copy = object.__new__(kind)
    for field in dataclasses.fields(layer):
        object.__setattr__(copy, field.name, changes.get(field.name, getattr(layer, field.name)))
    return copy
