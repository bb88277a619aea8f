"""A checkpoint's config.json, read by type, with errors that name the key."""

import math
from collections.abc import Collection
from typing import NoReturn, TypeVar

from jaxdl._util.text import listing
from jaxdl._util.types import JsonObject
from jaxdl.layers.checks import is_size

T = TypeVar("T")

_ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu_exact"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate"), "gelu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh"), "gelu"),
    **{n: n for n in ("leaky_relu", "linear", "mish", "relu", "relu6", "sigmoid", "silu", "tanh")},
    "hardswish": "hard_swish",
    "swish": "silu",
}
_LOSSES = {
    "single_label_classification": "cross_entropy",
    "multi_label_classification": "binary_cross_entropy",
    "regression": "mse",
}


class Config:
    """Each reader takes Hugging Face's default, which serves for a key that is absent or null."""

    def __init__(self, values: JsonObject, place: str = "config.json") -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self._place = place

    def refuse(self, key: str, supported: str) -> NoReturn:
        raise ValueError(
            f"{self._place} has {key}={self.values.get(key)!r}, which is not implemented. "
            f"It must be {supported}."
        )

    def forbid(self, *keys: str) -> None:
        """Refuses these options unless they are off."""
        for key in keys:
            if self.values.get(key):
                self.refuse(key, "absent or off")

    def choice(self, key: str, default: T | None, known: Collection[T]) -> T:
        value = self.values.get(key, default)
        if value not in list(known):
            self.refuse(key, f"one of: {listing(known, limit=99)}")
        return value

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.choice(key, default, (True, False)))

    def size(self, key: str, default: int) -> int:
        if not is_size(value := self.values.get(key, default)):
            self.refuse(key, "a positive int")
        return value

    def sizes(self, key: str, default: tuple[int, ...]) -> tuple[int, ...]:
        """One int stands for as many as the default has."""
        value = self.values.get(key, default)
        value = [value] * len(default) if isinstance(value, int) else value
        if not (isinstance(value, list | tuple) and value and all(map(is_size, value))):
            self.refuse(key, "a list of positive ints")
        return tuple(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.values.get(key, default)
        if not (isinstance(value, int | float) and 0 < value < math.inf):
            self.refuse(key, "a positive number")
        return float(value)

    def rate(self, key: str, default: float) -> float:
        value = self.values.get(key, default)
        if not (isinstance(value, int | float) and 0 <= value < 1):
            self.refuse(key, "at least 0 and less than 1")
        return float(value)

    def section(self, key: str) -> "Config":
        if not isinstance(values := self.values.get(key, {}), dict):
            self.refuse(key, "an object")
        return Config(values, f"{self._place}'s {key}")

    def activation(self, key: str, default: str) -> str:
        return _ACTIVATIONS[self.choice(key, default, _ACTIVATIONS)]

    def architecture(self, *known: str) -> str:
        """The class that wrote the checkpoint. Without one it is the first, the bare model."""
        given = self.values.get("architectures") or [known[0]]
        if not isinstance(given, list) or given[0] not in known:
            self.refuse("architectures", f"a list of one of: {listing(known)}")
        return given[0]

    def labels(self) -> int:
        if self.values.get("num_labels") == 0:
            return 0
        named = len(self.section("id2label").values) if "id2label" in self.values else 2
        return self.size("num_labels", named) if "num_labels" in self.values else named

    def loss(self) -> str:
        usual = "regression" if self.labels() == 1 else "single_label_classification"
        return _LOSSES[self.choice("problem_type", usual, _LOSSES)]
