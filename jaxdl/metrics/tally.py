"""The figures of one output, from its batches."""

import contextlib
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxdl.metrics.entries import Entries
from jaxdl.metrics.protocol import Figure, Summary


class Tally:
    """Summarises batches for several figures. Those that share a source share one summary.

    Summaries are kept in a dict, under the name of the first figure that reads each.

    Args:
      squashed: whether the network itself ends with a sigmoid or a softmax.
    """

    def __init__(self, figures: Mapping[str, Figure], *, squashed: bool = False) -> None:
        self.figures, self._squashed = figures, squashed
        readers = {figure.source: name for name, figure in reversed(list(figures.items()))}
        self._readers = {name: readers[figure.source] for name, figure in figures.items()}
        self._sources = {name: source for source, name in readers.items()}

    def summarize(self, entries: Entries) -> dict[str, Summary]:
        found, classified = {}, None
        for name, source in self._sources.items():
            with _blaming(name):
                if source.needs_task and classified is None:
                    classified = entries.classified(self._squashed)
                found[name] = source(classified if source.needs_task and classified else entries)
        return found

    def merge(self, first: dict[str, Summary], second: dict[str, Summary]) -> dict[str, Summary]:
        merged = {}
        for name, source in self._sources.items():
            with _blaming(name):
                merged[name] = (source.merge or added)(first[name], second[name])
        return merged

    def results(self, summaries: Mapping[str, Summary]) -> dict[str, Any]:
        found = {}
        for name, figure in self.figures.items():
            with _blaming(name), np.errstate(all="ignore"):
                value = figure.result(summaries[self._readers[name]])
            if isinstance(value, int | np.generic | np.ndarray | jax.Array) and not (
                np.ndim(value) or isinstance(value, jax.core.Tracer)
            ):
                value = float(np.asarray(value))
            if value is not None:
                found[name] = value
        return found


def added(first: Summary, second: Summary) -> Summary:
    """In float64, whatever a metric computed its summaries in."""
    wide = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), (first, second))
    return jax.tree.map(operator.add, *wide)


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error) in (ValueError, TypeError):
            raise type(error)(f"The metric {name!r}: {error}") from error
        is_traced = isinstance(error, jax.errors.JAXTypeError)
        error.add_note(
            f"In the metric {name!r}."
            + " train_metrics run inside the step, so write it with jax.numpy." * is_traced
        )
        raise
