"""The nodes that remain when a graph is cut."""

import collections
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxdl._util.text import did_you_mean, listing
from jaxdl.layers import Output, Shared
from jaxdl.network.plan import Node, Nodes
from jaxdl.network.wiring import is_network

if TYPE_CHECKING:
    from jaxdl.network.graph import Graph


def leading_to(graph: "Graph", targets: Sequence[str]) -> tuple[list[str], dict[str, Node]]:
    """The inputs and nodes that `targets` depend on. Nested networks are cut too."""
    known = (*graph.plan.by_path, *graph.plan.aliases)
    for target in targets:
        if target not in known:
            raise ValueError(
                f"Cannot cut at {target!r}, which is not a node. There are: {listing(known)}."
                + did_you_mean(target, known)
            )
    read: dict[str, list[str]] = collections.defaultdict(list)  # by node, the paths within it

    def note(sources: Sequence[str]) -> None:
        for node, _, within in (source.partition("/") for source in sources):
            read[node].append(within)

    note(targets)
    nodes = {}
    for name in reversed(dict.fromkeys(step.path.partition("/")[0] for step in graph.plan.steps)):
        if name in read:
            nodes[name] = _trimmed(name, graph.nodes, read[name])
            note(nodes[name][1:])
    for name, (layer, *_) in nodes.items():
        if isinstance(layer, Shared) and layer.node not in nodes:
            raise ValueError(
                f"{name!r} shares the weights of {layer.node!r}, which this cut would drop. "
                f"Cut at {layer.node!r} instead, or as well."
            )
        if isinstance(layer, Output) and layer.tied_to and layer.tied_to.split("/")[0] not in nodes:
            raise ValueError(
                f"{name!r} is tied to {layer.tied_to!r}, which this cut would drop. "
                "Cut there as well."
            )
    ordered = {name: nodes[name] for name in graph.nodes if name in nodes}
    return [name for name in graph.inputs if name in read], ordered


def _trimmed(name: str, nodes: Nodes, within: list[str]) -> Node:
    layer, *sources = nodes[name]
    shared = (other == Shared(name) for other, *_ in nodes.values() if isinstance(other, Shared))
    if not is_network(layer) or "" in within or any(shared):
        return nodes[name]
    inner = layer.cut(*dict.fromkeys(within))
    return inner, *(s for s, own in zip(sources, layer.inputs, strict=True) if own in inner.inputs)
