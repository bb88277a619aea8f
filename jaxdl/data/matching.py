"""Arrays given alone, by position or by name, and how they meet declared names."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxdl._util.text import did_you_mean, listing
from jaxdl._util.types import Array, ArrayLike, Shaped
from jaxdl.data import positions, sparse

# An array, a tuple of them (by position), a dict of them (by name), or None. It is left unchecked,
# since whoever reads a field knows its form, and a union would make them test for it.
Group: TypeAlias = Any
_Member: TypeAlias = ArrayLike | Shaped | None
# What can be made a `Group`.
GroupLike: TypeAlias = _Member | Sequence[_Member] | Mapping[str, _Member]


class RowsError(ValueError):
    """The arrays have no rows in common, as when a single row is taken for a batch."""


def as_group(value: object, what: str) -> Group:
    """Converts what a user gave. A list of plain numbers, however nested, is one array."""
    if isinstance(value, Mapping) and not sparse.is_sparse(value):  # the format DOK is a dict
        return {name: _as_array(item, f"{what}[{name!r}]") for name, item in value.items()}
    if isinstance(value, list | tuple) and any(v is None or getattr(v, "shape", ()) for v in value):
        return tuple(_as_array(item, f"{what}[{index}]") for index, item in enumerate(value))
    return _as_array(value, what)


def _as_array(value: Any, what: str) -> Any:
    if value is None:
        return None
    if sparse.is_sparse(value):
        return sparse.by_rows(value, what)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise TypeError(f"{what} is a NumPy masked array; give its data, and its mask as a mask.")
    given = value
    if not isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        try:
            value = np.asarray(value)
        except ValueError as error:
            raise ValueError(
                f"{what} has rows of different lengths. MultiDataSet.from_sequences pads them."
            ) from error
    if not jax.dtypes.issubdtype(value.dtype, np.number) and value.dtype != bool:
        raise TypeError(
            f"{what} must hold numbers, got dtype {value.dtype}. "
            "jaxdl.data.Vectorizer turns text and tables into numbers."
        )
    if not value.shape:
        raise RowsError(f"{what} is a scalar; its first axis must be the rows.")
    if given is not value:
        positions.check_columns(given, what)
    return value


def members(group: Group, what: str) -> dict[str, Array]:
    """The arrays of a group, keyed by how a message names them."""
    if isinstance(group, dict):
        named = {f"{what}[{name!r}]": item for name, item in group.items()}
    elif isinstance(group, tuple):
        named = {f"{what}[{index}]": item for index, item in enumerate(group)}
    else:
        named = {what: group}
    return {name: item for name, item in named.items() if item is not None}


def by_name(
    group: Group, names: Sequence[str], what: str, *, optional: bool = False, any_key: bool = False
) -> dict[str, Any]:
    """The group keyed by `names`. If `optional`, absent members are None.

    With `any_key`, a dict of one member serves the only name, whatever its key.
    """
    if group is None:
        found = {}
    elif isinstance(group, dict) and any_key and len(group) == len(names) == 1:
        found = dict(zip(names, group.values(), strict=True))
    elif isinstance(group, dict):
        found = group
    else:
        items = group if isinstance(group, tuple) else (group,)
        if len(items) != len(names):
            raise ValueError(
                f"Expected {what} for {len(names)} ({listing(names)}), got {len(items)}. "
                "Give a dict by name, or a list in that order; np.stack a list that holds rows."
            )
        found = dict(zip(names, items, strict=True))

    missing = [name for name in names if found.get(name) is None]
    problems = [
        f"{name!r} is not one of them.{did_you_mean(name, missing)}"
        for name in found
        if name not in names
    ]
    if not optional:
        problems += [f"{name!r} is missing." for name in missing]
    if problems:
        raise ValueError(f"Expected {what} for: {listing(names)}. {' '.join(problems)}")
    return {name: found.get(name) for name in names}
