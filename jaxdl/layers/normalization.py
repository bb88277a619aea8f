"""Batch, layer, RMS and group normalisation, computed in at least float32."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxdl import kernels
from jaxdl._util import masking, meshes
from jaxdl.kernels.moments import summed_over
from jaxdl.kernels.standardizing import inverse_root, standardize, unit_rows
from jaxdl.layers.base import BuiltIn, Context, Params, Result, State
from jaxdl.layers.checks import check_sizes, feature_count
from jaxdl.layers.weighted import add_bias, trailing

_ONE_VALUE = (
    "normalises over a single value, {}. Its output is then its bias, whatever the input, so "
    "nothing before it can learn. {}."
)
ONE_ROW = _ONE_VALUE.format(
    "since it sees one row at a time",
    "Use a larger batch_size (under ParameterAveraging, every= or synchronized=False, at least 2 "
    "rows a device), or LayerNorm",
)
ONE_FEATURE = _ONE_VALUE.format("since its input has one feature", "Remove it, or use BatchNorm")


def sees_one_row(ctx: Context, x: jax.Array) -> bool:
    """Whether a batch norm of `x` has one value per channel. Under `jit`, masks are unknown."""
    devices = 1 if ctx.axis_name is None else lax.axis_size(ctx.axis_name)
    return devices * math.prod(x.shape[:-1]) == 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Norm(BuiltIn):
    epsilon: float = 1e-5

    def init(self, key: jax.Array, *xs: jax.ShapeDtypeStruct) -> tuple[Params, State]:
        shape = feature_count(xs[0])
        return {"scale": jnp.ones(shape, jnp.float32), "bias": jnp.zeros(shape, jnp.float32)}, {}

    def _over_features(self, params: Params, ctx: Context, x: jax.Array, centre: bool) -> Result:
        real = _entries(ctx, x)

        def normalize(params: Params, x: jax.Array) -> jax.Array:
            z, _ = unit_rows(centre, self.epsilon, masking.at_least_float32(x), real)
            return ctx.cast(add_bias(params, z * trailing(params["scale"], z)))

        if jax.default_backend() != "cpu" or x.dtype.itemsize < 4 or meshes.is_explicitly_split(x):
            return Result(jax.checkpoint(normalize)(params, x))  # which stores nothing but `x`
        rows = masking.at_least_float32(x).reshape(-1, x.shape[-1])
        if real is not None:
            real = masking.fill(jnp.ones(x.shape[:-1], bool), real, False).ravel()
        y = standardize(centre, self.epsilon, rows, jnp.asarray(params["scale"]), real)
        return Result(ctx.cast(add_bias(params, y)).reshape(x.shape))


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchNorm(_Norm):
    """Normalises each channel over the unmasked entries of the global batch.

    `scale * (x - mean) / sqrt(var + epsilon) + bias`, for `x` of (batch, ..., channels).

    The state holds the running `mean` and `var`; `momentum` weights their old values.

    Attributes:
      synchronized: with False each device normalises by its own rows, so no layer waits for the
        other devices, and the result depends on their number. The running statistics follow the
        mean of the devices'.
    """

    momentum: float = 0.9
    synchronized: bool = True

    def init(self, key: jax.Array, *xs: jax.ShapeDtypeStruct) -> tuple[Params, State]:
        params, _ = super().init(key, *xs)
        return params, {
            "mean": jnp.zeros_like(params["bias"]),
            "var": jnp.ones_like(params["bias"]),
        }

    def caution(self, ctx: Context, *xs: jax.Array) -> str | None:
        x, rows = xs[0], meshes.row_sharding()
        # A sharded step is traced for all devices at once.
        devices = 1 if rows is None or ctx.axis_name else meshes.parts(rows.mesh, rows.spec[0])
        alone = not self.synchronized and math.prod(x.shape[:-1]) == devices
        return ONE_ROW if ctx.train and (alone or sees_one_row(ctx, x)) else None

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        return self._normalize(kernels.batch_norm, params, state, ctx, ctx.cast(xs[0]))

    def _normalize(
        self,
        kernel: Callable[..., kernels.BatchNormResult],
        params: Params,
        state: State,
        ctx: Context,
        x: jax.Array,
    ) -> Result:
        result = kernel(
            x,
            params["scale"],
            params["bias"],
            state["mean"],
            state["var"],
            train=ctx.train,
            epsilon=self.epsilon,
            momentum=self.momentum,
            mask=ctx.mask,
            axis_name=ctx.axis_name if self.synchronized else None,
            forward_mode=ctx.forward_mode,
        )
        new = {"mean": result.running_mean, "var": result.running_var}
        if ctx.train and not self.synchronized and ctx.axis_name is not None:
            new = _mean_of_devices(ctx, x, state, new)
        return Result(result.out, state=new)


def _mean_of_devices(ctx: Context, x: jax.Array, old: State, new: State) -> State:
    """The devices' running statistics, averaged with their numbers of entries as weights."""
    count = masking.entry_weights(x.shape[:-1], ctx.mask, None, jnp.float32).sum()
    count = jnp.where(count > 1, count, 0)  # with fewer, its statistics did not change
    total, *moves = summed_over(ctx.axis_name, count, *(count * (new[n] - old[n]) for n in new))
    return {
        name: (old[name] + move / jnp.maximum(total, 1)).astype(new[name].dtype)
        for name, move in zip(new, moves, strict=True)
    }


