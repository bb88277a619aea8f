"""One training step, as a pure function of one device's state and rows."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from jaxdl._util import masking, paths, sparse_rows
from jaxdl._util.meshes import varying_axes
from jaxdl._util.sparse_rows import SparseRows, TouchedRows
from jaxdl._util.text import listing
from jaxdl.data.dataset import MultiDataSet, as_dataset
from jaxdl.layers.base import Params, State
from jaxdl.network import objective, shapes
from jaxdl.network.graph import Graph
from jaxdl.network.objective import LossFn
from jaxdl.parallel.strategy import Gradients, Replica, Strategy
from jaxdl.training import optimizers
from jaxdl.training.updater import Updater

Augment = Callable[[jax.Array, MultiDataSet], MultiDataSet]


@struct.dataclass
class TrainState:
    """Opaque; read it with `Trainer.variables`. `key` is raw key data, which can be stored.

    Its form on the devices is its `Placement`'s affair.
    """

    replica: Replica
    frozen: Params
    key: jax.Array
    step: jax.Array
    # Whether the optimiser takes its gradients at other params than it gives for use.
    evaluates_apart: bool = struct.field(pytree_node=False, default=False)

    @property
    def variables(self) -> tuple[Params, State]:
        params = self.replica.params
        if self.evaluates_apart:
            params = optimizers.evaluated(params, self.replica.opt_state)
        return paths.merge(params, self.frozen), self.replica.state


@struct.dataclass
class StepInfo:
    """What a step reports, as scalars of JAX or NumPy. Reading a field may wait for the device.

    Attributes:
      loss: of the global batch, before the update.
      step: how many steps have been taken, this one included.
      examples: the rows of the global batch, without padding.
      bytes_sent: the size of the message that this device handed to the collective. None under
        `Sharded`, where the compiler places the collectives.
      sharing: under `ThresholdSharing`, its figures; otherwise None.
    """

    loss: jax.Array
    step: Any
    examples: Any
    bytes_sent: Any
    sharing: Any = None


@dataclasses.dataclass(frozen=True)
class StepTrace:
    """The inside of a step, on one device, as tracers. It is handed to `observe`.

    Attributes:
      info: what the step will report.
      params: all of them, before the update; but a sparse table is as the step leaves it, since
        to read it as it was XLA would have to copy it.
      grads, updates: for the params that are not frozen.
      opt_state: the optimiser's state after the update.
      activations, masks: of this device's rows, by layer; a mask is None or False for padding.
      axis_name: the axis over which the devices run, or None.
      local: whether `info`, `params` and `updates` are this device's alone.
    """

    info: StepInfo
    params: Params
    grads: Params
    updates: Params
    opt_state: Any
    activations: dict[str, jax.Array]
    masks: dict[str, Any]
    axis_name: Hashable | None
    local: bool


class Observer(Protocol):
    def observe(self, trace: StepTrace) -> None: ...


@dataclasses.dataclass(frozen=True)
class PureStep:
    """All that is fixed for a run, with the pure functions that start it and step it."""

    net: Graph
    updater: Updater
    strategy: Strategy
    loss_fn: LossFn | None
    augment: Augment | None

    def augmented(self, key: jax.Array, batch: MultiDataSet) -> MultiDataSet:
        changed = batch if self.augment is None else self.augment(key, batch)
        if not isinstance(changed, MultiDataSet):
            raise TypeError(
                "augment must return a MultiDataSet, such as batch.replace(features=...), "
                f"got {type(changed).__name__}."
            )
        if changed.row_mask is not None or batch.row_mask is None:
            return changed
        if len(changed) != len(batch):
            raise ValueError("augment changed the number of rows, so it must also give a row_mask.")
        return changed.replace(row_mask=batch.row_mask)

    def sample(self, batch: Any, rows: int | None = None) -> MultiDataSet:
        """The shapes of what the network gets for `rows` rows like those of `batch`."""
        sample = shapes.abstract(as_dataset(batch), rows)
        if self.augment is None:
            return sample
        return jax.eval_shape(lambda rows: self.augmented(jax.random.key(0), rows), sample)

    def starting_point(
        self, key: jax.Array, sample: MultiDataSet, params: Params | None, state: State | None
    ) -> tuple[jax.Array, Params, State]:
        """The key for training, and the variables that were given or else new ones."""
        key, train_key = jax.random.split(key)
        if params is None and state is None:
            return train_key, *self.net.init(key, sample)
        expected = shapes.infer(self.net.plan, sample)
        for name, given in (("params", params), ("state", state)):
            differences = paths.shape_differences(getattr(expected, name), given)
            if given is not None and differences:
                raise ValueError(
                    f"{name}= do not fit this network: {listing(differences)}. "
                    "jaxdl.load_weights copies in the part that does."
                )
        if params is None:
            params = self.net.init(key, sample)[0]
        if state is None:
            state = self._fresh_state(key, sample, expected.state)
        return train_key, params, state

    def _fresh_state(self, key: jax.Array, sample: MultiDataSet, expected: State) -> State:
        if stuck := [path for path in self.net.frozen_paths if paths.get(expected, path)]:
            raise ValueError(
                f"params= were given without state=, so the frozen layers {listing(stuck)} would "
                "keep their initial statistics for good. Pass the state that goes with the params."
            )
        return jax.jit(lambda key: self.net.init(key, sample)[1])(key) if expected else {}

    def touched(self, sample: MultiDataSet) -> dict[str, jax.ShapeDtypeStruct]:
        """For one device's batch like `sample`, the shape of each sparse table's distinct ids."""
        if not self.updater.tables:
            return {}
        found = shapes.infer(self.net.plan, sample)
        return jax.eval_shape(lambda p, v: _ids(self.updater, p, v), found.params, found.values)

    def start(self, key: jax.Array, params: Params, state: State, touched: Any) -> TrainState:
        trainable: Params = {}
        frozen: Params = {}
        for owner, step in self.net.plan.owners.items():
            trained, fixed = step.split(paths.get(params, owner))
            trainable = paths.put(trainable, owner, trained) if trained else trainable
            frozen = paths.put(frozen, owner, fixed) if fixed else frozen
        if not trainable:
            raise ValueError("There is nothing to train: every layer is frozen or has no params.")
        opt_state = self.updater.init(trainable)
        if each_its_own := "opt_state" in self.strategy.per_device:
            optimizers.check_apart(opt_state, type(self.strategy).__name__)
        ts = TrainState(
            Replica(trainable, state, opt_state, self.strategy.init(trainable, touched)),
            frozen,
            jax.random.key_data(key),
            jnp.zeros((), jnp.int32),
            optimizers.evaluates_apart(opt_state) and not each_its_own,
        )
        # A weakly typed leaf would come out of the first step changed, and be compiled again.
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), ts)

    def step(
        self,
        ts: TrainState,
        batch: MultiDataSet,
        axis_name: Hashable | None,
        observers: Sequence[Observer] = (),
    ) -> tuple[TrainState, StepInfo]:
        key, augment_key = jax.random.split(jax.random.fold_in(_threefry_key(ts.key), ts.step))
        batch = self.augmented(_per_device(augment_key, axis_name), batch)
        task = _Task(
            self, ts.frozen, ts.replica.state, batch, key, ts.step, axis_name, bool(observers)
        )
        replica, outcome = self.strategy.step(ts.replica, task, axis_name)

        local = not self.strategy.synchronous
        info = StepInfo(
            loss=outcome.gradients.loss,
            step=ts.step + 1,
            examples=task.rows if local or axis_name is None else lax.psum(task.rows, axis_name),
            bytes_sent=outcome.bytes_sent,
            sharing=outcome.sharing,
        )
        dense = sparse_rows.without(ts.replica.params, task.tables)
        tables = sparse_rows.split(replica.params, task.tables)[1]
        for observer in observers:
            observer.observe(
                StepTrace(
                    info,
                    paths.merge(paths.merge(dense, tables), ts.frozen),
                    outcome.gradients.grads,
                    outcome.updates,
                    replica.opt_state,
                    activations=outcome.gradients.extra[0],
                    masks=outcome.gradients.extra[1],
                    axis_name=axis_name,
                    local=local,
                )
            )
        return dataclasses.replace(ts, replica=replica, step=info.step), info


@dataclasses.dataclass(frozen=True)
class _Task:
    pure: PureStep
    frozen: Params
    state: State
    batch: MultiDataSet
    key: jax.Array
    step: jax.Array
    axis_name: Hashable | None
    observed: bool

    @property
    def rows(self) -> jax.Array:
        mask = self.batch.row_mask
        return jnp.int32(len(self.batch)) if mask is None else mask.sum(dtype=jnp.int32)

    @property
    def tables(self) -> Collection[str]:
        return self.pure.updater.tables

    def gradients(self, params: Params, state: State, *, local: bool = False) -> Gradients:
        plan, loss_fn = self.pure.net.plan, self.pure.loss_fn
        # A device that trains alone numbers its rows from 0, so it needs a key of its own.
        key = _per_device(self.key, self.axis_name) if local else self.key
        mode: dict[str, Any] = {
            "train": True,
            "key": key,
            "axis_name": None if local else self.axis_name,
        }

        touched: dict[str, SparseRows] = {}
        if self.tables:  # XLA keeps only the part of this pass that leads to the ids
            everything = paths.merge(params, self.frozen)
            values = objective.forward(
                plan, everything, state, self.batch, keep_all=True, **mode
            ).values
            for path, ids in _ids(self.pure.updater, params, values).items():
                touched[path] = SparseRows.of(paths.get(params, path), ids)

        def assemble(dense: Params, rows: dict[str, jax.Array], as_params: bool = False) -> Params:
            for path, table in touched.items():
                own = dataclasses.replace(table, rows=rows[path])
                dense = paths.put(
                    dense, path, TouchedRows.of(own.ids, own.rows) if as_params else own
                )
            return dense

        def loss_of(trainable: Any) -> tuple[jax.Array, Any]:
            full = paths.merge(assemble(trainable[0], trainable[1], as_params=True), self.frozen)
            seen = None
            if loss_fn is None or self.observed:
                run = objective.forward(
                    plan, full, state, self.batch, keep_all=self.observed, **mode
                )
            if self.observed:
                values = {path: run.values[path] for path in plan.by_path}
                seen = {p: v.y for p, v in values.items()}, {p: v.real for p, v in values.items()}
            if loss_fn is not None:
                loss, new_state = _checked(loss_fn(full, state, self.batch, **mode))
                return loss, (new_state, seen)
            loss = objective.total_loss(plan, full, run, self.batch, mode["axis_name"])
            return loss, (run.state, seen)

        trainable = sparse_rows.without(params, touched), {p: t.rows for p, t in touched.items()}
        (loss, (new_state, seen)), grads = jax.value_and_grad(loss_of, has_aux=True)(trainable)
        if (axis_name := mode["axis_name"]) is not None:
            # In a default shard_map these are shares that add up; under pmap they average.
            axes = varying_axes(lax.axis_index(axis_name))

            def rescaled(grad: jax.Array) -> jax.Array:
                shared = tuple(axes & varying_axes(grad))
                return grad * lax.axis_size(shared) if shared else grad

            grads = jax.tree.map(rescaled, grads)
        if loss_fn is not None and mode["axis_name"] is not None:
            loss = lax.pmean(loss, self.axis_name)  # in case it returned this device's own
        return Gradients(loss, new_state, assemble(*grads), seen)

    def updates(self, gradients: Gradients, opt_state: Any, params: Params) -> tuple[Params, Any]:
        loss_at = functools.partial(self._loss_at, sparse_rows.split(params, self.tables)[1])
        return self.pure.updater.update(gradients.grads, opt_state, params, gradients.loss, loss_at)

    def _loss_at(self, tables: Params, dense: Params, forward_mode: bool = False) -> jax.Array:
        """The global batch's loss with the step's own noise, for optimisers that look around."""
        plan, loss_fn, axis_name = self.pure.net.plan, self.pure.loss_fn, self.axis_name
        if axis_name is not None:  # they are equal already, but this averages their gradients
            dense = lax.pmean(dense, axis_name)
        params = paths.merge(paths.merge(dense, tables), self.frozen)
        mode: dict[str, Any] = {"train": True, "key": self.key, "axis_name": axis_name}
        if loss_fn is not None:
            loss = loss_fn(params, self.state, self.batch, **mode)[0]
            return loss if axis_name is None else lax.pmean(loss, axis_name)
        run = objective.forward(
            plan, params, self.state, self.batch, forward_mode=forward_mode, **mode
        )
        return objective.total_loss(plan, params, run, self.batch, axis_name)

    def apply(self, params: Params, updates: Params) -> Any:
        return self.pure.updater.apply(params, updates)


def _ids(updater: Updater, params: Params, values: Any) -> dict[str, jax.Array]:
    """Each sparse table's distinct ids, masked ones left out."""

    def unmasked(value: Any, size: int) -> jax.Array:
        wide = value.y if value.y.dtype.itemsize >= 4 else value.y.astype(jnp.int32)
        return masking.fill(wide, value.real, size).ravel()

    sizes = {path: paths.get(params, path).shape[0] for path in updater.tables}
    return {
        path: sparse_rows.distinct(
            jnp.concatenate([unmasked(values[s], sizes[path]) for s in sources]), sizes[path]
        )
        for path, sources in updater.tables.items()
    }


def _threefry_key(data: jax.Array) -> jax.Array:
    """From the data of any kind of key.

    Under `vmap` an rbg key ignores all rows' keys but the first, so noise would depend on padding.
    """
    key = jax.random.wrap_key_data(data[:2], impl="threefry2x32")
    return functools.reduce(jax.random.fold_in, data[2:], key)


def _per_device(key: jax.Array, axis_name: Hashable | None) -> jax.Array:
    return jax.random.fold_in(key, 0 if axis_name is None else lax.axis_index(axis_name))


def _checked(returned: Any) -> tuple[jax.Array, State]:
    if not isinstance(returned, tuple) or len(returned) != 2 or jnp.ndim(returned[0]):
        raise TypeError("loss_fn must return (scalar loss, new state), as net.loss does.")
    return returned
