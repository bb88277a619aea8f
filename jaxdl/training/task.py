"""The model and the optimiser during one update, as a strategy sees them."""

import dataclasses
import functools
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from jaxdl._util import masking, paths, sparse_rows
from jaxdl._util.meshes import varying_axes
from jaxdl._util.sparse_rows import SparseRows, TouchedRows
from jaxdl._util.text import listing
from jaxdl.data.dataset import MultiDataSet
from jaxdl.layers.base import Carry, Params, State
from jaxdl.network import carry as carrying
from jaxdl.network import objective
from jaxdl.network.executor import ForwardPass, Value
from jaxdl.network.objective import LossFn
from jaxdl.network.plan import Plan
from jaxdl.parallel.figures import SharingFigures
from jaxdl.parallel.strategy import Gradients
from jaxdl.training.loss_scaling import LossScale
from jaxdl.training.updater import Updater, unless

# An optimiser's own gradients are not checked for overflow, so they are scaled this much less.
_OPTIMIZERS_HEADROOM = 16


@dataclasses.dataclass(frozen=True)
class Piece:
    """What a piece of a truncated batch has besides its data.

    Attributes:
      carry: from the pieces before.
      inside: (batch, time), False for the steps that only fill up the last piece; or None.
    """

    carry: Carry
    inside: jax.Array | None

    def forward(
        self, plan: Plan, params: Params, state: State, batch: MultiDataSet, **mode: Any
    ) -> tuple[ForwardPass, Carry]:
        run, carry = carrying.forward(plan, params, state, self.carry, batch, **mode)
        values = dict(run.values)
        for path in plan.outputs.values():  # a layer may have dropped the inputs' masks
            mask = masking.combine(values[path].mask, self.inside)
            values[path] = dataclasses.replace(values[path], mask=mask)
        carry = jax.tree.map(lambda new, old: new.astype(old.dtype), carry, self.carry)
        return dataclasses.replace(run, values=values), carry

    def weight(
        self, plan: Plan, run: ForwardPass, batch: MultiDataSet, axis_name: Hashable | None
    ) -> jax.Array:
        """The total of its labels, over the outputs and the devices."""
        entries = objective.entries(plan, run, batch)
        if whole := [name for name, e in entries.items() if e.losses.ndim < 2]:
            raise ValueError(
                f"truncate= needs a loss for each time step, but that of {listing(whole)} scores "
                "whole sequences. Let it keep the time axis, or leave truncate= out."
            )
        weight = jnp.asarray(sum(e.weights.sum() for e in entries.values()))
        return weight if axis_name is None else lax.psum(weight, axis_name)


@struct.dataclass
class Update:
    """What an update reports.

    Attributes:
      loss, bytes_sent, sharing, skipped: as in `StepInfo`.
      carry, weight: as in `Byproducts`.
      seen: if it is observed, its fields of a `StepTrace`.
    """

    loss: jax.Array
    bytes_sent: jax.Array | None
    sharing: SharingFigures | None
    skipped: jax.Array | None
    carry: Carry | None
    weight: jax.Array | None
    seen: dict[str, Any]


