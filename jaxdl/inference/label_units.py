"""Evaluation in the units of a table's own columns."""

import functools

from jaxdl.data import Vectorizer
from jaxdl.data.types import Data
from jaxdl.inference.evaluation import Evaluator
from jaxdl.inference.runner import partitioning_for
from jaxdl.layers.base import Params
from jaxdl.metrics.choice import Choice, Metrics
from jaxdl.network.graph import Graph
from jaxdl.network.objective import LossFn
from jaxdl.parallel.strategy import Strategy


def in_label_units(
    net: Graph,
    params: Params,
    vectorizer: Vectorizer,
    data: Data,
    *,
    batch_size: int = 128,
    metrics: Metrics | None = None,
    threshold: float | None = None,
    top_k: int = 5,
    loss_fn: LossFn | None = None,
    strategy: Strategy | None = None,
) -> Evaluator:
    """With the options of `evaluate`, for data that `vectorizer` encoded."""
    decoders = {
        name: functools.partial(group.decode, vectorizer.learnt)
        for name, group in vectorizer.schema.labels_for(net.plan.scored or net.outputs).items()
        if group.is_rescaled
    }
    return Evaluator(
        net,
        data,
        batch_size,
        choice=Choice.of(metrics, top_k=top_k, threshold=threshold),
        loss_fn=loss_fn,
        partitioning=partitioning_for(strategy, params),
        decoders=decoders,
    )
