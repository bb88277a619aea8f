"""Convolutions over images (NHWC) and sequences."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdl import kernels
from jaxdl._util import masking
from jaxdl.kernels.geometry import Padding, Size, as_edges, as_pair, pad_image
from jaxdl.layers.activations import ActivationLike, activate
from jaxdl.layers.base import Carry, Context, Params, Result, State
from jaxdl.layers.checks import check_sizes, expect_rank, store_tuples
from jaxdl.layers.images import as_images, image_channels
from jaxdl.layers.weighted import Weighted, add_bias, with_kernel


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Convolution(Weighted):
    stride: Size = 1
    padding: Padding = "SAME"
    dilation: Size = 1
    activation: ActivationLike | None = None
    use_bias: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        counts = [n for n in ("filters", "groups", "multiplier") if hasattr(self, n)]
        check_sizes(self, *counts)
        store_tuples(self, "kernel_size", "stride", "padding", "dilation")
        for field in ("kernel_size", "stride", "dilation"):
            self._pair(field)

    def _pair(self, field: str) -> tuple[int, int]:
        return as_pair(getattr(self, field), f"{type(self).__name__}: {field}")

    def _convolve(self, ctx: Context, x: jax.Array, kernel: jax.Array, groups: int) -> jax.Array:
        return kernels.conv2d(
            as_images(ctx, x),
            ctx.cast(kernel),
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=groups,
            forward_mode=ctx.forward_mode,
        )

    def _finish(self, params: Params, y: jax.Array, real: jax.Array | None) -> jax.Array:
        return activate(self.activation, add_bias(params, y), real)


def _per_group(channels: int, filters: int, groups: int) -> int:
    if channels % groups or filters % groups:
        raise ValueError(
            f"groups={groups} must divide both its {channels} input channels and {filters} filters."
        )
    return channels // groups


@dataclasses.dataclass(frozen=True)
class Conv2D(_Convolution):
    """A convolution over images, with an HWIO `kernel`. The options are `kernels.conv2d`'s."""

    filters: int
    kernel_size: Size
    _: dataclasses.KW_ONLY
    groups: int = 1

    def init(self, key: jax.Array, *xs: Any) -> tuple[Params, State]:
        channels = _per_group(image_channels(xs[0]), self.filters, self.groups)
        shape = (*self._pair("kernel_size"), channels, self.filters)
        return self.new_affine(key, shape, self.use_bias), {}

    def apply(self, params: Params, state: State, ctx: Context, *xs: Any) -> Result:
        y = with_kernel(params, lambda k: self._convolve(ctx, xs[0], k, self.groups), self.groups)
        return Result(self._finish(params, y, ctx.mask))


@dataclasses.dataclass(frozen=True)
class DepthwiseConv2D(_Convolution):
    """Convolves each channel alone, with `multiplier` filters of its own."""

    kernel_size: Size
    _: dataclasses.KW_ONLY
    multiplier: int = 1

    def init(self, key: jax.Array, *xs: Any) -> tuple[Params, State]:
        shape = (*self._pair("kernel_size"), 1, image_channels(xs[0]) * self.multiplier)
        return self.new_affine(key, shape, self.use_bias), {}

    def apply(self, params: Params, state: State, ctx: Context, *xs: Any) -> Result:
        y = self._convolve(ctx, xs[0], params["kernel"], xs[0].shape[-1])
        return Result(self._finish(params, y, ctx.mask))


@dataclasses.dataclass(frozen=True)
class SeparableConv2D(_Convolution):
    """A depthwise convolution (`depthwise_kernel`), then a 1x1 one (`kernel`)."""

    filters: int
    kernel_size: Size
    _: dataclasses.KW_ONLY
    multiplier: int = 1

    def init(self, key: jax.Array, *xs: Any) -> tuple[Params, State]:
        first, second = jax.random.split(key)
        between = image_channels(xs[0]) * self.multiplier
        return {
            "depthwise_kernel": self.new_kernel(first, (*self._pair("kernel_size"), 1, between)),
            **self.new_affine(second, (1, 1, between, self.filters), self.use_bias),
        }, {}

    def apply(self, params: Params, state: State, ctx: Context, *xs: Any) -> Result:
        y = self._convolve(ctx, xs[0], params["depthwise_kernel"], xs[0].shape[-1])
        z = with_kernel(
            params,
            lambda kernel: kernels.conv2d(y, ctx.cast(kernel), forward_mode=ctx.forward_mode),
        )
        return Result(self._finish(params, z, ctx.mask))


