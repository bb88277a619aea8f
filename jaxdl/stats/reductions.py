"""Sums, extremes and tallies of rows, as vectorised passes that store nothing.

On the CPU, XLA stores the operand of a lone reduction, but not those of several that are made at
once. It vectorises these only if all but one are integers, and that one is summed.
experiments/benchmarks/statistics_cost.py times this.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxdl._util import meshes
from jaxdl._util.types import AxisName
from jaxdl.kernels.blocking import stored

T = TypeVar("T")

# One long running sum would lose digits, and a block's tally must fit in a byte.
_BLOCK = 128
# Up to so many bins are counted four to an int32. With more, a scatter is faster.
_MOST_PACKED = 64


def stacked(arrays: Sequence[jax.Array]) -> jax.Array:
    """A row for each, padded with NaN to whole blocks."""
    if (rows := meshes.row_sharding()) is not None:
        return _split_rows(arrays, rows.mesh)
    return lax.platform_dependent(arrays, cpu=_stored_rows, default=_padded_rows)


def _stored_rows(arrays: Sequence[jax.Array]) -> jax.Array:
    """Keeps XLA from fusing what computes the arrays into the padding, where it runs slowly."""
    return stored(_padded_rows, arrays)


def _split_rows(arrays: Sequence[jax.Array], mesh: Mesh | AbstractMesh) -> jax.Array:
    """Each device keeps a part of each row, or it would hold several copies of a sharded model."""
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    rows = _padded(arrays, _BLOCK * mesh.size)
    return jnp.stack([lax.with_sharding_constraint(row, sharding) for row in rows])


def _padded_rows(arrays: Sequence[jax.Array]) -> jax.Array:
    return jnp.stack(_padded(arrays, _BLOCK))


def _padded(arrays: Sequence[jax.Array], multiple: int) -> list[jax.Array]:
    width = multiple * math.ceil(max(1, *(array.size for array in arrays)) / multiple)
    return [jnp.pad(a.ravel(), (0, width - a.size), constant_values=jnp.nan) for a in arrays]


def pooled(collective: Callable[[T, Hashable], T], value: T, axis_name: AxisName) -> T:
    return value if axis_name is None else collective(value, axis_name)


def sums(terms: Mapping[str, jax.Array], axis_name: AxisName) -> dict[str, jax.Array]:
    """Each row's sum over all devices, in one pass. All terms but one should be boolean."""
    partials = _by_block(lax.add, 0, list(terms.values()))
    totals = [partial.sum(1, promote_integers=False) for partial in partials]
    return dict(zip(terms, pooled(lax.psum, totals, axis_name), strict=True))


def means(
    terms: Mapping[str, jax.Array], counted: jax.Array, axis_name: AxisName
) -> dict[str, jax.Array]:
    """Each row's sum divided by the sum of `counted`, over all devices. One pass per term."""
    if not terms:
        return {}
    partials = jnp.array([_by_block(lax.add, 0, [term, counted]) for term in terms.values()])
    totals = pooled(lax.psum, partials.sum(3), axis_name)
    return dict(zip(terms, totals[:, 0] / totals[:, 1], strict=True))


def extremes(x: jax.Array, axis_name: AxisName) -> tuple[jax.Array, jax.Array]:
    """Each row's least and greatest finite value over all devices; inf and -inf if it has none."""
    integer = np.iinfo(f"int{8 * x.dtype.itemsize}")

    def in_order(bits: jax.Array) -> jax.Array:
        """From a float's bits to an integer that sorts as the float does, and back."""
        return jnp.where(bits < 0, bits ^ integer.max, bits)

    finite = jnp.isfinite(x)
    negated_and_plain = [
        in_order(jnp.where(finite, each, -jnp.inf).view(integer.dtype)) for each in (-x, x)
    ]
    greatest = jnp.stack(_by_block(lax.max, integer.min, negated_and_plain)).max(2)
    negated, high = in_order(pooled(lax.pmax, greatest, axis_name)).view(x.dtype)
    return -negated, high


def tally(numbers: jax.Array, length: int) -> jax.Array:
    """How often each number below `length` is in each row. `length` itself is passed over."""
    rows = len(numbers)
    if length > _MOST_PACKED:
        places = numbers + (length + 1) * jnp.arange(rows, dtype="int32")[:, None]
        chosen = jnp.zeros(rows * (length + 1), "int32").at[places.ravel()]
        counts = chosen.add(1, mode="promise_in_bounds", wrap_negative_indices=False)
    else:
        one_in_its_byte = 1 << 8 * (numbers & 3)
        words = [jnp.where(numbers >> 2 == n, one_in_its_byte, 0) for n in range(-(-length // 4))]
        packed = jnp.stack(_by_block(lax.add, 0, words), 1)[:, :, None]
        shifts = np.arange(0, 32, 8, dtype="int32").reshape(1, 1, 4, 1)
        counts = (packed >> shifts & 255).sum(3, dtype="int32")
    return counts.reshape(rows, -1)[:, :length]


def _by_block(
    pair: Callable[[jax.Array, jax.Array], jax.Array], start: int, terms: list[jax.Array]
) -> list[jax.Array]:
    blocks = [
        term.reshape(len(term), -1, _BLOCK).astype("int32" if term.dtype == bool else term.dtype)
        for term in terms
    ]
    starts = [np.array(start, block.dtype) for block in blocks]
    return lax.reduce(blocks, starts, lambda xs, ys: list(map(pair, xs, ys)), (2,))
