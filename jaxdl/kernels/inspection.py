"""Kernels run as jitted programs whose names say what they are; `explain` reads those names."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core
from rich.table import Table

from jaxdl.text import render

_PREFIX = "jaxdl:"
# Their CPU algorithm gives way to the vendor's convolution on other platforms.
_PLATFORM_DEPENDENT = "conv2d"


def program(
    function: Callable[..., Any], op: str, algorithm: str, flops_per_output: float
) -> Callable[..., Any]:
    """`function(static, *arrays)` jitted under a name that `explain` and profiles show."""
    return _jit_named(function, f"{_PREFIX}{op}:{algorithm}:{flops_per_output}")


@functools.cache
def _jit_named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    def named(*args: Any) -> Any:
        return function(*args)

    named.__name__ = named.__qualname__ = name
    return jax.jit(named, static_argnums=0)


@dataclasses.dataclass(frozen=True)
class KernelCall:
    """One kernel in a traced function.

    `flops` is for one call, by the textbook formula. `count` is how often enclosing scans repeat
    it; the body of a `while_loop` and each branch of a `cond` count once.
    """

    op: str
    algorithm: str
    input_shapes: tuple[tuple[int, ...], ...]
    output_shape: tuple[int, ...]
    dtype: str
    flops: int
    count: int


@dataclasses.dataclass(frozen=True)
class Explanation:
    """The kernel calls of a function, in order. Iterate over it, or print it as a table."""

    calls: tuple[KernelCall, ...]

    @property
    def flops(self) -> int:
        return sum(call.flops * call.count for call in self.calls)

    def __iter__(self) -> Iterator[KernelCall]:
        return iter(self.calls)

    def __len__(self) -> int:
        return len(self.calls)

    def __getitem__(self, index: int) -> KernelCall:
        return self.calls[index]

    def __str__(self) -> str:
        table = Table("kernel", "algorithm", "inputs", "output", "dtype", "calls", "FLOPs")
        for call in self.calls:
            table.add_row(
                call.op,
                call.algorithm,
                " ".join(map(str, call.input_shapes)),
                str(call.output_shape),
                call.dtype,
                str(call.count),
                f"{call.flops * call.count:,}",
            )
        return render(table, f"{self.flops:,} FLOPs in all")


def explain(f: Callable[..., Any], *args: Any, platform: str | None = None) -> Explanation:
    """Lists the kernel calls in `f(*args)`, with shapes, algorithms and FLOPs. Nothing is run.

    Pass `jax.grad(f)` to see the backward pass too. `platform` ("cpu", "gpu" or "tpu") defaults
    to JAX's default backend.
    """
    on_cpu = (platform or jax.default_backend()) == "cpu"
    return Explanation(tuple(_calls(jax.make_jaxpr(f)(*args).jaxpr, 1, on_cpu)))


def kernel_of(eqn: Any) -> str | None:
    """The kernel that an equation of a jaxpr calls, if any."""
    name = str(eqn.params.get("name", ""))
    return name.split(":")[1] if name.startswith(_PREFIX) and eqn.outvars else None


def _calls(jaxpr: Any, count: int, on_cpu: bool) -> Iterator[KernelCall]:
    for eqn in jaxpr.eqns:
        if op := kernel_of(eqn):
            algorithm, flops_per_output = eqn.params["name"].split(":")[2:]
            output = eqn.outvars[0].aval
            yield KernelCall(
                op=op,
                algorithm=algorithm if on_cpu or _PLATFORM_DEPENDENT not in op else "vendor",
                input_shapes=_shapes(eqn.invars),
                output_shape=output.shape,
                dtype=str(output.dtype),
                flops=round(float(flops_per_output) * math.prod(output.shape)),
                count=count,
            )
            continue
        repeats = eqn.params["length"] if eqn.primitive.name == "scan" else 1
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _calls(inner, count * repeats, on_cpu)


def _shapes(variables: Sequence[Any]) -> tuple[tuple[int, ...], ...]:
    return tuple(variable.aval.shape for variable in variables)
