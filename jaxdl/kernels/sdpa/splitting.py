"""Attention on a mesh. Each device takes its own rows and heads, which a loop would gather."""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdl._util import meshes
from jaxdl._util.meshes import SpecEntry
from jaxdl.kernels.sdpa.pattern import Operands


class Split(NamedTuple):
    mesh: AbstractMesh
    rows: SpecEntry
    heads: SpecEntry


def of(x: Operands) -> Split | None:
    """What the operands' types say on an explicit mesh, or else what the network has said."""
    typed = [jax.typeof(array).sharding for array in jax.tree.leaves(x)]
    if explicit := [sharding for sharding in typed if any(sharding.spec)]:
        mesh, heads = explicit[0].mesh, typed[0].spec[2]
        rows = next(filter(None, (sharding.spec[0] for sharding in explicit)), None)
    elif (told := meshes.row_sharding()) and not jax.sharding.get_abstract_mesh().manual_axes:
        mesh = told.mesh.abstract_mesh
        rows = None if len(x.q) % meshes.parts(mesh, told.spec[0]) else told.spec[0]
        heads = tuple(name for name in mesh.axis_names if name not in meshes.axis_names(rows))
    else:
        return None
    shared = set(meshes.axis_names(rows)) & set(meshes.axis_names(heads))
    splits_heads = heads and not shared and x.k.shape[2] % meshes.parts(mesh, heads) == 0
    return Split(mesh, rows, heads if splits_heads else None)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def on_each_device(
    attend: Callable[..., jax.Array], static: Hashable, split: Split, x: Operands
) -> jax.Array:
    """`attend(static, x)`."""
    mesh, rows, heads = split
    like_q = P(rows, None, heads)

    def by_head(array: jax.Array) -> P:
        return P(rows if array.shape[0] > 1 else None, heads if array.shape[1] > 1 else None)

    specs = Operands._make((like_q, like_q, like_q, *jax.tree.map(by_head, (x.mask, x.seeds))))
    if mesh.explicit_axes:
        x = jax.tree.map(lambda a, spec: jax.reshard(a, NamedSharding(mesh, spec)), x, specs)
    return jax.shard_map(
        functools.partial(attend, static),
        mesh=mesh,
        in_specs=(specs,),
        out_specs=like_q,
        axis_names=frozenset(mesh.explicit_axes or mesh.axis_names),
    )(x)
