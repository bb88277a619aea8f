"""Attention a block of scores at a time, as in FlashAttention (Dao et al., 2022).

The forward pass keeps each query's log-sum-exp, from which the backward pass makes any block of
weights again. Both loop over the blocks in which some query sees some key.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdl._util import masking
from jaxdl._util.meshes import vary_like
from jaxdl.kernels.sdpa import pattern
from jaxdl.kernels.sdpa.pattern import Arrays, Operands, Options
from jaxdl.kernels.sdpa.products import join_heads, mean_gradient, product, split_heads, to_keys

_FEW_QUERIES = 16  # as in decoding, where it pays to leave the keys untransposed
_MOST_STRIPS = 4

Reader = Callable[["_Block"], jax.Array]


class Tile(NamedTuple):
    """A block's size along four axes, and its dtype in products.

    With `copies`, operands are transposed whole before the loop, which makes their blocks
    contiguous. Without, each block is read where it lies, so a long cache is never copied.
    With `strips` there is no loop: each of a few blocks of queries takes all the keys that it sees.
    """

    b: int
    h: int
    q: int
    k: int
    dtype: np.dtype
    copies: bool = False
    strips: bool = False


def cpu_tile(options: Options, x: Operands) -> Tile:
    """XLA shares a product among cores only from about 2**23 multiplications for each head."""
    _, queries, _, size = x.q.shape
    reach = options.window or (queries if options.causal else math.inf)
    if queries < _FEW_QUERIES:
        side = 256
    elif queries > 128 and reach <= 512:  # most of a large block would not be seen
        side = 128
    else:
        side = 256 if size >= 128 else 512
    tile = _tile(x, side, 5 << 16, jnp.promote_types(x.q.dtype, jnp.float32))
    return tile._replace(copies=queries >= _FEW_QUERIES)


def accelerator_tile(options: Options, x: Operands) -> Tile:
    """As large as is sensible for memory, so that there are few launches."""
    (batch, queries, heads, _), (_, keys, key_heads, _) = x.q.shape, x.k.shape
    most = 1 << 26
    needed = math.ceil(batch * heads * queries * keys / most)
    # Two causal strips leave out a quarter of the scores. More would move no fewer bytes.
    strips = max(needed, 2 if options.causal and queries >= 512 else 1)
    if strips > _MOST_STRIPS or queries < _FEW_QUERIES:
        return _tile(x, 1024, most, x.q.dtype)
    share = _even_share(queries, math.ceil(queries / strips), multiple=16)
    return Tile(batch, key_heads, share, keys, x.q.dtype, copies=True, strips=True)


def _tile(x: Operands, side: int, values: int, dtype: np.dtype) -> Tile:
    """Up to `side` queries and keys, of as many heads and rows as have about so many `values`."""
    (batch, queries, heads, size), (_, keys, key_heads, _) = x.q.shape, x.k.shape
    group = heads // key_heads
    q = _even_share(queries, side // min(group, 4), multiple=16)
    k = _even_share(keys, side, multiple=16)
    room = max(1, values // (group * q * k + (group * q + k) * size // 2))
    return Tile(_even_share(batch, room // key_heads), _even_share(key_heads, room), q, k, dtype)


def _even_share(whole: int, most: int, multiple: int = 1) -> int:
    blocks = math.ceil(whole / max(most, 1))
    return min(whole, math.ceil(whole / blocks / multiple) * multiple)


def forward(options: Options, tile: Tile, x: Operands) -> Arrays:
    """The output, and the log-sum-exp of each query's scores as bhgq1."""
    grid = _Grid.of(options, tile, x)
    operands = grid.operands()

    def add(so_far: Arrays, block: _Block) -> Arrays:
        q, k, v = (read(block) for read in operands)
        old_top, total, out = (block.read(array, "bhgqd") for array in so_far)
        scores = block.scores(q, k)
        top = lax.stop_gradient(jnp.maximum(old_top, scores.max(-1, keepdims=True)))
        weights, fade = jnp.exp(scores - top), jnp.exp(old_top - top)
        total = fade * total + weights.sum(-1, keepdims=True)
        out = fade * out + product("bhgqk,bhkd->bhgqd", block.dropped(weights), v)
        new = top, total, out
        return tuple(block.write(*pair, "bhgqd") for pair in zip(so_far, new, strict=True))

    def add_if_seen(so_far: Arrays, block: _Block) -> Arrays:
        seen = jnp.any(jnp.asarray(block.read(grid.real_keys, "bkhd")))
        return lax.cond(seen, lambda: add(so_far, block), lambda: so_far)

    # Much of a cache may be empty.
    decoding = x.mask is not None and tile.q == x.q.shape[1] and tile.k < x.k.shape[1]
    none = grid.zeros("bhgqd", 1)
    start = none + jnp.finfo(none.dtype).min, none, grid.zeros("bhgqd", x.v.shape[3])
    top, total, out = grid.fold(add_if_seen if decoding else add, start)
    total = jnp.where(total == 0, 1, total)
    return join_heads(out / total).astype(x.q.dtype), top + jnp.log(total)


