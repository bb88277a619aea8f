"""Window: for each row, the rows that came before it."""

import dataclasses
import datetime as dt
import math
import numbers
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxdl.data.vectorizing.encoder import Encoder
from jaxdl.data.vectorizing.times import Calendar, Dated, DateTally

if TYPE_CHECKING:
    from jaxdl.data.reading.chunks import Chunk

LONGEST = 100_000
_SECONDS = {"s": 1, "min": 60, "h": 3_600, "d": 86_400, "w": 604_800}
_STEP = re.compile(r"([1-9][0-9]*) ?(s|min|h|d|w|mo)")
_MONDAY = np.datetime64("1969-12-29", "us")  # steps count from here, so that weeks are ISO 8601's


@dataclasses.dataclass(frozen=True)
class Window:
    """For each row, a sequence of the rows up to it: (rows, length, features), with a mask.

    The last place is the time `lag` steps before the row's own, and each place is one step after
    the one before. Where the row's group has no row at that time, the place is masked. The table
    may be in any order, and the result has the same rows in that order.

    Attributes:
      encoders: as for any input: an encoder, a column's name, or a list of these.
      time: the column of dates, times or numbers that orders the rows.
      step: the time between rows: text like "15min", "1h", "1d", "1w" or "1mo", or a timedelta;
        for a column of numbers, a number. With None each place is the next row, however far apart
        they are, and numbers and dates both serve.
      by: the column, or a list of them, whose values tell one series from another.
      lag: 0 ends with the row itself. To forecast a column from its own past, use 1 or more.
      timezone: as for `DatePart`. Times with a zone need it for steps of a day or more.
    """

    encoders: str | Encoder | Sequence[str | Encoder]
    length: int
    _: dataclasses.KW_ONLY
    time: str
    step: str | float | dt.timedelta | None
    by: str | Sequence[str] = ()
    lag: int = 0
    timezone: str | None = None

    def __post_init__(self) -> None:
        for name, least in (("length", 1), ("lag", 0)):
            value = getattr(self, name)
            if not isinstance(value, int | np.integer) or not least <= value <= LONGEST:
                raise ValueError(
                    f"Window: {name} must be an int from {least} to {LONGEST:,}, got {value!r}."
                )
            vars(self)[name] = int(value)
        by = tuple(self.by) if isinstance(self.by, list | tuple) else (self.by,)
        if not all(isinstance(name, str) and name for name in (self.time, *by)):
            raise TypeError(f"Window: time and by name columns, got {self.time!r} and {self.by!r}.")
        vars(self).update(by=by, step=_checked_step(self.step))
        self.clock  # noqa: B018 (checks the time zone)

    @property
    def clock(self) -> "Clock":
        assert not isinstance(self.step, dt.timedelta)
        return Clock(self.time, self.step, self.timezone)

    def places(self, calendar: Calendar | None, chunks: Sequence["Chunk"]) -> np.ndarray:
        """(rows, length): the number of the row at each place, or -1."""
        if not chunks:
            return np.zeros((0, self.length), np.int64)
        ticks = np.concatenate([self.clock.ticks(calendar, chunk) for chunk in chunks])
        series = _series(self.by, chunks)
        times, ranks = np.unique(ticks, return_inverse=True)
        keys = series * len(times) + ranks
        order = np.argsort(keys, kind="stable")
        keys, series, ticks = keys[order], series[order], ticks[order]
        if self.step is not None:
            self._refuse_repeats(order[1:][keys[1:] == keys[:-1]], chunks)
        # With a lag, rows of one time do not see each other, whatever their order in the table.
        own = np.searchsorted(keys, keys) if self.lag else np.arange(len(keys))
        found = np.empty((len(keys), self.length), np.int64)
        for place, back in enumerate(range(self.lag + self.length - 1, self.lag - 1, -1)):
            if self.step is None:
                rows = own - back
                real = (rows >= 0) & (series[np.maximum(rows, 0)] == series)
            else:
                wanted = series * len(times) + np.searchsorted(times, ticks - back)
                rows = np.searchsorted(keys, wanted)
                real = (ticks[rows] == ticks - back) & (series[rows] == series)
            found[order, place] = np.where(real, order[np.maximum(rows, 0)], -1)
        return found

    def _refuse_repeats(self, rows: np.ndarray, chunks: Sequence["Chunk"]) -> None:
        start = 0
        for chunk in chunks if len(rows) else ():
            chunk.refuse(
                self.time,
                np.isin(np.arange(start, start + len(chunk)), rows),
                f"which is within the same step of {self.step} as another row of its series. Tell "
                "the series apart with Window(..., by=), take a smaller step, or use step=None.",
            )
            start += len(chunk)


