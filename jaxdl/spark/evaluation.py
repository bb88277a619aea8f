"""evaluate on Spark: each task sums up its own rows, and the driver adds those sums."""

import functools
import os
import pickle
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import jax

from jaxdl.data import Table, Vectorizer, spark_errors
from jaxdl.data.vectorizing.streaming import TableStream
from jaxdl.inference.evaluation import Sums
from jaxdl.inference.label_units import in_label_units
from jaxdl.layers.base import Params, State
from jaxdl.metrics import Evaluation
from jaxdl.metrics.choice import Choice, Metrics
from jaxdl.network.graph import Graph
from jaxdl.spark import gpus
from jaxdl.spark.job import pickled, spark_table

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark import Broadcast
    from pyspark.sql import DataFrame


def evaluate(
    net: Graph,
    params: Params,
    state: State,
    data: "DataFrame | Table",
    *,
    vectorizer: Vectorizer,
    batch_size: int = 1024,
    metrics: Metrics | None = None,
    threshold: float | None = None,
    top_k: int = 5,
) -> Evaluation:
    """What `Model.evaluate` gives, in the labels' own units, with no row coming to the driver.

    Args:
      data: a Spark DataFrame, or a `Table` that holds one.
      metrics, threshold, top_k: as for `jaxdl.evaluate`.
    """
    table = spark_table(data, vectorizer, "evaluate")
    from jaxdl.data.reading import spark_frames

    if not vectorizer.schema.labels:
        raise ValueError("The Vectorizer has no labels, so there is nothing to score.")
    Choice.of(metrics, top_k=top_k, threshold=threshold)  # raises here, and not in every task
    options = {"batch_size": batch_size, "metrics": metrics, "threshold": threshold, "top_k": top_k}
    rows = spark_frames.select(table, vectorizer.schema.columns)
    job = net, *jax.device_get((params, state)), vectorizer, options
    sent = rows.sparkSession.sparkContext.broadcast(pickled(job))
    try:
        task = functools.partial(_sum_up, sent, spark_frames.without_source(table))
        with spark_errors.raising_reported_errors():
            parts = rows.mapInArrow(task, "sums binary").collect()
    finally:
        sent.destroy()
    if not parts:
        raise ValueError("The DataFrame has no rows.")
    return functools.reduce(Sums.merge, (pickle.loads(p["sums"]) for p in parts)).result(net.plan)


def _sum_up(
    sent: "Broadcast[bytes]", template: Table, batches: Iterable["pa.RecordBatch"]
) -> Iterator["pa.RecordBatch"]:
    import pyarrow as pa

    from jaxdl.data.reading import spark_frames
    from jaxdl.data.reading.chunks import Block

    os.environ.update(gpus.task_environment())  # before anything starts JAX's backend
    net, params, state, vectorizer, options = pickle.loads(sent.value)
    schema = vectorizer.schema
    rows = Block(1, functools.partial(spark_frames.chunks, batches, schema.columns, template))
    stream = TableStream([rows], schema, vectorizer.learnt, None)
    with spark_errors.reporting_errors():
        sums = in_label_units(net, params, vectorizer, stream, **options).sums(params, state)
    if sums.means:
        yield pa.record_batch({"sums": [pickled(sums)]})
