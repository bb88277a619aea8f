"""A network as a table and as a Mermaid diagram."""

import dataclasses
import math
import re

import jax
from rich.table import Column, Table

from jaxdl._util import paths
from jaxdl._util.text import render
from jaxdl.layers.base import Params
from jaxdl.network.plan import Plan, Step
from jaxdl.network.shapes import Shapes


@dataclasses.dataclass(frozen=True)
class NodeSummary:
    """An input or a layer. `params` counts its own scalars, and not those that it `shares`.

    `trainable` counts those that train; in a frozen layer, they are its adapters.
    """

    path: str
    layer: str
    inputs: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    params: int = 0
    frozen: bool = False
    shares: str | None = None
    trainable: int = 0


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """Shapes, parameter counts and wiring. It prints as a table."""

    nodes: tuple[NodeSummary, ...]
    outputs: tuple[str, ...]

    @property
    def total_params(self) -> int:
        return sum(node.params for node in self.nodes)

    @property
    def trainable_params(self) -> int:
        return sum(node.trainable for node in self.nodes)

    def __repr__(self) -> str:
        table = Table("node", "layer", "reads", "output", Column("params", justify="right"), "")
        for node in self.nodes:
            notes = [
                "output" * (node.path in self.outputs),
                "frozen" * node.frozen,
                f"{node.trainable:,} in adapters" * (node.frozen and node.trainable > 0),
                f"{node.params - node.trainable:,} frozen"
                * (not node.frozen and node.trainable < node.params),
                f"shares {node.shares}" * (node.shares is not None),
            ]
            table.add_row(
                node.path,
                node.layer,
                ", ".join(node.inputs),
                f"{node.shape} {node.dtype}",
                f"{node.params:,}" if node.params else "",
                ", ".join(filter(None, notes)),
            )
        return render(
            table, f"{self.total_params:,} parameters, {self.trainable_params:,} trainable"
        )


def summarize(plan: Plan, shapes: Shapes) -> Summary:
    def value(name: str) -> tuple[tuple[int, ...], str]:
        return shapes.values[name].y.shape, str(shapes.values[name].y.dtype)

    def count(tree: Params) -> int:
        return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))

    nodes = [NodeSummary(name, "input", (), *value(name)) for name in plan.inputs]
    for step in plan.steps:
        own = step.owner == step.path
        params = paths.get(shapes.params, step.path) if own else {}
        nodes.append(
            NodeSummary(
                step.path,
                type(step.layer).__name__,
                step.inputs,
                *value(step.path),
                params=count(params),
                frozen=step.frozen,
                shares=_shared(step),
                trainable=count(step.split(params)[0]),
            )
        )
    return Summary(tuple(nodes), tuple(plan.outputs.values()))


def _shared(step: Step) -> str | None:
    if step.owner != step.path:
        return step.owner
    return step.tied_to.owner if step.tied_to else None


def mermaid(plan: Plan) -> str:
    ids = {name: f"n{index}" for index, name in enumerate((*plan.inputs, *plan.by_path))}
    lines = [f'{ids[name]}(["{_escaped(name)}"])' for name in plan.inputs]
    for step in plan.steps:
        label = f'"{_escaped(step.path)}<br/>{_escaped(type(step.layer).__name__)}"'
        is_output = step.path in plan.outputs.values()
        lines.append(ids[step.path] + (f"[[{label}]]" if is_output else f"[{label}]"))
    for step in plan.steps:
        lines += [f"{ids[source]} --> {ids[step.path]}" for source in step.inputs]
        if shared := _shared(step):
            lines.append(f"{ids[shared]} -. shares .- {ids[step.path]}")
    return "\n    ".join(["flowchart TD", *lines])


def _escaped(name: str) -> str:
    """Mermaid's numeric entities for whatever could be read as its syntax or as HTML."""
    return re.sub(r"[^\w /-]", lambda match: f"#{ord(match[0])};", name)
