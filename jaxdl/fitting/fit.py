"""fit: puts a training run together."""

import contextlib
import dataclasses
import functools
import numbers
import os
from collections.abc import Sequence
from typing import Any

import jax
import optax

from jaxdl._util.options import check_counts
from jaxdl.data import batching
from jaxdl.fitting.accumulation import AccumulationCheck
from jaxdl.fitting.failure import HeldFailure
from jaxdl.fitting.history import History
from jaxdl.fitting.interruption import Interruption
from jaxdl.fitting.listener_group import ListenerGroup
from jaxdl.fitting.loop import Loop
from jaxdl.fitting.overflow import OverflowCheck
from jaxdl.fitting.process_group import ProcessGroup
from jaxdl.fitting.progress import ProgressDisplay
from jaxdl.fitting.reading import Reader
from jaxdl.fitting.resuming import Saver
from jaxdl.fitting.run import Run
from jaxdl.fitting.saving import Saving
from jaxdl.fitting.weighting import warn_of_uneven_weights
from jaxdl.inference.evaluation import Evaluator
from jaxdl.inference.programs import fresh_programs
from jaxdl.layers.base import Params, State
from jaxdl.network import feeding
from jaxdl.network.graph import Graph
from jaxdl.network.objective import LossFn
from jaxdl.network.value_checks import check_values
from jaxdl.parallel import processes
from jaxdl.parallel.strategy import Strategy
from jaxdl.storage import identity
from jaxdl.storage.checkpoints import Checkpoints
from jaxdl.training.step import Augment
from jaxdl.training.trainer import Trainer

_DEFAULT_EPOCHS = 3
_SAME_CALL = (
    "All must pass the same options and in-memory data, and see the same checkpoint folder. "
    "For data of each process's own, pass an iterable of batches."
)


@dataclasses.dataclass(frozen=True)
class FitResult:
    """The trained variables and the run's figures. `stop_reason` is None if it ran to the end."""

    params: Params = dataclasses.field(repr=False)
    state: State = dataclasses.field(repr=False)
    history: History
    steps: int
    stop_reason: str | None = None


