"""One training step, as a pure function of one device's state and rows."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import lax

from jaxdl._util import paths
from jaxdl._util.text import listing
from jaxdl._util.types import Array, AxisName, PyTree
from jaxdl.data.dataset import MultiDataSet, as_dataset
from jaxdl.layers.base import Params, State
from jaxdl.metrics.tally import Tally
from jaxdl.network import shapes
from jaxdl.network.graph import Graph
from jaxdl.network.objective import LossFn
from jaxdl.parallel.figures import SharingFigures
from jaxdl.parallel.strategy import Replica, Strategy
from jaxdl.training import figures, microbatches, optimizers
from jaxdl.training.figures import StepFigures, StepSums
from jaxdl.training.loss_scaling import LossScale, uses_float16, without_overflow
from jaxdl.training.task import Piece, Update, UpdateTask, per_device, real_rows, table_ids
from jaxdl.training.truncation import Truncation
from jaxdl.training.updater import Updater, unless
from jaxdl.training.weight_average import Variables, WeightAverage

Augment = Callable[[jax.Array, MultiDataSet], MultiDataSet]


@struct.dataclass
class TrainState:
    """Opaque; read it with `Trainer.variables`. `key` is raw key data, which can be stored.

    Its `Placement` decides how it lies on the devices.
    """

    replica: Replica
    frozen: Params
    key: jax.Array
    step: jax.Array
    # What some options keep, by name. A checkpoint that lacks one starts it afresh.
    extras: dict[str, PyTree]
    # Whether the optimiser takes its gradients at other params than it gives for use.
    evaluates_apart: bool = struct.field(pytree_node=False, default=False)

    @property
    def trained(self) -> Variables:
        """The params that are not frozen, and the state, without a moving average."""
        params = self.replica.params
        if self.evaluates_apart:
            params = optimizers.evaluated(params, self.replica.opt_state)
        return params, self.replica.state

    @property
    def variables(self) -> Variables:
        params, state = self.trained
        if "average" in self.extras:
            params, state = self.extras["average"].over((params, state))
        return paths.merge(params, self.frozen), state

    def without_average(self) -> "TrainState":
        extras = {name: value for name, value in self.extras.items() if name != "average"}
        return dataclasses.replace(self, extras=extras)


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
      skipped: in float16 or with `on_non_finite="skip"`, 1 if something was not finite and so
        nothing was updated, and else 0; of several pieces or of devices that train alone, the
        share. Otherwise None.
      figures: by name, the `train_metrics` of the global batch and the figures of the `loss_fn`.
    """

    loss: jax.Array
    step: Array | np.integer
    examples: Array | np.integer
    bytes_sent: Array | np.floating | None
    sharing: SharingFigures | None = None
    skipped: jax.Array | None = None
    figures: dict[str, jax.Array] = struct.field(default_factory=dict)
    # For `fit`, and not public: what the figures were made from.
    sums: StepSums = struct.field(default_factory=dict, repr=False)


