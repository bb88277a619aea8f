"""Encoders of numbers."""

import dataclasses
import math
import numbers
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from jaxdl.data.vectorizing import plain_cells
from jaxdl.data.vectorizing.encoder import Encoder, LearntT, Row, TallyT, UnusualCellError
from jaxdl.data.vectorizing.moments import Moments
from jaxdl.data.vectorizing.unseen import UnseenCounter

Values = TypeVar("Values", np.ndarray, float)

if TYPE_CHECKING:
    from jaxdl.data.reading.chunks import Chunk


@dataclasses.dataclass(frozen=True)
class Standardization:
    mean: float
    std: float

    @classmethod
    def of(cls, moments: Moments) -> "Standardization":
        return cls(moments.mean, math.sqrt(moments.squares / moments.count) or 1.0)


@dataclasses.dataclass(frozen=True)
class Vector:
    size: int


@dataclasses.dataclass
class _Sizes:
    """Those of a column's vectors."""

    found: set[int] = dataclasses.field(default_factory=set)

    def merge(self, other: "_Sizes") -> None:
        self.found |= other.found


@dataclasses.dataclass(frozen=True)
class Numeric(Encoder[LearntT, TallyT]):
    missing: str | float = dataclasses.field(default="error", kw_only=True)

    def _check_missing(self, *choices: str) -> None:
        if isinstance(self.missing, numbers.Real) and math.isfinite(self.missing):
            object.__setattr__(self, "missing", float(self.missing))
        else:
            self._check_choice("missing", *choices, otherwise=" or a number")

    def read(self, learnt: LearntT | None, chunk: "Chunk") -> np.ndarray:
        return chunk.numbers(self.column)

    def _values(self, learnt: LearntT, chunk: "Chunk") -> np.ndarray:
        values = self.read(learnt, chunk)
        if self.missing == "error":
            mean = f", or Standardize({self.column!r}, missing='mean')" * (values.ndim == 1)
            chunk.refuse(
                self.column,
                _any_in_row(np.isnan(values)),
                f"which is no value. Say what stands in for it: {type(self).__name__}("
                f"{self.column!r}, missing=0){mean}.",
            )
        if isinstance(self.missing, str):
            return values
        return np.where(np.isnan(values), self.missing, values)

    def _value(self, cell: object) -> float:
        if not math.isnan(value := plain_cells.number(cell)):
            return value
        if self.missing == "error":
            raise UnusualCellError
        return value if isinstance(self.missing, str) else self.missing

    def absent(self, learnt: LearntT, chunk: "Chunk") -> np.ndarray:
        return _any_in_row(np.isnan(self.read(learnt, chunk))) & isinstance(self.missing, str)

    def decode(self, learnt: LearntT, values: np.ndarray) -> np.ndarray:
        """In the column's own units."""
        return values


def _any_in_row(flags: np.ndarray) -> np.ndarray:
    return flags if flags.ndim == 1 else flags.any(1)


