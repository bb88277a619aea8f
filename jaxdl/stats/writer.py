"""The thread that turns measurements into reports, stores them and runs the sinks."""

import collections
import contextlib
import dataclasses
import functools
import logging
import math
import queue
import statistics
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdl._util.types import JsonObject, Scalar
from jaxdl.stats import host
from jaxdl.stats.config import StatsConfig
from jaxdl.stats.ending import LatestSteps
from jaxdl.stats.measuring import Packing, to_report
from jaxdl.stats.records import Report, RunInfo
from jaxdl.stats.settings import Settings, Stretch
from jaxdl.stats.storage import Location, RunDatabase
from jaxdl.stats.tables import LANDMARKS, Tables

Sink = Callable[[Report], object]

_SEARCHED_FOR_RATES = 1000  # reports; reading all of a long run would hold up its resume

_log = logging.getLogger(__name__)
_REPEATED_STEP = (
    "Step %d was recorded again; only a step's first report is kept. Count steps on across "
    "epochs, and inside pmap or shard_map give record() the axis_name."
)


class Worker:
    """Runs jobs in order on a thread. The first error is kept for the caller and ends the work."""

    def __init__(self) -> None:
        # Unbounded, so that a slow disk or sink never holds up the device.
        self._jobs: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._errors: list[BaseException] = []
        self.failed = False
        self._thread = threading.Thread(target=self._work, name="jaxdl.stats", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[..., None], *args: object) -> None:
        self._jobs.put(functools.partial(job, *args))

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            try:
                if not self.failed:
                    job()
            except BaseException as error:
                self._errors.append(error)
                self.failed = True
            self._jobs.task_done()

    def raise_error(self) -> None:
        if self._errors:
            raise self._errors.pop()

    def wait(self) -> None:
        self._jobs.join()
        self.raise_error()

    def stop(self) -> None:
        self._jobs.put(None)
        self._thread.join()


