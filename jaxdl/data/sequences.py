"""Padding sequences of different lengths into one array and a mask."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import jax
import numpy as np

from jaxdl._util.masking import along, combine
from jaxdl._util.types import DTypeLike
from jaxdl.data import positions, sparse
from jaxdl.data.matching import Group

_Key: TypeAlias = str | int | None  # of a member in a dict, in a tuple, or alone
_Part: TypeAlias = np.ndarray | None


def pad_group(
    group: Group, length: int | None, what: str, like: Group = None
) -> tuple[Group, Group]:
    """Pads a list of sequences, or each such list in a dict. Returns the arrays and their masks.

    With `like`, the features' masks, a list counts as sequences only if its lengths are unequal
    or are those of a feature: otherwise its members are one label vector per row.
    """
    if isinstance(group, Mapping):
        pairs = {
            name: pad_group(item, length, f"{what}[{name!r}]", like) for name, item in group.items()
        }
        masks = {name: mask for name, (_, mask) in pairs.items() if mask is not None}
        return {name: array for name, (array, _) in pairs.items()}, masks or None
    if group is None or getattr(group, "dtype", np.dtype(object)) != np.dtype(object):
        return group, None
    given = list(group)
    if not given:
        raise ValueError(f"{what} holds no sequences.")
    positions.check_columns(given[0], f"A sequence of {what}")
    rows = [np.asarray(row) for row in given]
    if all(row.ndim == 0 for row in rows):
        return np.stack(rows), None

    filled = [row for row in rows if row.size] or rows
    for index, row in enumerate(rows):
        if row.ndim == 0 or (row.size and row.shape[1:] != filled[0].shape[1:]):
            raise ValueError(
                f"{what}: sequences may differ only along their first axis, time, but row {index} "
                f"has shape {row.shape} and another has {filled[0].shape}."
            )
    lengths = np.array([len(row) for row in rows])
    follows = any(np.array_equal(mask.sum(1), lengths) for mask in jax.tree.leaves(like))
    if like is not None and len(set(lengths)) == 1 and not follows:
        return np.stack(rows), None
    steps = lengths.max() if length is None else length
    if lengths.max() > steps:
        raise ValueError(
            f"{what}: row {lengths.argmax()} has {lengths.max()} steps, more than length={length}."
        )
    values = np.concatenate(filled)
    mask = np.arange(steps) < lengths[:, None]
    padded = np.zeros((len(rows), steps, *values.shape[1:]), values.dtype)
    padded[mask] = values
    return padded, mask


def join(
    groups: Sequence[Group], masks: Sequence[Group], what: str, inherited: Sequence[Group]
) -> tuple[Group, Group]:
    """Concatenates groups and their masks, padding along time where the parts differ.

    A part that must be given a mask starts from its `inherited` ones, as an output's would.
    """
    if len({jax.tree.structure(group) for group in groups}) > 1:
        raise ValueError(f"Cannot concatenate: the parts do not all have the same {what}.")
    if groups[0] is None:
        return None, None
    joined = _each(
        groups, lambda arrays, key: _join(arrays, [_at(m, key) for m in masks], what, inherited)
    )
    if isinstance(groups[0], dict):
        kept = {name: mask for name, (_, mask) in joined.items() if mask is not None}
        return {name: array for name, (array, _) in joined.items()}, kept or None
    if isinstance(groups[0], tuple):
        arrays, joined_masks = zip(*joined, strict=True)
        return arrays, joined_masks if jax.tree.leaves(joined_masks) else None
    return joined


def join_optional(groups: Sequence[Group], counts: Sequence[int], dtype: DTypeLike) -> Group:
    """Concatenates weights or row masks, with ones for the parts that have none."""
    if all(group is None for group in groups):
        return None

    def join_member(arrays: Sequence[_Part], _: _Key) -> np.ndarray:
        steps = max((a.shape[1:] for a in arrays if a is not None), default=())
        parts = [
            _spread(np.ones(count, dtype) if array is None else array, steps)
            for array, count in zip(arrays, counts, strict=True)
        ]
        return np.concatenate(parts)

    return _each(groups, join_member)


def _each(groups: Sequence[Group], f: Callable[[list[Group], _Key], object]) -> Group:
    """`f(the parts' arrays, key)` for each member, in the form of the groups."""
    given = [group for group in groups if group is not None]
    if isinstance(given[0], dict):
        names = dict.fromkeys(name for group in given for name in group)
        return {name: f([_at(group, name) for group in groups], name) for name in names}
    if isinstance(given[0], tuple):
        return tuple(f([_at(group, i) for group in groups], i) for i in range(len(given[0])))
    return f([_at(group, None) for group in groups], None)


def _at(group: Group, key: _Key) -> Group:
    form = {str: dict, int: tuple}.get(type(key))
    if group is not None and form != (type(group) if isinstance(group, dict | tuple) else None):
        raise ValueError(
            "Cannot concatenate: give masks in the form of their arrays, and weights in one form "
            "in every part (all arrays, all lists or all dicts)."
        )
    if group is None or key is None:
        return group
    return group.get(key) if isinstance(group, dict) else group[key]


def _join(
    arrays: Sequence[np.ndarray], masks: Sequence[_Part], what: str, inherited: Sequence[Group]
) -> tuple[np.ndarray, _Part]:
    shapes = sorted({array.shape[1:] for array in arrays})
    timed = any(mask is not None and mask.ndim >= 2 for mask in masks)
    ragged = len(shapes) > 1
    # Without a time mask, only (batch, time, features) is surely a sequence.
    if ragged and (len({s[1:] for s in shapes}) > 1 or not (timed or len(shapes[0]) == 2)):
        raise ValueError(
            f"Cannot concatenate {what} whose rows have shapes {shapes}. "
            "If the first of these axes is time, give a (batch, time) mask."
        )
    steps = shapes[-1][:1] if timed or ragged else ()
    joined = sparse.concatenate([_pad_time(array, steps) for array in arrays])
    if not ragged and all(mask is None for mask in masks):
        return joined, None
    masks = [
        _completed(mask, jax.tree.leaves(others), array.shape[: 1 + len(steps)])
        for array, mask, others in zip(arrays, masks, inherited, strict=True)
    ]
    pixels = max((mask.shape[2:] for mask in masks if mask is not None), default=())
    own = [
        _spread(np.ones(len(a), bool) if m is None else m, a.shape[1:2] + pixels if steps else ())
        for a, m in zip(arrays, masks, strict=True)
    ]
    return joined, np.concatenate([_pad_time(mask, steps) for mask in own])


def _completed(mask: _Part, inherited: Sequence[np.ndarray], entries: tuple[int, ...]) -> _Part:
    rank = 0 if mask is None else mask.ndim
    fitting = [m for m in inherited if m.ndim > rank and m.shape == entries[: m.ndim]]
    if any(not np.array_equal(other, fitting[0]) for other in fitting):
        raise ValueError(
            "Cannot concatenate: the labels need a mask, and the features' masks differ. "
            "Give every part label_masks=."
        )
    return combine(mask, *fitting[:1])


def _spread(array: np.ndarray, entries: tuple[int, ...]) -> np.ndarray:
    padded = _pad_time(array, entries[:1] if array.ndim > 1 else ())
    return np.broadcast_to(along(padded, 1 + len(entries)), (len(array), *entries))


def _pad_time(array: np.ndarray, steps: tuple[int, ...]) -> np.ndarray:
    if not steps:
        return sparse.on_host(array)
    array = sparse.dense(array)
    return np.pad(array, [(0, 0), (0, steps[0] - array.shape[1])] + [(0, 0)] * (array.ndim - 2))
