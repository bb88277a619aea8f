"""An Equinox module's arrays as nested dicts, and back.

Here a module always holds its own state, as the `init` of each `eqx.nn.StateIndex`.
"""

import copy
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxdl._util import paths
from jaxdl._util.arrays import is_key
from jaxdl._util.text import listing
from jaxdl.layers.base import Params, State
from jaxdl.layers.wrapping import nested


def holding(module: eqx.Module, state: eqx.nn.State | None) -> eqx.Module:
    """`module` with the values of `state`, or with None as it is."""
    name = type(module).__name__
    if state is None:
        try:
            eqx.nn.State(module)
        except ValueError as error:
            raise ValueError(
                f"Equinox: make_with_state has taken the state out of this {name}. Pass both, as "
                "in L.Equinox((module, state))."
            ) from error
        return module

    def filled(node: object) -> object:
        return _with_init(node, state.get(node)) if isinstance(node, eqx.nn.StateIndex) else node

    try:
        return jax.tree.map(filled, module, is_leaf=_is_index)
    except KeyError as error:
        raise ValueError(
            f"Equinox: this state belongs to another module than this {name}. Pass the pair that "
            "make_with_state gave."
        ) from error


def apart(module: eqx.Module) -> tuple[eqx.Module, eqx.nn.State]:
    """As `eqx.nn.make_with_state` gives them."""
    return eqx.nn.delete_init_state(module), eqx.nn.State(module)


def has_state(module: eqx.Module) -> bool:
    return any(map(_is_index, jax.tree.leaves(module, is_leaf=_is_index)))


def variables(module: eqx.Module) -> tuple[Params, State]:
    found: dict[bool, dict[str, jax.Array]] = {True: {}, False: {}}

    def note(path: str, array: jax.Array, learnt: bool) -> jax.Array:
        # With its dtype named, since a weak type would change in the first step and recompile it.
        found[learnt][path] = jnp.asarray(array, jnp.result_type(array))
        return array

    _map_arrays(note, module)
    return nested(found[True]), nested(found[False])


def with_variables(module: eqx.Module, params: Params, state: State) -> eqx.Module:
    held, given = {}, paths.flatten(params) | paths.flatten(state)

    def replaced(path: str, array: jax.Array, learnt: bool) -> jax.Array:
        held[path] = jax.ShapeDtypeStruct(jnp.shape(array), jnp.result_type(array))
        return jnp.asarray(given[path]) if path in given else array

    filled = _map_arrays(replaced, module)
    if differences := paths.shape_differences(held, given):
        raise ValueError(
            f"its variables do not fit its {type(module).__name__}: {listing(differences)}. Pass "
            "those that init() gave, or a module of the sizes that they were trained with."
        )
    return filled


def _map_arrays(f: Callable[[str, jax.Array, bool], jax.Array], module: eqx.Module) -> eqx.Module:
    """With `f(path, array, whether it is a param)` in place of each array but random keys."""

    def visit(keys: tuple[object, ...], node: jax.Array) -> object:
        if isinstance(node, eqx.nn.StateIndex):
            values = jax.tree.map_with_path(
                lambda inner, value: f(paths.path_of((*keys, *inner)), value, False), node.init
            )
            return _with_init(node, values)
        if not eqx.is_array(node) or is_key(node):
            return node
        return f(paths.path_of(keys), node, eqx.is_inexact_array(node))

    return jax.tree.map_with_path(visit, module, is_leaf=_is_index)


def _is_index(node: object) -> bool:
    return isinstance(node, eqx.nn.StateIndex)


def _with_init(index: eqx.nn.StateIndex, value: object) -> eqx.nn.StateIndex:
    """A copy, since a new index would not find its entry in the module's `eqx.nn.State`."""
    index = copy.copy(index)
    object.__setattr__(index, "init", value)
    return index
