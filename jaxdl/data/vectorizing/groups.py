"""Group: the encoders behind one input, label or weight, side by side in one array."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdl.data.vectorizing.categorical import Classes
from jaxdl.data.vectorizing.encoder import Encoder, Row
from jaxdl.data.vectorizing.numeric import Numeric, PassThrough
from jaxdl.data.vectorizing.tags import Tags
from jaxdl.data.vectorizing.unseen import UnseenCounter
from jaxdl.data.vectorizing.windows import Window

if TYPE_CHECKING:
    from jaxdl.data.reading.chunks import Chunk

Learnt = Mapping[Encoder, Any]


@dataclasses.dataclass(frozen=True)
class Group:
    """`listed` is False for an encoder that was given alone, and not in a list."""

    encoders: tuple[Encoder, ...]
    listed: bool
    window: Window | None = None

    @classmethod
    def of(cls, spec: Any, what: str) -> "Group":
        window, spec = (spec, spec.encoders) if isinstance(spec, Window) else (None, spec)
        listed = isinstance(spec, list | tuple)
        items = [PassThrough(i) if isinstance(i, str) else i for i in (spec if listed else [spec])]
        if not items or not all(isinstance(item, Encoder) for item in items):
            raise TypeError(
                f"{what} must be an encoder such as Index('user'), a column's name, a list of "
                f"these, or one Window of them; got {spec!r}."
            )
        if (len(items) > 1 or window) and any(isinstance(item, Tags) for item in items):
            raise TypeError(f"{what}: Tags has a mask of its own, so give it an input of its own.")
        if len({item.gives_ids for item in items}) > 1:
            ids = next(item for item in items if item.gives_ids)
            raise TypeError(
                f"{what} mixes the ids of {type(ids).__name__}({ids.column!r}) with floats, which "
                "cannot hold them. Give the ids an input of their own, or use OneHot."
            )
        plain = tuple(items) if listed else items[0]
        return cls(tuple(items), listed, window and dataclasses.replace(window, encoders=plain))

    @property
    def gives_ids(self) -> bool:
        return self.encoders[0].gives_ids

    @property
    def has_tags(self) -> bool:
        return isinstance(self.encoders[0], Tags)

    @property
    def classes(self) -> Classes | None:
        """Its encoder, if that is a lone `Classes`."""
        first = self.encoders[0]
        return first if isinstance(first, Classes) and not self.listed else None

    def size(self, learnt: Learnt) -> int:
        return sum(encoder.size(learnt[encoder]) for encoder in self.encoders)

    def width(self, learnt: Learnt) -> int:
        return sum(encoder.width(learnt[encoder]) for encoder in self.encoders)

    def zeros(self, rows: int, learnt: Learnt) -> np.ndarray:
        return np.zeros((rows, self.width(learnt)), np.int32 if self.gives_ids else np.float32)

    def places(self, learnt: Learnt) -> np.ndarray | None:
        """Where each id or feature goes, if not encoder after encoder.

        What `Vectorizer.extend` adds comes after all that was there before.
        """
        if len(self.encoders) == 1 or not any(
            getattr(learnt[encoder], "earlier", ()) for encoder in self.encoders
        ):
            return None
        return _places(tuple(encoder.sizes(learnt[encoder]) for encoder in self.encoders))

    def feature_names(self, learnt: Learnt) -> list[str]:
        names = [text for e in self.encoders for text in e.feature_names(learnt[e])]
        places = None if self.gives_ids else self.places(learnt)
        return names if places is None else [names[i] for i in np.argsort(places)]

    def _parts(
        self, learnt: Learnt, out: np.ndarray
    ) -> Iterator[tuple[Encoder, object, np.ndarray]]:
        """Each encoder with its columns of `out`, which it fills before the next is asked for."""
        start = first_id = 0
        for encoder in self.encoders:
            own = learnt[encoder]
            part = out[:, start : (start := start + encoder.width(own))]
            yield encoder, own, part
            if encoder.gives_ids:  # each column gets rows of its own in one table
                part += first_id
                first_id += encoder.size(own)
        if (places := self.places(learnt)) is not None and self.gives_ids:
            out[:] = places[out]
        elif places is not None:
            out[:, places] = out.copy()

    def write(
        self,
        learnt: Learnt,
        chunk: "Chunk",
        out: np.ndarray,
        seen: UnseenCounter,
        wanted: np.ndarray | None = None,
    ) -> None:
        """Rows that are not `wanted` stay zeros, whatever they hold."""
        if wanted is None or wanted.all():
            for encoder, own, part in self._parts(learnt, out):
                encoder.write(own, chunk, part, seen)
        elif len(rows := np.flatnonzero(wanted)):
            some = self.zeros(len(rows), learnt)
            self.write(learnt, chunk.take(rows), some, seen)
            out[rows] = some

    def encode_rows(self, learnt: Learnt, rows: Sequence[Row], seen: UnseenCounter) -> np.ndarray:
        out = self.zeros(len(rows), learnt)
        for encoder, own, part in self._parts(learnt, out):
            for number, row in enumerate(rows):
                encoder.write_row(own, row, part[number], seen)
        return out

    def write_labels(
        self,
        learnt: Learnt,
        chunk: "Chunk",
        out: np.ndarray,
        seen: UnseenCounter,
        mask: np.ndarray | None,
    ) -> None:
        """A label is never made up: a row without one is marked in `mask`, or else refused."""
        absent = np.zeros(len(chunk), bool)
        for encoder in self.encoders:
            absent |= encoder.absent(learnt[encoder], chunk)
            if mask is None:
                advice = "Drop such rows, or use Vectorizer(..., missing_labels='mask')."
                chunk.refuse(encoder.sources[0], absent, f"so the row has no label. {advice}")
        self.write(learnt, chunk, out, seen, ~absent)
        if mask is not None:
            mask[:] = ~absent

    def shaped(self, array: np.ndarray, *, is_input: bool) -> np.ndarray:
        """A lone id or label is (rows,). Float inputs keep their axis, for Dense and Merge."""
        lone = not self.listed and array.shape[1] == 1 and not self.has_tags
        return array[:, 0] if lone and (self.gives_ids or not is_input) else array

    @property
    def is_rescaled(self) -> bool:
        """Whether it holds quantities, of which `decode` changes some."""
        are_numbers = all(
            isinstance(e, Numeric) and e.missing != "indicator" for e in self.encoders
        )
        return are_numbers and not all(isinstance(e, PassThrough) for e in self.encoders)

    def decode(self, learnt: Learnt, values: np.ndarray) -> np.ndarray:
        """Quantities of shape (..., width), or (rows,) if that is 1, in their columns' units."""
        decoded = np.array(values, np.float64)
        for encoder, own, part in self._parts(learnt, decoded.reshape(-1, self.width(learnt))):
            assert isinstance(encoder, Numeric)
            part[:] = encoder.decode(own, part)
        return decoded


@functools.lru_cache(maxsize=16)
def _places(sizes: tuple[tuple[int, ...], ...]) -> np.ndarray:
    """From each encoder's size in each generation. One that cannot grow gives one size."""
    generation = [np.repeat(np.arange(len(own)), np.diff(own, prepend=0)) for own in sizes]
    return np.argsort(np.argsort(np.concatenate(generation), kind="stable")).astype(np.int32)


def groups_of(specs: object, what: str) -> dict[str, Group]:
    if not isinstance(specs, Mapping) or not all(isinstance(name, str) for name in specs):
        raise TypeError(
            f"{what} must be a dict from the network's names to encoders, such as "
            f"{{'name': OneHot('column')}}; got {specs!r}."
        )
    return {name: Group.of(spec, f"{what}[{name!r}]") for name, spec in specs.items()}


def encoders_of(groups: Sequence[Group]) -> list[Encoder]:
    own = (encoder for group in groups for encoder in group.encoders)
    return list(dict.fromkeys([*own, *(group.window.clock for group in groups if group.window)]))


def columns_of(encoders: Iterable[Encoder]) -> list[str]:
    return list(dict.fromkeys(column for encoder in encoders for column in encoder.sources))
