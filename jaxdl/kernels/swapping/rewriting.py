"""Rewrites a jaxpr, and those within its calls, loops and branches."""

import functools
import operator
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar, cast

import jax
from jax.extend import core

from jaxdl.kernels.inspection import kernels_of
from jaxdl.kernels.swapping.derivatives import standing_in
from jaxdl.kernels.swapping.translations import translate

T = TypeVar("T")

# The primitives whose bodies are rewritten. Calls with derivative rules of their own are not.
_ENTERED = ("jit", "closed_call", "scan", "while", "cond", "checkpoint", "remat2")
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call")
_JAX_SOURCE = os.path.dirname(jax.__file__) + os.sep
_OUR_SOURCE = os.path.dirname(os.path.dirname(__file__)) + os.sep

# JAX keys its caches on a jaxpr's identity, so each is rewritten once. None means unchanged.
_done: weakref.WeakKeyDictionary[object, object] = weakref.WeakKeyDictionary()


def rewritten(value: T) -> T:
    """A jaxpr, or an equation's option that may hold some. It is `value` if nothing is swapped."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        if value not in _done:
            _done[value] = _changed(value)
        return cast(T, _done[value] or value)
    if isinstance(value, tuple) and not _are_same(parts := tuple(map(rewritten, value)), value):
        return cast(T, parts)
    return value


def _changed(whole: core.Jaxpr | core.ClosedJaxpr) -> core.Jaxpr | core.ClosedJaxpr | None:
    jaxpr = whole.jaxpr if isinstance(whole, core.ClosedJaxpr) else whole
    if _are_same(eqns := list(map(_equation, jaxpr.eqns)), jaxpr.eqns):
        return None
    new = jaxpr.replace(eqns=eqns)
    return core.ClosedJaxpr(new, whole.consts) if isinstance(whole, core.ClosedJaxpr) else new


def _are_same(first: Iterable[object], second: Iterable[object]) -> bool:
    return all(map(operator.is_, first, second))


def _equation(eqn: core.JaxprEqn) -> core.JaxprEqn:
    if (kernel := translate(eqn)) is not None:
        swapped = standing_in(kernel, functools.partial(eqn.primitive.bind, **eqn.params))
        (call,) = jax.make_jaxpr(swapped)(*(variable.aval for variable in eqn.invars)).eqns
        is_alike = call.outvars[0].aval == eqn.outvars[0].aval  # not if one is weakly typed
        return eqn.replace(primitive=call.primitive, params=call.params) if is_alike else eqn
    is_by_platform = eqn.params.get("branches_platforms") is not None  # already tuned by hand
    if eqn.primitive.name not in _ENTERED or is_by_platform or kernels_of(eqn):
        return eqn
    options = {name: rewritten(option) for name, option in eqn.params.items()}
    return eqn if _are_same(options.values(), eqn.params.values()) else eqn.replace(params=options)


def check_rules(jaxpr: core.Jaxpr) -> None:
    """Raises if a user's derivative rule closes over a tracer, whose trace may be over by now."""
    for owner, eqn in _users_rules(jaxpr, set()):
        read = list(dict.fromkeys(v for v in eqn.invars if isinstance(v, core.Var)))
        alone = owner.replace(constvars=[], invars=read, outvars=eqn.outvars, eqns=[eqn])
        if any(isinstance(value, jax.core.Tracer) for value in _read_by_derivative(alone)):
            raise ValueError("a derivative rule in it closes over a traced array.")


def _read_by_derivative(jaxpr: core.Jaxpr) -> Sequence[object]:
    def there_and_back(*operands: jax.Array) -> object:
        out, pull_back = jax.vjp(functools.partial(jax.core.eval_jaxpr, jaxpr, ()), *operands)
        return pull_back(out)

    try:
        return jax.make_jaxpr(there_and_back)(*(variable.aval for variable in jaxpr.invars)).consts
    except jax.errors.UnexpectedTracerError:
        raise
    except Exception:  # it is raised again if anyone asks for that derivative
        return ()


def _users_rules(
    jaxpr: core.Jaxpr, seen: set[core.Jaxpr]
) -> Iterator[tuple[core.Jaxpr, core.JaxprEqn]]:
    """Each call that has one, at any depth, with the jaxpr that it is in."""
    if jaxpr in seen:
        return
    seen.add(jaxpr)
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in _WITH_RULES:
            source = next(core.jaxprs_in_params(eqn.params)).debug_info.func_src_info
            if _JAX_SOURCE not in source and _OUR_SOURCE not in source:
                yield jaxpr, eqn
        elif eqn.primitive.name in _ENTERED and not kernels_of(eqn):
            for inner in core.jaxprs_in_params(eqn.params):
                yield from _users_rules(inner, seen)
