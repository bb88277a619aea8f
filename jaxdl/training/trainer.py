"""Trainer: a training step, for loops of your own."""

import functools
from collections.abc import Sequence
from typing import Literal

import jax
import numpy as np
import optax

from jaxdl._util.options import check_counts
from jaxdl._util.types import ArrayLike, AxisName, Key, PyTree
from jaxdl._util.warning import warn
from jaxdl.data.dataset import as_dataset
from jaxdl.data.types import Batch
from jaxdl.layers.base import Params, State
from jaxdl.metrics.choice import Metrics
from jaxdl.network import feeding, foreign, shapes
from jaxdl.network.graph import Graph
from jaxdl.network.objective import LossFn
from jaxdl.network.value_checks import check_values
from jaxdl.parallel.replicas import AXIS
from jaxdl.parallel.strategy import AllReduce, Strategy
from jaxdl.training import optimizers
from jaxdl.training.closures import ClosureCheck
from jaxdl.training.figures import StepFigures
from jaxdl.training.placement import Placement, placement_for, step_uncompiled
from jaxdl.training.placement.base import RunState, S
from jaxdl.training.step import Augment, Observer, PureStep, StepInfo, TrainState
from jaxdl.training.truncation import Truncation
from jaxdl.training.updater import Updater
from jaxdl.training.weight_average import check_decay


