"""Reduces arrays to a few figures each, on the device."""

import collections
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from jaxdl._util.types import AxisName, PyTree
from jaxdl.stats import reductions
from jaxdl.stats.config import Measures, StatsConfig, as_config, measures_anything, measures_for
from jaxdl.stats.records import Summary
from jaxdl.stats.reductions import pooled
from jaxdl.stats.samples import Masks, Sample, arrays_by_path, samples_of

K = TypeVar("K", bound=Hashable)  # what names an array

_SATURATION_MARGIN = 0.01


@struct.dataclass
class StackedSummaries(Generic[K]):
    """The summaries of several arrays, with each figure stacked along a first axis.

    Arrays of about the same size are reduced together, since compiling and launching a dozen
    kernels for each would cost more than the arithmetic.
    """

    figures: dict[str, Any]
    members: tuple[tuple[K, tuple[int, ...], bool], ...] = struct.field(pytree_node=False)


def summarize(
    tree: PyTree,
    config: StatsConfig | None = None,
    *,
    kind: str = "parameters",
    mask: Masks = None,
    axis_name: AxisName = None,
) -> dict[str, Summary]:
    """A `Summary` of each array in any pytree, by path. It is pure, and can be jitted.

    Args:
      kind: which of the config's measures to take: "parameters", "gradients", "updates" or
        "activations".
      mask: False for padding; boolean, over the arrays' leading axes. One for all, or one by path.
      axis_name: pools the values of all devices along this axis.

    Example:
      >>> import jax.numpy as jnp
      >>> from jaxdl import stats
      >>> config = stats.StatsConfig(parameters=stats.Measures.only(mean=True, zeros=True))
      >>> summary = stats.summarize({"w": jnp.array([0.0, 1.0, 2.0, 5.0])}, config)["w"]
      >>> print(summary.mean, summary.zeros)
      2.0 0.25
    """
    measures = measures_for(as_config(config), kind)
    if not measures_anything(measures):
        return {}
    samples = samples_of(arrays_by_path(tree), measures, mask)
    found = unstack(reduce_samples(samples, axis_name))
    return {path: found[path] for path in samples}


def reduce_samples(samples: Mapping[K, Sample], axis_name: AxisName) -> list[StackedSummaries[K]]:
    groups: dict[tuple[Measures, np.dtype, int], dict[K, Sample]] = collections.defaultdict(dict)
    for key, sample in samples.items():
        groups[sample.measures, sample.values.dtype, _size_class(sample.values.size)][key] = sample
    return [
        StackedSummaries(
            _figures(list(group.values()), measures, axis_name),
            tuple((key, sample.shape, sample.sampled) for key, sample in group.items()),
        )
        for (measures, _, _), group in groups.items()
    ]


def unstack(stacks: Sequence[StackedSummaries[K]]) -> dict[K, Summary]:
    return {
        key: Summary(shape=shape, sampled=sampled, **{k: v[n] for k, v in stack.figures.items()})
        for stack in stacks
        for n, (key, shape, sampled) in enumerate(stack.members)
    }


def _size_class(size: int) -> int:
    """Small arrays share one class; the others are padded by less than their own size."""
    return max(size - 1, 4095).bit_length()


def _figures(
    samples: Sequence[Sample], measures: Measures, axis_name: AxisName
) -> dict[str, jax.Array]:
    x = reductions.stacked([sample.values for sample in samples])
    finite = jnp.isfinite(x)
    width = x.shape[1]
    terms = {"count": finite}
    if measures.zeros:
        terms["zeros"] = x == 0
    if measures.mean or measures.std:
        terms["rough"] = jnp.where(finite, x / width, 0)  # divided first, so it cannot overflow
    first = reductions.sums(terms, axis_name)
    count = first["count"]
    low, high = reductions.extremes(x, axis_name)

    # Exploding and vanishing values matter most, and their squares leave float32's range.
    # A power of two brings them back with no rounding.
    peak = jnp.maximum(-low, high)
    scale = jnp.where(peak > 2.0**40, 2.0**-80, jnp.where(peak < 2.0**-40, 2.0**80, 1.0))
    scale = scale.astype(x.dtype)
    scaled = x * scale[:, None]
    terms = {}
    if measures.mean or measures.std:
        centre = first["rough"] * scale * (width / count)
        terms["offset"] = jnp.where(finite, scaled - centre[:, None], 0)
    if measures.std:
        terms["square"] = jnp.square(terms["offset"])
    if measures.mean_magnitude:
        terms["magnitude"] = jnp.where(finite, abs(scaled), 0)
    if measures.units:
        # An exact 0 is left out: it comes from a ReLU or from dropout, not from a sigmoid.
        near_zero = (low >= 0)[:, None] & (x > 0) & (x < _SATURATION_MARGIN)
        terms["at_an_end"] = finite & (near_zero | (abs(x) > 1 - _SATURATION_MARGIN))
    means = reductions.means(terms, finite, axis_name)

    figures = {"count": count}
    if measures.non_finite:
        real = jnp.stack([sample.real for sample in samples], dtype="int32")
        unsampled = jnp.stack([sample.unsampled_non_finite for sample in samples], dtype="int32")
        figures["non_finite"] = pooled(lax.psum, real + unsampled, axis_name) - count
    if measures.zeros:
        figures["zeros"] = first["zeros"] / count
    if measures.mean:
        figures["mean"] = (centre + means["offset"]) / scale
    if measures.std:
        variance = means["square"] - jnp.square(means["offset"])
        figures["std"] = jnp.sqrt(jnp.maximum(variance, 0)) / scale
    if measures.mean_magnitude:
        figures["mean_magnitude"] = means["magnitude"] / scale
    if measures.histogram:
        numbers = _bin_numbers(scaled, low * scale, high * scale, measures.bins)
        counts = reductions.tally(jnp.where(finite, numbers, measures.bins), measures.bins)
        figures["histogram"] = pooled(lax.psum, counts, axis_name)
        figures["min"], figures["max"] = (jnp.where(count > 0, v, jnp.nan) for v in (low, high))
    if measures.units:
        figures["saturated"] = jnp.where(peak <= 1, means["at_an_end"], 0)
        figures["dead_units"] = jnp.where(count > 0, _dead_shares(x, samples, axis_name), jnp.nan)
    return figures


def _bin_numbers(x: jax.Array, low: jax.Array, high: jax.Array, bins: int) -> jax.Array:
    """By arithmetic, which is faster than the binary search in `jnp.histogram`."""
    span = (high - low)[:, None]
    position = jnp.where(span > 0, (x - low[:, None]) * bins / span, bins // 2)
    return jnp.clip(position.astype("int32"), 0, bins - 1)


def _dead_shares(x: jax.Array, samples: Sequence[Sample], axis_name: AxisName) -> jax.Array:
    """Read from the stacked `x`, since XLA would compute each sample again for a second reader."""
    nonzero = abs(x) > 0
    alive = [
        nonzero[n, : sample.values.size].reshape(sample.values.shape).any(0).astype("int32")
        for n, sample in enumerate(samples)
    ]
    alive = pooled(lax.pmax, alive, axis_name)
    return jnp.stack([(units == 0).mean(dtype="float32") for units in alive])
