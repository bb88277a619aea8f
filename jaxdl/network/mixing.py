"""Follows a padded axis, the rows or the time steps, through a jaxpr, to see if padding leaks out.

It errs towards silence: code that consults a mask is trusted, and an unknown operation ends the
trail.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxdl._util.jaxprs import CALLS, Atom, dtype_of, interpret, shape_of
from jaxdl.kernels.inspection import platform_branch


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_COPIES = _names(
    "convert_element_type copy stop_gradient name pvary pcast sharding_constraint reshard"
)
_ORDERINGS = _names("lt le gt ge")
# Elementwise, and 0 where all operands are.
_KEEP_ZERO = _COPIES | _names(
    "abs add add_any and asin asinh atan atanh cbrt ceil clamp erf expm1 floor integer_pow log1p "
    "max min mul ne neg or round select_n sign sin sinh sqrt square sub tan tanh xor"
)
_ELEMENTWISE = (_KEEP_ZERO | _ORDERINGS) | _names(
    "acos acosh atan2 cos cosh digamma div eq erf_inv erfc exp exp2 is_finite lgamma log logistic "
    "not pow rem rsqrt shift_left shift_right_arithmetic shift_right_logical"
)
_EXTREMES = _names("reduce_max reduce_min reduce_and reduce_or")
# With what a warning calls them.
_REDUCTIONS = {name: name for name in _EXTREMES | _names("reduce_prod argmax argmin")} | {
    "reduce_sum": "a sum or mean",
    "reduce_max": "a maximum or softmax",
}
_CUMULATIVE = _names("cumsum cumprod cummax cummin cumlogsumexp")


@dataclasses.dataclass(frozen=True)
class Place:
    """Where the followed axis of input `source` lies in an array.

    Attributes:
      size: of the followed axis, which a reshape may have folded with others into `axis`.
      stride: how far apart its entries are along `axis`.
      padded: False for an input with no mask, which is followed only to see where it goes.
      zero: whether the padding is known to hold zeros.
    """

    source: int
    axis: int
    size: int
    stride: int = 1
    padded: bool = True
    zero: bool = False


@dataclasses.dataclass(frozen=True)
class Facts:
    """What is known of an array.

    Attributes:
      sources: the followed inputs that it depends on.
      masked: it is a mask, or one was applied to it.
      mixed: an entry may depend on others along the followed axis.
      lost: it went through an operation that cannot be followed.
      leak: the operation by which padding got into it.
      summed: it is a sum over a padded axis of this size, which is right until divided by that.
      constant: its value, if it is the same everywhere.
    """

    places: frozenset[Place] = frozenset()
    sources: frozenset[int] = frozenset()
    masked: bool = False
    mixed: bool = False
    lost: bool = False
    leak: str | None = None
    summed: int | None = None
    constant: float | None = None


def merge(facts: Sequence[Facts]) -> Facts:
    """What anything that is computed from these inherits."""
    return Facts(
        sources=frozenset().union(*(f.sources for f in facts)),
        masked=any(f.masked for f in facts),
        mixed=any(f.mixed for f in facts),
        lost=any(f.lost for f in facts),
        leak=next((f.leak for f in facts if f.leak), None),
    )


def body(eqn: core.JaxprEqn) -> core.Jaxpr | None:
    """The jaxpr that a call or a scan runs, whose variables match the equation's."""
    if eqn.primitive.name not in CALLS and eqn.primitive.name != "scan":
        return None
    inner = next(iter(core.jaxprs_in_params(eqn.params)), None)
    return inner if inner is not None and len(inner.invars) == len(eqn.invars) else None


def follow(jaxpr: core.Jaxpr, inputs: Sequence[Facts], *, time: bool) -> list[Facts]:
    """The facts of the outputs. Padded steps come after the real ones; padded rows copy one."""

    def literal(var: core.Literal) -> Facts:
        return Facts(constant=np.asarray(var.val).item() if not shape_of(var) else None)

    def apply(eqn: core.JaxprEqn, operands: list[Facts]) -> list[Facts]:
        if eqn.primitive.name in ("optimization_barrier", "jaxdl_reverse_only"):
            return operands
        if (plain := platform_branch(eqn, "any")) is not None:  # all branches compute the same
            return follow(plain, operands[1:], time=time)
        if (inner := body(eqn)) is None:
            return [_Operation(eqn, operands, time).result()] * len(eqn.outvars)
        if eqn.primitive.name == "scan":
            return _scan(eqn, inner, operands, time)
        return follow(inner, operands, time=time)

    # A boolean constant may be a time mask that the code made for itself.
    consts = [Facts(masked=time and dtype_of(var) == jnp.bool_) for var in jaxpr.constvars]
    return interpret(jaxpr, consts, inputs, literal, apply)


