"""2-D convolution and its two adjoints."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.typing import ArrayLike

from jaxdl._util.masking import at_least_float32
from jaxdl.kernels import operands
from jaxdl.kernels.conv import cpu, vendor
from jaxdl.kernels.conv.vendor import Conv
from jaxdl.kernels.geometry import Padding, Size, place_window
from jaxdl.kernels.inspection import joint_program, program
from jaxdl.kernels.operands import from_hwio, from_nhwc, to_hwio, to_nhwc
from jaxdl.kernels.reverse_mode import reverse_only

# Per pass: the vendor's algorithm, then the layout conversions of its two operands and its result.
_PASSES = {
    "conv2d": (vendor.forward, to_nhwc, to_hwio, from_nhwc),
    "conv2d_backward_data": (vendor.backward_data, to_hwio, to_nhwc, from_nhwc),
    "conv2d_backward_filter": (vendor.backward_filter, to_nhwc, to_nhwc, from_hwio),
}
_GRADIENTS = ("conv2d_backward_data", "conv2d_backward_filter")
_MaybePair = tuple[jax.Array | None, jax.Array | None]  # for the images and the filters


def conv2d(
    x: ArrayLike,
    w: ArrayLike,
    *,
    stride: Size = 1,
    padding: Padding = "SAME",
    dilation: Size = 1,
    groups: int = 1,
    layout: str = "NHWC",
    forward_mode: bool = False,
) -> jax.Array:
    """Cross-correlates images with filters.

    With stride 1 and no padding, `out[n, i, j, o]` is the sum over `a`, `b` and `c` of
    `x[n, i + a, j + b, c] * w[a, b, c, o]`.

    Args:
      x: images, NHWC (or NCHW with `layout="NCHW"`).
      w: filters, HWIO (or OIHW), where I is the images' channels divided by `groups`.
      stride: an int or (height, width).
      padding: "SAME", "VALID", an int, (height, width) or ((top, bottom), (left, right)).
      dilation: the distance between the filter's taps, an int or (height, width).
      groups: splits channels and filters into this many independent convolutions.
      layout: "NHWC" or "NCHW".
      forward_mode: use JAX's own derivative rules, which allow `jax.jvp`.

    Returns:
      (batch, new height, new width, filters), or NCHW.

    Example:
      >>> x, w = jnp.ones((1, 5, 5, 2)), jnp.ones((3, 3, 2, 4))
      >>> y = conv2d(x, w, padding="VALID")
      >>> y.shape, float(y.max())
      ((1, 3, 3, 4), 18.0)
    """
    x, w = operands.vary_alike(*operands.as_floats(x, w))
    conv = _describe("conv2d", x.shape, w.shape, stride, padding, dilation, groups, layout)
    # The tuned algorithms reshape the batch, which an explicit mesh does not allow.
    if forward_mode or any(any(jax.typeof(array).sharding.spec) for array in (x, w)):
        return _run("conv2d", conv, layout, x, w, algorithm="plain")
    return _conv2d(conv, layout, *reverse_only(x, w))


def conv2d_backward_data(
    w: ArrayLike,
    dout: ArrayLike,
    input_shape: Sequence[int],
    *,
    stride: Size = 1,
    padding: Padding = "SAME",
    dilation: Size = 1,
    groups: int = 1,
    layout: str = "NHWC",
) -> jax.Array:
    """The gradient of `conv2d` for images of `input_shape`, given that of its output.

    `w` is as for `conv2d`, `dout` has the shape of its output, and the result `input_shape`.
    """
    op = "conv2d_backward_data"
    w, dout = operands.vary_alike(*operands.as_floats(w, dout))
    conv = _describe(op, input_shape, w.shape, stride, padding, dilation, groups, layout)
    operands.check_dout(op, dout, (input_shape[0], *conv.window.out, conv.filters), layout)
    return _run(op, conv, layout, w, dout)


def conv2d_backward_filter(
    x: ArrayLike,
    dout: ArrayLike,
    filter_shape: Sequence[int],
    *,
    stride: Size = 1,
    padding: Padding = "SAME",
    dilation: Size = 1,
    groups: int = 1,
    layout: str = "NHWC",
) -> jax.Array:
    """The gradient of `conv2d` for filters of `filter_shape`, summed over the batch.

    `x` is as for `conv2d`, `dout` has the shape of its output, and the result `filter_shape`.
    """
    op = "conv2d_backward_filter"
    x, dout = operands.vary_alike(*operands.as_floats(x, dout))
    conv = _describe(op, x.shape, filter_shape, stride, padding, dilation, groups, layout)
    operands.check_dout(op, dout, (x.shape[0], *conv.window.out, conv.filters), layout)
    return _run(op, conv, layout, x, dout)


def _describe(
    op: str,
    x_shape: Sequence[int],
    w_shape: Sequence[int],
    stride: Size,
    padding: Padding,
    dilation: Size,
    groups: int,
    layout: str,
) -> Conv:
    _, *image, channels = operands.image_shape(op, "the input", x_shape, layout)
    *size, per_group, filters = operands.filter_shape(op, w_shape, layout)
    if groups < 1 or channels % groups or filters % groups or 0 in (channels, filters):
        raise ValueError(
            f"{op}: groups={groups} must divide both the input's {channels} channels and the "
            f"{filters} filters, and none of the three may be 0."
        )
    if per_group * groups != channels:
        raise ValueError(
            f"{op}: the input {tuple(x_shape)} ({layout}) has {channels} channels, but the filter "
            f"{tuple(w_shape)} with groups={groups} takes {per_group * groups}. Check the layout: "
            "NHWC goes with HWIO filters, NCHW with OIHW."
        )
    return Conv(place_window(op, image, size, stride, padding, dilation), channels, filters, groups)


def _run(
    op: str, conv: Conv, layout: str, a: jax.Array, b: jax.Array, algorithm: str | None = None
) -> jax.Array:
    images = len(b if op == "conv2d_backward_data" else a)
    algorithm = algorithm or cpu.choose(op, conv, images)
    run = program(_pass, op, algorithm, _flops_per_output(op, conv, images))
    return run((op, algorithm, conv, layout), a, b)


def _flops_per_output(op: str, conv: Conv, images: int) -> float:
    positions = math.prod(conv.window.out)
    if op == "conv2d":
        return 2 * conv.window.taps * conv.channels // conv.groups
    if op == "conv2d_backward_data":
        per_position = 2 * conv.window.taps * conv.filters // conv.groups
        return per_position * positions / math.prod(conv.window.image)
    return 2 * images * positions


def _pass(static: tuple[str, str, Conv, str], a: jax.Array, b: jax.Array) -> jax.Array:
    op, algorithm, conv, layout = static
    plain, convert_a, convert_b, convert_result = _PASSES[op]
    tuned = plain if algorithm == "plain" else cpu.ALGORITHMS[op][algorithm]

    def on_cpu(a: jax.Array, b: jax.Array) -> jax.Array:
        # Vendor convolutions accumulate half floats in float32 by themselves.
        return tuned(conv, at_least_float32(a), at_least_float32(b)).astype(a.dtype)

    a, b = convert_a(a, layout), convert_b(b, layout)
    elsewhere = functools.partial(plain, conv)
    if any(n == 0 for n in (*a.shape, *b.shape)):  # an empty batch
        return convert_result(jnp.zeros_like(elsewhere(a, b)), layout)
    return convert_result(lax.platform_dependent(a, b, cpu=on_cpu, default=elsewhere), layout)


def _both_gradients(
    static: tuple[str, Conv, str], w: jax.Array, dout: jax.Array, x: jax.Array, _: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Takes the operands of one pass and then those of the other, as `explain` reads them."""
    algorithm, conv, layout = static

    def on_cpu(*arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
        dx, dw = cpu.BOTH_GRADIENTS[algorithm](conv, *map(at_least_float32, arrays))
        return dx.astype(x.dtype), dw.astype(w.dtype)

    def elsewhere(dout: jax.Array, w: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return vendor.backward_data(conv, w, dout), vendor.backward_filter(conv, x, dout)

    arrays = to_nhwc(dout, layout), to_hwio(w, layout), to_nhwc(x, layout)
    dx, dw = lax.platform_dependent(*arrays, cpu=on_cpu, default=elsewhere)
    return from_nhwc(dx, layout), from_hwio(dw, layout)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _conv2d(conv: Conv, layout: str, x: jax.Array, w: jax.Array) -> jax.Array:
    return _run("conv2d", conv, layout, x, w)


def _conv2d_forward(
    conv: Conv, layout: str, x: CustomVJPPrimal, w: CustomVJPPrimal
) -> tuple[jax.Array, _MaybePair]:
    # Each operand is kept only if the other needs a gradient; a first layer's images do not.
    kept = (x.value if w.perturbed else None, w.value if x.perturbed else None)
    return _run("conv2d", conv, layout, x.value, w.value), kept


def _conv2d_backward(
    conv: Conv, layout: str, kept: _MaybePair, dout: jax.Array | SymbolicZero
) -> _MaybePair:
    if isinstance(dout, SymbolicZero):
        return None, None
    x, w = kept
    algorithm, other = (cpu.choose(op, conv, len(dout)) for op in _GRADIENTS)
    if x is not None and w is not None and algorithm == other in cpu.BOTH_GRADIENTS:
        passes = [(op, algorithm, _flops_per_output(op, conv, len(dout))) for op in _GRADIENTS]
        return joint_program(_both_gradients, passes)((algorithm, conv, layout), w, dout, x, dout)
    return (
        None if w is None else _run("conv2d_backward_data", conv, layout, w, dout),
        None if x is None else _run("conv2d_backward_filter", conv, layout, x, dout),
    )


_conv2d.defvjp(_conv2d_forward, _conv2d_backward, symbolic_zeros=True)
