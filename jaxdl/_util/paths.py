"""Paths such as "hidden/kernel" for the leaves of a pytree, and globs over them."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import jax

from jaxdl._util.text import did_you_mean, listing
from jaxdl._util.types import PyTree


def path_of(keys: Sequence[object]) -> str:
    return jax.tree_util.keystr(tuple(keys), simple=True, separator="/")


def flatten(tree: PyTree) -> dict[str, Any]:
    """The leaves by path, in JAX's order."""
    return {path_of(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}


def ancestors(path: str) -> list[str]:
    """The path's prefixes, from the outermost to the path itself."""
    parts = path.split("/")
    return ["/".join(parts[: depth + 1]) for depth in range(len(parts))]


def endings(path: str) -> list[str]:
    """The path's suffixes, from the path itself to its last part."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def matches(path: str, glob: str) -> bool:
    """Whether `glob` names `path` or something that holds it. `*` crosses `/`."""
    return any(fnmatchcase(part, glob) for part in (*ancestors(path), f"{path}/"))


def as_globs(globs: str | Iterable[str]) -> tuple[str, ...]:
    return (globs,) if isinstance(globs, str) else tuple(globs)


def select(paths: Iterable[str], globs: str | Iterable[str], what: str) -> list[str]:
    """The paths that any glob matches. A glob that matches none raises."""
    paths, globs = list(paths), as_globs(globs)
    for glob in globs:
        if not isinstance(glob, str):
            raise TypeError(f"A {what} is chosen by a path or a glob, as text; got {glob!r}.")
        if not any(matches(path, glob) for path in paths):
            raise ValueError(
                f"{glob!r} matches no {what}. There are: {listing(paths)}."
                + did_you_mean(glob, paths)
            )
    return [path for path in paths if any(matches(path, glob) for glob in globs)]


def get(tree: Mapping[str, PyTree], path: str) -> PyTree:
    """The part of nested dicts at `path`; an empty dict if there is none."""
    for key in path.split("/"):
        tree = tree.get(key, {})
    return tree


def put(tree: Mapping[str, PyTree], path: str, value: PyTree) -> dict[str, PyTree]:
    """A copy of nested dicts with `value` at `path`."""
    key, _, rest = path.partition("/")
    return {**tree, key: put(tree.get(key, {}), rest, value) if rest else value}


def drop(tree: Mapping[str, PyTree], path: str) -> dict[str, PyTree]:
    """A copy of nested dicts without `path`, nor the dicts that this leaves empty."""
    key, _, rest = path.partition("/")
    remaining = drop(tree[key], rest) if rest else {}
    return {**tree, key: remaining} if remaining else {k: v for k, v in tree.items() if k != key}


def merge(first: Mapping[str, PyTree], second: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """The union of nested dicts that have no leaf in common."""
    both = {key: merge(first[key], second[key]) for key in first if key in second}
    return {**first, **second, **both}


def shape_differences(expected: PyTree, given: PyTree) -> list[str]:
    """One phrase for each leaf of `given` that is missing, misshapen or extra."""
    wanted, found = flatten(expected), flatten(given)
    phrases = [f"{path!r} is missing" for path in wanted if path not in found]
    phrases += [
        f"{path!r} has shape {tuple(found[path].shape)}, expected {tuple(leaf.shape)}"
        for path, leaf in wanted.items()
        if path in found and tuple(found[path].shape) != tuple(leaf.shape)
    ]
    return phrases + [f"{path!r} is not expected" for path in found if path not in wanted]