def _scan(eqn: core.JaxprEqn, inner: core.Jaxpr, operands: list[Facts], time: bool) -> list[Facts]:
    def shifted(facts: Facts, by: int) -> frozenset[Place]:
        moved = (dataclasses.replace(p, axis=p.axis + by, zero=False) for p in facts.places)
        return frozenset(place for place in moved if place.axis >= 0)

    def stacked(outer: Sequence[Atom], own: Sequence[Atom]) -> list[int]:
        return [len(shape_of(a)) - len(shape_of(b)) for a, b in zip(outer, own, strict=True)]

    given = list(zip(operands, stacked(eqn.invars, inner.invars), strict=True))
    scanned = {dataclasses.replace(p, zero=False) for f, n in given for p in f.places if p.axis < n}
    steps = [dataclasses.replace(f, places=shifted(f, -n), constant=None) for f, n in given]
    found = follow(inner, steps, time=time)
    whole = merge([*operands, *found])
    carries = 0 in stacked(eqn.outvars, inner.outvars) and any(p.padded for p in scanned)
    results = []
    for facts, n in zip(found, stacked(eqn.outvars, inner.outvars), strict=True):
        leaks = carries and not whole.masked and (not n or not time or eqn.params["reverse"])
        results.append(
            dataclasses.replace(
                whole,
                places=shifted(facts, n).union(scanned if n else ()),
                mixed=whole.mixed or carries,
                leak=whole.leak or ("a scan" if leaks else None),
            )
        )
    return results


