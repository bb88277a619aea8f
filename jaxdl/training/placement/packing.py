"""A pytree as few buffers, since calling a compiled function costs time for each of them."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxdl._util.types import Array, PyTree

T = TypeVar("T")

# Copying up to this many values costs less than passing one more buffer.
_SMALL_LEAF = 1 << 10
# A step on a larger tree takes so long that the cost of calling it is negligible.
_SMALL_TREE = 1 << 17


@dataclasses.dataclass(frozen=True)
class PackingLayout:
    """`groups` lists, for each buffer, the numbers of the leaves that it holds."""

    structure: PyTreeDef
    shapes: tuple[tuple[int, ...], ...]
    groups: tuple[tuple[int, ...], ...]


class Packed:
    """A pytree that stands for another. Small leaves of one dtype share a vector.

    `steps` counts the steps so far, on the host. It is no leaf, so a mapped copy has None.
    """

    __slots__ = ("buffers", "layout", "steps")

    def __init__(self, layout: PackingLayout, buffers: Sequence[Array]) -> None:
        self.layout, self.buffers = layout, buffers
        self.steps: jax.Array | np.integer | None = None


jax.tree_util.register_pytree_node(Packed, lambda packed: (packed.buffers, packed.layout), Packed)


def pack(tree: PyTree, *, apart: bool = False) -> Packed:
    """With `apart`, every leaf keeps a buffer of its own."""
    leaves, structure = jax.tree.flatten(tree)
    leaves = list(map(jnp.asarray, leaves))
    small = not apart and sum(leaf.size for leaf in leaves) <= _SMALL_TREE
    groups: dict[str | int, list[int]] = collections.defaultdict(list)
    for number, leaf in enumerate(leaves):
        shares = small and leaf.size <= _SMALL_LEAF and jnp.issubdtype(leaf.dtype, jnp.number)
        groups[leaf.dtype.name if shares else number].append(number)
    shapes = tuple(leaf.shape for leaf in leaves)
    layout = _interned(PackingLayout(structure, shapes, tuple(map(tuple, groups.values()))))
    return Packed(layout, tuple(_join([leaves[n] for n in group]) for group in layout.groups))


def through(f: Callable[[PyTree], tuple[PyTree, T]], tree: PyTree) -> tuple[PyTree, T]:
    """`f(tree)` for an `f` that gives a new tree and a result, packed again if it was packed."""
    new, result = f(unpack(tree))
    if isinstance(tree, Packed):
        new = pack(new, apart=len(tree.buffers) == len(tree.layout.shapes))
    return new, result


def unpack(packed: PyTree) -> PyTree:
    """The inverse of `pack`, for tracers or NumPy arrays. Any other tree comes back as it is."""
    if not isinstance(packed, Packed):
        return packed
    layout = packed.layout
    leaves: dict[int, Array] = {}
    for group, buffer in zip(layout.groups, packed.buffers, strict=True):
        parts = _split(buffer, [layout.shapes[number] for number in group])
        leaves.update(zip(group, parts, strict=True))
    return layout.structure.unflatten(leaves[number] for number in range(len(leaves)))


@functools.lru_cache(maxsize=64)
def _interned(layout: PackingLayout) -> PackingLayout:
    """`jit` compares layouts at every call, which is quick only if they are one object."""
    return layout


def _join(leaves: Sequence[jax.Array]) -> jax.Array:
    return leaves[0] if len(leaves) == 1 else jnp.concatenate([leaf.ravel() for leaf in leaves])


def _split(buffer: Array, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    if len(shapes) == 1:
        return [buffer]
    # From the last axis, so that states that were stacked keep their leading axes.
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes])
    parts = (np if isinstance(buffer, np.ndarray) else jnp).split(buffer, ends[:-1], axis=-1)
    stack = buffer.shape[:-1]
    return [part.reshape(stack + shape) for part, shape in zip(parts, shapes, strict=True)]
