"""fit: puts a training run together."""

import contextlib
import dataclasses
import functools
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Literal

import jax
import optax

from jaxdl._util.options import check_counts
from jaxdl.data import batching
from jaxdl.data.types import Data
from jaxdl.fitting.accumulation import AccumulationCheck
from jaxdl.fitting.failure import HeldFailure
from jaxdl.fitting.history import History
from jaxdl.fitting.interruption import Interruption
from jaxdl.fitting.listener_group import ListenerGroup
from jaxdl.fitting.loop import Loop
from jaxdl.fitting.process_group import ProcessGroup
from jaxdl.fitting.progress import ProgressDisplay
from jaxdl.fitting.reading import Reader
from jaxdl.fitting.resuming import Saver
from jaxdl.fitting.run import Run
from jaxdl.fitting.saving import Saving
from jaxdl.fitting.skipping import SkipCheck, skipped_steps
from jaxdl.fitting.training_figures import TrainingFigures
from jaxdl.fitting.validation import validator, warn_of_unused, with_named
from jaxdl.fitting.weighting import warn_of_uneven_weights
from jaxdl.inference.programs import fresh_programs
from jaxdl.layers.base import Params, State
from jaxdl.metrics.choice import Choice, Metrics
from jaxdl.network import feeding
from jaxdl.network.graph import Graph
from jaxdl.network.objective import LossFn
from jaxdl.network.value_checks import check_values
from jaxdl.parallel import processes
from jaxdl.parallel.strategy import Strategy
from jaxdl.storage import identity
from jaxdl.storage.checkpoints import Checkpoints
from jaxdl.training import optimizers
from jaxdl.training.step import Augment
from jaxdl.training.trainer import Trainer

_DEFAULT_EPOCHS = 3
_SAME_CALL = (
    "All must pass the same options and in-memory data, and see the same checkpoint folder. "
    "For data of each process's own, pass an iterable of batches."
)


@dataclasses.dataclass(frozen=True)
class FitResult:
    """The trained variables and the run's figures.

    Attributes:
      params, state: as `predict` and `save` take them.
      history: the figures of each epoch, and in `history.steps` of each step.
      steps: how many were taken, those before a resume included.
      stop_reason: None if it ran to the end.
      skipped_steps: how many updated nothing, since something in them was not finite.
      opt_state: the optimiser's state after the last step, as `Trainer.opt_state` gives it.
    """

    params: Params = dataclasses.field(repr=False)
    state: State = dataclasses.field(repr=False)
    history: History
    steps: int
    stop_reason: str | None = None
    skipped_steps: int = 0
    opt_state: optax.OptState = dataclasses.field(default=None, repr=False)


