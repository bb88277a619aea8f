"""Cells as what a calendar and a clock showed."""

import contextlib
import datetime as dt
import functools
import re
import zoneinfo
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdl.data.reading import categories
from jaxdl.data.reading import cells as common
from jaxdl.data.tables import Table

# Python's clocks overflow at the very ends of its calendar, which databases use for "never".
_CLOCK_RANGE = np.array(["0001-01-03", "9999-12-29"], "datetime64[s]").astype(np.int64)
_SPREADSHEET_EPOCH = dt.datetime(1899, 12, 30)
NEEDS_ZONE = (
    "a moment with a time zone, whose hour and day depend on the clock that reads it. Name that "
    "clock, as in DatePart(..., timezone='UTC') or timezone='America/New_York'."
)
MONTHS = ("%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%b-%Y")
# One of these is taken where no other fits every cell. A time of day may follow each.
_DAYS = (
    *(f"%d{mark}%m{mark}%Y" for mark in "/.-"),
    *(f"%m{mark}%d{mark}%Y" for mark in "/.-"),
    *(f"%Y{mark}%m{mark}%d" for mark in "/.-"),
    *("%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%b %d %Y", "%d%b%Y", "%d/%b/%Y"),
    *("%a, %d %b %Y", "%a %d %b %Y", "%a, %b %d, %Y"),
    *MONTHS,
)
# These are only ever suggested: the century is unknown, or the cell may be any number.
_DOUBTFUL_DAYS = ("%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%d-%b-%y", "%Y%m%d")
_WITH_CLOCK = re.compile(r"(.+?)(?:,? +|T)(\d\d?)(:\d\d[\d:.]*)\s?([AP]M)?(Z|[+-][\d:]+)?", re.I)


class AmbiguousError(common.BadCellError):
    """Each of `formats` fits every cell."""

    def __init__(self, position: int, formats: Sequence[str]) -> None:
        super().__init__(position, f"which can be read in two ways. {reading_advice(formats)}")
        self.formats = formats


def read(
    cells: pa.Array, table: Table, date_format: str | None, zone: str | None
) -> tuple[np.ndarray, str | None]:
    """datetime64[us], with NaT where there is no value, and the format that was needed, if any.

    Times that have a zone move to `zone`.
    """
    if common.is_text(cells) and not date_format and not table.missing:
        cells = _cast_if_iso(cells)
    if common.is_text(cells):
        cells = common.without_blanks(cells, tuple(table.missing))
        cells = cells if date_format else _cast_if_iso(cells)
    if common.is_text(cells) or common.is_number(cells):
        return _parse_distinct(cells, table, date_format, zone)
    if not (pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type)):
        raise common.wrong_type(cells, "not a date.")
    times = _moments(cells)
    if table.missing:
        marks = pa.array([parse(mark, None) for mark in table.missing], pa.timestamp("us"))
        times[np.isin(_seconds(times), _seconds(_moments(marks)))] = np.datetime64("NaT", "us")
    if not getattr(cells.type, "tz", None):
        return times, None
    if zone is None:
        common.refuse_where(~np.isnat(times), NEEDS_ZONE)
    return _on_clock(times, zone or "UTC"), None


def _moments(times: pa.Array) -> np.ndarray:
    return times.to_numpy(zero_copy_only=False).astype("datetime64[us]")


def _seconds(times: np.ndarray) -> np.ndarray:
    return times.view(np.int64) // 10**6


def _cast_if_iso(text: pa.Array) -> pa.Array:
    for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        if (parsed := common.cast_if_clean(text, kind)) is not None:
            return parsed
    return text