def _entries(ctx: Context, x: jax.Array) -> jax.Array | None:
    """The mask, unless it covers the very axis that is normalised."""
    return ctx.mask if ctx.mask is None or ctx.mask.ndim < x.ndim else ctx.row_mask


@dataclasses.dataclass(frozen=True)
class LayerNorm(_Norm):
    """`scale * (x - mean) / sqrt(var + epsilon) + bias` over the last axis of (batch, ..., n)."""

    def caution(self, ctx: Context, *xs: jax.Array) -> str | None:
        return ONE_FEATURE if ctx.train and xs[0].shape[-1] == 1 else None

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        return self._over_features(params, ctx, xs[0], centre=True)


@dataclasses.dataclass(frozen=True)
class RMSNorm(_Norm):
    """`scale * x / sqrt(mean(x**2) + epsilon)` over the last axis, with no centring and no bias."""

    def init(self, key: jax.Array, *xs: jax.ShapeDtypeStruct) -> tuple[Params, State]:
        return {"scale": jnp.ones(feature_count(xs[0]), jnp.float32)}, {}

    def caution(self, ctx: Context, *xs: jax.Array) -> str | None:
        one = ctx.train and xs[0].shape[-1] == 1
        return "keeps only the sign of its input's one feature. Remove it." if one else None

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        return self._over_features(params, ctx, xs[0], centre=False)


@dataclasses.dataclass(frozen=True)
class GroupNorm(_Norm):
    """Normalises each row over each of `groups` runs of channels and all unmasked positions.

    It takes (batch, ..., channels) and keeps that shape; `scale` and `bias` are (channels,).
    """

    groups: int

    def __post_init__(self) -> None:
        check_sizes(self, "groups")

    def init(self, key: jax.Array, *xs: jax.ShapeDtypeStruct) -> tuple[Params, State]:
        if feature_count(xs[0]) % self.groups:
            raise ValueError(f"groups={self.groups} must divide its {xs[0].shape[-1]} channels.")
        return super().init(key, *xs)

    def caution(self, ctx: Context, *xs: jax.Array) -> str | None:
        if ctx.train and math.prod(xs[0].shape[1:]) == self.groups:
            return _ONE_VALUE.format("since each group has one", "Use fewer groups, or BatchNorm")
        return None

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        x, (mask,) = masking.at_least_float32(xs[0]), ctx.masks
        places, width = tuple(range(1, x.ndim - 1)), x.shape[-1] // self.groups

        def group_sums(values: jax.Array) -> jax.Array:
            """Each channel's group total, in two sums, since XLA is slow to do both at once."""
            sums = masking.fill(values, mask).sum(places, keepdims=True)
            by_group = sums.reshape(*sums.shape[:-1], self.groups, width).sum(-1)
            return jnp.repeat(by_group, width, axis=-1)

        whole = math.prod(x.shape[1:]) // self.groups
        count = whole if mask is None else jnp.maximum(group_sums(jnp.ones_like(x)), 1)
        centred = masking.fill(x - group_sums(x) / count, mask)
        rows = ctx.mask if ctx.mask is None else ctx.mask.reshape(len(x), -1).any(1)
        scale = inverse_root(group_sums(jnp.square(centred)) / count, self.epsilon, rows)
        y = centred * (scale * trailing(params["scale"], scale))
        return Result(ctx.cast(add_bias(params, y)))
