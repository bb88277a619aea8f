"""What traced code can know of a mesh: which values differ between devices, and how rows lie."""

import math
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import TypeVar

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

# A smaller array is copied to every device, since gathering it costs more than it saves.
SMALLEST_SPLIT = 1 << 12

T = TypeVar("T")
SpecEntry = str | tuple[str, ...] | None


def varying_axes(x: jax.Array) -> frozenset[Hashable]:
    """The `shard_map` axes over which `x` differs between devices."""
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def tracks_variance(axis_name: Hashable) -> bool:
    """True in a default `shard_map`; false under `pmap`, `vmap` and `check_vma=False`."""
    return bool(varying_axes(jax.lax.axis_index(axis_name)))


def vary_like(tree: T, *others: jax.Array) -> T:
    """Marks each leaf as varying over every axis that one of `others` does."""
    axes = frozenset().union(*map(varying_axes, others))

    def cast(leaf: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - varying_axes(leaf), key=str))
        return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree)


def all_gather(tree: T, axis_name: Hashable, *, tiled: bool = False) -> T:
    """Like `lax.all_gather`, but a `shard_map` knows that the result is the same everywhere."""
    to = "invarying" if tracks_variance(axis_name) else "varying"
    return jax.lax.all_gather(tree, axis_name, tiled=tiled, to=to)


# It is part of `jit`'s cache key, so a function is traced again when the sharding changes.
_row_sharding = jax.make_user_context(None)


def rows_split_as(sharding: NamedSharding | None) -> AbstractContextManager[None]:
    """Tells what is traced within how a batch's rows lie, which automatic axes do not show."""
    return _row_sharding(sharding and NamedSharding(sharding.mesh.abstract_mesh, sharding.spec))


def row_sharding() -> NamedSharding | None:
    """What `rows_split_as` gave."""
    return _row_sharding.value


def is_explicitly_split(*arrays: jax.Array) -> bool:
    """Whether any is split over a mesh's explicit axes, where JAX refuses some reshapes."""
    return any(any(jax.typeof(array).sharding.spec) for array in arrays)


def axis_names(entry: SpecEntry) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return tuple(entry) if isinstance(entry, tuple) else () if entry is None else (entry,)


def parts(mesh: Mesh | AbstractMesh, entry: SpecEntry) -> int:
    """Into how many parts that entry splits an array's axis."""
    return math.prod(mesh.shape[name] for name in axis_names(entry))
