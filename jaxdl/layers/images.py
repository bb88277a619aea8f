"""Layers that resize images (NHWC)."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxdl.kernels.blocking import stored_on_cpu
from jaxdl.kernels.geometry import Padding, Size, as_edges, as_sizes, pad_image
from jaxdl.layers.base import BuiltIn, Context, Params, Result, State
from jaxdl.layers.checks import check_choice, store_tuples
from jaxdl.layers.windows import as_input


@dataclasses.dataclass(frozen=True)
class Upsampling2D(BuiltIn):
    """Enlarges images by whole factors, with `method` "nearest" or "bilinear".

    (batch, height, width, channels) -> (batch, height * size, width * size, channels).
    """

    size: Size = 2
    _: dataclasses.KW_ONLY
    method: str = "nearest"

    def __post_init__(self) -> None:
        store_tuples(self, "size")
        as_sizes(self.size, "Upsampling2D: size")
        check_choice(self, "method", ("nearest", "bilinear"))

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        x, (down, across) = as_input(ctx, xs[0], 2), as_sizes(self.size, "size")
        shape = (x.shape[0], x.shape[1] * down, x.shape[2] * across, x.shape[3])
        if self.method == "bilinear":
            return Result(jax.image.resize(x, shape, "bilinear"))

        def repeat(x: jax.Array) -> jax.Array:
            # The gradient of a stack adds up slices, which is faster than a reduction.
            return jnp.stack([jnp.stack([x] * across, 3)] * down, 2)

        # Stored, or XLA would recompute the previous layer for each copy of a pixel.
        return Result(stored_on_cpu(repeat, x).reshape(shape))


@dataclasses.dataclass(frozen=True)
class ZeroPadding2D(BuiltIn):
    """Adds zeros around images: an int, (height, width) or ((top, bottom), (left, right)).

    (batch, height, width, channels) grows by `top + bottom` rows and `left + right` columns.
    """

    padding: Padding

    def __post_init__(self) -> None:
        store_tuples(self, "padding")
        as_edges(self.padding, "ZeroPadding2D: padding")

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        return Result(pad_image(as_input(ctx, xs[0], 2), as_edges(self.padding, "padding")))


@dataclasses.dataclass(frozen=True)
class Cropping2D(BuiltIn):
    """Cuts the edges off images: an int, (height, width) or ((top, bottom), (left, right)).

    (batch, height, width, channels) loses `top + bottom` rows and `left + right` columns.
    """

    cropping: Padding

    def __post_init__(self) -> None:
        store_tuples(self, "cropping")
        as_edges(self.cropping, "Cropping2D: cropping")

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        x = as_input(ctx, xs[0], 2)
        (top, bottom), (left, right) = as_edges(self.cropping, "cropping")
        height, width = x.shape[1:3]
        if top + bottom >= height or left + right >= width:
            raise ValueError(f"cropping {self.cropping} leaves nothing of {height}x{width} images.")
        return Result(x[:, top : height - bottom, left : width - right])
