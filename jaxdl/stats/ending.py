"""A run's latest steps, kept in case it ends or breaks before the next report."""

import collections
import math

from jaxdl.stats.records import Report, is_measured

_KEPT = 10


class LatestSteps:
    """Fed with each step that the host hears of, in order.

    Attributes:
      last: the latest step.
      broke: if its loss is not finite, the step since which no loss was. The host reads losses
        late, so a run takes a few more steps after the one that ends it.
    """

    def __init__(self) -> None:
        self.last: Report | None = None
        self.broke: Report | None = None
        self._all: collections.deque[Report] = collections.deque(maxlen=_KEPT)
        self._measured: collections.deque[Report] = collections.deque(maxlen=_KEPT)

    def add(self, report: Report, *, is_stored: bool) -> None:
        if self.last is not None and report.step < self.last.step:
            return
        self.last = report
        self.broke = None if math.isfinite(report.loss) else self.broke or report
        if is_stored:
            self._all.clear()
            self._measured.clear()
            return
        self._all.append(report)
        if is_measured(report):
            self._measured.append(report)

    def steps(self) -> list[Report]:
        """Of those since the last report: the latest ten, and the latest ten that were measured."""
        by_step = {report.step: report for report in (*self._all, *self._measured)}
        return [by_step[step] for step in sorted(by_step)]
