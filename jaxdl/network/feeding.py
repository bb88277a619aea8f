"""Turns a batch into the values that enter a network."""

from collections.abc import Mapping
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np

from jaxdl._util import masking
from jaxdl._util.types import Array, AxisName, Mask, PyTree
from jaxdl.data import sparse
from jaxdl.data.dataset import MultiDataSet
from jaxdl.data.matching import GroupLike, by_name
from jaxdl.data.naming import Labels, Naming
from jaxdl.data.types import Inputs
from jaxdl.layers.base import Rows, row_ids
from jaxdl.network.executor import Value
from jaxdl.network.plan import Plan


def as_batch(inputs: Inputs, masks: GroupLike = None) -> MultiDataSet:
    """`inputs` with their feature masks. A MultiDataSet brings its own."""
    if not isinstance(inputs, MultiDataSet):
        return MultiDataSet(inputs, feature_masks=masks)
    return inputs if masks is None else inputs.replace(feature_masks=masks)


def naming(plan: Plan, *, labels: bool | None) -> Naming:
    """How this network reads dicts. `labels` is whether it needs them, or None if it reads none."""
    use: Labels = "unread" if labels is None else "needed" if labels else "optional"
    return Naming(plan.inputs, tuple(plan.scored), plan.any_key, use)


def features(plan: Plan, batch: MultiDataSet) -> dict[str, tuple[Array, Mask]]:
    """Each input's array and mask."""
    arrays = by_name(batch.features, plan.inputs, "inputs", any_key=plan.any_key)
    masks = by_name(
        batch.feature_masks, plan.inputs, "feature masks", optional=True, any_key=plan.any_key
    )
    for name, mask in masks.items():
        shape = tuple(arrays[name].shape)
        if mask is not None and tuple(mask.shape) != shape[: len(mask.shape)]:
            raise ValueError(
                f"The input {name!r} has shape {shape}, so its mask must be {shape[:1]} or "
                f"{shape[:2]}, got {tuple(mask.shape)}."
            )
    return {name: (arrays[name], masks[name]) for name in plan.inputs}


def entry_values(
    plan: Plan, batch: MultiDataSet, axis_name: AxisName, ids: jax.Array | None = None
) -> dict[str, Value]:
    """The inputs with zeros in masked places, so that what was there reaches no layer.

    `ids` are the rows' places in the global batch, if this is only a part of a device's rows.
    """
    weights = jax.tree.leaves(batch.weights)
    per_row = len(weights) == 1 and weights[0].ndim == 1 and len(plan.scored) <= 1
    shared = hasattr(batch.weights, "shape") and batch.weights.ndim == 1
    rows = Rows(
        row_ids(len(batch), axis_name) if ids is None else ids,
        to_device(batch.row_mask, "row_mask"),
        jnp.asarray(weights[0]) if per_row or shared else None,
    )
    values = {}
    for name, (array, mask) in features(plan, batch).items():
        mask = to_device(mask, "a mask")
        real = masking.combine(mask, rows.mask)
        y = to_device(array, f"The input {name!r}", real)
        values[name] = Value(masking.fill(y, real), mask, rows)
    return values


def total_row_weight(plan: Plan, batch: MultiDataSet) -> jax.Array:
    """The sum of the real rows' weights; their number, if the batch has no weight per row."""
    rows = entry_values(plan, batch, None)[plan.inputs[0]].rows
    return masking.entry_weights(rows.ids.shape, rows.mask, rows.weights, jnp.float32).sum()


@overload
def to_device(array: Array, what: str, real: Mask = None) -> jax.Array: ...
@overload
def to_device(array: None, what: str, real: Mask = None) -> None: ...
def to_device(array: Any, what: str, real: Mask = None) -> jax.Array | None:
    array = array.toarray() if sparse.is_sparse(array) else array
    if isinstance(array, np.ndarray) and not isinstance(real, jax.core.Tracer):
        check_integers(array, what, None if real is None else np.asarray(real))
    return None if array is None else jnp.asarray(array)


def check_integers(array: Array, what: str, real: Mask) -> None:
    """Raises where JAX would wrap a 64-bit integer around to 32 bits."""
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if array.dtype.kind in "iu" and narrow != array.dtype:
        wrapped = masking.combine(array.astype(narrow) != array, real)
        if wrapped.any():
            raise ValueError(
                f"{what} holds {array[wrapped][0]}, which does not fit in {narrow}. Map ids to "
                "rows first (jaxdl.data.Index or Hash), and give quantities as floats."
            )


def float_dtype(params: PyTree, inputs: Mapping[str, Value]) -> np.dtype:
    """The dtype to compute in by default: float32, or float64 if a param or an input is."""
    leaves = (*jax.tree.leaves(params), *(value.y for value in inputs.values()))
    wide = any(getattr(leaf, "dtype", None) == np.float64 for leaf in leaves)
    return jax.dtypes.canonicalize_dtype(np.float64 if wide else np.float32)
