"""A network as readable JSON. Reading it imports nothing and runs no code but constructors."""

import collections
import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from jaxdl import layers, losses
from jaxdl._util.text import listing
from jaxdl._util.types import Json, JsonObject
from jaxdl.layers.activations import ACTIVATIONS
from jaxdl.layers.initializers import INITIALIZERS
from jaxdl.network.adapters import Adapters
from jaxdl.network.graph import Graph, Sequential

# A user's classes and functions, by name or by their place in the network; or just listed.
Custom: TypeAlias = Mapping[str, object] | Iterable[object] | None

_BUILT_IN: dict[str, type] = {
    **{name: getattr(layers, name) for name in layers.__all__ if name not in ("Context", "Result")},
    **{f"losses.{name}": getattr(losses, name) for name in losses.__all__},
}
_NETWORKS: dict[str, type[Graph]] = {"Graph": Graph, "Sequential": Sequential}
_FUNCTIONS = {**INITIALIZERS, **ACTIVATIONS}


def describe(net: Graph) -> JsonObject:
    """Every option is written, so a later change of a default cannot change a stored network."""
    writer = _Writer()
    described = writer.network(net, "")
    for record in writer.customs:
        if len(writer.claims[record["custom"]]) > 1:
            record["custom"] = None  # the name would not tell them apart
    return described


class _Writer:
    def __init__(self) -> None:
        self.customs: list[JsonObject] = []
        self.claims: dict[str | None, set[int]] = collections.defaultdict(set)

    def network(self, net: Graph, prefix: str) -> JsonObject:
        return {
            "network": "Sequential" if isinstance(net, Sequential) else "Graph",
            "name": net.name,
            "inputs": list(net.inputs),
            "nodes": {
                name: {"reads": list(sources), "layer": self.value(layer, prefix + name)}
                for name, (layer, *sources) in net.nodes.items()
            },
            "outputs": list(net.outputs),
            "compute_dtype": None if net.compute_dtype is None else str(net.compute_dtype),
            "remat": list(net.remat),
            "frozen": list(map(str, net._frozen)),
            "adapters": {
                path: {name: self.value(v, path) for name, v in vars(adapters).items()}
                for path, adapters in net._adapters.items()
            },
            "defaults": {k: self.value(v, prefix + k) for k, v in net.defaults.items()},
        }

    def value(self, value: Any, place: str) -> Json:
        value = value.item() if isinstance(value, np.number | np.bool_) else value
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, Graph):
            return self.network(value, f"{place}/")
        if type(value) in (tuple, list):
            items = [self.value(item, f"{place}.{n}") for n, item in enumerate(value)]
            return items if type(value) is tuple else {"list": items}
        if type(value) is dict and all(isinstance(key, str) for key in value):
            return {"dict": {k: self.value(item, f"{place}.{k}") for k, item in value.items()}}
        if isinstance(value, layers.Layer | losses.Loss) and (fields := _fields(value)) is not None:
            options = {name: self.value(v, f"{place}.{name}") for name, v in fields.items()}
            known = next((name for name, cls in _BUILT_IN.items() if cls is type(value)), None)
            return {"type": known or self.custom(type(value), place), "options": options}
        known = next((name for name, f in _FUNCTIONS.items() if f is value), None)
        return {"function": known} if known else self.custom(value, place)

    def custom(self, value: object, place: str) -> JsonObject:
        name = _name_of(value)
        record = {"custom": name if name.isidentifier() else None, "place": place}
        self.claims[record["custom"]].add(id(value))
        self.customs.append(record)
        return record


def _name_of(value: object) -> str:
    return getattr(value, "__name__", type(value).__name__)


def _fields(value: layers.Layer | losses.Loss) -> dict[str, object] | None:
    """What rebuilds a layer or a loss; None if it keeps more than its dataclass fields."""
    fields = {field.name: field for field in dataclasses.fields(value)}
    if set(vars(value)) - set(fields):
        return None
    # A Flax module's starting weights are superseded by the stored ones.
    skipped = {"variables"} if isinstance(value, layers.Flax) else set()
    return {n: getattr(value, n) for n, field in fields.items() if field.init and n not in skipped}


