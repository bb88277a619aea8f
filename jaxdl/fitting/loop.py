"""The epochs and steps of `fit`."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator

from jaxdl.data import batching
from jaxdl.data.dataset import MultiDataSet
from jaxdl.fitting.interruption import Interruption
from jaxdl.fitting.listener_group import ListenerGroup
from jaxdl.fitting.process_group import ProcessGroup
from jaxdl.fitting.reports import Reports
from jaxdl.fitting.resuming import Saver
from jaxdl.fitting.run import Run
from jaxdl.inference.evaluation import Evaluator
from jaxdl.parallel import processes
from jaxdl.parallel.devices import STEPS_IN_FLIGHT


@dataclasses.dataclass(kw_only=True)
class Loop:
    """`position` counts the batches done in `epoch`; with the seed, these fix what comes next."""

    batches: batching.Batches
    listener_group: ListenerGroup
    validator: Evaluator | None
    saver: Saver | None
    epochs: int | None
    steps: int | None
    shuffle_seed: int | None
    process_group: ProcessGroup | None = None
    interruption: Interruption = dataclasses.field(default_factory=Interruption)
    epoch: int = 1
    position: int = 0
    _opened: Iterator[MultiDataSet] | None = None

    def first_batch(self) -> MultiDataSet:
        first, self._opened = batching.peek(self._open())
        first = first if self.process_group is None else self.process_group.sample(first)
        if first is None:
            raise ValueError("The data has no rows.")
        return first

    def prepare(self, run: Run) -> None:
        """Resumes, if there is a checkpoint, and works out how far there is to go."""
        self._run = run
        if self.validator is not None:
            self.validator.check_shapes(run.trainer.placement.pure.sample(run.sample))
        if self.saver is not None:
            self.epoch, self.position = self.saver.restore(run)
        if run.step:
            once = self._opened if self.batches.single_pass and self.epoch == 1 else None
            self._opened = once and itertools.islice(once, self.position, None)
        run.epoch = self.epoch
        self._reports = Reports(run)
        limits = [] if self.steps is None else [self.steps]
        if self.batches.per_epoch is not None and self.epochs is not None:
            left = (self.epochs - self.epoch + 1) * self.batches.per_epoch - self.position
            limits.append(run.step + left)
        run.total_steps = max(min(limits), run.step) if limits else None

    def own_flags(self) -> tuple[int, int]:
        """Whether this process wants to stop, and the signal that it has had."""
        self._reports.drain()  # all processes must issue their collectives in one order
        return self._run.stop_reason is not None, self.interruption.received

    def train(self) -> int:
        """Returns the signal that cut the run short, or 0."""
        run = self._run
        self.listener_group.call("on_fit_start", run)
        while not self._done(synchronize=True) and (
            self.epochs is None or self.epoch <= self.epochs
        ):
            run.epoch = self.epoch
            if not self._train_epoch():
                break
            if self.position == 0:
                raise ValueError(f"The data gave no batches in epoch {self.epoch}.")
            self._end_epoch()
            self.epoch, self.position = self.epoch + 1, 0
            if self.saver is not None and self.saver.due(run, epoch_ended=True):
                self._save()
        self._reports.check_params()
        self._save()
        if signal := self._flags()[1]:
            return signal
        if self.position:  # after the checkpoint, since a resumed run will finish this epoch
            self._end_epoch()
        self.listener_group.call("on_fit_end", run)
        return 0

    def _flags(self) -> tuple[int, ...]:
        if self.process_group is None:
            return self._run.stop_reason is not None, self.interruption.received
        return self.process_group.agreed

    def _done(self, *, synchronize: bool = False) -> bool:
        if synchronize and self.process_group is not None:
            self.process_group.synchronize()
        stop, signal = self._flags()
        if stop:
            self._run.stop("another process asked to stop")
        return bool(stop or signal) or (self.steps is not None and self._run.step >= self.steps)

    def _open(self) -> Iterator[MultiDataSet]:
        opened, self._opened = self._opened, None
        seed = None if self.shuffle_seed is None else (self.shuffle_seed % 2**63, self.epoch)
        return opened or self.batches.epoch(seed, self.position)

    def _read_ahead(self) -> contextlib.AbstractContextManager[Iterator[MultiDataSet]]:
        if self.process_group is None and self.batches.dataset is not None:
            # Rows in memory are gathered while earlier steps run; a thread would only compete.
            return contextlib.nullcontext(self._open())
        depth = STEPS_IN_FLIGHT if self.process_group is None else self.process_group.interval
        return contextlib.closing(batching.prefetch(self._open(), depth))

    def _train_epoch(self) -> bool:
        """Whether it reached the epoch's end."""
        run, process_group = self._run, self.process_group
        with self._read_ahead() as own:
            for batch in own if process_group is None else process_group.batches(own, run.step):
                if self._done():
                    return False
                # Only now is it known that the step before did not end the epoch.
                if self.saver is not None and self.saver.due(run):
                    self._save()
                observers = self.listener_group.observers(run.step + 1)
                run.train_state, run.info = run.trainer.placement.step(
                    run.train_state, batch, observers
                )
                run.step += 1
                self.position += 1
                self._reports.add(run.info, batch)
                self.listener_group.call("on_step", run)
                processes.heartbeat()
        return True

    def _end_epoch(self) -> None:
        run = self._run
        self._reports.drain()
        means = run.history.means(self.position)
        examples = means.pop("examples")
        if self.process_group is not None:
            means["loss"] = self.process_group.mean_loss(means["loss"], examples)
        run.metrics = {"epoch": self.epoch, "step": run.step, **means}
        if self.validator is not None:
            figures = self.validator(
                *run.trainer.placement.variables(run.train_state, borrow=True)
            ).scalars()
            run.metrics |= {f"val_{name}": value for name, value in figures.items()}
        self.listener_group.call("on_epoch_end", run)
        run.history.add_epoch(run.metrics)
        processes.heartbeat()

    def _save(self) -> None:
        if self.saver is not None and self.saver.unsaved(self._run):
            self._reports.check_params()
            self.saver.save(self._run, self.epoch, self.position)
            processes.heartbeat()
