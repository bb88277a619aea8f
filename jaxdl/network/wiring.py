"""Names the nodes of a chain, and finds all that is wrong with a graph, to report it at once."""

import collections
import dataclasses
import graphlib
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeGuard, cast

from jaxdl import losses
from jaxdl._util.text import did_you_mean, listing
from jaxdl.layers import (
    Bidirectional,
    Embedding,
    Lambda,
    LastTimeStep,
    Layer,
    Loss,
    Output,
    Shared,
    VariationalAutoencoder,
)
from jaxdl.layers.base import BuiltIn
from jaxdl.layers.outputs import Scored
from jaxdl.layers.recurrent import Recurrent
from jaxdl.network.plan import Node, Nodes, Plan, Step, run_order, tied_path

if TYPE_CHECKING:
    from jaxdl.network.graph import Graph


# JAX and Python walk nested params by recursion, and Python allows 1,000 calls.
MAX_DEPTH = 400


class GraphError(ValueError):
    """A network's description is wrong. `problems` lists every fault that was found."""

    def __init__(self, problems: Sequence[str]) -> None:
        super().__init__(tuple(problems))
        self.problems = tuple(problems)

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        lines = "".join(f"\n- {problem}" for problem in self.problems)
        return f"This network has {len(self.problems)} problems:{lines}"


@dataclasses.dataclass(frozen=True)
class Nesting:
    """What a network knows of those within it, without walking them.

    Attributes:
      depth: 1 if it holds only layers.
      order_matters: whether it holds a layer that `check_plan` may object to.
    """

    depth: int
    order_matters: bool


def nesting(layers: Sequence[object], inner: Sequence[Nesting]) -> Nesting:
    """That of a network with these `layers`, where `inner` is that of each network among them."""
    depth = 1 + max((part.depth for part in inner), default=0)
    if depth > MAX_DEPTH:
        problem = f"Networks may be nested {MAX_DEPTH} deep, and this one would be {depth}."
        raise GraphError([f"{problem} Put the blocks in one Sequential, or use extend()."])
    own = any(isinstance(layer, Loss | LastTimeStep) for layer in layers)
    own |= any(isinstance(layer, Output) and layer.tied_to is not None for layer in layers)
    return Nesting(depth, own or any(part.order_matters for part in inner))


def is_network(value: object) -> TypeGuard["Graph"]:
    # Asks the class, since asking the instance would build its plan.
    return all(hasattr(type(value), name) for name in ("plan", "nodes"))


def check(inputs: Sequence[str], nodes: Nodes, outputs: Sequence[str]) -> None:
    problems = list(_names(inputs, nodes, outputs))
    sound = {name: node for name, node in nodes.items() if not _malformed(name, node)}
    problems += [_malformed(name, node) for name, node in nodes.items() if name not in sound]
    # A malformed node stays known by name, so that its readers are not blamed too.
    layers = {name: _layer(name, sound) if name in sound else None for name in nodes}
    for name, (layer, *sources) in sound.items():
        if isinstance(layer, Shared) and layers[name] is None:
            problems += _sharing(name, layer.node, nodes, sound)
        problems += _reads(f"Graph node {name!r} reads", sources, inputs, layers)
        problems += _use(name, layers[name], sources, outputs)
    problems += _reads("The outputs name", outputs, inputs, layers)
    if len(sound) == len(nodes):
        problems += _unused(inputs, sound, outputs)
    try:
        run_order(sound)
    except graphlib.CycleError as error:
        problems.append(
            f"The nodes {' -> '.join(error.args[1])} form a cycle. A node cannot read its own "
            "output; for recurrence use SimpleRNN, LSTM or GRU."
        )
    if problems:
        raise GraphError(problems)


def check_plan(plan: Plan) -> None:
    """What shows only once nested networks are inlined and defaults are filled in."""
    pairs = ((step, plan.by_path.get(step.inputs[0])) for step in plan.steps)
    problems = [p for step, before in pairs if before for p in _succession(step, before)]
    problems += [p for step in plan.steps if tied_path(step) is not None for p in _tie(step, plan)]
    if problems:
        raise GraphError(problems)


