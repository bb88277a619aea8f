"""Gives an operation a kernel's value and backward pass, and leaves it its own forward mode.

A `custom_vjp` alone would break `jax.jvp`, which worked on the original. So the tangent is a
primitive that transposes into the kernel's backward pass, and is the original's anywhere else.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching, mlir

Arrays = Sequence[jax.Array]
Function = Callable[..., jax.Array]


def standing_in(kernel: Function, original: Function) -> Function:
    """`kernel` on the CPU, and `original` on any other platform."""

    def either(*operands: jax.Array) -> jax.Array:
        return lax.platform_dependent(*operands, cpu=kernel, default=original)

    def differentiate(operands: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
        moved = [n for n, tangent in enumerate(tangents) if type(tangent) is not SymbolicZero]

        def of_moved(f: Function, fixed: Arrays) -> Function:
            return lambda *new: f(*(dict(enumerate(fixed)) | dict(zip(moved, new))).values())  # noqa: B905

        out, pull_back = jax.vjp(of_moved(either, operands), *(operands[n] for n in moved))
        residuals, structure = jax.tree.flatten(pull_back)
        first, last = len(operands), len(operands) + len(residuals)

        def forward(*all_: jax.Array) -> jax.Array:
            at = tuple(all_[n] for n in moved)
            return jax.jvp(of_moved(original, all_[:first]), at, all_[last:])[1]

        def backward(cotangent: jax.Array, *all_: jax.Array) -> list[jax.Array | None]:
            return [None] * last + list(jax.tree.unflatten(structure, all_[first:last])(cotangent))

        given = *operands, *residuals, *(tangents[n] for n in moved)
        return out, _tangent.bind(*given, forward=forward, backward=backward, aval=jax.typeof(out))

    swapped = jax.custom_jvp(either)
    swapped.defjvp(differentiate, symbolic_zeros=True)
    return swapped


def _run(*operands: jax.Array, forward: Function, **_: object) -> jax.Array:
    return forward(*operands)


def _batched(
    operands: Arrays, axes: Sequence[int | None], *, forward: Function, **_: object
) -> tuple[jax.Array, int]:
    return jax.vmap(forward, tuple(axes))(*operands), 0


def _jvp(operands: Arrays, tangents: Arrays, *, forward: Function, **_: object) -> Arrays:
    return jax.jvp(forward, tuple(operands), tuple(map(ad.instantiate_zeros, tangents)))


def _transpose(
    cotangent: jax.Array, *operands: jax.Array, backward: Callable[..., Arrays], **_: object
) -> Arrays:
    return backward(jnp.asarray(ad.instantiate_zeros(cotangent)), *operands)


_tangent = core.Primitive("jaxdl_swapped_tangent")
_tangent.def_abstract_eval(lambda *_, aval, **__: aval)
_tangent.def_impl(_run)
mlir.register_lowering(_tangent, mlir.lower_fun(_run, multiple_results=False))
batching.primitive_batchers[_tangent] = _batched
ad.primitive_jvps[_tangent] = _jvp
ad.primitive_transposes[_tangent] = _transpose
