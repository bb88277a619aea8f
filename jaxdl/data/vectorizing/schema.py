"""Schema: which columns make which arrays of a MultiDataSet."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxdl._util.text import did_you_mean, listing
from jaxdl.data.dataset import MultiDataSet
from jaxdl.data.spelling import MissingColumnsError
from jaxdl.data.vectorizing.encoder import Encoder
from jaxdl.data.vectorizing.groups import Group, Learnt, columns_of, encoders_of, groups_of
from jaxdl.data.vectorizing.numeric import PassThrough
from jaxdl.data.vectorizing.unseen import UnseenCounter

if TYPE_CHECKING:
    from jaxdl.data.reading.chunks import Chunk

EVERY_OUTPUT = ""  # the key of weights that are given without a label's name
_THREADS = min(os.cpu_count() or 1, 4)  # Arrow and NumPy release the GIL


@dataclasses.dataclass(frozen=True)
class Schema:
    inputs: Mapping[str, Group]
    labels: Mapping[str, Group]
    weights: Mapping[str, Group]
    missing_labels: str

    @classmethod
    def of(cls, inputs: Any, labels: Any, weights: Any, missing_labels: str) -> "Schema":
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
            if group.listed or not isinstance(group.encoders[0], PassThrough):
                raise TypeError("weights must be a column's name, or a dict of them by label.")
            if name != EVERY_OUTPUT and name not in schema.labels:
                raise ValueError(
                    f"There are weights for {name!r}, which is not one of the labels "
                    f"({listing(schema.labels)}).{did_you_mean(name, schema.labels)}"
                )
        return schema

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
        return columns_of(self.encoders)

    def row_bytes(self, learnt: Learnt) -> int:
        return 4 * sum(group.width(learnt) for group in self.groups)

    @contextlib.contextmanager
    def explaining_absent_labels(self) -> Iterator[None]:
        try:
            yield
        except MissingColumnsError as error:
            if set(error.columns) & set(self.inputs_only().columns):
                raise
            raise ValueError(
                f"{error} For rows that have no labels or weights yet, pass labels=False."
            ) from None

    def encode(
        self, learnt: Learnt, chunks: Iterable["Chunk"], seen: UnseenCounter
    ) -> MultiDataSet:
        """Chunks are parsed while later ones are read, then written straight into the result."""
        encoders = self.encoders

        def parse(chunk: "Chunk") -> "Chunk":
            for encoder in encoders:
                encoder.read(chunk)
            return chunk

        def write(parsed: "Future[Chunk]", start: int, stop: int) -> UnseenCounter:
            return self._write(learnt, parsed.result(), jax.tree.map(lambda a: a[start:stop], out))

        with ThreadPoolExecutor(_THREADS, "jaxdl-encode") as pool:
            parsing, edges = [], [0]
            for chunk in chunks:
                parsing.append(pool.submit(parse, chunk))
                edges.append(edges[-1] + len(chunk))
            out = self._zeros(learnt, edges[-1])
            # Results come in order, so the error that is raised is that of the earliest chunk.
            for found in pool.map(write, parsing, edges, edges[1:]):
                seen.merge(found)

        inputs, labels, weights, masks = out
        weights = {name: array[:, 0] for name, array in weights.items()}
        labels = {name: self.labels[name].shaped(a, is_input=False) for name, a in labels.items()}
        return MultiDataSet(
            {name: self.inputs[name].shaped(a, is_input=True) for name, a in inputs.items()},
            labels or None,
            label_masks=masks or None,
            weights=weights.get(EVERY_OUTPUT, weights or None),
        )

    def _zeros(self, learnt: Learnt, rows: int) -> list[dict[str, np.ndarray]]:
        """The inputs, the labels, the weights and the labels' masks."""
        masked = self.labels if self.missing_labels == "mask" else ()
        return [
            {name: group.zeros(rows, learnt) for name, group in groups.items()}
            for groups in (self.inputs, self.labels, self.weights)
        ] + [{name: np.zeros(rows, bool) for name in masked}]

    def _write(
        self, learnt: Learnt, chunk: "Chunk", out: list[dict[str, np.ndarray]]
    ) -> UnseenCounter:
        (inputs, labels, weights, masks), seen = out, UnseenCounter()
        for name, group in self.inputs.items():
            group.write(learnt, chunk, inputs[name], seen)
        for name, group in self.labels.items():
            group.write_labels(learnt, chunk, labels[name], seen, masks.get(name))
        for name, group in self.weights.items():
            group.write(learnt, chunk, weights[name], seen)
            negative = weights[name][:, 0] < 0
            chunk.refuse(group.encoders[0].column, negative, "but a weight cannot be negative.")
        chunk.forget()
        return seen
