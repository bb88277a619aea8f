"""One step's figures: how they are taken on the device, sent, and made into a report."""

import dataclasses
import math
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.tree_util import PyTreeDef

from jaxdl._util import masking
from jaxdl._util.types import PyTree, Scalar
from jaxdl.stats.config import KINDS, Measures, StatsConfig, measures_anything, measures_for
from jaxdl.stats.records import Report, Summary
from jaxdl.stats.samples import Masks, Measurable, Sample, samples_of
from jaxdl.stats.summaries import StackedSummaries, reduce_samples, unstack

_IN_RATIO = ("parameters", "updates")


@struct.dataclass
class Measurement:
    """What leaves the device: arrays there, and Python's numbers once unpacked on the host.

    `figures` holds the report's dicts of scalars, by field.
    """

    step: Any
    loss: Any
    examples: Any
    stacks: list[StackedSummaries[tuple[str, str]]]
    figures: dict[str, dict[str, Any]]
    order: tuple[tuple[str, str], ...] = struct.field(pytree_node=False)
    learning_rate_groups: tuple[tuple[str, str], ...] = struct.field(pytree_node=False)


def reduce_arrays(
    config: StatsConfig,
    arrays: Mapping[str, Mapping[str, Measurable]],
    mask: Masks,
    axis_name: Hashable,
    search: jax.Array | None,
) -> tuple[list[StackedSummaries[tuple[str, str]]], tuple[tuple[str, str], ...]]:
    """The summaries of `arrays[kind][path]`, and their order. Only activations are pooled.

    `search` is as for `samples_of`.
    """
    own: dict[tuple[str, str], Sample] = {}
    pooled: dict[tuple[str, str], Sample] = {}
    for kind in KINDS:
        measures = _needed(config, kind, all(arrays[each] for each in _IN_RATIO))
        if not measures_anything(measures):
            continue
        if kind == "activations":
            samples = samples_of(arrays[kind], measures, mask, search=search)
            pooled = {(kind, path): sample for path, sample in samples.items()}
        else:
            samples = samples_of(arrays[kind], measures)
            own |= {(kind, path): sample for path, sample in samples.items()}
    return reduce_samples(own, None) + reduce_samples(pooled, axis_name), (*own, *pooled)


def _needed(config: StatsConfig, kind: str, has_ratios: bool) -> Measures:
    measures = measures_for(config, kind)
    for_ratios = config.update_ratios and has_ratios and kind in _IN_RATIO
    return dataclasses.replace(measures, mean_magnitude=measures.mean_magnitude or for_ratios)


def as_scalars(what: str, values: Mapping[str, Scalar]) -> dict[str, jax.Array]:
    for name, value in values.items():
        if not isinstance(name, str):
            raise TypeError(f"{what} must be named by strings, got {name!r}.")
        if not isinstance(value, jax.Array | np.ndarray | np.number | int | float):
            raise TypeError(f"{what}: {name!r} must be a number, got {value!r}.")
        if jnp.ndim(value):
            raise ValueError(f"{what}: {name!r} must be a scalar, got shape {jnp.shape(value)}.")
    return {name: masking.at_least_float32(value) for name, value in values.items()}


@dataclasses.dataclass(frozen=True)
class Packing:
    """Lays a pytree out as one vector for each dtype, since a callback pays for each operand."""

    structure: PyTreeDef
    places: tuple[tuple[str, int, tuple[int, ...]], ...]

    @classmethod
    def pack(cls, tree: PyTree) -> tuple["Packing", dict[str, jax.Array]]:
        leaves, structure = jax.tree.flatten(tree)
        parts: dict[str, list[jax.Array]] = {}
        places = []
        for leaf in leaves:
            same_dtype = parts.setdefault(leaf.dtype.name, [])
            places.append((leaf.dtype.name, sum(part.size for part in same_dtype), leaf.shape))
            same_dtype.append(leaf.ravel())
        vectors = {dtype: jnp.concatenate(each) for dtype, each in parts.items()}
        return cls(structure, tuple(places)), vectors

    def unpack(self, vectors: Mapping[str, np.ndarray]) -> PyTree:
        """The tree, with Python numbers and lists for its arrays."""
        leaves = [
            vectors[dtype][start : start + math.prod(shape)].reshape(shape).tolist()
            for dtype, start, shape in self.places
        ]
        return self.structure.unflatten(leaves)


def to_report(config: StatsConfig, measurement: Measurement, time: float) -> Report:
    """From an unpacked measurement. What the host measures is still to be added."""
    for stack in measurement.stacks:
        if "histogram" in stack.figures:
            stack.figures["histogram"] = [tuple(row) for row in stack.figures["histogram"]]
    found = unstack(measurement.stacks)
    fields: dict[str, Any] = {**measurement.figures, **{kind: {} for kind in KINDS}}
    for kind, path in measurement.order:
        fields[kind][path] = found[kind, path]
    if config.update_ratios:
        fields["update_ratios"] = {
            path: update.mean_magnitude / fields["parameters"][path].mean_magnitude
            for path, update in fields["updates"].items()
            if path in fields["parameters"] and fields["parameters"][path].mean_magnitude != 0
        }
    for kind in _IN_RATIO:
        fields[kind] = _as_asked(fields[kind], measures_for(config, kind))
    return Report(
        step=measurement.step,
        loss=measurement.loss,
        time=time,
        learning_rate_groups=dict(measurement.learning_rate_groups),
        **fields,
    )


def _as_asked(summaries: dict[str, Summary], measures: Measures) -> dict[str, Summary]:
    """Without what was computed for the update ratios alone."""
    if measures.mean_magnitude:
        return summaries
    if not measures_anything(measures):
        return {}
    return {path: dataclasses.replace(s, mean_magnitude=None) for path, s in summaries.items()}
