"""Learnt vectors for ids and for positions in a sequence."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxdl._util import masking
from jaxdl._util.searching import searchsorted
from jaxdl._util.sparse_rows import TouchedRows
from jaxdl._util.types import DTypeLike
from jaxdl.layers.base import Carry, Context, Params, Result, State
from jaxdl.layers.checks import check_sizes, refuse_where
from jaxdl.layers.sequences import expect_sequence, positions, real_steps, time_mask
from jaxdl.layers.weighted import Weighted

_SMALL_UNIFORM = 0.05


def _small_uniform(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    # Small, so that a rarely seen id adds little noise.
    return jax.random.uniform(key, shape, dtype, -_SMALL_UNIFORM, _SMALL_UNIFORM)


@dataclasses.dataclass(frozen=True)
class Embedding(Weighted):
    """Looks up integer ids of any shape in the table `embedding`, adding an axis of `features`.

    An id outside the table gives NaN. With `sparse=True` a `Trainer` moves only the rows in the
    batch and their optimiser moments, and never makes a gradient the size of the table.

    (batch, ...) -> (batch, ..., features); the table is (size, features).
    """

    size: int
    features: int
    _: dataclasses.KW_ONLY
    sparse: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sizes(self, "size", "features")
        if self.size >= 2**31 - 1:
            raise ValueError(f"Embedding: ids are int32, so {self.size} rows are too many.")
        if self.sparse and (self.l1 or self.l2):
            raise ValueError(
                "Embedding: l1 and l2 would move every row of a sparse table. Use an optimiser "
                "with weight decay, such as optax.adamw, which decays only the rows in the batch."
            )
        if self.sparse:  # zeros, so that the network's default penalties do not apply
            object.__setattr__(self, "l1", 0.0)
            object.__setattr__(self, "l2", 0.0)

    def init(self, key: jax.Array, *xs: jax.ShapeDtypeStruct) -> tuple[Params, State]:
        shape = (self.size, self.features)
        # Jitted, since eager operations would make several copies of a large table.
        make = jax.jit(lambda key: self.new_kernel(key, shape, _small_uniform))
        return {"embedding": make(key)}, {}

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        if not jnp.issubdtype(xs[0].dtype, jnp.integer):
            raise TypeError(
                f"it takes integer ids, got {xs[0].dtype}. Floats cannot hold large ids exactly; "
                "convert with .astype('int32') where the data is read."
            )
        wide = xs[0] if xs[0].dtype.itemsize >= 4 else xs[0].astype(jnp.int32)
        ids = masking.fill(wide, ctx.mask)
        valid = (ids >= 0) & (ids < self.size)
        table = params["embedding"]
        if isinstance(table, TouchedRows):
            places = searchsorted(table.ids, ids.astype(jnp.int32))
            found = jnp.take(table.ids, places, mode="clip") == ids
            valid &= found if ctx.mask is None else found | ~masking.along(ctx.mask, ids.ndim)
            table, ids = table.rows, places
        rows = masking.fill(jnp.take(table, ids, axis=0, mode="clip"), ctx.mask)
        return Result(ctx.cast(masking.fill(rows, valid, jnp.nan)))


@dataclasses.dataclass(frozen=True)
class PositionEmbedding(Weighted):
    """Adds a learnt vector for each position to (batch, time, features).

    The table `embedding` is (max_length, features). Masked steps are not counted.
    """

    max_length: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sizes(self, "max_length")

    def init(self, key: jax.Array, *xs: jax.ShapeDtypeStruct) -> tuple[Params, State]:
        shape = (self.max_length, expect_sequence(xs[0]))
        return {"embedding": self.new_kernel(key, shape, _small_uniform)}, {}

    def init_carry(self, max_length: int | None, *xs: jax.ShapeDtypeStruct) -> Carry:
        return {"length": jnp.zeros(xs[0].shape[0], jnp.int32)}

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        table, x = jnp.asarray(params["embedding"]), masking.at_least_float32(xs[0])
        if ctx.carry is not None:
            counted, before = real_steps(ctx.masks[0], x), ctx.carry["length"]
            places = before[:, None] + positions(counted, x)
            y = refuse_where(
                counted & (places >= self.max_length),
                x + jnp.take(table, places, axis=0, mode="clip"),
                f"has more steps than its max_length={self.max_length}. Start a new carry.",
            )
            return Result(ctx.cast(y), carry={"length": before + counted.sum(1, dtype=jnp.int32)})
        if x.shape[1] > self.max_length:
            raise ValueError(f"its input has {x.shape[1]} steps, but max_length={self.max_length}.")
        real = time_mask(ctx.masks[0], x)
        if real is None:
            return Result(ctx.cast(x + table[None, : x.shape[1]]))
        return Result(ctx.cast(x + table[jnp.maximum(real.cumsum(1) - 1, 0)]))
