"""predict on Spark: each task scores its own rows."""

import dataclasses
import functools
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxdl._util.extras import require
from jaxdl.data import MultiDataSet, Table, Vectorizer
from jaxdl.data.vectorizing.unseen import UnseenCounter
from jaxdl.inference import prediction
from jaxdl.layers.base import Params, State
from jaxdl.network.graph import Graph
from jaxdl.spark import gpus
from jaxdl.spark.job import pickled, spark_table

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark import Broadcast
    from pyspark.sql import DataFrame


def predict(
    net: Graph,
    params: Params,
    state: State,
    data: "DataFrame | Table",
    *,
    vectorizer: Vectorizer,
    column: str = "prediction",
    decode: bool = False,
    batch_size: int = 1024,
) -> "DataFrame":
    """The DataFrame with one more column. As ever in Spark, it is computed when it is used.

    An output of one unit is a number, and a larger one an array. Several outputs make a struct.

    Args:
      data: a Spark DataFrame, or a `Table` that holds one. It needs no label columns.
      column: the new column's name.
      decode: give what `Vectorizer.decode` does, class names or unscaled numbers.
    """
    table = spark_table(data, vectorizer, "predict")
    from jaxdl.data.reading import spark_frames

    frame = spark_frames.frame_of(table)
    if column.casefold() in map(str.casefold, frame.columns):
        raise ValueError(f"The DataFrame has a column {column!r} already; name another in column=.")
    wanted = vectorizer.schema.inputs_only().columns
    positions = dict(zip(wanted, spark_frames.positions(frame, wanted), strict=True))
    params, state = jax.device_get((params, state))
    scorer = _Scorer(net, params, state, vectorizer, decode, batch_size)

    # Scoring no rows computes nothing, yet gives the result's type and raises if the net is unfit.
    no_rows = vectorizer.transform(dict.fromkeys(wanted, ()), labels=False)
    kind = require("pyspark.sql.pandas.types", "spark").from_arrow_type(scorer(no_rows).type)
    plain = spark_frames.by_position(frame)
    schema = type(plain.schema)(list(plain.schema.fields)).add("prediction", kind)
    sent = frame.sparkSession.sparkContext.broadcast(pickled(scorer))
    add = functools.partial(_add_column, sent, positions, spark_frames.without_source(table))
    return plain.mapInArrow(add, schema).toDF(*frame.columns, column)


@dataclasses.dataclass(frozen=True)
class _Scorer:
    net: Graph
    params: Params
    state: State
    vectorizer: Vectorizer
    decode: bool
    batch_size: int

    def __call__(self, data: MultiDataSet) -> "pa.Array":
        """One Arrow array."""
        import pyarrow as pa

        found = prediction.predict(
            self.net, self.params, self.state, data, batch_size=self.batch_size
        )
        outputs = found if isinstance(found, Mapping) else {self.net.outputs[0]: found}
        if self.decode:
            labels = list(self.vectorizer.schema.labels)
            # A lone label serves a lone output whatever its name, as it does in training.
            names = labels if len(labels) == len(outputs) == 1 else list(outputs)
            decoded = map(self.vectorizer.decode, names, outputs.values())
            outputs = dict(zip(outputs, decoded, strict=True))
        arrays = [_to_arrow(values) for values in outputs.values()]
        return arrays[0] if len(arrays) == 1 else pa.StructArray.from_arrays(arrays, list(outputs))


def _to_arrow(values: np.ndarray) -> "pa.Array":
    import pyarrow as pa

    array = pa.array(values.reshape(-1), pa.string() if values.dtype == object else None)
    for size in () if values.shape[1:] == (1,) else reversed(values.shape[1:]):
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, dtype=np.int32), array)
    return array


def _add_column(
    sent: "Broadcast[bytes]",
    positions: Mapping[str, int],
    template: Table,
    batches: Iterable["pa.RecordBatch"],
) -> Iterator["pa.RecordBatch"]:
    from jaxdl.data.reading import spark_frames

    os.environ.update(gpus.task_environment())  # before anything starts JAX's backend
    scorer: _Scorer = pickle.loads(sent.value)
    scorer = dataclasses.replace(scorer, params=jax.device_put(scorer.params))
    schema, learnt = scorer.vectorizer.schema.inputs_only(), scorer.vectorizer.learnt
    seen, first = UnseenCounter(), 0
    for batch in filter(len, batches):
        wanted = [batch.select(list(positions.values()))]
        chunks = spark_frames.chunks(wanted, list(positions), template, first)
        yield batch.append_column("prediction", scorer(schema.encode(learnt, chunks, seen)))
        first += len(batch)
    seen.warn(learnt)
