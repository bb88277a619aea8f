"""The options that all checks share, and the pass rule."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

import jax.numpy as jnp
import numpy as np

from jaxdl._util.options import is_int
from jaxdl._util.text import did_you_mean, listing
from jaxdl._util.types import DTypeLike

_DEFAULTS = {
    "float64": {"epsilon": 1e-6, "max_rel_error": 1e-5, "min_abs_error": 1e-8},
    "float32": {"epsilon": 1e-3, "max_rel_error": 1e-3, "min_abs_error": 1e-5},
    "float16": {"epsilon": 3e-2, "max_rel_error": 2e-2, "min_abs_error": 1e-3},
    "bfloat16": {"epsilon": 1e-1, "max_rel_error": 5e-2, "min_abs_error": 1e-2},
}


class CheckOptions(TypedDict, total=False):
    """The options as users give them. None stands for the default."""

    dtype: DTypeLike | None
    epsilon: float | None
    max_rel_error: float | None
    min_abs_error: float | None
    exclude_params: str | Iterable[str] | None
    max_per_param: int | None
    directions: int | None
    seed: int | None
    refine: bool | None
    exit_on_first_error: bool | None
    verbose: bool | None
    progress: bool | None
    memory_budget: int | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The options with their defaults filled in. `check_function` describes them."""

    dtype: np.dtype
    epsilon: float
    max_rel_error: float
    min_abs_error: float
    exclude_params: str | Iterable[str] = ()
    max_per_param: int | None = None
    directions: int | None = None
    seed: int = 0
    refine: bool = True
    exit_on_first_error: bool = False
    verbose: bool = False
    progress: bool = True
    memory_budget: int = 256 << 20

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            # Text, as from a config file, would fail with no name or count as True.
            if field.type in (float, bool) and isinstance(value, str):
                raise TypeError(f"{field.name} must be a {field.type.__name__}, got {value!r}.")
        for name, limit in (("epsilon", 0.1), ("max_rel_error", 0.25)):
            if not 0 < getattr(self, name) <= limit:
                raise ValueError(f"{name} must be in (0, {limit}], got {getattr(self, name)}.")
        if not 0 <= self.min_abs_error < np.inf:
            raise ValueError(f"min_abs_error must be finite and >= 0, got {self.min_abs_error}.")
        _check_integer("seed", self.seed, 0)
        _check_integer("memory_budget", self.memory_budget, 1)
        for name in ("max_per_param", "directions"):
            if getattr(self, name) is not None:
                _check_integer(name, getattr(self, name), 1)
        if self.max_per_param is not None and self.directions is not None:
            raise ValueError(
                "max_per_param samples entries, while directions moves all of them. Pass only one."
            )

    def line_count(self, size: int) -> int:
        """How many entries or directions to check in a leaf of this size."""
        return min(size, self.directions or self.max_per_param or size)

    def agree(self, analytic: np.ndarray, numeric: np.ndarray) -> np.ndarray:
        """Deeplearning4j's rule. NaN and infinity never satisfy it."""
        close = relative_error(analytic, numeric) <= self.max_rel_error
        return close | (abs(analytic - numeric) < self.min_abs_error)

    def tolerance(self, analytic: np.ndarray) -> np.ndarray:
        """About the largest difference from `analytic` that the rule accepts."""
        return np.maximum(2 * self.max_rel_error * abs(analytic), self.min_abs_error)


def parse(given: Mapping[str, object]) -> Options:
    known = [field.name for field in dataclasses.fields(Options)]
    for name in given:
        if name not in known:
            raise TypeError(
                f"Unknown option {name!r}. There are: {listing(known, len(known))}."
                + did_you_mean(name, known)
            )
    chosen: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    dtype = jnp.dtype(chosen.get("dtype", np.float64))
    if dtype.name not in _DEFAULTS:
        raise ValueError(f"dtype must be one of {listing(_DEFAULTS)}, got {dtype.name}.")
    return Options(**{**_DEFAULTS[dtype.name], **chosen, "dtype": dtype})


def relative_error(analytic: np.ndarray, numeric: np.ndarray) -> np.ndarray:
    """|a - n| / (|a| + |n|), and 0 where both are 0."""
    size = abs(analytic) + abs(numeric)
    return abs(analytic - numeric) / np.where(size == 0, 1, size)


def _check_integer(name: str, value: object, least: int) -> None:
    if not is_int(value):
        raise TypeError(f"{name} must be an int, got {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}.")
