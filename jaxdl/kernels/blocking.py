"""Control over what XLA's CPU backend writes to memory, and over how much at a time."""

import functools
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxdl._util.types import PyTree

T = TypeVar("T")

Results = TypeVar("Results", bound=tuple[PyTree, PyTree])  # one for each image, and a sum


def stored(f: Callable[..., T], *arrays: PyTree) -> T:
    """`f(*arrays)`, written to memory once instead of being recomputed wherever it is read.

    XLA does not fuse across a branch, and compiles equal loops once. JAX 0.10 does fuse across an
    `optimization_barrier`, which here only keeps the branch from being folded away.
    """
    return lax.cond(lax.optimization_barrier(True), f, f, *arrays)


def stored_on_cpu(f: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """`stored`, for code that also runs on accelerators, where a branch waits for the host."""
    return lax.platform_dependent(x, cpu=functools.partial(stored, f), default=f)


def block_size(image_bytes: int, block_bytes: int, at_least: int = 1) -> int:
    """The largest power of two of images that fits in `block_bytes`."""
    return max(at_least, 1 << max(0, (block_bytes // image_bytes).bit_length() - 1))


def bytes_per_image(*arrays: jax.Array) -> int:
    return sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in arrays)


def map_blocks(f: Callable[[jax.Array], jax.Array], size: int, x: jax.Array) -> jax.Array:
    """`f(x)` for an `f` that treats each image alone, run on about `size` images at a time."""
    return map_and_sum_blocks(lambda x: (f(x), None), size, x)[0]


def sum_blocks(f: Callable[..., jax.Array], size: int, *arrays: jax.Array) -> jax.Array:
    """`f(*arrays)` for an `f` that sums over images, run on about `size` images at a time."""
    return map_and_sum_blocks(lambda *blocks: (None, f(*blocks)), size, *arrays)[1]


def map_and_sum_blocks(f: Callable[..., Results], size: int, *arrays: jax.Array) -> Results:
    """Both in one loop, for an `f` that gives a result per image and a sum. Either may be None."""
    first = arrays[0]
    size = _even_size(len(first), size)
    if len(first) < 2 * size:
        return f(*arrays)
    blocks, rest = divmod(len(first), size)
    f = jax.jit(f)  # traced once for both uses

    def add_block(index: jax.Array, so_far: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        start = index * size
        images, total = f(*(lax.dynamic_slice_in_dim(array, start, size) for array in arrays))
        return place(so_far[0], images, start), jax.tree.map(jnp.add, so_far[1], total)

    def place(
        whole: jax.Array, images: jax.Array | None, start: jax.Array | int
    ) -> jax.Array | None:
        return None if images is None else lax.dynamic_update_slice_in_dim(whole, images, start, 0)

    def blank(images: jax.Array) -> jax.Array:
        # The values do not matter. XLA would allocate zeros long before they are needed.
        shape = (len(first), *images.shape[1:])
        return first if first.shape == shape else jnp.broadcast_to(first[0, 0, 0, 0], shape)

    # The images that fill no block. If there are none, this only gives the results' types.
    images, total = f(*(lax.slice_in_dim(array, -(rest or size), None) for array in arrays))
    whole = jax.tree.map(blank, images)
    if rest:
        return lax.fori_loop(0, blocks, add_block, (place(whole, images, blocks * size), total))
    return lax.fori_loop(0, blocks, add_block, (whole, jax.tree.map(jnp.zeros_like, total)))


def _even_size(images: int, size: int) -> int:
    """The nearest size that divides the batch, if one is within a factor of two."""
    near = sorted(range(size // 2 + 1, 2 * size), key=lambda n: abs(n - size))
    return next((n for n in near if images % n == 0), size)