def _checked_step(step: object) -> str | float | None:
    if isinstance(step, dt.timedelta | np.timedelta64):
        step = f"{np.timedelta64(step) / np.timedelta64(1, 's'):.15g}s"
    if isinstance(step, numbers.Real) and 0 < float(step) < math.inf:
        return float(step)
    if step is None or (isinstance(step, str) and _STEP.fullmatch(step.lower())):
        return step and step.lower()
    raise ValueError(
        "Window: step must be like '30s', '15min', '1h', '1d', '1w' or '1mo', a positive number, "
        f"or None; got {step!r}."
    )


def _series(columns: Sequence[str], chunks: Sequence["Chunk"]) -> np.ndarray:
    """A number for each row, which is the same where these columns are."""
    import pyarrow as pa

    found = np.zeros(sum(map(len, chunks)), np.int64)
    for column in columns:
        parts = (chunk.categories(column) for chunk in chunks)
        coded = pa.concat_arrays([text.take(codes) for text, codes in parts]).dictionary_encode()
        pairs = found * len(coded.dictionary) + coded.indices.to_numpy()
        found = np.unique(pairs, return_inverse=True)[1]
    return found


@dataclasses.dataclass(frozen=True)
class Clock(Dated):
    """Reads a Window's times, and so learns the format of its dates. It fills no array."""

    step: str | float | None
    timezone: str | None

    def _counts(self, learnt: Calendar | None, chunk: "Chunk") -> bool:
        """Whether the column is to be read as numbers."""
        if self.step is None and learnt is None and not chunk.origin.table.date_format:
            return chunk.holds_numbers(self.column)
        return isinstance(self.step, float)

    def _step(self) -> tuple[int, str]:
        found = _STEP.fullmatch(self.step if isinstance(self.step, str) else "1s")
        assert found is not None
        return int(found[1]), found[2]

    @property
    def zone(self) -> str | None:
        """Short steps follow UTC, which neither skips nor repeats an hour."""
        count, unit = self._step()
        return self.timezone if unit == "mo" or count * _SECONDS[unit] >= 86_400 else "UTC"

    def observe(self, tally: DateTally, chunk: "Chunk") -> None:
        if self._counts(None, chunk):
            self.read(None, chunk)
        else:
            super().observe(tally, chunk)

    def read(self, learnt: Calendar | None, chunk: "Chunk") -> np.ndarray:
        if not self._counts(learnt, chunk):
            return super().read(learnt, chunk)
        if not chunk.holds_numbers(self.column):
            problem = "which is no number. For dates, give the Window a step like '1h' or '1d'."
            chunk.refuse(self.column, np.ones(len(chunk), bool), problem)
        return chunk.numbers(self.column)

    def ticks(self, learnt: Calendar | None, chunk: "Chunk") -> np.ndarray:
        """The number of the step that each row falls in. With no step, any order of the times."""
        times = self.read(learnt, chunk)
        chunk.refuse(self.column, np.isnan(times), "but a Window needs a time in every row.")
        if times.dtype.kind == "f":
            # A little more, or 0.3 / 0.1 would fall in step 2.
            return np.floor(times / self.step + 1e-6) if isinstance(self.step, float) else times
        if self.step is None:
            return times.view(np.int64)
        count, unit = self._step()
        if unit == "mo":
            return times.astype("datetime64[M]").view(np.int64) // count
        return (times - _MONDAY) // np.timedelta64(count * _SECONDS[unit], "s")