def backward(
    options: Options, tile: Tile, x: Operands, out: jax.Array, log_total: jax.Array, dout: jax.Array
) -> Arrays:
    """The gradients of q, k and v."""
    if tile.strips:  # or XLA would keep the forward pass's scores, to spare computing them again
        x, out, dout = lax.optimization_barrier((x, out, dout))
    grid = _Grid.of(options, tile, x)
    mean = mean_gradient(out, dout, x.k.shape[2])
    operands = *grid.operands(), grid.reader(split_heads(dout, x.k.shape[2]), "bqhgd")

    def add(so_far: Arrays, block: _Block) -> Arrays:
        q, k, v, do = (read(block) for read in operands)
        weights = jnp.exp(block.scores(q, k) - block.read(log_total, "bhgqd"))
        dweights = block.dropped(product("bhgqd,bhkd->bhgqk", do, v))
        dscores = weights * (dweights - block.read(mean, "bhgqd"))
        terms = (
            (product("bhgqk,bhkd->bhgqd", dscores, k), "bhgqd"),
            (to_keys(dscores, q), "bhdk"),
            (to_keys(block.dropped(weights), do), "bhdk"),
        )
        return tuple(
            block.write(whole, block.read(whole, axes) + term, axes)
            for whole, (term, axes) in zip(so_far, terms, strict=True)
        )

    size, value_size = x.k.shape[3], x.v.shape[3]
    start = grid.zeros("bhgqd", size), grid.zeros("bhdk", size), grid.zeros("bhdk", value_size)
    dq, dk, dv = grid.fold(add, start)
    dk, dv = (jnp.moveaxis(array, 3, 1) for array in (dk, dv))
    gradients = join_heads(dq) * options.scale, dk, dv
    return tuple(gradient.astype(x.q.dtype) for gradient in gradients)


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
        q = split_heads(x.q, heads)
        mask, seeds = (pattern.by_key_head(array, heads) for array in (x.mask, x.seeds))
        sizes = {**dict(zip("bqhg", q.shape, strict=False)), "k": x.k.shape[1]}
        return cls(options, tile, sizes, Operands(q, x.k, x.v, mask, seeds), *pattern.real(mask))

    def operands(self) -> tuple[Reader, ...]:
        """For q, scaled, as bhgqd, and for k and v as bhkd."""
        q = self.reader(self.x.q, "bqhgd", self.real_queries, self.options.scale)
        return q, *(self.reader(array, "bkhd", self.real_keys) for array in (self.x.k, self.x.v))

    def reader(
        self, array: jax.Array, axes: str, real: jax.Array | None = None, scale: float = 1.0
    ) -> Reader:
        """Gives a block's share, with time after the heads. Padding is zeroed: 0 * NaN is NaN."""

        def prepared(array: jax.Array, real: jax.Array | None) -> jax.Array:
            return jnp.moveaxis(masking.fill(array, real), 1, -2).astype(self.tile.dtype) * scale

        if not self.tile.copies:
            return lambda block: prepared(block.read(array, axes), block.read(real, axes))
        whole, moved = prepared(array, real), axes[0] + axes[2:-1] + axes[1] + axes[-1]
        return lambda block: block.read(whole, moved)

    def zeros(self, axes: str, size: int) -> jax.Array:
        shape = [self.sizes.get(axis, size) for axis in axes]
        zeros = jnp.zeros(shape, jnp.promote_types(self.x.q.dtype, jnp.float32))
        return vary_like(zeros, self.x.q)

    def fold(self, add: Callable[[Arrays, "_Block"], Arrays], start: Arrays) -> Arrays:
        """Calls `add(so_far, block)` for each block that `causal` and `window` do not rule out."""
        tile, sizes = self.tile, self.sizes
        if tile.strips:
            return functools.reduce(add, self._strips(), start)
        b, h, q, k = (np.arange(0, sizes[axis], getattr(tile, axis), np.int32) for axis in "bhqk")
        back = q[:, None] + (sizes["k"] - sizes["q"]) - k[None, :]
        seen = pattern.in_reach(self.options, back - tile.k + 1, back + tile.q - 1)
        i, j = np.nonzero(np.ones(back.shape) if seen is None else seen)

        def add_part(so_far: Arrays, part: Arrays) -> Arrays:
            def add_pair(so_far: Arrays, pair: Arrays) -> Arrays:
                return add(so_far, _Block(self, dict(zip("bhqk", part + pair, strict=True))))

            return _fold(add_pair, so_far, q[i], k[j])

        return _fold(add_part, start, b.repeat(len(h)), np.tile(h, len(b)))

    def _strips(self) -> Iterator["_Block"]:
        queries, keys = self.sizes["q"], self.sizes["k"]
        for first in range(0, queries, self.tile.q):
            count = min(self.tile.q, queries - first)
            back = first + (keys - queries) - np.arange(keys)
            seen = pattern.in_reach(self.options, back, back + count - 1)
            if len(reach := np.arange(keys) if seen is None else np.flatnonzero(seen)):
                grid = dataclasses.replace(self, tile=self.tile._replace(q=count, k=len(reach)))
                corner = np.array([0, 0, first, reach[0]], np.int32)
                yield _Block(grid, dict(zip("bhqk", corner, strict=True)))


