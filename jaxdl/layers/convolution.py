"""Convolutions over sequences, images (NHWC) and volumes (NDHWC)."""

import dataclasses
import functools
import operator
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxdl import kernels
from jaxdl._util import masking
from jaxdl.kernels import dimensions
from jaxdl.kernels.geometry import Edges, Padding, Pair, Size, Sizes, as_edges, as_sizes
from jaxdl.layers.activations import ActivationLike, activate
from jaxdl.layers.base import Carry, Context, Params, Result, State
from jaxdl.layers.checks import check_sizes, store_tuples
from jaxdl.layers.weighted import Weighted, add_bias, with_kernel
from jaxdl.layers.windows import NOT_STEPPED, as_input, channels_of, resized_mask, time_edges


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Convolution(Weighted):
    stride: Size = 1
    padding: Padding = "SAME"
    dilation: Size = 1
    activation: ActivationLike | None = None
    use_bias: bool = True

    _rank: ClassVar[int] = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        counts = [n for n in ("filters", "groups", "multiplier") if hasattr(self, n)]
        check_sizes(self, *counts)
        store_tuples(self, "kernel_size", "stride", "padding", "dilation")
        for field in ("kernel_size", "stride", "dilation"):
            if self._rank == 1:
                check_sizes(self, field)
            self._sizes(field)

    def _sizes(self, field: str, or_zero: bool = False) -> Sizes:
        what = f"{type(self).__name__}: {field}"
        return as_sizes(getattr(self, field), what, self._rank, or_zero=or_zero)

    def _new_filters(
        self, key: jax.Array, x: jax.ShapeDtypeStruct, filters: int, groups: int = 1
    ) -> Params:
        channels = _per_group(channels_of(x, self._rank), filters, groups)
        return self.new_affine(key, (*self._sizes("kernel_size"), channels, filters), self.use_bias)

    def _convolve(self, ctx: Context, x: jax.Array, kernel: jax.Array, groups: int) -> jax.Array:
        return dimensions.convolve(
            as_input(ctx, x, self._rank),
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
class _Grouped(_Convolution):
    filters: int
    kernel_size: Size
    _: dataclasses.KW_ONLY
    groups: int = 1

    def init(self, key: jax.Array, *xs: jax.ShapeDtypeStruct) -> tuple[Params, State]:
        return self._new_filters(key, xs[0], self.filters, self.groups), {}

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        y = with_kernel(params, lambda k: self._convolve(ctx, xs[0], k, self.groups), self.groups)
        return Result(self._finish(params, y, ctx.mask))


@dataclasses.dataclass(frozen=True)
class Conv2D(_Grouped):
    """A convolution over images, with a (height, width, channels / groups, filters) `kernel`.

    (batch, height, width, channels) -> (batch, new height, new width, filters). The options are
    `kernels.conv2d`'s. With "SAME" padding a new size is `ceil(size / stride)`.

    Example:
      >>> from jaxdl import Sequential
      >>> net = Sequential([Conv2D(16, 3, stride=2, activation="relu")])
      >>> net.summary(jnp.zeros((8, 28, 28, 1))).nodes[-1].shape
      (8, 14, 14, 16)
    """


@dataclasses.dataclass(frozen=True)
class Conv3D(_Grouped):
    """A convolution over volumes, (batch, depth, height, width, channels), with a DHWIO `kernel`.

    The options are `Conv2D`'s, for three axes.
    """

    _rank = 3


@dataclasses.dataclass(frozen=True)
class DepthwiseConv2D(_Convolution):
    """Convolves each channel alone, with `multiplier` filters of its own.

    (batch, height, width, channels) -> (batch, new height, new width, channels * multiplier).
    """

    kernel_size: Size
    _: dataclasses.KW_ONLY
    multiplier: int = 1

    def init(self, key: jax.Array, *xs: jax.ShapeDtypeStruct) -> tuple[Params, State]:
        shape = (*self._sizes("kernel_size"), 1, channels_of(xs[0], 2) * self.multiplier)
        return self.new_affine(key, shape, self.use_bias), {}

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        y = self._convolve(ctx, xs[0], params["kernel"], xs[0].shape[-1])
        return Result(self._finish(params, y, ctx.mask))


@dataclasses.dataclass(frozen=True)
class SeparableConv2D(_Convolution):
    """A depthwise convolution (`depthwise_kernel`), then a 1x1 one (`kernel`).

    (batch, height, width, channels) -> (batch, new height, new width, filters).
    """

    filters: int
    kernel_size: Size
    _: dataclasses.KW_ONLY
    multiplier: int = 1

    def init(self, key: jax.Array, *xs: jax.ShapeDtypeStruct) -> tuple[Params, State]:
        first, second = jax.random.split(key)
        between = channels_of(xs[0], 2) * self.multiplier
        return {
            "depthwise_kernel": self.new_kernel(first, (*self._sizes("kernel_size"), 1, between)),
            **self.new_affine(second, (1, 1, between, self.filters), self.use_bias),
        }, {}

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        y = self._convolve(ctx, xs[0], params["depthwise_kernel"], xs[0].shape[-1])
        z = with_kernel(
            params,
            lambda kernel: kernels.conv2d(y, ctx.cast(kernel), forward_mode=ctx.forward_mode),
        )
        return Result(self._finish(params, z, ctx.mask))


@dataclasses.dataclass(frozen=True)
class _Transposed(_Convolution):
    filters: int
    kernel_size: Size
    _: dataclasses.KW_ONLY
    output_padding: Size = 0

    _convolve_transposed = staticmethod(dimensions.convolve_transposed)  # ONNX export has its own

    def __post_init__(self) -> None:
        super().__post_init__()
        store_tuples(self, "output_padding")
        limits = tuple(map(max, self._sizes("stride"), self._sizes("dilation")))
        if any(map(operator.ge, self._sizes("output_padding", or_zero=True), limits)):
            raise ValueError(
                f"{type(self).__name__}: output_padding={self.output_padding} must be smaller "
                f"than stride={self.stride} or dilation={self.dilation}. For a larger output, use "
                "less padding."
            )

    def init(self, key: jax.Array, *xs: jax.ShapeDtypeStruct) -> tuple[Params, State]:
        return self._new_filters(key, xs[0], self.filters), {}

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        x, mask, stride = as_input(ctx, xs[0], self._rank), ctx.masks[0], self._sizes("stride")
        crops = self._crops()
        # How much longer than `stride` times the input each axis of the output is.
        changes = [r + 1 - s - sum(c) for r, s, c in zip(self._reach, stride, crops, strict=True)]
        if any(n * s + c < 1 for n, s, c in zip(x.shape[1:-1], stride, changes, strict=True)):
            raise ValueError(
                f"padding={self.padding} crops away all of its output for shape {x.shape}. "
                "Use less padding."
            )
        convolve = functools.partial(
            self._convolve_transposed,
            x,
            stride=stride,
            crops=crops,
            dilation=self._sizes("dilation"),
            forward_mode=ctx.forward_mode,
        )
        y = with_kernel(params, lambda kernel: convolve(ctx.cast(kernel)))
        if mask is not None and mask.ndim == 2:
            mask = resized_mask(jnp.repeat(mask, stride[0], axis=1), changes[0])
        return Result(self._finish(params, y, masking.combine(mask, ctx.row_mask)), mask=mask)

    @property
    def _reach(self) -> Sizes:
        sizes, dilation = self._sizes("kernel_size"), self._sizes("dilation")
        return tuple(d * (k - 1) for k, d in zip(sizes, dilation, strict=True))

    def _crops(self) -> Edges:
        """What is cut from the two ends of each axis of the full result; negative adds zeros."""
        spare = [r + 1 - s for r, s in zip(self._reach, self._sizes("stride"), strict=True)]
        mode = self.padding.upper() if isinstance(self.padding, str) else None
        if mode == "SAME":
            crops = tuple((max(n, 0) // 2, n - max(n, 0) // 2) for n in spare)
        elif mode == "VALID":
            crops = tuple((0, min(n, 0)) for n in spare)
        else:
            crops = self._given_crops()
        extra = self._sizes("output_padding", or_zero=True)
        return tuple((low, high - n) for (low, high), n in zip(crops, extra, strict=True))

    def _given_crops(self) -> Edges:
        return as_edges(self.padding, "padding", self._rank)


@dataclasses.dataclass(frozen=True)
class Conv2DTranspose(_Transposed):
    """The adjoint of a convolution, which enlarges images by `stride`.

    "SAME" gives `stride` times the size. Numbers crop the full result, like PyTorch's padding.
    Either way `output_padding` then gives that many more rows and columns, at the end.
    `kernel` is (height, width, input channels, filters), oriented as in PyTorch and Keras.

    (batch, height, width, channels) -> (batch, new height, new width, filters).
    """


@dataclasses.dataclass(frozen=True)
class Conv1DTranspose(_Transposed):
    """The adjoint of a convolution over time, which lengthens sequences and masks by `stride`.

    The options are `Conv2DTranspose`'s; `padding` is "SAME", "VALID", an int or (before, after).
    `kernel` is (size, input features, filters).

    (batch, time, features) -> (batch, new time, filters).
    """

    kernel_size: int
    _: dataclasses.KW_ONLY
    stride: int = 1
    dilation: int = 1
    output_padding: int = 0

    _rank = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._crops()

    def _given_crops(self) -> Edges:
        if isinstance(self.padding, str) or not (crop := time_edges(self.padding, 0)):
            raise ValueError(
                "Conv1DTranspose: padding must be 'SAME', 'VALID', an int or (before, after), "
                f"none negative; got {self.padding!r}."
            )
        return (crop,)

    def init_carry(self, max_length: int | None, *xs: jax.ShapeDtypeStruct) -> Carry:
        raise ValueError(NOT_STEPPED)


@dataclasses.dataclass(frozen=True)
class Conv1D(_Grouped):
    """A convolution over time, with a (size, input features, filters) `kernel`.

    `padding` is "SAME", "CAUSAL", "VALID", an int or (before, after). "SAME" centres the window
    on every `stride`-th step, so that the result does not depend on how long the padding is.

    (batch, time, features) -> (batch, new time, filters).
    """

    kernel_size: int
    _: dataclasses.KW_ONLY
    stride: int = 1
    dilation: int = 1

    _rank = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._edges()

    @property
    def _reach(self) -> int:
        return self.dilation * (self.kernel_size - 1)

    def _edges(self) -> Pair:
        edges = time_edges(self.padding, self._reach)
        if edges is None or sum(edges) > self._reach:
            raise ValueError(
                "Conv1D: padding must be 'SAME', 'CAUSAL', 'VALID', an int or (before, after), "
                f"adding at most {self._reach} steps in all; got {self.padding!r}."
            )
        return edges

    def init_carry(self, max_length: int | None, *xs: jax.ShapeDtypeStruct) -> Carry:
        reach, (rows, _, features) = self._reach, xs[0].shape
        if self.stride != 1 or self._edges() != (reach, 0):
            raise ValueError("it can be stepped only with padding='CAUSAL' and stride=1.")
        return {"steps": jnp.zeros((rows, reach, features), xs[0].dtype)} if reach else {}

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        x, edges, carry = as_input(ctx, xs[0], 1), self._edges(), ctx.carry
        if carry is not None:  # the last steps take the place of the padding
            x = jnp.concatenate([ctx.cast(carry["steps"]), x], axis=1)
            edges, carry = (0, 0), {"steps": x[:, -edges[0] :]}
        convolve = functools.partial(
            dimensions.convolve,
            x,
            stride=self.stride,
            padding=(edges,),
            dilation=self.dilation,
            groups=self.groups,
            forward_mode=ctx.forward_mode,
        )
        y = with_kernel(params, lambda kernel: convolve(ctx.cast(kernel)), self.groups)
        mask = resized_mask(ctx.masks[0], sum(self._edges()) - self._reach, self.stride)
        y = self._finish(params, y, masking.combine(mask, ctx.row_mask))
        return Result(y, mask=mask, carry=carry)


CONVOLUTIONS = (
    *(Conv1D, Conv2D, Conv3D, DepthwiseConv2D, SeparableConv2D),
    *(Conv1DTranspose, Conv2DTranspose),
)
