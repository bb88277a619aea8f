"""Encoders of categories and ids."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from jaxdl._util.text import did_you_mean, listing
from jaxdl.data.spelling import category
from jaxdl.data.vectorizing.encoder import Encoder
from jaxdl.data.vectorizing.unseen import UnseenCounter

if TYPE_CHECKING:
    from jaxdl.data.reading.chunks import Chunk
    from jaxdl.data.reading.counting import Counts
    from jaxdl.data.reading.hashing import Lookup

MOST_COUNTED = 20_000_000  # distinct values in a column
MOST_ONE_HOT = 1_000
MOST_ONE_HOT_BY_CHOICE = 10_000
MOST_CLASSES = 100_000


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """The values that were kept, in order, and the share of the fitted rows that they miss."""

    values: tuple[str, ...] = dataclasses.field(repr=False)
    left_out: float = 0.0

    @functools.cached_property
    def lookup(self) -> "Lookup":
        from jaxdl.data.reading.hashing import Lookup

        return Lookup(self.values)

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary, (self.values, self.left_out)  # without the lookup


def _natural(value: str) -> tuple[bool, Decimal, str]:
    """Numbers by their size, then text."""
    is_number = re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", value)
    return not is_number, Decimal(value if is_number else 0), value


@dataclasses.dataclass(frozen=True)
class _Categorical(Encoder):
    def read(self, chunk: "Chunk") -> tuple[Any, np.ndarray]:
        return chunk.categories(self.column)

    def absent(self, chunk: "Chunk") -> np.ndarray:
        values, codes = self.read(chunk)
        return (values.to_numpy(zero_copy_only=False) == "")[codes]


@dataclasses.dataclass(frozen=True)
class Counted(_Categorical):
    """Learns its values from how often they come."""

    def selection(self) -> tuple[int, int | None]:
        """The fewest rows that a kept value has, and the most values that are kept."""
        return 1, None

    def check_distinct(self, count: int) -> None:
        """Refuses to keep this many values."""
        raise NotImplementedError

    def new_tally(self) -> "Counts":
        from jaxdl.data.reading.counting import Counts

        return Counts()

    def observe(self, tally: "Counts", chunk: "Chunk") -> None:
        values, codes = self.read(chunk)
        tally.add(values, np.bincount(codes, minlength=len(values)))
        if self.selection() == (1, None):
            self.check_distinct(tally.distinct)
        if tally.distinct > MOST_COUNTED:
            raise self._complain(_too_many_to_count(self.column))

    def _most_frequent(self, tally: "Counts") -> Vocabulary:
        kept, rows = tally.most_frequent(*self.selection())
        self.check_distinct(len(kept))
        if not kept:
            raise self._complain(f"no value comes min_count={self.selection()[0]} times. Lower it.")
        return Vocabulary(tuple(kept), (tally.rows - rows) / tally.rows)


def _too_many_to_count(column: str) -> str:
    return (
        f"the column has more than {MOST_COUNTED:,} values. Use Hash({column!r}, buckets), which "
        "needs no vocabulary."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pruned(Counted):
    min_count: int = 1
    max_size: int | None = None
    unseen: str = "warn"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_count("min_count")
        if self.max_size is not None:
            self._check_count(
                "max_size", MOST_COUNTED if self.gives_ids else MOST_ONE_HOT_BY_CHOICE
            )
        self._check_choice("unseen", "warn", "ignore", "error")
        if self.unseen == "error" and self.selection() != (1, None):
            raise self._complain(
                "unseen='error' would refuse the values that min_count and max_size leave out."
            )

    def selection(self) -> tuple[int, int | None]:
        return self.min_count, self.max_size

    def find(self, learnt: Vocabulary, chunk: "Chunk", seen: UnseenCounter) -> np.ndarray:
        values, codes = self.read(chunk)
        distinct = learnt.lookup.find(values)
        positions = distinct[codes]
        unknown = positions < 0
        if self.unseen == "error" and not seen.only_counting:
            problem = "a value that was not seen in fitting. unseen='warn' accepts it."
            chunk.refuse(self.column, unknown, problem)
        examples = (values[code].as_py() for code in np.flatnonzero(distinct < 0))
        seen.add(self, len(chunk), int(unknown.sum()), examples)
        return positions


@dataclasses.dataclass(frozen=True, kw_only=True)
class Index(Pruned):
    """An int32 id for an Embedding: 1 for the most frequent value, and 0 for all unknown ones.

    Attributes:
      min_count: rarer values count as unknown, which also gives row 0 something to learn from.
      max_size: keep at most this many values; the unknown row comes on top.
      unseen: "warn", "ignore" or "error", for values that are not in the vocabulary.
    """

    gives_ids: ClassVar[bool] = True

    def check_distinct(self, count: int) -> None:
        if count > MOST_COUNTED:
            raise self._complain(_too_many_to_count(self.column))

    def learn(self, tally: "Counts") -> Vocabulary:
        return self._most_frequent(tally)

    def size(self, learnt: Vocabulary) -> int:
        return len(learnt.values) + 1

    def write(
        self, learnt: Vocabulary, chunk: "Chunk", out: np.ndarray, seen: UnseenCounter
    ) -> None:
        out[:, 0] = self.find(learnt, chunk, seen) + 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class OneHot(Pruned):
    """A feature per value, in sorted order; an unknown value is all zeros. Options as for `Index`.

    More than 1,000 values are refused, unless `max_size` (at most 10,000) chooses among them.
    """

    def check_distinct(self, count: int) -> None:
        if count > (self.max_size or MOST_ONE_HOT):
            raise self._complain(
                f"the column has more than {MOST_ONE_HOT:,} values, and each would be a feature "
                f"of every row. Give Index({self.column!r}) or Hash({self.column!r}, buckets) an "
                "input of its own and feed that to an Embedding, or keep only the most frequent "
                "values with max_size=."
            )

    def learn(self, tally: "Counts") -> Vocabulary:
        kept = self._most_frequent(tally)
        return Vocabulary(tuple(sorted(kept.values, key=_natural)), kept.left_out)

    def feature_names(self, learnt: Vocabulary) -> list[str]:
        return [f"{self.column}={value}" for value in learnt.values]

    def size(self, learnt: Vocabulary) -> int:
        return len(learnt.values)

    def write(
        self, learnt: Vocabulary, chunk: "Chunk", out: np.ndarray, seen: UnseenCounter
    ) -> None:
        positions = self.find(learnt, chunk, seen)
        out[np.arange(len(out)), np.maximum(positions, 0)] = positions >= 0


@dataclasses.dataclass(frozen=True)
class Hash(_Categorical):
    """An int32 id below `buckets`, from the value's text alone: the same in every process.

    It needs no vocabulary and knows no unseen value, but values may share an id.
    """

    buckets: int
    gives_ids: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_count("buckets")

    def size(self, learnt: None) -> int:
        return self.buckets

    def write(self, learnt: None, chunk: "Chunk", out: np.ndarray, seen: UnseenCounter) -> None:
        from jaxdl.data.reading.hashing import fingerprints

        values, codes = self.read(chunk)
        out[:, 0] = (fingerprints(values) % self.buckets)[codes]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classes(Counted):
    """A label's class as an int32 id from 0. `Vectorizer.decode` gives the names back.

    Attributes:
      names: the classes in the order of their ids. None: those seen in fitting, sorted.
      aliases: other spellings, each with the class that it means.
    """

    names: Sequence[Any] | None = None
    aliases: Mapping[Any, Any] | Sequence[tuple[Any, Any]] = ()
    gives_ids: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        aliases = sorted((category(a), category(b)) for a, b in dict(self.aliases).items())
        object.__setattr__(self, "aliases", tuple(aliases))
        if self.names is not None:
            names = tuple(map(category, self.names))
            if isinstance(self.names, str) or len(set(names)) < max(len(names), 2):
                raise self._complain(f"names must list two or more classes, each once: {names}.")
            object.__setattr__(self, "names", names)

    def check_distinct(self, count: int) -> None:
        if count > MOST_CLASSES:
            raise self._complain(
                f"the column has more than {MOST_CLASSES:,} values. If it is a quantity, use its "
                "bare name or Standardize; if these are classes, use Index."
            )

    def learn(self, tally: "Counts") -> Vocabulary:
        aliases = dict(self.aliases)
        found = {aliases.get(value, value) for value in self._most_frequent(tally).values} - {""}
        if self.names is None and len(found) < 2:
            raise self._complain(
                f"there must be two or more classes, but the column has: {listing(found)}. "
                "Fit on more rows, or list them with names=."
            )
        return Vocabulary(tuple(self.names or sorted(found, key=_natural)))

    def absent(self, chunk: "Chunk") -> np.ndarray:
        return super().absent(chunk) & ("" not in dict(self.aliases))

    def size(self, learnt: Vocabulary) -> int:
        return len(learnt.values)

    def write(
        self, learnt: Vocabulary, chunk: "Chunk", out: np.ndarray, seen: UnseenCounter
    ) -> None:
        values, codes = self.read(chunk)
        distinct = learnt.lookup.find(values)
        for alias, name in dict(self.aliases).items():
            named = learnt.values.index(name) if name in learnt.values else -1
            distinct[values.to_numpy(zero_copy_only=False) == alias] = named
        ids = distinct[codes]
        if (unknown := ids < 0).any():
            near = did_you_mean(values[codes[unknown.argmax()]].as_py(), learnt.values)
            chunk.refuse(
                self.column,
                unknown,
                f"which is not one of the classes {listing(map(repr, learnt.values))}.{near} "
                "Classes(..., aliases={spelling: name}) accepts other spellings.",
            )
        out[:, 0] = ids
