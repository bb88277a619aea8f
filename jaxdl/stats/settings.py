"""What tells one run from another, as plain data by name."""

import dataclasses
import math
import os
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxdl._util.arrays import is_key
from jaxdl.stats.learning_rates import ALL

Setting = str | int | float | bool | None
Settings = dict[str, Setting]

_LONGEST_TEXT = 120


@dataclasses.dataclass
class Stretch:
    """The steps from a run's start, or from a resume, up to the next resume.

    Attributes:
      after: the step that it goes on from; -1 for the first.
      given: the settings that it trained with.
      rates: the run's highest so far, of which one last rose at the step `peak`.
    """

    after: int
    given: Settings
    rates: Settings = dataclasses.field(default_factory=dict)
    peak: int = -1

    @property
    def settings(self) -> Settings:
        return self.given | self.rates | self.given  # a user's own "learning_rate" stays

    def note_rates(self, step: int, rates: Mapping[str, float]) -> bool:
        """Whether one is the highest yet."""
        highest = _with_highest_rates(self.rates, rates)
        if has_risen := highest != self.rates:
            self.rates, self.peak = highest, max(step, self.peak)
        return has_risen


def as_settings(given: Mapping[str, object] | None) -> Settings:
    """Nested mappings give names such as "optimizer.decay". Other objects become text."""
    if not isinstance(given, Mapping | None):
        raise TypeError(f"settings must be a dict such as {{'rate': 1e-3}}, got {given!r}.")
    found: Settings = {}
    for name, value in (given or {}).items():
        if not isinstance(name, str):
            raise TypeError(f"settings must be named by strings, got {name!r}.")
        if isinstance(value, Mapping):
            found |= as_settings({f"{name}.{key}": inner for key, inner in value.items()})
        else:
            found[name] = _setting(value)
    return found


def _setting(value: object) -> Setting:
    if isinstance(value, np.generic | np.ndarray | jax.Array) and not value.ndim:
        if jnp.issubdtype(value.dtype, jnp.floating):
            value = float(str(np.asarray(value)))  # the float32 nearest to 0.001 gives 0.001 again
        elif not is_key(value):
            value = value.item()
    if isinstance(value, int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return as_text(value)


def options_of(record: object) -> dict[str, object]:
    """The fields of a dataclass that are set, without its name."""
    fields = dataclasses.fields(record) if dataclasses.is_dataclass(record) else ()
    values = {field.name: getattr(record, field.name, None) for field in fields if field.repr}
    return {name: v for name, v in values.items() if v is not None and name != "name"}


def as_text(value: object) -> str:
    """For people to read, and the same in every run: functions and modules go by their names."""
    if isinstance(value, str | os.PathLike):
        return str(value)
    if name := getattr(value, "__name__", None):
        return str(name)
    if isinstance(value, tuple | list):
        text = f"({', '.join(map(as_text, value))})"
    elif dataclasses.is_dataclass(value):
        defaults = {field.name: field.default for field in dataclasses.fields(value)}
        texts = {name: as_text(option) for name, option in options_of(value).items()}
        changed = [f"{name}={t}" for name, t in texts.items() if t != as_text(defaults[name])]
        text = type(value).__name__ + (f"({', '.join(changed)})" if changed else "")
    else:
        text = str(value)
    return type(value).__name__ if " at 0x" in text or len(text) > _LONGEST_TEXT else text


def _with_highest_rates(settings: Settings, rates: Mapping[str, float]) -> Settings:
    """A schedule has no one rate, so runs are told apart by the highest of each group."""
    found = dict(settings)
    for group, rate in rates.items():
        name = "learning_rate" if group == ALL else f"learning_rate.{group}"
        known = found.get(name, -math.inf)
        if math.isfinite(rate) and isinstance(known, int | float):
            found[name] = max(known, float(f"{rate:.6g}"))
    return found
