"""save and load: a folder with the architecture as JSON and the weights as safetensors."""

import dataclasses
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors.numpy import save_file

from jaxdl import data
from jaxdl._util import formats, paths, trees
from jaxdl._util.files import local_path
from jaxdl._util.text import listing
from jaxdl.data.tables import is_table
from jaxdl.inference.prediction import predict
from jaxdl.layers import BatchNorm, Layer
from jaxdl.layers.base import BuiltIn, Params, State
from jaxdl.network import config
from jaxdl.network.graph import Graph
from jaxdl.network.weights import read_safetensors

VERSION = 1
_MANIFEST = "model.json"
_PART = re.compile(r"(weights|vectorizer|model)-[0-9a-f]{12}(\.safetensors|\.json)?")


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """What `load` returns."""

    net: Graph
    params: Params = dataclasses.field(repr=False)
    state: State = dataclasses.field(repr=False)
    vectorizer: Any = None

    def predict(self, inputs: Any, **options: Any) -> Any:
        """As `jaxdl.predict`. A table goes through the vectorizer first, if there is one."""
        if self.vectorizer is not None and is_table(inputs):
            inputs = self.vectorizer.transform(inputs, labels=False)
        return predict(self.net, self.params, self.state, inputs, **options)


def save(
    path: str | os.PathLike[str],
    net: Graph,
    params: Params,
    state: State,
    *,
    vectorizer: Any = None,
) -> None:
    """Writes a model to the folder `path`, replacing one that is there.

    At every moment the folder holds the whole old model or the whole new one: the new parts are
    written beside the old, and one rename of model.json switches over.
    """
    folder = local_path(path)
    _check_variables(net, params, state)
    if (folder / _MANIFEST).exists():
        try:
            _manifest(folder)
        except formats.FormatError as error:
            if error.reason == "foreign":
                raise
    arrays: dict[str, np.ndarray] = {}
    variables = {
        "params": trees.pack(params, arrays, "params"),
        "state": trees.pack(state, arrays, "state"),
    }
    token = secrets.token_hex(6)
    manifest = {
        **formats.header("model", VERSION),
        "network": config.describe(net),
        "weights": f"weights-{token}.safetensors",
        "vectorizer": None if vectorizer is None else f"vectorizer-{token}",
        **variables,
        "checksums": {name: _checksum(array) for name, array in arrays.items()},
    }
    folder.mkdir(parents=True, exist_ok=True)
    staged = folder / f"model-{token}.json"
    staged.write_text(json.dumps(manifest, indent=1, ensure_ascii=False), encoding="utf-8")
    save_file(arrays, folder / manifest["weights"])
    shutil.copymode(staged, folder / manifest["weights"])  # safetensors leaves it owner-only
    if vectorizer is not None:
        vectorizer.save(folder / manifest["vectorizer"])
    for part in folder.glob(f"*-{token}*"):
        _sync(part)
    staged.replace(folder / _MANIFEST)
    for part in folder.iterdir():
        if _PART.fullmatch(part.name) and token not in part.name:
            shutil.rmtree(part) if part.is_dir() else part.unlink()


def load(
    path: str | os.PathLike[str], *, custom: Mapping[str, Any] | Iterable[Any] | None = None
) -> Model:
    """Reads a model that `save` wrote. Nothing is imported or unpickled.

    Args:
      custom: your own layer classes and functions, as a list or by name. A lambda or a Flax module
        is given under the key that the error asks for.

    Raises:
      FormatError: the folder is foreign, damaged or of a newer format, as its `reason` says.
    """
    folder = local_path(path)
    manifest = _manifest(folder)
    try:
        net = config.build(manifest["network"], custom)
        arrays = read_safetensors(_part(folder, manifest["weights"]))
        for name, checksum in manifest["checksums"].items():
            if _checksum(arrays[name]) != checksum:
                raise ValueError(f"{name!r} does not have the checksum that was stored")
        params, state = (trees.unpack(manifest[name], arrays) for name in ("params", "state"))
        vectorizer = manifest["vectorizer"] and _part(folder, manifest["vectorizer"])
    except config.MissingCustomError:
        raise
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        why = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        doubt = "; or custom= does not match what was saved" if custom else ""
        raise formats.damaged("model", folder, f"{why}{doubt}") from error
    params, state = jax.tree.map(_on_device, (params, state))
    return Model(net, params, state, vectorizer and data.Vectorizer.load(vectorizer))


def _on_device(leaf: Any) -> Any:
    """Left on the host if JAX would narrow it, so that float64 weights come back whole."""
    fits = isinstance(leaf, np.ndarray) and jax.dtypes.canonicalize_dtype(leaf.dtype) == leaf.dtype
    return jax.device_put(leaf) if fits else leaf


def _checksum(array: np.ndarray) -> str:
    return f"{array.dtype}{list(array.shape)} {trees.checksum(array):08x}"


def _manifest(folder: Path) -> dict[str, Any]:
    if not folder.exists():
        raise FileNotFoundError(f"There is no model at {folder}: the folder does not exist.")
    if not (folder / _MANIFEST).is_file():
        if folder.is_dir() and any(_PART.fullmatch(part.name) for part in folder.iterdir()):
            raise formats.damaged("model", folder, f"{_MANIFEST} is missing")
        raise formats.foreign("model", folder, f"it is not a folder with a {_MANIFEST}")
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
    except ValueError as error:
        raise formats.damaged("model", folder, f"{_MANIFEST} is not JSON ({error})") from error
    formats.check_header(manifest, "model", VERSION, folder)
    return manifest


def _part(folder: Path, name: str) -> Path:
    if not _PART.fullmatch(name) or not (folder / name).exists():
        raise ValueError(f"its part {name!r} is missing")
    return folder / name


def _sync(part: Path) -> None:
    """Forces it to disk, so that after a power cut model.json names nothing half written."""
    for file in filter(Path.is_file, (part, *part.rglob("*"))):
        with file.open("rb+") as handle:
            os.fsync(handle.fileno())


def _check_variables(net: Graph, params: Params, state: State) -> None:
    if not (isinstance(net, Graph) and isinstance(params, Mapping) and isinstance(state, Mapping)):
        raise TypeError("save takes (path, net, params, state), the last two as dicts.")
    lacking = [
        owner
        for owner, step in net.plan.owners.items()
        if (isinstance(step.layer, BuiltIn) and type(step.layer).init is not Layer.init)
        and not (
            paths.get(params, owner)
            and (paths.get(state, owner) or not isinstance(step.layer, BatchNorm))
        )
    ]
    if lacking:
        raise ValueError(f"Cannot save: the params or the state of {listing(lacking)} are missing.")
