"""Spark DataFrames: choosing their columns on the driver, and reading them in a task."""

import builtins
import contextlib
import dataclasses
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from jaxdl.data.reading.chunks import CHUNK_ROWS, Chunk, Origin, counted_from_zero, numbered
from jaxdl.data.spelling import find_columns
from jaxdl.data.tables import Table
from jaxdl.extras import require

ERROR_MARK = "jaxdl task error:"
_RAISED_AS_THEY_ARE = (
    *(ValueError, TypeError, KeyError, RuntimeError, FloatingPointError, MemoryError),
    *(OSError, FileNotFoundError, PermissionError, ImportError, ModuleNotFoundError),
)


def by_position(frame: Any) -> Any:
    """With columns named c0, c1, ...: Spark would read a dot or a backtick in a name as syntax."""
    return frame.toDF(*(f"c{i}" for i in range(len(frame.columns))))


def positions(frame: Any, wanted: Sequence[str]) -> list[int]:
    return find_columns(wanted, frame.columns, "The DataFrame")


def select(frame: Any, wanted: Sequence[str]) -> Any:
    """The wanted columns, as c0, c1, ..."""
    return by_position(by_position(frame).select(*(f"c{i}" for i in positions(frame, wanted))))


def without_source(table: Table) -> Table:
    """The options alone, which can be sent to a task."""
    return dataclasses.replace(table, source={})


def partition() -> int:
    return require("pyspark", "spark").TaskContext.get().partitionId()


def chunks(
    batches: Iterable[Any], names: Sequence[str], template: Table, first: int = 0
) -> Iterator[Chunk]:
    """A task's batches of selected columns."""
    origin = Origin(template, counted_from_zero(f"partition {partition()}"))
    return numbered(
        (part.rename_columns(list(names)) for part in _gathered(batches)), origin, first
    )


def _gathered(batches: Iterable[Any]) -> Iterator[pa.Table]:
    """Spark's batches, joined until they are about a chunk."""
    held: list[Any] = []
    for batch in batches:
        if sum(map(len, held)) + len(batch) > CHUNK_ROWS and held:
            yield pa.Table.from_batches(held)
            held = []
        held.append(batch)
    if held:
        yield pa.Table.from_batches(held)


def describe(error: BaseException) -> str:
    """One line from which the driver can raise the error again, as its nearest built-in type."""
    kind = next(k for k in type(error).__mro__ if getattr(builtins, k.__name__, None) is k)
    name = "" if kind is type(error) else f"{type(error).__name__}: "
    return f"{ERROR_MARK} {json.dumps([kind.__name__, f'{name}{error}'])}"


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    """For a task. Spark wraps its errors in pages of Java's, where this mark finds them."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise RuntimeError(describe(error)) from error


@contextlib.contextmanager
def raising_reported_errors() -> Iterator[None]:
    """For the driver. Spark's own error stays attached as the cause."""
    try:
        yield
    except Exception as error:
        report = re.search(rf'{ERROR_MARK} (\["\w+", ".*"\])', str(error))
        if report is None:
            raise
        name, message = json.loads(report[1])
        kinds = {kind.__name__: kind for kind in _RAISED_AS_THEY_ARE}
        if name not in kinds:
            raise RuntimeError(f"{name}: {message}") from error
        raise kinds[name](message) from error
