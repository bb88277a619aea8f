"""Makes forward-mode differentiation of a `custom_vjp` kernel fail with an error that has a fix.

JAX raises its own only when the tangents are computed, often after the kernel's call has returned,
so it cannot be caught. The operands' tangents therefore pass through a primitive that raises
first. Its transpose is the identity, so nothing of it is left in a gradient.
"""

from collections.abc import Sequence
from typing import NoReturn

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

Arrays = Sequence[jax.Array]


def _refuse(*_: object, **__: object) -> NoReturn:
    raise TypeError(
        "jax.jvp, jacfwd and linearize cannot pass through jaxdl's convolutions, pools and batch "
        "norms, which are custom_vjp functions. Pass forward_mode=True to the network's apply, "
        "forward or loss, or to the kernel."
    )


def _jvp(operands: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
    # The operands are not marked again, so that the jvp of a gradient works, as in jax.hessian.
    return operands, [t if isinstance(t, ad.Zero) else _tangent.bind(t) for t in tangents]


_tangent = core.Primitive("jaxdl_reverse_only_tangent")
_tangent.def_abstract_eval(lambda tangent: tangent)
_tangent.def_impl(_refuse)
mlir.register_lowering(_tangent, _refuse)
batching.primitive_batchers[_tangent] = _refuse
ad.deflinear2(_tangent, lambda cotangent, _: [cotangent])

# Not a custom_jvp, whose rule `grad(vmap(f))` would batch just as `jacfwd` does.
_identity = core.Primitive("jaxdl_reverse_only")
_identity.multiple_results = True
_identity.def_abstract_eval(lambda *operands: operands)
_identity.def_impl(lambda *operands: operands)
mlir.register_lowering(_identity, lambda _, *operands: operands)
batching.primitive_batchers[_identity] = lambda operands, axes: (_identity.bind(*operands), axes)
ad.primitive_jvps[_identity] = _jvp


def reverse_only(*operands: jax.Array) -> Arrays:
    """`operands`, unchanged. Pass all of a kernel's in one call."""
    return _identity.bind(*operands)
