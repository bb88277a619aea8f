"""From any pytree to the values that are to be summarised, without padding."""

import collections
import dataclasses
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdl._util import masking, paths
from jaxdl._util.sparse_rows import SparseRows, is_sparse
from jaxdl._util.text import listing
from jaxdl._util.types import ArrayLike, PyTree, Scalar
from jaxdl.stats.config import Measures

Measurable = Scalar | np.generic | SparseRows
Masks = ArrayLike | Mapping[str, ArrayLike | None] | None  # one for all arrays, or by path

_NNX_VALUE = jax.tree_util.GetAttrKey("value")


@dataclasses.dataclass(frozen=True)
class Sample:
    """Values of one array.

    Attributes:
      values: (entries, units), NaN where padded.
      real: how many of them are not padding.
      unsampled_non_finite: how many values outside the sample were found not to be finite.
    """

    values: jax.Array
    real: jax.Array | int
    shape: tuple[int, ...]
    sampled: bool
    measures: Measures
    unsampled_non_finite: jax.Array | int = 0


def arrays_by_path(tree: PyTree) -> dict[str, Measurable]:
    """The numeric leaves, in the order that the tree was written, which may be the model's."""

    def is_dict(node: object) -> bool:
        return type(node) is dict

    def in_order(node: PyTree) -> PyTree:
        if not is_dict(node):
            return node
        return collections.OrderedDict((key, ordered(child)) for key, child in node.items())

    def ordered(tree: PyTree) -> PyTree:
        return jax.tree.map(in_order, tree, is_leaf=is_dict)

    found = {}
    for keys, leaf in jax.tree.leaves_with_path(ordered(tree), is_leaf=is_sparse):
        if is_sparse(leaf) or _is_numeric(leaf):
            path = paths.path_of(keys[:-1] if keys[-1:] == (_NNX_VALUE,) else keys)
            if path in found:
                raise ValueError(f"Two arrays have the path {path!r}; rename one of them.")
            found[path] = leaf
    return found


def _is_numeric(leaf: object) -> bool:
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return any(jnp.issubdtype(leaf.dtype, kind) for kind in (jnp.number, jnp.bool))
    return isinstance(leaf, float)


def shape_of(leaf: Measurable) -> tuple[int, ...]:
    return (leaf.size, *leaf.rows.shape[1:]) if isinstance(leaf, SparseRows) else jnp.shape(leaf)


def samples_of(
    arrays: Mapping[str, Measurable],
    measures: Measures,
    mask: Masks = None,
    *,
    search: jax.Array | None = None,
) -> dict[str, Sample]:
    """`mask` is one for all arrays, or a mapping by path; False marks padding.

    If `search` is given and true, non-finite values are counted outside the samples too.
    """
    if isinstance(mask, Mapping) and (unknown := [path for path in mask if path not in arrays]):
        raise ValueError(
            f"There are masks for {listing(unknown)}, but the arrays are: {listing(arrays)}."
        )
    samples = {}
    for path, leaf in arrays.items():
        own = mask.get(path) if isinstance(mask, Mapping) else mask
        shape = shape_of(leaf)
        if is_sparse(leaf):
            own, leaf = leaf.ids < leaf.size, leaf.rows
        x = lax.stop_gradient(jnp.asarray(leaf))
        own = None if own is None else _checked_mask(path, x, own)
        samples[path] = _sample(x, own, shape, measures, search)
    return samples


def _checked_mask(path: str, x: jax.Array, mask: ArrayLike) -> jax.Array:
    mask = jnp.asarray(mask)
    if mask.dtype != bool or mask.shape != x.shape[: mask.ndim]:
        raise ValueError(
            f"The mask of {path!r} must be boolean and have the leading axes of its shape "
            f"{x.shape}, got {mask.dtype} of shape {mask.shape}. Arrays that differ take a dict "
            "of masks by path."
        )
    return mask


def _sample(
    x: jax.Array,
    mask: jax.Array | None,
    shape: tuple[int, ...],
    measures: Measures,
    search: jax.Array | None,
) -> Sample:
    limit = measures.max_values
    assert limit is not None
    has_units = x.ndim > max(1, 0 if mask is None else mask.ndim) and 0 < x.shape[-1] <= limit
    leading, units = (x.shape[:-1], x.shape[-1]) if has_units else (x.shape, 1)
    entries = math.prod(leading)
    stride = _stride(entries, limit // units)
    values = lax.slice_in_dim(x.reshape(entries, units), 0, entries, stride)
    values = masking.at_least_float32(abs(values) if jnp.iscomplexobj(values) else values)
    real: jax.Array | int = values.size
    if mask is not None:
        kept = jnp.broadcast_to(masking.along(mask, len(leading)), leading).ravel()[::stride]
        values, real = masking.fill(values, kept, jnp.nan), kept.sum(dtype="int32") * units
    if search is None or stride == 1 or not measures.non_finite:
        return Sample(values, real, shape, stride > 1, measures)
    in_sample = real - jnp.isfinite(values).sum(dtype="int32")
    in_all = lax.cond(
        search,
        lambda: masking.fill(~jnp.isfinite(x), mask, False).sum(dtype="int32"),
        lambda: in_sample,
    )
    return Sample(values, real, shape, True, measures, in_all - in_sample)


def _stride(entries: int, wanted: int) -> int:
    """Coprime to every axis, so that a sample of images does not keep to a few columns."""
    stride = max(1, -(-entries // wanted))
    while math.gcd(stride, entries) > 1:
        stride += 1
    return stride
