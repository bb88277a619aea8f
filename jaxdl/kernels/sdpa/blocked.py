"""Attention a block of scores at a time, as in FlashAttention (Dao et al., 2022).

The forward pass keeps each query's log-sum-exp, from which the backward pass makes any block of
weights again. Both loop over the blocks in which some query sees some key, and read q, k and v
where they lie, so a long cache is never copied.

The axes are b for rows, h for key heads, g for the query heads of each, q, k, and d for features.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdl._util import masking
from jaxdl._util.meshes import vary_like
from jaxdl.kernels.sdpa import pattern
from jaxdl.kernels.sdpa.pattern import Operands, Options

Arrays = tuple[jax.Array, ...]


class Tile(NamedTuple):
    """The size of a block along four of the axes, and the dtype in which it is multiplied."""

    b: int
    h: int
    q: int
    k: int
    dtype: np.dtype


def cpu_tile(options: Options, x: Operands) -> Tile:
    """Small enough for the cache, yet large enough that XLA shares each operation among cores."""
    batch, queries, heads, _ = x.q.shape
    reach = options.window or (queries if options.causal else math.inf)
    # Much of a block on the edge of what is seen goes to waste.
    side = 128 if queries > 128 and reach <= 512 else 512 if batch * heads <= 2 else 256
    return _tile(x, side, 5 << 16, jnp.promote_types(x.q.dtype, jnp.float32))


def accelerator_tile(x: Operands) -> Tile:
    """As large as is sensible for memory, so that there are few launches."""
    return _tile(x, 1024, 1 << 26, x.q.dtype)


def _tile(x: Operands, side: int, values: int, dtype: np.dtype) -> Tile:
    """Up to `side` queries and keys, of as many heads and rows as have about so many `values`."""
    (batch, queries, heads, size), (_, keys, key_heads, _) = x.q.shape, x.k.shape
    group = heads // key_heads
    q = _even_share(queries, min(side, max(side // 4, 4 * side // group)), multiple=16)
    k = _even_share(keys, side, multiple=16)
    room = max(1, values // (group * q * k + (group * q + k) * size // 2))
    return Tile(_even_share(batch, room // key_heads), _even_share(key_heads, room), q, k, dtype)


def _even_share(whole: int, most: int, multiple: int = 1) -> int:
    blocks = math.ceil(whole / max(most, 1))
    return min(whole, math.ceil(whole / blocks / multiple) * multiple)


def forward(options: Options, tile: Tile, x: Operands) -> Arrays:
    """The output, and the log-sum-exp of each query's scores as (batch, queries, heads, 1)."""
    grid = _Grid.of(options, tile, x)

    def add(so_far: Arrays, block: _Block) -> Arrays:
        q, k, v = block.operands()
        old_top, total, out = (block.read(array, "bhgqd") for array in so_far)
        scores = block.scores(q, k)
        top = lax.stop_gradient(jnp.maximum(old_top, scores.max(-1, keepdims=True)))
        weights, fade = jnp.exp(scores - top), jnp.exp(old_top - top)
        total = fade * total + weights.sum(-1, keepdims=True)
        out = fade * out + _product("bhgqk,bhkd->bhgqd", block.dropped(weights), v)
        new = top, total, out
        return tuple(block.write(*pair, "bhgqd") for pair in zip(so_far, new, strict=True))

    def add_if_seen(so_far: Arrays, block: _Block) -> Arrays:
        seen = block.read(grid.real_keys, "bkhd").any()
        return lax.cond(seen, lambda: add(so_far, block), lambda: so_far)

    # Much of a cache may be empty.
    decoding = x.mask is not None and tile.q == x.q.shape[1] and tile.k < x.k.shape[1]
    none = grid.zeros("bhgqd", 1)
    start = none + jnp.finfo(none.dtype).min, none, grid.zeros("bhgqd", x.v.shape[3])
    top, total, out = grid.fold(add_if_seen if decoding else add, start)
    total = jnp.where(total == 0, 1, total)
    return _join_heads(out / total).astype(x.q.dtype), _join_heads(top + jnp.log(total))


