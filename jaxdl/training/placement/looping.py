"""Runs several small steps in one call, since a call costs as much as such a step does."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdl.kernels.blocking import stored
from jaxdl.training.placement.workspace import unless_jax_has_changed

# A step that computes more values takes so many milliseconds that its call no longer counts.
_MOST_VALUES = 1 << 23

Step = Callable[[Any, Any], tuple[Any, ...]]


def is_worth_looping(traced: jax.stages.Traced, state: Any) -> bool:
    """By shapes alone, so that a resumed run decides as the first did."""

    def types(tree: Any) -> Any:
        return jax.tree.structure(tree), [(a.shape, a.dtype) for a in jax.tree.leaves(tree)]

    with unless_jax_has_changed():
        calls_host = bool(traced.jaxpr.effects)
        fits_a_loop = types(traced.out_info[0]) == types(state)
        return fits_a_loop and not calls_host and _values(traced.jaxpr) <= _MOST_VALUES
    return False


def looped(step: Step) -> Callable[[Any, Any, Any], tuple[Any, Any, Any]]:
    """From `step(state, batch) -> (state, *figures)`, a function of `(state, stack, span)`.

    It steps through `stack[span[0]:span[1]]`. The span is an argument, so one program serves
    however many steps are wanted, and their bits cannot depend on where a call begins. It gives
    the state, the last step's figures, and all steps' at their places in the stack.
    """

    def train_steps(state: Any, stack: Any, span: jax.Array) -> Any:
        def batch(stack: Any, index: jax.Array) -> Any:
            return jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, index, keepdims=False), stack)

        def noted(rows: Any, index: jax.Array, figures: Any) -> Any:
            return jax.tree.map(lambda row, figure: row.at[index].set(figure), rows, figures)

        # A turn stores its batch, and leaves its figures to the next. XLA would otherwise fuse the
        # indexing into the step, which would round unlike `Trainer.step`.
        def turn(index: jax.Array, carry: Any) -> Any:
            state, earlier, rows = carry
            state, *figures = step(state, stored(batch, stack, index))
            return state, figures, noted(rows, index - 1, earlier)

        length = len(jax.tree.leaves(stack)[0])
        _, *figures = jax.eval_shape(step, state, batch(stack, span[0]))
        figures = jax.tree.map(jnp.zeros_like, figures)
        rows = jax.tree.map(lambda zero: lax.broadcast(zero, (length,)), figures)
        state, last, rows = lax.fori_loop(span[0], span[1], turn, (state, figures, rows))
        return state, last, noted(rows, span[1] - 1, last)

    return jax.jit(train_steps, donate_argnums=0)


def _values(jaxpr: Any) -> int:
    """How many values its operations give, those of a scan once for each turn."""
    total = 0
    for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        inner = sum(map(_values, _programs(tuple(equation.params.values()))))
        own = sum(math.prod(getattr(v.aval, "shape", ())) for v in equation.outvars)
        total += max(own, inner * equation.params.get("length", 1))
    return total


def _programs(values: tuple[Any, ...]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple):
            yield from _programs(value)
        elif hasattr(value, "eqns"):
            yield value
