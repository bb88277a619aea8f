"""fit on Spark: the driver's side."""

import functools
import inspect
import pickle
import re
import tempfile
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import optax

from jaxdl._util.extras import require
from jaxdl.data import Table, Vectorizer, spark_errors
from jaxdl.data.tables import TableLike, as_table, is_spark, is_table
from jaxdl.data.types import Data
from jaxdl.fitting.fit import FitResult
from jaxdl.fitting.fit import fit as fit_locally
from jaxdl.network.graph import Graph
from jaxdl.parallel import AllReduce
from jaxdl.parallel.strategy import Strategy
from jaxdl.spark.job import TRAINING, VALIDATION, Job, pickled, spark_table

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import DataFrame

_PIECE_BYTES = 16 << 20
_PIECES_PER_FETCH = 4


def fit(
    net: Graph,
    optimizer: optax.GradientTransformation,
    data: "DataFrame | Table",
    *,
    vectorizer: Vectorizer,
    num_workers: int,
    strategy: Strategy | None = None,
    validation: TableLike | Data | None = None,
    **options: Any,
) -> FitResult:
    """Trains in one barrier stage, whose tasks each keep a share of the rows.

    The tasks exchange updates among themselves. The driver gets only the result, as NumPy arrays
    and without its `opt_state`.

    Args:
      data: a Spark DataFrame, or a `Table` that holds one.
      vectorizer: a fitted one, for the network's inputs and outputs.
      num_workers: tasks. Spark must be able to run them all at once.
      strategy: from `jaxdl.parallel`. None is `AllReduce()`.
      validation: a Spark DataFrame, another table or a MultiDataSet. Each task evaluates it whole.
      options: those of `jaxdl.fit`. Listeners are copied to the tasks and run there.
    """
    tables = {TRAINING: spark_table(data, vectorizer, "fit")}
    from jaxdl.data.reading import spark_frames
    from jaxdl.spark import task

    inspect.signature(fit_locally).bind(net, optimizer, data, **options)
    context = spark_frames.frame_of(tables[TRAINING]).sparkSession.sparkContext
    _check_workers(num_workers, context)
    if is_table(validation) and is_spark(as_table(validation).source):
        tables[VALIDATION] = as_table(validation)
    elif is_table(validation):
        options["validation"] = vectorizer.transform(validation)
    else:
        options["validation"] = validation
    options["strategy"] = strategy or AllReduce()
    options |= {name: jax.device_get(options.get(name)) for name in ("params", "state")}

    columns = vectorizer.schema.columns
    rows = _side_by_side(tables, columns)
    templates = {role: spark_frames.without_source(table) for role, table in tables.items()}
    job = context.broadcast(pickled(Job(net, optimizer, vectorizer, templates, options)))
    try:
        train = functools.partial(task.run, job, columns, _PIECE_BYTES)
        stage = rows.repartition(int(num_workers)).mapInArrow(train, task.PIECE, barrier=True)
        with spark_errors.raising_reported_errors():
            # Run as a job's last stage, which Spark does not repeat after an error.
            on_disk = require("pyspark", "spark").StorageLevel.DISK_ONLY
            pieces = stage.localCheckpoint(eager=True, storageLevel=on_disk)
    finally:
        job.destroy()
    return _fetch(pieces)


def _check_workers(num_workers: int, context: "SparkContext") -> None:
    """Spark itself would wait ten minutes for more cores, which a local master never gets."""
    if not hasattr(num_workers, "__index__") or num_workers < 1:
        raise ValueError(f"num_workers must be a positive int, got {num_workers!r}.")
    local = re.fullmatch(r"local(?:\[(\d+|\*)(?:\s*,\s*\d+)?\])?", context.master or "")
    if local:
        cores = context.defaultParallelism if local[1] == "*" else int(local[1] or 1)
        slots = cores // int(context.getConf().get("spark.task.cpus", "1"))
        if num_workers > slots:
            raise ValueError(
                f"num_workers={num_workers} tasks must all run at once, but the master "
                f"{context.master!r} runs {slots}. Use fewer workers, or give Spark more cores."
            )
    elif context.getConf().get("spark.dynamicAllocation.enabled", "").strip().lower() == "true":
        raise ValueError(
            "jaxdl.spark.fit needs all its tasks at once, which Spark does not offer under dynamic "
            "allocation. Start the session with spark.dynamicAllocation.enabled=false."
        )


def _side_by_side(tables: Mapping[str, Table], columns: Sequence[str]) -> "DataFrame":
    """One frame with a `role` for each row. Roles share no column, so no type is widened."""
    from jaxdl.data.reading import spark_frames

    literal = require("pyspark.sql.functions", "spark").lit
    frames = []
    for role, table in tables.items():
        frame = spark_frames.select(table, columns)
        if frame.isEmpty():
            raise ValueError(f"The {role} DataFrame has no rows.")
        named = frame.toDF(*(f"{role}{number}" for number in range(len(columns))))
        frames.append(named.withColumn("role", literal(role)))
    return functools.reduce(lambda a, b: a.unionByName(b, allowMissingColumns=True), frames)


def _fetch(pieces: "DataFrame") -> FitResult:
    """A few pieces to a job: Spark limits both one message and all the results of one job."""
    fetches = -(-pieces.count() // _PIECES_PER_FETCH)
    with tempfile.TemporaryFile() as file:
        for start, piece in pieces.repartition(fetches, "start").toLocalIterator():
            file.seek(start)
            file.write(piece)
        file.seek(0)
        return pickle.load(file)
