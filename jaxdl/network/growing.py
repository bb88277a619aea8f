"""Resizes a trained network for a Vectorizer that has gained ids, features or classes.

What is new is followed from each input, step by step, up to the first weights that mix it in.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxdl import layers as L
from jaxdl import losses
from jaxdl._util import paths
from jaxdl.data import MultiDataSet, Vectorizer
from jaxdl.data.vectorizing import growth
from jaxdl.layers.activations import activation_function, is_users
from jaxdl.layers.base import Layer, Params, State
from jaxdl.layers.recurrent import Recurrent
from jaxdl.network import shapes
from jaxdl.network.executor import Value
from jaxdl.network.graph import Graph
from jaxdl.network.plan import Step, owner_of

_NEW_CLASSES_SHARE = 1e-6
_MIXING = (L.Dense, L.Output, L.Conv1D, Recurrent, L.Bidirectional)
_BY_FEATURE = (L.BatchNorm, L.PReLU)
_KEEPING = (
    *(L.Dropout, L.Scale, L.Shift, L.LastTimeStep, L.FirstTimeStep, L.RepeatOverTime),
    *(L.GlobalAvgPool, L.GlobalMaxPool, L.MaxPool1D, L.AvgPool1D),
)
_KEEPING_IDS = (L.Flatten, L.Reshape, L.Subset, L.RepeatOverTime)
_MIXING_FUNCTIONS = (jax.nn.softmax, jax.nn.log_softmax, jax.nn.glu)


@dataclasses.dataclass(frozen=True, eq=False)
class _Growth:
    """`sources` has each feature's old place, or -1; or for each id, the one it starts from."""

    sources: np.ndarray
    of_ids: bool
    origin: str


def grow(
    net: Graph, params: Params, state: State, old: Vectorizer, new: Vectorizer
) -> tuple[Graph, Params, State]:
    """See `Model.grow`."""
    growth.check_extension(old, new)
    plan = net.plan
    groups = old.schema.inputs_for(plan.inputs, plan.any_key)
    if unfed := set(plan.inputs) - set(groups):
        raise ValueError(f"Cannot grow: the Vectorizer makes nothing for {sorted(unfed)}.")
    samples = dict(zip(groups, old.schema.no_rows(old.learnt).values(), strict=True))
    sample = MultiDataSet({name: samples[name] for name in plan.inputs})
    grower = _Grower(net, params, state, shapes.infer(plan, sample, rows=2).values)
    for name in plan.inputs:
        if (sources := growth.sources(groups[name], old.learnt, new.learnt)) is not None:
            grower.grown[name] = _Growth(sources, groups[name].gives_ids, name)
    classes = {}
    for name, group in old.schema.labels_for(plan.scored).items():
        if name in plan.scored and group.size(new.learnt) > group.size(old.learnt):
            classes[plan.outputs[name]] = group.size(old.learnt), group.size(new.learnt)
    for step in plan.steps:
        grower.follow(step)
        if step.path in classes:
            grower.add_classes(step, *classes[step.path])
        elif step.path in grower.grown and step.path in plan.outputs.values():
            _refuse(
                step, f"it is an output, and would change with {grower.grown[step.path].origin!r}"
            )
    return grower.net, grower.params, grower.state


def _refuse(step: Step, why: str) -> NoReturn:
    raise ValueError(
        f"Cannot grow {step.path!r} ({type(step.layer).__name__}): {why}. Build the network anew "
        "for the wider Vectorizer, and take the weights that still fit with jaxdl.load_weights."
    )


