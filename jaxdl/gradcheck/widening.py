"""Runs in float64 a function that can only be traced in float32.

`lax.conv` refuses float64 weights beside float32 images from a closure, and `lax.scan` refuses to
turn the float32 carry of a Flax RNN into float64. Such a function is traced as it is, and the
trace is replayed with float64 in place of every float32.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxdl._util.jaxprs import CALLS, Atom, Program, dtype_of, interpret
from jaxdl._util.types import Array, PyTree, Shaped

_NARROWER = {"float64": np.float32, "int64": np.int32, "uint64": np.uint32}
# These depend on the width of their operands.
_FIXED = ("bitcast_convert_type", "pure_callback", "io_callback", "ffi_call", "pallas_call")


def widened(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`function` of float32 arrays as a function of float64 arrays. Call it with x64 enabled."""

    def replayed(*args: PyTree) -> PyTree:
        narrow = jax.tree.map(_narrow_type, args)
        with jax.enable_x64(False):
            closed, result = jax.make_jaxpr(function, return_shape=True)(*narrow)
        return jax.tree.unflatten(jax.tree.structure(result), _run(closed, jax.tree.leaves(args)))

    return replayed


def _narrow_type(x: Shaped) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, _NARROWER.get(x.dtype.name, x.dtype))


def _wide(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float64) if dtype == np.float32 else dtype


def _cast(x: Array, dtype: np.dtype) -> Array:
    if jnp.issubdtype(dtype, jax.dtypes.extended):
        return x
    return x.astype(dtype) if isinstance(x, jax.Array) else np.asarray(x, dtype)


def _as_wide(values: Sequence[Array], variables: Sequence[Atom]) -> list[Array]:
    return [_cast(x, _wide(dtype_of(var))) for x, var in zip(values, variables, strict=True)]


def _run(program: Any, args: Sequence[Array]) -> list[Array]:
    jaxpr, consts = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    return _as_wide(interpret(jaxpr, consts, args, lambda var: var.val, _apply), jaxpr.outvars)


def _apply(eqn: Any, operands: list[Array]) -> Sequence[Array]:
    primitive, params, operands = eqn.primitive, eqn.params, _as_wide(operands, eqn.invars)
    if primitive.name in CALLS:  # a replay is never differentiated
        return _run(params["jaxpr" if "jaxpr" in params else "call_jaxpr"], operands)
    if primitive.name in _FIXED:
        operands = [_cast(x, var.aval.dtype) for x, var in zip(operands, eqn.invars, strict=True)]
    elif primitive is lax.convert_element_type_p:  # it is cast where it is used
        return operands
    else:
        params = {name: _widen_param(value) for name, value in params.items()}
    results = primitive.bind(*operands, **params)
    return results if primitive.multiple_results else [results]


def _widen_param(param: object) -> object:
    if isinstance(param, np.dtype):
        return _wide(param)
    if isinstance(param, Program):
        inputs: Any = getattr(param, "jaxpr", param).invars
        types = [jax.ShapeDtypeStruct(var.aval.shape, _wide(var.aval.dtype)) for var in inputs]
        closed = jax.make_jaxpr(lambda *args: _run(param, args))(*types)
        return closed if isinstance(param, core.ClosedJaxpr) else closed.jaxpr
    if type(param) is tuple:  # the branches of a cond
        return tuple(map(_widen_param, param))
    return param
