"""Records as strict JSON, in which "nan", "inf" and "-inf" stand for those floats."""

import dataclasses
import json
import math
from collections.abc import Hashable, Iterable

from jaxdl._util.types import JsonObject
from jaxdl.stats.config import KINDS
from jaxdl.stats.records import GarbageCollection, Memory, Performance, Report, RunInfo, Summary

_PARTS = {"performance": Performance, "memory": Memory, "garbage_collection": GarbageCollection}
_FIGURES = ("update_ratios", "learning_rates", "sharing", "scalars")


def to_json(value: object) -> str:
    """Fields that are None are left out."""
    return json.dumps(_plain(value), allow_nan=False, separators=(",", ":"))


def _plain(value: object) -> object:
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Summary):  # the bulk of a report: its counts need no visit
        return {
            name: _plain(item) if isinstance(item, float) else item
            for name, item in vars(value).items()
            if item is not None
        }
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if dataclasses.is_dataclass(value):
        return {name: _plain(item) for name, item in vars(value).items() if item is not None}
    return value


def report_from_json(text: str) -> Report:
    return _report(json.loads(text))


def reports_from_json(text: str) -> list[Report]:
    return [_report(fields) for fields in json.loads(text)]


def _report(fields: JsonObject) -> Report:
    fields["loss"] = float(fields["loss"])
    _check_numbers([fields["step"], fields["time"]])
    for kind in KINDS:
        fields[kind] = {path: _summary(found) for path, found in fields[kind].items()}
    for name in _FIGURES:
        fields[name] = as_floats(fields[name])
    for name, record in _PARTS.items():
        if name in fields:
            _check_numbers(value for key, value in fields[name].items() if key != "devices")
            fields[name] = record(**fields[name])
    return Report(**fields)


def info_from_json(text: str) -> RunInfo:
    info = RunInfo(**json.loads(text))
    for node in info.model.get("nodes", ()):
        if not isinstance(node["path"], Hashable) or not {"layer", "inputs"} <= node.keys():
            raise ValueError("a node of its model lacks its 'path', 'layer' or 'inputs'")
    for shapes in info.shapes.values():
        _check_numbers(size for shape in shapes.values() for size in shape)
    if any(isinstance(value, dict | list) for value in info.settings.values()):
        raise TypeError("a setting is neither a number nor a text")
    return info


def as_floats(figures: dict[str, str | float]) -> dict[str, float]:
    return {name: float(value) for name, value in figures.items()}


def _summary(fields: JsonObject) -> Summary:
    for name, value in fields.items():
        if name in ("shape", "histogram"):
            fields[name] = tuple(value)
            _check_numbers(value)
        elif not isinstance(value, int):
            fields[name] = float(value)
    return Summary(**fields)


def _check_numbers(values: Iterable[object]) -> None:
    """Files of the first release have no checksums, and a wrong type would fail far from here."""
    if others := set(map(type, values)) - {int, float}:
        raise TypeError(f"it has a {others.pop().__name__} in place of a number")
