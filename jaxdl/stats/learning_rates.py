"""The learning rates that a step used, by group of parameters. None is ever guessed."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax

from jaxdl._util import paths
from jaxdl._util.sparse_rows import SplitState

ALL = "all"


def given_rates(
    learning_rate: Any, parameters: Sequence[str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Rates by group and groups by parameter, from one rate or a mapping of globs to rates."""
    if not isinstance(learning_rate, Mapping):
        return {ALL: learning_rate}, dict.fromkeys(parameters, ALL)
    groups: dict[str, str] = {}
    for glob in learning_rate if parameters else ():
        for path in paths.select(parameters, glob, "trained parameter"):
            groups.setdefault(path, glob)
    return dict(learning_rate), groups


def injected_rates(
    opt_state: Any, parameters: Sequence[str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The same from a state of Optax, which keeps the values that its last update used."""
    if isinstance(opt_state, SplitState):
        return _rates_of_split(opt_state, parameters)
    found = [
        (keys, node)
        for keys, node in jax.tree.leaves_with_path(opt_state, is_leaf=_holds_a_rate)
        if _holds_a_rate(node)
    ]
    rates: dict[str, Any] = {}
    groups: dict[str, str] = {}
    for keys, node in found:
        labels = [str(key.key) for key in keys if isinstance(key, jax.tree_util.DictKey)]
        # `optax.masked` and `optax.partition` keep the state of a part in `inner_state`.
        is_part = jax.tree_util.GetAttrKey("inner_state") in keys
        is_whole = len(found) == 1 and not is_part
        name = ALL if is_whole else "/".join(labels)
        if not name or name in rates:
            name = paths.path_of(keys)
        rates[name] = node.hyperparams["learning_rate"]
        groups |= dict.fromkeys(parameters if is_whole else _with_state(node, parameters), name)
    return rates, groups


def _rates_of_split(
    opt_state: SplitState, parameters: Sequence[str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Each sparse table has an optimiser state of its own, and so is a group."""
    dense = [path for path in parameters if path not in opt_state.tables]
    rates, groups = injected_rates(opt_state.dense, dense)
    rates = {"dense" if name == ALL else name: rate for name, rate in rates.items()}
    groups = {path: "dense" if name == ALL else name for path, name in groups.items()}
    for path, state in opt_state.tables.items():
        if ALL in (own := injected_rates(state, [path])[0]):
            rates[path], groups[path] = own[ALL], path
    return rates, groups


def _holds_a_rate(node: Any) -> bool:
    hyperparams = getattr(node, "hyperparams", None)
    return isinstance(hyperparams, Mapping) and "learning_rate" in hyperparams


def _with_state(node: Any, parameters: Sequence[str]) -> Iterable[str]:
    """The parameters for which this optimiser keeps moments. Plain SGD keeps none."""
    known = set(parameters)
    for keys, _ in jax.tree.leaves_with_path(node.inner_state):
        endings = (paths.path_of(keys[start:]) for start in range(len(keys)))
        if path := next((ending for ending in endings if ending in known), None):
            yield path
