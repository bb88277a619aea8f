"""Metrics that are accumulated batch by batch in float64, with scikit-learn's definitions."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from rich.table import Column, Table

from jaxdl._util.text import listing, render

Array = TypeVar("Array", np.ndarray, jax.Array)

# An exact AUC keeps every score. Past either limit it is left out.
MAX_AUC_CLASSES = 100
MAX_AUC_SCORES = 1 << 27
MAX_CONFUSION_CLASSES = 4096
_MAX_PRINTED_CLASSES = 20

_LOWER_IS_BETTER = ("loss", "mse", "mae")
_HIGHER_IS_BETTER = ("accuracy", "precision", "recall", "f1", "auc", "r2")


def improves_upwards(name: str, mode: str | None) -> bool:
    """Whether more of the figure `name`, such as "val_auc", is better."""
    if mode is None and name.endswith(_LOWER_IS_BETTER + _HIGHER_IS_BETTER):
        return name.endswith(_HIGHER_IS_BETTER)
    if mode not in ("min", "max"):
        raise ValueError(
            f"Is more {name!r} better? Give mode='max' or mode='min', or name one of jaxdl's "
            f"figures, such as 'val_loss' or 'val_accuracy'. Got mode={mode!r}."
        )
    return mode == "max"


class Evaluation(Mapping[str, Any]):
    """Metrics by name. It prints as a table.

    With several outputs it maps "loss" to the total and each output's name to an `Evaluation`;
    `evaluation["click/auc"]` reaches into these.
    """

    def __init__(self, metrics: Mapping[str, Any]) -> None:
        self._metrics = dict(metrics)

    def __getitem__(self, name: str) -> Any:
        if name in self._metrics:
            return self._metrics[name]
        output, _, metric = str(name).rpartition("/")
        if isinstance(self._metrics.get(output), Evaluation):
            return self._metrics[output][metric]
        raise KeyError(f"{name!r} was not computed. There are: {listing(self, limit=99)}.")

    def __iter__(self) -> Iterator[str]:
        return iter(self._metrics)

    def __len__(self) -> int:
        return len(self._metrics)

    def scalars(self) -> dict[str, float]:
        """The metrics that are single numbers, with "output/metric" names if there are several."""
        flat: dict[str, float] = {}
        for name, value in self._metrics.items():
            if isinstance(value, Evaluation):
                flat |= {f"{name}/{metric}": inner for metric, inner in value.scalars().items()}
            elif np.ndim(value) == 0:
                flat[name] = value
        return flat

    def __repr__(self) -> str:
        table = Table("metric", Column("value", justify="right"))
        for name, value in self.scalars().items():
            table.add_row(name, f"{value:.6g}")
        parts = {"": self} | {f"{n}: ": v for n, v in self.items() if isinstance(v, Evaluation)}
        matrices = [
            _confusion_table(title, part["confusion_matrix"])
            for title, part in parts.items()
            if len(part.get("confusion_matrix", ())) in range(1, _MAX_PRINTED_CLASSES + 1)
        ]
        return render(table, *matrices)


def _confusion_table(title: str, matrix: np.ndarray) -> Table:
    columns = (Column(str(index), justify="right") for index in range(len(matrix)))
    table = Table(f"{title}true \\ predicted", *columns)
    for index, row in enumerate(matrix):
        table.add_row(str(index), *(f"{count:.10g}" for count in row))
    return table


def _ratio(numerator: Any, denominator: Any) -> np.ndarray:
    """0 where the denominator is."""
    return np.divide(
        numerator, denominator, out=np.zeros(np.shape(numerator)), where=denominator != 0
    )


def _areas(scores: np.ndarray, positive: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """The area under the ROC curve and the average precision; NaN unless both classes occur."""
    _, group = np.unique(-scores, return_inverse=True)  # tied scores share one threshold
    hits = np.bincount(group, weights * positive)
    misses = np.bincount(group, weights * ~positive)
    true, false = hits.cumsum(), misses.cumsum()
    if not true[-1] or not false[-1]:
        return math.nan, math.nan
    roc = (misses * (true - hits / 2)).sum() / (true[-1] * false[-1])
    return float(roc), float((hits * true / (true + false)).sum() / true[-1])


class _Curves:
    """Keeps scores for the AUCs, which are averaged over the columns with both classes."""

    def __init__(self, columns: int) -> None:
        self._parts: list[tuple[np.ndarray, ...]] = []
        self._room = MAX_AUC_SCORES if columns <= MAX_AUC_CLASSES else -1

    @property
    def wanted(self) -> bool:
        return self._room >= 0

    def add(self, scores: np.ndarray, positive: np.ndarray, weights: np.ndarray) -> None:
        self._room -= scores.size
        if self.wanted:
            self._parts.append((scores, positive, weights))
        else:
            self._parts.clear()

    def result(self) -> dict[str, float]:
        if not self._parts:
            return {}
        scores, positive, weights = map(np.concatenate, zip(*self._parts, strict=True))
        if np.isnan(scores).any():
            return {"auc": math.nan, "pr_auc": math.nan}
        found = [_areas(s, p, weights) for s, p in zip(scores.T, positive.T, strict=True)]
        defined = [pair for pair in found if not math.isnan(pair[0])] or [(math.nan, math.nan)]
        roc, precision = np.mean(defined, axis=0)
        return {"auc": float(roc), "pr_auc": float(precision)}


def _precision_recall_f1(
    hits: np.ndarray, predicted: np.ndarray, true: np.ndarray
) -> dict[str, float]:
    return {
        "precision": float(_ratio(hits, predicted).mean()),
        "recall": float(_ratio(hits, true).mean()),
        "f1": float(_ratio(2 * hits, predicted + true).mean()),
    }


class Ranking(NamedTuple, Generic[Array]):
    """For each entry: two classes, how many others are ahead of the true one, and its log loss."""

    true: Array
    predicted: Array
    place: Array
    log_loss: Array


def ranking(logits: Array, scores: Array, labels: Array) -> Ranking[Array]:
    """On the host or on a device, wherever the arrays (entries, units) are."""
    xp = jnp if isinstance(logits, jax.Array) else np
    true = labels.argmax(1) if labels.ndim == 2 else labels.astype(np.int32)
    own, classes = xp.take_along_axis(scores, true[:, None], 1), xp.arange(scores.shape[1])[None]
    # As in scikit-learn, the higher class wins a tie here, though the lower wins the argmax.
    ahead = (scores > own) | ((scores == own) & (classes > true[:, None])) | xp.isnan(own)
    shifted = logits - logits.max(1, keepdims=True)
    log_loss = xp.log(xp.exp(shifted).sum(1)) - xp.take_along_axis(shifted, true[:, None], 1)[:, 0]
    return Ranking(true, scores.argmax(1), ahead.sum(1), log_loss)


class Multiclass:
    """One class out of several. Two classes are scored on class 1; more, by macro averages."""

    def __init__(self, units: int, top_k: int) -> None:
        self._units, self._top_k = units, top_k
        self._counts = np.zeros((3, units))  # hits, predicted, true
        self._confusion = np.zeros((units, units)) if units <= MAX_CONFUSION_CLASSES else None
        self._in_top = self._log_loss = 0.0
        self._scored = slice(1, 2) if units == 2 else slice(None)
        self._curves = _Curves(units)

    def add(
        self, logits: np.ndarray, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> None:
        found = ranking(logits.astype(np.float64), scores, labels)
        self.add_ranking(found, weights)
        if self._curves.wanted:
            positive = np.arange(self._units) == found.true[:, None]
            self._curves.add(scores[:, self._scored], positive[:, self._scored], weights)

    def add_ranking(self, found: Ranking[np.ndarray], weights: np.ndarray) -> None:
        """Enough for all but the AUCs, which many classes do without."""
        true, predicted = found.true, found.predicted
        for counts, ids, amounts in zip(
            self._counts,
            (true, predicted, true),
            (weights * (predicted == true), weights, weights),
            strict=True,
        ):
            counts += np.bincount(ids, amounts, self._units)
        if self._confusion is not None:
            np.add.at(self._confusion, (true, predicted), weights)
        self._in_top += weights @ (found.place < self._top_k)
        self._log_loss += weights @ found.log_loss

    def result(self) -> dict[str, Any]:
        hits, predicted, true = self._counts
        total = true.sum()
        occurring = self._scored if self._units == 2 else predicted + true > 0
        top = {f"top_{self._top_k}_accuracy": float(self._in_top / total)}
        return {
            "accuracy": float(hits.sum() / total),
            **(top if self._top_k < self._units else {}),
            **_precision_recall_f1(*self._counts[:, occurring]),
            **self._curves.result(),
            "log_loss": float(self._log_loss / total),
            **({} if self._confusion is None else {"confusion_matrix": self._confusion}),
        }


class Binary:
    """A yes or no for each unit; a positive logit is a yes. Units are scored apart and averaged."""

    def __init__(self, units: int, probabilities: bool) -> None:
        self._cells = np.zeros((2, 2, units))  # true, predicted, unit
        self._log_loss = 0.0 if probabilities else None
        self._curves = _Curves(units)

    def add(
        self, logits: np.ndarray, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> None:
        true = labels > 0.5
        predicted = logits > 0 if self._log_loss is None else scores > 0.5
        for is_true, is_predicted in np.ndindex(2, 2):
            self._cells[is_true, is_predicted] += weights @ (
                (true == is_true) & (predicted == is_predicted)
            )
        if self._log_loss is not None:
            wide = logits.astype(np.float64)
            self._log_loss += weights @ (np.logaddexp(0, wide) - labels * wide).mean(1)
        self._curves.add(scores, true, weights)

    def result(self) -> dict[str, Any]:
        confusion = self._cells.sum(2)
        hits, predicted, true = self._cells[1, 1], self._cells[:, 1].sum(0), self._cells[1].sum(0)
        total = self._cells[..., 0].sum()
        return {
            "accuracy": float(confusion.trace() / confusion.sum()),
            **_precision_recall_f1(hits, predicted, true),
            **self._curves.result(),
            **({} if self._log_loss is None else {"log_loss": float(self._log_loss / total)}),
            "confusion_matrix": confusion,
        }


class Regression:
    """Errors per unit, averaged over the units."""

    def __init__(self, units: int) -> None:
        self._weight = 0.0
        self._squared, self._absolute, self._mean, self._spread = np.zeros((4, units))

    def add(
        self, logits: np.ndarray, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> None:
        labels = labels.astype(np.float64)
        self._squared += weights @ (scores - labels) ** 2
        self._absolute += weights @ np.abs(scores - labels)
        # Chan's update: a sum of squares less the squared sum would cancel for large labels.
        weight = weights.sum()
        mean = labels[0] + weights @ (labels - labels[0]) / weight
        shift, share = mean - self._mean, weight / (self._weight + weight)
        self._spread += weights @ (labels - mean) ** 2 + shift**2 * self._weight * share
        self._mean += shift * share
        self._weight += weight

    def result(self) -> dict[str, Any]:
        constant = self._spread == 0
        r2 = np.where(constant, self._squared == 0, 1 - _ratio(self._squared, self._spread))
        return {
            "mse": float(self._squared.mean() / self._weight),
            "mae": float(self._absolute.mean() / self._weight),
            "r2": float(r2.mean()),
        }
