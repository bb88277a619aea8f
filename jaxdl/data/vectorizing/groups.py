"""Group: the encoders behind one input, label or weight, side by side in one array."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdl.data.vectorizing.encoder import Encoder
from jaxdl.data.vectorizing.numeric import PassThrough
from jaxdl.data.vectorizing.unseen import UnseenCounter

if TYPE_CHECKING:
    from jaxdl.data.reading.chunks import Chunk

Learnt = Mapping[Encoder, Any]


@dataclasses.dataclass(frozen=True)
class Group:
    """`listed` is False for an encoder that was given alone, and not in a list."""

    encoders: tuple[Encoder, ...]
    listed: bool

    @classmethod
    def of(cls, spec: Any, what: str) -> "Group":
        listed = isinstance(spec, list | tuple)
        items = [PassThrough(i) if isinstance(i, str) else i for i in (spec if listed else [spec])]
        if not items or not all(isinstance(item, Encoder) for item in items):
            raise TypeError(
                f"{what} must be an encoder such as Index('user'), a column's name, or a list of "
                f"these; got {spec!r}."
            )
        if len({item.gives_ids for item in items}) > 1:
            ids = next(item for item in items if item.gives_ids)
            raise TypeError(
                f"{what} mixes the ids of {type(ids).__name__}({ids.column!r}) with floats, which "
                "cannot hold them. Give the ids an input of their own, or use OneHot."
            )
        return cls(tuple(items), listed)

    @property
    def gives_ids(self) -> bool:
        return self.encoders[0].gives_ids

    def size(self, learnt: Learnt) -> int:
        return sum(encoder.size(learnt[encoder]) for encoder in self.encoders)

    def width(self, learnt: Learnt) -> int:
        return len(self.encoders) if self.gives_ids else self.size(learnt)

    def zeros(self, rows: int, learnt: Learnt) -> np.ndarray:
        return np.zeros((rows, self.width(learnt)), np.int32 if self.gives_ids else np.float32)

    def write(self, learnt: Learnt, chunk: "Chunk", out: np.ndarray, seen: UnseenCounter) -> None:
        start = 0
        for number, encoder in enumerate(self.encoders):
            stop = start + encoder.size(learnt[encoder])
            if self.gives_ids:  # each column gets rows of its own in one table
                encoder.write(learnt[encoder], chunk, out[:, number : number + 1], seen)
                out[:, number] += start
            else:
                encoder.write(learnt[encoder], chunk, out[:, start:stop], seen)
            start = stop

    def write_labels(
        self, learnt: Learnt, chunk: "Chunk", out: np.ndarray, seen: UnseenCounter, mask: Any
    ) -> None:
        """A label is never made up: a row without one is marked in `mask`, or else refused."""
        absent = np.zeros(len(chunk), bool)
        for encoder in self.encoders:
            absent |= encoder.absent(chunk)
            if mask is None:
                advice = "Drop such rows, or use Vectorizer(..., missing_labels='mask')."
                chunk.refuse(encoder.column, absent, f"so the row has no label. {advice}")
        if not absent.any():
            self.write(learnt, chunk, out, seen)
        elif len(present := np.flatnonzero(~absent)):
            part = self.zeros(len(present), learnt)
            self.write(learnt, chunk.take(present), part, seen)
            out[present] = part
        if mask is not None:
            mask[:] = ~absent

    def shaped(self, array: np.ndarray, *, is_input: bool) -> np.ndarray:
        """A lone id or label is (rows,). Float inputs keep their axis, for Dense and Merge."""
        flat = not self.listed and array.shape[1] == 1 and (self.gives_ids or not is_input)
        return array[:, 0] if flat else array


def groups_of(specs: Any, what: str) -> dict[str, Group]:
    if not isinstance(specs, Mapping) or not all(isinstance(name, str) for name in specs):
        raise TypeError(
            f"{what} must be a dict from the network's names to encoders, such as "
            f"{{'name': OneHot('column')}}; got {specs!r}."
        )
    return {name: Group.of(spec, f"{what}[{name!r}]") for name, spec in specs.items()}


def encoders_of(groups: Sequence[Group]) -> list[Encoder]:
    return list(dict.fromkeys(encoder for group in groups for encoder in group.encoders))


def columns_of(encoders: Sequence[Encoder]) -> list[str]:
    return list(dict.fromkeys(encoder.column for encoder in encoders))
