"""How far a few rows are padded: to one of a few sizes, unless that costs more than compiling."""

import math
from collections.abc import Collection, Iterator

import jax
from jax.extend import core

FEW_ROWS = (1, 8, 32)
_MAX_PADDING_BYTES = 4 << 20


def bucket(rows: int, batch_size: int) -> int:
    return next((size for size in FEW_ROWS if rows <= size < batch_size), batch_size)


def rows_to_pad_to(rows: int, batch_size: int, row_bytes: float) -> int:
    """`batch_size`, or the next power of two if the padding would take much memory."""
    if (batch_size - rows) * row_bytes <= _MAX_PADDING_BYTES:
        return batch_size
    return min(batch_size, 1 << (rows - 1).bit_length())


def largest_array(jaxpr: core.Jaxpr, weights: Collection[int]) -> int:
    """The bytes of the largest array that a program makes, such as attention's scores.

    One with as many values as a param, which `weights` lists, is taken for that param, cast.
    """
    sizes = ((math.prod(array.shape), array.dtype.itemsize) for array in _arrays(jaxpr))
    return max((size * width for size, width in sizes if size not in weights), default=0)


def _arrays(jaxpr: core.Jaxpr) -> Iterator[jax.core.ShapedArray]:
    for eqn in jaxpr.eqns:
        yield from (v.aval for v in eqn.outvars if isinstance(v.aval, jax.core.ShapedArray))
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _arrays(inner)
