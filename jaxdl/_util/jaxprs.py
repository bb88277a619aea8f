"""The shapes and dtypes of a jaxpr's variables, not all of which are arrays."""

from typing import Any, TypeAlias

from jax.extend import core

from jaxdl._util.types import Shape

Atom: TypeAlias = core.Var | core.Literal  # an operand of an equation


def shape_of(var: Atom) -> Shape:
    return getattr(var.aval, "shape", ())


def dtype_of(var: Atom) -> Any:
    """NumPy's, or that of a random key; None for a token."""
    return getattr(var.aval, "dtype", None)