def fit(
    net: Graph,
    optimizer: optax.GradientTransformation,
    data: Data,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int = 128,
    seed: int = 0,
    params: Params | None = None,
    state: State | None = None,
    validation: Data | None = None,
    validate_every: int | None = None,
    metrics: Metrics | None = None,
    train_metrics: Metrics = (),
    listeners: Sequence[object] = (),
    strategy: Strategy | None = None,
    loss_fn: LossFn | None = None,
    augment: Augment | None = None,
    sparse_optimizer: optax.GradientTransformation | None = None,
    truncate: int | None = None,
    microbatches: int = 1,
    ema: float | None = None,
    on_non_finite: Literal["raise", "skip"] = "raise",
    checkpoint_dir: str | os.PathLike[str] | Checkpoints | None = None,
    shuffle: bool = True,
    progress: bool = True,
) -> FitResult:
    """Trains a network.

    Args:
      net: the network.
      optimizer: an Optax transformation.
      data: a MultiDataSet, `(inputs, labels)`, a dict by name, a stream from a `Vectorizer`, a
        re-iterable of batches, which keep their own size and order, or a function that returns one.
        Each array leads with the rows: inputs are (rows, ...), and class ids (rows,).
      epochs, steps: stop at whichever comes first. With neither, 3 epochs.
      batch_size: of the global batch. The last one is padded and masked.
      seed: decides the initial params, the order of the rows and all noise.
      params, state: to start from. They are copied.
      validation: data that is evaluated after each epoch, into the history's "val_" figures.
      validate_every: a number of steps that takes an epoch's place for validation, the history,
        listeners and checkpoints, as endless data needs. `epochs` still counts passes.
      metrics: for the validation data, as for `evaluate`.
      train_metrics: as for `Trainer`; they may also name those of `metrics`.
      listeners: objects that are told of the run's progress; see `jaxdl.listeners`.
      strategy: from `jaxdl.parallel`; None trains on one device.
      loss_fn, augment, sparse_optimizer, truncate, microbatches: as for `Trainer`.
      ema: a decay, such as 0.999. Validation, the checkpoints' variables and the result then have
        a moving average of the params and of batch norm's statistics.
      on_non_finite: "skip" leaves out a step whose loss or gradients are not finite, and counts it.
      checkpoint_dir: a folder, or `Checkpoints` to say how often to save. If it holds a checkpoint
        of this run, the run goes on from there; `epochs` and `steps` count from its beginning.
      shuffle: False keeps the rows in order.
      progress: show a bar on a terminal, and plain lines elsewhere.

    Raises:
      NonFiniteError: with the step's number, when the loss is NaN or infinite; with "skip", when
        20 steps in a row were skipped.

    Example:
      >>> import numpy as np, optax
      >>> import jaxdl, jaxdl.layers as L
      >>> x, y = np.eye(2, dtype="float32"), np.array([0, 1])
      >>> net = jaxdl.Sequential([L.Output(2, loss="cross_entropy")])
      >>> result = jaxdl.fit(net, optax.sgd(1.0), (x, y), epochs=20, progress=False)
      >>> result.steps, result.history["loss"][-1] < 0.1
      (20, True)
      >>> jaxdl.predict(net, result.params, result.state, x).argmax(-1)
      array([0, 1])
    """
    check_counts(epochs=epochs, steps=steps, validate_every=validate_every)
    if not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be an int, got {seed!r}.")
    choice = Choice.of(metrics)
    trainer = Trainer(
        net,
        optimizer,
        strategy=strategy,
        loss_fn=loss_fn,
        augment=augment,
        sparse_optimizer=sparse_optimizer,
        truncate=truncate,
        microbatches=microbatches,
        ema=ema,
        train_metrics=with_named(train_metrics, choice),
        on_non_finite=on_non_finite,
    )
    placement = trainer.placement
    process, count = placement.process, placement.processes
    if count > 1:
        processes.exit_at_once_on_error()
    batches = batching.Batches(
        data,
        batch_size,
        functools.partial(check_values, net.plan, labels=loss_fn is None, augment=augment),
        naming=feeding.naming(net.plan, labels=loss_fn is None),
        share=(process, count),
        devices=placement.row_multiple,
        shrink=True,
        keep_on_device=True,
    )
    if loss_fn is None:
        warn_of_uneven_weights(net.plan, batches)
    if epochs is None and steps is None:
        epochs = 1 if batches.single_pass else _DEFAULT_EPOCHS
    if batches.single_pass and epochs not in (None, 1):
        raise ValueError(batching.READ_ONCE)
    listener_group = _listener_group(listeners, trainer, progress)
    if validation is None:
        warn_of_unused(choice, trainer, listener_group.listeners)
    compared = checkpoint_dir is not None or count > 1
    settings = identity.of_data(data, batches, seed, shuffle, count) if compared else {}
    if checkpoint_dir is not None and not isinstance(checkpoint_dir, Checkpoints):
        checkpoint_dir = Checkpoints(checkpoint_dir)
    interruption = Interruption()
    loop = Loop(
        reader=Reader(batches, seed if shuffle else None, checkpoint_dir is not None),
        listener_group=listener_group,
        validator=validator(trainer, validation, batch_size, choice),
        interruption=interruption,
        failure=HeldFailure(interruption, held=checkpoint_dir is not None, alone=count == 1),
        epochs=epochs,
        steps=steps,
        entry_every=validate_every,
    )

    with contextlib.ExitStack() as stack:
        stack.enter_context(fresh_programs())
        stack.enter_context(listener_group.closing())
        if strategy is not None and count > 1:
            stack.enter_context(processes.watchdog(strategy.timeout))
            step_options = truncate, microbatches, ema, on_non_finite, validate_every
            _join_processes(loop, strategy, settings | {"step": step_options}, checkpoint_dir)
        if checkpoint_dir is not None:
            saver = Saver(checkpoint_dir, listener_group, settings)
            stack.enter_context(saver.claimed())
            loop.saving = Saving(
                saver, checkpoint_dir.every_steps, listener_group, loop.reader, loop.failure
            )
        run = Run(trainer=trainer, sample=loop.first_batch(), is_chief=process == 0, choice=choice)
        run.train_state = trainer.init(jax.random.key(seed), run.sample, params=params, state=state)
        if strategy is not None and batches.batch_size == 1 and not batches.is_iterable:
            placement.pure.warn_of_one_row(run.sample)
        loop.prepare(run)
        run.options = {"batch_size": None if batches.is_iterable else batches.batch_size}
        run.options |= {"seed": seed, "shuffle": shuffle, "epochs": epochs, "steps": steps}
        run.options |= {"validate_every": validate_every, "truncate": truncate}
        if checkpoint_dir is None and (count == 1 or batches.dataset is not None):
            run.final_step = run.total_steps
        if checkpoint_dir is not None:
            stack.enter_context(interruption.held())
            if run.step and run.is_chief:
                print(f"Resuming from step {run.step} in {checkpoint_dir.directory}.", flush=True)
        if not (signal := loop.train()):
            result = _result(run)
    if signal := signal or interruption.received:
        if run.is_chief and run.step:
            print(f"Interrupted; the run is saved at step {run.step}.", flush=True)
        interruption.deliver(signal)
    return result


def _join_processes(
    loop: Loop, strategy: Strategy, settings: Mapping[str, object], checkpoints: Checkpoints | None
) -> None:
    stored = None if checkpoints is None else checkpoints.steps[-1:]
    call = {**settings, "epochs": loop.epochs, "steps": loop.steps, "checkpoint": stored}
    processes.check_same(str(call), "their call of fit", _SAME_CALL)
    loop.process_group = ProcessGroup(strategy.period, loop.drained_flags)


def _listener_group(listeners: Sequence[object], trainer: Trainer, progress: bool) -> ListenerGroup:
    placement = trainer.placement
    display = [ProgressDisplay()] if progress and placement.process == 0 else []
    has_figures = trainer.loss_fn is not None or placement.pure.figures.needs_outputs
    first = [TrainingFigures()] if has_figures else []
    return ListenerGroup(listeners, [*display, AccumulationCheck(), SkipCheck()], first)


def _result(run: Run) -> FitResult:
    placement, ts = run.trainer.placement, run.train_state
    return FitResult(
        *(run.returned or placement.variables(ts, borrow=True)),
        run.history,
        run.step,
        run.stop_reason,
        len(skipped_steps(run.history)),
        optimizers.as_optax_has_it(placement.opt_state(ts, borrow=True)),
    )
