"""A network as a flat list of steps: nested networks inlined, defaults and sharing resolved."""

import dataclasses
import functools
import graphlib
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from jaxdl._util import paths
from jaxdl._util.types import DTypeLike
from jaxdl.layers import Bidirectional, Layer, Output, Shared
from jaxdl.layers.base import Params
from jaxdl.layers.outputs import Scored
from jaxdl.layers.weighted import Weighted
from jaxdl.network import freezing
from jaxdl.network.adapters import LORA, Adapters

if TYPE_CHECKING:
    from jaxdl.network.graph import Graph

# A layer or a nested network, and the names that it reads.
Node: TypeAlias = tuple["Layer | Graph", *tuple[str, ...]]
Nodes: TypeAlias = Mapping[str, Node]
LayerT = TypeVar("LayerT", bound=Layer)


@dataclasses.dataclass(frozen=True)
class Step:
    """One application of a layer.

    Attributes:
      path: names its output.
      owner: the path of its params and state; another step's if it is shared.
      inputs: the network's inputs or the paths of earlier steps.
      dtype: to compute in; None for that of the params and inputs.
      block: consecutive steps with the same block are rematerialised together.
      tied_to: for a tied `Output`, the step that owns the table.
      bias_from: after fusion, the step whose bias this one applies.
      observed_only: after fusion, it only supplies an activation to whoever asked for it.
      adapters: after `Model.lora`. The layer is then frozen, but for what these say.
      frozen_params: globs, within the layer's params, of those that are frozen one by one.
    """

    path: str
    owner: str
    layer: Layer
    inputs: tuple[str, ...]
    dtype: DTypeLike | None = None
    frozen: bool = False
    block: str | None = None
    tied_to: "Step | None" = None
    bias_from: "Step | None" = None
    observed_only: bool = False
    adapters: Adapters | None = None
    frozen_params: tuple[str, ...] = ()

    def split(self, params: Params) -> tuple[Params, Params]:
        """The layer's params that train, and those that are frozen."""
        if self._trains_adapters and LORA in params:
            trained, frozen = {LORA: params[LORA]}, paths.drop(params, LORA)
        else:
            trained, frozen = ({}, params) if self.frozen else (params, {})
        if not self.frozen_params:
            return trained, frozen
        trained, named = freezing.split(trained, self.frozen_params)
        return trained, paths.merge(frozen, named)

    @property
    def frozen_paths(self) -> tuple[str, ...]:
        if self.frozen and not self._trains_adapters:
            return (self.owner,)
        within = (*(self.adapters.base if self.adapters else ()), *self.frozen_params)
        return tuple(f"{self.owner}/{path}" for path in dict.fromkeys(within))

    @property
    def _trains_adapters(self) -> bool:
        return bool(self.adapters and self.adapters.trained and self.adapters.kernels)

    @property
    def train_mode(self) -> bool:
        """Whether the layer runs in training mode when the network does."""
        return self.adapters.train_mode if self.adapters else not self.frozen


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """Steps in an order that can be run. It hashes by identity, so it can be static under `jit`.

    Attributes:
      outputs: the step or input behind each output's name.
      aliases: the step behind the name of each nested network with one output.
      any_key: whether a dict of one array serves whatever its key, as for `Sequential`.
    """

    inputs: tuple[str, ...]
    steps: tuple[Step, ...]
    outputs: Mapping[str, str]
    aliases: Mapping[str, str]
    any_key: bool = False

    @functools.cached_property
    def by_path(self) -> dict[str, Step]:
        return {step.path: step for step in self.steps}

    @functools.cached_property
    def owners(self) -> dict[str, Step]:
        """For each set of params, the first step that uses it."""
        first: dict[str, Step] = {}
        for step in self.steps:
            first.setdefault(step.owner, step)
        return first

    @functools.cached_property
    def scored(self) -> dict[str, Scored]:
        """The outputs that have a loss."""
        layers = {
            name: self.by_path[path].layer
            for name, path in self.outputs.items()
            if path in self.by_path
        }
        return {name: layer for name, layer in layers.items() if isinstance(layer, Scored)}

    @functools.cached_property
    def warned(self) -> set[str]:
        """The warnings that tracing this plan has given."""
        return set()

    def leading_to(self, targets: Iterable[str]) -> tuple[Step, ...]:
        """The steps that the values named `targets` depend on, in order."""
        needed = set(targets)
        for step in reversed(self.steps):
            if step.path in needed:
                needed.update(step.inputs)
        return tuple(step for step in self.steps if step.path in needed)


def owner_of(name: str, nodes: Nodes) -> str:
    """The node whose layer `name` applies."""
    while isinstance(layer := nodes[name][0], Shared):
        name = layer.node
    return name


def run_order(nodes: Nodes) -> list[str]:
    """The nodes as declared, except that each comes after those it reads. Raises on a cycle."""
    reads = {
        name: [s.partition("/")[0] for s in sources if s.partition("/")[0] in nodes]
        for name, (_, *sources) in nodes.items()
    }
    graphlib.TopologicalSorter(reads).prepare()
    order: dict[str, None] = {}
    waiting = list(nodes)[::-1]
    while waiting:
        blockers = [source for source in reads[waiting[-1]] if source not in order]
        if blockers:
            waiting.extend(reversed(blockers))
        else:
            order[waiting.pop()] = None
    return list(order)


