"""What `shard_map` knows of whether a value differs between devices."""

from collections.abc import Hashable
from typing import Any

import jax


def varying_axes(x: jax.Array) -> frozenset[Any]:
    """The `shard_map` axes over which `x` differs between devices."""
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def tracks_variance(axis_name: Hashable) -> bool:
    """True in a default `shard_map`; false under `pmap`, `vmap` and `check_vma=False`."""
    return bool(varying_axes(jax.lax.axis_index(axis_name)))


def vary_like(tree: Any, *others: jax.Array) -> Any:
    """Marks each leaf as varying over every axis that one of `others` does."""
    axes = frozenset().union(*map(varying_axes, others))

    def cast(leaf: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - varying_axes(leaf), key=str))
        return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree)


def all_gather(tree: Any, axis_name: Hashable, *, tiled: bool = False) -> Any:
    """Like `lax.all_gather`, but a `shard_map` knows that the result is the same everywhere."""
    to = "invarying" if tracks_variance(axis_name) else "varying"
    return jax.lax.all_gather(tree, axis_name, tiled=tiled, to=to)
