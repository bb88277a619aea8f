"""Profile: what kind of values a column holds, and about how many."""

import contextlib
import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdl.data.reading import cells, dates
from jaxdl.data.reading.chunks import CellError, Chunk
from jaxdl.data.reading.hashing import fingerprints, mix
from jaxdl.data.reading.numbers import LIKE_A_DATE

# Only this many of the smallest hashes are kept. Their spacing gives the number of distinct values
# within about 2% (a "k minimum values" sketch).
_KEPT = 4_096
_NEARLY_NUMBER = r"^[^\w\s]{0,2} ?[0-9]([.,' ]?[0-9])*\.? ?[^\w\s]{0,2}$"
_PARTS = {"year": pc.year, "month": pc.month, "day": pc.day, "weekday": pc.day_of_week}
_PARTS["hour"] = pc.hour
_CODE = r"^\s*0[0-9]+\s*$"


@dataclasses.dataclass
class Profile:
    """What `Vectorizer.infer` needs to know. Profiles of parts of a column can be merged.

    Attributes:
      kind: "number", "date", "category", "vector", "tags" or "other"; "" while all is blank.
      filled, values: the rows that have a value, and those values, of which a list has several.
      whole: whether all numbers are.
      parts: by format and part, the values that its dates take. ISO 8601 is the format None.
      unfit: the formats that do not fit some chunk.
      doubt: why a column that looks like numbers or dates could not be read as such.
    """

    kind: str = ""
    rows: int = 0
    filled: int = 0
    values: int = 0
    whole: bool = True
    zoned: bool = False
    longest: int = 0
    parts: dict[tuple[str | None, str], set[int]] = dataclasses.field(default_factory=dict)
    unfit: frozenset[str | None] = frozenset()
    doubt: str = ""
    least: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.uint64))

    @property
    def distinct(self) -> int:
        if len(self.least) < _KEPT:
            return len(self.least)
        return min(round((_KEPT - 1) * 2.0**64 / float(self.least[-1])), self.values)

    @property
    def varying_parts(self) -> list[str]:
        seen: dict[str, set[int]] = {part: set() for part in _PARTS}
        for (date_format, part), values in self.parts.items():
            seen[part] |= set() if date_format in self.unfit else values
        if seen["day"] == {1}:  # months, whose first day may be any weekday
            del seen["weekday"]
        return [part for part, values in seen.items() if len(values) > 1]

    def merge(self, other: "Profile") -> None:
        kinds = {self.kind, other.kind} - {""}
        if len(kinds) > 1 or (kinds == {"vector"} and 0 != self.longest != other.longest != 0):
            kinds = {"tags" if kinds <= {"tags", "vector"} else "category"}
        self.kind = kinds.pop() if kinds else ""
        self.rows, self.filled = self.rows + other.rows, self.filled + other.filled
        self.values, self.longest = self.values + other.values, max(self.longest, other.longest)
        self.whole, self.zoned = self.whole and other.whole, self.zoned or other.zoned
        own, others = ({key[0] for key in each.parts} - {None} for each in (self, other))
        self.unfit |= other.unfit | (own ^ others if own and others else set())
        self.parts |= {n: self.parts.get(n, set()) | seen for n, seen in other.parts.items()}
        self.doubt = self.doubt or other.doubt
        self.least = np.union1d(self.least, other.least)[:_KEPT]

    def observe(self, chunk: Chunk, column: str) -> None:
        own, stored = Profile(rows=len(chunk)), chunk.columns[column].type
        text = chunk.plain(column)
        is_text, formats = cells.is_text(text), chunk.origin.table.date_format
        if text.null_count == len(text):
            return self.merge(own)
        if pa.types.is_dictionary(stored) or (is_text and _share(text, _CODE)):
            readers = [own._categories]
        elif chunk.holds_lists(column):
            readers = [own._vectors, own._tags, own._categories]
        elif isinstance(formats, dict) and column in formats:
            readers = [own._dates]
        elif cells.is_number(text):
            own._numbers(chunk, column)  # infinity is an error, and no reason to drop the column
            return self.merge(own)
        else:
            readers = [own._numbers, own._dates, own._categories]
        own.kind, errors = "other", {}
        for read in readers:
            try:
                read(chunk, column)
                break
            except CellError as error:
                errors[read] = str(error)
        if is_text and own.kind in ("category", "other"):
            for read, pattern in ((own._dates, LIKE_A_DATE), (own._numbers, _NEARLY_NUMBER)):
                if read in errors and not own.doubt and _share(text, pattern) > 0.9:
                    own.doubt = errors[read]
        self.merge(own)

    def _count(self, kind: str, prints: np.ndarray, filled: int) -> None:
        self.kind, self.filled, self.values = kind if filled else "", filled, len(prints)
        self.least = np.unique(prints)[:_KEPT]

    def _numbers(self, chunk: Chunk, column: str) -> None:
        values = chunk.numbers(column)
        values = values[~np.isnan(values)] + 0.0
        self.whole = bool((values == np.floor(values)).all())
        self._count("number", mix(values.view(np.uint64)), len(values))

    def _dates(self, chunk: Chunk, column: str) -> None:
        formats: list[str | None] = [None]
        zone, number = None, 0
        while number < len(formats):
            try:
                times, date_format = chunk.times(column, zone, formats[number])
            except CellError as error:
                if isinstance(error.reason, dates.AmbiguousError):  # left for fitting to decide
                    formats = [*error.reason.formats]
                elif error.reason and error.reason.problem == dates.NEEDS_ZONE:
                    zone, self.zoned = "UTC", True
                else:
                    raise
                continue
            moments, number = pa.array(times).drop_null(), number + 1
            for part, take in _PARTS.items():
                self.parts[date_format, part] = set(pc.unique(take(moments)).to_pylist())
        self._count("date", mix(times[~np.isnat(times)].view(np.uint64)), len(moments))

    def _categories(self, chunk: Chunk, column: str) -> None:
        values, codes = chunk.categories(column)
        codes = codes[cells.flags(pc.not_equal(values, ""))[codes]]
        self._count("category", fingerprints(values)[codes], len(codes))

    def _tags(self, chunk: Chunk, column: str) -> None:
        values, codes, rows = chunk.tags(column, None, False)
        self.longest = int(np.bincount(rows).max(initial=0))
        self._count("tags", fingerprints(values)[codes], len(np.unique(rows)))

    def _vectors(self, chunk: Chunk, column: str) -> None:
        values, present = chunk.vectors(column)
        with contextlib.suppress(CellError):  # in case a later chunk has another length
            if (values[present] == np.floor(values[present])).all():
                self._tags(chunk, column)
        self.kind, self.longest = "vector" if present.any() else "", values.shape[1]
        self.filled = int((~np.isnan(values).any(1) & present).sum())


def _share(text: pa.Array, pattern: str) -> float:
    """Of the cells that have a value."""
    filled = cells.without_blanks(text, ()).drop_null()
    return pc.match_substring_regex(filled, pattern).true_count / max(len(filled), 1)
