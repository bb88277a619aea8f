"""Layouts, dtypes and mesh types of the arrays that kernels take."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxdl._util.meshes import vary_like

Shape = tuple[int, ...]

# Per layout, the axes of an image in NHWC order and of a filter in HWIO order.
_IMAGE_AXES = {"NHWC": (0, 1, 2, 3), "NCHW": (0, 2, 3, 1)}
_FILTER_AXES = {"NHWC": (0, 1, 2, 3), "NCHW": (2, 3, 1, 0)}
_FILTER_LAYOUT = {"NHWC": "HWIO", "NCHW": "OIHW"}


def check_layout(op: str, layout: str) -> None:
    if layout not in _IMAGE_AXES:
        raise ValueError(f"{op}: layout must be 'NHWC' or 'NCHW', got {layout!r}.")


def image_shape(op: str, what: str, shape: Sequence[int], layout: str) -> Shape:
    """`shape` in NHWC order."""
    check_layout(op, layout)
    if len(shape) != 4:
        raise ValueError(f"{op}: {what} must have 4 axes ({layout}), got shape {tuple(shape)}.")
    return tuple(shape[axis] for axis in _IMAGE_AXES[layout])


def filter_shape(op: str, shape: Sequence[int], layout: str) -> Shape:
    """`shape` in HWIO order."""
    if len(shape) != 4:
        raise ValueError(
            f"{op}: the filter must have 4 axes ({_FILTER_LAYOUT[layout]}), "
            f"got shape {tuple(shape)}."
        )
    return tuple(shape[axis] for axis in _FILTER_AXES[layout])


def check_dout(op: str, dout: jax.Array, nhwc: Shape, layout: str) -> None:
    expected = tuple(nhwc[axis] for axis in _inverse(_IMAGE_AXES[layout]))
    if dout.shape != expected:
        raise ValueError(
            f"{op}: dout must have the shape of the forward output, {expected}, got {dout.shape}."
        )


def to_nhwc(x: jax.Array, layout: str) -> jax.Array:
    return lax.transpose(x, _IMAGE_AXES[layout])


def from_nhwc(x: jax.Array, layout: str) -> jax.Array:
    return lax.transpose(x, _inverse(_IMAGE_AXES[layout]))


def to_hwio(w: jax.Array, layout: str) -> jax.Array:
    return lax.transpose(w, _FILTER_AXES[layout])


def from_hwio(w: jax.Array, layout: str) -> jax.Array:
    return lax.transpose(w, _inverse(_FILTER_AXES[layout]))


def _inverse(axes: Shape) -> Shape:
    return tuple(axes.index(axis) for axis in range(len(axes)))


def channel_axis(op: str, x: jax.Array, layout: str, **vectors: jax.Array) -> int:
    """The channel axis of `x`, after checking that each vector has one value per channel."""
    check_layout(op, layout)
    if x.ndim < 2:
        raise ValueError(f"{op}: x needs a batch axis and a channel axis, got shape {x.shape}.")
    axis = x.ndim - 1 if layout == "NHWC" else 1
    for name, vector in vectors.items():
        if vector.shape != (x.shape[axis],):
            raise ValueError(
                f"{op}: x of shape {x.shape} ({layout}) has {x.shape[axis]} channels, so {name} "
                f"must have shape ({x.shape[axis]},), got {vector.shape}."
            )
    return axis


def check_same_shape(op: str, x: jax.Array, dout: jax.Array) -> None:
    if x.shape != dout.shape:
        raise ValueError(f"{op}: dout must have the shape of x, {x.shape}, got {dout.shape}.")


def per_channel(vector: jax.Array, x: jax.Array, axis: int) -> jax.Array:
    """`vector` shaped to broadcast along `axis` of `x`."""
    return lax.expand_dims(vector, [a for a in range(x.ndim) if a != axis])


def as_floats(*arrays: ArrayLike) -> list[jax.Array]:
    """The arrays in their common floating-point dtype."""
    converted = [jnp.asarray(array) for array in arrays]
    dtype = jnp.result_type(*converted, float)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"Kernels take real numbers, got {dtype}.")
    return [array.astype(dtype) for array in converted]


def vary_alike(*arrays: jax.Array) -> list[jax.Array]:
    """Marks the arrays as varying over the same `shard_map` axes.

    A `custom_vjp` must return cotangents typed like its operands. The transpose of this cast is
    the sum over devices that replicated operands need.
    """
    return vary_like(list(arrays), *arrays)
