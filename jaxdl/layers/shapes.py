"""Vertices that only move values about: reshaping, cutting and joining."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxdl._util import masking
from jaxdl.layers.base import BuiltIn, Context, Params, Result, Rows, State
from jaxdl.layers.checks import check_sizes, feature_count, is_size
from jaxdl.layers.sequences import without_time

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class _Rearrangement(BuiltIn):
    rearranges = True


@dataclasses.dataclass(frozen=True)
class Flatten(_Rearrangement):
    """(batch, ...) -> (batch, values of a row). Masked time steps become zeros."""

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        (x,), (mask,) = xs, ctx.masks
        # On the CPU, a pool that is fused with this reshape is not vectorised.
        if x.ndim > 3 and jax.default_backend() == "cpu":
            x = jax.lax.optimization_barrier(x)
        y = masking.fill(x, mask).reshape(x.shape[0], math.prod(x.shape[1:]))
        return Result(y, mask=without_time(mask))


@dataclasses.dataclass(frozen=True)
class Reshape(_Rearrangement):
    """Gives each row `shape`, in which one size may be -1.

    A time mask is kept if the time axis is; otherwise masked steps become zeros.

    (batch, ...) -> (batch, *shape).
    """

    shape: Sequence[int]

    def __post_init__(self) -> None:
        shape = tuple(self.shape) if isinstance(self.shape, Iterable) else (self.shape,)
        if shape.count(-1) > 1 or not all(is_size(n) or n == -1 for n in shape):
            raise ValueError(
                f"Reshape: shape must hold positive ints and at most one -1, got {self.shape}."
            )
        object.__setattr__(self, "shape", tuple(map(int, shape)))

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        (x,), (mask,) = xs, ctx.masks
        size, known = math.prod(x.shape[1:]), math.prod(n for n in self.shape if n != -1)
        shape = [size // known if n == -1 else n for n in self.shape]
        if math.prod(shape) != size:
            raise ValueError(
                f"rows of shape {x.shape[1:]} hold {size} values and cannot become {self.shape}. "
                "The shape leaves out the batch axis."
            )
        y = masking.fill(x, mask).reshape(x.shape[0], *shape)
        return Result(y, mask=mask if y.shape[:2] == x.shape[:2] else without_time(mask))


@dataclasses.dataclass(frozen=True)
class Subset(_Rearrangement):
    """`x[..., start:stop]`. As in Python, and unlike Deeplearning4j, `stop` is excluded."""

    start: int
    stop: int

    def __post_init__(self) -> None:
        if not 0 <= self.start < self.stop:
            raise ValueError(
                f"Subset needs 0 <= start < stop, as stop is excluded; got {self.start} and "
                f"{self.stop}."
            )

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        (x,), (mask,) = xs, ctx.masks
        if self.stop > feature_count(x):
            raise ValueError(f"stop={self.stop} is past the {x.shape[-1]} features of its input.")
        cut = (..., slice(self.start, self.stop))
        return Result(x[cut], mask=mask[cut] if mask is not None and mask.ndim == x.ndim else mask)


@dataclasses.dataclass(frozen=True)
class Merge(_Rearrangement):
    """Concatenates along the last axis. An entry is real where it is real in every input.

    (batch, ..., m), (batch, ..., n) -> (batch, ..., m + n).
    """

    arity = (1, math.inf)

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        if len({x.shape[:-1] for x in xs}) > 1 or xs[0].ndim < 2:
            raise ValueError(
                "its inputs must be (batch, ..., features) and differ only in the last axis, but "
                f"have shapes {[x.shape for x in xs]}. Flatten, Reshape or RepeatOverTime can "
                "bring them into line."
            )
        return Result(jnp.concatenate(xs, axis=-1))


def _stack_masks(masks: Sequence[jax.Array | None], xs: Sequence[jax.Array]) -> jax.Array | None:
    if all(mask is None for mask in masks):
        return None
    rank = max(mask.ndim for mask in masks if mask is not None)
    full = (
        masking.combine(jnp.ones(x.shape[:rank], bool), m) for m, x in zip(masks, xs, strict=True)
    )
    return jnp.concatenate(list(full))


@dataclasses.dataclass(frozen=True)
class Stack(_Rearrangement):
    """Concatenates along the batch axis, so that the next layers serve all inputs at once.

    `n` inputs of (batch, ...) -> (n * batch, ...).
    """

    arity = (1, math.inf)

    def output_rows(self, *rows: Rows) -> Rows:
        joined = jax.tree.map(lambda *parts: jnp.concatenate(parts), *rows)
        # Interleaved, so that ids stay distinct whatever the size of the global batch.
        ids = jnp.concatenate([part.ids * len(rows) + index for index, part in enumerate(rows)])
        return dataclasses.replace(joined, ids=ids)

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        if len({x.shape for x in xs}) > 1:
            raise ValueError(f"its inputs must have one shape, but have {[x.shape for x in xs]}.")
        return Result(jnp.concatenate(xs), mask=_stack_masks(ctx.masks, xs))


@dataclasses.dataclass(frozen=True)
class Unstack(_Rearrangement):
    """Part `index` of the `count` that a `Stack` joined: (count * batch, ...) -> (batch, ...)."""

    index: int
    count: int

    def __post_init__(self) -> None:
        check_sizes(self, "count")
        if not 0 <= self.index < self.count:
            raise ValueError(
                f"Unstack: index must be from 0 to {self.count - 1}, got {self.index}."
            )

    def _part(self, tree: T) -> T:
        return jax.tree.map(lambda array: jnp.split(array, self.count)[self.index], tree)

    def output_rows(self, *rows: Rows) -> Rows:
        if rows[0].ids.shape[0] % self.count:
            raise ValueError(f"{rows[0].ids.shape[0]} rows do not split into {self.count} parts.")
        part = self._part(rows[0])
        return dataclasses.replace(part, ids=part.ids // self.count)

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        return Result(self._part(xs[0]), mask=self._part(ctx.masks[0]))
