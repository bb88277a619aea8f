"""Counts the values that a vocabulary does not hold."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from jaxdl._util.text import listing
from jaxdl._util.warning import warn

_EXAMPLES = 5


class UnseenValuesWarning(UserWarning):
    """More rows have a value outside the vocabulary than did in fitting."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class UnseenValues:
    """Of `total` rows, `rows` have a value that is not in the vocabulary, such as `examples`."""

    rows: int = 0
    total: int = 0
    examples: tuple[str, ...] = ()

    @property
    def share(self) -> float:
        return self.rows / self.total if self.total else 0.0


class VocabularyEncoder(Protocol):
    @property
    def column(self) -> str: ...

    @property
    def unseen(self) -> str: ...


class UnseenCounter:
    """The unknown values of one pass over a table."""

    def __init__(self, *, only_counting: bool = False) -> None:
        self.only_counting = only_counting
        self._counts: dict[VocabularyEncoder, tuple[int, int, tuple[str, ...]]] = {}

    @property
    def found(self) -> dict[VocabularyEncoder, UnseenValues]:
        """For the encoders that met any."""
        return {
            encoder: UnseenValues(rows=rows, total=total, examples=examples)
            for encoder, (total, rows, examples) in self._counts.items()
            if rows
        }

    def add(
        self, encoder: VocabularyEncoder, total: int, rows: int, examples: Iterable[str]
    ) -> None:
        all_total, all_rows, kept = self._counts.get(encoder, (0, 0, ()))
        if rows:
            kept = (*dict.fromkeys([*kept, *itertools.islice(examples, _EXAMPLES)]),)[:_EXAMPLES]
        self._counts[encoder] = all_total + total, all_rows + rows, kept

    def merge(self, later: "UnseenCounter") -> None:
        for encoder, counts in later._counts.items():
            self.add(encoder, *counts)

    def warn(self, learnt: Mapping[Any, Any]) -> None:
        """Only of more unknown values than the share that fitting left out on purpose."""
        lines = [
            f"{encoder.column!r} in {found.rows:,} of {found.total:,} rows "
            f"({listing(map(repr, found.examples))})"
            for encoder, found in self.found.items()
            if encoder.unseen == "warn" and found.share > _allowed(learnt[encoder].left_out, found)
        ]
        if lines:
            message = (
                f"Values outside the vocabulary: {'; '.join(lines)}. Index gives them row 0, and "
                "OneHot all zeros. If that is expected, give the encoder unseen='ignore'."
            )
            warn(message, UnseenValuesWarning)


def _allowed(left_out: float, found: UnseenValues) -> float:
    """Three standard errors more, so that a sample of the fitted rows passes too."""
    return left_out + 3 * (left_out * (1 - left_out) / found.total) ** 0.5
