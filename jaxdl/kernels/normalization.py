"""Batch normalisation, with masks and statistics shared between devices."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.typing import ArrayLike

from jaxdl._util import masking
from jaxdl._util.masking import at_least_float32
from jaxdl._util.types import AxisName
from jaxdl.kernels import operands
from jaxdl.kernels.inspection import program
from jaxdl.kernels.moments import Channels, moments, summed_over
from jaxdl.kernels.reverse_mode import reverse_only


@struct.dataclass
class BatchNormResult:
    """The output, the updated running statistics, and the statistics that `out` used."""

    out: jax.Array
    running_mean: jax.Array
    running_var: jax.Array
    saved_mean: jax.Array
    saved_inv_std: jax.Array


@dataclasses.dataclass(frozen=True)
class _Norm(Channels):
    train: bool
    axis_name: AxisName
    own_statistics: bool  # whether mean and variance are those of the values being normalised

    @property
    def phase(self) -> str:
        return "batch_statistics" if self.train else "running_statistics"


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike,
    running_mean: ArrayLike,
    running_var: ArrayLike,
    *,
    train: bool,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
    layout: str = "NHWC",
    forward_mode: bool = False,
) -> BatchNormResult:
    """`(x - mean) / sqrt(var + epsilon) * scale + bias` per channel, computed in at least float32.

    Args:
      x: any rank from 2 up. Channels are the last axis, or axis 1 with `layout="NCHW"`.
      scale, bias, running_mean, running_var: one value per channel.
      train: use the batch's mean and biased variance, and blend them into the running ones as
        `momentum * old + (1 - momentum) * batch`. A batch with fewer than two values per channel
        leaves the running ones alone. With False, use the running ones.
      mask: boolean, over the leading axes other than the channels': (batch,) or (batch, time).
        Masked places come out as 0, and what they hold affects nothing.
      axis_name: take the statistics over all devices of this `pmap` or `shard_map` axis.
      forward_mode: use JAX's own derivative rules, which allow `jax.jvp`.
    """
    return prepare(
        x, scale, bias, running_mean, running_var, train, epsilon, momentum, mask, axis_name, layout
    ).normalize(forward_mode)


@dataclasses.dataclass(frozen=True)
class Prepared:
    """Checked operands with their statistics, in the order of `BatchNormResult`."""

    norm: _Norm
    mask: jax.Array | None
    x: jax.Array
    scale: jax.Array
    bias: jax.Array
    statistics: tuple[jax.Array, jax.Array, jax.Array, jax.Array]

    def normalize(self, forward_mode: bool) -> BatchNormResult:
        arrays = operands.vary_alike(self.x, self.scale, self.bias, *self.statistics[2:])
        if forward_mode:
            out = _normalize.fun(self.norm, self.mask, *arrays)
        else:
            out = _normalize(self.norm, self.mask, *reverse_only(*arrays))
        return BatchNormResult(out, *self.statistics)


def prepare(
    x: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike,
    running_mean: ArrayLike,
    running_var: ArrayLike,
    train: bool,
    epsilon: float,
    momentum: float,
    mask: ArrayLike | None,
    axis_name: AxisName,
    layout: str,
) -> Prepared:
    (x,) = operands.as_floats(x)
    scale, bias, old_mean, old_var = (
        operands.as_floats(vector)[0] for vector in (scale, bias, running_mean, running_var)
    )
    vectors = {"scale": scale, "bias": bias, "running_mean": old_mean, "running_var": old_var}
    norm, mask = _describe("batch_norm", x, vectors, train, mask, axis_name, layout)
    if isinstance(momentum, int | float) and not 0 <= momentum <= 1:
        raise ValueError(f"batch_norm: momentum must be between 0 and 1, got {momentum}.")
    if isinstance(epsilon, int | float) and not epsilon >= 0:
        raise ValueError(f"batch_norm: epsilon must not be negative, got {epsilon}.")

    dtype = jnp.result_type(at_least_float32(x), *vectors.values())
    statistics = _statistics(norm, x.astype(dtype), mask, old_mean, old_var, epsilon, momentum)
    return Prepared(norm, mask, x, scale.astype(dtype), bias.astype(dtype), statistics)


def batch_norm_backward(
    x: ArrayLike,
    dout: ArrayLike,
    scale: ArrayLike,
    saved_mean: ArrayLike,
    saved_inv_std: ArrayLike,
    *,
    train: bool,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
    layout: str = "NHWC",
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The gradients `(dx, dscale, dbias)` of `batch_norm(...).out`, given the same options.

    With `axis_name`, `dscale` and `dbias` are this device's share of the sum.

    `dout` and `dx` have the shape of `x`. The others have one value per channel.
    """
    op = "batch_norm_backward"
    x, dout = operands.as_floats(x, dout)
    (scale,) = operands.as_floats(scale)
    _, wide_scale, mean, inv_std = operands.as_floats(
        at_least_float32(x), scale, saved_mean, saved_inv_std
    )
    vectors = {"scale": scale, "saved_mean": mean, "saved_inv_std": inv_std}
    norm, mask = _describe(op, x, vectors, train, mask, axis_name, layout)
    operands.check_same_shape(op, x, dout)
    dx, dscale, dbias = _run_backward(norm, mask, x, wide_scale, mean, inv_std, dout)
    return dx, dscale.astype(scale.dtype), dbias.astype(scale.dtype)