def backward(options: Options, tile: Tile, x: Operands, *kept: jax.Array) -> Arrays:
    """The gradients of q, k and v, given the two results of `forward` and the first's gradient."""
    grid = _Grid.of(options, tile, x)
    out, log_total, dout = (_split_heads(array, x.k.shape[2]) for array in kept)
    # d scores = weights * (d weights - mean), where the mean is of d weights under the weights.
    mean = (out.astype(log_total.dtype) * dout).sum(-1, keepdims=True)
    log_total, mean = (_arranged(array, "bqhgd", "bhgqd") for array in (log_total, mean))

    def add(so_far: Arrays, block: _Block) -> Arrays:
        q, k, v = block.operands()
        do = _arranged(block.read(dout, "bqhgd"), "bqhgd", "bhgqd").astype(tile.dtype)
        weights = jnp.exp(block.scores(q, k) - block.read(log_total, "bhgqd"))
        dweights = block.dropped(_product("bhgqd,bhkd->bhgqk", do, v))
        dscores = weights * (dweights - block.read(mean, "bhgqd"))
        # XLA's CPU products want the summed axes last on the left, and would transpose the
        # scores for it. So the keys' gradients are made transposed, from transposed q and dout.
        q, do = (_arranged(array, "bhgqd", "bhdgq") for array in (q, do))
        terms = (
            (_product("bhgqk,bhkd->bhgqd", dscores, k), "bhgqd"),
            (_product("bhdgq,bhgqk->bhdk", q, dscores), "bhdk"),
            (_product("bhdgq,bhgqk->bhdk", do, block.dropped(weights)), "bhdk"),
        )
        return tuple(
            block.write(whole, block.read(whole, axes) + term, axes)
            for whole, (term, axes) in zip(so_far, terms, strict=True)
        )

    size, value_size = x.k.shape[3], x.v.shape[3]
    start = grid.zeros("bhgqd", size), grid.zeros("bhdk", size), grid.zeros("bhdk", value_size)
    dq, dk, dv = grid.fold(add, start)
    dk, dv = (_arranged(array, "bhdk", "bkhd") for array in (dk, dv))
    gradients = _join_heads(dq) * options.scale, dk * options.scale, dv
    return tuple(gradient.astype(x.q.dtype) for gradient in gradients)


