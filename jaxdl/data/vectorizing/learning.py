"""Passes over a table that keep only summaries, here or on Spark's executors."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from jaxdl.data import spark_errors
from jaxdl.data.batching import prefetch
from jaxdl.data.tables import Table, is_spark
from jaxdl.data.vectorizing.categorical import Counted, Pruned
from jaxdl.data.vectorizing.encoder import Encoder
from jaxdl.data.vectorizing.groups import Learnt, columns_of
from jaxdl.data.vectorizing.moments import Moments
from jaxdl.data.vectorizing.unseen import UnseenCounter, UnseenValues

_ROWS = -1  # stands in for an encoder's number, in the summary that counts all rows
_SUMMARY = "encoder long, value string, count long, mean double, squares double"


def learn(encoders: Sequence[Encoder], table: Table) -> Learnt:
    rows, tallies = (_tally_on_spark if is_spark(table.source) else _tally)(encoders, table)
    if not rows:
        raise ValueError("The table has no rows to fit on.")
    return {e: e.learn(tally) for e, tally in zip(encoders, tallies, strict=True)}


def unseen(encoders: Sequence[Encoder], learnt: Learnt, table: Table) -> dict[str, UnseenValues]:
    from jaxdl.data.reading import sources

    seen = UnseenCounter(only_counting=True)
    for chunk in sources.chunks(table, columns_of(encoders)):
        for encoder in encoders:
            if isinstance(encoder, Pruned):
                encoder.find(learnt[encoder], chunk, seen)
    # Of two vocabularies for one column, the one that misses more is reported.
    ranked = sorted(seen.found.items(), key=lambda item: item[1].rows)
    return {encoder.column: found for encoder, found in ranked if found.rows}


def _tally(encoders: Sequence[Encoder], table: Table) -> tuple[int, list[Any]]:
    from jaxdl.data.reading import sources

    rows, tallies = 0, [encoder.new_tally() for encoder in encoders]
    with contextlib.closing(prefetch(sources.chunks(table, columns_of(encoders)))) as chunks:
        for chunk in chunks:
            rows += len(chunk)
            for encoder, tally in zip(encoders, tallies, strict=True):
                encoder.observe(tally, chunk)
    return rows, tallies


def _tally_on_spark(encoders: Sequence[Encoder], table: Table) -> tuple[int, list[Any]]:
    """Executors read cells by the same code as everyone; Spark adds up, filters and ranks."""
    from jaxdl.data.reading import spark_frames

    columns = columns_of(encoders)
    template = spark_frames.without_source(table)

    def summarize(batches: Iterator[Any]) -> Iterator[Any]:
        with spark_errors.reporting_errors():
            for number, chunk in enumerate(spark_frames.chunks(batches, columns, template)):
                yield from _summaries(encoders, chunk, f"{spark_frames.partition()}/{number}")

    summaries = spark_frames.select(table.source, columns).mapInArrow(summarize, _SUMMARY)
    # Moments are keyed by their chunk, so the sums leave them as they are.
    sums = summaries.groupBy("encoder", "value").sum("count", "mean", "squares")
    sums = sums.toDF("encoder", "value", "count", "mean", "squares").persist()
    try:
        with spark_errors.raising_reported_errors():
            totals = dict(sums.groupBy("encoder").sum("count").collect())
            own = (sums.where(sums["encoder"] == number) for number in range(len(encoders)))
            return totals.get(_ROWS, 0), [
                _collect(encoder, part, totals.get(number, 0))
                for number, (encoder, part) in enumerate(zip(encoders, own, strict=True))
            ]
    finally:
        sums.unpersist()


def _summaries(encoders: Sequence[Encoder], chunk: Any, key: str) -> Iterator[Any]:
    import pyarrow as pa

    def summary(number: int, values: Any, counts: Any, moments: Moments) -> Any:
        columns = {
            "encoder": pa.repeat(number, len(counts)),
            "value": pa.array(values).cast(pa.string()),
            "count": pa.array(counts),
            "mean": pa.repeat(moments.mean, len(counts)),
            "squares": pa.repeat(moments.squares, len(counts)),
        }
        return pa.record_batch(columns)

    yield summary(_ROWS, [""], [len(chunk)], Moments())
    for number, encoder in enumerate(encoders):
        tally = encoder.new_tally()
        encoder.observe(tally, chunk)
        if isinstance(tally, Moments):
            yield summary(number, [key], [tally.count], tally)
        elif tally is not None:
            values, counts = tally.merged()
            yield summary(number, values, counts, Moments())


def _collect(encoder: Encoder, sums: Any, rows: int) -> Any:
    """Only the values that will be kept come to the driver."""
    tally: Any = encoder.new_tally()
    if isinstance(encoder, Counted):
        min_count, max_size = encoder.selection()
        kept = sums.where(sums["count"] >= min_count).select("value", "count")
        if max_size is None:
            encoder.check_distinct(kept.count())
        else:
            kept = kept.orderBy(kept["count"].desc(), "value").limit(max_size)
        values, counts = (column.combine_chunks() for column in kept.toArrow().columns)
        tally.add(values.cast("large_string"), counts.to_numpy())
        tally.rows = rows
    elif isinstance(tally, Moments):
        for row in sorted(sums.select("value", "count", "mean", "squares").collect()):
            tally.merge(Moments(*row[1:]))
    return tally
