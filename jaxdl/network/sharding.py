"""Runs a network on arrays that a mesh splits, with the compiler placing the collectives."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxdl import layers as L
from jaxdl._util import meshes
from jaxdl._util.types import Key, PyTree
from jaxdl.kernels.blocking import stored
from jaxdl.layers.base import KEEP, Params, State
from jaxdl.layers.convolution import CONVOLUTIONS
from jaxdl.layers.pooling import POOLS

if TYPE_CHECKING:
    from jaxdl.network.executor import ForwardPass

Steps: TypeAlias = Callable[[Params, "ForwardPass", Key | None], "ForwardPass"]

# Their kernels loop over blocks of images, for which the compiler would gather the whole batch.
_RUN_PER_DEVICE = (*CONVOLUTIONS, *POOLS, L.BatchNorm)


def run(steps: Steps, params: Params, start: "ForwardPass", key: Key | None) -> "ForwardPass":
    """`steps(params, start, key)`, under whatever mesh its arrays are on.

    On explicit axes every gather, loop and convolution would have to name its sharding, so they
    are made automatic for the network's insides.
    """
    inputs = [jax.typeof(value.y).sharding for value in start.values.values()]
    weights = (
        jax.typeof(leaf).sharding for leaf in jax.tree.leaves(params) if isinstance(leaf, jax.Array)
    )
    split = next((s for s in inputs if any(s.spec[:1])), None)
    typed = split or next((s for s in weights if any(s.spec)), None)
    staged = any(isinstance(v.rows.ids, jax.core.Tracer) for v in start.values.values())
    if typed is None or (not staged and jax.sharding.get_abstract_mesh().empty):
        return steps(params, start, key)

    rows = PartitionSpec(*split.spec[:1]) if split else PartitionSpec()

    def automatic(*arguments: PyTree) -> "ForwardPass":
        mesh = jax.sharding.get_abstract_mesh()
        with meshes.rows_split_as(split and NamedSharding(mesh, rows)):
            return steps(*arguments)

    by_rows, whole = (NamedSharding(typed.mesh, spec) for spec in (rows, PartitionSpec()))
    like_start: Callable[..., PyTree] = type(start)  # with a sharding in place of each field
    return jax.sharding.auto_axes(
        automatic, axes=typed.mesh.explicit_axes, out_sharding=like_start(by_rows, whole, whole)
    )(params, start, key)


def apply(
    layer: L.Layer, params: Params, state: State, ctx: L.Context, xs: Sequence[jax.Array]
) -> L.Result:
    """`layer.apply`. Where a mesh splits the rows, they stay on their devices."""
    rows = _splitting(xs[0])
    if rows is None:
        return layer.apply(params, state, ctx, *xs)
    per_device = type(getattr(layer, "original", layer)) in _RUN_PER_DEVICE
    placed = functools.partial(_per_device if per_device else _by_compiler, layer, ctx, rows)
    if not any(map(_is_large, jax.tree.leaves(params))):
        return placed(params, state, xs)
    params = jax.tree.map(lambda p: _with_split_gradient(p) if _is_large(p) else p, params)
    # The backward pass gathers the weights again. Were they kept, a device would hold all at once.
    checkpoint = functools.partial(jax.checkpoint, policy=_is_not_a_copy)
    return _transformed(checkpoint, placed, params, state, xs)


def _is_large(param: jax.Array) -> bool:
    floating = jnp.issubdtype(jax.typeof(param).dtype, jnp.floating)
    return floating and jnp.size(param) >= meshes.SMALLEST_SPLIT


@jax.custom_jvp
def _with_split_gradient(param: jax.Array) -> jax.Array:
    """The identity, which on the CPU makes each device keep only its own shard of the gradient.

    XLA sums the whole gradient on every device, and would keep it until the last reader of a part.
    """
    return param


@_with_split_gradient.defjvp
def _stored_tangent(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    def on_cpu(tangent: jax.Array) -> jax.Array:
        return stored(jax.lax.optimization_barrier, tangent)

    (param,), (tangent,) = primals, tangents
    return param, jax.lax.platform_dependent(tangent, cpu=on_cpu, default=lambda tangent: tangent)


def _splitting(x: object) -> NamedSharding | None:
    """The sharding of the rows, if there is one and it divides those of `x`."""
    rows = meshes.row_sharding()
    if rows is None or not isinstance(x, jax.Array) or not x.ndim:
        return None
    manual = AxisType.Manual in jax.sharding.get_abstract_mesh().axis_types
    return None if manual or x.shape[0] % meshes.parts(rows.mesh, rows.spec[0]) else rows


def _is_not_a_copy(primitive: Primitive, *_: object, **__: object) -> bool:
    return primitive.name not in ("convert_element_type", "reshape", "transpose")


def _by_compiler(
    layer: L.Layer,
    ctx: L.Context,
    rows: NamedSharding,
    params: Params,
    state: State,
    xs: Sequence[jax.Array],
) -> L.Result:
    result = layer.apply(params, state, ctx, *xs)
    if not isinstance(result, L.Result) or not _splitting(result.y):
        return result
    # Otherwise the compiler may split the activations as the weights are, and gather the batch.
    spec = PartitionSpec(rows.spec[0], *[PartitionSpec.UNCONSTRAINED] * (result.y.ndim - 1))
    y = jax.lax.with_sharding_constraint(result.y, NamedSharding(rows.mesh, spec))
    return dataclasses.replace(result, y=y)


def _per_device(
    layer: L.Layer,
    ctx: L.Context,
    rows: NamedSharding,
    params: Params,
    state: State,
    xs: Sequence[jax.Array],
) -> L.Result:
    """Each device applies the layer to its own rows, as under `AllReduce`."""

    def on_device(
        variables: tuple[Params, State], own: Sequence[jax.Array], fields: dict[str, PyTree]
    ) -> L.Result:
        local = dataclasses.replace(ctx, axis_name=rows.spec[0], **fields)
        return layer.apply(*variables, local, *own)

    whole = PartitionSpec()
    shard_map = functools.partial(
        jax.shard_map,
        mesh=rows.mesh,
        in_specs=(whole, rows.spec, rows.spec),
        out_specs=(rows.spec, whole),
    )
    fields = {name: getattr(ctx, name) for name in ("masks", "row_mask", "row_ids")}
    return _transformed(shard_map, on_device, (params, state), xs, fields)


def _transformed(
    transform: Callable[..., PyTree], apply: Callable[..., L.Result], *arguments: PyTree
) -> L.Result:
    """`transform(apply)(*arguments)`, with the result as a pytree: its rows, and its state."""
    traced: list[L.Result] = []

    def as_arrays(*arguments: PyTree) -> PyTree:
        traced.append(result := apply(*arguments))
        if not isinstance(result, L.Result):  # the executor says what is wrong
            return None, None
        return (result.y, None if result.mask is KEEP else result.mask, result.loss), result.state

    by_row, state = transform(as_arrays)(*arguments)
    if by_row is None:
        return traced[0]
    y, mask, loss = by_row
    return L.Result(y, state=state, mask=KEEP if traced[0].mask is KEEP else mask, loss=loss)
