"""Warns of weights that small batches do not honour, since each divides by its own sum of them."""

import math

import numpy as np

from jaxdl._util import masking
from jaxdl._util.warning import warn
from jaxdl.data.batching import Batches
from jaxdl.data.dataset import MultiDataSet
from jaxdl.network import objective
from jaxdl.network.plan import Plan

# The heavy rows lose roughly the square of this, as a share of their weight.
_TOLERATED_SPREAD = 0.4


def warn_of_uneven_weights(plan: Plan, batches: Batches) -> None:
    """For data in memory, as if it were shuffled."""
    data, size = batches.dataset, batches.batch_size
    if data is None or data.weights is None or not objective.has_labels(plan, data):
        return
    for name, target in objective.targets(plan, data).items():
        weights = _row_weights(target, data)
        if len(weights) <= size:
            continue
        spread = weights.std() / weights.mean() * math.sqrt(1 / size - 1 / len(weights))
        if spread > _TOLERATED_SPREAD:
            warn(
                f"The sum of the weights of {name!r} varies by {spread:.0%} between batches of "
                f"{size}. Each batch divides by its own sum, so heavy rows count for less than "
                "their weight. For classes use losses.CrossEntropy(class_weights=) or "
                "losses.BinaryCrossEntropy(positive_weight=); otherwise use larger batches."
            )


def _row_weights(target: objective.Target, data: MultiDataSet) -> np.ndarray:
    """The weight of each row that counts at all."""
    if target.weights is None:
        return np.zeros(0)
    weights = np.asarray(target.weights)
    real = np.asarray(masking.combine(weights > 0, target.mask, data.row_mask))
    weights = np.broadcast_to(masking.along(weights, real.ndim), real.shape)
    entries = tuple(range(1, real.ndim))
    counts = real.sum(entries)
    # As the mean over a row's entries, since unequal lengths are not the user's weighting.
    return weights.sum(entries, np.float64, where=real)[counts > 0] / counts[counts > 0]
