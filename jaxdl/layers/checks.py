"""Checks of layers' options and of their inputs' shapes."""

from collections.abc import Callable, Collection, Mapping
from typing import TypeAlias

import jax
import numpy as np

from jaxdl._util import masking
from jaxdl._util.options import is_int
from jaxdl._util.text import did_you_mean, listing
from jaxdl._util.types import Shaped

Function: TypeAlias = Callable[..., jax.Array]


def look_up(value: str | Function, known: Mapping[str, Function], what: str) -> Function:
    if callable(value):
        return value
    if not isinstance(value, str) or value not in known:
        raise ValueError(
            f"Unknown {what} {value!r}.{did_you_mean(value, known)} "
            f"Give a function or one of: {listing(sorted(known), limit=99)}."
        )
    return known[value]


def is_size(value: object) -> bool:
    return is_int(value) and int(value) > 0


def check_sizes(layer: object, *fields: str) -> None:
    """Raises unless these fields are positive ints, and stores them as plain ones."""
    for field in fields:
        value = getattr(layer, field)
        if not is_size(value):
            raise ValueError(
                f"{type(layer).__name__}: {field} must be a positive int, got {value!r}."
            )
        object.__setattr__(layer, field, int(value))


def check_choice(layer: object, field: str, choices: Collection[str]) -> None:
    value = getattr(layer, field)
    if value not in choices:
        raise ValueError(
            f"{type(layer).__name__}: {field} must be one of {listing(choices)}, got {value!r}."
            + did_you_mean(value, choices)
        )


def store_tuples(layer: object, *fields: str) -> None:
    """Stores lists as tuples, so that the layer stays immutable and hashable."""

    def frozen(value: object) -> object:
        return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value

    for field in fields:
        object.__setattr__(layer, field, frozen(getattr(layer, field)))


def expect_rank(x: Shaped, *axes: str) -> None:
    if len(x.shape) != len(axes):
        images = axes[-1] == "channels" and len(x.shape) == len(axes) - 1
        hint = " Add an axis: x[..., None] for one channel, x[None] for one row." if images else ""
        raise ValueError(f"it takes ({', '.join(axes)}), got shape {x.shape}.{hint}")


def refuse_where(bad: jax.Array, y: jax.Array, problem: str) -> jax.Array:
    """Raises if any entry is `bad`. Under a trace that cannot be known, so `y` gets NaN there."""
    if isinstance(bad, jax.core.Tracer):
        return masking.fill(y, ~bad, float("nan"))
    if (rows := np.nonzero(np.asarray(bad))[0]).size:
        raise ValueError(f"row {rows[0]} {problem}")
    return y


def feature_count(x: Shaped) -> int:
    if len(x.shape) < 2:
        raise ValueError(
            f"it takes (batch, ..., features), got shape {x.shape}. "
            "For one feature, add the axis: x[:, None]."
        )
    return x.shape[-1]