def _describe(
    op: str,
    x: jax.Array,
    vectors: dict[str, jax.Array],
    train: bool,
    mask: ArrayLike | None,
    axis_name: AxisName,
    layout: str,
) -> tuple[_Norm, jax.Array | None]:
    axis = operands.channel_axis(op, x, layout, **vectors)
    if isinstance(train, str):  # SystemDS's phase "test" would be truthy
        raise TypeError(f"{op}: train must be True or False, got {train!r}.")
    if mask is not None:
        mask = jnp.asarray(mask)
        entries = x.shape[:axis] + x.shape[axis + 1 :]
        if mask.dtype != bool or mask.ndim == 0 or mask.shape != entries[: mask.ndim]:
            raise ValueError(
                f"{op}: for x of shape {x.shape} ({layout}) the mask must be boolean and cover "
                f"leading axes of {entries}, got {mask.dtype} of shape {mask.shape}."
            )
    return _Norm(axis, bool(train), axis_name, bool(train)), mask


@functools.partial(jax.jit, static_argnums=0)
def _statistics(
    norm: _Norm,
    x: jax.Array,
    mask: jax.Array | None,
    old_mean: jax.Array,
    old_var: jax.Array,
    epsilon: float,
    momentum: float,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    if not norm.train:
        inv_std = lax.rsqrt(old_var.astype(x.dtype) + epsilon)
        return old_mean, old_var, old_mean.astype(x.dtype), inv_std
    count, mean, var = moments(norm, norm.axis_name, x, mask)

    def blend(old: jax.Array, new: jax.Array) -> jax.Array:
        return jnp.where(count > 1, momentum * old + (1 - momentum) * new, old).astype(old.dtype)

    return blend(old_mean, mean), blend(old_var, var), mean, lax.rsqrt(var + epsilon)


def _affine(
    norm: _Norm,
    mask: jax.Array | None,
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    mean: jax.Array,
    inv_std: jax.Array,
) -> jax.Array:
    centred = norm.keep(x - norm.spread(mean, x), mask)
    out = centred * norm.spread(scale * inv_std, x) + norm.spread(bias, x)
    return norm.keep(out, mask).astype(x.dtype)


def _gradients(
    norm: _Norm,
    mask: jax.Array | None,
    x: jax.Array,
    scale: jax.Array,
    mean: jax.Array,
    inv_std: jax.Array,
    dout: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """dx = scale * inv_std * (dout - dbias/m - z * dscale/m), with m of z = (x - mean) * inv_std.

    The last two terms are the paths through the statistics, absent unless these are x's own.
    """
    dout = dout.astype(mean.dtype)
    cpu, default = (functools.partial(f, norm) for f in (_sums, _sums_in_parts))
    dbias, dscale = lax.platform_dependent(mask, x, mean, dout, cpu=cpu, default=default)
    dscale = dscale * inv_std
    if norm.own_statistics:
        own = dbias, dscale * inv_std, norm.count(dout, mask)
        shift, slope, count = summed_over(norm.axis_name, *own)
        count = jnp.maximum(count, 1)
        centred = lax.platform_dependent(
            x, mean, slope, cpu=norm.centre_afresh, default=lambda x, m, _: x - norm.spread(m, x)
        )
        dout = dout - norm.spread(shift / count, x) - centred * norm.spread(slope / count, x)
    return norm.keep(dout * norm.spread(scale * inv_std, x), mask).astype(x.dtype), dscale, dbias


def _sums(
    norm: _Norm, mask: jax.Array | None, x: jax.Array, mean: jax.Array, dout: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Of `dout`, and of `dout * (x - mean)`."""
    total = norm.sum(dout, mask)
    return total, norm.sum(dout * norm.centre_afresh(x, mean, total), mask)


def _sums_in_parts(
    norm: _Norm, mask: jax.Array | None, x: jax.Array, mean: jax.Array, dout: jax.Array
) -> tuple[jax.Array, jax.Array]:
    terms = dout, dout * (x - norm.spread(mean, x))
    parts = [part for term in terms if (part := norm.in_parts(term, mask)) is not None]
    if not parts:
        return norm.sum(terms[0], mask), norm.sum(terms[1], mask)
    # Without the barrier XLA would make one sum of the two stages.
    partial = lax.optimization_barrier([part.sum(2) for part in parts])
    first, second = (masking.fill(sums, mask).sum((0, 1)) for sums in partial)
    return first, second


def _run_backward(norm: _Norm, *arrays: jax.Array | None) -> tuple[jax.Array, jax.Array, jax.Array]:
    flops = 9 if norm.own_statistics else 5
    return program(_gradients, "batch_norm_backward", norm.phase, flops)(norm, *arrays)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalize(norm: _Norm, *arrays: jax.Array | None) -> jax.Array:
    return program(_affine, "batch_norm", norm.phase, 7 if norm.train else 3)(norm, *arrays)


def _normalize_forward(norm: _Norm, *arrays: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    mask, x, scale, _, mean, inv_std = arrays
    return _normalize.fun(norm, *arrays), (mask, x, scale, mean, inv_std)


def _normalize_backward(
    norm: _Norm, kept: tuple[jax.Array, ...], dout: jax.Array
) -> tuple[jax.Array | None, ...]:
    dx, dscale, dbias = _run_backward(norm, *kept, dout)
    if norm.own_statistics:  # dx already holds the paths through the batch's statistics
        return None, dx, dscale, dbias, None, None
    _, _, scale, _, inv_std = kept
    return None, dx, dscale, dbias, -dbias * scale * inv_std, dscale * scale / inv_std


_normalize.defvjp(_normalize_forward, _normalize_backward)
