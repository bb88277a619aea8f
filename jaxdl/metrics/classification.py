"""Figures of decisions: one class out of several, or a yes or no for each unit."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxdl._util.types import Array
from jaxdl.metrics.entries import Entries, namespace, ratio, widened
from jaxdl.metrics.protocol import Figure, Metric, Source, Summary, mean_of

MAX_CONFUSION_CLASSES = 4096

# From each class's hits, predicted entries and true entries.
Score = Callable[[Array, Array, Array], Array]
SCORES: dict[str, Score] = {
    "precision": lambda hits, predicted, true: ratio(hits, predicted),
    "recall": lambda hits, predicted, true: ratio(hits, true),
    "f1": lambda hits, predicted, true: ratio(2 * hits, predicted + true),
    "iou": lambda hits, predicted, true: ratio(hits, predicted + true - hits),
}


def _decisions(entries: Entries, threshold: float | None) -> tuple[Array, Array]:
    """What is true and what is predicted: class ids of (entries,), or booleans by unit."""
    if entries.task == "binary":
        default = 0.5 if entries.link == "sigmoid" else 0
        said = entries.by_unit(entries.predictions) > (default if threshold is None else threshold)
        return entries.by_unit(entries.labels) > 0.5, said
    if threshold is None:
        return entries.ranking.true, entries.ranking.predicted
    if entries.units != 2:
        raise ValueError(f"a threshold decides between two classes, but there are {entries.units}.")
    said = entries.by_unit(entries.predictions)[:, 1] > threshold
    return entries.ranking.true, said.astype(np.int32)


def _counts(entries: Entries, threshold: float | None) -> Array:
    """(3, units): the hits, the predicted entries and the true ones."""
    true, said = _decisions(entries, threshold)
    if entries.task == "binary":
        return entries.xp.stack([entries.total(cells) for cells in (true & said, said, true)])
    weights = entries.flat_weights
    columns = (true, weights * (said == true)), (said, weights), (true, weights)
    return entries.xp.stack([entries.count(ids, w, entries.units) for ids, w in columns])


def _right(entries: Entries, threshold: float | None) -> tuple[Array, Array]:
    true, said = _decisions(entries, threshold)
    return entries.total(true == said).mean(), entries.flat_weights.sum()


def _in_top(entries: Entries, count: int) -> tuple[Array, Array]:
    return entries.total(entries.ranking.place < count), entries.flat_weights.sum()


def _log_losses(entries: Entries) -> tuple[Array, Array]:
    if entries.task == "binary":
        logits, labels = widened(entries.by_unit(entries.outputs)), entries.by_unit(entries.labels)
        losses = entries.xp.logaddexp(0, logits) - labels * logits
    else:
        losses = entries.ranking.log_loss
    return entries.total(losses).mean(), entries.flat_weights.sum()


def _confusion(entries: Entries, threshold: float | None) -> Array:
    true, said = _decisions(entries, threshold)
    size = 2 if entries.task == "binary" else entries.units
    weights = np.repeat(entries.flat_weights, true.size // len(true))
    cells = (true.astype(np.int64) * size + said).ravel()
    return np.bincount(cells, weights, size * size).reshape(size, size)


def _source(summarize: Callable[..., Summary], *options: float | None) -> Source:
    return Source(summarize, options, needs_task=True)


def accuracy(threshold: float | None) -> Figure:
    return Figure(_source(_right, threshold), mean_of)


def top_accuracy(count: int) -> Figure:
    return Figure(_source(_in_top, count), mean_of)


def log_loss() -> Figure:
    return Figure(_source(_log_losses), mean_of)


def confusion_matrix(threshold: float | None) -> Figure:
    # A `merge` keeps it out of the training step, which reports single numbers.
    return Figure(dataclasses.replace(_source(_confusion, threshold), merge=np.add), np.asarray)


class Scope(NamedTuple):
    """What is scored. `classes` are those to average, if not all."""

    task: str
    units: int
    threshold: float | None
    classes: Sequence[int] | None


def averaged(name: str, scope: Scope) -> Figure:
    """Two classes are scored on class 1; more, by the mean over those that occur."""
    task, _, threshold, classes = scope

    def result(counts: Array) -> Array:
        xp, units = namespace(counts), counts.shape[1]
        counted = (counts[1] + counts[2] > 0) | (task == "binary")
        if classes is not None:
            counted = counted & np.isin(np.arange(units), classes)
        elif units == 2 and task != "binary":
            counted = xp.arange(2) == 1
        return ratio((SCORES[name](*counts) * counted).sum(), counted.sum())

    return Figure(_source(_counts, threshold), result)


class BuiltInMetric(Metric):
    """One that needs more than the predictions, so it is not run through `summarize`."""

    def _figure(self, scope: Scope) -> Figure:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Overlap(BuiltInMetric):
    classes: Sequence[int] | None = None
    threshold: float | None = None

    def __post_init__(self) -> None:
        check_threshold(self.threshold)
        if self.classes is not None:
            ids = np.ravel(list(self.classes) if np.iterable(self.classes) else self.classes)
            if ids.dtype.kind not in "iu" or not ids.size:
                raise ValueError(f"classes must be class ids, such as [1, 2], got {self.classes}.")
            vars(self)["classes"] = tuple(ids.tolist())

    def _scored(self, name: str, scope: Scope) -> Figure:
        classes = self.classes
        if scope.units == 1 and classes is not None:
            if classes != (1,):
                raise ValueError("one unit is scored on class 1 alone. Leave out classes=.")
            classes = None
        if absent := [n for n in classes or () if not 0 <= n < scope.units]:
            raise ValueError(f"it is to score class {absent[0]}, but it has {scope.units} units.")
        own = scope.threshold if self.threshold is None else self.threshold
        return averaged(name, scope._replace(threshold=own, classes=classes or scope.classes))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dice(_Overlap):
    """`2 * hits / (predicted + true)` over all the data's pixels, averaged over the classes.

    Two classes are scored on class 1. Of more, those that are true or predicted somewhere count.

    Attributes:
      classes: the classes or units to average, such as `range(1, 11)` to leave out the background.
      threshold: the probability above which the answer is yes, in place of 0.5.
    """

    def _figure(self, scope: Scope) -> Figure:
        return self._scored("f1", scope)


@dataclasses.dataclass(frozen=True, kw_only=True)
class IoU(_Overlap):
    """Intersection over union, `hits / (predicted + true - hits)`, with the options of `Dice`.

    It counts the entries of all batches together, from predictions of (batch, ..., classes).
    """

    def _figure(self, scope: Scope) -> Figure:
        return self._scored("iou", scope)


@dataclasses.dataclass(frozen=True)
class Perplexity(BuiltInMetric):
    """`exp` of the mean log loss of the true classes. Smoothing and class weights stay out.

    `exp(-sum(w * log(p)) / sum(w))`, where `p` is the probability of an entry's true class and `w`
    its weight. Guessing evenly among n classes gives n.
    """

    def _figure(self, scope: Scope) -> Figure:
        return Figure(_source(_log_losses), lambda sums: namespace(sums[0]).exp(mean_of(sums)))


def check_threshold(threshold: float | None) -> None:
    is_number = isinstance(threshold, int | float | np.number) and math.isfinite(threshold)
    if threshold is not None and not is_number:
        raise ValueError(f"threshold must be one number, such as 0.3, got {threshold!r}.")
