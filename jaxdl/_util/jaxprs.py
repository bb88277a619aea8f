"""Walks a jaxpr, and reads its variables' shapes and dtypes. Not all variables are arrays."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from jax.extend import core

from jaxdl._util.types import Shape

T = TypeVar("T")
Atom: TypeAlias = core.Var | core.Literal  # an operand of an equation
Program: TypeAlias = core.Jaxpr | core.ClosedJaxpr

# The primitives that, unless they are differentiated, only run their inner jaxpr on their operands.
CALLS = ("jit", "closed_call", "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call")


def shape_of(var: Atom) -> Shape:
    return getattr(var.aval, "shape", ())


def dtype_of(var: Atom) -> Any:
    """NumPy's, or that of a random key; None for a token."""
    return getattr(var.aval, "dtype", None)


def interpret(
    jaxpr: core.Jaxpr,
    consts: Sequence[T],
    inputs: Sequence[T],
    literal: Callable[[core.Literal], T],
    apply: Callable[[core.JaxprEqn, list[T]], Sequence[T]],
) -> list[T]:
    """Evaluates `jaxpr` on values of any kind, such as ranges in place of arrays.

    `literal` gives a literal's value, and `apply` an equation's results from its operands.
    """
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *inputs), strict=True))

    def read(var: Atom) -> T:
        return literal(var) if isinstance(var, core.Literal) else known[var]

    for eqn in jaxpr.eqns:
        results = apply(eqn, [read(var) for var in eqn.invars])
        known.update(zip(eqn.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]
