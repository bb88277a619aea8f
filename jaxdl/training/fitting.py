"""fit: the training loop."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import optax

from jaxdl.data import batching
from jaxdl.data.dataset import MultiDataSet
from jaxdl.layers.base import Params, State
from jaxdl.network.graph import Graph
from jaxdl.network.value_checks import check_values
from jaxdl.parallel.strategy import Strategy
from jaxdl.training.evaluation import Evaluator
from jaxdl.training.history import History
from jaxdl.training.progress import ProgressDisplay
from jaxdl.training.reports import Reports
from jaxdl.training.run import Audience, Run
from jaxdl.training.step import Augment, LossFn
from jaxdl.training.trainer import Trainer

_DEFAULT_EPOCHS = 3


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
      loss_fn, augment: as for `Trainer`.
      shuffle: False keeps the rows in order.
      progress: show a bar on a terminal, and plain lines elsewhere.

    Raises:
      NonFiniteError: with the step's number, when the loss is NaN or infinite.
    """
    for name, limit in (("epochs", epochs), ("steps", steps)):
        if limit is not None and (not isinstance(limit, int | np.integer) or limit < 1):
            raise ValueError(f"{name} must be a positive int, got {limit!r}.")
    trainer = Trainer(net, optimizer, strategy=strategy, loss_fn=loss_fn, augment=augment)
    replicas = trainer._replicas
    batches = batching.Batches(
        data,
        batch_size,
        functools.partial(check_values, net.plan, labels=loss_fn is None, augment=augment),
        share=(0, 1) if replicas is None else (replicas.process, replicas.processes),
        devices=1 if replicas is None else len(replicas.local),
        shrink=True,
    )
    if epochs is None and steps is None:
        epochs = 1 if batches.single_pass else _DEFAULT_EPOCHS
    if batches.single_pass and epochs not in (None, 1):
        raise ValueError(batching.READ_ONCE)
    is_chief = replicas is None or replicas.process == 0
    audience = Audience(listeners, [ProgressDisplay()] if progress and is_chief else [])
    validator = (
        None if validation is None else Evaluator(net, validation, batch_size, loss_fn=loss_fn)
    )

    loop = _Loop(batches, audience, validator, epochs, steps, seed if shuffle else None)
    with audience.closing():
        sample = loop.first_batch()
        run = Run(trainer=trainer, sample=sample, total_steps=loop.total_steps, is_chief=is_chief)
        run._ts = trainer.init(jax.random.key(seed), sample, params=params, state=state)
        loop.train(run)
        return FitResult(*run.variables(), run.history, run.step, run.stop_reason)


@dataclasses.dataclass
class _Loop:
    batches: batching.Batches
    audience: Audience
    validator: Evaluator | None
    epochs: int | None
    steps: int | None
    shuffle_seed: int | None
    epoch: int = 1
    position: int = 0  # batches done in this epoch
    _opened: Iterator[MultiDataSet] | None = None

    @property
    def total_steps(self) -> int | None:
        per_epoch = self.batches.per_epoch
        by_epochs = None if per_epoch is None or self.epochs is None else per_epoch * self.epochs
        return min((n for n in (by_epochs, self.steps) if n is not None), default=None)

    def first_batch(self) -> MultiDataSet:
        first, self._opened = batching.peek(self._open())
        if first is None:
            raise ValueError("The data has no rows.")
        return first

    def train(self, run: Run) -> None:
        reports = Reports(run)
        self.audience.tell("on_fit_start", run)
        while not self._done(run) and (self.epochs is None or self.epoch <= self.epochs):
            run.epoch = self.epoch
            if not self._train_epoch(run, reports):
                break
            if self.position == 0:
                raise ValueError(f"The data gave no batches in epoch {self.epoch}.")
            self._end_epoch(run, reports)
            self.epoch, self.position = self.epoch + 1, 0
        reports.check_params()
        if self.position:
            self._end_epoch(run, reports)
        self.audience.tell("on_fit_end", run)

    def _done(self, run: Run) -> bool:
        return run.stop_reason is not None or (self.steps is not None and run.step >= self.steps)

    def _open(self) -> Iterator[MultiDataSet]:
        opened, self._opened = self._opened, None
        seed = None if self.shuffle_seed is None else (self.shuffle_seed % 2**63, self.epoch)
        return opened or self.batches.epoch(seed, self.position)

    def _train_epoch(self, run: Run, reports: Reports) -> bool:
        """Whether it reached the epoch's end."""
        with contextlib.closing(batching.prefetch(self._open())) as batches:
            for batch in batches:
                if self._done(run):
                    return False
                observers = self.audience.observers(run.step + 1)
                run._ts, run.info = run.trainer.step(run._ts, batch, observers=observers)
                run.step += 1
                self.position += 1
                reports.add(run.info, batch)
                self.audience.tell("on_step", run)
        return True

    def _end_epoch(self, run: Run, reports: Reports) -> None:
        reports.drain()
        run.metrics = {"epoch": self.epoch, "step": run.step, **run.history._means(self.position)}
        if self.validator is not None:
            figures = self.validator(*run.variables()).scalars()
            run.metrics |= {f"val_{name}": value for name, value in figures.items()}
        self.audience.tell("on_epoch_end", run)
        run.history._add_epoch(run.metrics)
