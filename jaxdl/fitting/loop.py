"""The epochs and steps of `fit`."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Generator

from jaxdl.data.dataset import MultiDataSet
from jaxdl.fitting.chunks import Chunker, Work, take_steps
from jaxdl.fitting.failure import HeldFailure
from jaxdl.fitting.interruption import Interruption
from jaxdl.fitting.listener_group import ListenerGroup, until_multiple
from jaxdl.fitting.prefetching import Prefetcher
from jaxdl.fitting.process_group import ProcessGroup
from jaxdl.fitting.reading import Reader
from jaxdl.fitting.reports import Reports
from jaxdl.fitting.run import Run
from jaxdl.fitting.saving import NoSaving
from jaxdl.inference.evaluation import Evaluator
from jaxdl.parallel import processes
from jaxdl.parallel.devices import STEPS_IN_FLIGHT


@dataclasses.dataclass(kw_only=True)
class Loop:
    """`position` counts the batches done in `epoch`; with the seed, these fix what comes next.

    The history gets an entry, and the listeners their `on_epoch_end`, after each epoch or else
    after every `entry_every` steps.
    """

    reader: Reader
    listener_group: ListenerGroup
    validator: Evaluator | None
    interruption: Interruption
    failure: HeldFailure
    epochs: int | None
    steps: int | None
    entry_every: int | None = None
    saving: NoSaving = dataclasses.field(default_factory=NoSaving)
    process_group: ProcessGroup | None = None
    epoch: int = 1
    position: int = 0

    def first_batch(self) -> MultiDataSet:
        first = self.reader.first()
        first = first if self.process_group is None else self.process_group.sample(first)
        if first is None:
            raise ValueError("The data has no rows.")
        return first

    def prepare(self, run: Run) -> None:
        """Resumes, if there is a checkpoint, and works out how far there is to go."""
        self._run = run
        if self.validator is not None:
            self.validator.check_shapes(run.trainer.placement.pure.sample(run.sample))
        self.epoch, self.position = self.saving.restore(run)
        run.epoch = self.epoch
        self._reports, self._prefetcher = Reports(run), Prefetcher(run, self.reader.batches)
        limits = [] if self.steps is None else [self.steps]
        if (per_epoch := self.reader.batches.per_epoch) is not None and self.epochs is not None:
            limits.append(run.step + (self.epochs - self.epoch + 1) * per_epoch - self.position)
        run.total_steps = max(min(limits), run.step) if limits else None

    def own_flags(self) -> tuple[int, int, int]:
        """Whether this process wants to stop, the signal that it has had, and whether it failed."""
        stop, failed = self._run.stop_reason is not None, self.failure.error is not None
        return stop, self.interruption.received, failed

    def drained_flags(self) -> tuple[int, int, int]:
        self._reports.drain()  # all processes must issue their collectives in one order
        return self.own_flags()

    def train(self) -> int:
        """Returns the signal that cut the run short, or 0."""
        run = self._run
        self.listener_group.call("on_fit_start", run)
        self.saving.catch_up(run)
        with self.failure.raised_afterwards():
            self._enter_if_due()  # an entry that failed before a resume is still due
            while not self._done(synchronize=True) and self.epoch <= (self.epochs or math.inf):
                run.epoch = self.epoch
                if not (self._train_epoch() and self._end_epoch()):
                    break
            self._reports.check_params()
            self.failure.anywhere()  # so that all processes raise
            self._save()
        if signal := self._flags()[1]:
            run.is_interrupted = True
            return signal
        if self._steps_since_entry:  # after the checkpoint, since a resumed run will go on from it
            run.epoch = self.epoch - (self.position == 0)
            self._measure_epoch()
            self.listener_group.call("on_epoch_end", run)
            run.history.add_epoch(run.metrics)
        self.listener_group.call("on_fit_end", run)
        return 0

    @property
    def _steps_since_entry(self) -> int:
        return self._run.step - self._run.history.last_entry_step

    def _flags(self) -> tuple[int, ...]:
        return self.own_flags() if self.process_group is None else self.process_group.agreed

    def _steps_left(self) -> float:
        return 0 if any(self._flags()) else (self.steps or math.inf) - self._run.step

    def _done(self, *, synchronize: bool = False) -> bool:
        if synchronize and self.process_group is not None:
            self.process_group.synchronize()
        if self._flags()[0]:
            self._run.stop("another process asked to stop")
        return self._steps_left() <= 0

    def _steps_unattended(self) -> float:
        needed = self.listener_group.steps_until_needed(self._run)
        needed = min(needed, until_multiple(self._run.step, self.entry_every))
        return min(needed, self.saving.steps_until_due(self._run), self._steps_left())

    @functools.cached_property
    def _chunker(self) -> Chunker | None:
        return Chunker.of(self._run, self.reader.batches)

    def _work(self) -> Generator[Work | None, None, None]:
        """The rest of the epoch. None stands for what could not be read, or was left unread."""
        if self._chunker is not None:
            seed = self.reader.seed(self.epoch)
            chunks = self._chunker.epoch(seed, self.position, self._steps_unattended)
            yield from self.failure.guarding(chunks)
        elif self.process_group is None:
            yield from self._work_alone()
        else:
            yield from self._work_together(self.process_group)

    def _work_alone(self) -> Generator[Work | None, None, None]:
        batches = self.reader.batches
        with (
            self._reading(STEPS_IN_FLIGHT if batches.dataset is None else 0) as own,
            contextlib.closing(
                self._prefetcher.placed(own, ahead=not batches.is_iterable)
            ) as ready,
        ):
            yield from self.failure.guarding(ready)

    def _work_together(self, group: ProcessGroup) -> Generator[Work | None, None, None]:
        in_thread = self.reader.batches.dataset is None or self._prefetcher.uses_thread
        with self._reading(group.most_steps if in_thread else 0) as own:
            for batches in group.rounds(self.failure.guarding(group.checked(own)), self._run.step):
                yield from self._prefetcher.placed(batches, ahead=True)

    def _reading(
        self, ahead: int
    ) -> contextlib.closing[Generator[MultiDataSet | None, None, None]]:
        own = self.reader.epoch(self.epoch, self.position, self._will_train_on, ahead)
        return contextlib.closing(own)

    def _will_train_on(self, number: int) -> bool:
        """The batch of that number in this epoch."""
        return number - self.position < self._steps_left()

    def _train_epoch(self) -> bool:
        """Whether it reached the epoch's end."""
        run = self._run
        with contextlib.closing(self._work()) as works:
            for work in works:
                # Only now is it known that the step before did not end the epoch.
                if not self._done() and self.saving.due(run):
                    self._save()
                if self._done() or work is None:
                    return False
                self._step(work)
                if not self._enter_if_due():
                    return False
        self._reports.drain()
        return not self.failure.anywhere()

    def _step(self, work: Work) -> None:
        run = self._run
        with self.failure.if_alone:  # other processes would be waiting inside the step
            run.call = take_steps(run, work, self.listener_group.observers(run.step + 1))
        if self.failure.alone and self.failure.error is not None:
            return
        run.step += run.call.count
        self.position += run.call.count
        self._reports.add()
        self.saving.before_on_step()
        self.listener_group.call("on_step", run, self.failure)
        processes.heartbeat()

    def _end_epoch(self) -> bool:
        """Whether the run can go on."""
        if self.position == 0:
            return self._run_dry()
        if self.entry_every is None and self._steps_since_entry:
            return self._enter(ends_epoch=True)
        self.epoch, self.position = self.epoch + 1, 0
        return True

    def _enter_if_due(self) -> bool:
        """Whether the run can go on."""
        if not self.entry_every or self._run.step % self.entry_every or not self._steps_since_entry:
            return True
        self._reports.drain()
        if self.failure.anywhere() or not self._enter(ends_epoch=False):
            return False
        self._done(synchronize=True)  # so that all processes stop here if a listener asked to
        return True

    def _enter(self, *, ends_epoch: bool) -> bool:
        """Validates, calls `on_epoch_end` and adds to the history. False if any of it failed."""
        run, due = self._run, False
        self.saving.before_epoch_end(run, self.epoch, self.position)
        with self.failure:
            self._measure_epoch()
        if self.failure.anywhere():
            return False
        self.listener_group.call("on_epoch_end", run, self.failure)
        with self.failure:
            due = self.saving.due(run, epoch_ended=True)
        if self.failure.anywhere():
            return False
        run.history.add_epoch(run.metrics)
        if ends_epoch:
            self.epoch, self.position = self.epoch + 1, 0
        processes.heartbeat()
        if due:
            self._save()
        return True

    def _run_dry(self) -> bool:
        self._run.epoch = max(self.epoch - 1, 1)
        with self.failure:
            if self.epochs is not None:
                raise ValueError(f"The data gave no batches in epoch {self.epoch}.")
            self._run.stop(f"the data ended after {self._run.step} of {self.steps} steps")
        return False

    def _measure_epoch(self) -> None:
        run = self._run
        means = run.history.means(self._steps_since_entry)
        examples = means.pop("examples")
        if self.process_group is not None:
            means["loss"] = self.process_group.mean_loss(means["loss"], examples)
        run.metrics = {"epoch": run.epoch, "step": run.step, **means}
        if self.validator is not None:
            variables = run.trainer.placement.variables(run.train_state, borrow=True)
            figures = self.validator(*variables).scalars()
            run.metrics |= {f"val_{name}": value for name, value in figures.items()}

    def _save(self) -> None:
        if self.saving.unsaved(self._run):
            self._reports.check_params()
            self.saving.save(self._run, self.epoch, self.position)
            processes.heartbeat()