class _Operation:
    """Works out the facts of one equation's result."""

    def __init__(self, eqn: core.JaxprEqn, operands: list[Facts], time: bool) -> None:
        self.eqn, self.operands, self.time = eqn, operands, time
        self.name, self.params = eqn.primitive.name, eqn.params
        self.facts = merge(operands)

    def result(self) -> Facts:
        name, operands = self.name, self.operands
        moved = (self._move(n, p) for n, facts in enumerate(operands) for p in facts.places)
        places = frozenset(filter(None, moved))
        self._set(places=places)
        if name in _COPIES or name in ("broadcast_in_dim", "reshape", "squeeze"):
            self._set(constant=operands[0].constant, summed=operands[0].summed)
        elif name == "div" and (size := operands[0].summed):
            if operands[1].constant and not operands[1].constant % size:
                self._set(leak=self.facts.leak or "a mean")
        elif name in ("dot_general", "conv_general_dilated", "gather") and places:
            # Once weights are applied, a bias soon fills the masked places again.
            if any(not f.sources and not f.masked for f in operands) and self.facts.masked:
                zeroed = (dataclasses.replace(p, zero=name != "gather") for p in places)
                self._set(masked=False, places=frozenset(zeroed))
        elif name == "add" and len({p.axis for p in places}) > 1:
            # A table that is added to attention's scores may be a mask.
            tables = (not f.sources and f.constant is None for f in operands)
            self._set(masked=self.facts.masked or (self.time and any(tables)))
        elif self.time and (name in _ORDERINGS or name in ("eq", "ne")):
            shape = shape_of(self.eqn.outvars[0])
            floats = jnp.issubdtype(dtype_of(self.eqn.invars[0]), jnp.floating)
            # As in an activation or in dropout; any other comparison may be a home-made mask.
            per_feature = name in _ORDERINGS and floats and len(shape) > 2 and shape[-1] != 1
            self._set(masked=self.facts.masked or not per_feature)
        return self.facts

    def _set(self, **changes: Any) -> None:
        self.facts = dataclasses.replace(self.facts, **changes)

    def _mix(self, place: Place, how: str, harmless: bool) -> None:
        leaks = place.padded and not harmless and not self.facts.masked
        self._set(mixed=True, leak=self.facts.leak or (how if leaks else None))

    def _lose(self) -> None:
        self._set(mixed=True, lost=True)

    def _move(self, operand: int, place: Place) -> Place | None:
        """Where a place of an operand is in the result, if anywhere."""
        name, params, axis = self.name, self.params, place.axis
        shape = shape_of(self.eqn.invars[operand])

        def at(axis: int, zero: bool = place.zero) -> Place:
            return dataclasses.replace(place, axis=axis, zero=zero)

        if name in _ELEMENTWISE:
            return at(axis, self._stays_zero(place))
        if name == "broadcast_in_dim":
            return at(params["broadcast_dimensions"][axis])
        if name == "transpose":
            return at(params["permutation"].index(axis))
        if name == "squeeze" and axis not in params["dimensions"]:
            return at(_without(axis, params["dimensions"]))
        if name == "reshape" and params.get("dimensions") is None:
            return self._reshape(place, shape)
        if name in _REDUCTIONS:
            if axis not in params["axes"]:
                return at(_without(axis, params["axes"]))
            zeros = name == "reduce_sum" and place.zero
            copies = name in _EXTREMES and not self.time
            self._mix(place, _REDUCTIONS[name], zeros or copies)
            if zeros and place.padded and not self.facts.masked:
                self._set(summed=place.size)
        elif name == "dot_general":
            contracted, batch = (dims[operand] for dims in params["dimension_numbers"])
            if axis in batch:
                return at(batch.index(axis))
            if axis not in contracted:
                before = (
                    len(shape_of(self.eqn.invars[0])) - len(contracted) if operand else len(batch)
                )
                return at(before + _without(axis, (*contracted, *batch)))
            pair = [dims[contracted.index(axis)] for dims in params["dimension_numbers"][0]]
            zeros = any(map(_is_zero, self.operands, pair))
            self._mix(place, "a matrix product", zeros)
        elif name == "conv_general_dilated" and operand == 0:
            given, kernel, out = params["dimension_numbers"]
            n = given.index(axis)
            if n == 1:
                self._mix(place, "a convolution", place.zero)
                return None
            if n > 1 and shape_of(self.eqn.invars[1])[kernel[n]] > 1:
                looks_ahead = params["padding"][n - 2][1] > 0
                self._mix(place, "a convolution", self.time and (place.zero or not looks_ahead))
                return at(out[n], False)
            return at(out[n])
        elif name == "gather" and operand == 1 and axis < len(shape) - 1:
            offsets = params["dimension_numbers"].offset_dims
            rank = len(shape_of(self.eqn.outvars[0]))
            return at([a for a in range(rank) if a not in offsets][axis], False)
        elif name == "gather" and operand == 0:
            return self._gathered(place, shape)
        elif name == "top_k" and axis != params.get("axis", len(shape) - 1) % len(shape):
            return at(axis, False)
        elif name == "stack":
            return at(axis + (axis >= params["axis"]), False)
        elif name == "unstack" and axis != params["axis"]:
            return at(_without(axis, [params["axis"]]))
        elif name == "tile" and params["reps"][axis] == 1:
            return at(axis)
        elif name in ("slice", "dynamic_slice") and operand == 0:
            return self._slice(place, shape[axis])
        elif name in ("concatenate", "pad", "split"):
            if any(shape_of(var)[axis] != shape[axis] for var in self.eqn.outvars):
                self._mix(place, name, harmless=True)
                return at(axis, False)
            return at(axis, all(_is_zero(facts, axis) for facts in self.operands))
        elif name in _CUMULATIVE:
            if axis == params["axis"]:
                harmless = place.zero and name == "cumsum" if params["reverse"] else self.time
                self._mix(place, name, harmless)
            return at(axis, False)
        elif name in ("rev", "sort"):
            if axis in params.get("dimensions", [params.get("dimension")]):
                self._mix(place, "a reversal" if name == "rev" else "a sort", harmless=False)
            return at(axis, name == "rev" and place.zero)
        elif name.startswith("reduce_window") and operand == 0:
            if params["window_dimensions"][axis] > 1:
                self._mix(place, "a pooling", self.time and not params["padding"][axis][1])
            return at(axis, False)
        else:
            self._lose()
        return None

    def _stays_zero(self, place: Place) -> bool:
        zeros = [_is_zero(facts, place.axis) for facts in self.operands]
        if self.name in ("mul", "and"):
            return any(zeros)
        if self.name in ("div", "pow"):
            return zeros[0]
        return self.name in _KEEP_ZERO and all(zeros[self.name == "select_n" :])

    def _reshape(self, place: Place, old: tuple[int, ...]) -> Place | None:
        new = shape_of(self.eqn.outvars[0])
        stride = place.stride * math.prod(old[place.axis + 1 :])
        for axis, size in enumerate(new):
            inner = math.prod(new[axis + 1 :])
            if inner != 0 and stride % inner == 0 and size % (stride // inner * place.size) == 0:
                return dataclasses.replace(place, axis=axis, stride=stride // inner)
        self._lose()
        return None

    def _gathered(self, place: Place, shape: tuple[int, ...]) -> Place | None:
        """As in `x[..., indices]` and `take_along_axis`, which index other axes."""
        dims, axis = self.params["dimension_numbers"], place.axis
        if axis in dims.operand_batching_dims:
            others = [
                a for a in range(len(shape_of(self.eqn.outvars[0]))) if a not in dims.offset_dims
            ]
            axis = others[dims.start_indices_batching_dims[dims.operand_batching_dims.index(axis)]]
        elif (
            axis not in dims.start_index_map and self.params["slice_sizes"][axis] == shape[axis] > 1
        ):
            gone = (*dims.collapsed_slice_dims, *dims.operand_batching_dims)
            axis = dims.offset_dims[_without(axis, gone)]
        else:
            self._lose()
            return None
        return dataclasses.replace(place, axis=axis, zero=False)

    def _slice(self, place: Place, size: int) -> Place | None:
        kept = shape_of(self.eqn.outvars[0])[place.axis]
        if kept == size:
            return place
        if self.name == "slice":
            start = self.params["start_indices"][place.axis]
        else:
            start = self.operands[1 + place.axis].constant
        if start is None or size != place.size:
            self._lose()
            return None
        # Leaving out the first steps shifts a sequence; only a short tail is mostly padding.
        tail = start + kept == size and (not self.time or kept == 1 or kept < start)
        self._mix(place, "a slice of its end", not tail)
        return dataclasses.replace(place, size=kept) if kept != 1 else None


def _is_zero(facts: Facts, axis: int) -> bool:
    return facts.constant == 0 or any(p.axis == axis and p.zero for p in facts.places)


def _without(axis: int, removed: Iterable[int]) -> int:
    return axis - sum(other < axis for other in removed)