def _product(formula: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """Multiplies in the narrower dtype, and adds in at least float32."""
    dtype = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
    wide = jnp.promote_types(dtype, jnp.float32)
    return jnp.einsum(formula, a.astype(dtype), b.astype(dtype), preferred_element_type=wide)


def _arranged(x: jax.Array, old: str, new: str) -> jax.Array:
    return lax.transpose(x, [old.index(axis) for axis in new])


def _split_heads(x: jax.Array, key_heads: int) -> jax.Array:
    return x.reshape(*x.shape[:2], key_heads, -1, x.shape[3])


def _join_heads(x: jax.Array) -> jax.Array:
    return lax.collapse(_arranged(x, "bhgqd", "bqhgd"), 2, 4)


@dataclasses.dataclass(frozen=True)
class _Grid:
    """All the scores of a call, and what they are made from."""

    options: Options
    tile: Tile
    sizes: dict[str, int]
    x: Operands  # with the heads split
    real_queries: jax.Array | None  # bqhgd
    real_keys: jax.Array | None  # bkhd

    @classmethod
    def of(cls, options: Options, tile: Tile, x: Operands) -> "_Grid":
        heads = x.k.shape[2]
        q = _split_heads(x.q, heads)
        mask, seeds = (pattern.by_key_head(array, heads) for array in (x.mask, x.seeds))
        sizes = {**dict(zip("bqhg", q.shape, strict=False)), "k": x.k.shape[1]}
        return cls(options, tile, sizes, Operands(q, x.k, x.v, mask, seeds), *pattern.real(mask))

    def zeros(self, axes: str, size: int) -> jax.Array:
        shape = [self.sizes.get(axis, size) for axis in axes]
        zeros = jnp.zeros(shape, jnp.promote_types(self.x.q.dtype, jnp.float32))
        return vary_like(zeros, self.x.q)

    def fold(self, add: Callable[[Arrays, "_Block"], Arrays], start: Arrays) -> Arrays:
        """Calls `add(so_far, block)` for each block that `causal` and `window` do not rule out."""
        tile, sizes = self.tile, self.sizes
        b, h, q, k = (np.arange(0, sizes[axis], getattr(tile, axis), np.int32) for axis in "bhqk")
        back = q[:, None] + (sizes["k"] - sizes["q"]) - k[None, :]
        seen = pattern.in_reach(self.options, back - tile.k + 1, back + tile.q - 1)
        i, j = np.nonzero(np.ones(back.shape) if seen is None else seen)

        def add_part(so_far: Arrays, part: Arrays) -> Arrays:
            def add_pair(so_far: Arrays, pair: Arrays) -> Arrays:
                return add(so_far, _Block(self, dict(zip("bhqk", part + pair, strict=True))))

            return _fold(add_pair, so_far, q[i], k[j])

        return _fold(add_part, start, b.repeat(len(h)), np.tile(h, len(b)))


def _fold(add: Callable[[Arrays, Arrays], Arrays], start: Arrays, *columns: np.ndarray) -> Arrays:
    if len(columns[0]) == 1:
        return add(start, tuple(column[0] for column in columns))
    return lax.scan(lambda so_far, row: (add(so_far, row), None), start, columns)[0]


@dataclasses.dataclass(frozen=True)
class _Block:
    """One block of the scores. A last one that would overhang is moved back, as slices are."""

    grid: _Grid
    starts: dict[str, jax.Array]

    def read(self, array: jax.Array | None, axes: str) -> jax.Array | None:
        """Its share of an array, whose axes of size 1 broadcast."""
        if array is None:
            return None
        sizes = [
            min(n, getattr(self.grid.tile, axis, n))
            for axis, n in zip(axes, array.shape, strict=True)
        ]
        return lax.dynamic_slice(array, self._corner(axes), sizes, allow_negative_indices=False)

    def write(self, array: jax.Array, share: jax.Array, axes: str) -> jax.Array:
        corner = self._corner(axes)
        return lax.dynamic_update_slice(array, share, corner, allow_negative_indices=False)

    def operands(self) -> Arrays:
        """q as bhgqd, and k and v as bhkd, with zeros for padding since 0 * NaN is NaN."""
        grid = self.grid

        def share(array: jax.Array, real: jax.Array | None, old: str, new: str) -> jax.Array:
            array = masking.fill(self.read(array, old), self.read(real, old))
            return _arranged(array, old, new).astype(grid.tile.dtype)

        k, v = (share(array, grid.real_keys, "bkhd", "bhkd") for array in (grid.x.k, grid.x.v))
        return share(grid.x.q, grid.real_queries, "bqhgd", "bhgqd"), k, v

    def scores(self, q: jax.Array, k: jax.Array) -> jax.Array:
        """With -inf for what is not allowed, or belongs to the block before."""
        grid, mask = self.grid, self.read(self.grid.x.mask, "bhgqk")
        for axis in "bhqk":
            if grid.sizes[axis] % getattr(grid.tile, axis):
                own = self._indices(axis) >= self.starts[axis]
                mask = masking.combine(mask, own.reshape([-1 if a == axis else 1 for a in "bhgqk"]))
        queries = self._indices("q") + (grid.sizes["k"] - grid.sizes["q"])
        allowed = pattern.allowed(grid.options, mask, queries, self._indices("k"))
        if q.shape[2] * q.shape[3] < 16:  # so few that it pays to leave the keys untransposed
            scores = _arranged(_product("bhkd,bhgqd->bhkgq", k, q), "bhkgq", "bhgqk")
        else:
            scores = _product("bhgqd,bhkd->bhgqk", q, k)
        return masking.fill(scores * grid.options.scale, allowed, -jnp.inf)

    def dropped(self, weights: jax.Array) -> jax.Array:
        seeds = self.read(self.grid.x.seeds, "bhgd")
        return pattern.dropped(self.grid.options, weights, seeds, *map(self._indices, "qk"))

    def _corner(self, axes: str) -> list[jax.Array]:
        return [self.starts.get(axis, np.int32(0)) for axis in axes]

    def _indices(self, axis: str) -> jax.Array:
        size = getattr(self.grid.tile, axis)
        first = jnp.minimum(self.starts[axis], self.grid.sizes[axis] - size)
        return first + jnp.arange(size, dtype=jnp.int32)
