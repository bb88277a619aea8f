"""What every encoder can do."""

import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from jaxdl.data.vectorizing.unseen import UnseenCounter

if TYPE_CHECKING:
    from jaxdl.data.reading.chunks import Chunk


@dataclasses.dataclass(frozen=True)
class Encoder:
    """Describes how one column becomes numbers. What it learns is kept by the Vectorizer.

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

    def new_tally(self) -> Any:
        return None

    def read(self, chunk: "Chunk") -> Any:
        """The column's cells, parsed. The chunk keeps them."""
        raise NotImplementedError

    def observe(self, tally: Any, chunk: "Chunk") -> None:
        self.read(chunk)  # with nothing to learn, a bad cell should still show in fitting

    def learn(self, tally: Any) -> Any:
        return None

    def absent(self, chunk: "Chunk") -> np.ndarray:
        """True for the rows that would have no label."""
        raise NotImplementedError

    def size(self, learnt: Any) -> int:
        """The number of ids, or of float columns."""
        return len(self.feature_names(learnt))

    def feature_names(self, learnt: Any) -> list[str]:
        return [self.column]

    def write(self, learnt: Any, chunk: "Chunk", out: np.ndarray, seen: UnseenCounter) -> None:
        """Fills `out`, which is (rows, features) and all zeros."""
        raise NotImplementedError

    def _complain(self, problem: str) -> ValueError:
        return ValueError(f"{type(self).__name__}({self.column!r}): {problem}")

    def _check_choice(self, option: str, *choices: str, otherwise: str = "") -> None:
        value = getattr(self, option)
        if value not in choices:
            allowed = ", ".join(map(repr, choices)) + otherwise
            raise self._complain(f"{option} must be one of {allowed}, got {value!r}.")

    def _check_count(self, option: str, most: int = 2**31 - 2) -> None:
        value = getattr(self, option)
        if not isinstance(value, int | np.integer) or not 1 <= value <= most:
            raise self._complain(f"{option} must be an int from 1 to {most:,}, got {value!r}.")
        object.__setattr__(self, option, int(value))
