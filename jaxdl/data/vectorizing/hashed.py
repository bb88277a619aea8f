"""Encoders of ids that need no vocabulary."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from jaxdl.data.vectorizing import plain_cells
from jaxdl.data.vectorizing.categorical import Categorical
from jaxdl.data.vectorizing.encoder import Row
from jaxdl.data.vectorizing.unseen import UnseenCounter

if TYPE_CHECKING:
    import pyarrow as pa

    from jaxdl.data.reading.chunks import Chunk

_BETWEEN = "\x1f"


class _Hashed(Categorical[None, None]):
    buckets: int
    gives_ids: ClassVar[bool] = True

    def size(self, learnt: None) -> int:
        return self.buckets

    def write(self, learnt: None, chunk: "Chunk", out: np.ndarray, seen: UnseenCounter) -> None:
        from jaxdl.data.reading.hashing import fingerprints

        values, codes = self.read(learnt, chunk)
        out[:, 0] = (fingerprints(values) % self.buckets)[codes]

    def write_row(self, learnt: None, row: Row, out: np.ndarray, seen: UnseenCounter) -> None:
        from jaxdl.data.reading.hashing import fingerprint

        parts = (plain_cells.category(row[column], self.fold) for column in self.sources)
        out[0] = fingerprint(_BETWEEN.join(parts)) % self.buckets


@dataclasses.dataclass(frozen=True)
class Hash(_Hashed):
    """An int32 id below `buckets`, from the value's text alone: the same in every process.

    It needs no vocabulary and knows no unseen value, but values may share an id.
    """

    buckets: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_count("buckets")


@dataclasses.dataclass(frozen=True)
class Cross(_Hashed):
    """An int32 id below `buckets` for each combination of the columns' values, as from `Hash`."""

    column: str = dataclasses.field(init=False, repr=False)
    columns: Sequence[str]
    buckets: int

    def __post_init__(self) -> None:
        columns = tuple(self.columns) if isinstance(self.columns, list | tuple) else ()
        if len(set(columns)) < 2 or not all(isinstance(name, str) and name for name in columns):
            raise TypeError(
                "Cross takes the names of two or more columns, as in Cross(['site', 'hour'], "
                f"1000); got {self.columns!r}."
            )
        vars(self).update(columns=columns, column=" x ".join(columns))
        super().__post_init__()
        self._check_count("buckets")

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(self.columns)

    def read(self, learnt: None, chunk: "Chunk") -> tuple["pa.Array", np.ndarray]:
        import pyarrow as pa
        import pyarrow.compute as pc

        parts = (chunk.categories(column, bool(self.fold)) for column in self.columns)
        cells = [values.take(codes) for values, codes in parts]
        joined = pc.binary_join_element_wise(*cells, pa.scalar(_BETWEEN, pa.large_string()))
        return joined, np.arange(len(chunk))
