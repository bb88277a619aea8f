"""Errors of quantities, taken per unit and averaged over the units."""

from typing import NamedTuple

import numpy as np

from jaxdl._util.types import Array
from jaxdl.metrics.entries import Entries, ratio, widened
from jaxdl.metrics.protocol import Figure, Source, mean_of


def _errors(entries: Entries) -> Array:
    assert entries.predictions is not None
    if entries.labels.size != entries.predictions.size:
        raise ValueError(
            f"it needs labels in the outputs' shape {entries.predictions.shape}, but they have "
            f"{entries.labels.shape}."
        )
    return entries.by_unit(entries.predictions) - widened(entries.by_unit(entries.labels))


def _error_sums(entries: Entries, power: int) -> tuple[Array, Array]:
    return entries.total(
        entries.xp.abs(_errors(entries)) ** power
    ).mean(), entries.flat_weights.sum()


class _Spread(NamedTuple):
    """By unit: the labels' mean, their summed squares about it, and the summed squared errors."""

    weight: float
    mean: Array
    squares: Array
    errors: Array


def _spread(entries: Entries) -> _Spread:
    errors, weight = entries.total(_errors(entries) ** 2), float(entries.flat_weights.sum())
    labels = widened(entries.by_unit(entries.labels))
    first = labels[(entries.flat_weights != 0).argmax()]  # so that constant labels give exactly 0
    mean = first + entries.total(labels - first) / weight
    return _Spread(weight, mean, entries.total((labels - mean) ** 2), errors)


def _joined(a: _Spread, b: _Spread) -> _Spread:
    """Chan's update: a sum of squares less the squared sum would cancel for large labels."""
    shift, share = b.mean - a.mean, b.weight / (a.weight + b.weight)
    squares = a.squares + b.squares + shift**2 * a.weight * share
    return _Spread(a.weight + b.weight, a.mean + shift * share, squares, a.errors + b.errors)


def _r2(spread: _Spread) -> float:
    explained = 1 - ratio(spread.errors, spread.squares)
    return np.where(spread.squares == 0, spread.errors == 0, explained).mean()


FIGURES = {
    "mse": Figure(Source(_error_sums, (2,)), mean_of),
    "mae": Figure(Source(_error_sums, (1,)), mean_of),
    "r2": Figure(Source(_spread, merge=_joined), _r2),
}
