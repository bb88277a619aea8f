"""Figures as the plain data that a chart takes, thinned to what it can show."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from jaxdl._util.types import JsonObject

T = TypeVar("T")

View = JsonObject  # what the page is sent
Columns = dict[str, list[float | None]]


def to_json(view: object) -> str:
    """Safe inside a script element too, which only a `<` could end."""
    return json.dumps(view, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")


def names_in(rows: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def columns(rows: Sequence[Mapping[str, float | None]]) -> Columns:
    """A list for each name that ever has a number."""
    names = names_in((n for n, v in row.items() if isinstance(v, int | float)) for row in rows)
    return {name: [short(row.get(name)) for row in rows] for name in names}


def short(value: float | None) -> float | None:
    """With the digits that a chart can use; None, a gap, for what is not finite."""
    if value is None or isinstance(value, int):
        return value
    if not math.isfinite(value):
        return None
    rounded = float(f"{value:.5g}")
    return value if value < rounded and rounded in (1, 100) else rounded  # not a perfect score


def thinned(items: Sequence[T], limit: int) -> Sequence[T]:
    """Evenly spaced, with the last."""
    return items[:: -math.ceil(len(items) / limit)][::-1]
