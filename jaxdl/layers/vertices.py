"""Arithmetic on one or several inputs, with no parameters."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxdl._util import masking
from jaxdl.layers.base import BuiltIn, Context, Layer, Params, Result, State
from jaxdl.layers.checks import check_choice, feature_count
from jaxdl.layers.sequences import without_time

_COMBINATIONS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "add": jnp.add,
    "subtract": jnp.subtract,
    "product": jnp.multiply,
    "average": jnp.add,
    "max": jnp.maximum,
}


@dataclasses.dataclass(frozen=True)
class ElementWise(BuiltIn):
    """Combines inputs by "add", "subtract" (two only), "product", "average" or "max".

    They must have the same rank; an axis of size 1 broadcasts, unless it is the last.
    """

    op: str
    arity = (2, math.inf)

    def __post_init__(self) -> None:
        check_choice(self, "op", _COMBINATIONS)

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        shapes = [x.shape for x in xs]
        if len({(len(shape), shape[-1]) for shape in shapes}) > 1 or any(
            len(set(sizes) - {1}) > 1 for sizes in zip(*shapes, strict=True)
        ):
            raise ValueError(f"its inputs must have the same shape, but have {shapes}.")
        if self.op == "subtract" and len(xs) != 2:
            raise ValueError(f"'subtract' takes two inputs, got {len(xs)}.")
        y = functools.reduce(_COMBINATIONS[self.op], map(masking.at_least_float32, xs))
        return Result(ctx.cast(y / len(xs) if self.op == "average" else y))


@dataclasses.dataclass(frozen=True)
class Scale(BuiltIn):
    """`x * factor`, for an input of any shape."""

    factor: float

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        return Result(ctx.cast(xs[0]) * float(self.factor))


@dataclasses.dataclass(frozen=True)
class Shift(BuiltIn):
    """`x + offset`, for an input of any shape."""

    offset: float

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        return Result(ctx.cast(xs[0]) + float(self.offset))


def _norm(x: jax.Array, epsilon: float) -> jax.Array:
    """At least `epsilon`, which keeps the gradient finite at zero."""
    return jnp.sqrt(jnp.maximum(jnp.square(x).sum(-1, keepdims=True), epsilon**2))


@dataclasses.dataclass(frozen=True, kw_only=True)
class L2Distance(BuiltIn):
    """`max(|a - b|, epsilon)`, in the Euclidean norm: two of (batch, ..., n) -> (batch, ..., 1)."""

    epsilon: float = 1e-8
    arity = (2, 2)

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        a, b = map(masking.at_least_float32, xs)
        if a.shape != b.shape:
            raise ValueError(f"its inputs must have one shape, but have {a.shape} and {b.shape}.")
        feature_count(a)
        return Result(ctx.cast(_norm(a - b, self.epsilon)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class L2Normalize(BuiltIn):
    """`x / max(|x|, epsilon)`: unit length along the last axis of (batch, ..., features)."""

    epsilon: float = 1e-8

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        x = masking.at_least_float32(xs[0])
        feature_count(x)
        return Result(ctx.cast(x / _norm(x, self.epsilon)))


@dataclasses.dataclass(frozen=True)
class Lambda(Layer):
    """Applies `function(*inputs)`, which must treat each row on its own.

    Masked time steps reach it as zeros. If it removes the time axis, set `keeps_time=False`.
    """

    function: Callable[..., jax.Array]
    _: dataclasses.KW_ONLY
    keeps_time: bool = True

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        y = self.function(*xs)
        if self.keeps_time:
            return Result(y)
        return Result(y, mask=masking.combine(*map(without_time, ctx.masks)))


@dataclasses.dataclass(frozen=True)
class Shared(Layer):
    """Applies the layer of another node again, with the same parameters and state."""

    node: str
