"""Encoders of dates and times."""

import dataclasses
import datetime as dt
import zoneinfo
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxdl._util.text import did_you_mean
from jaxdl._util.types import JsonObject
from jaxdl._util.warning import warn
from jaxdl.data.vectorizing import plain_cells
from jaxdl.data.vectorizing.encoder import Encoder, Row
from jaxdl.data.vectorizing.moments import Moments
from jaxdl.data.vectorizing.numeric import Standardization
from jaxdl.data.vectorizing.unseen import UnseenCounter

if TYPE_CHECKING:
    from jaxdl.data.reading.chunks import Chunk

HOUR = 3_600 * 10**6  # times are read in microseconds
_PARTS: dict[str, Sequence[object]] = {
    "weekday": ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"),
    "hour": range(24),
    "month": range(1, 13),
    "working_day": ("true",),
    "day": range(1, 32),
    "year": ("",),
}


@dataclasses.dataclass(frozen=True)
class Calendar:
    """How the fitted dates were written, unless that was ISO 8601; and the scale of their years."""

    date_format: str | None = None
    mean: float = 0.0
    std: float = 1.0


@dataclasses.dataclass
class DateTally:
    """`formats` are those that fit every chunk so far; None while all were ISO 8601.

    Attributes:
      doubt: the error for the first chunk that could be read in two ways.
      values: of the years or the times of day, for the `DatePart` that needs them.
    """

    formats: frozenset[str] | None = None
    doubt: str = ""
    values: Moments = dataclasses.field(default_factory=Moments)

    def merge(self, other: "DateTally") -> None:
        if other.formats is not None:
            self.formats = other.formats if self.formats is None else self.formats & other.formats
        self.doubt = self.doubt or other.doubt
        self.values.merge(other.values)

    def observe(self, chunk: "Chunk", column: str, zone: str | None) -> np.ndarray:
        """Notes the format, and gives the times."""
        from jaxdl.data.reading.chunks import CellError
        from jaxdl.data.reading.dates import AmbiguousError

        own = DateTally()
        try:
            times, date_format = chunk.times(column, zone, None)
            own.formats = frozenset([date_format]) if date_format else None
        except CellError as error:
            if not isinstance(error.reason, AmbiguousError):
                raise
            # Other chunks may settle it. Years and clocks are the same either way.
            own.formats, own.doubt = frozenset(error.reason.formats), str(error)
            times, _ = chunk.times(column, zone, error.reason.formats[0])
        self.merge(own)
        return times


def _years(times: np.ndarray) -> np.ndarray:
    return times.astype("datetime64[Y]").view(np.int64) + 1970.0


class Dated(Encoder[Calendar | None, DateTally]):
    """Reads dates in the format that it found in fitting."""

    timezone: str | None

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            if self.timezone is not None:
                zoneinfo.ZoneInfo(self.timezone)
        except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError, TypeError):
            near = did_you_mean(self.timezone, zoneinfo.available_timezones())
            raise self._complain(f"{self.timezone!r} is not a time zone's name.{near}") from None

    @property
    def zone(self) -> str | None:
        return self.timezone

    def read(self, learnt: Calendar | None, chunk: "Chunk") -> np.ndarray:
        return chunk.times(self.column, self.zone, learnt.date_format if learnt else None)[0]

    def new_tally(self) -> DateTally:
        return DateTally()

    def observe(self, tally: DateTally, chunk: "Chunk") -> None:
        tally.observe(chunk, self.column, self.zone)

    def learn(self, tally: DateTally) -> Calendar | None:
        if tally.formats is None:
            return None
        if not tally.formats:
            raise self._complain(
                "its dates are written in one format in some rows and in another in others. Write "
                "them all alike, best like 2024-01-31."
            )
        if len(tally.formats) > 1:
            raise ValueError(tally.doubt)
        return Calendar(min(tally.formats))

    def restore(self, facts: JsonObject | None) -> Calendar | None:
        if facts is None:
            return None
        return Calendar(facts["date_format"], float(facts["mean"]), float(facts["std"]))

    def absent(self, learnt: Calendar | None, chunk: "Chunk") -> np.ndarray:
        return np.isnat(self.read(learnt, chunk))