class Trainer:
    """What `fit` is made of, for loops of your own.

    Args:
      net: the network.
      optimizer: an Optax transformation. It sees only the params that are not frozen.
      strategy: from `jaxdl.parallel`; None trains on one device.
      loss_fn: replaces `net.loss`, with the same signature. It may return a third value, a dict of
        scalars, which become the step's `figures`.
      augment: `augment(key, batch)` returns the batch to train on. It runs inside the step, on
        each device's rows with a key of that device's own.
      sparse_optimizer: for `Embedding(sparse=True)` tables, if not `optimizer`. It must be
        elementwise, as SGD, Adagrad, Adam and AdamW are.
      truncate: truncated back-propagation. A step cuts its sequences into pieces of this many time
        steps and updates after each, with the carry kept and its gradient stopped. The optimiser's
        schedules count these updates; everything else counts steps, which are batches.
      microbatches: runs each batch in so many parts, one after another, and makes one update of
        them. That is the whole batch's, except that batch norm sees each part alone.
      ema: a decay, such as 0.999, for a moving average of the params and of batch norm's
        statistics. `variables` then gives the average.
      train_metrics: such as `["accuracy"]`, taken from the step's own outputs, into `figures`.
      on_non_finite: "skip" makes no update from a batch whose loss or gradients are not finite,
        and says so in `skipped`. With "raise" it is left to the loop to look at the loss.

    Example:
      >>> import jax, numpy as np, optax
      >>> import jaxdl, jaxdl.layers as L
      >>> x, y = np.eye(2, dtype="float32"), np.array([0, 1])
      >>> net = jaxdl.Sequential([L.Output(2, loss="cross_entropy")])
      >>> trainer = jaxdl.Trainer(net, optax.sgd(1.0))
      >>> ts = trainer.init(jax.random.key(0), (x, y))
      >>> for _ in range(3):
      ...     ts, info = trainer.step(ts, (x, y))
      >>> params, state = trainer.variables(ts)
      >>> print(info.step, info.examples)
      3 2
    """

    def __init__(
        self,
        net: Graph,
        optimizer: optax.GradientTransformation,
        *,
        strategy: Strategy | None = None,
        loss_fn: LossFn | None = None,
        augment: Augment | None = None,
        sparse_optimizer: optax.GradientTransformation | None = None,
        truncate: int | None = None,
        microbatches: int = 1,
        ema: float | None = None,
        train_metrics: Metrics = (),
        on_non_finite: Literal["raise", "skip"] = "raise",
    ) -> None:
        check_counts(truncate=truncate, microbatches=microbatches)
        check_decay(ema)
        if on_non_finite not in ("raise", "skip"):
            raise ValueError(f"on_non_finite must be 'raise' or 'skip', got {on_non_finite!r}.")
        if truncate is not None and loss_fn is not None:
            raise ValueError(
                "truncate= cannot be used with loss_fn=, which has no way to pass a carry on. Give "
                "the Output a loss of your own instead, as in Output(units, loss=f)."
            )
        if not isinstance(net, Graph):
            raise TypeError(f"net must be a Graph or a Sequential, got {type(net).__name__}.")
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise TypeError(f"optimizer must be one such as optax.adam(1e-3), got {optimizer!r}.")
        if strategy is not None and not isinstance(strategy, Strategy):
            raise TypeError(f"strategy must be one such as parallel.AllReduce(), got {strategy!r}.")
        self.net, self.optimizer, self.strategy, self.loss_fn = net, optimizer, strategy, loss_fn
        self._naming = feeding.naming(net.plan, labels=loss_fn is None)
        updater = Updater.of(net.plan, optimizer, sparse_optimizer)
        truncation = None if truncate is None else Truncation(net.plan, int(truncate))
        self._pure = PureStep(
            net,
            updater,
            strategy or AllReduce(),
            loss_fn,
            augment,
            StepFigures.of(net.plan, train_metrics),
            truncation,
            microbatches=int(microbatches or 1),
            ema=ema,
            skips_non_finite=on_non_finite == "skip",
        )
        self._closures = ClosureCheck(loss_fn)

    @functools.cached_property
    def placement(self) -> Placement:
        """Made late, since the pure methods need no devices."""
        return placement_for(self._pure, self.strategy)

    def pure_init(
        self,
        key: Key,
        batch: Batch,
        *,
        params: Params | None = None,
        state: State | None = None,
    ) -> TrainState:
        """`init` for one device, neither compiled nor copying.

        Only the shapes and dtypes of `batch` matter.
        """
        sample = self._pure.sample(self._naming.if_dict(batch))
        start = self._pure.starting_point(key, sample, params, state)
        return self._pure.start(*start, sample)

    def pure_step(
        self, ts: S, batch: Batch, *, axis_name: AxisName = None, extra: PyTree = None
    ) -> tuple[S, StepInfo]:
        """`step` for one device, uncompiled, for your own `vmap`, `scan` or `shard_map`.

        With `axis_name` it shares the step over that axis by the strategy, or else by `AllReduce`.
        """
        if axis_name is None and self.strategy is not None and self.strategy.replicated:
            axis_name = AXIS
        self._check_extra(extra)
        batch = as_dataset(self._naming.for_step(batch))
        return step_uncompiled(self._pure, ts, batch, axis_name, extra)

    def init(
        self,
        key: Key,
        batch: Batch,
        *,
        params: Params | None = None,
        state: State | None = None,
    ) -> RunState:
        """The state before the first step. `params` and `state` are copied, or made if absent."""
        named = self._naming.if_dict(batch)
        if (augment := self._pure.augment) is not None:
            for problem in foreign.inspect_augment(augment, shapes.abstract(as_dataset(named))):
                warn(f"augment {problem}")
        self.placement.has_begun_a_run = True
        return self.placement.init(key, named, params, state)

    def step(
        self,
        ts: RunState,
        batch: Batch,
        *,
        observers: Sequence[Observer] = (),
        extra: PyTree = None,
    ) -> tuple[RunState, StepInfo]:
        """One step on a MultiDataSet or `(inputs, labels)`. It consumes `ts`.

        With several processes, `batch` holds this process's rows. Each observer's
        `observe(trace)` is traced into a variant of the step, which is compiled once.

        `extra` is a pytree of arrays that may change from step to step, such as another network's
        params. `loss_fn` gets it as `extra=`, and no gradient is taken for it.
        """
        self.placement.check_alive(ts)
        if self.loss_fn is not None or extra is not None:
            self._check_extra(extra)
            self._closures.check()
        named = self._naming.for_step(batch)
        if any(map(_would_wrap, jax.tree.leaves(named))):  # unless they are masked, this raises
            labels, augment = self.loss_fn is None, self._pure.augment
            check_values(self.net.plan, as_dataset(named), labels=labels, augment=augment)
        return self.placement.step(ts, named, observers, extra)

    def _check_extra(self, extra: PyTree) -> None:
        if extra is not None and self.loss_fn is None:
            raise TypeError("extra= is handed to the loss_fn, but this Trainer has none.")

    def variables(self, ts: RunState, *, averaged: bool = True) -> tuple[Params, State]:
        """Copies of `(params, state)`, which stay valid after further steps.

        With `ema=` they are the moving average, unless `averaged` is False. With several processes,
        all must call it.
        """
        self.placement.check_alive(ts)
        return self.placement.variables(ts, averaged=averaged)

    def opt_state(self, ts: RunState) -> optax.OptState:
        """A copy of the optimiser's state; the first device's, where each has its own.

        With sparse tables it is a pair: the state for the other params, and a dict of the tables'.
        """
        self.placement.check_alive(ts)
        return optimizers.as_optax_has_it(self.placement.opt_state(ts))


def _would_wrap(leaf: ArrayLike) -> bool:
    """Whether it holds an integer that JAX would cut to 32 bits without a word."""
    if isinstance(leaf, jax.Array):
        return False
    array = np.asarray(leaf)
    wide = array.dtype.itemsize == 8 and array.dtype.kind in "iu"
    return wide and bool((array.astype(jax.dtypes.canonicalize_dtype(array.dtype)) != array).any())
