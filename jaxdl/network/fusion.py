"""Rewrites runs of steps into ones that give the same result with fewer passes over memory.

- A bias before a batch norm only shifts its mean, so it is never added to the activations.
- A batch norm and a ReLU before a max pool are applied after it, to a fraction of the data.
- A large `Output` is scored from its input, a few entries at a time. Nothing then reads its step's
  logits, so a compiled program leaves them out.

A step that is bypassed stays, marked `observed_only`, so the network computes the same numbers
whether or not anyone looks at its activations. New steps have a dot in their path, as no layer can.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.typing import DTypeLike

from jaxdl import kernels, losses
from jaxdl import layers as L
from jaxdl.kernels import logits
from jaxdl.layers.activations import activation_function
from jaxdl.layers.base import BuiltIn, Params, State
from jaxdl.layers.convolution import CONVOLUTIONS
from jaxdl.layers.weighted import add_bias
from jaxdl.layers.windows import as_input
from jaxdl.network.plan import Step

FOLDED_BIAS = "folded_bias"
_MANY_UNITS = 1024
_BIASED = (L.Dense, *CONVOLUTIONS)


@dataclasses.dataclass(frozen=True)
class _Variant(BuiltIn):
    """Has the variables of `original`, which errors name."""

    original: Any

    def init(self, key: jax.Array, *xs: jax.ShapeDtypeStruct) -> tuple[Params, State]:
        return self.original.init(key, *xs)


@dataclasses.dataclass(frozen=True)
class _WithoutBias(_Variant):
    def apply(self, params: Params, state: State, ctx: L.Context, *xs: jax.Array) -> L.Result:
        rest = {name: value for name, value in params.items() if name != "bias"}
        return self.original.apply(rest, state, ctx, *xs)


@dataclasses.dataclass(frozen=True)
class _Bias(BuiltIn):
    """Shows the output of a layer that ran without its bias, without running it again."""

    def apply(self, params: Params, state: State, ctx: L.Context, *xs: jax.Array) -> L.Result:
        return L.Result(add_bias(params, xs[0]))


@dataclasses.dataclass(frozen=True)
class _FusedNorm(_Variant):
    pool: L.MaxPool2D | None

    def apply(self, params: Params, state: State, ctx: L.Context, *xs: jax.Array) -> L.Result:
        kernel: Callable[..., kernels.BatchNormResult] = kernels.batch_norm
        x = ctx.cast(xs[0])
        if self.pool is not None:
            x = as_input(ctx, x, 2)
            options = {name: getattr(self.pool, name) for name in ("window", "stride", "padding")}
            kernel = functools.partial(kernels.batch_norm_max_pool, **options)
        if FOLDED_BIAS not in params:
            return self.original._normalize(kernel, params, state, ctx, x)
        unbiased = state["mean"] - params[FOLDED_BIAS]
        result = self.original._normalize(kernel, params, {**state, "mean": unbiased}, ctx, x)
        # Added as a difference, so that an unchanged mean stays exactly the same.
        mean = state["mean"] + (result.state["mean"] - unbiased)
        return dataclasses.replace(result, state={**result.state, "mean": mean})


def rewrite(steps: Sequence[Step], wanted: Sequence[str]) -> list[Step]:
    """Steps that give the same `wanted` values."""
    readers = collections.defaultdict(list)
    for step in steps:
        for name in step.inputs:
            readers[name].append(step)

    def chain_from(step: Step, *kinds: Callable[[L.Layer], bool]) -> list[Step]:
        """`step` and its successors, if they match `kinds` and nothing else needs their insides."""
        chain = [step]
        while len(chain) < len(kinds) and len(readers[chain[-1].path]) == 1:
            chain += readers[chain[-1].path]
        fits = len(chain) == len(kinds) and all(
            kind(part.layer) and (part.dtype, part.block) == (step.dtype, step.block)
            for kind, part in zip(kinds, chain, strict=True)
        )
        return chain if fits and not any(part.path in wanted for part in chain[:-1]) else []

    replacements: dict[str, list[Step]] = {}
    for step in steps:
        chains = (chain_from(step, *pattern) for pattern in _PATTERNS)
        if step.path not in replacements and (chain := next(filter(None, chains), None)):
            replacements |= _fuse(chain)
    return [new for step in steps for new in replacements.get(step.path, [step])]


def large_head(step: Step, params: Params, x: jax.Array, dtype: DTypeLike) -> logits.Head | None:
    """What `step` makes its logits from, if they are many and its loss takes each entry alone."""
    layer = step.layer
    if type(layer) is not L.Output or type(losses.resolve(layer.loss)) is not losses.CrossEntropy:
        return None
    tied = layer.tied_to is not None
    kernel = params["embedding" if tied else "kernel"]
    head = logits.Head(x.astype(dtype), kernel, params.get("bias"), transposed=tied)
    is_large = layer.units >= _MANY_UNITS and head.entries > logits.chunk_size(layer.units)
    return head if is_large else None


def _fuse(chain: list[Step]) -> dict[str, list[Step]]:
    """What takes the place of each step of the chain."""
    biased, norm, relu, pool = (
        next((step for step in chain if kind(step.layer)), None)
        for kind in (_is_biased, _is_norm, _is_relu, _is_pool)
    )
    replacements = {
        step.path: [dataclasses.replace(step, observed_only=True)] for step in chain[:-1]
    }
    replacements[chain[-1].path] = []
    source = chain[0].inputs

    def add(step: Step, place: Step, last: bool, **changes: Any) -> tuple[str]:
        path = chain[-1].path if last else f"{step.path}.fused"
        replacements[place.path].append(dataclasses.replace(step, path=path, **changes))
        return (path,)

    if biased is not None:
        shown = replacements[biased.path].pop()
        source = add(biased, biased, False, layer=_WithoutBias(biased.layer))
        replacements[biased.path].append(dataclasses.replace(shown, layer=_Bias(), inputs=source))
    if norm is not None:
        # The observed step reads the same input, so that XLA computes its statistics only once.
        unpooled = _FusedNorm(norm.layer, None)
        replacements[norm.path] = [
            dataclasses.replace(step, layer=unpooled, inputs=source, bias_from=biased)
            for step in replacements[norm.path]
        ]
        layer = _FusedNorm(norm.layer, pool and pool.layer)  # type: ignore[arg-type]
        source = add(norm, norm, relu is None, layer=layer, inputs=source, bias_from=biased)
    elif pool is not None:
        source = add(pool, pool, False, inputs=source)
    if relu is not None:
        add(relu, chain[-1], True, inputs=source)
    return replacements


def _is_biased(layer: Any) -> bool:
    linear = type(layer) in _BIASED and activation_function(layer.activation) is jax.nn.identity
    return linear and layer.use_bias


def _is_norm(layer: L.Layer) -> bool:
    return type(layer) is L.BatchNorm


def _is_relu(layer: L.Layer) -> bool:
    return type(layer) is L.Activation and activation_function(layer.function) is jax.nn.relu


def _is_pool(layer: L.Layer) -> bool:
    return type(layer) is L.MaxPool2D


_PATTERNS = (
    (_is_biased, _is_norm, _is_relu, _is_pool),
    (_is_biased, _is_norm, _is_pool),
    (_is_biased, _is_norm),
    (_is_norm, _is_relu, _is_pool),
    (_is_norm, _is_pool),
    (_is_relu, _is_pool),
)