def fit(
    net: Graph,
    optimizer: optax.GradientTransformation,
    data: Any,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int = 128,
    seed: int = 0,
    params: Params | None = None,
    state: State | None = None,
    validation: Any = None,
    listeners: Sequence[Any] = (),
    strategy: Strategy | None = None,
    loss_fn: LossFn | None = None,
    augment: Augment | None = None,
    sparse_optimizer: optax.GradientTransformation | None = None,
    truncate: int | None = None,
    checkpoint_dir: str | os.PathLike[str] | Checkpoints | None = None,
    shuffle: bool = True,
    progress: bool = True,
) -> FitResult:
    """Trains a network.

    Args:
      net: the network.
      optimizer: an Optax transformation.
      data: a MultiDataSet, `(inputs, labels)`, a stream from a `Vectorizer`, or a re-iterable of
        batches, which keep their own size and order.
      epochs, steps: stop at whichever comes first. With neither, 3 epochs.
      batch_size: of the global batch. The last one is padded and masked.
      seed: decides the initial params, the order of the rows and all noise.
      params, state: to start from. They are copied.
      validation: data that is evaluated after each epoch, into the history's "val_" figures.
      listeners: objects that are told of the run's progress; see `jaxdl.listeners`.
      strategy: from `jaxdl.parallel`; None trains on one device.
      loss_fn, augment, sparse_optimizer, truncate: as for `Trainer`.
      checkpoint_dir: a folder, or `Checkpoints` to say how often to save. If it holds a checkpoint
        of this run, the run goes on from there; `epochs` and `steps` count from its beginning.
      shuffle: False keeps the rows in order.
      progress: show a bar on a terminal, and plain lines elsewhere.

    Raises:
      NonFiniteError: with the step's number, when the loss is NaN or infinite.
    """
    check_counts(epochs=epochs, steps=steps)
    if not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be an int, got {seed!r}.")
    trainer = Trainer(
        net,
        optimizer,
        strategy=strategy,
        loss_fn=loss_fn,
        augment=augment,
        sparse_optimizer=sparse_optimizer,
        truncate=truncate,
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
        devices=placement.local_devices,
        shrink=True,
        keep_on_device=True,
    )
    if loss_fn is None:
        warn_of_uneven_weights(net.plan, batches)
    if epochs is None and steps is None:
        epochs = 1 if batches.single_pass else _DEFAULT_EPOCHS
    if batches.single_pass and epochs not in (None, 1):
        raise ValueError(batching.READ_ONCE)
    display = [ProgressDisplay()] if progress and process == 0 else []
    listener_group = ListenerGroup(listeners, [*display, AccumulationCheck(), OverflowCheck()])
    compared = checkpoint_dir is not None or count > 1
    settings = identity.of_data(data, batches, seed, shuffle, count) if compared else {}
    if checkpoint_dir is not None and not isinstance(checkpoint_dir, Checkpoints):
        checkpoint_dir = Checkpoints(checkpoint_dir)
    interruption = Interruption()
    loop = Loop(
        reader=Reader(batches, seed if shuffle else None, checkpoint_dir is not None),
        listener_group=listener_group,
        validator=_validator(trainer, validation, batch_size),
        interruption=interruption,
        failure=HeldFailure(interruption, held=checkpoint_dir is not None, alone=count == 1),
        epochs=epochs,
        steps=steps,
    )

    with contextlib.ExitStack() as stack:
        stack.enter_context(fresh_programs())
        stack.enter_context(listener_group.closing())
        if strategy is not None and count > 1:
            stack.enter_context(processes.watchdog(strategy.timeout))
            _join_processes(loop, strategy, settings | {"truncate": truncate}, checkpoint_dir)
        if checkpoint_dir is not None:
            saver = Saver(checkpoint_dir, listener_group, settings)
            stack.enter_context(saver.claimed())
            loop.saving = Saving(
                saver, checkpoint_dir.every_steps, listener_group, loop.reader, loop.failure
            )
        run = Run(trainer=trainer, sample=loop.first_batch(), is_chief=process == 0)
        run.train_state = trainer.init(jax.random.key(seed), run.sample, params=params, state=state)
        if strategy is not None and batches.batch_size == 1 and not batches.is_iterable:
            placement.pure.warn_of_one_row(run.sample)
        loop.prepare(run)
        if checkpoint_dir is not None:
            stack.enter_context(interruption.held())
            if run.step and run.is_chief:
                print(f"Resuming from step {run.step} in {checkpoint_dir.directory}.", flush=True)
        if not (signal := loop.train()):
            final = run.returned or placement.variables(run.train_state, borrow=True)
            result = FitResult(*final, run.history, run.step, run.stop_reason)
    if signal := signal or interruption.received:
        if run.is_chief and run.step:
            print(f"Interrupted; the run is saved at step {run.step}.", flush=True)
        interruption.deliver(signal)
    return result


def _join_processes(
    loop: Loop, strategy: Strategy, settings: dict[str, Any], checkpoints: Checkpoints | None
) -> None:
    stored = None if checkpoints is None else checkpoints.steps[-1:]
    call = {**settings, "epochs": loop.epochs, "steps": loop.steps, "checkpoint": stored}
    processes.check_same(str(call), "their call of fit", _SAME_CALL)
    loop.process_group = ProcessGroup(strategy.period, loop.drained_flags)


def _validator(trainer: Trainer, data: Any, batch_size: int) -> Evaluator | None:
    if isinstance(data, float):
        raise TypeError("validation takes data, not a share; MultiDataSet.split sets some aside.")
    together = trainer.placement.processes > 1 and processes.agree(data is None)
    if data is None:
        return None
    strategy = trainer.strategy
    spread = None if strategy is None else strategy.partitioning(all_processes=together)
    try:
        return Evaluator(
            trainer.net, data, batch_size, loss_fn=trainer.loss_fn, partitioning=spread
        )
    except (TypeError, ValueError) as error:
        error.add_note("In the validation data.")
        raise
