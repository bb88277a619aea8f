"""Records as strict JSON, in which "nan", "inf" and "-inf" stand for those floats."""

import dataclasses
import json
import math
from typing import Any

from jaxdl.stats.config import KINDS
from jaxdl.stats.records import GarbageCollection, Memory, Performance, Report, Summary

_PARTS = {"performance": Performance, "memory": Memory, "garbage_collection": GarbageCollection}
_FIGURES = ("update_ratios", "learning_rates", "sharing", "scalars")


def to_json(value: Any) -> str:
    """Fields that are None are left out."""
    return json.dumps(_plain(value), allow_nan=False, separators=(",", ":"))


def _plain(value: Any) -> Any:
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
    fields = json.loads(text)
    fields["loss"] = float(fields["loss"])
    for kind in KINDS:
        fields[kind] = {path: _summary(found) for path, found in fields[kind].items()}
    for name in _FIGURES:
        fields[name] = as_floats(fields[name])
    for name, record in _PARTS.items():
        if name in fields:
            fields[name] = record(**fields[name])
    return Report(**fields)


def as_floats(figures: dict[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in figures.items()}


def _summary(fields: dict[str, Any]) -> Summary:
    for name, value in fields.items():
        if isinstance(value, str):
            fields[name] = float(value)
        elif isinstance(value, list):
            fields[name] = tuple(value)
    return Summary(**fields)
