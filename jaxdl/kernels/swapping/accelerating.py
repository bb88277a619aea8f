"""Traces a function, swaps the kernels in, and runs the result."""

import functools
import gc
import sys
import types
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

from jaxdl._util import meshes
from jaxdl._util.warning import warn
from jaxdl.kernels.swapping import rewriting

P = ParamSpec("P")
T = TypeVar("T")


def accelerate(f: Callable[P, T]) -> Callable[P, T]:
    """`f`, with its convolutions and pools run by jaxdl's kernels. Differentiate the result.

    It looks inside `jit`, `scan`, `while_loop`, `cond`, `checkpoint` and `vmap`. All else runs as
    it was, functions with derivative rules of their own included. Off the CPU nothing changes.
    A function that cannot be traced, as for `jit`, runs as it is and gives a warning.

    >>> from jax import lax, numpy as jnp
    >>> pool = accelerate(lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (2,), (2,), "VALID"))
    >>> jax.grad(lambda x: pool(x).sum())(jnp.array([1.0, 3.0, 2.0, 0.0])).tolist()
    [0.0, 1.0, 1.0, 0.0]
    """
    if not callable(f):
        raise TypeError(f"accelerate takes a function, got {type(f).__name__}.")

    @functools.wraps(f, updated=())
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> T:
        nnx = sys.modules.get("flax.nnx")
        if nnx is None or not _holds(nnx.Pytree, (f, args, kwargs)):
            return run_swapped(functools.partial(f, *args, **kwargs), warns=True)
        # NNX lets an object change only within the trace that made it.
        structure, state = nnx.split((f, args, kwargs))

        def on_copies() -> tuple[T, object]:
            copies = nnx.merge(structure, state, copy=True)
            out = copies[0](*copies[1], **copies[2])
            before, after = (dict(nnx.to_flat_state(s)) for s in (state, nnx.state(copies)))
            changed = {at: new for at, new in after.items() if _differ(before.get(at), new)}
            return out, nnx.from_flat_state(changed)

        out, changed = run_swapped(on_copies, warns=True)
        nnx.update((f, args, kwargs), changed)
        return out

    return accelerated


def _holds(kind: type, tree: object) -> bool:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return any(isinstance(leaf, kind) for leaf in leaves)


def _differ(old: object, new: object) -> bool:
    return list(map(id, jax.tree.leaves(old))) != list(map(id, jax.tree.leaves(new)))


def run_swapped(f: Callable[[], T], *, warns: bool = False) -> T:
    """`f()` with the kernels swapped in. Its result may hold other things than arrays."""
    # Where the compiler splits the rows, the kernels' loops would gather them.
    if jax.default_backend() != "cpu" or meshes.row_sharding() is not None:
        return f()
    results: list[T] = []

    def traced_leaves() -> list[jax.Array]:
        results.append(f())
        leaves = jax.tree.leaves(results)
        for leaf in leaves:
            if not _is_traced(leaf) and _hides_a_tracer(leaf):
                raise TypeError(
                    f"it returns arrays in a {type(leaf).__name__}, which is no pytree."
                )
        return list(filter(_is_traced, leaves))

    try:
        closed = jax.make_jaxpr(traced_leaves)()
        rewriting.check_rules(closed.jaxpr)
    except Exception as error:
        reason = str(error).partition("\n")[0]
    else:
        closed = rewriting.rewritten(closed)
        arrays = iter(jax.core.eval_jaxpr(closed.jaxpr, closed.consts))
        return jax.tree.map(lambda leaf: next(arrays) if _is_traced(leaf) else leaf, results[0])
    out = f()  # a fault of its own is raised here, as itself
    if warns:
        warn(f"accelerate leaves this function as it is, since it cannot be traced: {reason}")
    return out


def _is_traced(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _hides_a_tracer(leaf: object) -> bool:
    """In its attributes, items or closure, from where the result could not be put back."""
    waiting, seen = [leaf], set()
    while waiting:
        if _is_traced(item := waiting.pop()):
            return True
        if id(item) not in seen and not isinstance(item, type | types.ModuleType | jax.Array):
            seen.add(id(item))
            if isinstance(item, types.FunctionType):  # whose globals lead everywhere
                waiting += item.__closure__ or ()
            else:
                waiting += gc.get_referents(item)
    return False
