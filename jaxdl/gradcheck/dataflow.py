"""What a traced function does with the values that depend on the checked leaves."""

import itertools
import math
import os
import re
from collections.abc import Collection, Container, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from jaxdl._util.jaxprs import Program, dtype_of
from jaxdl._util.types import DTypeLike
from jaxdl.gradcheck.report import PrecisionDrop

_LOOPS = ("scan", "while")
_TRANSFORMS = re.compile(r"\b(?:vmap|jvp|transpose)\(|\)")
_CHECKER = os.path.dirname(__file__)


def bytes_per_evaluation(jaxpr: Program, slots: Collection[int]) -> int:
    """The size of all values that depend on these inputs, as if none were ever fused or freed."""
    made = (var for eqn, *_ in _dependent(jaxpr, slots) for var in eqn.outvars)
    return sum(_bytes(var) for var in (*(jaxpr.invars[n] for n in slots), *made))


def precision_drops(jaxpr: Program, slots: Container[int], dtype: np.dtype) -> list[PrecisionDrop]:
    """Where a value that depends on these inputs is rounded to a type coarser than `dtype`."""
    drops = []
    for eqn, operands, scope in _dependent(jaxpr, slots):
        if any(True for _ in core.jaxprs_in_params(eqn.params)):
            continue  # the equations inside tell where
        before = max(_epsilon(dtype_of(var)) for var in operands)
        for result in filter(_is_float, eqn.outvars):
            if _epsilon(dtype_of(result)) > max(before, _epsilon(dtype)):
                name = dtype_of(result).name
                drops.append(PrecisionDrop(dtype=name, source=_source(eqn), scope=scope))
    return drops


def _dependent(
    jaxpr: Program, inputs: Container[int], scope: str = ""
) -> Iterator[tuple[core.JaxprEqn, list[core.Var], str]]:
    """Each equation that reads a float derived from `inputs`, those floats, and its named scope."""
    derived = {var for n, var in enumerate(jaxpr.invars) if n in inputs and _is_float(var)}
    for eqn in jaxpr.eqns:
        reads = {
            n: var
            for n, var in enumerate(eqn.invars)
            if not isinstance(var, core.Literal) and var in derived
        }
        if not reads:
            continue
        derived.update(filter(_is_float, eqn.outvars))
        own_scope = _TRANSFORMS.sub("", str(eqn.source_info.name_stack))
        here = "/".join(filter(None, (scope, own_scope)))
        yield eqn, list(reads.values()), here
        for inner in core.jaxprs_in_params(eqn.params):
            # A loop's carry can pass a dependence on to any operand.
            aligned = len(inner.invars) == len(eqn.invars) and eqn.primitive.name not in _LOOPS
            yield from _dependent(inner, reads if aligned else range(len(inner.invars)), here)


def _source(eqn: core.JaxprEqn) -> str:
    """The user's line; or JAX's own, if the checked op is one of JAX's functions."""
    line = source_info_util.summarize(eqn.source_info)
    traceback = eqn.source_info.traceback
    if traceback is None or not line.startswith(_CHECKER):
        return line or "an unknown line"
    frames = traceback.frames  # the innermost comes first
    *_, op = itertools.takewhile(lambda frame: not frame.file_name.startswith(_CHECKER), frames)
    return f"{op.file_name}:{op.line_num} ({op.function_name})"


def _is_float(var: core.Var) -> bool:
    return hasattr(var.aval, "dtype") and jnp.issubdtype(var.aval.dtype, jnp.inexact)


def _epsilon(dtype: DTypeLike) -> float:
    return float(jnp.finfo(dtype).eps)


def _bytes(var: Any) -> int:
    return math.prod(var.aval.shape) * var.aval.dtype.itemsize if hasattr(var.aval, "dtype") else 0
