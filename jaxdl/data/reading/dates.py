"""Cells as what a calendar and a clock showed."""

import contextlib
import datetime as dt
import re
import zoneinfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdl.data.reading import categories
from jaxdl.data.reading import cells as common
from jaxdl.data.tables import Table

# Python's clocks overflow at the very ends of its calendar, which databases use for "never".
_CLOCK_RANGE = np.array(["0001-01-03", "9999-12-29"], "datetime64[s]").astype(np.int64)
_SPREADSHEET_EPOCH = dt.datetime(1899, 12, 30)
_NEEDS_ZONE = (
    "a moment with a time zone, whose hour and day depend on the clock that reads it. Name that "
    "clock, as in DatePart(..., timezone='UTC') or timezone='America/New_York'."
)
# These are only ever suggested: 01/02/2024 reads well both ways.
_DAYS = (
    *("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y/%m/%d", "%d-%m-%Y", "%m-%d-%Y", "%Y%m%d"),
    *("%d/%m/%y", "%m/%d/%y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y"),
)
_CLOCKS = ("", " %H:%M", " %H:%M:%S", "T%H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


def read(cells: pa.Array, table: Table, date_format: str | None, zone: str | None) -> np.ndarray:
    """datetime64[s], with NaT where there is no value. Times that have a zone move to `zone`."""
    if common.is_text(cells) and not date_format and not table.missing:
        cells = _cast_if_iso(cells)
    if common.is_text(cells):
        cells = common.without_blanks(cells, tuple(table.missing))
        cells = cells if date_format else _cast_if_iso(cells)
    if common.is_text(cells) or common.is_number(cells):
        return _parse_distinct(cells, table, date_format, zone)
    if not (pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type)):
        raise common.wrong_type(cells, "not a date.")
    times = _seconds(cells)
    if table.missing:
        marks = pa.array([_parse(mark, None) for mark in table.missing], pa.timestamp("us"))
        times[np.isin(times, _seconds(marks))] = np.datetime64("NaT", "s")
    if not getattr(cells.type, "tz", None):
        return times
    if zone is None:
        common.refuse_where(~np.isnat(times), _NEEDS_ZONE)
    return _on_clock(times, zone or "UTC")


def _seconds(times: pa.Array) -> np.ndarray:
    return times.to_numpy(zero_copy_only=False).astype("datetime64[s]")


def _cast_if_iso(text: pa.Array) -> pa.Array:
    for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        if (parsed := common.cast_if_clean(text, kind)) is not None:
            return parsed
    return text


def _on_clock(moments: np.ndarray, zone: str) -> np.ndarray:
    """Arrow's own conversion knows no daylight saving after 2037, so Python's is asked.

    Clocks change on a quarter of an hour, so once for each of those is enough.
    """
    seconds = np.where(np.isnat(moments), 0, moments.astype(np.int64)).clip(*_CLOCK_RANGE)
    quarters = pc.dictionary_encode(pa.array(seconds // 900))
    clock = zoneinfo.ZoneInfo(zone)
    offsets = [
        dt.datetime.fromtimestamp(900 * quarter, clock).utcoffset()
        for quarter in quarters.dictionary.to_pylist()
    ]
    shifts = pa.array(offsets, pa.duration("s")).take(quarters.indices)
    return moments + shifts.to_numpy(zero_copy_only=False)


def _parse_distinct(
    cells: pa.Array, table: Table, date_format: str | None, zone: str | None
) -> np.ndarray:
    distinct, codes = categories.read(cells, table)
    values = distinct.to_pylist()
    times: list[dt.datetime | None] = []
    for code, text in enumerate(values):
        time = _parse(text, date_format) or _parse(text, None) if text else None
        if text and time is None:
            common.refuse_where(codes == code, _advice(text, values, date_format))
        if time is not None and time.tzinfo is not None:
            if zone is None:
                raise common.BadCellError(int(np.argmax(codes == code)), _NEEDS_ZONE)
            time = time.astimezone(zoneinfo.ZoneInfo(zone)).replace(tzinfo=None)
        times.append(time)
    return _seconds(pa.array(times, pa.timestamp("us")))[codes]


def _parse(text: str, date_format: str | None) -> dt.datetime | None:
    with contextlib.suppress(ValueError, OverflowError, OSError):
        if date_format == "spreadsheet":
            return _SPREADSHEET_EPOCH + dt.timedelta(seconds=round(float(text) * 86_400))
        if date_format == "unix":
            return dt.datetime.fromtimestamp(float(text), dt.UTC)
        if date_format is not None:
            return dt.datetime.strptime(text, date_format)  # Arrow's accepts 30 February
        if re.match(r"\d{4}-\d\d-\d\d", text):  # or it would read some long numbers as dates
            return dt.datetime.fromisoformat(text)
    return None


def _advice(text: str, column: list[str], date_format: str | None) -> str:
    formats = [day + clock for day in _DAYS for clock in _CLOCKS if _parse(text, day + clock)]
    sample = [value for value in column[:200] if value]
    formats = [f for f in formats if all(_parse(value, f) for value in sample)] or formats
    if re.fullmatch(r"\d{5}(\.\d+)?", text):
        formats = ["spreadsheet"]
    elif re.fullmatch(r"\d{9,10}(\.\d+)?", text):
        formats = ["unix"]
    expected = f"in the format {date_format!r}" if date_format else "like 2024-01-31 09:30:00"
    if not formats:
        return (
            f"which is not a date {expected}. Correct it, or read the table with "
            "jaxdl.data.Table(..., date_format=) or missing=."
        )
    options = " or ".join(f"date_format={candidate!r}" for candidate in formats)
    return f"which is not a date {expected}. Read it with jaxdl.data.Table(..., {options})."
