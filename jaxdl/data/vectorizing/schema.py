"""Schema: which columns make which arrays of a MultiDataSet."""

import contextlib
import dataclasses
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxdl._util.text import did_you_mean, listing
from jaxdl.data.dataset import MultiDataSet
from jaxdl.data.spelling import MissingColumnsError, fold
from jaxdl.data.vectorizing.encoder import Encoder
from jaxdl.data.vectorizing.groups import Group, Learnt, columns_of, encoders_of, groups_of
from jaxdl.data.vectorizing.numeric import PassThrough
from jaxdl.data.vectorizing.tags import PADDING
from jaxdl.data.vectorizing.unseen import UnseenCounter
from jaxdl.data.vectorizing.windows import Window

if TYPE_CHECKING:
    from jaxdl.data.reading.chunks import Chunk

EVERY_OUTPUT = ""  # the key of weights that are given without a label's name
Arrays = dict[str, np.ndarray]
_THREADS = min(os.cpu_count() or 1, 4)  # Arrow and NumPy release the GIL


@dataclasses.dataclass(frozen=True)
class Schema:
    inputs: Mapping[str, Group]
    labels: Mapping[str, Group]
    weights: Mapping[str, Group]
    missing_labels: str

    @classmethod
    def of(cls, inputs: object, labels: object, weights: object, missing_labels: str) -> "Schema":
        if not isinstance(weights, Mapping):
            weights = {} if weights is None else {EVERY_OUTPUT: weights}
        schema = cls(
            groups_of(inputs, "inputs"),
            groups_of({} if labels is None else labels, "labels"),
            groups_of(weights, "weights"),
            missing_labels,
        )
        if not schema.inputs:
            raise ValueError("A Vectorizer needs at least one input.")
        if missing_labels not in ("error", "mask"):
            raise ValueError(f"missing_labels must be 'error' or 'mask', got {missing_labels!r}.")
        for name, group in schema.weights.items():
            if group.listed or group.window or not isinstance(group.encoders[0], PassThrough):
                raise TypeError("weights must be a column's name, or a dict of them by label.")
            if name != EVERY_OUTPUT and name not in schema.labels:
                raise ValueError(
                    f"There are weights for {name!r}, which is not one of the labels "
                    f"({listing(schema.labels)}).{did_you_mean(name, schema.labels)}"
                )
        schema._check_sequences()
        return schema

    def _check_sequences(self) -> None:
        for name, group in self.labels.items():
            if group.window or group.has_tags:
                raise TypeError(f"labels[{name!r}]: Tags and Window make inputs, not labels.")
        answers = set(map(fold, columns_of(encoders_of(list(self.labels.values())))))
        for name, window in self.windows.items():
            for column in columns_of(self.inputs[name].encoders):
                if fold(column) in answers and not window.lag:
                    raise ValueError(
                        f"The Window of {name!r} ends with the row itself, so it would hold the "
                        f"label {column!r}. To forecast that from its past, give it lag=1."
                    )

    @property
    def windows(self) -> dict[str, Window]:
        return {name: group.window for name, group in self.inputs.items() if group.window}

    def refuse_windows(self, what: str) -> None:
        if self.windows:
            raise ValueError(
                f"{what} takes rows one part at a time, but the Window of {listing(self.windows)} "
                "needs all rows of a series. Use Vectorizer.transform, on whole series."
            )

    def inputs_for(self, names: Sequence[str], any_key: bool) -> dict[str, Group]:
        """By a network's names. With `any_key`, a lone input serves whatever its name."""
        lone = any_key and len(self.inputs) == 1
        return dict(zip(names, self.inputs.values(), strict=True) if lone else self.inputs)

    def labels_for(self, names: Collection[str]) -> dict[str, Group]:
        """By a network's names. As in training, a lone label serves a lone output."""
        lone = len(self.labels) == len(names) == 1
        return dict(zip(names, self.labels.values(), strict=True) if lone else self.labels)

    def no_rows(self, learnt: Learnt) -> Arrays:
        """The inputs, for their shapes."""
        return self.inputs_only().encode(learnt, (), UnseenCounter()).features

    def inputs_only(self) -> "Schema":
        return dataclasses.replace(self, labels={}, weights={})

    @property
    def groups(self) -> list[Group]:
        return [*self.inputs.values(), *self.labels.values(), *self.weights.values()]

    @property
    def encoders(self) -> list[Encoder]:
        return encoders_of(self.groups)

    @property
    def columns(self) -> list[str]:
        series = (name for window in self.windows.values() for name in window.by)
        return list(dict.fromkeys([*columns_of(self.encoders), *series]))

    def row_bytes(self, learnt: Learnt) -> int:
        return 4 * sum(g.width(learnt) * (g.window.length if g.window else 1) for g in self.groups)

    @contextlib.contextmanager
    def explaining_absent_labels(self) -> Iterator[None]:
        try:
            yield
        except MissingColumnsError as error:
            if set(error.columns) & set(self.inputs_only().columns):
                raise
            raise ValueError(
                f"{error} Training and evaluating need the labels and weights. To encode rows "
                "that have none yet, pass labels=False to transform or stream."
            ) from None

    def encode(
        self, learnt: Learnt, chunks: Iterable["Chunk"], seen: UnseenCounter
    ) -> MultiDataSet:
        """Chunks are parsed while later ones are read, then written straight into the result."""
        encoders = self.encoders

        def parse(chunk: "Chunk") -> "Chunk":
            for encoder in encoders:
                encoder.read(learnt[encoder], chunk)
            return chunk

        def write(chunk: "Chunk", start: int) -> UnseenCounter:
            own = jax.tree.map(lambda array: array[start : start + len(chunk)], (out, used))
            return self._write(learnt, chunk, *own)

        with ThreadPoolExecutor(_THREADS, "jaxdl-encode") as pool:
            # Results come in order, so the error that is raised is that of the earliest chunk.
            parsed = list(pool.map(parse, chunks))
            edges = np.cumsum([0, *map(len, parsed)])
            places = {n: w.places(learnt[w.clock], parsed) for n, w in self.windows.items()}
            # The row to forecast is in no window, and so need not have what is to be forecast.
            used = {
                n: np.bincount(p.ravel() + 1, minlength=len(p) + 1)[1:] > 0
                for n, p in places.items()
            }
            out = self._zeros(learnt, edges[-1])
            for found in pool.map(write, parsed, edges):
                seen.merge(found)

        arrays, labels, weights, label_masks = out
        inputs, masks = self.finished(arrays, places)
        weights = {name: array[:, 0] for name, array in weights.items()}
        labels = {name: self.labels[name].shaped(a, is_input=False) for name, a in labels.items()}
        return MultiDataSet(
            inputs,
            labels or None,
            feature_masks=masks or None,
            label_masks=label_masks or None,
            weights=weights.get(EVERY_OUTPUT, weights or None),
        )

    def finished(self, arrays: Arrays, places: Arrays) -> tuple[Arrays, Arrays]:
        """The inputs and their masks, from what the groups wrote and each Window's `places`."""
        inputs, masks = {}, {}
        for name, group in self.inputs.items():
            array = group.shaped(arrays[name], is_input=True)
            if group.window:
                array, masks[name] = array[places[name]], places[name] >= 0
            elif group.has_tags:
                masks[name] = array != PADDING
            if name in masks:
                array[~masks[name]] = 0
            inputs[name] = array
        return inputs, masks

    def _zeros(self, learnt: Learnt, rows: int) -> list[Arrays]:
        """The inputs, the labels, the weights and the labels' masks."""
        masked = self.labels if self.missing_labels == "mask" else ()
        return [
            {name: group.zeros(rows, learnt) for name, group in groups.items()}
            for groups in (self.inputs, self.labels, self.weights)
        ] + [{name: np.zeros(rows, bool) for name in masked}]

    def _write(
        self, learnt: Learnt, chunk: "Chunk", out: list[Arrays], used: Arrays
    ) -> UnseenCounter:
        (inputs, labels, weights, masks), seen = out, UnseenCounter()
        for name, group in self.inputs.items():
            group.write(learnt, chunk, inputs[name], seen, used.get(name))
        for name, group in self.labels.items():
            group.write_labels(learnt, chunk, labels[name], seen, masks.get(name))
        for name, group in self.weights.items():
            group.write(learnt, chunk, weights[name], seen)
            negative = weights[name][:, 0] < 0
            chunk.refuse(group.encoders[0].column, negative, "but a weight cannot be negative.")
        chunk.forget()
        return seen
