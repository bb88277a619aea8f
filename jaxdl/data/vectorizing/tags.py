"""Tags: a list of categories in each cell."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from jaxdl._util.warning import warn
from jaxdl.data.vectorizing import plain_cells
from jaxdl.data.vectorizing.categorical import Index
from jaxdl.data.vectorizing.encoder import Row, UnusualCellError
from jaxdl.data.vectorizing.unseen import UnseenCounter
from jaxdl.data.vectorizing.vocabulary import Vocabulary

if TYPE_CHECKING:
    import pyarrow as pa

    from jaxdl.data.reading.chunks import Chunk
    from jaxdl.data.reading.counting import Counts

MOST_TAGS = 1_000
MOST_TAGS_BY_CHOICE = 100_000
PADDING = -1  # marks padding, until `Schema.finished` turns it into a mask


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tags(Index):
    """A list of categories as int32 ids of shape (rows, length), with a mask over the padding.

    Feed it to an Embedding and then GlobalAvgPool. Ids and other options are as for `Index`.

    Attributes:
      sep: splits text such as "a|b". Without it a cell is a list, or text like "['a', 'b']".
      length: only a list's first so many count. None is the longest in fitting, and warns when it
        cuts one.
    """

    sep: str | None = None
    length: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.length is not None:
            self._check_count("length", MOST_TAGS_BY_CHOICE)
        if self.sep is not None and not (isinstance(self.sep, str) and self.sep):
            raise self._complain(f"sep must be text such as '|', got {self.sep!r}.")

    def _kept(
        self, learnt: Vocabulary | None, chunk: "Chunk"
    ) -> tuple["pa.Array", np.ndarray, np.ndarray, np.ndarray, bool]:
        """The values, and for each tag that counts its code, its row and its place there."""
        values, codes, rows = chunk.tags(self.column, self.sep, bool(self.fold))
        places = np.arange(len(rows)) - np.searchsorted(rows, rows)
        if learnt is None and self.length is None:
            too_long = np.bincount(rows, minlength=len(chunk)) > MOST_TAGS
            advice = "Choose how many count with Tags(..., length=)."
            chunk.refuse(self.column, too_long, f"which has over {MOST_TAGS:,} tags. {advice}")
        kept = places < (self.width(learnt) if learnt else self.length or MOST_TAGS)
        return values, codes[kept], rows[kept], places[kept], not kept.all()

    def read(self, learnt: Vocabulary | None, chunk: "Chunk") -> tuple["pa.Array", np.ndarray]:
        values, codes, *_ = self._kept(learnt, chunk)
        return values, codes

    def observe(self, tally: "Counts", chunk: "Chunk") -> None:
        super().observe(tally, chunk)
        tally.longest = max(tally.longest, int(self._kept(None, chunk)[3].max(initial=-1)) + 1)

    def learn(self, tally: "Counts") -> Vocabulary:
        if not tally.rows:
            raise self._complain("no row has a tag. Leave the column out.")
        return dataclasses.replace(super().learn(tally), longest=tally.longest)

    def takes_lists(self, learnt: Vocabulary) -> bool:
        return self.sep is None

    def width(self, learnt: Vocabulary) -> int:
        return self.length or learnt.longest

    def _refuse_unseen(self, learnt: Vocabulary, chunk: "Chunk", unknown: np.ndarray) -> None:
        rows = self._kept(learnt, chunk)[2][unknown]
        super()._refuse_unseen(learnt, chunk, np.bincount(rows, minlength=len(chunk)) > 0)

    def write(
        self, learnt: Vocabulary, chunk: "Chunk", out: np.ndarray, seen: UnseenCounter
    ) -> None:
        _, _, rows, places, is_cut = self._kept(learnt, chunk)
        if is_cut and self.length is None:
            warn(
                f"Lists in {self.column!r} are cut to the {learnt.longest} tags of the longest in "
                "fitting. Choose how many count with Tags(..., length=)."
            )
        out[:] = PADDING
        out[rows, places] = self.find(learnt, chunk, seen) + 1

    def write_row(self, learnt: Vocabulary, row: Row, out: np.ndarray, seen: UnseenCounter) -> None:
        cell = row[self.column]
        cell = cell.split(self.sep) if self.sep and isinstance(cell, str) else cell
        if not isinstance(cell, list | tuple) or len(cell) > len(out):
            raise UnusualCellError
        tags = [text for tag in cell if (text := plain_cells.category(tag, self.fold))]
        out[:] = PADDING
        out[: len(tags)] = [self.find_one(learnt, tag, seen) + 1 for tag in tags]
