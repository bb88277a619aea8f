"""Finds integer arithmetic in a jaxpr that can wrap round, by the range of each value."""

import dataclasses
import operator
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxdl._util.jaxprs import dtype_of, interpret, shape_of
from jaxdl.network.mixing import body

_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_BOUNDING = {"max": max, "min": min}
_MOVES = ("broadcast_in_dim", "reshape", "squeeze", "slice", "transpose", "copy", "pvary", "pcast")
# 16-bit values are taken to stay this far from their limits, so that `ids + 1` is not reported.
_HEADROOM = 256


@dataclasses.dataclass(frozen=True)
class Range:
    """An array's bounds, if known; whether it comes from an input; and what wrapped on the way."""

    bounds: tuple[int, int] | None = None
    from_input: bool = False
    wrapped: str | None = None


def can_wrap(dtype: np.dtype) -> bool:
    kind = getattr(dtype, "kind", None)
    return kind in ("b", "u") or (kind == "i" and dtype.itemsize < 4)


def follow(jaxpr: core.Jaxpr, inputs: Sequence[Range]) -> list[Range]:
    """The ranges of the outputs."""

    def literal(var: core.Literal) -> Range:
        value = np.asarray(var.val)
        whole = value.dtype.kind in "biu" and value.size
        return Range((int(value.min()), int(value.max())) if whole else None)

    def apply(eqn: core.JaxprEqn, operands: list[Range]) -> list[Range]:
        if (inner := body(eqn)) is not None:
            return follow(inner, operands)
        return [_result(eqn, operands)] * len(eqn.outvars)

    return interpret(jaxpr, [Range()] * len(jaxpr.constvars), inputs, literal, apply)


def _result(eqn: core.JaxprEqn, operands: list[Range]) -> Range:
    name = eqn.primitive.name
    from_input = any(operand.from_input for operand in operands)
    # A choice usually avoids the case that wraps, as in `where(x > 9, x - 9, 0)` and in indexing.
    wrapped = next((o.wrapped for o in operands if o.wrapped and name != "select_n"), None)
    dtype = dtype_of(eqn.outvars[0]) if eqn.outvars else None
    if dtype is None or not _is_whole(dtype) or not all(_is_whole(dtype_of(v)) for v in eqn.invars):
        return Range(None, from_input, wrapped)
    given = [o.bounds or _usual(dtype_of(v)) for o, v in zip(operands, eqn.invars, strict=True)]
    bounds, (low, high) = _bounds(eqn, given), _limits(dtype)
    if bounds is None or low <= bounds[0] <= bounds[1] <= high:
        return Range(bounds, from_input, wrapped)
    # Wide unsigned products are hashes, which are meant to wrap.
    unmeant = dtype.itemsize < 4 or bounds[0] < 0
    if from_input and can_wrap(dtype) and unmeant and name != "convert_element_type":
        wrapped = wrapped or f"{name!r} in {dtype}, which holds only {low} to {high}"
    return Range(None, from_input, wrapped)


def _bounds(eqn: core.JaxprEqn, given: list[tuple[int, int]]) -> tuple[int, int] | None:
    """Of the result in exact arithmetic."""
    name = eqn.primitive.name
    if not given:
        return (
            (0, max(eqn.params["shape"][eqn.params["dimension"]] - 1, 0))
            if name == "iota"
            else None
        )
    first, last = given[0], given[-1]
    if name in _MOVES or name == "convert_element_type":
        return first
    if name == "select_n":
        corners = [bound for case in given[1:] for bound in case]
    elif name in _ARITHMETIC or name in _BOUNDING:
        corners = [(_ARITHMETIC | _BOUNDING)[name](a, b) for a in first for b in last]
    elif name == "neg":
        corners = [-bound for bound in first]
    elif name in ("square", "integer_pow"):
        corners = [bound ** eqn.params.get("y", 2) for bound in first]
    elif name == "shift_left":
        corners = [a << min(max(b, 0), 64) for a in first for b in last]
    elif name in ("cumsum", "reduce_sum", "dot_general"):
        terms = [a * b for a in first for b in last] if name == "dot_general" else first
        corners = [term * count for term in terms for count in (1, _terms(eqn))]
    elif min(first[0], last[0]) < 0:
        return None
    elif name == "div" and last[0] > 0:
        corners = [a // b for a in first for b in last]
    elif name.startswith("shift_right"):
        corners = [a >> b for a in first for b in last]
    elif name in ("rem", "and"):
        corners = [0, min(first[1], max(last[1] - (name == "rem"), 0))]
    else:
        return None
    return min(corners), max(corners)


def _terms(eqn: core.JaxprEqn) -> int:
    params = eqn.params
    if "dimension_numbers" in params:
        axes = params["dimension_numbers"][0][0]
    else:
        axes = params.get("axes", [params.get("axis")])
    return int(np.prod([shape_of(eqn.invars[0])[axis] for axis in axes]))


def _is_whole(dtype: object) -> bool:
    return getattr(dtype, "kind", None) in ("b", "i", "u")


def _limits(dtype: np.dtype) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)


def _usual(dtype: np.dtype) -> tuple[int, int]:
    low, high = _limits(dtype)
    return (low and low + _HEADROOM, high - _HEADROOM) if dtype.itemsize == 2 else (low, high)
