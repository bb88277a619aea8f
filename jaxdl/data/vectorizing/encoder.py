"""What every encoder can do."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import numpy as np

from jaxdl.data.vectorizing.unseen import UnseenCounter

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

    from jaxdl.data.reading.chunks import Chunk

Row = Mapping[str, object]  # cells by column
LearntT = TypeVar("LearntT")  # what an encoder keeps from fitting, such as a vocabulary
TallyT = TypeVar("TallyT")  # what it counts in fitting


class UnusualCellError(Exception):
    """`write_row` leaves this cell to `write`, which reads it or says what is wrong."""


@dataclasses.dataclass(frozen=True)
class Encoder(Generic[LearntT, TallyT]):
    """Describes how a column becomes numbers. What it learns is kept by the Vectorizer.

    Only the options of its subclasses are public. The methods are for the Vectorizer.
    """

    column: str
    gives_ids: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not isinstance(self.column, str) or not self.column.strip():
            raise TypeError(
                f"{type(self).__name__} takes the name of one column, got {self.column!r}. "
                "For several columns, use a list with an encoder for each."
            )

    @property
    def sources(self) -> tuple[str, ...]:
        """The columns that it reads."""
        return (self.column,)

    def new_tally(self) -> TallyT | None:
        """What `observe` fills. Its `merge` takes in another's rows, in any order."""
        return None

    def read(self, learnt: LearntT | None, chunk: "Chunk") -> object:
        """The cells, parsed. The chunk keeps them. In fitting, `learnt` is None."""
        raise NotImplementedError

    def observe(self, tally: TallyT, chunk: "Chunk") -> None:
        self.read(None, chunk)  # with nothing to learn, a bad cell should still show in fitting

    def learn(self, tally: TallyT) -> LearntT | None:
        return None

    def restore(self, facts: Any) -> LearntT | None:
        """What `learn` gave, from the JSON of its fields."""
        return None

    def takes_lists(self, learnt: LearntT) -> bool:
        """Whether one of its cells is a list."""
        return False

    def absent(self, learnt: LearntT, chunk: "Chunk") -> np.ndarray:
        """True for the rows that would have no label."""
        raise NotImplementedError

    def size(self, learnt: LearntT) -> int:
        """The number of ids, or of float columns."""
        return len(self.feature_names(learnt))

    def sizes(self, learnt: LearntT) -> tuple[int, ...]:
        """`size` before each `Vectorizer.extend` that added values anywhere, and now."""
        return (self.size(learnt),)

    def width(self, learnt: LearntT) -> int:
        """The columns of the array that it fills."""
        return 1 if self.gives_ids else self.size(learnt)

    def feature_names(self, learnt: LearntT) -> list[str]:
        return [self.column]

    def write(self, learnt: LearntT, chunk: "Chunk", out: np.ndarray, seen: UnseenCounter) -> None:
        """Fills `out`, which is (rows, width) and all zeros."""
        raise NotImplementedError

    def write_row(self, learnt: LearntT, row: Row, out: np.ndarray, seen: UnseenCounter) -> None:
        """As `write` for one row of Python's values, in microseconds. `out` is (width,)."""
        raise UnusualCellError

    def _complain(self, problem: str) -> ValueError:
        return ValueError(f"{type(self).__name__}({self.column!r}): {problem}")

    def _check_choice(self, option: str, *choices: object, otherwise: str = "") -> None:
        value = getattr(self, option)
        if value not in choices:
            allowed = ", ".join(map(repr, choices)) + otherwise
            raise self._complain(f"{option} must be one of {allowed}, got {value!r}.")

    def _check_count(self, option: str, most: int = 2**31 - 2, least: int = 1) -> None:
        value = getattr(self, option)
        if not isinstance(value, int | np.integer) or not least <= value <= most:
            raise self._complain(
                f"{option} must be an int from {least} to {most:,}, got {value!r}."
            )
        object.__setattr__(self, option, int(value))


def options_of(record: Any) -> dict[str, object]:
    """What its constructor takes."""
    return {f.name: getattr(record, f.name) for f in dataclasses.fields(record) if f.init}


def chosen_options(record: "DataclassInstance") -> dict[str, object]:
    """Those that differ from their defaults."""
    defaults = {field.name: field.default for field in dataclasses.fields(record)}
    return {name: value for name, value in options_of(record).items() if value != defaults[name]}
