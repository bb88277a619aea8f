"""Freezing some of a layer's params, by their paths.

A network does not hold its params, so `freeze` cannot always look their names up. Those of built-in
layers, and of modules that hold their weights, are found at once. For a Linen module or a user's
layer the glob is kept, and is checked when there are params to check it against.
"""

import collections
import contextlib
import fnmatch
import functools
import glob as globbing
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Self

import jax

from jaxdl._util import paths
from jaxdl._util.text import did_you_mean, listing
from jaxdl.layers.base import BuiltIn, Layer, Params
from jaxdl.layers.wrapping import Wrapper

if TYPE_CHECKING:
    from jaxdl.network.plan import Plan, Step


class Unconfirmed(str):
    """A frozen path that may name nothing. Of those that share a `glob`, one must name a param."""

    glob: str

    @classmethod
    def of(cls, path: str, glob: str) -> Self:
        unconfirmed = cls(path)
        unconfirmed.glob = glob
        return unconfirmed


def resolve(plan: "Plan", glob: str) -> list[str]:
    """What `glob`, which names no layer, freezes: each a layer's path and a path within it."""
    known: list[str] = []
    possible: list[str] = []
    for owner, step in plan.owners.items():
        if not (remainders := _remainders(glob, owner)):
            continue
        if (names := _param_names(step)) is None:
            possible += [f"{owner}/{remainder}" for remainder in remainders]
        else:
            known += [f"{owner}/{name}" for name in names]
    found = [globbing.escape(path) for path in known if paths.matches(path, glob)]
    if not found and not possible:
        raise _matches_nothing(glob, known or list(plan.by_path), [*plan.by_path, *known])
    return found + [path if found else Unconfirmed.of(path, glob) for path in possible]


def confirm(plan: "Plan", params: Params) -> None:
    """Raises if a glob that `resolve` could not check names none of `params`."""
    seen: dict[str, list[str]] = collections.defaultdict(list)
    matched = set()
    for owner, step in plan.owners.items():
        for within in step.frozen_params:
            if isinstance(within, Unconfirmed):
                names = _leaves(paths.get(params, owner))
                seen[within.glob] += [f"{owner}/{name}" for name in names]
                if any(paths.matches(name, within) for name in names):
                    matched.add(within.glob)
    for glob, names in seen.items():
        if glob not in matched:
            raise _matches_nothing(glob, list(dict.fromkeys(names)), [*plan.by_path, *names])


def by_layer(frozen: Iterable[str], layers: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """For each of `layers`, the frozen paths that lie within it, without the layer's own path."""
    found: dict[str, list[str]] = {layer: [] for layer in layers}
    for path in frozen:
        if layer := next((p for p in paths.ancestors(path)[:-1] if p in found), None):
            found[layer].append(_retitled(path, path.removeprefix(f"{layer}/")))
    return {layer: tuple(sorted(set(within))) for layer, within in found.items()}


def among(frozen: Sequence[str], layers: Iterable[str]) -> list[str]:
    """The frozen layers and params that are or lie in `layers`, in the order of those."""
    whole, kept = set(frozen), []
    for layer, within in by_layer(frozen, layers).items():
        kept += [layer] if layer in whole else [_retitled(p, f"{layer}/{p}") for p in within]
    return kept


def split(params: Params, globs: tuple[str, ...], at: str = "") -> tuple[Params, Params]:
    """The params that no glob names, and the rest."""
    trained: Params = {}
    frozen: Params = {}
    for name, value in params.items():
        if _pattern(globs).match(f"{at}{name}"):
            frozen[name] = value
        elif isinstance(value, Mapping) and value:
            parts = split(dict(value), globs, f"{at}{name}/")
            for tree, part in zip((trained, frozen), parts, strict=True):
                tree.update({name: part} if part else {})
        else:
            trained[name] = value
    return trained, frozen


@functools.lru_cache(maxsize=1024)
def _pattern(globs: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(fnmatch.translate(glob.removesuffix("/")) for glob in globs))


def _retitled(old: str, new: str) -> str:
    return Unconfirmed.of(new, old.glob) if isinstance(old, Unconfirmed) else new


def _remainders(glob: str, layer: str) -> list[str]:
    """What may be left of `glob` once it has matched "layer/". A `*` may go on matching."""
    ends = (n for n in range(1, len(glob)) if fnmatch.fnmatchcase(f"{layer}/", glob[:n]))
    return [glob[n - 1 :] if glob[n - 1] == "*" else glob[n:] for n in ends]


def _leaves(params: Params) -> list[str]:
    """The paths that can be frozen. Only dicts are taken apart, so a list counts as one param."""
    found = jax.tree.leaves_with_path(params, is_leaf=lambda node: not isinstance(node, Mapping))
    return [paths.path_of(keys) for keys, _ in found]


def _param_names(step: "Step") -> list[str] | None:
    """None if only the layer's real input can tell."""
    layer = step.layer
    if isinstance(layer, Wrapper):
        held = layer._held_variables()
        made = held and held[0]
    elif isinstance(layer, BuiltIn) or type(layer).init is Layer.init:
        made = _params_for_any_input(layer, len(step.inputs))
    else:
        made = None
    if made is not None and step.adapters:
        made = jax.eval_shape(step.adapters.init, jax.random.key(0), made)
    return None if made is None else _leaves(made)


def _params_for_any_input(layer: Layer, inputs: int) -> Params | None:
    """A built-in layer's params have the same names for every input that it takes."""
    features = 64 * math.prod(getattr(layer, name, 1) for name in ("groups", "heads"))
    for rank in (2, 3, 4, 5):
        x = jax.ShapeDtypeStruct((*[1] * (rank - 1), features), "float32")
        with contextlib.suppress(ValueError):  # it takes inputs of another rank
            return jax.eval_shape(lambda x=x: layer.init(jax.random.key(0), *[x] * inputs))[0]
    return None


def _matches_nothing(glob: str, listed: Sequence[str], known: Sequence[str]) -> ValueError:
    return ValueError(
        f"freeze: {glob!r} matches no layer and no param. There are: {listing(listed)}."
        + did_you_mean(glob, known)
    )
