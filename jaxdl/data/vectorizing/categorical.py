"""Encoders of categories and ids."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from jaxdl._util.text import did_you_mean, listing
from jaxdl._util.types import JsonObject
from jaxdl._util.warning import warn
from jaxdl.data.spelling import category
from jaxdl.data.vectorizing import plain_cells
from jaxdl.data.vectorizing.encoder import Encoder, LearntT, Row, TallyT, UnusualCellError
from jaxdl.data.vectorizing.unseen import UnseenCounter
from jaxdl.data.vectorizing.vocabulary import Vocabulary, in_natural_order

if TYPE_CHECKING:
    import pyarrow as pa

    from jaxdl.data.reading.chunks import Chunk
    from jaxdl.data.reading.counting import Counts

MOST_COUNTED = 20_000_000  # distinct values in a column
MOST_ONE_HOT = 1_000
MOST_ONE_HOT_BY_CHOICE = 10_000
MOST_CLASSES = 100_000


@dataclasses.dataclass(frozen=True)
class Categorical(Encoder[LearntT, TallyT]):
    fold: bool | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_choice("fold", None, False, True)

    def read(self, learnt: LearntT | None, chunk: "Chunk") -> tuple["pa.Array", np.ndarray]:
        return chunk.categories(self.column, bool(self.fold))

    def absent(self, learnt: LearntT, chunk: "Chunk") -> np.ndarray:
        values, codes = self.read(learnt, chunk)
        return (values.to_numpy(zero_copy_only=False) == "")[codes]


@dataclasses.dataclass(frozen=True)
class Counted(Categorical[Vocabulary, "Counts"]):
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
        values, codes = self.read(None, chunk)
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

    def _warn_of_lookalikes(self, values: Sequence[str]) -> None:
        from jaxdl.data.reading.categories import lookalikes

        if self.fold is None and (found := lookalikes(values)):
            warn(
                f"Column {self.column!r} has {listing(map(repr, found), 4)} as separate values. "
                f"{type(self).__name__}({self.column!r}, fold=True) makes them one; fold=False "
                "keeps them apart without this warning."
            )

    def _added(self, old: Vocabulary, new: list[str]) -> tuple[str, ...]:
        """Of values that `old` lacks, the most frequent first, those to add, in order."""
        return in_natural_order(new)

    def extended(self, old: Vocabulary, tally: "Counts") -> Vocabulary:
        (values, counts), (min_count, max_size) = tally.merged(), self.selection()
        is_new = old.find(values) < 0
        room = None if max_size is None else max_size - len(old.values)
        new, rows = tally.most_frequent(min_count, room, among=is_new)
        wider = old.values + self._added(old, new)
        self.check_distinct(len(wider))
        if len(wider) > len(old.values):
            self._warn_of_lookalikes(wider)
        left_out = 1 - (rows + int(counts[~is_new].sum())) / max(tally.rows, 1)
        return dataclasses.replace(old, values=wider, left_out=max(old.left_out, left_out))

    def restore(self, facts: JsonObject) -> Vocabulary:
        return Vocabulary.restore(facts, self.column)

    def size(self, learnt: Vocabulary) -> int:
        return len(learnt.values)

    def sizes(self, learnt: Vocabulary) -> tuple[int, ...]:
        size = self.size(learnt)
        return (*(size - len(learnt.values) + count for count in learnt.earlier), size)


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

    def learn(self, tally: "Counts") -> Vocabulary:
        kept = self._most_frequent(tally)
        self._warn_of_lookalikes(kept.values)
        return kept

    def find(self, learnt: Vocabulary, chunk: "Chunk", seen: UnseenCounter) -> np.ndarray:
        values, codes = self.read(learnt, chunk)
        positions = learnt.find(values)[codes]
        unknown = positions < 0
        if self.unseen == "error" and not seen.only_counting:
            self._refuse_unseen(learnt, chunk, unknown)
        examples = (values[code].as_py() for code in np.unique(codes[unknown]))
        seen.add(self, len(codes), int(unknown.sum()), examples)
        return positions

    def _refuse_unseen(self, learnt: Vocabulary, chunk: "Chunk", unknown: np.ndarray) -> None:
        problem = "a value that was not seen in fitting. unseen='warn' accepts it."
        chunk.refuse(self.column, unknown, problem)

    def find_one(self, learnt: Vocabulary, value: str, seen: UnseenCounter) -> int:
        position = learnt.positions.get(value, -1)
        if position < 0 and self.unseen == "error":
            raise UnusualCellError
        if self.unseen == "warn":
            seen.add(self, 1, position < 0, [value] * (position < 0))
        return position


@dataclasses.dataclass(frozen=True, kw_only=True)
class Index(Pruned):
    """An int32 id for an Embedding: 1 for the most frequent value, and 0 for all unknown ones.

    The array is (rows,), and the Embedding needs `Vectorizer.size` rows.

    Attributes:
      min_count: rarer values count as unknown, which also gives row 0 something to learn from.
      max_size: keep at most this many values; the unknown row comes on top.
      unseen: "warn", "ignore" or "error", for values that are not in the vocabulary.
      fold: True reads "Paris", "PARIS" and "Paris." as "paris". False keeps them apart, and so does
        None, but with a warning in fitting.
    """

    gives_ids: ClassVar[bool] = True

    def check_distinct(self, count: int) -> None:
        if count > MOST_COUNTED:
            raise self._complain(_too_many_to_count(self.column))

    def _added(self, old: Vocabulary, new: list[str]) -> tuple[str, ...]:
        return tuple(new)

    def size(self, learnt: Vocabulary) -> int:
        return len(learnt.values) + 1

    def write(
        self, learnt: Vocabulary, chunk: "Chunk", out: np.ndarray, seen: UnseenCounter
    ) -> None:
        out[:, 0] = self.find(learnt, chunk, seen) + 1

    def write_row(self, learnt: Vocabulary, row: Row, out: np.ndarray, seen: UnseenCounter) -> None:
        out[0] = self.find_one(learnt, plain_cells.category(row[self.column], self.fold), seen) + 1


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
        kept = super().learn(tally)
        return Vocabulary(in_natural_order(kept.values), kept.left_out)

    def feature_names(self, learnt: Vocabulary) -> list[str]:
        return [f"{self.column}={value}" for value in learnt.values]

    def write(
        self, learnt: Vocabulary, chunk: "Chunk", out: np.ndarray, seen: UnseenCounter
    ) -> None:
        positions = self.find(learnt, chunk, seen)
        out[np.arange(len(out)), np.maximum(positions, 0)] = positions >= 0

    def write_row(self, learnt: Vocabulary, row: Row, out: np.ndarray, seen: UnseenCounter) -> None:
        position = self.find_one(learnt, plain_cells.category(row[self.column], self.fold), seen)
        out[position] = position >= 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classes(Counted):
    """A label's class as an int32 id from 0. `Vectorizer.decode` gives the names back.

    Attributes:
      names: the classes in the order of their ids. None: those seen in fitting, sorted.
      aliases: other spellings, each with the class that it means.
      fold: as for `Index`. It holds for `names` and `aliases` too.
    """

    names: Sequence[Any] | None = None
    aliases: Mapping[Any, Any] | Sequence[tuple[Any, Any]] = ()
    gives_ids: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        aliases = sorted(tuple(map(self._spelled, pair)) for pair in dict(self.aliases).items())
        object.__setattr__(self, "aliases", tuple(aliases))
        if self.names is not None:
            names = tuple(map(self._spelled, self.names))
            if isinstance(self.names, str) or len(set(names)) < max(len(names), 2):
                raise self._complain(f"names must list two or more classes, each once: {names}.")
            object.__setattr__(self, "names", names)

    def _spelled(self, name: object) -> str:
        if not self.fold:
            return category(name)
        import pyarrow as pa

        from jaxdl.data.reading.categories import folded

        return folded(pa.array([category(name)]))[0].as_py()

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
        if self.names is None:
            self._warn_of_lookalikes(in_natural_order(found))
        return Vocabulary(tuple(self.names or in_natural_order(found)))

    def _added(self, old: Vocabulary, new: list[str]) -> tuple[str, ...]:
        """Classes that were named are all there can be."""
        aliases = dict(self.aliases)
        found = {aliases.get(value, value) for value in new} - {"", *old.values}
        return () if self.names else in_natural_order(found)

    def absent(self, learnt: Vocabulary, chunk: "Chunk") -> np.ndarray:
        return super().absent(learnt, chunk) & ("" not in dict(self.aliases))

    def write(
        self, learnt: Vocabulary, chunk: "Chunk", out: np.ndarray, seen: UnseenCounter
    ) -> None:
        values, codes = self.read(learnt, chunk)
        distinct = learnt.find(values)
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
