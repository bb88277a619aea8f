"""The model and the optimiser during one update, as a strategy sees them."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, TypedDict, Unpack

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import lax

from jaxdl._util import masking, paths, sparse_rows
from jaxdl._util.masking import Sums
from jaxdl._util.meshes import vary_like, varying_axes
from jaxdl._util.sparse_rows import SparseRows, TouchedRows
from jaxdl._util.text import listing
from jaxdl._util.types import AxisName, Key, PyTree
from jaxdl.data.dataset import MultiDataSet
from jaxdl.layers.base import Carry, Params, State, row_ids
from jaxdl.layers.normalization import BatchNorm
from jaxdl.network import carry as carrying
from jaxdl.network import feeding, objective
from jaxdl.network.executor import ForwardPass, Value
from jaxdl.network.objective import LossFn
from jaxdl.network.plan import Plan
from jaxdl.parallel.figures import SharingFigures
from jaxdl.parallel.strategy import Gradients
from jaxdl.training import figures, microbatches
from jaxdl.training.figures import StepFigures, StepSums
from jaxdl.training.loss_scaling import LossScale, any_non_finite
from jaxdl.training.microbatches import Part, Partial
from jaxdl.training.updater import Updater, unless

# An optimiser's own gradients are not checked for overflow, so they are scaled this much less.
_OPTIMIZERS_HEADROOM = 16


class Mode(TypedDict):
    """How a pass runs, as keyword arguments of a `loss_fn` or of `objective.forward`."""

    train: bool
    key: Key
    axis_name: AxisName


@struct.dataclass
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

    def weight(self, plan: Plan, run: ForwardPass, batch: MultiDataSet) -> jax.Array:
        """The total of this device's labels, over the outputs."""
        entries = objective.entries(plan, run, batch)
        if whole := [name for name, e in entries.items() if e.losses.ndim < 2]:
            raise ValueError(
                f"truncate= needs a loss for each time step, but that of {listing(whole)} scores "
                "whole sequences. Let it keep the time axis, or leave truncate= out."
            )
        return jnp.asarray(sum(e.weights.sum() for e in entries.values()))


@struct.dataclass
class Update:
    """What an update reports.

    Attributes:
      loss, bytes_sent, sharing, skipped: as in `StepInfo`.
      carry, weight, sums: as in `Byproducts`.
      seen: if it is observed, its fields of a `StepTrace`.
    """

    loss: jax.Array
    bytes_sent: jax.Array | None
    sharing: SharingFigures | None
    skipped: jax.Array | None
    carry: Carry | None
    weight: jax.Array | None
    sums: StepSums
    seen: dict[str, PyTree]


@struct.dataclass
class Byproducts:
    """What comes with the gradients, as their `extra`. Whatever was not asked for is None.

    Attributes:
      activations, masks: by layer, for observers.
      carry, weight: of a piece, the next one's carry and the total weight of its labels.
      sums: for the step's figures.
      skip: whether the update is to leave the params, the state and the optimiser as they are.
      not_finite: whether that is because something is not finite.
      overflowed: under a loss scale, whether the scale is to blame.
    """

    activations: dict[str, jax.Array] | None = None
    masks: dict[str, jax.Array | None] | None = None
    carry: Carry | None = None
    weight: jax.Array | None = None
    sums: StepSums = struct.field(default_factory=dict)
    skip: jax.Array | None = None
    not_finite: jax.Array | None = None
    overflowed: jax.Array | None = None


