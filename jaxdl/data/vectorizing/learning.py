"""Passes over a table that keep only summaries, here or on Spark's executors."""

import contextlib
import dataclasses
import pickle
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Any

from jaxdl.data import spark_errors
from jaxdl.data.batching import prefetch
from jaxdl.data.tables import Table, is_spark
from jaxdl.data.vectorizing.categorical import Counted, Pruned
from jaxdl.data.vectorizing.encoder import Encoder
from jaxdl.data.vectorizing.groups import Learnt, columns_of
from jaxdl.data.vectorizing.unseen import UnseenCounter, UnseenValues

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark.sql import DataFrame

    from jaxdl.data.reading.chunks import Chunk
    from jaxdl.data.reading.counting import Counts

_REST = -1  # the "encoder" of the row that holds a partition's pickled tallies
_SUMMARY = "encoder long, value string, count long, tallies binary"


def learn(encoders: Sequence[Encoder], table: Table) -> Learnt:
    tallies = _tallies(encoders, table, pruned=True)
    return {e: e.learn(tally) for e, tally in zip(encoders, tallies, strict=True)}


def extend(learnt: Learnt, table: Table) -> Learnt:
    """Every vocabulary notes its old size, if any of them grows."""
    encoders = [encoder for encoder in learnt if isinstance(encoder, Counted)]
    tallies = _tallies(encoders, table, pruned=False) if encoders else []
    wider = {e: e.extended(learnt[e], tally) for e, tally in zip(encoders, tallies, strict=True)}
    if all(len(wider[e].values) == len(learnt[e].values) for e in encoders):
        return learnt
    return dict(learnt) | {
        e: dataclasses.replace(wider[e], earlier=(*learnt[e].earlier, len(learnt[e].values)))
        for e in encoders
    }


def unseen(encoders: Sequence[Encoder], learnt: Learnt, table: Table) -> dict[str, UnseenValues]:
    from jaxdl.data.reading import sources

    seen = UnseenCounter(only_counting=True)
    for chunk in sources.chunks(table, columns_of(encoders)):
        for encoder in encoders:
            if isinstance(encoder, Pruned):
                encoder.find(learnt[encoder], chunk, seen)
    # Of two vocabularies for one column, the one that misses more is reported.
    ranked = sorted(seen.found.items(), key=lambda item: item[1].rows)
    return {encoder.column: found for encoder, found in ranked}


def _tallies(encoders: Sequence[Encoder], table: Table, *, pruned: bool) -> list[Any]:
    """If `pruned`, values that cannot be among the `max_size` most frequent may be left out."""
    from jaxdl.data.reading import sources

    if is_spark(table.source):
        rows, tallies = _tally_on_spark(encoders, table, pruned)
    else:
        with contextlib.closing(prefetch(sources.chunks(table, columns_of(encoders)))) as chunks:
            rows, tallies = _tally(encoders, chunks)
    if not rows:
        raise ValueError("The table has no rows to fit on.")
    return tallies


def _tally(encoders: Sequence[Encoder], chunks: Iterable["Chunk"]) -> tuple[int, list[Any]]:
    rows, tallies = 0, [encoder.new_tally() for encoder in encoders]
    for chunk in chunks:
        rows += len(chunk)
        for encoder, tally in zip(encoders, tallies, strict=True):
            encoder.observe(tally, chunk)
    return rows, tallies


def _tally_on_spark(
    encoders: Sequence[Encoder], table: Table, pruned: bool
) -> tuple[int, list[Any]]:
    """Executors read cells by the same code as everyone; Spark adds up, filters and ranks."""
    from jaxdl.data.reading import spark_frames

    columns = columns_of(encoders)
    template = spark_frames.without_source(table)

    def summarize(batches: Iterable["pa.RecordBatch"]) -> Iterator["pa.RecordBatch"]:
        with spark_errors.reporting_errors():
            chunks = spark_frames.chunks(batches, columns, template)
            yield from _summaries(encoders, chunks, spark_frames.partition())

    summaries = spark_frames.select(table, columns).mapInArrow(summarize, _SUMMARY)
    sums = summaries.groupBy("encoder", "value").agg({"count": "sum", "tallies": "max"})
    sums = sums.withColumnsRenamed({"sum(count)": "count", "max(tallies)": "tallies"}).persist()
    rows, tallies = _tally(encoders, ())
    try:
        with spark_errors.raising_reported_errors():
            for part in sums.where(sums["encoder"] == _REST).orderBy("value").collect():
                rows += part["count"]
                _merge(tallies, pickle.loads(part["tallies"]))
            for number, encoder in enumerate(encoders):
                if isinstance(encoder, Counted):
                    own = sums.where(sums["encoder"] == number)
                    _fetch_kept(encoder, own, tallies[number], pruned)
    finally:
        sums.unpersist()
    return rows, tallies


def _merge(tallies: Sequence[Any], others: Sequence[object]) -> None:
    for tally, other in zip(tallies, others, strict=True):
        if tally is not None:
            tally.merge(other)


def _summaries(
    encoders: Sequence[Encoder], chunks: Iterable["Chunk"], key: int
) -> Iterator["pa.RecordBatch"]:
    """A row for each value that a chunk has, and at the end one with the rest of all tallies."""
    import pyarrow as pa

    def summary(
        number: int, values: Sized, counts: Sized, rest: bytes | None = None
    ) -> "pa.RecordBatch":
        columns = {
            "encoder": pa.repeat(number, len(counts)),
            "value": pa.array(values).cast(pa.string()),
            "count": pa.array(counts, pa.int64()),
            "tallies": pa.repeat(pa.scalar(rest, pa.binary()), len(counts)),
        }
        return pa.record_batch(columns)

    rows, tallies = _tally(encoders, ())
    for chunk in chunks:
        rows += len(chunk)
        for number, (encoder, tally) in enumerate(zip(encoders, tallies, strict=True)):
            encoder.observe(tally, chunk)
            if isinstance(encoder, Counted):
                yield summary(number, *tally.hand_over())
    yield summary(_REST, [f"{key:012}"], [rows], pickle.dumps(tallies))


def _fetch_kept(encoder: Counted, sums: "DataFrame", tally: "Counts", pruned: bool) -> None:
    """Only the values that may be kept come to the driver."""
    min_count, max_size = encoder.selection()
    kept = sums.where(sums["count"] >= min_count).select("value", "count")
    if max_size is None:
        encoder.check_distinct(kept.count())
    else:  # in extending, as many again may be old ones
        kept = kept.orderBy(kept["count"].desc(), "value").limit(max_size * (1 if pruned else 2))
    values, counts = (column.combine_chunks() for column in kept.toArrow().columns)
    rows = tally.rows
    tally.add(values.cast("large_string"), counts.to_numpy())
    tally.rows = rows