@dataclasses.dataclass(frozen=True)
class Conv2DTranspose(_Convolution):
    """The adjoint of a convolution, which enlarges images by `stride`.

    "SAME" gives `stride` times the size. Numbers crop the full result, like PyTorch's padding.
    `kernel` is (height, width, input channels, filters), oriented as in PyTorch and Keras.
    """

    filters: int
    kernel_size: Size

    def init(self, key: jax.Array, *xs: Any) -> tuple[Params, State]:
        shape = (*self._pair("kernel_size"), image_channels(xs[0]), self.filters)
        return self.new_affine(key, shape, self.use_bias), {}

    def apply(self, params: Params, state: State, ctx: Context, *xs: Any) -> Result:
        stride, dilation = self._pair("stride"), self._pair("dilation")
        rows, columns = (
            self._edges(axis, dilation[axis] * (size - 1) + 1, stride[axis])
            for axis, size in enumerate(self._pair("kernel_size"))
        )
        convolve = functools.partial(
            kernels.conv2d,
            pad_image(as_images(ctx, xs[0]), (rows, columns), spread=stride),
            padding="VALID",
            dilation=dilation,
            forward_mode=ctx.forward_mode,
        )
        y = with_kernel(params, lambda kernel: convolve(lax.rev(ctx.cast(kernel), (0, 1))))
        return Result(self._finish(params, y, ctx.mask))

    def _edges(self, axis: int, extent: int, stride: int) -> tuple[int, int]:
        mode = self.padding.upper() if isinstance(self.padding, str) else None
        if mode == "SAME":
            low = max(extent - stride, 0) // 2
            high = extent - stride - low
        elif mode == "VALID":
            low, high = 0, min(extent - stride, 0)
        else:
            low, high = as_edges(self.padding, "padding")[axis]
        return extent - 1 - low, extent - 1 - high


@dataclasses.dataclass(frozen=True)
class Conv1D(_Convolution):
    """A convolution over time, with a (size, input features, filters) `kernel`.

    `padding` is "SAME", "CAUSAL", "VALID", an int or (before, after). "SAME" centres the window
    on every `stride`-th step, so that the result does not depend on how long the padding is.
    """

    filters: int
    kernel_size: int
    _: dataclasses.KW_ONLY
    stride: int = 1
    dilation: int = 1
    groups: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sizes(self, "kernel_size", "stride", "dilation")
        self._edges()

    def _edges(self) -> tuple[int, int]:
        reach = self.dilation * (self.kernel_size - 1)
        named = {"SAME": (reach // 2, reach - reach // 2), "CAUSAL": (reach, 0), "VALID": (0, 0)}
        padding: Any = self.padding
        padding = named.get(padding.upper(), padding) if isinstance(padding, str) else padding
        edges = (padding, padding) if isinstance(padding, int) else padding
        if not isinstance(edges, tuple) or len(edges) != 2 or min(edges) < 0 or sum(edges) > reach:
            raise ValueError(
                "Conv1D: padding must be 'SAME', 'CAUSAL', 'VALID', an int or (before, after), "
                f"adding at most {reach} steps in all; got {self.padding!r}."
            )
        return edges

    def init(self, key: jax.Array, *xs: Any) -> tuple[Params, State]:
        expect_rank(xs[0], "batch", "time", "features")
        features = _per_group(xs[0].shape[-1], self.filters, self.groups)
        return self.new_affine(key, (self.kernel_size, features, self.filters), self.use_bias), {}

    def init_carry(self, max_length: int | None, *xs: Any) -> Carry:
        reach, (rows, _, features) = self.dilation * (self.kernel_size - 1), xs[0].shape
        if self.stride != 1 or self._edges() != (reach, 0):
            raise ValueError("it can be stepped only with padding='CAUSAL' and stride=1.")
        return {"steps": jnp.zeros((rows, reach, features), xs[0].dtype)} if reach else {}

    def apply(self, params: Params, state: State, ctx: Context, *xs: Any) -> Result:
        (mask,), edges, carry = ctx.masks, self._edges(), ctx.carry
        x = masking.fill(ctx.cast(xs[0]), mask)
        if carry is not None:  # the last steps take the place of the padding
            x = jnp.concatenate([ctx.cast(carry["steps"]), x], axis=1)
            edges, carry = (0, 0), {"steps": x[:, -edges[0] :]}
        convolve = functools.partial(
            kernels.conv2d,
            x[:, None],
            stride=(1, self.stride),
            padding=((0, 0), edges),
            dilation=(1, self.dilation),
            groups=self.groups,
            forward_mode=ctx.forward_mode,
        )
        y = with_kernel(params, lambda kernel: convolve(ctx.cast(kernel)[None])[:, 0], self.groups)
        if mask is not None and mask.ndim == 2:
            # An output step is real if the sequence alone, unpadded, would have produced it.
            needed = self.dilation * (self.kernel_size - 1) + 1 - sum(self._edges())
            mask = lax.reduce_window(
                mask, True, lax.bitwise_and, (1, needed), (1, self.stride), "VALID"
            )
        y = self._finish(params, y, masking.combine(mask, ctx.row_mask))
        return Result(y, mask=mask, carry=carry)
