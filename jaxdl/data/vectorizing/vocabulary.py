"""Vocabulary: the values that an encoder of categories has learnt."""

import dataclasses
import functools
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import TYPE_CHECKING

import numpy as np

from jaxdl._util.types import JsonObject
from jaxdl.data.vectorizing.encoder import options_of

if TYPE_CHECKING:
    import pyarrow as pa

    from jaxdl.data.reading.hashing import Lookup

_FLAGS = ({"true": "1", "false": "0"}, {"1": "true", "0": "false"})


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """The values that were kept, in order.

    Attributes:
      left_out: the share of the fitted rows that they miss.
      earlier: how many there were before each `Vectorizer.extend`.
      longest: for `Tags`, the most that a fitted row had.
    """

    values: tuple[str, ...] = dataclasses.field(repr=False)
    left_out: float = 0.0
    earlier: tuple[int, ...] = ()
    longest: int = 0

    @classmethod
    def restore(cls, facts: JsonObject, column: str) -> "Vocabulary":
        if not isinstance(facts["values"], list) or set(map(type, facts["values"])) != {str}:
            raise ValueError(f"the values of {column!r} are not a list of text")
        earlier, longest = tuple(map(int, facts.get("earlier", ()))), int(facts.get("longest", 0))
        return cls(tuple(facts["values"]), float(facts["left_out"]), earlier, longest)

    @functools.cached_property
    def synonyms(self) -> dict[str, int]:
        """A column of true and false also takes 1 and 0, and the other way round."""
        first = self.values[: (*self.earlier, len(self.values))[0]]
        for names in _FLAGS:
            if len(first) <= 3 and set(first) <= {*names, ""}:
                return {names[v]: i for i, v in enumerate(self.values) if v in names}
        return {}

    @functools.cached_property
    def positions(self) -> dict[str, int]:
        """For single values. `find` is for arrays."""
        return self.synonyms | dict(zip(self.values, range(len(self.values)), strict=True))

    @functools.cached_property
    def _lookup(self) -> "Lookup":
        from jaxdl.data.reading.hashing import Lookup

        return Lookup([*self.values, *self.synonyms])

    def find(self, values: "pa.Array") -> np.ndarray:
        """The position of each; -1 for unknown ones."""
        found = self._lookup.find(values)
        if self.synonyms:
            return np.array([*range(len(self.values)), *self.synonyms.values(), -1])[found]
        return found

    def __reduce__(self) -> tuple[object, ...]:
        return Vocabulary, tuple(options_of(self).values())  # without the caches


def in_natural_order(values: Iterable[str]) -> tuple[str, ...]:
    """Numbers by their size, then text."""

    def key(value: str) -> tuple[bool, Decimal, str]:
        is_number = re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", value)
        return not is_number, Decimal(value if is_number else 0), value

    return tuple(sorted(values, key=key))
