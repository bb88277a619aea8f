"""The grid's shapes. Batches are cut down until a forward pass is about 2 GFLOP at most."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdl import kernels


@dataclasses.dataclass(frozen=True)
class Case:
    """A layer of the network `source`, on images of shape `x` (NHWC).

    `ours` and `stock` take arrays of the `shapes`. `torch` takes `torch.nn.functional` before
    them, and NCHW images and OIHW filters.
    """

    source: str
    x: tuple[int, int, int, int]

    @property
    def name(self) -> str:
        return f"{self.source}: {self.operation}, {'x'.join(map(str, self.x))}"

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return (self.x,)

    @property
    def output_shape(self) -> tuple[int, ...]:
        arguments = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in self.shapes)
        return jax.eval_shape(self.stock, *arguments).shape

    @property
    def flops(self) -> int:
        """Of the forward and backward passes. Only those of a convolution are counted."""
        return 0

    @property
    def values_moved(self) -> int:
        """At the least: each operand, the result and their gradients, read or written once."""
        return 2 * sum(map(math.prod, (*self.shapes, self.output_shape)))

    def arrays(self, dtype: str = "float32") -> list[np.ndarray]:
        """Random operands, then the result's gradient. Vectors stay float32, as params do."""
        rng = np.random.default_rng(0)
        drawn = [rng.standard_normal(s, np.float32) for s in (*self.shapes, self.output_shape)]
        return [array if array.ndim == 1 else array.astype(jnp.dtype(dtype)) for array in drawn]