def _names(inputs: Sequence[str], nodes: Nodes, outputs: Sequence[str]) -> Iterator[str]:
    for name in (*inputs, *nodes):
        if not isinstance(name, str) or not re.fullmatch(r"[^/.*?\[\]]+", name):
            yield f"{name!r} cannot be a name: names are text without any of / . * ? [ ]."
    if "loss" in outputs and len(outputs) > 1:
        yield "Among several outputs none may be named 'loss', which names their total. Rename it."
    for what, names in (("input", inputs), ("output", outputs)):
        if not names:
            yield f"A network needs at least one {what}."
        for name, count in collections.Counter(names).items():
            if count > 1:
                yield f"The {what} {name!r} is listed {count} times."
    for name in nodes:
        if name in inputs:
            yield f"{name!r} names both an input and a node. Rename one of them."


def _malformed(name: str, node: object) -> str:
    if (
        not isinstance(node, tuple)
        or len(node) < 2
        or not all(isinstance(s, str) for s in node[1:])
    ):
        return f"Graph node {name!r} must be (layer, 'input name', ...), got {node!r}."
    layer = node[0]
    if isinstance(layer, Layer) or is_network(layer):
        return ""
    if isinstance(layer, type) and issubclass(layer, Layer):
        return f"Graph node {name!r} is the class {layer.__name__}. Call it: {layer.__name__}(...)."
    return (
        f"Graph node {name!r} is a {type(layer).__name__}, not a layer or a network. "
        "Wrap a function in Lambda, and a module in Flax or Equinox."
    )


def _layer(name: str, nodes: Nodes) -> "Layer | Graph | None":
    """The layer or network that a node applies; None if its sharing leads nowhere."""
    seen = {name}
    while isinstance(layer := nodes[name][0], Shared):
        name = layer.node
        if name not in nodes or name in seen:
            return None
        seen.add(name)
    return layer


def _sharing(name: str, target: str, nodes: Nodes, sound: Nodes) -> Iterator[str]:
    if target not in nodes:
        yield (
            f"Graph node {name!r} shares {target!r}, which is not a node of this graph."
            + did_you_mean(target, [other for other in nodes if other != name])
        )
    elif target in sound:
        yield f"Graph node {name!r} shares {target!r}, which leads to no layer of its own."


def _reads(
    reader: str, sources: Sequence[str], inputs: Sequence[str], layers: Mapping[str, object]
) -> Iterator[str]:
    for source in sources:
        node, _, within = str(source).partition("/")
        layer = layers.get(node)
        if is_network(layer):
            if not within and len(layer.outputs) > 1:
                choices = listing(f"{node}/{output}" for output in layer.outputs)
                yield f"{reader} {source!r}, a network with several outputs. Choose: {choices}."
            elif within and within not in layer.plan.by_path and within not in layer.plan.aliases:
                known = [f"{node}/{path}" for path in (*layer.plan.by_path, *layer.plan.aliases)]
                yield f"{reader} {source!r}, which is not in {node!r}.{did_you_mean(source, known)}"
        elif source not in layers and source not in inputs:
            yield (
                f"{reader} {source!r}, which is neither an input ({listing(inputs)}) nor a node "
                f"({listing(layers)}). Add it to inputs= or correct the name."
                + did_you_mean(source, map(str, (*inputs, *layers)))
            )


