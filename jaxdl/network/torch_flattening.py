"""Finds the weights whose order depends on how an image is flattened.

PyTorch lays an image out as (channels, places), and jaxdl as (places, channels). That shows
wherever an image becomes a vector or a vector an image, and reaches every weight that has an axis
along that vector. "Image" here is whatever a convolution takes, in one to three dimensions.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxdl import layers as L
from jaxdl.layers.base import BuiltIn
from jaxdl.layers.convolution import CONVOLUTIONS
from jaxdl.layers.pooling import POOLS
from jaxdl.network.executor import Value
from jaxdl.network.plan import Plan, Step

_RESIZING = (*POOLS, L.Upsampling2D, L.ZeroPadding2D, L.Cropping2D)
# Reordering their input's features, and their own vectors, reorders their output's likewise.
_FEATURE_WISE = (
    *(L.BatchNorm, L.LayerNorm, L.RMSNorm, L.PReLU, L.L2Normalize, L.Dropout),
    *(L.Scale, L.Shift, L.ElementWise, L.Stack, L.Unstack),
)
_NEEDS_SAMPLE = "Pass sample inputs in place of True, as in reorder_flattened=x"
_BY_HAND = "Reorder the weights yourself, and pass reorder_flattened=False"


class Span(NamedTuple):
    """Where an image lies in a vector: all of it but `before` and `after` other features."""

    channels: int
    before: int = 0
    after: int = 0


class Move(NamedTuple):
    """The weight at `path` has that vector along its `axis`."""

    path: str
    axis: int
    span: Span

    def applied(self, value: np.ndarray) -> np.ndarray:
        order = np.arange(value.shape[self.axis])
        image = order[self.span.before : len(order) - self.span.after]
        image[:] = image.reshape(self.span.channels, -1).T.flatten()
        return value.take(order, self.axis)


@dataclasses.dataclass
class Reordering:
    """What the `Flatten` or `Reshape` at `path` calls for.

    Attributes:
      obstacles: why `moves` are not all, each with its fix.
      certain: False if it flattens an input of the network, which may be no image.
    """

    path: str
    certain: bool = True
    moves: set[Move] = dataclasses.field(default_factory=set)
    obstacles: list[str] = dataclasses.field(default_factory=list)


def reorderings(
    plan: Plan, weights: Mapping[str, np.ndarray], values: Mapping[str, Value] | None
) -> list[Reordering]:
    """Those that concern `weights`, by path. `values` have the shapes for a sample, if any."""
    network = _Network(plan, weights, values)
    found = (network.reordering(step) for step in plan.steps)
    return [one for one in found if one is not None and (one.moves or one.obstacles)]


class _Network:
    def __init__(
        self, plan: Plan, weights: Mapping[str, np.ndarray], values: Mapping[str, Value] | None
    ) -> None:
        self.plan, self.weights = plan, weights
        self.shapes = {name: value.y.shape for name, value in (values or {}).items()}
        self.readers: dict[str, list[Step]] = {name: [] for name in (*plan.inputs, *plan.by_path)}
        self.widths = {name: shape[-1] for name, shape in self.shapes.items()}
        self.images: set[str] = set()
        self.raw = set(plan.inputs)  # no layer has shown yet whether they are images
        for step in plan.steps:
            self._learn(step)

    def _learn(self, step: Step) -> None:
        layer, given = step.layer, set(step.inputs)
        for name in step.inputs:
            self.readers[name].append(step)
        if step.path not in self.widths and (width := self._width(step)):
            self.widths[step.path] = width
        # A wrapped module's convolutions show only in their kernels.
        kernels = (w for path, w in self._own(step).items() if path.endswith("kernel"))
        spatial = isinstance(layer, CONVOLUTIONS + _RESIZING) or any(w.ndim > 3 for w in kernels)
        if spatial or (_keeps_axes(layer) and given & self.images):
            self.images.add(step.path)
        elif _keeps_axes(layer) and given <= self.raw:
            self.raw.add(step.path)

    def _width(self, step: Step) -> int | None:
        """The size of its output's last axis, where the layers and their weights tell."""
        layer, given = step.layer, [self.widths.get(name, 0) for name in step.inputs]
        if isinstance(layer, L.DepthwiseConv2D):
            kernel = self.weights.get(f"{step.owner}/kernel")
            return given[0] * layer.multiplier if kernel is None else kernel.shape[-1]
        if isinstance(layer, (*CONVOLUTIONS, L.Dense, L.Embedding)):
            return next(
                getattr(layer, n) for n in ("filters", "units", "features") if hasattr(layer, n)
            )
        if isinstance(layer, L.Merge):
            return sum(given) if all(given) else None
        same = (*_RESIZING, L.GroupNorm, L.GlobalAvgPool, L.GlobalMaxPool)
        return max(given) if isinstance(layer, same) or _is_feature_wise(layer) else None

    def _own(self, step: Step) -> dict[str, np.ndarray]:
        return {path: w for path, w in self.weights.items() if path.startswith(f"{step.owner}/")}

    def reordering(self, step: Step) -> Reordering | None:
        layer, source = step.layer, step.inputs[0]
        if not _flattens(layer):
            return self._of_unflattening(step, layer) if isinstance(layer, L.Reshape) else None
        shape = self.shapes.get(source)
        if source not in self.images and not (source in self.raw and (not shape or shape[3:])):
            return None
        found = Reordering(step.path, certain=source in self.images)
        if (shape and not shape[2:]) or not self._loads_after(step):
            return None
        if source in self.widths:
            self._follow(found, step.path, Span(self.widths[source]))
        else:
            found.obstacles.append(f"the channels of {source!r} are unknown. {_NEEDS_SAMPLE}")
        return found

    def _of_unflattening(self, step: Step, layer: L.Reshape) -> Reordering | None:
        """As in a decoder, where a dense layer's output becomes an image."""
        source, known = step.inputs[0], math.prod(n for n in layer.shape if n != -1)
        size = self.widths.get(source, 0)
        channels = size // known if layer.shape[-1] == -1 else layer.shape[-1]
        fills = size % known == 0 if -1 in layer.shape else size == known
        is_vector = source not in self.images | self.raw and not self.shapes.get(source, ())[2:]
        if not (is_vector and fills and size > channels and self._is_convolved(step)):
            return None
        found = Reordering(step.path)
        self._follow(found, source, Span(channels))
        return found

    def _is_convolved(self, step: Step) -> bool:
        return any(
            isinstance(reader.layer, CONVOLUTIONS + _RESIZING)
            or (_keeps_axes(reader.layer) and self._is_convolved(reader))
            for reader in self.readers[step.path]
        )

    def _loads_after(self, step: Step) -> bool:
        """Whether it, or anything that depends on it, gets weights. A new head has no order yet."""
        reached = {step.path}
        for later in self.plan.steps:
            if reached.intersection(later.inputs):
                reached.add(later.path)
        return any(self._own(self.plan.by_path[path]) for path in reached)

    def _follow(self, found: Reordering, start: str, span: Span) -> None:
        """Visits every value whose features line up with those of `start`, before it or after."""
        waiting, seen = [(start, span)] if span.channels > 1 else [], set()
        while waiting:
            name, span = place = waiting.pop()
            if place not in seen:
                seen.add(place)
                waiting += self._back(found, name, span)
                for reader in self.readers[name]:
                    waiting += self._onward(found, reader, name, span)

    def _back(self, found: Reordering, name: str, span: Span) -> list[tuple[str, Span]]:
        """Deals with the layer that makes `name`."""
        step = self.plan.by_path.get(name)
        if step is None:
            found.obstacles.append(f"its features line up with the input {name!r}. {_BY_HAND}")
        elif isinstance(step.layer, L.Dense) or _is_feature_wise(step.layer):
            found.moves.update(self._moves(self._own(step), -1, span))
            return [] if isinstance(step.layer, L.Dense) else [(n, span) for n in step.inputs]
        elif not _flattens(step.layer) and not (isinstance(step.layer, L.Merge) and any(span[1:])):
            self._refuse(found, step)
        return []

    def _onward(
        self, found: Reordering, step: Step, name: str, span: Span
    ) -> list[tuple[str, Span]]:
        """Deals with a layer that reads `name`."""
        layer = step.layer
        if _is_feature_wise(layer) or _flattens(layer):
            return [(step.path, span)]
        if isinstance(layer, L.Merge):
            return list(self._merged(found, step, name, span))
        if isinstance(layer, L.Dense | L.Output) and step.tied_to is None:
            found.moves.update(self._moves([f"{step.owner}/kernel"], 0, span))
        elif not isinstance(layer, L.Reshape | L.L2Distance | L.Loss):
            self._refuse(found, step)
        return []

    def _merged(
        self, found: Reordering, step: Step, name: str, span: Span
    ) -> Iterator[tuple[str, Span]]:
        for n in (n for n, source in enumerate(step.inputs) if source == name):
            sides = step.inputs[:n], step.inputs[n + 1 :]
            if unknown := [s for side in sides for s in side if s not in self.widths]:
                found.obstacles.append(f"the width of {unknown[0]!r} is unknown. {_NEEDS_SAMPLE}")
            else:
                before, after = (sum(self.widths[s] for s in side) for side in sides)
                yield step.path, Span(span.channels, span.before + before, span.after + after)

    def _moves(self, paths: Iterable[str], axis: int, span: Span) -> Iterator[Move]:
        for path in filter(self.weights.__contains__, paths):
            # With only one place, both orders are the same.
            if self.weights[path].shape[axis] - span.before - span.after > span.channels:
                yield Move(path, axis, span)

    def _refuse(self, found: Reordering, step: Step) -> None:
        if self._loads_after(step):
            kind = type(step.layer).__name__
            found.obstacles.append(
                f"it cannot be followed through {step.path!r} ({kind}). {_BY_HAND}"
            )


def _flattens(layer: L.Layer) -> bool:
    return isinstance(layer, L.Flatten) or (isinstance(layer, L.Reshape) and len(layer.shape) == 1)


def _keeps_axes(layer: L.Layer) -> bool:
    """Whether an image stays one. A user's layer is given the benefit of the doubt."""
    kinds = (*_FEATURE_WISE, L.Activation, L.GroupNorm, L.Merge, L.Subset)
    return isinstance(layer, kinds) or not isinstance(layer, BuiltIn)


def _is_feature_wise(layer: L.Layer) -> bool:
    """A user's function is tried: it must give the same whether it is shuffled before or after."""
    if not isinstance(layer, L.Lambda | L.Activation) or isinstance(layer.function, str):
        return isinstance(layer, (*_FEATURE_WISE, L.Activation))
    rng = np.random.default_rng(0)
    x, order = rng.random((2, 24), np.float32), rng.permutation(24)
    with contextlib.suppress(Exception):  # it may need an image
        y, shuffled = (np.asarray(layer.function(jnp.asarray(a))) for a in (x, x[:, order]))
        return y.shape == x.shape and np.allclose(y[:, order], shuffled, atol=1e-5)
    return False
