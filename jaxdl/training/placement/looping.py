"""Runs several small steps in one call, since a call costs as much as such a step does."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxdl._util.jaxprs import shape_of
from jaxdl._util.types import PyTree
from jaxdl.kernels.blocking import stored
from jaxdl.training.placement.workspace import unless_jax_has_changed

# A step that computes more values takes milliseconds, so the cost of calling it is negligible.
_MOST_VALUES = 1 << 23

Step = Callable[[PyTree, PyTree], tuple[PyTree, ...]]


def is_worth_looping(traced: jax.stages.Traced, state: PyTree) -> bool:
    """By shapes alone, so that a resumed run decides as the first did."""

    def types(tree: PyTree) -> object:
        return jax.tree.structure(tree), [(a.shape, a.dtype) for a in jax.tree.leaves(tree)]

    with unless_jax_has_changed():
        calls_host = bool(traced.jaxpr.effects)
        fits_a_loop = types(traced.out_info[0]) == types(state)
        return fits_a_loop and not calls_host and _values(traced.jaxpr.jaxpr) <= _MOST_VALUES
    return False


def looped(step: Step) -> jax.stages.Wrapped:
    """From `step(state, batch) -> (state, *figures)`, a function of `(state, stack, span)`.

    It steps through `stack[span[0]:span[1]]`. The span is an argument, so one program serves
    however many steps are wanted, and their bits cannot depend on where a call begins. It gives
    the state, the last step's figures, and all steps' at their places in the stack.
    """

    def train_steps(state: PyTree, stack: PyTree, span: jax.Array) -> tuple[PyTree, PyTree, PyTree]:
        def batch(stack: PyTree, index: jax.Array) -> PyTree:
            return jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, index, keepdims=False), stack)

        def noted(rows: PyTree, index: jax.Array, figures: PyTree) -> PyTree:
            return jax.tree.map(lambda row, figure: row.at[index].set(figure), rows, figures)

        # Each iteration copies its batch out first, and writes the figures of the one before. XLA
        # would otherwise fuse that indexing into the step, and round unlike `Trainer.step`.
        def turn(index: jax.Array, carry: PyTree) -> PyTree:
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


def _values(jaxpr: core.Jaxpr) -> int:
    """How many values its operations give, those of a scan once for each iteration."""
    total = 0
    for equation in jaxpr.eqns:
        inner = sum(map(_values, core.jaxprs_in_params(equation.params)))
        own = sum(math.prod(shape_of(v)) for v in equation.outvars)
        total += max(own, inner * equation.params.get("length", 1))
    return total
