"""Runs a network on arrays that a mesh splits, with the compiler placing the collectives."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxdl import layers as L
from jaxdl._util import meshes
from jaxdl.layers.base import KEEP, Params, State

T = TypeVar("T")

# Their kernels loop over blocks of images, for which the compiler would gather the whole batch.
_RUN_PER_DEVICE = (
    *(L.Conv1D, L.Conv2D, L.Conv2DTranspose, L.DepthwiseConv2D, L.SeparableConv2D),
    *(L.MaxPool2D, L.AvgPool2D, L.BatchNorm),
)


def run(steps: Callable[[Params, T, Any], T], params: Params, start: Any, key: Any) -> T:
    """`steps(params, start, key)`, where `start` and the result are a `ForwardPass`.

    On explicit axes every gather, loop and convolution would have to name its sharding, so they
    are made automatic for the network's insides.
    """
    inputs = [jax.typeof(value.y).sharding for value in start.values.values()]
    weights = (jax.typeof(leaf).sharding for leaf in jax.tree.leaves(params) if _is_array(leaf))
    split = next((s for s in inputs if any(s.spec[:1])), None)
    typed = split or next((s for s in weights if any(s.spec)), None)
    staged = any(isinstance(v.rows.ids, jax.core.Tracer) for v in start.values.values())
    if typed is None or (not staged and jax.sharding.get_abstract_mesh().empty):
        return steps(params, start, key)

    rows = PartitionSpec(*split.spec[:1]) if split else PartitionSpec()

    def automatic(*arguments: Any) -> T:
        mesh = jax.sharding.get_abstract_mesh()
        with meshes.rows_split_as(split and NamedSharding(mesh, rows)):
            return steps(*arguments)

    by_rows, whole = (NamedSharding(typed.mesh, spec) for spec in (rows, PartitionSpec()))
    return jax.sharding.auto_axes(
        automatic, axes=typed.mesh.explicit_axes, out_sharding=type(start)(by_rows, whole, whole)
    )(params, start, key)


def apply(
    layer: L.Layer, params: Params, state: State, ctx: L.Context, xs: Sequence[jax.Array]
) -> L.Result:
    """`layer.apply`. Where a mesh splits the rows, its output's rows stay on their devices."""
    rows = _splitting(xs[0])
    if rows is None:
        return layer.apply(params, state, ctx, *xs)
    if type(getattr(layer, "original", layer)) in _RUN_PER_DEVICE:
        return _per_device(layer, params, state, ctx, xs, rows)
    result = layer.apply(params, state, ctx, *xs)
    if not isinstance(result, L.Result) or not _is_array(result.y) or not _splitting(result.y):
        return result
    # Otherwise the compiler may split the activations as the weights are, and move the larger.
    spec = PartitionSpec(rows.spec[0], *[PartitionSpec.UNCONSTRAINED] * (result.y.ndim - 1))
    y = jax.lax.with_sharding_constraint(result.y, NamedSharding(rows.mesh, spec))
    return dataclasses.replace(result, y=y)


def _is_array(value: object) -> bool:
    return isinstance(value, jax.Array)


def _splitting(x: jax.Array) -> NamedSharding | None:
    """The sharding of the rows, if there is one and it divides those of `x`."""
    rows = meshes.row_sharding()
    if rows is None or not x.ndim or AxisType.Manual in jax.sharding.get_abstract_mesh().axis_types:
        return None
    return None if x.shape[0] % meshes.parts(rows.mesh, rows.spec[0]) else rows


def _per_device(
    layer: L.Layer,
    params: Params,
    state: State,
    ctx: L.Context,
    xs: Sequence[jax.Array],
    rows: NamedSharding,
) -> L.Result:
    """Each device applies the layer to its own rows, as under `AllReduce`."""
    keeps_mask = True

    def on_device(variables: Any, by_row: Any) -> Any:
        nonlocal keeps_mask
        own, fields = by_row
        result = layer.apply(
            *variables, dataclasses.replace(ctx, axis_name=rows.spec[0], **fields), *own
        )
        keeps_mask = result.mask is KEEP
        return (result.y, None if keeps_mask else result.mask), result.state

    fields = {name: getattr(ctx, name) for name in ("masks", "row_mask", "row_ids")}
    (y, mask), new_state = jax.shard_map(
        on_device,
        mesh=rows.mesh,
        in_specs=(PartitionSpec(), rows.spec),
        out_specs=(rows.spec, PartitionSpec()),
    )((params, state), (tuple(xs), fields))
    return L.Result(y, state=new_state, mask=KEEP if keeps_mask else mask)