@dataclasses.dataclass(frozen=True)
class StepTrace:
    """The inside of a step, on one device, as tracers. It is handed to `observe`.

    Attributes:
      info: what the step will report.
      params: all of them, before the update; but a sparse table is as the step leaves it, since
        to read it as it was XLA would have to copy it.
      grads, updates: for the params that are not frozen. They are free of any loss scale, and
        a gradient has zeros where that overflowed.
      opt_state: the optimiser's state after the update.
      activations, masks: of this device's rows, by layer; a mask is None or False for padding.
      axis_name: the axis over which the devices run, or None.
      local: whether `info`, `params` and `updates` are this device's alone.
      schedule_count: the number at which this update read the optimiser's schedule.
      update_scale: the factor by which `ReduceOnPlateau` shortens the updates, or None.

    With `truncate`, `info` is the whole step's, and the rest is of its last piece that has labels.
    With `microbatches`, the activations are the first part's, or those where a NaN began.
    """

    info: StepInfo
    params: Params
    grads: Params
    updates: Params
    opt_state: optax.OptState
    activations: dict[str, jax.Array]
    masks: dict[str, jax.Array | None]
    axis_name: AxisName
    local: bool
    schedule_count: jax.Array | None = None
    update_scale: jax.Array | None = None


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
    figures: StepFigures
    truncation: Truncation | None = None
    microbatches: int = 1
    ema: float | None = None
    skips_non_finite: bool = False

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

    def sample(self, batch: object, rows: int | None = None) -> MultiDataSet:
        """The shapes of what the network gets for `rows` rows like those of `batch`."""
        sample = shapes.abstract(as_dataset(batch), rows)
        if self.augment is None:
            return sample
        return jax.eval_shape(lambda rows: self.augmented(jax.random.key(0), rows), sample)

    def warn_of_one_row(self, batch: MultiDataSet) -> None:
        """Gives the layers' warnings for a batch of one row, which padding would hide from them."""
        sample = self.sample(batch, rows=1)
        found = shapes.infer(self.net.plan, sample)
        apply = functools.partial(self.net.apply, train=True, key=jax.random.key(0))
        jax.eval_shape(apply, found.params, found.state, sample)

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
        frozen = (owner for owner, step in self.net.plan.owners.items() if step.frozen)
        if stuck := [owner for owner in frozen if paths.get(expected, owner)]:
            raise ValueError(
                f"params= were given without state=, so the frozen layers {listing(stuck)} would "
                "keep their initial statistics for good. Pass the state that goes with the params."
            )
        return jax.jit(lambda key: self.net.init(key, sample)[1])(key) if expected else {}

    def _touched(self, sample: MultiDataSet) -> dict[str, jax.ShapeDtypeStruct]:
        """For one device's batch like `sample`, the shape of each sparse table's distinct ids."""
        if not self.updater.tables:
            return {}
        found = shapes.infer(self.net.plan, sample)
        return jax.eval_shape(
            lambda p, v: table_ids(self.updater, p, v), found.params, found.values
        )

    def fresh_extras(self) -> dict[str, PyTree]:
        """`TrainState.extras` before the first step."""
        extras: dict[str, PyTree] = {}
        if self.truncation is not None:
            extras["pieces"] = np.zeros((), np.int32)
        if uses_float16(self.net.plan):
            extras["loss_scale"] = LossScale.first()
        return extras

    def start(
        self, key: jax.Array, params: Params, state: State, sample: MultiDataSet
    ) -> TrainState:
        """`sample` has the shapes of one device's batch."""
        sample = jax.eval_shape(self._in_whole_parts, sample)
        touched = self._touched(self.truncation.first_piece(sample) if self.truncation else sample)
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
            self.fresh_extras(),
            optimizers.evaluates_apart(opt_state) and not each_its_own,
        )
        if self.ema is not None:
            ts.extras["average"] = WeightAverage.first(ts.trained)
        # A weakly typed leaf would come out of the first step changed, and be compiled again.
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), ts)

    def _in_whole_parts(self, batch: MultiDataSet) -> MultiDataSet:
        return microbatches.padded(batch, self.microbatches)

    def joint_variables(self, ts: TrainState, axis_name: Hashable) -> Variables:
        """What the replicas stand for together, under a strategy that lets them differ."""
        variables = self.strategy.variables(ts.replica, axis_name)
        if self.ema is not None and "average" in ts.extras:
            variables = ts.extras["average"].taking(variables, self.ema, True).over(variables)
        return paths.merge(variables[0], ts.frozen), variables[1]

    def step(
        self,
        ts: TrainState,
        batch: MultiDataSet,
        axis_name: AxisName,
        observers: Sequence[Observer] = (),
        extra: PyTree = None,
    ) -> tuple[TrainState, StepInfo]:
        batch = self.augmented(per_device(_keys(ts, ts.step)[1], axis_name), batch)
        batch, loss_fn = self._in_whole_parts(batch), self.loss_fn
        if loss_fn is not None and extra is not None:
            loss_fn = functools.partial(loss_fn, extra=extra)
        update = functools.partial(
            self._update, loss_fn=loss_fn, axis_name=axis_name, observed=bool(observers)
        )
        if self.truncation is None:
            new, done = update(ts, batch, None)
        else:
            new, done = self.truncation.run(update, ts, batch, ts.replica.params, bool(observers))

        local, rows = not self.strategy.synchronous, real_rows(batch)
        examples = rows if local or axis_name is None else lax.psum(rows, axis_name)
        found = figures.results(done.sums, self.tallies(batch))
        reported = done.bytes_sent, done.sharing, done.skipped, found, done.sums
        taken = ts.step + 1
        info = StepInfo(done.loss, taken, examples, *reported)
        for observer in observers:
            tables = self.updater.split(new.replica.params)[1]
            params = paths.merge(paths.merge(done.seen["params"], tables), ts.frozen)
            seen: dict[str, PyTree] = done.seen | {
                "params": params,
                "opt_state": new.replica.opt_state,
            }
            observer.observe(StepTrace(info, **seen, axis_name=axis_name, local=local))
        return dataclasses.replace(new, step=taken), info

    def tallies(self, sample: MultiDataSet) -> dict[str, Tally]:
        """Those of the `train_metrics`."""
        wanted = self.figures.needs_outputs
        return self.figures.tallies(shapes.infer(self.net.plan, sample).values) if wanted else {}

    def _update(
        self,
        ts: TrainState,
        batch: MultiDataSet,
        piece: Piece | None,
        *,
        loss_fn: LossFn | None,
        axis_name: AxisName,
        observed: bool,
    ) -> tuple[TrainState, Update]:
        extras = dict(ts.extras)
        number = ts.step if piece is None else extras["pieces"]
        task = UpdateTask(
            plan=self.net.plan,
            updater=self.updater,
            loss_fn=loss_fn,
            figures=self.figures,
            microbatches=self.microbatches,
            skips_non_finite=self.skips_non_finite,
            update_scale=extras.get("update_scale"),
            frozen=ts.frozen,
            state=ts.replica.state,
            batch=batch,
            piece=piece,
            key=_keys(ts, number)[0],
            step=number,
            axis_name=axis_name,
            observed=observed,
            scale=extras.get("loss_scale"),
            keeps_average=self.ema is not None,
        )
        replica, outcome = self.strategy.step(ts.replica, task, axis_name)
        found, extra = outcome.gradients, outcome.gradients.extra
        if piece is not None:
            extras["pieces"] = number + 1
        grads = found.grads
        skipped = None if extra.not_finite is None else extra.not_finite.astype(jnp.float32)
        if task.scale is not None:
            has_no_labels = None if piece is None else extra.weight == 0
            scale = task.scale.after(extra.overflowed)
            extras["loss_scale"] = unless(has_no_labels, scale, task.scale)
            grads = without_overflow(grads, extra.overflowed, found.loss) if observed else grads
        if self.ema is not None:
            # Devices that train apart also skip apart, and agree only after an exchange.
            counts = 1 if extra.skip is None or not self.strategy.synchronous else ~extra.skip
            due = (number + 1) % self.strategy.period == 0
            trained = dataclasses.replace(ts, replica=replica).trained
            extras["average"] = extras["average"].counting(counts).taking(trained, self.ema, due)
        seen = {
            "params": self.updater.split(ts.replica.params)[0],
            "grads": grads,
            "updates": outcome.updates,
            "activations": extra.activations,
            "masks": extra.masks,
            "schedule_count": optimizers.schedule_count(ts.replica.opt_state, number),
            "update_scale": task.update_scale,
        }
        reported = found.loss, outcome.bytes_sent, outcome.sharing, skipped
        done = Update(*reported, extra.carry, extra.weight, extra.sums, seen if observed else {})
        return dataclasses.replace(ts, replica=replica, extras=extras), done


def _keys(ts: TrainState, number: jax.Array) -> jax.Array:
    """For the network's noise and for `augment`."""
    return jax.random.split(jax.random.fold_in(_threefry_key(ts.key), number))


def _threefry_key(data: jax.Array) -> jax.Array:
    """From the data of any kind of key.

    Under `vmap` an rbg key ignores all rows' keys but the first, so noise would depend on padding.
    """
    key = jax.random.wrap_key_data(data[:2], impl="threefry2x32")
    return functools.reduce(jax.random.fold_in, data[2:], key)