@dataclasses.dataclass(frozen=True)
class PassThrough(Numeric[Vector | None, _Sizes]):
    """A number as it is, in float32; true and yes are 1. A bare column name means this too.

    A column of vectors of one size gives a feature for each entry. `missing` is "error", or the
    number that stands in for an absent one.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_missing("error")

    def new_tally(self) -> _Sizes:
        return _Sizes()

    def observe(self, tally: _Sizes, chunk: "Chunk") -> None:
        if chunk.holds_lists(self.column):
            tally.found |= {chunk.vectors(self.column)[0].shape[1]} - {0}
        else:
            super().observe(tally, chunk)

    def learn(self, tally: _Sizes) -> Vector | None:
        if len(tally.found) > 1:
            raise self._complain(
                f"its vectors have the sizes {sorted(tally.found)}. For lists of any length, use "
                "Tags."
            )
        return Vector(*tally.found) if tally.found else None

    def restore(self, facts: dict[str, int] | None) -> Vector | None:
        return Vector(int(facts["size"])) if facts else None

    def takes_lists(self, learnt: Vector | None) -> bool:
        return learnt is not None

    def read(self, learnt: Vector | None, chunk: "Chunk") -> np.ndarray:
        if learnt is None:
            return chunk.numbers(self.column)
        values, present = chunk.vectors(self.column)
        if values.shape[1] == learnt.size:
            return values
        chunk.refuse(self.column, present, f"but the fitted vectors have {learnt.size} entries.")
        return np.full((len(chunk), learnt.size), np.nan)

    def size(self, learnt: Vector | None) -> int:
        return learnt.size if learnt else 1

    def feature_names(self, learnt: Vector | None) -> list[str]:
        return [f"{self.column}[{i}]" for i in range(learnt.size)] if learnt else [self.column]

    def write(
        self, learnt: Vector | None, chunk: "Chunk", out: np.ndarray, seen: UnseenCounter
    ) -> None:
        out[:] = self._values(learnt, chunk).reshape(out.shape)

    def write_row(
        self, learnt: Vector | None, row: Row, out: np.ndarray, seen: UnseenCounter
    ) -> None:
        cell = row[self.column]
        if learnt is None:
            out[0] = self._value(cell)
        elif isinstance(cell, list | tuple | np.ndarray) and len(cell) == learnt.size:
            entries = cell.tolist() if isinstance(cell, np.ndarray) else cell
            if str in map(type, entries):
                raise UnusualCellError
            out[:] = list(map(self._value, entries))
        else:
            raise UnusualCellError


@dataclasses.dataclass(frozen=True)
class Standardize(Numeric[Standardization, Moments]):
    """`(x - mean) / std`, by the values that were present in fitting. A constant has std 1.

    `missing` says what an absent value becomes: "mean", which is 0 after scaling; "indicator",
    the same with a second feature that is 1 there; a number, which is scaled like the others; or
    "error".
    """

    missing: str | float = dataclasses.field(default="mean", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_missing("mean", "indicator", "error")

    def _curved(self, values: Values) -> Values:
        return values

    def new_tally(self) -> Moments:
        return Moments()

    def observe(self, tally: Moments, chunk: "Chunk") -> None:
        values = self.read(None, chunk)
        tally.add(self._curved(values[~np.isnan(values)]))

    def learn(self, tally: Moments) -> Standardization:
        if not tally.count:
            raise self._complain("the column has no values, so no mean. Leave it out.")
        return Standardization.of(tally)

    def restore(self, facts: dict[str, float]) -> Standardization:
        return Standardization(float(facts["mean"]), float(facts["std"]))

    def feature_names(self, learnt: Standardization) -> list[str]:
        return [self.column] + [f"{self.column} is missing"] * (self.missing == "indicator")

    def write(
        self, learnt: Standardization, chunk: "Chunk", out: np.ndarray, seen: UnseenCounter
    ) -> None:
        scaled = (self._curved(self._values(learnt, chunk)) - learnt.mean) / learnt.std
        too_far = abs(scaled) > plain_cells.LARGEST
        chunk.refuse(self.column, too_far, "which is too far from the mean for float32.")
        absent = np.isnan(scaled)
        out[:, 0] = np.where(absent, 0, scaled)
        if self.missing == "indicator":
            out[:, 1] = absent

    def write_row(
        self, learnt: Standardization, row: Row, out: np.ndarray, seen: UnseenCounter
    ) -> None:
        scaled = (self._curved(self._value(row[self.column])) - learnt.mean) / learnt.std
        if abs(scaled) > plain_cells.LARGEST:
            raise UnusualCellError
        out[0] = 0 if math.isnan(scaled) else scaled
        out[1:] = math.isnan(scaled)

    def decode(self, learnt: Standardization, values: np.ndarray) -> np.ndarray:
        return values * learnt.std + learnt.mean


@dataclasses.dataclass(frozen=True, kw_only=True)
class Log(Standardize):
    """`log(x + shift)`, for counts and amounts with a long tail. `Vectorizer.decode` undoes it.

    Attributes:
      missing: as for `Standardize`. With "mean" and "indicator", `standardize` must be True.
      standardize: scale the logarithms as `Standardize` does.
    """

    missing: str | float = "error"
    shift: float = 1.0
    standardize: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_choice("standardize", False, True)
        if not isinstance(self.shift, numbers.Real) or not math.isfinite(self.shift):
            raise self._complain(f"shift must be a number, got {self.shift!r}.")
        vars(self).update(shift=float(self.shift), standardize=bool(self.standardize))
        if self.missing in ("mean", "indicator") and not self.standardize:
            raise self._complain(f"missing={self.missing!r} needs standardize=True.")
        if isinstance(self.missing, float) and self.missing + self.shift <= 0:
            raise self._complain(f"missing={self.missing} has no logarithm with this shift.")

    def _curved(self, values: Values) -> Values:
        return np.log(values + self.shift)

    def read(self, learnt: Standardization | None, chunk: "Chunk") -> np.ndarray:
        values = chunk.numbers(self.column)
        chunk.refuse(
            self.column,
            values + self.shift <= 0,
            f"which has no logarithm with shift={self.shift}. Raise Log(..., shift=), or use "
            "Bucketize.",
        )
        return values

    def _value(self, cell: object) -> float:
        if (value := super()._value(cell)) + self.shift <= 0:
            raise UnusualCellError
        return value

    def learn(self, tally: Moments) -> Standardization:
        return super().learn(tally) if self.standardize else Standardization(0.0, 1.0)

    def feature_names(self, learnt: Standardization) -> list[str]:
        return [f"log {self.column}", *super().feature_names(learnt)[1:]]

    def decode(self, learnt: Standardization, values: np.ndarray) -> np.ndarray:
        return np.exp(super().decode(learnt, values)) - self.shift
