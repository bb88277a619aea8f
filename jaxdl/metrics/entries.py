"""One batch of one output, as metrics read it: in NumPy on the host, or as tracers in a step."""

import dataclasses
import functools
import math
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdl._util.masking import along
from jaxdl._util.types import Array


def namespace(array: object) -> ModuleType:
    return jnp if isinstance(array, jax.Array) else np


def widened(array: Array) -> Array:
    """NumPy's arrays in float64, for exact sums. JAX's stay as they are."""
    return array if isinstance(array, jax.Array) else array.astype(np.float64)


def ratio(numerator: Array, denominator: Array) -> Array:
    """`numerator / denominator`, and 0 where the denominator is 0."""
    xp = namespace(denominator)
    return xp.where(denominator == 0, 0, numerator / xp.where(denominator == 0, 1, denominator))


class Ranking(NamedTuple):
    """For each entry: the true and the predicted class, the true one's rank from 0, its loss."""

    true: Array
    predicted: Array
    place: Array
    log_loss: Array


def ranking(logits: Array, scores: Array, labels: Array) -> Ranking:
    """Of arrays that are (entries, units); `labels` may be class ids."""
    xp = namespace(logits)
    true = labels.argmax(1) if labels.ndim == 2 else labels.astype(np.int32)
    own, classes = xp.take_along_axis(scores, true[:, None], 1), xp.arange(scores.shape[1])[None]
    # As in scikit-learn, the higher class wins a tie here, though the lower wins the argmax.
    ahead = (scores > own) | ((scores == own) & (classes > true[:, None])) | xp.isnan(own)
    shifted = logits - logits.max(1, keepdims=True)
    log_loss = xp.log(xp.exp(shifted).sum(1)) - xp.take_along_axis(shifted, true[:, None], 1)[:, 0]
    return Ranking(true, scores.argmax(1), ahead.sum(1), log_loss)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Entries:
    """An entry is a row, a time step or a pixel. A masked one has weight 0 and a valid label.

    Attributes:
      task, link: as in `losses.Loss`.
      outputs, predictions: (batch, ..., units). A head too large to hold has only its `ranked`.
      weights: (batch, ...), or fewer axes where a loss of the user's scores whole sequences.
    """

    task: str
    link: str | None
    units: int
    labels: Array
    weights: Array
    outputs: Array | None = None
    predictions: Array | None = None
    ranked: Ranking | None = None

    @property
    def xp(self) -> ModuleType:
        return namespace(self.weights)

    @functools.cached_property
    def flat_weights(self) -> Array:
        weights = self.weights
        if self.outputs is not None and weights.size * self.units != self.outputs.size:
            shape = self.outputs.shape[:-1]
            weights = self.xp.broadcast_to(along(weights, len(shape)), shape)
        return widened(weights.ravel())

    def by_unit(self, array: Array | None) -> Array:
        """As (entries, units)."""
        assert array is not None
        return array.reshape(-1, self.units)

    def total(self, values: Array) -> Array:
        """The weighted sum of (entries, ...), in which a masked value may be anything."""
        weights = along(self.flat_weights, values.ndim)
        return (weights * self.xp.where(weights == 0, 0, values)).sum(0)

    def count(self, ids: Array, weights: Array, length: int) -> Array:
        if isinstance(ids, jax.Array):
            return jnp.bincount(ids, weights, length=length)
        return np.bincount(ids, weights, length)

    @functools.cached_property
    def ranking(self) -> Ranking:
        if self.ranked is not None:
            return Ranking(*(array.ravel() for array in self.ranked))
        are_ids = self.labels.size == len(self.flat_weights)
        labels = self.labels.ravel() if are_ids else self.by_unit(self.labels)
        return ranking(widened(self.by_unit(self.outputs)), self.by_unit(self.predictions), labels)

    def classified(self, squashed: bool) -> "Entries":
        """For figures of decisions. Labels that only the user's loss understands are left out."""
        entries = self._with_task(squashed) if self.task == "other" else self
        labels, weights = entries.labels, entries.flat_weights
        if entries.task == "binary":
            lowest = 0 if entries.link else -1
            valid = entries.by_unit((labels >= lowest) & (labels <= 1)).all(1)
        elif labels.size == len(weights):
            valid = ((labels >= 0) & (labels.astype(np.float32) < self.units)).ravel()
            labels = self.xp.where(valid, labels.ravel(), 0)
        else:
            valid = abs(entries.by_unit(labels).sum(1) - 1) < 1e-2
            if self.task == "other" and self.xp is np and (weights * ~valid).any():
                raise ValueError(
                    "with a loss of your own, several units count as classes, but these labels "
                    "are not one-hot. For a yes or no in each unit, write the metric as a function."
                )
        return dataclasses.replace(entries, labels=labels, weights=weights * valid)

    def _with_task(self, squashed: bool) -> "Entries":
        """For a loss that does not say what it scores: one unit is a yes or no, more are classes.

        The outputs are logits, or if `squashed` probabilities.
        """
        xp, outputs, binary = self.xp, self.outputs, self.units == 1
        assert outputs is not None
        if self.labels.size not in (outputs.size, math.prod(outputs.shape[:-1])):
            raise ValueError(
                f"it needs a label for each entry of the outputs {outputs.shape}, but the labels "
                f"have shape {self.labels.shape}."
            )
        with np.errstate(all="ignore"):
            if squashed:
                logits, scores = xp.log(outputs / (1 - outputs) if binary else outputs), outputs
            elif binary:
                logits, scores = outputs, 1 / (1 + xp.exp(-outputs))
            else:
                powers = xp.exp(outputs - outputs.max(-1, keepdims=True))
                logits, scores = outputs, powers / powers.sum(-1, keepdims=True)
        task, link = ("binary", "sigmoid") if binary else ("classes", "softmax")
        return dataclasses.replace(self, task=task, link=link, outputs=logits, predictions=scores)
