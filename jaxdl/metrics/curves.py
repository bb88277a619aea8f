"""Figures that need every score: exact AUCs, and curves to plot."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from jaxdl.metrics.entries import Entries
from jaxdl.metrics.protocol import Figure, Source

# Unless an AUC is asked for by name, it is left out past either limit.
MAX_AUC_CLASSES = 100
MAX_AUC_SCORES = 1 << 27

_MOST_POINTS = 10_000
_CALIBRATION_BINS = 10
_SCORES_AT_ONCE = 1 << 16


@dataclasses.dataclass(frozen=True, eq=False)
class Curve:
    """Points to plot, as in `plt.plot(curve.x, curve.y)`.

    Attributes:
      x, y: for "roc_curve" the false and the true positive rate; for "pr_curve" recall and
        precision; for "calibration_curve" a bin's mean probability and its share of positives.
      thresholds: for each point, the least score that counts as a yes, or its bin's lower edge.
    """

    x: np.ndarray
    y: np.ndarray
    thresholds: np.ndarray


class _Sorted:
    """Scores in ascending order, with their weights unless all are 1."""

    def __init__(self, parts: list[np.ndarray]) -> None:
        """Consumes `parts`. Weights ride along as imaginary parts, so one sort orders both."""
        weighted = any(map(np.iscomplexobj, parts))
        for number, part in enumerate(parts):
            parts[number] = part + 1j if weighted and not np.iscomplexobj(part) else part
        joined = np.concatenate(parts)
        parts.clear()
        joined.sort()
        self.scores, self._sums = np.ascontiguousarray(joined.real), None
        if weighted:
            self._sums = np.zeros(len(joined) + 1)
            self._sums[1:] = joined.imag
            self._sums.cumsum(out=self._sums)
        self.weight = float(self._before(np.array(len(joined))))

    def _before(self, places: np.ndarray) -> np.ndarray:
        return places if self._sums is None else self._sums[places]

    def above(self, thresholds: np.ndarray, *, or_at: bool = True) -> np.ndarray:
        side = np.searchsorted(self.scores, thresholds, "left" if or_at else "right")
        return self.weight - self._before(side)

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Scores and their weights."""
        for first in range(0, len(self.scores), _SCORES_AT_ONCE):
            scores = self.scores[first : first + _SCORES_AT_ONCE]
            yield scores, np.diff(self._before(np.arange(first, first + len(scores) + 1)))


@dataclasses.dataclass(frozen=True)
class _Column:
    """The scores of one class or unit, by what is true."""

    yes: _Sorted
    no: _Sorted

    @property
    def has_nan(self) -> bool:
        return any(np.isnan(side.scores[-1:]).any() for side in (self.yes, self.no))

    @property
    def has_both(self) -> bool:
        return bool(self.yes.weight and self.no.weight)

    def auc(self) -> float:
        """The chance that a positive scores above a negative, a tie counting half."""
        lost = sum(
            weights @ (self.no.above(scores) + self.no.above(scores, or_at=False)) / 2
            for scores, weights in self.yes.chunks()
        )
        return 1 - lost / (self.yes.weight * self.no.weight)

    def pr_auc(self) -> float:
        return sum(w @ self._precision(scores) for scores, w in self.yes.chunks()) / self.yes.weight

    def _precision(self, thresholds: np.ndarray) -> np.ndarray:
        hits = self.yes.above(thresholds)
        return hits / (hits + self.no.above(thresholds))

    def _thresholds(self) -> np.ndarray:
        """Descending. Of very many scores, evenly spaced ones from each side and their ends."""
        sides = (side.scores for side in (self.yes, self.no) if len(side.scores))
        some = [s[np.linspace(0, len(s) - 1, _MOST_POINTS // 2).round().astype(int)] for s in sides]
        return np.unique(np.concatenate(some))[::-1]

    def roc_curve(self) -> Curve:
        at = np.insert(self._thresholds(), 0, np.inf)
        return Curve(self.no.above(at) / self.no.weight, self.yes.above(at) / self.yes.weight, at)

    def pr_curve(self) -> Curve:
        at = self._thresholds()
        return Curve(self.yes.above(at) / self.yes.weight, self._precision(at), at)

    def calibration_curve(self) -> Curve:
        edges = np.linspace(0, 1, _CALIBRATION_BINS + 1)
        sums = np.zeros((2, 2, _CALIBRATION_BINS))  # by side: of the weights, and of the scores
        for own, side in zip(sums, (self.yes, self.no), strict=True):
            for scores, weights in side.chunks():
                bins = np.searchsorted(edges[1:-1], scores)
                own += [np.bincount(bins, w, len(own[0])) for w in (weights, weights * scores)]
        weights, scores = sums.sum(0)
        used = weights != 0
        return Curve(
            scores[used] / weights[used], sums[0, 0, used] / weights[used], edges[:-1][used]
        )


@dataclasses.dataclass
class _Scores:
    """For each column the batches' positives and negatives, until `room` runs out."""

    parts: list[tuple[list[np.ndarray], list[np.ndarray]]]
    count: int
    room: float

    def extended(self, other: "_Scores") -> "_Scores":
        self.count += other.count
        if self.count > self.room:
            self.parts = []
        for (yes, no), (more_yes, more_no) in zip(self.parts, other.parts, strict=False):
            yes += more_yes
            no += more_no
        return self

    @functools.cached_property
    def columns(self) -> list[_Column]:
        kept = self.parts if self.count <= self.room else []
        return [_Column(_Sorted(yes), _Sorted(no)) for yes, no in kept]


def _scores(entries: Entries, room: float) -> _Scores:
    scores, weights = np.asarray(entries.by_unit(entries.predictions)), entries.flat_weights
    if entries.task == "binary":
        positive = entries.by_unit(entries.labels) > 0.5
    else:
        positive = np.arange(entries.units) == entries.ranking.true[:, None]
        if entries.units == 2:
            scores, positive = scores[:, 1:], positive[:, 1:]
    real = weights != 0
    if (weights[real] != 1).any():
        scores = scores.astype(np.result_type(scores, np.complex64))
        scores.imag = weights[:, None]
    parts = [
        ([column[yes & real]], [column[~yes & real]])
        for column, yes in zip(scores.T, positive.T, strict=True)
    ]
    return _Scores(parts, int(real.sum()) * len(parts), room)


def _mean_area(area: Callable[[_Column], float], scores: _Scores) -> float | None:
    """Over the columns that have both classes."""
    if not scores.columns:
        return None
    defined = [column for column in scores.columns if column.has_both]
    if not defined or any(column.has_nan for column in scores.columns):
        return math.nan
    return float(np.mean([area(column) for column in defined]))


def _curves(curve: Callable[[_Column], Curve], scores: _Scores) -> Curve | list[Curve]:
    with np.errstate(invalid="ignore"):  # a class that never occurs has rates of NaN
        found = [curve(column) for column in scores.columns]
    return found if len(found) > 1 else found[0]


def figures(*, limited: bool) -> dict[str, Figure]:
    room = MAX_AUC_SCORES if limited else math.inf
    source = Source(_scores, (room,), merge=_Scores.extended, needs_task=True)
    areas = _Column.auc, _Column.pr_auc
    curves = _Column.roc_curve, _Column.pr_curve, _Column.calibration_curve
    results = {f.__name__: Figure(source, functools.partial(_mean_area, f)) for f in areas}
    return results | {f.__name__: Figure(source, functools.partial(_curves, f)) for f in curves}
