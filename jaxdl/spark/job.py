"""What the driver, a task and the task's training process hand to each other."""

import dataclasses
from typing import TYPE_CHECKING, Any

import optax

from jaxdl._util.extras import require
from jaxdl.data import Table, Vectorizer
from jaxdl.data.tables import as_table, is_instance, is_spark
from jaxdl.network.graph import Graph

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

# The files in a task's folder.
JOB, RESULT = "job.pickle", "result.pickle"
TRAINING, VALIDATION = "training", "validation"


@dataclasses.dataclass(frozen=True)
class Job:
    """`tables` has the options for reading the training rows, and any validation rows."""

    net: Graph
    optimizer: optax.GradientTransformation
    vectorizer: Vectorizer
    tables: dict[str, Table]
    options: dict[str, Any]


def spark_table(data: "DataFrame | Table", vectorizer: Vectorizer, function: str) -> Table:
    """Checks the arguments that `fit`, `predict` and `evaluate` share."""
    require("pyspark", "spark")
    source = data.source if isinstance(data, Table) else data
    if not is_spark(source):
        raise TypeError(
            f"jaxdl.spark.{function} takes a Spark DataFrame, got {type(source).__name__}. "
            f"For other tables use jaxdl.{function}."
        )
    if is_instance(source, "pyspark.sql.connect.dataframe", "DataFrame"):
        raise TypeError(
            f"jaxdl.spark.{function} does not work over Spark Connect, which has no broadcasts. "
            "Start a classic session, with .master(...) in place of .remote(...)."
        )
    if not isinstance(vectorizer, Vectorizer):
        raise TypeError(f"vectorizer must be a fitted jaxdl.data.Vectorizer, got {vectorizer!r}.")
    vectorizer.learnt  # noqa: B018 (raises if it is not fitted)
    vectorizer.schema.refuse_windows(f"jaxdl.spark.{function}")
    return as_table(data)


def pickled(value: object) -> bytes:
    try:
        return require("pyspark.cloudpickle", "spark").dumps(value)
    except Exception as error:
        raise TypeError(
            "The network, the optimiser and the options are sent to Spark's tasks, but one of them "
            f"cannot be pickled: {error}. Leave out open files, locks and JAX devices."
        ) from error