def _fold(add: Callable[[Arrays, Arrays], Arrays], start: Arrays, *columns: np.ndarray) -> Arrays:
    if len(columns[0]) == 1:
        return add(start, tuple(column[0] for column in columns))
    return lax.scan(
        lambda so_far, row: (add(so_far, row), None), start, jax.tree.map(jnp.asarray, columns)
    )[0]


MaybeArray = TypeVar("MaybeArray", jax.Array, None, jax.Array | None)


@dataclasses.dataclass(frozen=True)
class _Block:
    """One block of the scores. A last one that would overhang is moved back, as slices are."""

    grid: _Grid
    starts: dict[str, jax.Array]

    def read(self, array: MaybeArray, axes: str) -> MaybeArray:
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

    def scores(self, q: jax.Array, k: jax.Array) -> jax.Array:
        """With -inf for what is not allowed, or belongs to the block before."""
        grid, mask = self.grid, self.read(self.grid.x.mask, "bhgqk")
        for axis in "bhqk":
            if grid.sizes[axis] % getattr(grid.tile, axis) and not grid.tile.strips:
                own = self._indices(axis) >= self.starts[axis]
                mask = masking.combine(mask, own.reshape([-1 if a == axis else 1 for a in "bhgqk"]))
        queries = self._indices("q") + (grid.sizes["k"] - grid.sizes["q"])
        allowed = pattern.allowed(grid.options, mask, queries, self._indices("k"))
        if q.shape[2] * q.shape[3] < _FEW_QUERIES:
            scores = jnp.moveaxis(product("bhkd,bhgqd->bhkgq", k, q), 2, 4)
        else:
            scores = product("bhgqd,bhkd->bhgqk", q, k)
        return masking.fill(scores, allowed, -jnp.inf)

    def dropped(self, weights: jax.Array) -> jax.Array:
        seeds = self.read(self.grid.x.seeds, "bhgd")
        return pattern.dropped(self.grid.options, weights, seeds, *map(self._indices, "qk"))

    def _corner(self, axes: str) -> list[jax.Array | np.int32]:
        return [self.starts.get(axis, np.int32(0)) for axis in axes]

    def _indices(self, axis: str) -> jax.Array:
        size = getattr(self.grid.tile, axis)
        first = jnp.minimum(self.starts[axis], self.grid.sizes[axis] - size)
        return first + jnp.arange(size, dtype=jnp.int32)