@struct.dataclass
class Byproducts:
    """What comes with the gradients, as their `extra`. Whatever was not asked for is None.

    Attributes:
      activations, masks: by layer, for observers.
      carry, weight: of a piece, the next one's carry and the total weight of its labels.
      skip: whether the update is to leave the params, the state and the optimiser as they are.
      overflowed: under a loss scale, whether that is because of the gradients.
    """

    activations: dict[str, jax.Array] | None = None
    masks: dict[str, jax.Array | None] | None = None
    carry: Carry | None = None
    weight: jax.Array | None = None
    skip: jax.Array | None = None
    overflowed: jax.Array | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class UpdateTask:
    """A `parallel.strategy.Task`. With a `piece`, `batch` holds only that piece's time steps."""

    plan: Plan
    updater: Updater
    loss_fn: LossFn | None
    frozen: Params
    state: State
    batch: MultiDataSet
    piece: Piece | None
    key: jax.Array
    step: jax.Array
    axis_name: Hashable | None
    observed: bool
    scale: LossScale | None

    @property
    def rows(self) -> jax.Array:
        return real_rows(self.batch)

    @property
    def tables(self) -> Collection[str]:
        return self.updater.tables

    def gradients(self, params: Params, state: State, *, local: bool = False) -> Gradients:
        # A device that trains alone numbers its rows from 0, so it needs a key of its own.
        key = per_device(self.key, self.axis_name) if local else self.key
        axis_name = None if local else self.axis_name
        mode: dict[str, Any] = {"train": True, "key": key, "axis_name": axis_name}

        touched: dict[str, SparseRows] = {}
        if self.tables:  # XLA keeps only the part of this pass that leads to the ids
            run = self._forward(paths.merge(params, self.frozen), state, keep_all=True, **mode)[0]
            for path, ids in table_ids(self.updater, params, run.values).items():
                touched[path] = SparseRows.of(paths.get(params, path), ids)

        def assemble(dense: Params, rows: dict[str, jax.Array], as_params: bool = False) -> Params:
            for path, table in touched.items():
                own = dataclasses.replace(table, rows=rows[path])
                dense = paths.put(
                    dense, path, TouchedRows.of(own.ids, own.rows) if as_params else own
                )
            return dense

        def loss_of(trainable: Any) -> tuple[jax.Array, tuple[State, Byproducts]]:
            full = paths.merge(assemble(trainable[0], trainable[1], as_params=True), self.frozen)
            return self._loss(full, state, self.observed, **mode)

        trainable = sparse_rows.without(params, touched), {p: t.rows for p, t in touched.items()}
        scaled = loss_of if self.scale is None else self.scale.around(loss_of)
        (loss, (new_state, extra)), grads = jax.value_and_grad(scaled, has_aux=True)(trainable)
        if self.scale is not None:
            overflowed = self.scale.overflowed(grads, axis_name)
            skip = overflowed if extra.skip is None else extra.skip | overflowed
            extra = dataclasses.replace(extra, skip=skip, overflowed=overflowed)
        if axis_name is not None:
            grads = _as_terms_of_a_mean(grads, axis_name)
            if self.loss_fn is not None:
                loss = lax.pmean(loss, axis_name)  # in case it returned this device's own
        return Gradients(loss, unless(extra.skip, new_state, state), assemble(*grads), extra)

    def _forward(
        self, params: Params, state: State, **mode: Any
    ) -> tuple[ForwardPass, Carry | None]:
        if self.piece is None:
            return objective.forward(self.plan, params, state, self.batch, **mode), None
        return self.piece.forward(self.plan, params, state, self.batch, **mode)

    def _loss(
        self, params: Params, state: State, observed: bool, forward_mode: bool = False, **mode: Any
    ) -> tuple[jax.Array, tuple[State, Byproducts]]:
        extra = Byproducts()
        if self.loss_fn is None or observed:
            options = {"keep_all": observed, "forward_mode": forward_mode}
            run, carry = self._forward(params, state, **options, **mode)
        if observed:
            extra = Byproducts(
                {path: run.values[path].y for path in self.plan.by_path},
                {path: run.values[path].real for path in self.plan.by_path},
            )
        if self.loss_fn is not None:
            loss, new_state = _checked(self.loss_fn(params, state, self.batch, **mode))
            return loss, (new_state, extra)
        loss = objective.total_loss(self.plan, params, run, self.batch, mode["axis_name"])
        if self.piece is not None:
            weight = self.piece.weight(self.plan, run, self.batch, mode["axis_name"])
            extra = dataclasses.replace(extra, carry=carry, weight=weight, skip=weight == 0)
        return loss, (run.state, extra)

    def updates(self, gradients: Gradients, opt_state: Any, params: Params) -> tuple[Params, Any]:
        loss_at = functools.partial(self._loss_at, sparse_rows.split(params, self.tables)[1])
        return self.updater.update(
            gradients.grads, opt_state, params, gradients.loss, loss_at, gradients.extra.skip
        )

    def _loss_at(self, tables: Params, dense: Params, forward_mode: bool = False) -> jax.Array:
        """The global batch's loss with the step's own noise, for optimisers that look around."""
        axis_name = self.axis_name
        if axis_name is not None:  # they are equal already, but this averages their gradients
            dense = lax.pmean(dense, axis_name)
        mode = {"train": True, "key": self.key, "axis_name": axis_name}

        def loss_of(dense: Params) -> tuple[jax.Array, tuple[State, Byproducts]]:
            params = paths.merge(paths.merge(dense, tables), self.frozen)
            return self._loss(params, self.state, False, forward_mode, **mode)

        scaled = loss_of if self.scale is None else self.scale.around(loss_of, _OPTIMIZERS_HEADROOM)
        loss = scaled(dense)[0]
        return loss if self.loss_fn is None or axis_name is None else lax.pmean(loss, axis_name)

    def apply(self, params: Params, updates: Params) -> Params:
        return self.updater.apply(params, updates)


def real_rows(batch: MultiDataSet) -> jax.Array:
    mask = batch.row_mask
    return jnp.int32(len(batch)) if mask is None else mask.sum(dtype=jnp.int32)


def table_ids(
    updater: Updater, params: Params, values: Mapping[str, Value]
) -> dict[str, jax.Array]:
    """Each sparse table's distinct ids, masked ones left out."""

    def unmasked(value: Value, size: int) -> jax.Array:
        wide = value.y if value.y.dtype.itemsize >= 4 else value.y.astype(jnp.int32)
        return masking.fill(wide, value.real, size).ravel()

    sizes = {path: paths.get(params, path).shape[0] for path in updater.tables}
    return {
        path: sparse_rows.distinct(
            jnp.concatenate([unmasked(values[s], sizes[path]) for s in sources]), sizes[path]
        )
        for path, sources in updater.tables.items()
    }


def per_device(key: jax.Array, axis_name: Hashable | None) -> jax.Array:
    return jax.random.fold_in(key, 0 if axis_name is None else lax.axis_index(axis_name))


def _as_terms_of_a_mean(grads: Any, axis_name: Hashable) -> Any:
    """In a default shard_map the devices' gradients add up; under pmap they average already."""
    axes = varying_axes(lax.axis_index(axis_name))

    def rescaled(grad: jax.Array) -> jax.Array:
        shared = tuple(axes & varying_axes(grad))
        return grad * lax.axis_size(shared) if shared else grad

    return jax.tree.map(rescaled, grads)


def _checked(returned: object) -> tuple[jax.Array, State]:
    if not isinstance(returned, tuple) or len(returned) != 2 or jnp.ndim(returned[0]):
        raise TypeError("loss_fn must return (scalar loss, new state), as net.loss does.")
    return returned
