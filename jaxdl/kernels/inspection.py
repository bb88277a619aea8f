"""Kernels run as jitted programs whose names say what they are; `explain` reads those names."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax
from jax.extend import core
from rich.table import Table

from jaxdl._util.jaxprs import Atom, dtype_of, shape_of
from jaxdl._util.text import render

T = TypeVar("T")

_PREFIX = "jaxdl:"


def program(
    function: Callable[..., T], op: str, algorithm: str, flops_per_output: float
) -> Callable[..., T]:
    """`function(static, *arrays)` jitted under a name that `explain` and profiles show."""
    return joint_program(function, [(op, algorithm, flops_per_output)])


def joint_program(
    function: Callable[..., T], kernels: Sequence[tuple[str, str, float]]
) -> Callable[..., T]:
    """A `program` for several kernels, each with a result and an equal share of the arrays."""
    return _jit_named(function, _PREFIX + ",".join(":".join(map(str, k)) for k in kernels))


@functools.cache
def _jit_named(function: Callable[..., T], name: str) -> Callable[..., T]:
    def named(*args: object) -> T:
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


def explain(f: Callable[..., object], *args: object, platform: str | None = None) -> Explanation:
    """Lists the kernel calls in `f(*args)`, with shapes, algorithms and FLOPs. Nothing is run.

    Pass `jax.grad(f)` to see the backward pass too. `platform` ("cpu", "gpu" or "tpu") defaults
    to JAX's default backend.
    """
    try:
        jaxpr = jax.make_jaxpr(f)(*args).jaxpr
    except TypeError:  # an Equinox module, for one, has functions and flags among its leaves
        if all(map(_is_array, jax.tree.leaves(args))):
            raise
        jaxpr = _traced_over_arrays(f, args)
    return Explanation(tuple(calls_in(jaxpr, platform or jax.default_backend())))


def _is_array(leaf: object) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def _traced_over_arrays(f: Callable[..., object], args: Sequence[object]) -> core.Jaxpr:
    leaves, structure = jax.tree.flatten(args)

    def of_arrays(*arrays: jax.Array) -> None:
        given = iter(arrays)
        f(*jax.tree.unflatten(structure, [next(given) if _is_array(a) else a for a in leaves]))

    return jax.make_jaxpr(of_arrays)(*filter(_is_array, leaves)).jaxpr


class Traced(NamedTuple):
    """A kernel in a jaxpr, with the variables that it reads and the first that it writes."""

    op: str
    algorithm: str
    flops_per_output: float
    inputs: Sequence[Atom]
    output: Atom


def kernels_of(eqn: core.JaxprEqn) -> list[Traced]:
    """The kernels that an equation of a jaxpr calls."""
    name = str(eqn.params.get("name", ""))
    if not name.startswith(_PREFIX):
        return []
    labels = [label.split(":") for label in name.removeprefix(_PREFIX).split(",")]
    share = len(eqn.invars) // len(labels)
    return [
        Traced(op, algorithm, float(flops), eqn.invars[n * share : (n + 1) * share], output)
        for n, ((op, algorithm, flops), output) in enumerate(zip(labels, eqn.outvars, strict=False))
    ]


def _algorithm_on(platform: str, op: str, algorithm: str) -> str:
    """An algorithm that is meant for one platform gives way to another elsewhere."""
    if "conv2d" in op and platform != "cpu":
        return "vendor"
    if "|" in algorithm:  # the CPU's, then the others'
        return algorithm.split("|")[platform != "cpu"]
    return "blocked" if algorithm == "cudnn" and platform != "gpu" else algorithm


def calls_in(jaxpr: core.Jaxpr, platform: str, count: int = 1) -> Iterator[KernelCall]:
    for eqn in jaxpr.eqns:
        kernels = kernels_of(eqn)
        for op, algorithm, flops_per_output, inputs, output in kernels:
            yield KernelCall(
                op=op,
                algorithm=_algorithm_on(platform, op, algorithm),
                input_shapes=tuple(map(shape_of, inputs)),
                output_shape=shape_of(output),
                dtype=str(dtype_of(output)),
                flops=round(flops_per_output * math.prod(shape_of(output))),
                count=count,
            )
        if kernels:
            continue
        repeats = eqn.params["length"] if eqn.primitive.name == "scan" else 1
        branch = platform_branch(eqn, platform)
        for inner in core.jaxprs_in_params(eqn.params) if branch is None else [branch]:
            yield from calls_in(inner, platform, count * repeats)


def platform_branch(eqn: core.JaxprEqn, platform: str) -> core.Jaxpr | None:
    """What a `lax.platform_dependent` runs on that platform; None for any other equation."""
    name = "cuda" if platform == "gpu" else platform
    for number, names in enumerate(eqn.params.get("branches_platforms") or ()):
        if names is None or name in names:
            return eqn.params["branches"][number].jaxpr
    return None
