"""ONNX nodes for the primitives that compute elementwise, move data, reduce and multiply."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jax.extend.core import JaxprEqn

from jaxdl._util.jaxprs import shape_of
from jaxdl.storage.onnx.builder import (
    FLOAT,
    INT64,
    Builder,
    Shape,
    UnsupportedError,
    Value,
    computed_as,
)

# Called with the builder, the equation and its operands. The results are then cast to its dtypes.
Rule = Callable[..., Value | Sequence[Value]]

BOOL = np.dtype(bool)
_SAME_NAME = (
    "abs acos acosh add asin asinh atan atanh ceil cos cosh div erf exp floor log min mul neg "
    "pow sign sin sinh sqrt sub tan tanh"
)
_ARITHMETIC = {name: name.capitalize() for name in _SAME_NAME.split()}
_ARITHMETIC |= {"add_any": "Add", "logistic": "Sigmoid"}
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual"}
_COMPARISONS |= {"gt": "Greater", "ge": "GreaterOrEqual"}
_REDUCTIONS = {"sum": "Sum", "prod": "Prod", "max": "Max", "min": "Min", "or": "Max", "and": "Min"}
_UNCHANGED = (
    "convert_element_type copy jaxdl_reverse_only name optimization_barrier reduce_precision "
    "reshard sharding_constraint stop_gradient device_put"
)


def out_shape(eqn: JaxprEqn) -> Shape:
    return shape_of(eqn.outvars[0])


def elementwise(g: Builder, op: str, xs: Sequence[Value], dtype: np.dtype, **options: int) -> Value:
    """On operands that are scalars or have one rank.

    It leaves broadcasts to the operator, and goes without the axes of size 1, such as the one that
    `vmap` leaves. A runtime can then fuse it with its neighbours.
    """

    def broadcast(values: Sequence[Value]) -> list[int]:
        by_axis = zip(*(value.shape for value in values if value.shape), strict=True)
        return [next((n for n in sizes if n != 1), 1) for sizes in by_axis]

    small = [x.expanded or x for x in xs]
    shape = broadcast(small)
    kept = [axis for axis, n in enumerate(shape) if n != 1]
    small = [g.reshape(x, [x.shape[axis] for axis in kept]) if x.shape else x for x in small]
    (y,) = g.multiple(op, small, [([shape[axis] for axis in kept], dtype)], **options)
    return g.expand(g.reshape(y, shape), broadcast(xs))


def _arithmetic(op: str, g: Builder, eqn: JaxprEqn, *xs: Value, **options: int) -> Value:
    wide = [g.widen(x) for x in xs]
    return elementwise(g, op, wide, wide[0].dtype, **options)


def _max(g: Builder, eqn: JaxprEqn, a: Value, b: Value) -> Value:
    """Runtimes and quantisers look for Relu by name."""
    if a.dtype == FLOAT and b.constant is not None and not b.shape and b.constant == 0:
        return elementwise(g, "Relu", [a], FLOAT)
    return _arithmetic("Max", g, eqn, a, b)


def _comparison(op: str, g: Builder, eqn: JaxprEqn, *xs: Value) -> Value:
    return elementwise(g, op, [g.widen(x) for x in xs], BOOL)


def _logic(op: str, g: Builder, eqn: JaxprEqn, *xs: Value) -> Value:
    return elementwise(g, op if xs[0].dtype == BOOL else f"Bitwise{op}", xs, xs[0].dtype)


def select(g: Builder, which: Value, cases: Sequence[Value]) -> Value:
    """`cases[which]`, entry by entry."""
    y = g.widen(cases[0])
    for number, case in enumerate(cases[1:], start=1):
        chosen = which
        if which.dtype != BOOL:
            chosen = elementwise(g, "Equal", [which, g.constant(which.dtype.type(number))], BOOL)
        y = elementwise(g, "Where", [chosen, g.widen(case), y], y.dtype)
    return y


def _reshape(g: Builder, eqn: JaxprEqn, x: Value) -> Value:
    order = eqn.params["dimensions"]
    return g.reshape(x if order is None else g.transpose(x, order), out_shape(eqn))


def _broadcast(g: Builder, x: Value, axes: Sequence[int], shape: Shape) -> Value:
    x = x.expanded or x
    x = g.transpose(x, np.argsort(axes).tolist())
    sizes = dict(zip(sorted(axes), x.shape, strict=True))
    return g.expand(g.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def arange(g: Builder, size: int) -> Value:
    bounds = [g.reshape(g.sizes([n]), ()) for n in (0, size, 1)]
    return g.node("Range", bounds, [size])


def _iota(g: Builder, eqn: JaxprEqn) -> Value:
    shape, axis = out_shape(eqn), eqn.params["dimension"]
    return _broadcast(g, arange(g, shape[axis]), [axis], shape)


def strided_slice(
    g: Builder, x: Value, starts: Sequence[int], ends: Sequence[int], steps: Sequence[int]
) -> Value:
    shape = tuple((b - a + n - 1) // n for a, b, n in zip(starts, ends, steps, strict=True))
    if shape == x.shape:
        return x
    return g.node("Slice", [x, *map(g.sizes, (starts, ends, range(len(shape)), steps))], shape)


def _slice(g: Builder, eqn: JaxprEqn, x: Value) -> Value:
    steps = eqn.params["strides"] or [1] * len(x.shape)
    return strided_slice(g, x, eqn.params["start_indices"], eqn.params["limit_indices"], steps)


def _split(g: Builder, x: Value, sizes: Sequence[int], axis: int) -> list[Value]:
    types = [((*x.shape[:axis], n, *x.shape[axis + 1 :]), x.dtype) for n in sizes]
    return g.multiple("Split", [x, g.sizes(sizes)], types, axis=axis)


def _unstack(g: Builder, eqn: JaxprEqn, x: Value) -> list[Value]:
    parts = _split(g, x, [1] * len(eqn.outvars), eqn.params["axis"])
    return [g.reshape(part, out_shape(eqn)) for part in parts]


def _stack(g: Builder, eqn: JaxprEqn, *xs: Value) -> Value:
    axis = eqn.params["axis"]
    parts = [g.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in xs]
    return g.node("Concat", parts, out_shape(eqn), axis=axis)


def flip(g: Builder, x: Value, axes: Sequence[int]) -> Value:
    if x.constant is not None:
        return g.rearranged(x, ("flip", *axes), np.flip(x.constant, tuple(axes)))
    last, before_first = [-1] * len(axes), [np.iinfo(INT64).min] * len(axes)
    return g.node("Slice", [x, *map(g.sizes, (last, before_first, axes, last))], x.shape)


def pad(g: Builder, x: Value, edges: Sequence[Sequence[int]], fill: Value) -> Value:
    """`edges` has (before, after) for each axis. A negative one crops."""
    if all(n == 0 for edge in edges for n in edge):
        return x
    pads = g.sizes([edge[side] for side in (0, 1) for edge in edges])
    shape = [n + sum(edge) for n, edge in zip(x.shape, edges, strict=True)]
    return g.node("Pad", [x, pads, fill], shape)


def _pad(g: Builder, eqn: JaxprEqn, x: Value, fill: Value) -> Value:
    x, fill, config = g.widen(x), g.widen(fill), eqn.params["padding_config"]
    if any(gap for *_, gap in config):  # a gap follows each entry, and the last is cropped below
        entries = g.reshape(x, [size for n in x.shape for size in (n, 1)])
        spread = pad(g, entries, [(0, n) for *_, gap in config for n in (0, gap)], fill)
        x = g.reshape(spread, [n * (gap + 1) for n, (*_, gap) in zip(x.shape, config, strict=True)])
    return pad(g, x, [(low, high - gap) for low, high, gap in config], fill)


def _reduce(op: str, g: Builder, eqn: JaxprEqn, x: Value) -> Value:
    if eqn.primitive.name in ("reduce_and", "reduce_or") and x.dtype != BOOL:
        raise UnsupportedError("on integers")
    if not (axes := eqn.params["axes"]):
        return x
    return g.node(f"Reduce{op}", [g.widen(x), g.sizes(axes)], out_shape(eqn), keepdims=0)


def _arg_reduce(op: str, g: Builder, eqn: JaxprEqn, x: Value) -> list[Value]:
    (axis,) = eqn.params["axes"]
    return g.multiple(op, [g.widen(x)], [(out_shape(eqn), INT64)], axis=axis, keepdims=0)


def _cumsum(g: Builder, eqn: JaxprEqn, x: Value) -> Value:
    axis = g.constant(np.int64(eqn.params["axis"]))
    return g.node("CumSum", [g.widen(x), axis], x.shape, reverse=int(eqn.params["reverse"]))


def _top_k(g: Builder, eqn: JaxprEqn, x: Value, axis: int, largest: int = 1) -> list[Value]:
    x, shape = g.widen(x), out_shape(eqn)
    types = [(shape, x.dtype), (shape, INT64)]
    return g.multiple("TopK", [x, g.sizes([shape[axis]])], types, axis=axis, largest=largest)


def _sort(g: Builder, eqn: JaxprEqn, keys: Value, *others: Value) -> list[Value]:
    """TopK is stable: of equal values, it takes the earlier first."""
    if eqn.params["num_keys"] > 1:
        raise UnsupportedError("with several keys")
    axis = eqn.params["dimension"]
    keys, order = _top_k(g, eqn, keys, axis, largest=0)
    return [keys, *(g.node("GatherElements", [x, order], x.shape, axis=axis) for x in others)]


def _dot_general(g: Builder, eqn: JaxprEqn, a: Value, b: Value) -> Value:
    (summed_a, summed_b), (batch_a, batch_b) = eqn.params["dimension_numbers"]
    free_a = [axis for axis in range(len(a.shape)) if axis not in (*summed_a, *batch_a)]
    free_b = [axis for axis in range(len(b.shape)) if axis not in (*summed_b, *batch_b)]
    dtype = computed_as(eqn.params["preferred_element_type"] or a.dtype)

    def as_matrices(x: Value, *groups: Sequence[int]) -> Value:
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        x = g.transpose(g.widen(g.cast(x, dtype)), list(itertools.chain(*groups)))
        return g.reshape(x, sizes if batch_a else sizes[1:])

    a, b = as_matrices(a, batch_a, free_a, summed_a), as_matrices(b, batch_b, summed_b, free_b)
    return g.reshape(g.node("MatMul", [a, b], (*a.shape[:-1], b.shape[-1])), out_shape(eqn))


RULES: dict[str, Rule] = {
    **{name: functools.partial(_arithmetic, op) for name, op in _ARITHMETIC.items()},
    **{name: functools.partial(_comparison, op) for name, op in _COMPARISONS.items()},
    **{op.lower(): functools.partial(_logic, op) for op in ("And", "Or", "Xor", "Not")},
    **{f"reduce_{name}": functools.partial(_reduce, op) for name, op in _REDUCTIONS.items()},
    **{op.lower(): functools.partial(_arg_reduce, op) for op in ("ArgMax", "ArgMin")},
    **dict.fromkeys(_UNCHANGED.split(), lambda g, eqn, *xs: xs),
    "broadcast_in_dim": lambda g, eqn, x: _broadcast(
        g, x, eqn.params["broadcast_dimensions"], out_shape(eqn)
    ),
    "concatenate": lambda g, eqn, *xs: g.node(
        "Concat", xs, out_shape(eqn), axis=eqn.params["dimension"]
    ),
    "cumsum": _cumsum,
    "dim_as_value": lambda g, eqn: g.reshape(g.sizes([eqn.params["dim"]]), ()),
    "dot_general": _dot_general,
    "iota": _iota,
    "max": _max,
    "pad": _pad,
    "rem": functools.partial(_arithmetic, "Mod", fmod=1),
    "reshape": _reshape,
    "rev": lambda g, eqn, x: flip(g, x, eqn.params["dimensions"]),
    "select_n": lambda g, eqn, which, *cases: select(g, which, cases),
    "slice": _slice,
    "sort": _sort,
    "split": lambda g, eqn, x: _split(g, x, eqn.params["sizes"], eqn.params["axis"]),
    "squeeze": lambda g, eqn, x: g.reshape(x, out_shape(eqn)),
    "stack": _stack,
    "tile": lambda g, eqn, x: g.node("Tile", [x, g.sizes(eqn.params["reps"])], out_shape(eqn)),
    "top_k": lambda g, eqn, x: _top_k(g, eqn, x, eqn.params["axis"]),
    "transpose": lambda g, eqn, x: g.transpose(x, eqn.params["permutation"]),
    "unstack": _unstack,
}