class Writer:
    """The host's side of a recorder. One thread at a time may call it, `count_step` excepted."""

    def __init__(
        self, location: Location, config: StatsConfig, sinks: Sequence[Sink], settings: Settings
    ) -> None:
        self._store, self._config, self._sinks = RunDatabase(location), config, sinks
        self._info = RunInfo(
            started=time.time(),
            config=dataclasses.asdict(config),
            software=host.software(),
            hardware=host.hardware(),
            settings=settings,
        )
        self._stretches = [Stretch(-1, settings)]
        self._next: Stretch | None = None  # a resume's, which counts once it has taken a step
        self._latest = LatestSteps()
        self._stored_last: Report | None = None
        self._has_reports = False
        self._opened = time.perf_counter()
        self._pace: host.Pace | None = None
        self._steps: collections.deque[tuple[int, Scalar, Scalar | None, Scalar | None]] = (
            collections.deque()
        )
        self._sent: list[float] = []
        self._reached: set[str] = set()
        self._received: set[int] = set()
        self._has_warned = False
        self._collections = host.CollectionTimer() if config.garbage_collection else None

    def start(self, step: int, examples: int | None, model: Mapping[str, object]) -> None:
        if self._pace is not None:
            raise RuntimeError("start() must be called once, before anything is recorded.")
        self._info = dataclasses.replace(self._info, model=dict(model))
        with self._store.tables() as tables:
            is_same = _is_same_run(tables.info().model, self._info.model)
        self._begin(step if step and is_same else None, step, examples)

    def _start_unannounced(self, first_step: int) -> None:
        """Steps that go on from those stored, under the same config, are taken for a resume."""
        if self._pace is not None:
            return
        with self._store.tables() as tables:
            stored, earlier = tables.info(), tables.latest(before=first_step)
        if earlier is not None and stored.config == self._info.config:
            self._info = dataclasses.replace(self._info, model=stored.model)
            self._begin(first_step - 1, None, None)
        else:
            self._begin(None, None, None)

    def _begin(self, after_step: int | None, step: int | None, examples: int | None) -> None:
        with self._store.tables() as tables:
            stored = tables.info()
            if after_step is not None and stored.started:
                self._stretches = _stretches_up_to(after_step, tables)
                kept = self._stretches[-1]
                self._next = Stretch(after_step, kept.given | self._info.settings, kept.rates)
                self._info = dataclasses.replace(
                    self._info,
                    started=stored.started,
                    shapes=stored.shapes,
                    settings=self._next.settings,
                )
                info = dataclasses.replace(stored, settings=kept.settings)
            else:
                info = self._info
            self._store.begin(info, after_step, self._stretches)
            latest = tables.latest()
            self._reached = set(filter(tables.value, LANDMARKS))
        self._has_reports = latest is not None
        so_far = latest.performance if latest else None
        self._pace = host.Pace(self._opened, step, examples, so_far)
        self._tell_sinks("start", self._info, after_step)

    def _note_training(self, step: int, rates: Mapping[str, float]) -> None:
        has_begun = False
        if self._next is not None:
            if step <= self._next.after:
                return
            self._stretches.append(self._next)
            self._next, has_begun = None, True
        if self._stretches[-1].note_rates(step, rates) or has_begun:
            self._info = dataclasses.replace(self._info, settings=self._stretches[-1].settings)
            self._store.set("stretches", self._stretches)
            self._store.set("info", self._info)

    def count_step(
        self, step: int, loss: Scalar, examples: Scalar | None, bytes_sent: Scalar | None
    ) -> None:
        self._steps.append((step, loss, examples, bytes_sent))

    def read_steps(self, before: float = math.inf) -> None:
        while self._steps and self._steps[0][0] < before:
            step, loss, examples, bytes_sent = self._steps.popleft()
            self._start_unannounced(step)
            assert self._pace is not None
            if examples is not None:
                self._pace.count(step, int(examples))
            if bytes_sent is not None and step % self._config.reporting_frequency:
                self._sent.append(float(bytes_sent))
            if step not in self._received:
                totals = self._pace.totals(time.perf_counter(), step)
                performance = totals if self._config.performance else None
                self._pass(
                    Report(step=step, loss=float(loss), time=time.time(), performance=performance)
                )

    def receive(
        self,
        packing: Packing,
        vectors: Mapping[str, np.ndarray],
        shapes: dict[str, dict[str, list[int]]],
        arrived: float,
    ) -> None:
        began = time.perf_counter()
        measurement = packing.unpack(vectors)
        if self._is_repeat(measurement.step):
            return
        self.read_steps(before=measurement.step)
        self._start_unannounced(measurement.step)
        assert self._pace is not None
        self._pace.count(measurement.step, measurement.examples)
        report = to_report(self._config, measurement, time.time() - (began - arrived))
        is_due = report.step % self._config.reporting_frequency == 0
        if shapes != self._info.shapes:
            self._info = dataclasses.replace(self._info, shapes=shapes)
            self._store.set("info", self._info)
        report = self._with_host_figures(report, arrived, began, is_due)
        self._reach("first_measured", report)
        self._pass(report, is_due)
        if is_due:
            self._store.add_report(report)
            self._has_reports = True
            for sink in self._sinks:
                sink(report)

    def _with_host_figures(
        self, report: Report, arrived: float, began: float, is_due: bool
    ) -> Report:
        """Means and rates are since the last reporting step."""
        assert self._pace is not None
        parts: dict[str, Any] = {}
        if "bytes_sent" in report.sharing and (self._sent or self._config.reporting_frequency == 1):
            # A strategy that sends every few steps may do so in all reporting steps, or in none.
            mean = statistics.fmean([*self._sent, report.sharing["bytes_sent"]])
            parts["sharing"] = {**report.sharing, "mean_bytes_sent": mean}
        if is_due:
            self._sent = []
        if self._config.memory:
            parts["memory"] = host.memory()
        if self._collections is not None:
            parts["garbage_collection"] = self._collections.report(reset=is_due)
        if self._config.performance:
            parts["performance"] = dataclasses.replace(
                self._pace.report(arrived, report.step, reset=is_due),
                collection_seconds=time.perf_counter() - began,
            )
        return dataclasses.replace(report, **parts)

    def _pass(self, report: Report, is_due: bool = False) -> None:
        """Called once for each step that reaches the host, whether measured or not."""
        self._note_training(report.step, report.learning_rates)
        if "first_non_finite" not in self._reached and not report.is_finite:
            self._store.set("lead_up", self._latest.steps())
            self._reach("first_non_finite", report)
        self._latest.add(report, is_stored=is_due)

    def _is_repeat(self, step: int) -> bool:
        is_repeat = step in self._received
        self._received.add(step)
        if is_repeat and not self._has_warned:
            self._has_warned = True
            _log.warning(_REPEATED_STEP, step)
        return is_repeat

    def _reach(self, landmark: str, report: Report) -> None:
        if landmark not in self._reached:
            self._reached.add(landmark)
            self._store.set(landmark, report)

    def add_evaluation(self, step: int, figures: Mapping[str, float]) -> None:
        self.read_steps(before=step + 1)
        # An evaluation before any training begins a new run, even where a step 0 is stored.
        self._start_unannounced(step + 1 if step else 0)
        self._note_training(step, {})
        self._store.add_evaluation(step, figures)
        self._tell_sinks("add_evaluation", step, figures)

    def note_stop(self, reason: str) -> None:
        self._store.set("stop_reason", reason)

    def flush(self) -> None:
        self.read_steps()
        self._store_ending(self._latest.last)
        self._tell_sinks("flush")

    def _store_ending(self, last: Report | None) -> None:
        if last is None or last is self._stored_last:
            return
        if not self._has_reports and "first_non_finite" not in self._reached:
            self._store.set("lead_up", self._latest.steps())
        self._store.set("last_measured", last)
        self._stored_last = last

    def close(self, status: str) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._store.close)
            if self._collections is not None:
                stack.callback(self._collections.close)
            stack.callback(self._tell_sinks, "close")
            if status != "finished":  # a full disk must not hide the error that ended the run
                stack.enter_context(contextlib.suppress(OSError))
            with self._store.tables() as tables:
                is_unused = tables.value("info") is None
            if is_unused:
                self._start_unannounced(0)
            if self._pace is not None:  # otherwise what is stored is an earlier run's
                broke = self._latest.broke if status == "failed" else None
                self._store_ending(broke or self._latest.last)
                self._store.set("status", status)

    def _tell_sinks(self, method: str, *args: object) -> None:
        for sink in self._sinks:
            if hasattr(sink, method):
                getattr(sink, method)(*args)


def _stretches_up_to(step: int, tables: Tables) -> list[Stretch]:
    """The stored stretches between resumes, as they were when the run reached `step`."""
    first, *others = tables.stretches()
    *earlier, last = first, *(stretch for stretch in others if stretch.after < step)
    if last.peak > step:
        last = Stretch(last.after, last.given, earlier[-1].rates if earlier else {})
        landmarks = filter(None, map(tables.landmark, LANDMARKS))
        for report in (*tables.reports(_SEARCHED_FOR_RATES), *tables.lead_up(), *landmarks):
            if report.step <= step:
                last.note_rates(report.step, report.learning_rates)
    return [*earlier, last]


def _is_same_run(stored: JsonObject, model: JsonObject) -> bool:
    """Where both have a "run", which `StatsListener` keeps in checkpoints, it must agree too."""
    runs = {stored.get("run"), model.get("run")} - {None}
    return _wiring(stored) == _wiring(model) and len(runs) < 2


def _wiring(model: JsonObject) -> list[tuple[str, str]]:
    return [(node["path"], node["layer"]) for node in model.get("nodes", ())]