@dataclasses.dataclass(frozen=True)
class Conv(Case):
    """Without `padding`, it is padded by half the filter's reach on each side."""

    size: int | tuple[int, int]
    filters: int
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    padding: int | None = None

    @property
    def window(self) -> tuple[int, int]:
        return (self.size, self.size) if isinstance(self.size, int) else self.size

    @property
    def operation(self) -> str:
        depthwise = self.groups == self.x[3] > 1
        return (
            f"{'depthwise' if depthwise else 'conv'} {self.window[0]}x{self.window[1]}"
            + f"/{self.stride}" * (self.stride > 1)
            + f" dilated {self.dilation}" * (self.dilation > 1)
            + f" in {self.groups} groups" * (self.groups > 1 and not depthwise)
            + f" to {self.filters}" * (not depthwise)
        )

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return self.x, (*self.window, self.x[3] // self.groups, self.filters)

    @property
    def flops(self) -> int:
        return 3 * 2 * math.prod(self.output_shape) * math.prod(self.shapes[1][:3])

    @property
    def options(self) -> dict[str, Any]:
        halves = tuple(self.dilation * (size // 2) for size in self.window)
        padding = halves if self.padding is None else (self.padding,) * 2
        return {n: getattr(self, n) for n in ("stride", "dilation", "groups")} | {
            "padding": padding
        }

    def ours(self, x, w):
        return kernels.conv2d(x, w, **self.options)

    def stock(self, x, w):
        return lax.conv_general_dilated(
            x,
            w,
            (self.stride,) * 2,
            [(edge, edge) for edge in self.options["padding"]],
            rhs_dilation=(self.dilation,) * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=self.groups,
        )

    def torch(self, F, x, w):
        return F.conv2d(x, w, **self.options)


def depthwise(source: str, x: tuple[int, int, int, int], size: int, **options: int) -> Conv:
    return Conv(source, x, size, x[3], groups=x[3], **options)


@dataclasses.dataclass(frozen=True)
class Pool(Case):
    """`kind` is "max" or "avg"."""

    kind: str
    size: int
    stride: int
    padding: int = 0

    @property
    def operation(self) -> str:
        return f"{self.kind} pool {self.size}x{self.size}/{self.stride}"

    def ours(self, x):
        pool = getattr(kernels, f"{self.kind}_pool")
        return pool(x, self.size, stride=self.stride, padding=self.padding)

    def stock(self, x):
        window, strides = (1, self.size, self.size, 1), (1, self.stride, self.stride, 1)
        edges = [(edge, edge) for edge in (0, self.padding, self.padding, 0)]
        if self.kind == "max":
            return lax.reduce_window(x, -jnp.inf, lax.max, window, strides, edges)
        return lax.reduce_window(x, 0.0, lax.add, window, strides, edges) / self.size**2

    def torch(self, F, x):
        return getattr(F, f"{self.kind}_pool2d")(x, self.size, self.stride, self.padding)


@dataclasses.dataclass(frozen=True)
class BatchNorm(Case):
    operation = "batch norm"

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return self.x, self.x[3:], self.x[3:]

    def ours(self, x, scale, bias):
        return kernels.batch_norm(x, scale, bias, bias, scale, train=True).out

    def stock(self, x, scale, bias):
        wide = x.astype(jnp.float32)
        mean, var = (f(wide, (0, 1, 2), keepdims=True) for f in (jnp.mean, jnp.var))
        scale, bias = scale.reshape(mean.shape), bias.reshape(mean.shape)
        return ((wide - mean) * (lax.rsqrt(var + 1e-5) * scale) + bias).astype(x.dtype)

    def torch(self, F, x, scale, bias):
        return F.batch_norm(x, None, None, scale, bias, training=True)


CASES = [
    Conv("LeNet-5", (256, 32, 32, 1), 5, 6, padding=0),
    Conv("LeNet-5", (256, 14, 14, 6), 5, 16, padding=0),
    Conv("MNIST CNN", (128, 28, 28, 1), 3, 32),
    Conv("MNIST CNN", (128, 14, 14, 32), 3, 64),
    Conv("DQN", (32, 20, 20, 32), 4, 64, stride=2, padding=0),
    Conv("DCGAN", (16, 32, 32, 64), 4, 128, stride=2, padding=1),
    Conv("CIFAR VGG", (64, 32, 32, 3), 3, 32),
    Conv("CIFAR VGG", (48, 32, 32, 32), 3, 64),
    Conv("CIFAR VGG", (64, 8, 8, 128), 3, 128),
    Conv("CIFAR VGG", (64, 2, 2, 512), 3, 512),
    Conv("VGG-16", (1, 224, 224, 3), 3, 64),
    Conv("VGG-16", (2, 14, 14, 512), 3, 512),
    Conv("ResNet-20", (128, 32, 32, 16), 3, 16),
    Conv("ResNet-20", (128, 32, 32, 16), 3, 32, stride=2),
    Conv("ResNet-20", (256, 8, 8, 64), 3, 64),
    Conv("ResNet-18", (4, 224, 224, 3), 7, 64, stride=2),
    Conv("ResNet-18", (1, 56, 56, 64), 3, 64),
    Conv("ResNet-18", (8, 28, 28, 128), 3, 256, stride=2),
    Conv("ResNet-18", (16, 56, 56, 64), 1, 128, stride=2),
    Conv("ResNet-18", (1, 7, 7, 512), 3, 512),
    Conv("ResNet-50", (8, 56, 56, 64), 1, 256),
    Conv("ResNet-50", (8, 28, 28, 512), 1, 128),
    Conv("GoogLeNet", (16, 28, 28, 32), 5, 96),
    Conv("Inception-v3", (16, 17, 17, 128), (1, 7), 128),
    Conv("U-Net", (1, 388, 388, 64), 1, 2),
    Conv("DeepLab-v3", (1, 33, 33, 256), 3, 256, dilation=2),
    Conv("ENet", (4, 64, 64, 32), 3, 32, dilation=8),
    Conv("AlexNet", (4, 27, 27, 96), 5, 256, groups=2),
    Conv("ResNeXt-50", (4, 56, 56, 128), 3, 128, groups=32),
    Conv("ShuffleNet", (16, 28, 28, 240), 1, 60, groups=3),
    Conv("MobileNet-v2", (16, 56, 56, 24), 1, 144),
    depthwise("MobileNet-v1", (4, 112, 112, 32), 3),
    depthwise("MobileNet-v1", (4, 112, 112, 64), 3, stride=2),
    depthwise("MobileNet-v1", (16, 14, 14, 512), 3),
    depthwise("EfficientNet-B0", (4, 28, 28, 240), 5),
    depthwise("ConvNeXt-T", (1, 56, 56, 96), 7),
    Pool("CIFAR VGG", (64, 32, 32, 64), "max", 2, 2),
    Pool("ResNet-18", (4, 112, 112, 64), "max", 3, 2, padding=1),
    Pool("AlexNet", (8, 27, 27, 256), "max", 3, 2),
    Pool("GoogLeNet", (4, 28, 28, 192), "max", 3, 1, padding=1),
    Pool("LeNet-5", (256, 28, 28, 6), "avg", 2, 2),
    Pool("DenseNet-121", (8, 56, 56, 128), "avg", 2, 2),
    Pool("Inception-v3", (8, 35, 35, 192), "avg", 3, 1, padding=1),
    Pool("ResNet-18", (64, 7, 7, 512), "avg", 7, 7),
    BatchNorm("ResNet-20", (128, 32, 32, 16)),
    BatchNorm("CIFAR VGG", (64, 32, 32, 64)),
    BatchNorm("ResNet-18", (1, 112, 112, 64)),
    BatchNorm("ResNet-18", (32, 7, 7, 512)),
]
