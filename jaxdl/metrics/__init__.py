"""Metrics for `fit` and `evaluate`, with scikit-learn's definitions, and a base for your own."""

from jaxdl.metrics.classification import Dice, IoU, Perplexity
from jaxdl.metrics.curves import Curve
from jaxdl.metrics.evaluation import Evaluation
from jaxdl.metrics.protocol import Metric

__all__ = ["Curve", "Dice", "Evaluation", "IoU", "Metric", "Perplexity"]