def build(described: JsonObject, custom: Custom) -> Graph:
    """The network that `describe` described. `custom` supplies users' classes and functions."""
    return _read(described, _by_name(custom))


def unsupplied(described: JsonObject, custom: Custom) -> list[str]:
    """The keys that `custom` lacks for `build`."""
    given = _by_name(custom)
    missing = (
        record["custom"] or record["place"]
        for record in _customs(described)
        if record["place"] not in given and record["custom"] not in given
    )
    return list(dict.fromkeys(missing))


def _by_name(custom: Custom) -> dict[str, object]:
    return dict(custom) if isinstance(custom, Mapping) else {_name_of(c): c for c in custom or ()}


def _customs(node: Json) -> Iterator[JsonObject]:
    if (
        isinstance(node, dict)
        and isinstance(node.get("place"), str)
        and set(node) == {"custom", "place"}
    ):
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _customs(child)


def _read(node: Any, given: Mapping[str, object]) -> Any:
    def read_all(items: JsonObject) -> JsonObject:
        return {name: _read(item, given) for name, item in items.items()}

    match node:
        case list():
            return tuple(_read(item, given) for item in node)
        case {"list": items}:
            return list(_read(items, given))
        case {"dict": items}:
            return read_all(items)
        case {"float": text}:
            return float(text)
        case {"function": name}:
            return _FUNCTIONS[name]
        case {"custom": name, "place": place}:
            return given[place] if place in given else given[name]
        case {"type": kind, "options": options}:
            made = _BUILT_IN[kind] if isinstance(kind, str) else _read(kind, given)
            return made if isinstance(made, layers.Layer) else made(**read_all(options))
        case {"network": kind}:
            nodes = {n: (_read(v["layer"], given), *v["reads"]) for n, v in node["nodes"].items()}
            settings = {name: node[name] for name in ("compute_dtype", "remat", "name")}
            cls = _NETWORKS[kind]
            return cls._assemble(
                node["inputs"],
                nodes,
                node["outputs"],
                node["frozen"],
                settings | read_all(node["defaults"]),
                {path: Adapters(**read_all(a)) for path, a in node.get("adapters", {}).items()},
            )
        case dict():
            raise ValueError(f"an entry with the keys {listing(node)} describes nothing")
    return node


def differences(stored: Any, current: Any, place: str = "") -> list[str]:
    """How two descriptions differ in what they compute."""
    match stored, current:
        case {"network": str()}, {"network": str()}:
            settings = [key for key in stored if key not in ("nodes", "remat")]
            found = _differences_in(settings, stored, current, place)
            was, now = stored["nodes"], current["nodes"]
            return found + _differences_in(was | now, was, now, place)
        case {"reads": list(), "layer": dict(was)}, {"reads": list(), "layer": dict(now)}:
            return _differences_in(["reads"], stored, current, place) + differences(was, now, place)
        case {"type": _, "options": dict(was)}, {"type": _, "options": dict(now)}:
            kinds = _differences_in(["type"], stored, current, place)
            was = _defaults(stored["type"], now.keys() - was.keys()) | was
            return kinds or _differences_in(was, was, now, place)
        case dict(), dict():
            return _differences_in(stored | current, stored, current, place)
    return [] if stored == current else [f"{place} was {stored!r} and is now {current!r}"]


def _defaults(kind: str, added: Collection[str]) -> JsonObject:
    """The defaults of options added since a network was stored, which keep its old behaviour."""
    known = isinstance(kind, str) and dataclasses.is_dataclass(_BUILT_IN.get(kind))
    fields = dataclasses.fields(_BUILT_IN[kind]) if known else ()
    return {f.name: _Writer().value(f.default, f.name) for f in fields if f.name in added}


def _differences_in(
    keys: Iterable[str], stored: Mapping[str, Json], current: Mapping[str, Json], place: str
) -> list[str]:
    found = []
    for key in keys:
        inner = f"{place} {key}".strip()
        if key in stored and key in current:
            found += differences(stored[key], current[key], inner)
        else:
            found.append(f"{inner} is {'gone' if key in stored else 'new'}")
    return found
