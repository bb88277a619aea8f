"""Reduces arrays to a few figures each, on the device."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from jaxdl.stats.config import Measures, StatsConfig, as_config, measures_anything, measures_for
from jaxdl.stats.records import Summary
from jaxdl.stats.samples import Sample, arrays_by_path, samples_of

_SATURATION_MARGIN = 0.01


@struct.dataclass
class Stack:
    """The summaries of several arrays, with each figure stacked along a first axis.

    Arrays of about the same size are reduced together, since compiling and launching a dozen
    kernels for each would cost more than the arithmetic.
    """

    figures: dict[str, Any]
    members: tuple[tuple[Any, tuple[int, ...], bool], ...] = struct.field(pytree_node=False)


def summarize(
    tree: Any,
    config: StatsConfig | None = None,
    *,
    kind: str = "parameters",
    mask: Any = None,
    axis_name: Hashable | None = None,
) -> dict[str, Summary]:
    """A `Summary` of each array in any pytree, by path. It is pure, and can be jitted.

    Args:
      kind: which of the config's measures to take: "parameters", "gradients", "updates" or
        "activations".
      mask: False for padding; boolean, over the arrays' leading axes. One for all, or one by path.
      axis_name: pools the values of all devices along this axis.
    """
    measures = measures_for(as_config(config), kind)
    if not measures_anything(measures):
        return {}
    samples = samples_of(arrays_by_path(tree), measures, mask, count_whole=kind == "activations")
    found = unstack(reduce_samples(samples, axis_name))
    return {path: found[path] for path in samples}


def reduce_samples(samples: Mapping[Any, Sample], axis_name: Hashable | None) -> list[Stack]:
    groups = collections.defaultdict(dict)  # type: ignore[var-annotated]
    for key, sample in samples.items():
        groups[sample.measures, sample.values.dtype, _size_class(sample.values.size)][key] = sample
    return [
        Stack(
            _figures(list(group.values()), measures, _Pool(axis_name)),
            tuple((key, sample.shape, sample.sampled) for key, sample in group.items()),
        )
        for (measures, _, _), group in groups.items()
    ]


def unstack(stacks: Sequence[Stack]) -> dict[Any, Summary]:
    return {
        key: Summary(shape, sampled, **{name: rows[n] for name, rows in stack.figures.items()})
        for stack in stacks
        for n, (key, shape, sampled) in enumerate(stack.members)
    }


def _size_class(size: int) -> int:
    """Small arrays share one class; the others are padded by less than their own size."""
    return max(size - 1, 4095).bit_length()


@dataclasses.dataclass(frozen=True)
class _Pool:
    """Combines a figure over the devices of an axis, if there is one."""

    axis_name: Hashable | None

    def __call__(self, collective: Callable[..., Any], value: Any) -> Any:
        return value if self.axis_name is None else collective(value, self.axis_name)


def _figures(samples: Sequence[Sample], measures: Measures, pool: _Pool) -> dict[str, Any]:
    width = max(1, *(sample.values.size for sample in samples))
    x = jnp.stack(
        [
            jnp.pad(s.values.ravel(), (0, width - s.values.size), constant_values=jnp.nan)
            for s in samples
        ]
    )
    finite = jnp.isfinite(x)
    own_count = finite.sum(1, dtype="int32")
    count = pool(lax.psum, own_count)

    def mean(values: jax.Array) -> jax.Array:
        return pool(lax.psum, jnp.where(finite, values, 0).sum(1, dtype=x.dtype)) / count

    figures = {"count": count}
    if measures.non_finite:
        bad = [
            sample.real - own_count[n]
            if sample.whole_non_finite is None
            else sample.whole_non_finite
            for n, sample in enumerate(samples)
        ]
        figures["non_finite"] = pool(lax.psum, jnp.stack(bad))
    if measures.zeros:
        figures["zeros"] = mean(x == 0)

    low = pool(lax.pmin, jnp.where(finite, x, jnp.inf).min(1))
    high = pool(lax.pmax, jnp.where(finite, x, -jnp.inf).max(1))
    # Exploding and vanishing values matter most, and their squares leave float32's range.
    # A power of two brings them back with no rounding.
    peak = jnp.maximum(-low, high)
    scale = jnp.where(peak > 2.0**40, 2.0**-80, jnp.where(peak < 2.0**-40, 2.0**80, 1.0))
    scale = scale.astype(x.dtype)
    scaled = x * scale[:, None]
    if measures.mean or measures.std:
        centre = mean(scaled)
    if measures.mean:
        figures["mean"] = centre / scale
    if measures.std:
        figures["std"] = jnp.sqrt(mean(jnp.square(scaled - centre[:, None]))) / scale
    if measures.mean_magnitude:
        figures["mean_magnitude"] = mean(abs(scaled)) / scale
    if measures.histogram:
        counts = _bin_counts(scaled, finite, low * scale, high * scale, measures.bins)
        figures["histogram"] = pool(lax.psum, counts)
        figures["min"], figures["max"] = (jnp.where(count > 0, v, jnp.nan) for v in (low, high))
    if measures.units:
        # An exact 0 is left out: it comes from a ReLU or from dropout, not from a sigmoid.
        near_zero = (low >= 0)[:, None] & (x > 0) & (x < _SATURATION_MARGIN)
        at_an_end = near_zero | (abs(x) > 1 - _SATURATION_MARGIN)
        figures["saturated"] = jnp.where(peak <= 1, mean(at_an_end), 0)
        dead = jnp.stack([_dead_share(sample, pool) for sample in samples])
        figures["dead_units"] = jnp.where(count > 0, dead, jnp.nan)
    return figures


def _bin_counts(
    x: jax.Array, finite: jax.Array, low: jax.Array, high: jax.Array, bins: int
) -> jax.Array:
    """A scatter-add of bin numbers, which avoids the search that `jnp.histogram` makes."""
    span = (high - low)[:, None]
    position = jnp.where(span > 0, (x - low[:, None]) * bins / span, bins // 2)
    index = jnp.where(finite, jnp.clip(position.astype("int32"), 0, bins - 1), bins)
    index += (bins + 1) * jnp.arange(len(x), dtype="int32")[:, None]
    counts = jnp.zeros(len(x) * (bins + 1), "int32")
    counts = counts.at[index.ravel()].add(1, mode="promise_in_bounds", wrap_negative_indices=False)
    return counts.reshape(len(x), bins + 1)[:, :bins]


def _dead_share(sample: Sample, pool: _Pool) -> jax.Array:
    alive = (abs(sample.values) > 0).any(0).astype("int32")
    return (pool(lax.pmax, alive) == 0).mean(dtype="float32")