def _on_clock(moments: np.ndarray, zone: str) -> np.ndarray:
    """Arrow's own conversion knows no daylight saving after 2037, so Python's is asked.

    Clocks change on a quarter of an hour, so once for each of those is enough.
    """
    known = np.where(np.isnat(moments), 0, _seconds(moments)).clip(*_CLOCK_RANGE)
    quarters = pc.dictionary_encode(pa.array(known // 900))
    clock = zoneinfo.ZoneInfo(zone)
    offsets = [
        dt.datetime.fromtimestamp(900 * quarter, clock).utcoffset()
        for quarter in quarters.dictionary.to_pylist()
    ]
    shifts = pa.array(offsets, pa.duration("s")).take(quarters.indices)
    return moments + shifts.to_numpy(zero_copy_only=False)


def _parse_distinct(
    cells: pa.Array, table: Table, date_format: str | None, zone: str | None
) -> tuple[np.ndarray, str | None]:
    distinct, codes = categories.read(cells, table)
    values = distinct.to_pylist()
    others = [(code, text) for code, text in enumerate(values) if text and not parse(text, None)]
    formats = [date_format] if date_format else list(_DAYS)
    for code, text in () if date_format else others:
        if not (fitting := [each for each in formats if parse(text, each)]):
            earlier = formats[0] if len(formats) < len(_DAYS) else None
            common.refuse_where(codes == code, _advice(text, values, earlier))
        formats = fitting
    if others and len(formats) > 1:
        raise AmbiguousError(int(np.argmax(codes == others[0][0])), formats)
    date_format = formats[0] if others else date_format

    times: list[dt.datetime | None] = []
    for code, text in enumerate(values):
        time = parse(text, date_format) or parse(text, None) if text else None
        if text and time is None:
            common.refuse_where(codes == code, _advice(text, values, date_format))
        if time is not None and time.tzinfo is not None:
            if zone is None:
                raise common.BadCellError(int(np.argmax(codes == code)), NEEDS_ZONE)
            time = time.astimezone(zoneinfo.ZoneInfo(zone)).replace(tzinfo=None)
        times.append(time)
    return _moments(pa.array(times, pa.timestamp("us")))[codes], date_format


def parse(text: str, date_format: str | None) -> dt.datetime | None:
    """With no format, ISO 8601."""
    with contextlib.suppress(ValueError, OverflowError, OSError):
        if date_format == "spreadsheet":
            return _SPREADSHEET_EPOCH + dt.timedelta(seconds=round(float(text) * 86_400))
        if date_format == "unix":
            return dt.datetime.fromtimestamp(float(text), dt.UTC)
        if date_format in _DAYS or date_format in _DOUBTFUL_DAYS:
            return _day_and_clock(text, date_format)
        if date_format is not None:
            return dt.datetime.strptime(text, date_format)  # Arrow's would take 30 February
        if re.match(r"\d{4}-\d\d-\d\d", text):  # fromisoformat also takes bare numbers
            return dt.datetime.fromisoformat(text)
    return None


def _day_and_clock(text: str, day_format: str) -> dt.datetime | None:
    if not (parts := _WITH_CLOCK.fullmatch(text)):
        return _day(text, day_format)
    day, hour, half = _day(parts[1], day_format), int(parts[2]), (parts[4] or "").upper()
    if day is None or (half and hour > 12):
        return None
    hour = hour % 12 + 12 * (half == "PM") if half else hour
    return dt.datetime.combine(day, dt.time.fromisoformat(f"{hour:02}{parts[3]}{parts[5] or ''}"))


@functools.lru_cache(maxsize=1 << 14)
def _day(text: str, day_format: str) -> dt.datetime | None:
    for spelled in dict.fromkeys([day_format, day_format.replace("%b", "%B").replace("%a", "%A")]):
        with contextlib.suppress(ValueError):
            return dt.datetime.strptime(text, spelled)
    return None


def reading_advice(formats: Sequence[str]) -> str:
    calls = " or ".join(f"jaxdl.data.Table(..., date_format={each!r})" for each in formats)
    return f"Read it with {calls}."


def _advice(text: str, column: list[str], date_format: str | None) -> str:
    formats = [day for day in (*_DAYS, *_DOUBTFUL_DAYS) if parse(text, day)]
    if re.fullmatch(r"\d{5}(\.\d+)?", text):
        formats = ["spreadsheet"]
    elif re.fullmatch(r"\d{9,10}(\.\d+)?", text):
        formats = ["unix"]
    sample = [value for value in column[:200] if value and not parse(value, None)]
    formats = [each for each in formats if all(parse(value, each) for value in sample)]
    expected = f"in the format {date_format!r}" if date_format else "like 2024-01-31 09:30:00"
    advice = "Correct it, or read the table with jaxdl.data.Table(..., date_format=) or missing=."
    return f"which is not a date {expected}. {reading_advice(formats) if formats else advice}"
