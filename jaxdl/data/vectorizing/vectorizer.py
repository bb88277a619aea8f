"""Vectorizer: from a table to a MultiDataSet."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxdl._util.files import place
from jaxdl._util.text import did_you_mean, listing
from jaxdl._util.types import ArrayLike
from jaxdl.data.dataset import MultiDataSet
from jaxdl.data.tables import TableLike, as_table, is_spark
from jaxdl.data.vectorizing import code, inferring, learning, storage
from jaxdl.data.vectorizing.categorical import Counted
from jaxdl.data.vectorizing.encoder import Encoder
from jaxdl.data.vectorizing.groups import Group, Learnt
from jaxdl.data.vectorizing.numeric import Numeric, PassThrough
from jaxdl.data.vectorizing.requests import Requests
from jaxdl.data.vectorizing.schema import Schema
from jaxdl.data.vectorizing.streaming import TableStream
from jaxdl.data.vectorizing.unseen import UnseenCounter, UnseenValues
from jaxdl.data.vectorizing.windows import Window

if TYPE_CHECKING:
    from jaxdl.data.reading.chunks import Chunk


Spec = str | Encoder | Sequence[str | Encoder] | Window


class Vectorizer:
    """Says which columns feed a network, and learns their vocabularies and scales.

    Wherever a method takes a `table`, that is anything a `Table` can hold, or a `Table`.

    Args:
      inputs: for each input of the network an encoder, a column's name (its numbers as they are),
        or a list of these, which are put side by side. A list of ids shares one Embedding, with
        separate rows for each column. A `Window` of any of these makes sequences.
      labels: the same for each output.
      weights: the column with each row's weight, or a dict of such columns by label.
      missing_labels: "error", or "mask" to leave a row without a label out of that output's loss.

    Example:
      >>> from jaxdl.data import Classes, Index
      >>> table = {"city": ["Oslo", "Rome", "Oslo"], "age": [20, 30, 40], "y": ["no", "yes", "no"]}
      >>> vec = Vectorizer({"city": Index("city"), "age": "age"}, {"y": Classes("y")}).fit(table)
      >>> rows = vec.transform(table)
      >>> rows.features["city"].tolist(), rows.features["age"].shape, rows.labels["y"].tolist()
      ([1, 2, 1], (3, 1), [0, 1, 0])
    """

    def __init__(
        self,
        inputs: Mapping[str, Spec],
        labels: Mapping[str, Spec] | None = None,
        *,
        weights: str | PassThrough | Mapping[str, str | PassThrough] | None = None,
        missing_labels: str = "error",
    ) -> None:
        self._schema = Schema.of(inputs, labels, weights, missing_labels)
        self._fitted: Learnt | None = None

    @classmethod
    def infer(
        cls, table: TableLike, label: str | None = None, *, exclude: Sequence[str] = ()
    ) -> "Vectorizer":
        """A fitted Vectorizer with encoders chosen by each column's type and number of values.

        It prints as the code that makes it. Floats go to the input "features", ids to "ids", and
        each column of tags to one of its own name. It reads the table twice.

        Args:
          label: the column to predict. Text, flags and up to 20 whole numbers are classes.
          exclude: columns that are no inputs. Others that cannot serve are left out with a warning.
        """
        table, exclude = as_table(table), [exclude] if isinstance(exclude, str) else exclude
        inputs, labels, left_out = inferring.choose(table, label, exclude)
        inferring.warn_of(left_out)
        if not inputs:
            raise ValueError("The table has no column that can serve as an input.")
        return cls(inputs, labels).fit(table)

    def __repr__(self) -> str:
        return code.of_schema(self._schema)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vectorizer) and self.__getstate__() == other.__getstate__()

    def __getstate__(self) -> dict[str, object]:
        return {"_schema": self._schema, "_fitted": self._fitted}

    def fit(self, table: TableLike) -> "Vectorizer":
        """A fitted copy, from one streaming pass. The order of the rows does not matter."""
        return self.of(self._schema, learning.learn(self._schema.encoders, as_table(table)))

    def extend(self, table: TableLike) -> "Vectorizer":
        """A copy that also knows the table's new values, for `Model.grow`.

        Every old id, feature and class keeps its place, and the new ones come after all of them.
        Scales, buckets and date formats stay. `min_count` counts this table's rows alone.
        """
        return self.of(self._schema, learning.extend(self.learnt, as_table(table)))

    def transform(
        self, table: TableLike, *, labels: bool = True, max_bytes: int = 4 << 30
    ) -> MultiDataSet:
        """All rows in order, in memory, keyed by the names of the inputs and labels.

        This brings a Spark DataFrame's rows here, which `jaxdl.spark` never does.

        Args:
          labels: False for rows that have no label or weight columns.
          max_bytes: a larger result is refused; `stream` has no limit.
        """
        from jaxdl.data.reading import sources

        schema, learnt, table = self._chosen(labels), self.learnt, as_table(table)
        row_bytes, seen = schema.row_bytes(learnt), UnseenCounter()

        def within_limit() -> Iterator["Chunk"]:
            rows = 0
            for chunk in sources.chunks(table, schema.columns):
                rows += len(chunk)
                if rows * row_bytes > max_bytes:
                    raise ValueError(
                        f"At {row_bytes:,} bytes a row, the first {rows:,} rows already take more "
                        f"than max_bytes={max_bytes:,}. Raise it, or use .stream(table), which "
                        "fit, predict and evaluate take as well."
                    )
                yield chunk

        with schema.explaining_absent_labels():
            data = schema.encode(learnt, within_limit(), seen)
        seen.warn(learnt)
        return data

    def stream(
        self, table: TableLike, *, labels: bool = True, buffer_rows: int | None = None
    ) -> TableStream:
        """The table as data for `fit`, `predict` or `evaluate`, read anew in each pass.

        Args:
          labels: as for `transform`.
          buffer_rows: how many rows are shuffled among each other. None is 262,144, or as many as
            fit in 64 MiB.
        """
        from jaxdl.data.reading import sources

        schema, learnt, table = self._chosen(labels), self.learnt, as_table(table)
        if is_spark(table.source):
            raise TypeError(
                "A Spark DataFrame stays on its executors: train on it with jaxdl.spark.fit, and "
                "score it with jaxdl.spark.predict."
            )
        schema.refuse_windows("Vectorizer.stream")
        with schema.explaining_absent_labels():
            return TableStream(sources.blocks(table, schema.columns), schema, learnt, buffer_rows)

    def unseen(self, table: TableLike) -> dict[str, UnseenValues]:
        """By column, the inputs' values that are not in their vocabulary. Empty if all are."""
        return learning.unseen(self._schema.inputs_only().encoders, self.learnt, as_table(table))

    def size(self, name: str) -> int:
        """The rows that an Embedding needs, the unknown one included; or classes; or features."""
        return self._group(name).size(self.learnt)

    def vocabulary(self, name: str) -> tuple[str, ...]:
        """The values of a lone Index (value `i` has id `i + 1`), OneHot or Classes."""
        encoder, *others = self._group(name).encoders
        if others or not isinstance(encoder, Counted):
            raise ValueError(f"{name!r} is not a lone Index, OneHot or Classes; try feature_names.")
        return self.learnt[encoder].values

    def feature_names(self, name: str) -> list[str]:
        """What each column of that array holds."""
        return self._group(name).feature_names(self.learnt)

    def decode(self, label: str, predictions: ArrayLike | Mapping[str, ArrayLike]) -> np.ndarray:
        """Predictions in the table's terms: the likeliest class's name, or unscaled numbers.

        For `Classes` they may be a probability per class, one for the second of two, or ids.
        """
        group = self._group(label, among=self._schema.labels)
        values = np.asarray(predictions[label] if isinstance(predictions, Mapping) else predictions)
        if group.classes:
            names = np.array(self.learnt[group.classes].values, object)
            return names[_class_ids(values, len(names), label)]
        if not all(isinstance(encoder, Numeric) for encoder in group.encoders):
            raise ValueError(
                f"Only numbers and a lone Classes can be decoded; {label!r} is neither."
            )
        if (values.shape[1:] or (1,)) != (group.width(self.learnt),):
            raise ValueError(
                f"{label!r} has {group.width(self.learnt)} columns, got {values.shape}."
            )
        return group.decode(self.learnt, values)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes `vectorizer.json` into the folder. `jaxdl.save` keeps it with a model.

        A file of that name that jaxdl did not write is refused with a `FormatError`.
        """
        storage.write(place(folder), self._schema, self.learnt)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Vectorizer":
        """What `save` wrote."""
        return cls.of(*storage.read(place(folder)))

    @classmethod
    def of(cls, schema: Schema, learnt: Learnt | None) -> "Vectorizer":
        """Not public: one from its parts."""
        made = cls.__new__(cls)
        made._schema, made._fitted = schema, learnt
        return made

    @functools.cached_property
    def requests(self) -> Requests:
        """Not public: reads what `Model.predict` is given."""
        return Requests(self._schema, self.learnt)

    @property
    def schema(self) -> Schema:
        """Not public: which columns make which arrays."""
        return self._schema

    @property
    def learnt(self) -> Learnt:
        """Not public: the vocabularies and scales, by encoder."""
        if self._fitted is None:
            raise ValueError(
                "This Vectorizer is not fitted. fit returns a fitted copy: vec = vec.fit(table)."
            )
        return self._fitted

    def _chosen(self, labels: bool) -> Schema:
        return self._schema if labels else self._schema.inputs_only()

    def _group(self, name: str, among: Mapping[str, Group] | None = None) -> Group:
        groups = {**self._schema.labels, **self._schema.inputs} if among is None else among
        if name not in groups:
            kinds = "inputs and labels" if among is None else "labels"
            raise ValueError(
                f"{name!r} is not one of this Vectorizer's {kinds} ({listing(groups)})."
                f"{did_you_mean(name, groups)}"
            )
        return groups[name]


def _class_ids(values: np.ndarray, classes: int, label: str) -> np.ndarray:
    single = values.shape[1:] in ((), (1,))
    if single and values.dtype.kind in "iu" and ((values >= 0) & (values < classes)).all():
        return values.reshape(-1)
    if values.dtype.kind == "f" and not np.isnan(values).any():
        if values.shape[1:] == (classes,):
            return values.argmax(1)
        if single and classes == 2:
            return (values.reshape(-1) > 0.5).astype(int)
    raise ValueError(
        f"{label!r} has {classes} classes, so expected ids below that, or probabilities of shape "
        f"(rows, {classes}) with no NaN; got {values.dtype} of shape {values.shape}."
    )
