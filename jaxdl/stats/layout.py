"""Which layer an array belongs to, and in what order the layers run."""

import dataclasses
import re
from typing import Any

from jaxdl._util import paths
from jaxdl.stats.config import KINDS
from jaxdl.stats.records import StoredRun

# What Flax Linen puts around a module's name in its variables and captured intermediates.
_LINEN_WRAPPING = re.compile(r"^(params|intermediates)/|/?__call__/0$")


@dataclasses.dataclass(frozen=True)
class LayerArrays:
    """A layer, its node in the model's graph if there is one, and its arrays' paths by kind.

    `weights` leaves out vectors: biases start at 0, and before a batch norm they get no gradient.
    """

    name: str
    node: dict[str, Any] | None
    paths: dict[str, list[str]] = dataclasses.field(default_factory=lambda: {k: [] for k in KINDS})
    weights: list[str] = dataclasses.field(default_factory=list)

    @property
    def options(self) -> dict[str, Any]:
        return (self.node or {}).get("options", {})


def layers_of(run: StoredRun) -> list[LayerArrays]:
    """In the graph's order; without a graph, in that of the activations and then the parameters."""
    nodes = {node["path"]: node for node in run.info.model.get("nodes", ())}
    layers = {name: LayerArrays(name, node) for name, node in nodes.items()}
    latest = [*run.reports[-1:], *filter(None, [run.first_non_finite])]
    for kind in ("activations", *KINDS[:-1]):
        shapes: dict[str, Any] = dict(run.info.shapes.get(kind, {}))
        for report in latest:
            shapes |= {path: summary.shape for path, summary in getattr(report, kind).items()}
        for path, shape in shapes.items():
            name = _layer_name(kind, path, nodes)
            layer = layers.setdefault(name, LayerArrays(name, None))
            layer.paths[kind].append(path)
            if kind != "activations" and len(shape) > 1 and path not in layer.weights:
                layer.weights.append(path)
    return list(layers.values())


def _layer_name(kind: str, path: str, nodes: dict[str, Any]) -> str:
    if holders := [prefix for prefix in paths.ancestors(path) if prefix in nodes]:
        return holders[-1]
    name = _LINEN_WRAPPING.sub("", path)
    if kind != "activations":
        name = name.rpartition("/")[0] or name
    return name or path or kind