def build(
    graph: "Graph", frozen_paths: Sequence[str], adapters: Mapping[str, Adapters], any_key: bool
) -> Plan:
    """The plan of a graph whose wiring has been checked."""
    steps: list[Step] = []
    aliases: dict[str, str] = {}

    def add(
        net: "Graph",
        at: str,
        owned: str,
        given: dict[str, str],
        outer: Mapping[str, object],
        dtype: DTypeLike | None,
    ) -> None:
        """Adds the steps of `net`, whose paths start with `at` and whose owners with `owned`."""
        defaults, dtype = {**outer, **net.defaults}, net.compute_dtype or dtype

        def resolve(name: str) -> str:
            return given.get(name) or aliases.get(at + name, at + name)

        for name in run_order(net.nodes):
            owner = owner_of(name, net.nodes)
            layer, sources = net.nodes[owner][0], tuple(map(resolve, net.nodes[name][1:]))
            path, owner = at + name, owned + owner
            if isinstance(layer, Layer):
                new = [Step(path, owner, layer, sources)]
            elif "plan" in vars(layer):
                # Its plan is cached already, as always if it freezes or rematerialises layers.
                new, inner_aliases = _inline(layer.plan, path, owner, sources)
                aliases.update(inner_aliases)
            else:  # a plan for each level would take time quadratic in the depth
                inputs = dict(zip(layer.inputs, sources, strict=True))
                add(layer, f"{path}/", f"{owner}/", inputs, defaults, dtype)
                new = []
            steps.extend(
                dataclasses.replace(
                    step, layer=_with_defaults(step.layer, defaults), dtype=step.dtype or dtype
                )
                for step in new
            )
        if at and len(net.outputs) == 1:
            aliases[at.removesuffix("/")] = resolve(*net.outputs)

    add(graph, "", "", {}, {}, None)
    named = set(frozen_paths)
    tables = _table_owners(steps)
    frozen = {step.owner for step in steps if step.path in named}
    frozen |= {tables[s.path] for s in steps if s.path in tables and s.owner in frozen}
    frozen |= {tables[s.path] for s in steps if s.path in tables and s.frozen}
    paths.select((step.path for step in steps), graph.remat, "layer")
    frozen_params = freezing.by_layer(frozen_paths, (step.owner for step in steps))
    by_path = {
        step.path: dataclasses.replace(
            step,
            frozen=step.frozen or step.owner in frozen or step.owner in adapters,
            adapters=adapters.get(step.owner, _inner_adapters(step, step.owner in frozen)),
            block=_block(step.path, graph.remat) or step.block,
            frozen_params=step.frozen_params + frozen_params[step.owner],
        )
        for step in steps
    }
    for path, owner in tables.items():
        by_path[path] = dataclasses.replace(by_path[path], tied_to=by_path[owner])
    outputs = {name: aliases.get(name, name) for name in graph.outputs}
    return Plan(graph.inputs, tuple(by_path.values()), outputs, aliases, any_key)


def _inner_adapters(step: Step, frozen: bool) -> Adapters | None:
    """Those that a nested network brings, which the network around it may have frozen."""
    return step.adapters.frozen() if step.adapters and frozen else step.adapters


def tied_path(step: Step) -> str | None:
    """The path that a tied `Output` names, which starts in the network that holds the layer."""
    if not isinstance(step.layer, Output) or step.layer.tied_to is None:
        return None
    network, slash, _ = step.path.rpartition("/")
    return network + slash + step.layer.tied_to


def _table_owners(steps: list[Step]) -> dict[str, str]:
    """For each tied step, the owner of its table. `wiring.check_plan` reports those with none."""
    owners = {step.path: step.owner for step in steps}
    return {step.path: owners[tied] for step in steps if (tied := tied_path(step)) in owners}


def _inline(
    inner: Plan, name: str, owner: str, sources: tuple[str, ...]
) -> tuple[list[Step], dict[str, str]]:
    given = dict(zip(inner.inputs, sources, strict=True))

    def outside(path: str) -> str:
        return given.get(path, f"{name}/{path}")

    steps = [
        dataclasses.replace(
            step,
            path=outside(step.path),
            owner=f"{owner}/{step.owner}",
            inputs=tuple(map(outside, step.inputs)),
            block=step.block and outside(step.block),
        )
        for step in inner.steps
    ]
    aliases = {f"{name}/{alias}": outside(path) for alias, path in inner.aliases.items()}
    if len(inner.outputs) == 1:
        aliases[name] = outside(*inner.outputs.values())
    return steps, aliases


def _block(path: str, globs: tuple[str, ...]) -> str | None:
    """The outermost network or layer around `path` that a glob names."""
    if not globs:
        return None
    named = (p for p in paths.ancestors(path) if any(fnmatchcase(p, glob) for glob in globs))
    return next(named, None)


def _with_defaults(layer: LayerT, defaults: Mapping[str, Any]) -> LayerT:
    if isinstance(layer, Bidirectional):
        return dataclasses.replace(layer, layer=_with_defaults(layer.layer, defaults))
    if not isinstance(layer, Weighted):
        return layer
    unset = {name: value for name, value in defaults.items() if getattr(layer, name, 0) is None}
    return dataclasses.replace(layer, **unset) if unset else layer
