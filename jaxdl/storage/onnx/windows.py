"""Convolutions and pools as ONNX's own, which take (batch, channels, *axes)."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from jax.extend.core import JaxprEqn

from jaxdl.kernels.geometry import Edges
from jaxdl.storage.onnx.builder import FLOAT, Builder, UnsupportedError, Value, is_static
from jaxdl.storage.onnx.operations import (
    BOOL,
    Rule,
    elementwise,
    flip,
    out_shape,
    pad,
    strided_slice,
)

Edge = Sequence[int]


def _as_pads(edges: Sequence[Edge]) -> list[int]:
    return [edge[side] for side in (0, 1) for edge in edges]


def _padded(g: Builder, x: Value, edges: Sequence[Edge], fill: float = 0) -> Value:
    return pad(g, x, [(0, 0), (0, 0), *edges], g.constant(np.float32(fill)))


def _convolution(g: Builder, eqn: JaxprEqn, x: Value, w: Value) -> Value:
    options = eqn.params
    x_axes, w_axes, y_axes = options["dimension_numbers"]
    if options["batch_group_count"] != 1 or not is_static(w.shape):
        raise UnsupportedError("with filters that depend on the input")
    if x.dtype != FLOAT:
        raise UnsupportedError("on integers")
    x, w = g.transpose(x, x_axes), g.transpose(w, w_axes)
    if max(options["lhs_dilation"]) > 1:
        y = _transposed(g, eqn, x, w)
    else:
        pads = _as_pads(options["padding"])
        if not is_static(pads) or min(pads) < 0:
            x, pads = _padded(g, x, options["padding"]), [0] * len(pads)
        y = g.node(
            "Conv",
            [x, w],
            [out_shape(eqn)[axis] for axis in y_axes],
            kernel_shape=w.shape[2:],
            strides=options["window_strides"],
            pads=pads,
            dilations=options["rhs_dilation"],
            group=options["feature_group_count"],
        )
    return g.transpose(y, np.argsort(y_axes).tolist())


def _transposed(g: Builder, eqn: JaxprEqn, x: Value, w: Value) -> Value:
    """XLA spreads the input out and pads it; ONNX flips the filters and crops the full result."""
    options = eqn.params
    groups, spread = options["feature_group_count"], options["lhs_dilation"]
    filters, channels, *size = w.shape
    by_group = g.reshape(w, (groups, filters // groups, channels, math.prod(size)))
    w = g.reshape(g.transpose(by_group, (0, 2, 1, 3)), (x.shape[1], filters // groups, *size))
    reach = [d * (k - 1) for d, k in zip(options["rhs_dilation"], size, strict=True)]
    crops = [[r - n for n in edge] for r, edge in zip(reach, options["padding"], strict=True)]
    if not is_static(_as_pads(crops)):
        raise UnsupportedError("with padding that depends on the length")
    cut = [[max(n, 0) for n in edge] for edge in crops]
    cells = zip(x.shape[2:], spread, reach, cut, strict=True)
    y = g.node(
        "ConvTranspose",
        [x, flip(g, w, range(2, len(w.shape)))],
        [x.shape[0], filters, *((n - 1) * s + 1 + r - sum(edge) for n, s, r, edge in cells)],
        kernel_shape=size,
        strides=spread,
        pads=_as_pads(cut),
        dilations=options["rhs_dilation"],
        group=groups,
    )
    y = _padded(g, y, [[max(-n, 0) for n in edge] for edge in crops])
    return strided_slice(g, y, [0] * len(y.shape), y.shape, (1, 1, *options["window_strides"]))


def _pool(kind: str, g: Builder, eqn: JaxprEqn, x: Value) -> Value:
    """The "sum", "max" or "min" of each window."""
    size, stride = eqn.params["window_dimensions"], eqn.params["window_strides"]
    padding: Edges = eqn.params["padding"]
    if max((*eqn.params["base_dilation"], *eqn.params["window_dilation"])) > 1:
        raise UnsupportedError("with dilation")
    if not is_static((*size, *stride)):
        raise UnsupportedError("with a window that depends on the length")
    if x.dtype not in (FLOAT, BOOL):
        raise UnsupportedError("on integers")
    axes = [a for a in range(len(size)) if (size[a], stride[a], *padding[a]) != (1, 1, 0, 0)]
    if len(axes) > 3:
        raise UnsupportedError("over more than three axes")
    if not axes:
        return x

    others = [axis for axis in range(len(size)) if axis not in axes]
    leading = [math.prod(x.shape[axis] for axis in part) for part in (others[:1], others[1:])]
    order, shape = [*others, *axes], out_shape(eqn)
    x = g.transpose(g.cast(x, FLOAT), order)
    x = _scaled(g, g.reshape(x, [*leading, *x.shape[len(others) :]]), -1 if kind == "min" else 1)
    window, edges = [size[axis] for axis in axes], [padding[axis] for axis in axes]
    pads = _as_pads(edges)
    if not is_static(pads) or any(not 0 <= n < k for n, k in zip(pads, window * 2, strict=True)):
        x, pads = _padded(g, x, edges, 0 if kind == "sum" else -np.inf), [0] * len(pads)
    y = g.node(
        "AveragePool" if kind == "sum" else "MaxPool",
        [x],
        [*leading, *(shape[axis] for axis in axes)],
        kernel_shape=window,
        strides=[stride[axis] for axis in axes],
        pads=pads,
        **({"count_include_pad": 1} if kind == "sum" else {}),
    )
    y = _scaled(g, y, {"sum": math.prod(window), "max": 1, "min": -1}[kind])
    return g.transpose(g.reshape(y, [shape[axis] for axis in order]), np.argsort(order).tolist())


def _scaled(g: Builder, x: Value, factor: int) -> Value:
    return x if factor == 1 else elementwise(g, "Mul", [x, g.constant(np.float32(factor))], FLOAT)


def _pool_of_mask(g: Builder, eqn: JaxprEqn, *xs: Value) -> Value:
    """Whether all or any in each window are true, as masks follow a convolution over time."""
    steps = [step.primitive.name for step in eqn.params["jaxpr"].eqns]
    if steps not in (["and"], ["or"]) or len(xs) != 2 or xs[0].dtype != BOOL:
        raise UnsupportedError("with a function of its own")
    y = _pool("min" if steps == ["and"] else "max", g, eqn, xs[0])
    y = elementwise(g, "Greater", [g.cast(y, FLOAT), g.constant(np.float32(0))], BOOL)
    return elementwise(g, steps[0].capitalize(), [y, xs[1]], BOOL)


RULES: dict[str, Rule] = {
    "conv_general_dilated": _convolution,
    "reduce_window": _pool_of_mask,
    **{f"reduce_window_{kind}": functools.partial(_pool, kind) for kind in ("sum", "max", "min")},
}
