"""One training step, as a pure function of one device's state and rows."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import lax

from jaxdl import paths
from jaxdl.data.dataset import MultiDataSet
from jaxdl.layers.base import Params, State
from jaxdl.network import objective
from jaxdl.network.graph import Graph
from jaxdl.parallel.strategy import Gradients, Replica, Strategy

LossFn = Callable[..., tuple[jax.Array, State]]
Augment = Callable[[jax.Array, MultiDataSet], MultiDataSet]


@struct.dataclass
class TrainState:
    """Opaque; read it with `Trainer.variables`. `key` is raw key data, which can be stored."""

    replica: Replica
    frozen: Params
    key: jax.Array
    step: jax.Array


@struct.dataclass
class StepInfo:
    """What a step reports. Reading a field waits for the device.

    Attributes:
      loss: of the global batch, before the update.
      step: how many steps have been taken, this one included.
      examples: the rows of the global batch, without padding.
      bytes_sent: the size of the message that this device handed to the collective.
      sharing: under `ThresholdSharing`, its figures; otherwise None.
    """

    loss: jax.Array
    step: jax.Array
    examples: jax.Array
    bytes_sent: jax.Array
    sharing: Any = None


@dataclasses.dataclass(frozen=True)
class StepTrace:
    """The inside of a step, on one device, as tracers. It is handed to `observe`.

    Attributes:
      info: what the step will report.
      params: all of them, before the update.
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


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that is fixed for a run."""

    net: Graph
    optimizer: optax.GradientTransformationExtraArgs
    strategy: Strategy
    loss_fn: LossFn | None
    augment: Augment | None

    def start(self, key: jax.Array, params: Params, state: State) -> TrainState:
        trainable: Params = {}
        frozen: Params = {}
        for owner, step in self.net.plan.owners.items():
            if own := paths.get(params, owner):
                if step.frozen:
                    frozen = paths.put(frozen, owner, own)
                else:
                    trainable = paths.put(trainable, owner, own)
        if not trainable:
            raise ValueError("There is nothing to train: every layer is frozen or has no params.")
        replica = Replica(
            trainable, state, self.optimizer.init(trainable), self.strategy.init(trainable, None)
        )
        ts = TrainState(replica, frozen, jax.random.key_data(key), jnp.zeros((), jnp.int32))
        # A weakly typed leaf would come out of the first step changed, and be compiled again.
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), ts)

    def step(
        self,
        ts: TrainState,
        batch: MultiDataSet,
        axis_name: Hashable | None,
        observers: Sequence[Any] = (),
    ) -> tuple[TrainState, StepInfo]:
        key, augment_key = jax.random.split(
            jax.random.fold_in(jax.random.wrap_key_data(ts.key), ts.step)
        )
        if self.augment is not None:
            batch = _augmented(self.augment, _per_device(augment_key, axis_name), batch)
        task = _Task(self, ts.frozen, batch, key, ts.step, axis_name, bool(observers))
        replica, outcome = self.strategy.step(ts.replica, task, axis_name)

        rows = (
            jnp.int32(len(batch)) if batch.row_mask is None else batch.row_mask.sum(dtype="int32")
        )
        local = not self.strategy.synchronous
        info = StepInfo(
            loss=outcome.gradients.loss,
            step=ts.step + 1,
            examples=rows if local or axis_name is None else lax.psum(rows, axis_name),
            bytes_sent=outcome.bytes_sent,
            sharing=outcome.sharing,
        )
        for observer in observers:
            observer.observe(
                StepTrace(
                    info,
                    merge(ts.replica.params, ts.frozen),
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
    recipe: Recipe
    frozen: Params
    batch: MultiDataSet
    key: jax.Array
    step: jax.Array
    axis_name: Hashable | None
    observed: bool

    def gradients(self, params: Params, state: State, *, local: bool = False) -> Gradients:
        plan, loss_fn = self.recipe.net.plan, self.recipe.loss_fn
        # A device that trains alone numbers its rows from 0, so it needs a key of its own.
        key = _per_device(self.key, self.axis_name) if local else self.key
        mode: dict[str, Any] = {
            "train": True,
            "key": key,
            "axis_name": None if local else self.axis_name,
        }

        def loss_of(trainable: Params) -> tuple[jax.Array, Any]:
            full, seen = merge(trainable, self.frozen), None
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

        (loss, (new_state, seen)), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
        if loss_fn is not None and mode["axis_name"] is not None:
            loss = lax.pmean(loss, self.axis_name)  # in case it returned this device's own
        return Gradients(loss, new_state, grads, seen)

    def updates(self, gradients: Gradients, opt_state: Any, params: Params) -> tuple[Params, Any]:
        optimizer = self.recipe.optimizer
        return optimizer.update(gradients.grads, opt_state, params, value=gradients.loss)

    def apply(self, params: Params, updates: Params) -> Any:
        return optax.apply_updates(params, updates)


def merge(first: Params, second: Params) -> Params:
    """The union of nested dicts that have no leaf in common."""
    both = {key: merge(first[key], second[key]) for key in first if key in second}
    return {**first, **second, **both}


def _per_device(key: jax.Array, axis_name: Hashable | None) -> jax.Array:
    return jax.random.fold_in(key, 0 if axis_name is None else lax.axis_index(axis_name))


def _augmented(augment: Augment, key: jax.Array, batch: MultiDataSet) -> MultiDataSet:
    changed = augment(key, batch)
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


def _checked(returned: Any) -> tuple[jax.Array, State]:
    if not isinstance(returned, tuple) or len(returned) != 2 or jnp.ndim(returned[0]):
        raise TypeError("loss_fn must return (scalar loss, new state), as net.loss does.")
    return returned
