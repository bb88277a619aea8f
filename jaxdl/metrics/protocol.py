"""What a metric is: a summary of each batch, a way to merge summaries, and their result."""

import dataclasses
import operator
from collections.abc import Callable, Hashable

import jax

from jaxdl._util.masking import along
from jaxdl._util.types import Array, PyTree
from jaxdl.metrics.entries import Entries, namespace, widened

# A pytree of arrays, or for a metric with a `merge` of its own whatever that takes.
Summary = PyTree
PerEntry = Callable[[Array, Array], Array]


class Metric:
    """A figure that is not a mean over the entries. Subclass it, with `summarize` and `result`.

    `evaluate` calls these with NumPy's arrays. In `train_metrics` they are traced into the step,
    so they must then work on JAX's arrays too, and the summaries must add up.

    Example:
      >>> import numpy as np
      >>> from jaxdl import metrics
      >>> class RMSE(metrics.Metric):
      ...     def summarize(self, predictions, labels, weights):
      ...         errors = ((predictions - labels) ** 2).mean(-1)
      ...         return (weights * errors).sum(), weights.sum()
      ...
      ...     def result(self, summary):
      ...         return (summary[0] / summary[1]) ** 0.5
      >>> rmse = RMSE()
      >>> print(rmse.result(rmse.summarize(np.zeros((2, 1)), np.full((2, 1), 3), np.ones(2))))
      3.0
    """

    def summarize(self, predictions: Array, labels: Array, weights: Array) -> Summary:
        """What `result` needs of one batch, such as a few weighted sums.

        Args:
          predictions: (batch, ..., units), as `predict` gives them.
          labels: class ids of (batch, ...), or in the predictions' shape.
          weights: (batch, ...). They are 0 for padding and for masked entries.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method summarize.")

    def merge(self, first: Summary, second: Summary) -> Summary:
        """The summary of two parts of the data together. By default their sum, leaf by leaf."""
        return jax.tree.map(operator.add, first, second)

    def result(self, summary: Summary) -> object:
        """A number, which goes into the history, or anything else, which only `evaluate` gives."""
        raise NotImplementedError(f"{type(self).__name__} needs a method result.")


@dataclasses.dataclass(frozen=True)
class Source:
    """Makes summaries. Figures with equal sources share one.

    Attributes:
      merge: None where summaries add up.
      needs_task: whether it must know classes from yes-or-no labels.
    """

    summarize: Callable[..., Summary]
    options: tuple[Hashable, ...] = ()
    merge: Callable[[Summary, Summary], Summary] | None = None
    needs_task: bool = False

    def __call__(self, entries: Entries) -> Summary:
        return self.summarize(entries, *self.options)


@dataclasses.dataclass(frozen=True)
class Figure:
    """One entry of an `Evaluation`. A result of None leaves it out."""

    source: Source
    result: Callable[[Summary], object]


def mean_of(sums: tuple[Array, Array]) -> Array:
    """From a weighted sum and the sum of the weights."""
    return sums[0] / sums[1]


def of_metric(metric: Metric) -> Figure:
    def summarize(entries: Entries) -> Summary:
        assert entries.predictions is not None
        return metric.summarize(entries.predictions, entries.labels, widened(entries.weights))

    merge = None if type(metric).merge is Metric.merge else metric.merge
    return Figure(Source(summarize, merge=merge), metric.result)


def of_function(function: PerEntry) -> Figure:
    return Figure(Source(lambda entries: _sum_per_entry(entries, function)), mean_of)


def _sum_per_entry(entries: Entries, function: PerEntry) -> tuple[Array, Array]:
    predictions, labels, weights = entries.predictions, entries.labels, entries.weights
    assert predictions is not None
    xp = namespace(weights)
    values = widened(xp.asarray(function(predictions, labels)))
    if values.ndim == 0 or values.shape != predictions.shape[: values.ndim]:
        raise ValueError(
            f"it must give one value per entry, {predictions.shape[:-1]} for predictions of "
            f"{predictions.shape} and labels of {labels.shape}, but gave shape {values.shape}. "
            "Leave the mean to jaxdl, which skips padding."
        )
    if values.ndim == predictions.ndim:
        values = values.mean(-1)
    if values.ndim < weights.ndim:  # a value for a whole row, which counts as its heaviest entry
        weights = weights.max(tuple(range(values.ndim, weights.ndim)))
    weights = xp.broadcast_to(along(widened(weights), values.ndim), values.shape)
    return (weights * xp.where(weights == 0, 0, values)).sum(), weights.sum()
