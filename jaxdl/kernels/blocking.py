"""Control over what XLA's CPU backend writes to memory, and over how much at a time."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def stored(f: Callable[..., Any], *arrays: Any) -> Any:
    """`f(*arrays)`, written to memory once instead of being recomputed wherever it is read.

    XLA does not fuse across a branch, and compiles equal loops once. JAX 0.10 does fuse across an
    `optimization_barrier`, which here only keeps the branch from being folded away.
    """
    return lax.cond(lax.optimization_barrier(True), f, f, *arrays)


def block_size(image_bytes: int, block_bytes: int, at_least: int = 1) -> int:
    """The largest power of two of images that fits in `block_bytes`."""
    return max(at_least, 1 << max(0, (block_bytes // image_bytes).bit_length() - 1))


def bytes_per_image(*arrays: jax.Array) -> int:
    return sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in arrays)


def map_blocks(
    f: Callable[[jax.Array], jax.Array], size: int, x: jax.Array, shape: tuple[int, ...]
) -> jax.Array:
    """`f(x)`, of `shape`, for an `f` that treats each image alone; about `size` at a time."""
    size = _even_size(len(x), size)
    if len(x) <= 2 * size:
        return f(x)

    def fill_block(index: jax.Array, out: jax.Array) -> jax.Array:
        # Slices are clamped, so an uneven last block overlaps the one before it.
        block = f(_block(x, index, size))
        return lax.dynamic_update_slice_in_dim(out, block, index * size, 0)

    # Any filling will do. Zeros would depend on nothing, so XLA would make them long before use.
    blank = x if x.shape == shape else jnp.broadcast_to(x[0, 0, 0, 0], shape)
    return lax.fori_loop(0, math.ceil(len(x) / size), fill_block, blank)


def sum_blocks(f: Callable[..., jax.Array], size: int, *arrays: jax.Array) -> jax.Array:
    """`f(*arrays)` for an `f` that sums over images, run on about `size` images at a time."""
    size = _even_size(len(arrays[0]), size)
    if len(arrays[0]) < 2 * size:
        return f(*arrays)
    blocks, rest = divmod(len(arrays[0]), size)
    f = jax.jit(f)  # traced once for both uses

    def add_block(index: jax.Array, total: jax.Array) -> jax.Array:
        return total + f(*(_block(array, index, size) for array in arrays))

    # The rows left over, or zeros of the right shape and mesh type.
    last = f(*(lax.slice_in_dim(array, -(rest or size), None) for array in arrays))
    return lax.fori_loop(0, blocks, add_block, last if rest else jnp.zeros_like(last))


def _even_size(images: int, size: int) -> int:
    """The nearest size that divides the batch, if one is within a factor of two."""
    near = sorted(range(size // 2 + 1, 2 * size), key=lambda n: abs(n - size))
    return next((n for n in near if images % n == 0), size)


def _block(x: jax.Array, index: jax.Array, size: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(x, index * size, size)
