"""Encoders of numbers and dates."""

import dataclasses
import datetime as dt
import math
import numbers
import zoneinfo
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdl._util.text import did_you_mean
from jaxdl.data.vectorizing.encoder import Encoder
from jaxdl.data.vectorizing.moments import Moments
from jaxdl.data.vectorizing.unseen import UnseenCounter

if TYPE_CHECKING:
    from jaxdl.data.reading.chunks import Chunk


@dataclasses.dataclass(frozen=True)
class Standardization:
    mean: float
    std: float


@dataclasses.dataclass(frozen=True)
class _Numeric(Encoder):
    missing: str | float = dataclasses.field(default="error", kw_only=True)

    def _check_missing(self, *choices: str) -> None:
        if isinstance(self.missing, numbers.Real) and math.isfinite(self.missing):
            object.__setattr__(self, "missing", float(self.missing))
        else:
            self._check_choice("missing", *choices, otherwise=" or a number")

    def read(self, chunk: "Chunk") -> np.ndarray:
        return chunk.numbers(self.column)

    def _values(self, chunk: "Chunk") -> np.ndarray:
        values = self.read(chunk)
        if self.missing == "error":
            chunk.refuse(
                self.column,
                np.isnan(values),
                f"which is no value. Say what stands in for it: {type(self).__name__}("
                f"{self.column!r}, missing=0), or Standardize({self.column!r}, missing='mean').",
            )
        if isinstance(self.missing, str):
            return values
        return np.where(np.isnan(values), self.missing, values)

    def absent(self, chunk: "Chunk") -> np.ndarray:
        return np.isnan(self.read(chunk)) & isinstance(self.missing, str)


@dataclasses.dataclass(frozen=True)
class PassThrough(_Numeric):
    """A number as it is, in float32; true and yes are 1. A bare column name means this too.

    `missing` is "error", or the number that stands in for an absent one.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_missing("error")

    def write(self, learnt: None, chunk: "Chunk", out: np.ndarray, seen: UnseenCounter) -> None:
        out[:, 0] = self._values(chunk)


@dataclasses.dataclass(frozen=True)
class Standardize(_Numeric):
    """`(x - mean) / std`, by the values that were present in fitting. A constant has std 1.

    `missing` says what an absent value becomes: "mean", which is 0 after scaling; "indicator",
    the same with a second feature that is 1 there; a number, which is scaled like the others; or
    "error".
    """

    missing: str | float = dataclasses.field(default="mean", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_missing("mean", "indicator", "error")

    def new_tally(self) -> Moments:
        return Moments()

    def observe(self, tally: Moments, chunk: "Chunk") -> None:
        values = self.read(chunk)
        tally.add(values[~np.isnan(values)])

    def learn(self, tally: Moments) -> Standardization:
        if not tally.count:
            raise self._complain("the column has no values, so no mean. Leave it out.")
        return Standardization(tally.mean, math.sqrt(tally.squares / tally.count) or 1.0)

    def feature_names(self, learnt: Standardization) -> list[str]:
        return [self.column] + [f"{self.column} is missing"] * (self.missing == "indicator")

    def write(
        self, learnt: Standardization, chunk: "Chunk", out: np.ndarray, seen: UnseenCounter
    ) -> None:
        scaled = (self._values(chunk) - learnt.mean) / learnt.std
        too_far = abs(scaled) > np.finfo(np.float32).max
        chunk.refuse(self.column, too_far, "which is too far from the mean for float32.")
        absent = np.isnan(scaled)
        out[:, 0] = np.where(absent, 0, scaled)
        if self.missing == "indicator":
            out[:, 1] = absent


_PARTS: dict[str, Sequence[Any]] = {
    "weekday": ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"),
    "hour": range(24),
    "month": range(1, 13),
    "working_day": ("true",),
}


@dataclasses.dataclass(frozen=True)
class DatePart(Encoder):
    """One part of a date or a time.

    Attributes:
      part: "weekday" (from Monday), "hour" or "month", each one-hot; or "working_day", which is 1
        from Monday to Friday except on `holidays`.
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
        try:
            if self.timezone is not None:
                zoneinfo.ZoneInfo(self.timezone)
        except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError, TypeError):
            near = did_you_mean(self.timezone, zoneinfo.available_timezones())
            raise self._complain(f"{self.timezone!r} is not a time zone's name.{near}") from None

    def read(self, chunk: "Chunk") -> np.ndarray:
        return chunk.times(self.column, self.timezone, None)[0]

    def absent(self, chunk: "Chunk") -> np.ndarray:
        return np.isnat(self.read(chunk))

    def feature_names(self, learnt: None) -> list[str]:
        return [f"{self.column} {self.part}={value}" for value in _PARTS[self.part]]

    def write(self, learnt: None, chunk: "Chunk", out: np.ndarray, seen: UnseenCounter) -> None:
        absent = self.absent(chunk)
        if self.missing == "error":
            advice = "which is no date. DatePart(..., missing='zeros') accepts that."
            chunk.refuse(self.column, absent, advice)
        rows = np.flatnonzero(~absent)
        hours = self.read(chunk).view(np.int64)[rows] // 3600
        days = hours // 24  # since 1 January 1970, which was a Thursday
        if self.part == "working_day":
            holidays = np.array(self.holidays, "datetime64[D]").view(np.int64)
            out[rows, 0] = ((days + 3) % 7 < 5) & ~np.isin(days, holidays)
        elif self.part == "month":
            out[rows, days.view("datetime64[D]").astype("datetime64[M]").view(np.int64) % 12] = 1
        else:
            out[rows, (days + 3) % 7 if self.part == "weekday" else hours % 24] = 1
