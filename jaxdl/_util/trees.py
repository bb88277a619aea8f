"""Nested dicts, lists and tuples of arrays and plain values, as JSON and a flat dict of arrays."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxdl._util.arrays import is_key, to_host
from jaxdl._util.types import ArrayLike, Json, PyTree


def pack(
    tree: PyTree,
    arrays: dict[str, Any],
    path: str,
    convert: Callable[[ArrayLike], object] = to_host,
) -> Json:
    """A skeleton of `tree` for `json`. Its arrays are converted and added to `arrays`, by path."""
    if isinstance(tree, Mapping):
        if not all(isinstance(key, str) for key in tree):
            raise TypeError(f"Cannot store {path!r}: its keys must be text, got {list(tree)}.")
        return {
            "dict": {
                key: pack(item, arrays, f"{path}/{key}", convert) for key, item in tree.items()
            }
        }
    if type(tree) in (list, tuple):
        items = [pack(item, arrays, f"{path}/{index}", convert) for index, item in enumerate(tree)]
        return {type(tree).__name__: items}
    if is_key(tree):
        data = pack(jax.random.key_data(tree), arrays, path, convert)
        return {"key": data, "impl": str(jax.random.key_impl(tree))}
    if isinstance(tree, jax.Array | np.ndarray | np.generic):
        # An array that stands in several places is stored once.
        if known := next((name for name, array in arrays.items() if array is tree), None):
            return {"array": known}
        while path in arrays:  # a key may itself hold a "/"
            path += "'"
        arrays[path] = convert(tree)
        return {"array": path}
    if isinstance(tree, float) and not np.isfinite(tree):
        return {"float": repr(tree)}
    if tree is None or isinstance(tree, bool | int | float | str):
        return tree
    raise TypeError(
        f"Cannot store {path!r}, a {type(tree).__name__}. "
        "Use dicts, lists and tuples of arrays, numbers and text."
    )


def unpack(skeleton: Any, arrays: Mapping[str, Any]) -> PyTree:
    match skeleton:
        case {"dict": items}:
            return {key: unpack(item, arrays) for key, item in items.items()}
        case {"list": items}:
            return [unpack(item, arrays) for item in items]
        case {"tuple": items}:
            return tuple(unpack(item, arrays) for item in items)
        case {"key": data, "impl": impl}:
            return jax.random.wrap_key_data(unpack(data, arrays), impl=impl)
        case {"array": path}:
            return arrays[path]
        case {"float": text}:
            return float(text)
        case dict() | list():
            raise ValueError(f"{str(skeleton)[:80]} is no part of a stored tree")
    return skeleton


def array_places(skeleton: Any, place: str) -> Iterator[tuple[str, str]]:
    """Where each array stands in a skeleton, and the path under which it is stored."""
    match skeleton:
        case {"dict": items}:
            for key, item in items.items():
                yield from array_places(item, f"{place}/{key}")
        case {"list": items} | {"tuple": items}:
            for index, item in enumerate(items):
                yield from array_places(item, f"{place}/{index}")
        case {"key": data}:
            yield from array_places(data, place)
        case {"array": path}:
            yield place, path


def checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
