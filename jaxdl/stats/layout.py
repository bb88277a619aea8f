"""Which layer an array belongs to, and in what order the layers run."""

import dataclasses
import re
from collections.abc import Iterable, Sequence

from jaxdl._util import paths
from jaxdl._util.types import JsonObject
from jaxdl.stats.config import KINDS
from jaxdl.stats.records import StoredRun

# What Flax Linen puts around a module's name in its variables and captured intermediates.
_LINEN_COLLECTION = re.compile(r"^(params|intermediates)/")
_LINEN_OUTPUT = re.compile(r"(^|/)__call__/\d+(/.*)?$")
_WHOLE_MODEL = "(model)"


@dataclasses.dataclass(frozen=True)
class LayerArrays:
    """A layer, its node in the model's graph if there is one, and its arrays' paths by kind.

    `weights` leaves out vectors: biases start at 0, and before a batch norm they get no gradient.
    """

    name: str
    node: JsonObject | None
    paths: dict[str, list[str]] = dataclasses.field(default_factory=lambda: {k: [] for k in KINDS})
    weights: list[str] = dataclasses.field(default_factory=list)

    @property
    def options(self) -> dict[str, object]:
        return (self.node or {}).get("options", {})

    def label(self, path: str) -> str:
        """What tells one of its arrays from the others, such as "kernel"; empty for its output."""
        for own in (path, _LINEN_COLLECTION.sub("", path)):
            if own == self.name or own.startswith(f"{self.name}/") or self.name == _WHOLE_MODEL:
                own = _LINEN_COLLECTION.sub("", own).removeprefix(self.name).lstrip("/")
                return re.sub(r"^__call__/(0$)?", "", own)
        return _LINEN_COLLECTION.sub("", path)


def layers_of(run: StoredRun) -> list[LayerArrays]:
    """In the graph's order; without a graph, in that of the activations and then the parameters."""
    nodes = {node["path"]: node for node in run.info.model.get("nodes", ())}
    layers = {name: LayerArrays(name, node) for name, node in nodes.items()}
    latest = [*run.reports[-1:], *filter(None, [run.first_non_finite, run.last_measured])]
    for kind in ("activations", *KINDS[:-1]):
        shapes: dict[str, Sequence[int]] = dict(run.info.shapes.get(kind, {}))
        for report in latest:
            shapes |= {path: summary.shape for path, summary in getattr(report, kind).items()}
        names = {path: _layer_name(kind, path, nodes) for path in shapes}
        if is_alphabetical(shapes):  # then JAX has sorted them, and numbers are the best guide
            names = dict(sorted(names.items(), key=lambda item: _by_numbers(item[1])))
        for path, name in names.items():
            layer = layers.setdefault(name, LayerArrays(name, None))
            layer.paths[kind].append(path)
            if kind != "activations" and len(shapes[path]) > 1 and path not in layer.weights:
                layer.weights.append(path)
    return list(layers.values())


def is_alphabetical(array_paths: Iterable[str]) -> bool:
    parts = [path.split("/") for path in array_paths]
    return parts == sorted(parts)


def _by_numbers(name: str) -> list[tuple[bool, list[str | int]]]:
    """Block_2 comes before Block_10, and a module's own output after those of its parts."""
    parts = [] if name == _WHOLE_MODEL else name.split("/")
    pieces = (enumerate(re.split(r"(\d+)", part)) for part in parts)
    return [*((False, [int(p) if n % 2 else p for n, p in each]) for each in pieces), (True, [])]


def _layer_name(kind: str, path: str, nodes: dict[str, JsonObject]) -> str:
    if holders := [prefix for prefix in paths.ancestors(path) if prefix in nodes]:
        return holders[-1]
    name = _unwrapped(path)
    if kind != "activations":
        name = name.rpartition("/")[0] or name
    return name or (_WHOLE_MODEL if path else kind)


def _unwrapped(path: str) -> str:
    return _LINEN_OUTPUT.sub("", _LINEN_COLLECTION.sub("", path))
