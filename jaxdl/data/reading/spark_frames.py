"""Spark DataFrames: choosing their columns on the driver, and reading them in a task."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from jaxdl._util.extras import require
from jaxdl.data.reading.chunks import Chunk, Origin, counted_from_zero, numbered
from jaxdl.data.spelling import find_columns
from jaxdl.data.tables import Table, is_spark

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def by_position(frame: "DataFrame") -> "DataFrame":
    """With columns named c0, c1, ...: Spark would read a dot or a backtick in a name as syntax."""
    return frame.toDF(*(f"c{i}" for i in range(len(frame.columns))))


def positions(frame: "DataFrame", wanted: Sequence[str]) -> list[int]:
    return find_columns(wanted, frame.columns, "The DataFrame")


def frame_of(table: Table) -> "DataFrame":
    assert is_spark(table.source)
    return table.source


def select(table: Table, wanted: Sequence[str]) -> "DataFrame":
    """The wanted columns, as c0, c1, ..."""
    frame = frame_of(table)
    return by_position(by_position(frame).select(*(f"c{i}" for i in positions(frame, wanted))))


def without_source(table: Table) -> Table:
    """The options alone, which can be sent to a task."""
    return dataclasses.replace(table, source={})


def partition() -> int:
    return require("pyspark", "spark").TaskContext.get().partitionId()


def chunks(
    batches: Iterable[pa.RecordBatch], names: Sequence[str], template: Table, first: int = 0
) -> Iterator[Chunk]:
    """A task's batches of selected columns."""
    origin = Origin(template, counted_from_zero(f"partition {partition()}"))
    return numbered(map(pa.table, batches), names, origin, first)