class _Grower:
    def __init__(
        self, net: Graph, params: Params, state: State, values: Mapping[str, Value]
    ) -> None:
        self.net, self.params, self.state = net, params, state
        self.grown: dict[str, _Growth] = {}  # by the name of a value
        self._plan, self._shapes = net.plan, {name: v.y.shape for name, v in values.items()}
        self._followed: dict[str, _Growth | None] = {}  # by owner

    def follow(self, step: Step) -> None:
        layer, found = step.layer, [self.grown.get(name) for name in step.inputs]
        first, any_grown = found[0], next(filter(None, found), None)
        is_first_use = step.owner not in self._followed
        if paths.get(self.params, step.owner) and not _same(
            self._followed.setdefault(step.owner, first), first
        ):
            _refuse(step, f"it shares the weights of {step.owner!r}, whose input grows otherwise")
        if any_grown is None:
            return
        if isinstance(layer, L.Merge) and not any(each and each.of_ids for each in found):
            self.grown[step.path] = _Growth(self._merged(step), False, any_grown.origin)
        elif isinstance(layer, L.RepeatOverTime) and first is None:
            return  # of its second input it takes only the length
        elif first is None or any(found[1:]):
            _refuse(step, f"its inputs would no longer match once {any_grown.origin!r} grows")
        elif first.of_ids and isinstance(layer, _KEEPING_IDS):
            self.grown[step.path] = first
        elif first.of_ids and isinstance(layer, L.Embedding):
            if is_first_use:
                self._add_ids(step, layer, first.sources)
        elif first.of_ids:
            _refuse(step, f"it reads the ids of {first.origin!r}, and is no Embedding")
        else:
            self._follow_features(step, first, is_first_use)

    def _follow_features(self, step: Step, given: _Growth, is_first_use: bool) -> None:
        layer, shape = step.layer, self._shapes[step.inputs[0]]
        if isinstance(layer, _MIXING) and getattr(layer, "groups", 1) == 1 and not step.tied_to:
            if is_first_use:
                self._add_rows(step, given.sources)
        elif isinstance(layer, _BY_FEATURE):
            if is_first_use:
                self._add_entries(step, given.sources)
            self.grown[step.path] = given
        elif isinstance(layer, _KEEPING) or _is_elementwise(layer):
            self.grown[step.path] = given
        elif isinstance(layer, L.Flatten):
            starts = np.arange(math.prod(shape[1:-1]))[:, None] * shape[-1]
            sources = np.where(given.sources < 0, -1, starts + given.sources).ravel()
            self.grown[step.path] = dataclasses.replace(given, sources=sources)
        elif not (
            isinstance(layer, L.Subset)
            and (given.sources[: layer.stop] == np.arange(layer.stop)).all()
        ):
            _refuse(step, f"new features of {given.origin!r} would change what it gives old rows")

    def _merged(self, step: Step) -> np.ndarray:
        parts, start = [], 0
        for name in step.inputs:
            width = self._shapes[name][-1]
            own = self.grown[name].sources if name in self.grown else np.arange(width)
            parts.append(np.where(own < 0, -1, own + start))
            start += width
        return np.concatenate(parts)

    def _own(self, step: Step) -> Params:
        if step.adapters and step.adapters.kernels:
            raise ValueError(f"Cannot grow {step.path!r}, which has adapters. Call merge_lora().")
        return paths.get(self.params, step.owner)

    def _add_ids(self, step: Step, layer: L.Embedding, sources: np.ndarray) -> None:
        for other in self._plan.steps:
            if other.tied_to and other.tied_to.owner == step.owner:
                _refuse(other, f"it is tied to {step.path!r}, so new ids would become new classes")
        rows = np.append(sources, np.arange(len(sources), layer.size))  # it may have spare ones
        table = jnp.asarray(self._own(step)["embedding"])[rows]
        self.params = paths.put(self.params, f"{step.owner}/embedding", table)
        self.net = _changed(self.net, step.owner, size=len(rows))

    def _add_rows(self, step: Step, sources: np.ndarray) -> None:
        for path, kernel in paths.flatten(self._own(step)).items():
            if path.rpartition("/")[2] == "kernel":  # (..., features, units)
                wider = jnp.take(kernel, sources.clip(0), -2).at[..., sources < 0, :].set(0)
                self.params = paths.put(self.params, f"{step.owner}/{path}", wider)

    def _add_entries(self, step: Step, sources: np.ndarray) -> None:
        """New features get what `init` gives."""
        fresh = step.layer.init(jax.random.key(0), jax.ShapeDtypeStruct((2, len(sources)), "f4"))
        old = self._own(step), paths.get(self.state, step.owner)
        params, state = jax.tree.map(lambda a, b: jnp.where(sources < 0, a, b[sources]), fresh, old)
        self.params = paths.put(self.params, step.owner, params)
        self.state = paths.put(self.state, step.owner, state) if state else self.state

    def add_classes(self, step: Step, before: int, after: int) -> None:
        layer = step.layer
        if not isinstance(layer, L.Output) or layer.tied_to or not layer.use_bias:
            _refuse(step, "only an Output with a kernel and a bias of its own can gain classes")
        loss = losses.resolve(layer.loss)
        if not isinstance(loss, losses.CrossEntropy) or layer.units < before:
            _refuse(step, f"{after} classes need a unit each, and the loss 'cross_entropy'")
        if (added := after - layer.units) <= 0:
            return
        if any(
            step.path in s.inputs or (s.owner == step.owner and s is not step)
            for s in self._plan.steps
        ):
            _refuse(step, "other layers read or share it, so it cannot gain classes")
        # The mean of a row's old logits is at most their logsumexp minus log(units). So new logits
        # this far below that mean take at most `_NEW_CLASSES_SHARE` of the probability.
        margin = math.log(added / layer.units / _NEW_CLASSES_SHARE)
        own = {
            name: jnp.concatenate([old, jnp.repeat(old.mean(-1, keepdims=True), added, -1)], -1)
            for name, old in self._own(step).items()
        }
        own["bias"] = own["bias"].at[layer.units :].add(-margin)
        self.params = paths.put(self.params, step.owner, own)
        changes: dict[str, object] = {"units": after}
        if loss.class_weights is not None:
            weights = (*loss.class_weights, *[1.0] * added)
            changes["loss"] = dataclasses.replace(loss, class_weights=weights)
        self.net = _changed(self.net, step.owner, **changes)


def _same(one: _Growth | None, other: _Growth | None) -> bool:
    return np.array_equal(one.sources, other.sources) if one and other else one is other


def _is_elementwise(layer: Layer) -> bool:
    if not isinstance(layer, L.Activation) or is_users(layer.function):
        return False
    return activation_function(layer.function) not in _MIXING_FUNCTIONS


def _changed(net: Graph, path: str, **options: Any) -> Graph:
    """With other options for the layer at `path`, which may lie in a nested network."""
    name, _, within = path.partition("/")
    name = owner_of(name, net.nodes)
    layer, sources = net.nodes[name][0], net.nodes[name][1:]
    if isinstance(layer, Graph):
        layer = _changed(layer, within, **options)
    else:
        layer = dataclasses.replace(layer, **options)
    nodes = {**net.nodes, name: (layer, *sources)}
    return net._rebuilt(net.inputs, nodes, net.outputs, net._frozen)