def _use(name: str, layer: object, sources: Sequence[str], outputs: Sequence[str]) -> Iterator[str]:
    node = f"Graph node {name!r} ({type(layer).__name__})"
    fewest, most = layer.arity if isinstance(layer, BuiltIn) else (1, math.inf)
    if is_network(layer):
        fewest = most = len(layer.inputs)
    if not fewest <= len(sources) <= most:
        wanted = f"at least {fewest}" if len(sources) < fewest < most else f"{most}"
        hint = " Join them with Merge first." if most == 1 else ""
        yield f"{node} takes {wanted} input(s), but reads {len(sources)}.{hint}"
    if isinstance(layer, BuiltIn) and (problem := layer.problem()):
        yield f"{node}: {problem}"
    if isinstance(layer, Scored) and name not in outputs:
        yield (
            f"{node} has a loss that would be ignored, since it is not an output. Make it one, or "
            "use Dense. No activation is needed after it: predict() returns probabilities."
        )


def _succession(step: Step, before: Step) -> Iterator[str]:
    node, layer = f"Graph node {step.path!r} ({type(step.layer).__name__})", before.layer
    link = losses.resolve(step.layer.loss).link if isinstance(step.layer, Loss) else None
    if link and link == last_function(layer):
        yield (
            f"{node} takes logits and applies {link} itself, but {before.path!r} has applied it "
            "already. Remove that activation, or override the network's with 'identity'."
        )
    backward = isinstance(layer, Bidirectional) or (isinstance(layer, Recurrent) and layer.reverse)
    if isinstance(step.layer, LastTimeStep) and backward:
        yield (
            f"{node} reads {before.path!r}, which, going backward, has seen only one step by then. "
            "Give the recurrent layer return_sequences=False instead."
        )


def _tie(step: Step, plan: Plan) -> Iterator[str]:
    head, table = cast(Output, step.layer), step.tied_to and step.tied_to.layer
    node = f"Graph node {step.path!r} (Output) is tied to {head.tied_to!r}"
    if not isinstance(table, Embedding):
        tables = [s.path for s in plan.steps if isinstance(s.layer, Embedding)]
        what = f"a {type(table).__name__}" if table else "not a layer of the same network"
        yield f"{node}, which is {what}. Name one of its Embeddings: {listing(tables)}."
    elif table.sparse:
        yield f"{node}, a sparse table, but an output moves every row. Leave out sparse=True."
    elif table.size != head.units:
        yield f"{node}, which has {table.size} rows, so it needs as many units, not {head.units}."


def last_function(layer: Layer) -> object:
    """The name of the function that the layer is known to end with, if any."""
    if not isinstance(layer, BuiltIn | Lambda) or isinstance(layer, VariationalAutoencoder):
        return None
    function = getattr(layer, "function", getattr(layer, "activation", None))
    return getattr(function, "__name__", function)


def _unused(inputs: Sequence[str], nodes: Nodes, outputs: Sequence[str]) -> Iterator[str]:
    sources = (source for _, *sources in nodes.values() for source in sources)
    read = {str(source).partition("/")[0] for source in (*sources, *outputs)}
    for name in inputs:
        if name not in read:
            yield f"No node reads the input {name!r}. Connect it, or remove it from inputs=."
    for name, (layer, *_) in nodes.items():
        if name not in read and not isinstance(layer, Scored):
            yield f"Nothing reads the node {name!r}. Connect it, add it to outputs=, or remove it."


def chain(source: str, layers: Sequence["Layer | Graph"], taken: Iterable[str]) -> dict[str, Node]:
    """Nodes that each read the one before, under names that are not `taken`."""
    taken = set(taken)
    counts: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
    names = []
    for layer in layers:
        kind = _snake_case(layer.__name__ if isinstance(layer, type) else type(layer).__name__)
        numbered = (f"{kind}_{number}" for number in counts[kind])
        name = getattr(layer, "name", None)
        names.append(next(n for n in numbered if n not in taken) if name is None else name)
    problems = [
        f"{count} layers are named {name!r}. Rename them, or share with Shared({name!r})."
        for name, count in collections.Counter([*taken, *names]).items()
        if count > 1
    ]
    if problems or not layers:
        raise GraphError(problems or ["A chain needs at least one layer."])
    return dict(zip(names, zip(layers, [source, *names], strict=False), strict=True))


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])", "_", name).lower()
