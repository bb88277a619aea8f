"""The tensors of a checkpoint's safetensors files, read one at a time."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

_FLOATS = ("F32", "BF16", "F16", "F64")


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[safe_open]:
    try:
        # Not mapped into memory, where the file would lie beside the arrays made from it.
        with safe_open(file, framework="numpy", backend="pread") as opened:
            yield opened
    except SafetensorError as error:
        raise ValueError(f"{file} is not a whole safetensors file ({error}).") from None


class Tensors:
    """`shapes` has each tensor's name, as respelt by the regular expressions in `spellings`."""

    def __init__(self, files: Sequence[Path], spellings: Mapping[str, str]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, tuple[Path, str]] = {}
        for file in files:
            with _opened(file) as opened:
                for stored in opened.offset_keys():
                    name = stored
                    for pattern, replacement in spellings.items():
                        name = re.sub(pattern, replacement, name)
                    if name in self._places:
                        raise ValueError(f"The checkpoint holds {name!r} twice.")
                    self._places[name] = file, stored
                    self.shapes[name] = tuple(opened.get_slice(stored).get_shape())

    def stored_name(self, name: str) -> str:
        return self._places[name][1] if name in self._places else name

    def read(self, name: str) -> np.ndarray:
        file, stored = self._places[name]
        with _opened(file) as opened:
            if (dtype := opened.get_slice(stored).get_dtype()) not in _FLOATS:
                raise ValueError(
                    f"{stored!r} is stored as {dtype}, and quantised weights are not implemented. "
                    "Use a checkpoint in float32, bfloat16 or float16."
                )
            return opened.get_tensor(stored)

    def equal(self, name: str, other: str) -> bool:
        return np.array_equal(self.read(name), self.read(other))

    def fall_back(self, name: str, other: str) -> None:
        """Forgets `other`, which takes the place of `name` if that is not stored."""
        if other in self.shapes:
            self.shapes.setdefault(name, self.shapes.pop(other))
            self._places.setdefault(name, self._places.pop(other))
