"""Walks a jaxpr, with its calls, branches and loops, and applies a rule to each equation."""

import dataclasses
import functools
import re
from collections.abc import Collection, Sequence

import jax
import numpy as np
from jax.extend import core

from jaxdl._util.jaxprs import CALLS, Atom, Program
from jaxdl.kernels.inspection import platform_branch
from jaxdl.storage.onnx import operations, windows
from jaxdl.storage.onnx.builder import Body, Builder, Node, UnsupportedError, Value, computed_as
from jaxdl.storage.onnx.rewrites import REWRITES, onnx_node

_RULES = operations.RULES | windows.RULES


@dataclasses.dataclass(frozen=True)
class Refusal:
    """Stands for a value that ONNX cannot compute. It matters only if an output needs it."""

    layer: str
    operation: str


Translated = Value | Refusal


@dataclasses.dataclass(frozen=True)
class Translator:
    """`layers` are the paths that the executor gave to `jax.named_scope`."""

    g: Builder
    layers: Collection[str]

    def run(self, program: Program, xs: Sequence[Translated], layer: str = "") -> list[Translated]:
        jaxpr = program.jaxpr if isinstance(program, core.ClosedJaxpr) else program
        consts = [
            self._constant(c, jax.typeof(c).dtype, layer) for c in getattr(program, "consts", ())
        ]
        known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *xs), strict=True))

        def read(var: Atom) -> Translated:
            if isinstance(var, core.Literal):
                return self._constant(var.val, _typed(var).dtype, layer)
            return known[var]

        for eqn in jaxpr.eqns:
            inner = self.g.layer = layer or self._layer_of(eqn)
            try:
                results = self._equation(eqn, [read(var) for var in eqn.invars], inner)
            except UnsupportedError as error:
                operation = f"{eqn.primitive.name!r} {error}".strip()
                results = [Refusal(inner, operation)] * len(eqn.outvars)
            known.update(zip(eqn.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _constant(self, array: jax.typing.ArrayLike, dtype: np.dtype, layer: str) -> Translated:
        try:
            computed_as(dtype)
        except UnsupportedError:
            return Refusal(layer, f"a constant of dtype {dtype}")
        return self.g.constant(np.asarray(array, dtype))

    def _layer_of(self, eqn: core.JaxprEqn) -> str:
        scope = re.sub(r"^vmap\((.*?)\)(?=/|$)", r"\1", str(eqn.source_info.name_stack))
        while scope and scope.partition(".")[0] not in self.layers:  # "a.fused" is part of "a"
            scope = scope.rpartition("/")[0]
        return scope.partition(".")[0]

    def _equation(
        self, eqn: core.JaxprEqn, operands: list[Translated], layer: str
    ) -> Sequence[Translated]:
        name = eqn.primitive.name
        if name in CALLS:
            return self.run(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], operands, layer)
        if name == "cond" and (branch := platform_branch(eqn, "any")) is not None:
            closed = next(each for each in eqn.params["branches"] if each.jaxpr is branch)
            return self.run(closed, operands[1:], layer)
        if refused := _refusals(operands):
            return refused[:1] * len(eqn.outvars)

        xs, dtypes = _values(operands), [computed_as(_typed(var).dtype) for var in eqn.outvars]
        results: Sequence[Translated]
        if name == "scan":
            results = self._scan(eqn, xs, layer)
        elif name == "cond":
            results = self._cond(eqn, xs, layer)
        elif name.replace("-", "_") in REWRITES:
            rewrite = functools.partial(REWRITES[name.replace("-", "_")], **eqn.params)
            types = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in xs)
            results = self.run(jax.make_jaxpr(rewrite)(*types), xs, layer)
        elif eqn.primitive is onnx_node:
            attributes = dict(eqn.params["attributes"])
            results = [self.g.node(eqn.params["op"], xs, eqn.params["shape"], **attributes)]
        elif name in _RULES:
            made = _RULES[name](self.g, eqn, *xs)
            results = [made] if isinstance(made, Value) else made
        else:
            raise UnsupportedError
        pairs = zip(results, dtypes, strict=True)
        return [self.g.cast(y, dtype) if isinstance(y, Value) else y for y, dtype in pairs]

    def _cond(self, eqn: core.JaxprEqn, xs: list[Value], layer: str) -> list[Translated]:
        """Computes every branch, as `vmap` makes a branch on the rows do."""
        branches = [self.run(branch, xs[1:], layer) for branch in eqn.params["branches"]]
        results: list[Translated] = []
        for cases in zip(*branches, strict=True):
            results += _refusals(cases)[:1] or [operations.select(self.g, xs[0], _values(cases))]
        return results

    def _scan(self, eqn: core.JaxprEqn, xs: list[Value], layer: str) -> Sequence[Translated]:
        g, program = self.g, eqn.params["jaxpr"]
        # What is scanned over, or stacked, has one more axis outside the loop than inside.
        carries = sum(map(_same_rank, eqn.outvars, program.jaxpr.outvars))
        whole = sum(map(_same_rank, eqn.invars, program.jaxpr.invars))
        shared, start, scanned = xs[: whole - carries], xs[whole - carries : whole], xs[whole:]
        sequences = scanned or [operations.arange(g, eqn.params["length"])]  # Scan needs one
        inputs = [g.placeholder("carry", x.shape, x.dtype) for x in start]
        inputs += [g.placeholder("step", x.shape[1:], x.dtype) for x in sequences]

        nodes: list[Node] = []
        with g.writing_to(nodes):
            results = self.run(program, [*shared, *inputs[: carries + len(scanned)]], layer)
            if refused := _refusals(results):
                return refused[:1] * len(results)
            outputs = [g.node("Identity", [y], y.shape) for y in _values(results)]
        types = [(_typed(var).shape, y.dtype) for var, y in zip(eqn.outvars, outputs, strict=True)]
        backward = [int(eqn.params["reverse"])]
        stacked = len(outputs) - carries
        return g.multiple(
            "Scan",
            [*start, *sequences],
            types,
            body=Body(inputs, nodes, outputs),
            num_scan_inputs=len(sequences),
            scan_input_directions=backward * len(sequences),
            **({"scan_output_directions": backward * stacked} if stacked else {}),
        )


def _typed(var: Atom) -> jax.core.ShapedArray:
    if not isinstance(var.aval, jax.core.ShapedArray):
        raise UnsupportedError("on what is not an array")
    return var.aval


def _same_rank(a: Atom, b: Atom) -> bool:
    return _typed(a).ndim == _typed(b).ndim


def _values(items: Sequence[Translated]) -> list[Value]:
    return [item for item in items if isinstance(item, Value)]


def _refusals(items: Sequence[Translated]) -> list[Translated]:
    return [item for item in items if isinstance(item, Refusal)]
