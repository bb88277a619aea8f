"""The learning rates that a step used, by group of parameters. None is ever guessed."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax

from jaxdl._util import paths
from jaxdl._util.types import KeyPath, PyTree, Scalar

ALL = "all"

Rates = Scalar | Mapping[str, Scalar]  # one for all parameters, or by glob
Schedule = Callable[[jax.Array], Scalar]
LearningRate = Scalar | Schedule | Mapping[str, Scalar | Schedule]


def given_rates(
    learning_rate: Rates, parameters: Sequence[str]
) -> tuple[dict[str, Scalar], dict[str, str]]:
    """Rates by group and groups by parameter, from one rate or a mapping of globs to rates."""
    if not isinstance(learning_rate, Mapping):
        return {ALL: learning_rate}, dict.fromkeys(parameters, ALL)
    groups: dict[str, str] = {}
    for glob in learning_rate if parameters else ():
        for path in paths.select(parameters, glob, "trained parameter"):
            groups.setdefault(path, glob)
    return dict(learning_rate), groups


def injected_rates(
    opt_state: PyTree, parameters: Sequence[str]
) -> tuple[dict[str, Scalar], dict[str, str]]:
    """The same from a state of Optax, which keeps the values that its last update used."""
    known = set(parameters)
    by_owner: dict[str | None, list[tuple[KeyPath, PyTree]]] = collections.defaultdict(list)
    for keys, node in jax.tree.leaves_with_path(opt_state, is_leaf=_is_rate_or_empty):
        # An array right under a parameter's path is one of its moments, and no state of its own.
        found = by_owner[_owner(keys if _is_rate_or_empty(node) else keys[:-1], known)]
        if _holds_a_rate(node):
            found.append((keys, node))
    shared = by_owner.pop(None, [])
    others = [path for path in parameters if path not in by_owner]
    rates: dict[str, Scalar] = {}
    groups: dict[str, str] = {}
    for keys, node in shared:
        name = "/".join(str(key.key) for key in keys if isinstance(key, jax.tree_util.DictKey))
        if _is_whole(shared):
            name = paths.path_of(keys[:1]) if by_owner else ALL
        if not name or name in rates:
            name = paths.path_of(keys)
        rates[name] = node.hyperparams["learning_rate"]
        groups |= dict.fromkeys(others if _is_whole(shared) else _with_state(node, others), name)
    for path, found in by_owner.items():
        if path is not None and _is_whole(found):
            rates[path], groups[path] = found[0][1].hyperparams["learning_rate"], path
    return rates, groups


def scaled(opt_state: PyTree, factor: jax.Array) -> PyTree:
    """With each rate that it holds times `factor`."""

    def times(node: PyTree) -> PyTree:
        if not _holds_a_rate(node):
            return node
        rate = node.hyperparams["learning_rate"] * factor
        return node._replace(hyperparams={**node.hyperparams, "learning_rate": rate})

    return jax.tree.map(times, opt_state, is_leaf=_holds_a_rate)


def _owner(keys: KeyPath, parameters: set[str]) -> str | None:
    """The parameter whose own optimiser state holds `keys`, as a sparse table's does; or None."""
    for key in keys:
        if getattr(key, "name", None) in ("inner_state", "inner_states"):  # labels and masks
            break
        if isinstance(key, jax.tree_util.DictKey) and key.key in parameters and "/" in str(key.key):
            return str(key.key)
    return None


def _is_whole(found: Sequence[tuple[KeyPath, object]]) -> bool:
    """Whether one rate serves all. `optax.masked` and `partition` put parts in `inner_state`."""
    return len(found) == 1 and jax.tree_util.GetAttrKey("inner_state") not in found[0][0]


def _is_rate_or_empty(node: object) -> bool:
    """Plain SGD's state is empty, but still says which parameter it serves."""
    return _holds_a_rate(node) or (isinstance(node, tuple) and not node)


def _holds_a_rate(node: object) -> bool:
    hyperparams = getattr(node, "hyperparams", None)
    return isinstance(hyperparams, Mapping) and "learning_rate" in hyperparams


def _with_state(node: PyTree, parameters: Sequence[str]) -> Iterable[str]:
    """The parameters for which this optimiser keeps moments. Plain SGD keeps none."""
    known = set(parameters)
    for keys, _ in jax.tree.leaves_with_path(node.inner_state):
        endings = (paths.path_of(keys[start:]) for start in range(len(keys)))
        if path := next((ending for ending in endings if ending in known), None):
            yield path
