"""A large dense head and what is computed from its logits, for a few entries at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdl._util import masking, meshes
from jaxdl._util.masking import at_least_float32
from jaxdl.kernels.blocking import stored_on_cpu
from jaxdl.kernels.inspection import program

T = TypeVar("T")
R = TypeVar("R")
Sums = tuple[jax.Array | None, ...]
# Of logits (entries, units) and their labels. It must be hashable, and treat each entry alone.
PerEntry = Callable[[jax.Array, jax.Array], T]


@struct.dataclass
class Head:
    """The logits `x @ kernel + bias`, not yet computed. They are rounded to the dtype of `x`."""

    x: jax.Array  # (batch, ..., features)
    kernel: jax.Array  # (features, units), or with `transposed` (units, features)
    bias: jax.Array | None
    transposed: bool = struct.field(pytree_node=False)

    @property
    def axes(self) -> str:
        """The kernel's, for `einsum`."""
        return "uf" if self.transposed else "fu"

    @property
    def units(self) -> int:
        return self.kernel.shape[self.axes.index("u")]

    @property
    def entries(self) -> int:
        return math.prod(self.x.shape[:-1])


def chunk_size(units: int, on_cpu: bool = True) -> int:
    """Entries in a chunk. Each chunk passes over the whole kernel, so it must not be too small."""
    return max(256, (1 << 21) // units) if on_cpu else max(2048, (1 << 27) // units)


def map_entries(f: PerEntry[T], head: Head, labels: jax.Array) -> T:
    """`f(logits, labels)`, whose arrays have a value for each entry."""
    return _on_each_device(_mapped, f, head, labels)


def total_loss(
    loss: PerEntry[jax.Array], head: Head, labels: jax.Array, weights: jax.Array
) -> jax.Array:
    """`sum(weights * loss(logits, labels))`. An entry of weight 0 may hold anything.

    When it is differentiated, each chunk's gradients are taken while its logits are at hand. So
    the backward pass only scales them, and no logit is computed twice.
    """
    head = dataclasses.replace(head, x=masking.fill(head.x, weights != 0))
    return _on_each_device(_total, loss, head, labels, weights).sum()


@functools.partial(jax.jit, static_argnums=(0, 1))
def _on_each_device(
    run: Callable[..., T], f: PerEntry[object], head: Head, *others: jax.Array
) -> T:
    """`run(f, head, *others)`. A mesh's devices take their own rows, which a loop would gather."""

    def alone(head: Head, *others: jax.Array) -> T:
        # The transpose of this cast sums the kernel's gradient over the devices, once.
        return run(f, *meshes.vary_like((head, *others), *jax.tree.leaves((head, others))))

    typed = [jax.typeof(array).sharding for array in jax.tree.leaves((head, others))]
    if explicit := [sharding for sharding in typed if any(sharding.spec)]:
        mesh, rows = explicit[0].mesh, typed[0].spec[0]
        manual = mesh.explicit_axes
    elif (told := meshes.row_sharding()) and not jax.sharding.get_abstract_mesh().manual_axes:
        mesh, rows = told.mesh.abstract_mesh, told.spec[0]
        manual = meshes.axis_names(rows)  # the compiler may split the units over the other axes
    else:
        return alone(head, *others)
    if len(head.x) % meshes.parts(mesh, rows):
        return alone(head, *others)
    # XLA's CPU backend aborts on a sum in half precision over only some of a mesh's axes.
    head = jax.tree.map(at_least_float32, head).replace(x=head.x)
    whole = jax.tree.map(lambda _: P(), head)
    specs = whole.replace(x=P(rows)), *[P(rows)] * len(others)
    if explicit:
        head, *rest = jax.tree.map(
            lambda a, s: jax.reshard(a, NamedSharding(mesh, s)), (head, *others), specs
        )
        others = tuple(rest)
    options = {"mesh": mesh, "in_specs": specs, "out_specs": P(rows)}
    return jax.shard_map(alone, axis_names=frozenset(manual), **options)(head, *others)


def _mapped(f: PerEntry[T], head: Head, labels: jax.Array) -> T:
    return program(_forward, "head", "chunked", _flops(head) / head.entries)(f, head, labels)


def _flops(head: Head) -> int:
    """Of one product."""
    return 2 * head.entries * head.kernel.size


def _forward(f: PerEntry[T], head: Head, labels: jax.Array) -> T:
    head = _cast(head)
    return _scan(lambda _, x, labels: (None, f(_logits(head, x), labels)), None, head, labels)[1]


class _Wanted(NamedTuple):
    """Which of a head's gradients are needed. A frozen kernel's would take a third of the time."""

    x: bool
    kernel: bool
    bias: bool
    labels: bool


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _total(
    loss: PerEntry[jax.Array], head: Head, labels: jax.Array, weights: jax.Array
) -> jax.Array:
    """With shape (1,), so that devices can put theirs side by side."""
    return (weights * masking.fill(_mapped(loss, head, labels), weights != 0)).sum()[None]


@functools.partial(_total.defjvp, symbolic_zeros=True)
def _total_and_tangent(
    loss: PerEntry[jax.Array],
    primals: tuple[Head, jax.Array, jax.Array],
    tangents: tuple[Head, jax.Array, jax.Array],
) -> tuple[jax.Array, jax.Array]:
    (head, _, weights), (dhead, dlabels, dweights) = primals, tangents
    moves = [
        None if isinstance(tangent, SymbolicZero) else tangent
        for tangent in (dhead.x, dhead.kernel, dhead.bias, dlabels, dweights)
    ]
    wanted = _Wanted(*(move is not None for move in moves[:4]))
    flops = (1 + wanted.x + wanted.kernel) * _flops(head) / head.entries
    run = program(_losses_and_gradients, "head_with_gradients", "chunked", flops)
    losses, *gradients = run((loss, wanted), *primals)
    assert losses is not None
    total = (weights * losses).sum()[None]
    pairs = zip((*gradients, losses), moves, strict=True)
    terms = ((g * move).sum() for g, move in pairs if g is not None and move is not None)
    return total, sum(terms, jnp.zeros_like(total)).astype(total.dtype)


def _losses_and_gradients(
    static: tuple[PerEntry[jax.Array], _Wanted], head: Head, labels: jax.Array, weights: jax.Array
) -> Sums:
    """The entries' losses, then the weighted sum's gradients for x, kernel, bias and labels."""
    loss, wanted = static
    head, dtype = _cast(head), head.x.dtype
    wide = jnp.promote_types(dtype, jnp.float32)
    product = functools.partial(jnp.einsum, preferred_element_type=wide)

    def chunk(sums: Sums, x: jax.Array, labels: jax.Array, weights: jax.Array) -> tuple[Sums, Sums]:
        losses, pull_back = jax.vjp(loss, _logits(head, x), labels)
        dlogits, dlabels = pull_back(weights.astype(losses.dtype))
        rounded, real = dlogits.astype(dtype), weights != 0
        dx, (dkernel, dbias) = None, sums
        if wanted.x:
            dx = product(f"eu,{head.axes}->ef", rounded, head.kernel)
        if dkernel is not None and head.transposed:
            dkernel += product("eu,ef->uf", rounded, x)
        elif dkernel is not None:
            # On the CPU, a product that transposes x by itself takes a third longer.
            dkernel += product("fe,eu->fu", stored_on_cpu(jnp.transpose, x), rounded)
        if dbias is not None:  # as a product, since XLA's CPU sums long rows 50 times more slowly
            dbias += product("e,eu->u", real.astype(wide), dlogits, precision="highest")
        return (dkernel, dbias), (
            masking.fill(losses, real),
            dx,
            dlabels if wanted.labels else None,
        )

    zeros: Sums = (
        jnp.zeros(head.kernel.shape, wide) if wanted.kernel else None,
        jnp.zeros(head.units, wide) if wanted.bias else None,
    )
    sums, by_entry = _scan(chunk, meshes.vary_like(zeros, head.x), head, labels, weights)
    losses, dx, dlabels = by_entry
    return losses, dx, *sums, dlabels


def _cast(head: Head) -> Head:
    return dataclasses.replace(head, kernel=head.kernel.astype(head.x.dtype))


def _logits(head: Head, x: jax.Array) -> jax.Array:
    """Of a chunk of x, in at least float32."""
    y = at_least_float32(jnp.einsum(f"ef,{head.axes}->eu", x, head.kernel))
    return y if head.bias is None else (y + head.bias[None]).astype(x.dtype).astype(y.dtype)


def _scan(
    step: Callable[..., tuple[T, R]], start: T, head: Head, *others: jax.Array
) -> tuple[T, R]:
    """Scans `step(carry, x, *others)` over chunks of the entries. The last is padded with zeros."""
    shape, entries = head.x.shape[:-1], head.entries

    def in_chunks(most: int) -> tuple[T, R]:
        chunks = math.ceil(entries / most)
        size = math.ceil(entries / chunks)

        def split(array: jax.Array) -> jax.Array:
            rest = array.shape[len(shape) :]
            widths = [(0, chunks * size - entries)] + [(0, 0)] * len(rest)
            return jnp.pad(array.reshape(entries, *rest), widths).reshape(chunks, size, *rest)

        def join(array: jax.Array) -> jax.Array:
            return lax.collapse(array, 0, 2)[:entries].reshape(*shape, *array.shape[2:])

        arrays = tuple(map(split, (head.x, *others)))
        end, results = lax.scan(lambda carry, chunk: step(carry, *chunk), start, arrays)
        return end, jax.tree.map(join, results)

    return lax.platform_dependent(
        cpu=lambda: in_chunks(chunk_size(head.units)),
        default=lambda: in_chunks(chunk_size(head.units, on_cpu=False)),
    )