@dataclasses.dataclass(frozen=True)
class DatePart(Dated):
    """One part of a date or a time.

    Attributes:
      part: "weekday" (from Monday), "hour", "day" (of the month) or "month", each one-hot; "year",
        scaled as by `Standardize`; or "working_day", which is 1 from Monday to Friday except on
        `holidays`.
      holidays: dates, or text like "2024-12-25".
      timezone: whose clock reads times that carry a zone, such as "UTC" or "Europe/Oslo". Those
        are refused without it. Times that carry none are taken as written.
      missing: "error", or "zeros".
    """

    part: str
    _: dataclasses.KW_ONLY
    holidays: Sequence[str | dt.date] = ()
    timezone: str | None = None
    missing: str = "error"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_choice("part", *_PARTS)
        self._check_choice("missing", "error", "zeros")
        try:
            days = {dt.date.fromisoformat(str(day)[:10]).isoformat() for day in self.holidays}
        except (ValueError, TypeError):
            raise self._complain("holidays must be a list of dates like '2024-12-25'.") from None
        object.__setattr__(self, "holidays", tuple(sorted(days)))
        if days and self.part != "working_day":
            raise self._complain("holidays only bear on the part 'working_day'.")

    def observe(self, tally: DateTally, chunk: "Chunk") -> None:
        times = tally.observe(chunk, self.column, self.zone)
        if self.part == "year":
            tally.values.add(_years(times[~np.isnat(times)]))
        elif self.part == "hour":
            tally.values.add(times[~np.isnat(times)].view(np.int64) % (24 * HOUR) / HOUR)

    def learn(self, tally: DateTally) -> Calendar | None:
        from jaxdl.data.reading.dates import MONTHS

        calendar = super().learn(tally)
        if calendar and calendar.date_format in MONTHS and "day" in self.part:
            warn(
                f"Column {self.column!r} has only months, so its {self.part} is that of the 1st in "
                "every row. Leave that DatePart out."
            )
        if self.part == "hour" and tally.values.count and not tally.values.mean:
            warn(
                f"Column {self.column!r} has only dates, so its hour is midnight in every row. "
                "Leave that DatePart out, or if another column has the hour, use OneHot on it."
            )
        if self.part != "year":
            return calendar
        if not tally.values.count:
            raise self._complain("the column has no dates, so no mean year. Leave it out.")
        return dataclasses.replace(calendar or Calendar(), **vars(Standardization.of(tally.values)))

    def size(self, learnt: Calendar | None) -> int:
        return len(_PARTS[self.part])

    def feature_names(self, learnt: Calendar | None) -> list[str]:
        return [f"{self.column} {self.part}={v}".removesuffix("=") for v in _PARTS[self.part]]

    def write(
        self, learnt: Calendar | None, chunk: "Chunk", out: np.ndarray, seen: UnseenCounter
    ) -> None:
        absent = self.absent(learnt, chunk)
        if self.missing == "error":
            advice = "which is no date. DatePart(..., missing='zeros') accepts that."
            chunk.refuse(self.column, absent, advice)
        rows = np.flatnonzero(~absent)
        hours = self.read(learnt, chunk).view(np.int64)[rows] // HOUR
        days = hours // 24  # since 1 January 1970, which was a Thursday
        dates = days.view("datetime64[D]")
        if self.part == "working_day":
            holidays = np.array(self.holidays, "datetime64[D]").view(np.int64)
            out[rows, 0] = ((days + 3) % 7 < 5) & ~np.isin(days, holidays)
        elif self.part == "year":
            assert learnt is not None
            out[rows, 0] = (_years(dates) - learnt.mean) / learnt.std
        elif self.part == "month":
            out[rows, dates.astype("datetime64[M]").view(np.int64) % 12] = 1
        elif self.part == "day":
            out[rows, (dates - dates.astype("datetime64[M]")).view(np.int64)] = 1
        else:
            out[rows, (days + 3) % 7 if self.part == "weekday" else hours % 24] = 1

    def write_row(
        self, learnt: Calendar | None, row: Row, out: np.ndarray, seen: UnseenCounter
    ) -> None:
        if (cell := row[self.column]) is None and self.missing == "zeros":
            return
        time = plain_cells.time(cell, learnt.date_format if learnt else None, self.timezone)
        if self.part == "working_day":
            out[0] = time.weekday() < 5 and time.isoformat()[:10] not in self.holidays
        elif self.part == "year":
            assert learnt is not None
            out[0] = (time.year - learnt.mean) / learnt.std
        elif self.part == "weekday":
            out[time.weekday()] = 1
        else:
            out[_PARTS[self.part].index(getattr(time, self.part, 0))] = 1