# From a task for some rows and the state before them, their loss, the new state and the rest.
_Pass = Callable[["UpdateTask", State], tuple[jax.Array, State, Byproducts, PyTree]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class UpdateTask:
    """A `parallel.strategy.Task`. With a `piece` or a `part`, `batch` holds only that."""

    plan: Plan
    updater: Updater
    loss_fn: LossFn | None
    figures: StepFigures
    microbatches: int
    skips_non_finite: bool
    update_scale: jax.Array | None
    frozen: Params
    state: State
    batch: MultiDataSet
    piece: Piece | None
    key: jax.Array
    step: jax.Array
    axis_name: AxisName
    observed: bool
    scale: LossScale | None
    keeps_average: bool
    part: Part | None = None

    @property
    def rows(self) -> jax.Array:
        return real_rows(self.batch)

    @property
    def tables(self) -> Collection[str]:
        return self.updater.tables

    @property
    def statistics(self) -> Collection[str]:
        # A weight average or a `loss_fn` may read the running statistics in any step.
        if self.keeps_average or self.loss_fn is not None:
            return ()
        return [path for path, s in self.plan.owners.items() if type(s.layer) is BatchNorm]

    def gradients(self, params: Params, state: State, *, local: bool = False) -> Gradients:
        # A device that trains alone numbers its rows from 0, so it needs a key of its own.
        key = per_device(self.key, self.axis_name) if local else self.key
        axis_name = None if local else self.axis_name
        mode: Mode = {"train": True, "key": key, "axis_name": axis_name}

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

        def differentiated(
            task: UpdateTask, state: State, trainable: PyTree
        ) -> tuple[jax.Array, State, Byproducts, PyTree]:
            def loss_of(trainable: PyTree) -> tuple[jax.Array, tuple[State, Byproducts]]:
                full = paths.merge(assemble(trainable[0], trainable[1], True), self.frozen)
                return task._loss(full, state, self.observed, **mode)

            scaled = loss_of if self.scale is None else self.scale.around(loss_of)
            (loss, rest), grads = jax.value_and_grad(scaled, has_aux=True)(trainable)
            return loss, *rest, grads

        trainable = sparse_rows.without(params, touched), {p: t.rows for p, t in touched.items()}
        if self.microbatches == 1:
            loss, new_state, extra, grads = differentiated(self, state, trainable)
            grads = grads if axis_name is None else _as_terms_of_a_mean(grads, axis_name)
        else:
            if axis_name is not None:  # or a `shard_map` would sum each part's gradients
                trainable = vary_like(trainable, lax.axis_index(axis_name))
            each = functools.partial(differentiated, trainable=trainable)
            loss, new_state, extra, grads = self._in_parts(each, params, state, **mode)
        if axis_name is not None:
            if self.loss_fn is not None or self.microbatches > 1:
                loss = lax.pmean(loss, axis_name)  # it may be this device's own
            weight, sums = lax.psum((extra.weight, extra.sums), axis_name)
            extra = dataclasses.replace(extra, weight=weight, sums=sums)
        extra = self._judged(extra, loss, new_state, grads, axis_name)
        return Gradients(loss, unless(extra.skip, new_state, state), assemble(*grads), extra)

    def _judged(
        self,
        extra: Byproducts,
        loss: jax.Array,
        state: State,
        grads: PyTree,
        axis_name: AxisName,
    ) -> Byproducts:
        """`extra`, with whether to skip the update and why."""
        bad = overflowed = None
        if self.scale is not None:
            bad = overflowed = self.scale.can_fall & any_non_finite(grads, axis_name)
        if self.skips_non_finite:
            bad, has_loss = any_non_finite((loss, state, grads), axis_name), jnp.isfinite(loss)
            overflowed = None if overflowed is None else overflowed & has_loss
            sums = jax.tree.map(lambda total: jnp.where(has_loss, total, 0), extra.sums)
            extra = dataclasses.replace(extra, sums=sums)
        reasons = [
            r for r in (bad, None if extra.weight is None else extra.weight == 0) if r is not None
        ]
        skip = functools.reduce(jnp.logical_or, reasons) if reasons else None
        return dataclasses.replace(extra, skip=skip, not_finite=bad, overflowed=overflowed)

    def _in_parts(
        self, run: _Pass, params: Params, state: State, **mode: Unpack[Mode]
    ) -> tuple[jax.Array, State, Byproducts, PyTree]:
        """`run` on each micro-batch. Its last results, such as gradients, are added up."""
        # This pass only finds the weights of the loss's terms, so XLA drops all but the masks.
        params = lax.stop_gradient(paths.merge(params, self.frozen))
        weights = microbatches.mean_weights(self._terms(params, state, **mode), mode["axis_name"])

        def one(number: jax.Array, rows: PyTree, state: State) -> Partial:
            batch, piece, ids = rows
            task = dataclasses.replace(
                self, batch=batch, piece=piece, part=Part(number, ids, weights)
            )
            loss, state, extra, more = run(task, state)
            seen = extra.activations, extra.masks
            return Partial(loss, (extra.weight, extra.sums, more), state, extra.carry, seen)

        rows = self.batch, self.piece, row_ids(len(self.batch), mode["axis_name"])
        total = microbatches.accumulate(one, rows, state, self.microbatches)
        (weight, sums, more), (activations, masks) = total.sums, total.seen
        return (
            total.loss,
            total.state,
            Byproducts(activations, masks, total.by_row, weight, sums),
            more,
        )

    def _terms(self, params: Params, state: State, **mode: Unpack[Mode]) -> list[Sums]:
        """The loss's terms, for their weights. A `loss_fn` is taken for one mean.

        That is over the labels of the network's one scored output if there are such, or the rows.
        One of jaxdl's own says what it is over, by its `total_weight`.
        """
        plan, batch = self.plan, self.batch
        if self.loss_fn is None:
            return objective.terms(plan, params, self._forward(params, state, **mode)[0], batch)
        weight = feeding.total_row_weight(plan, batch)
        if hasattr(self.loss_fn, "total_weight"):
            weight = self.loss_fn.total_weight(params, state, batch)
        elif len(plan.scored) == 1 and objective.has_labels(plan, batch):
            run = self._forward(params, state, **mode)[0]
            (only,) = objective.entries(plan, run, batch).values()
            weight = only.weights.sum()
        return [Sums(weight, weight)]

    def _forward(
        self,
        params: Params,
        state: State,
        *,
        keep_all: bool = False,
        forward_mode: bool = False,
        **mode: Unpack[Mode],
    ) -> tuple[ForwardPass, Carry | None]:
        ids = None if self.part is None else self.part.ids
        options: dict[str, Any] = {"ids": ids, "keep_all": keep_all, "forward_mode": forward_mode}
        if self.piece is None:
            return objective.forward(self.plan, params, state, self.batch, **options, **mode), None
        return self.piece.forward(self.plan, params, state, self.batch, **options, **mode)

    def _loss(
        self,
        params: Params,
        state: State,
        observed: bool,
        forward_mode: bool = False,
        **mode: Unpack[Mode],
    ) -> tuple[jax.Array, tuple[State, Byproducts]]:
        plan, extra = self.plan, Byproducts()
        if self.loss_fn is None or observed or self.figures.needs_outputs:
            run, carry = self._forward(
                params, state, keep_all=observed, forward_mode=forward_mode, **mode
            )
            extra = Byproducts(carry=carry, sums=self.figures.of_outputs(params, run, self.batch))
        if observed:
            extra = dataclasses.replace(
                extra,
                activations={path: run.values[path].y for path in plan.by_path},
                masks={path: run.values[path].real for path in plan.by_path},
            )
        if self.loss_fn is not None:
            loss, new_state, own = self._users_loss(self.loss_fn, params, state, **mode)
            sums = extra.sums | figures.of_loss_fn(own, self.rows)
            return loss, (new_state, dataclasses.replace(extra, sums=sums))
        if self.part is None:
            loss = objective.total_loss(plan, params, run, self.batch, mode["axis_name"])
        else:
            loss = self.part.share(objective.terms(plan, params, run, self.batch))
            loss += objective.penalties(plan, params) / self.microbatches
        if self.piece is not None:
            extra = dataclasses.replace(extra, weight=self.piece.weight(plan, run, self.batch))
        return loss, (run.state, extra)

    def _users_loss(
        self, loss_fn: LossFn, params: Params, state: State, **mode: Unpack[Mode]
    ) -> tuple[jax.Array, State, objective.Figures]:
        if self.part is None:
            return objective.unpacked(loss_fn(params, state, self.batch, **mode))
        # It numbers the part's rows from 0, so their noise needs a key of the part's own.
        own = mode | {"key": jax.random.fold_in(mode["key"], self.part.number)}
        loss, new_state, found = objective.unpacked(loss_fn(params, state, self.batch, **own))
        terms = self._terms(lax.stop_gradient(params), state, **mode)
        (weight,) = microbatches.mean_weights(terms, mode["axis_name"])
        return self.part.share([Sums.of(loss, weight)]), new_state, found

    def updates(
        self, gradients: Gradients, opt_state: optax.OptState, params: Params
    ) -> tuple[Params, optax.OptState]:
        loss_at = functools.partial(self._loss_at, sparse_rows.split(params, self.tables)[1])
        updates, new = self.updater.update(
            gradients.grads, opt_state, params, gradients.loss, loss_at, gradients.extra.skip
        )
        if self.update_scale is None:
            return updates, new
        return self.updater.damped(self.update_scale, updates, params, opt_state, new)

    def _loss_at(self, tables: Params, dense: Params, forward_mode: bool = False) -> jax.Array:
        """The global batch's loss with the step's own noise, for optimisers such as L-BFGS."""
        axis_name = self.axis_name
        if axis_name is not None:  # they are equal already, but this averages their gradients
            dense = lax.pmean(dense, axis_name)
        mode: Mode = {"train": True, "key": self.key, "axis_name": axis_name}

        def loss_of(dense: Params) -> tuple[jax.Array, None]:
            params = paths.merge(paths.merge(dense, tables), self.frozen)

            def run(task: UpdateTask, state: State) -> tuple[jax.Array, State, Byproducts, None]:
                loss, (state, _) = task._loss(params, state, False, forward_mode, **mode)
                return loss, state, Byproducts(), None

            def recomputed(
                task: UpdateTask, state: State
            ) -> tuple[jax.Array, State, Byproducts, None]:
                return jax.checkpoint(functools.partial(run, task))(state)

            if self.microbatches == 1:
                return run(self, self.state)[0], None
            return self._in_parts(recomputed, params, self.state, **mode)[0], None

        scaled = loss_of if self.scale is None else self.scale.around(loss_of, _OPTIMIZERS_HEADROOM)
        loss = scaled(dense)[0]
        is_global = axis_name is None or (self.loss_fn is None and self.microbatches == 1)
        return loss if is_global else lax.pmean(loss, axis_name)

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


def per_device(key: jax.Array, axis_name: AxisName) -> jax.Array:
    return jax.random.fold_in(key, 0 if axis_name is None else lax.axis_index(axis_name))


def _as_terms_of_a_mean(grads: PyTree, axis_name: Hashable) -> PyTree:
    """Scales a device's gradients so that their mean over the devices is the batch's gradient.

    That already holds under `pmap`. In a default `shard_map` it is their sum that is.
    """
    axes = varying_axes(lax.axis_index(axis_name))

    def rescaled(grad: jax.Array) -> jax.Array:
        shared = tuple(axes & varying_axes(grad))
        return grad * lax.axis_size(shared) if shared else grad

    return jax.tree.map(rescaled, grads)
