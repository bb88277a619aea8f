"""Whether a layer that has no carry treats each time step alone, as its traces show.

Unlike the check of padding it errs towards refusal, since a wrong "yes" would give wrong outputs.
"""

from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxdl._util.jaxprs import CALLS, Atom, shape_of
from jaxdl._util.types import Shaped
from jaxdl.layers.base import Context, Layer, Params, State
from jaxdl.network import mixing
from jaxdl.network.executor import Value
from jaxdl.network.mixing import Facts, Place

# Whatever differs between the traces for these two lengths depends on the length.
_LENGTHS = (5, 7)


def objection(
    layer: Layer, params: Params, state: State, inputs: Sequence[Value], timed: Collection[int]
) -> str | None:
    """Why pieces of the `timed` inputs might not give the whole's output. All are abstract."""
    traces = []
    for length in _LENGTHS:
        try:
            jaxpr, facts = _traced(layer, params, state, inputs, timed, length)
        except Exception as error:  # a user's own layer may raise anything
            return f"it fails on a piece of {length} steps ({error})"
        (y,) = mixing.follow(jaxpr, facts, time=True)
        moved = any((place.axis, place.stride) != (1, 1) for place in y.places)
        if shape_of(jaxpr.outvars[0])[1:2] != (length,) or moved:
            return "it does not keep the time axis"
        if y.mixed:
            return "it may mix time steps" if y.lost else "it mixes time steps"
        traces.append(jaxpr)
    return "it depends on a step's position or on the length" if _counts(*traces) else None


def _traced(
    layer: Layer,
    params: Params,
    state: State,
    inputs: Sequence[Value],
    timed: Collection[int],
    length: int,
) -> tuple[core.Jaxpr, list[Facts]]:
    """The program of the layer's output, and where time lies in each of its arguments."""

    def resized(n: int, array: jax.Array | None) -> Shaped | None:
        if array is None or n not in timed or array.ndim < 2:
            return array
        return jax.ShapeDtypeStruct((array.shape[0], length, *array.shape[2:]), array.dtype)

    def output(
        pairs: Sequence[tuple[jax.Array, jax.Array | None]], params: Params, state: State
    ) -> jax.Array:
        xs, masks = zip(*pairs, strict=True)
        key, row_ids = jax.random.key(0), jnp.arange(len(xs[0]))
        ctx = Context(forward_mode=True, key=key, masks=masks, row_ids=row_ids)
        return layer.apply(params, state, ctx, *xs).y

    pairs = [(resized(n, v.y), resized(n, v.mask)) for n, v in enumerate(inputs)]
    jaxpr = jax.make_jaxpr(output)(pairs, params, state).jaxpr
    facts = [
        Facts(frozenset([Place(n, 1, length)] if n in timed and array.ndim > 1 else []))
        for n, pair in enumerate(pairs)
        for array in jax.tree.leaves(pair)
    ]
    return jaxpr, facts + [Facts()] * (len(jaxpr.invars) - len(facts))


def _counts(short: core.Jaxpr, long: core.Jaxpr) -> bool:
    """Whether anything but a broadcast makes or consumes an axis of time, or knows its length."""
    if len(short.eqns) != len(long.eqns) or _shapes(short.constvars) != _shapes(long.constvars):
        return True
    for a, b in zip(short.eqns, long.eqns, strict=True):
        name = a.primitive.name
        if a.primitive is not b.primitive or not np.array_equal(_literals(a), _literals(b), True):
            return True
        inner = zip(*(core.jaxprs_in_params(eqn.params) for eqn in (a, b)), strict=True)
        if any(_counts(*pair) for pair in inner):
            return True
        reads, makes = (
            _shapes(x) != _shapes(y) for x, y in ((a.invars, b.invars), (a.outvars, b.outvars))
        )
        if name == "iota" or name.startswith("cum"):
            axis = a.params["dimension" if name == "iota" else "axis"]
            if _shapes(a.outvars)[0][axis] != _shapes(b.outvars)[0][axis]:
                return True
        elif reads != makes and name != "broadcast_in_dim" and name not in CALLS:
            return True
    return False


def _shapes(variables: Sequence[Atom]) -> list[tuple[int, ...]]:
    return [shape_of(var) for var in variables]


def _literals(eqn: core.JaxprEqn) -> list[float]:
    values = (np.asarray(var.val) for var in eqn.invars if isinstance(var, core.Literal))
    return [float(value.real.sum()) for value in values]
