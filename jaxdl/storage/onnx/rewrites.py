"""Primitives that ONNX lacks, written in JAX with ones that it has."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxdl._util import masking

# Stands for the ONNX node `op`. It is only ever traced, and has the dtype of its first operand.
onnx_node = core.Primitive("jaxdl_onnx_node")
onnx_node.def_abstract_eval(lambda x, *_, shape, **__: jax.core.ShapedArray(shape, x.dtype))

_SCATTERS = {"scatter": "none", "scatter_add": "add", "scatter_mul": "mul"}
_SCATTERS |= {"scatter_max": "max", "scatter_min": "min"}


def _node(op: str, *xs: jax.Array, shape: Sequence[int], **attributes: int | str) -> jax.Array:
    return onnx_node.bind(*xs, op=op, shape=tuple(shape), attributes=tuple(attributes.items()))


def _integer_pow(x: jax.Array, *, y: int) -> jax.Array:
    if y < 0:
        return 1 / _integer_pow(x, y=-y)
    if y < 2:
        return x if y else jnp.ones_like(x)
    half = _integer_pow(x, y=y // 2)
    return half * half * x if y % 2 else half * half


def _log1p(x: jax.Array, **_: object) -> jax.Array:
    """`log(1 + x)` alone would round a small `x` away."""
    return jnp.where(abs(x) < 0.5, 2 * lax.atanh(x / (2 + x)), lax.log(1 + x))


def _round(x: jax.Array, *, rounding_method: lax.RoundingMethod) -> jax.Array:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return _node("Round", x, shape=x.shape)
    return lax.sign(x) * lax.floor(abs(x) + 0.5)


def _gather(
    x: jax.Array,
    indices: jax.Array,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    mode: lax.GatherScatterMode,
    fill_value: float | None,
    **_: object,
) -> jax.Array:
    """Merges the axes that are indexed into one, which is all that ONNX's Gather takes."""
    numbers, batch = dimension_numbers, indices.shape[:-1]
    starts, in_bounds = {}, None
    for n, axis in enumerate(numbers.start_index_map):
        start = lax.index_in_dim(indices, n, len(batch), keepdims=False).astype(jnp.int32)
        starts[axis] = jnp.clip(start, 0, x.shape[axis] - slice_sizes[axis]).astype(jnp.int32)
        in_bounds = masking.combine(in_bounds, starts[axis] == start)
    for axis, other in zip(
        numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
    ):
        starts[axis] = lax.broadcasted_iota(jnp.int32, batch, other)

    indexed = sorted(starts)
    entries = (*batch, *(slice_sizes[axis] for axis in indexed))
    flat = jnp.zeros(entries, jnp.int32)
    for n, axis in enumerate(indexed):
        place = masking.along(starts[axis], len(entries))
        if slice_sizes[axis] != 1:
            place += lax.broadcasted_iota(jnp.int32, entries, len(batch) + n)
        flat = (flat * x.shape[axis] if n else flat).astype(jnp.int32) + place

    first = min(indexed, default=0)
    after = [axis for axis in range(first, x.ndim) if axis not in starts]
    ends = [x.shape[axis] if axis in starts else n for axis, n in enumerate(slice_sizes)]
    x = lax.slice(x, [0] * x.ndim, ends).transpose(*range(first), *indexed, *after)
    head, tail = x.shape[:first], x.shape[first + len(indexed) :]
    x = x.reshape(*head, math.prod(ends[axis] for axis in indexed), *tail)
    y = _node("Gather", x, flat, shape=(*head, *entries, *tail), axis=first)

    # As (*batch, *slice_sizes), with the batch's axes numbered below zero.
    axes = [*range(first), *range(-len(batch), 0), *indexed, *after]
    y = y.transpose([axes.index(axis) for axis in sorted(axes)])
    if mode == lax.GatherScatterMode.FILL_OR_DROP and fill_value is not None:
        y = masking.fill(y, in_bounds, fill_value)
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    y = lax.squeeze(y, [len(batch) + axis for axis in dropped])
    return jnp.moveaxis(y, range(len(batch), y.ndim), numbers.offset_dims)


def _scatter(
    reduction: str,
    x: jax.Array,
    indices: jax.Array,
    updates: jax.Array,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    **_: object,
) -> jax.Array:
    """The matching gather tells where each update goes. Those out of bounds go to a spare place."""
    window, inserted, indexed, x_batch, index_batch = map(tuple, dimension_numbers)
    numbers = lax.GatherDimensionNumbers(window, inserted, indexed, x_batch, index_batch)
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windows = iter(updates.shape[axis] for axis in numbers.offset_dims)
    sizes = [1 if axis in dropped else next(windows) for axis in range(x.ndim)]
    places = (1 + lax.iota(jnp.int32, x.size)).reshape(x.shape)
    places = lax.gather(places, indices, numbers, sizes, mode=mode, fill_value=0)
    flat = jnp.pad(x.ravel(), (1, 0))
    operands = flat, places.ravel(), updates.ravel()
    flat = _node("ScatterElements", *operands, shape=flat.shape, reduction=reduction)
    return lax.slice_in_dim(flat, 1, None).reshape(x.shape)


def _dynamic_slice(x: jax.Array, *starts: jax.Array, slice_sizes: Sequence[int]) -> jax.Array:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        if size != x.shape[axis]:
            start = jnp.clip(start.astype(jnp.int32), 0, x.shape[axis] - size)
            shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
            x = _node("Gather", x, start + lax.iota(jnp.int32, size), shape=shape, axis=axis)
    return x


def _dynamic_update_slice(x: jax.Array, update: jax.Array, *starts: jax.Array) -> jax.Array:
    axes = tuple(range(x.ndim))
    numbers = lax.ScatterDimensionNumbers(axes, (), axes)
    return lax.scatter(x, jnp.stack(starts), update, numbers, mode="clip")


# Each takes the primitive's operands, and by keyword its params, to which new releases of JAX add.
REWRITES: dict[str, Callable[..., jax.Array]] = {
    "cbrt": lambda x, **_: lax.sign(x) * abs(x) ** (1 / 3),
    "clamp": lambda low, x, high, **_: lax.min(lax.max(x, low), high),
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "erfc": lambda x, **_: 1 - lax.erf(x),
    "exp2": lambda x, **_: 2.0**x,
    "expm1": lambda x, **_: lax.tanh(x / 2) * (lax.exp(x) + 1),  # exact for a small x too
    "gather": _gather,
    "integer_pow": _integer_pow,
    "is_finite": lambda x, **_: abs(x) < jnp.inf,
    "log1p": _log1p,
    "ne": lambda a, b, **_: ~(a == b),
    "round": _round,
    "rsqrt": lambda x, **_: 1 / lax.sqrt(x),
    "square": lambda x, **_: x * x,
    **{name: functools.partial(_scatter, reduction) for name, reduction in _SCATTERS.items()},
}
