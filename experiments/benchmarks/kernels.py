"""Forward plus backward of single kernels, against stock JAX and, if installed, PyTorch."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from experiments.benchmarks.timing import machine, print_table, race
from jaxdl import kernels

HAS_TORCH = importlib.util.find_spec("torch") is not None


@dataclasses.dataclass(frozen=True)
class Case:
    """`torch` takes `torch.nn.functional`, then NCHW images and OIHW filters."""

    name: str
    shapes: tuple[tuple[int, ...], ...]
    ours: Callable[..., jax.Array]
    stock: Callable[..., jax.Array]
    torch: Callable[..., Any]


def stock_conv(x, w, stride=1, groups=1):
    padding = [(size // 2,) * 2 for size in w.shape[:2]]
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, w, (stride, stride), padding, dimension_numbers=numbers, feature_group_count=groups
    )


def conv(name, x, size, filters, stride=1, groups=1) -> Case:
    return Case(
        f"{name} {size}x{size}/{stride} to {filters}",
        (x, (size, size, x[3] // groups, filters)),
        functools.partial(kernels.conv2d, stride=stride, padding=size // 2, groups=groups),
        functools.partial(stock_conv, stride=stride, groups=groups),
        lambda F, x, w: F.conv2d(x, w, stride=stride, padding=size // 2, groups=groups),
    )


def max_pool(x, size, stride, padding=0) -> Case:
    edges = ((0, 0), (padding, padding), (padding, padding), (0, 0))
    return Case(
        f"max pool {size}x{size}/{stride}",
        (x,),
        lambda x: kernels.max_pool(x, size, stride=stride, padding=padding),
        lambda x: lax.reduce_window(
            x, -jnp.inf, lax.max, (1, size, size, 1), (1, stride, stride, 1), edges
        ),
        lambda F, x: F.max_pool2d(x, size, stride, padding),
    )


def batch_norm(x) -> Case:
    def stock(x, scale, bias):
        mean, var = x.mean((0, 1, 2)), x.var((0, 1, 2))
        return (x - mean) * (lax.rsqrt(var + 1e-5) * scale) + bias

    return Case(
        "batch norm",
        (x, x[3:], x[3:]),
        lambda x, scale, bias: kernels.batch_norm(x, scale, bias, bias, scale, train=True).out,
        stock,
        lambda F, x, scale, bias: F.batch_norm(x, None, None, scale, bias, training=True),
    )


CASES = [
    max_pool((64, 32, 32, 64), 2, 2),
    max_pool((64, 32, 32, 64), 3, 2, padding=1),
    conv("depthwise", (32, 32, 32, 64), 3, 64, groups=64),
    conv("conv", (64, 32, 32, 32), 3, 64),
    batch_norm((64, 32, 32, 64)),
]


def both_passes(f: Callable[..., jax.Array], arrays: list[Any], dout: Any) -> Callable[[], Any]:
    @jax.jit
    def run(arrays, dout):
        out, pull_back = jax.vjp(f, *arrays)
        return out, pull_back(dout)

    return functools.partial(run, *jax.device_put((arrays, dout)))


def torch_passes(f: Callable[..., Any], arrays: list[Any], dout: Any) -> Callable[[], Any]:
    import torch

    def tensor(array, axes):
        value = torch.from_numpy(array).to("cuda" if torch.cuda.is_available() else "cpu")
        if array.ndim < 4:
            return value
        return value.permute(axes).contiguous(memory_format=torch.channels_last)

    x, dout = tensor(arrays[0], (0, 3, 1, 2)), tensor(dout, (0, 3, 1, 2))
    inputs = [t.requires_grad_() for t in (x, *(tensor(a, (3, 2, 0, 1)) for a in arrays[1:]))]

    def run():
        torch.autograd.grad(f(torch.nn.functional, *inputs), inputs, dout)
        if x.is_cuda:
            torch.cuda.synchronize()

    return run


def random_arrays(shapes) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def kernel_rows() -> Iterator[tuple[Any, ...]]:
    for case in CASES:
        *arrays, dout = random_arrays(
            (*case.shapes, jax.eval_shape(case.stock, *random_arrays(case.shapes)).shape)
        )
        rivals = {
            name: both_passes(getattr(case, name), arrays, dout) for name in ("ours", "stock")
        }
        if HAS_TORCH:
            rivals["torch"] = torch_passes(case.torch, arrays, dout)
        times = race(rivals)
        for ours, stock in zip(
            *(jax.tree.leaves(rivals[n]()) for n in ("ours", "stock")), strict=True
        ):
            np.testing.assert_allclose(ours, stock, atol=1e-2 * float(abs(stock).max()))
        yield (
            case.name,
            "x".join(map(str, case.shapes[0])),
            times["ours"],
            f"{times['ours'].speedup_over(times['stock']):.2f}x",
            f"{times['ours'].speedup_over(times['torch']):.2f}x" if HAS_TORCH else "skipped",
            f"{times['ours'].compile:.2f} / {times['stock'].compile:.2f} s",
        )


def loop_rows(steps: int = 8) -> Iterator[tuple[Any, ...]]:
    """A gradient step on a convolution's filter, `steps` times from Python and in one scan."""
    xs, w = jax.device_put(random_arrays([(steps, 32, 16, 16, 16), (3, 3, 16, 16)]))
    batches = list(xs)
    for name, convolve in (("jaxdl", kernels.conv2d), ("stock JAX", stock_conv)):

        def step(w, x, convolve=convolve):
            dw, dx = jax.grad(lambda w, x: jnp.square(convolve(x, w)).mean(), (0, 1))(w, x)
            return w - 1e-3 * dw, dx.sum()

        one, scanned = jax.jit(step), jax.jit(functools.partial(lax.scan, step))
        times = race(
            {
                "outside": lambda one=one: functools.reduce(lambda w, x: one(w, x)[0], batches, w),
                "inside": lambda scanned=scanned: scanned(w, xs),
            }
        )
        outside, inside = (f"{t.median / steps * 1e3:.2f} ms" for t in times.values())
        yield name, outside, inside, f"{times['outside'].speedup_over(times['inside']):.2f}x"


def main() -> None:
    print(f"{machine()}, float32. Median (quartiles) of interleaved rounds.")
    header = ("kernel", "input", "jaxdl", "vs stock JAX", "vs PyTorch", "compile, jaxdl / stock")
    print_table(header, kernel_rows())
    print_table(("conv step, 32x16x16x16", "outside", "in lax.scan", "slowdown"), loop_rows())


if __name__ == "__main__":
    main()
