"""Copies weights from elsewhere into a network's params and state."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxdl._util import paths
from jaxdl._util.files import local_path
from jaxdl._util.text import did_you_mean, listing
from jaxdl._util.types import KeyPath, PyTree
from jaxdl._util.warning import warn
from jaxdl.data.types import Inputs
from jaxdl.layers.base import Params, State
from jaxdl.network import feeding, shapes, torch_flattening, torch_weights
from jaxdl.network.graph import Graph

_MAX_LISTED = 20
Weights: TypeAlias = Mapping[str, PyTree] | tuple[Params, State] | str | os.PathLike[str]
Rename: TypeAlias = Mapping[str, str] | Callable[[str], str] | None


def load_weights(
    net: Graph,
    params: Params,
    state: State,
    source: Weights,
    *,
    rename: Rename = None,
    from_torch: bool = False,
    reorder_flattened: bool | Inputs = None,
    allow_missing: str | Iterable[str] = (),
    allow_extra: str | Iterable[str] = (),
) -> tuple[Params, State]:
    """New `(params, state)` with the values of `source`, cast to the dtypes that they replace.

    Anything missing, extra or misshapen is an error; one message lists the first 20 of them.

    Args:
      net, params, state: the network and its freshly initialised variables.
      source: a mapping of names to arrays, flat or nested; another network's `(params, state)`; or
        the path of a safetensors file. A "." in a name counts as a "/".
      rename: regular expressions and their replacements, applied in order to the source's names;
        or a function from name to name.
      from_torch: take PyTorch's names (weight, running_mean, running_var) and its axis orders for
        dense and convolution kernels, and drop num_batches_tracked. The weights of its RNN, LSTM,
        GRU and MultiheadAttention are regrouped; a stack fills consecutive recurrent layers.
      reorder_flattened: PyTorch flattens images channels first, so weights that follow a `Flatten`,
        or precede a `Reshape` into an image, have another order. True reorders them; so do sample
        inputs, which an error asks for where sizes are unknown. False leaves them, and so does
        None, with a warning.
      allow_missing: globs of paths that keep their fresh values if the source lacks them.
      allow_extra: globs of renamed names to leave out of the source.
    """
    if not from_torch and reorder_flattened is not None and reorder_flattened is not False:
        raise ValueError("reorder_flattened= is for PyTorch's weights. Pass from_torch=True too.")
    targets = paths.flatten(params) | paths.flatten(state)
    if len(targets) < len(jax.tree.leaves((params, state))):
        raise ValueError(
            "A layer has a param and a state of the same name; they cannot be told apart."
        )
    values: dict[str, np.ndarray] = {}
    origins: dict[str, str] = {}
    for name, value in _read(source).items():
        path = _renamed(name, rename).replace(".", "/")
        if from_torch and path.endswith("/num_batches_tracked"):
            continue
        if from_torch:
            path, value = torch_weights.translate(net.plan, targets, path, value)
        if path in values:
            raise ValueError(f"Both {origins[path]!r} and {name!r} would be loaded into {path!r}.")
        values[path], origins[path] = value, name

    for path in paths.select(values, allow_extra, "weight of the source"):
        del values[path]
    if from_torch:
        _replace(values, origins, torch_weights.regrouped(net.plan, targets, values))
    optional = paths.select(targets, allow_missing, "weight of the network")
    missing = [path for path in targets if path not in values and path not in optional]
    problems = [f"{path!r} is missing." for path in missing]
    for path, value in values.items():
        came = repr(path) if origins[path] == path else f"{origins[path]!r}, as {path!r},"
        if path not in targets:
            problems.append(f"{came} is extra.{did_you_mean(path, missing)}")
        elif value.shape != targets[path].shape:
            problems.append(f"{came} has shape {value.shape}, expected {targets[path].shape}.")
    if problems:
        lines = "".join(f"\n- {problem}" for problem in problems[:_MAX_LISTED])
        raise ValueError(
            f"The weights do not fit the network, in {len(problems)} place(s). See rename=, "
            f"from_torch=, allow_missing= and allow_extra=.{lines}"
        )
    if from_torch and reorder_flattened is not False:
        _reorder(net, values, reorder_flattened)

    def take(keys: KeyPath, old: jax.Array) -> jax.Array:
        return jnp.asarray(values.get(paths.path_of(keys), old), old.dtype)

    return jax.tree.map_with_path(take, params), jax.tree.map_with_path(take, state)


def _replace(
    values: dict[str, np.ndarray], origins: dict[str, str], converted: list[torch_weights.Converted]
) -> None:
    """Puts each converted weight in the place of its sources."""
    for source in {source for one in converted for source in one.sources}:
        del values[source]
    for path, value, sources in converted:
        name = origins[sources[0]]
        if path in values:
            raise ValueError(f"Both {origins[path]!r} and {name!r} would be loaded into {path!r}.")
        values[path], origins[path] = value, name


def _reorder(net: Graph, values: dict[str, np.ndarray], option: bool | Inputs) -> None:
    """Does what `reorder_flattened` asks for, in place."""
    if isinstance(option, str | int | float) and option is not True:
        raise TypeError(f"reorder_flattened takes True, False or sample inputs, got {option!r}.")
    has_sample = option is not None and option is not True
    sampled = shapes.infer(net.plan, feeding.as_batch(option)).values if has_sample else None
    found = torch_flattening.reorderings(net.plan, values, sampled)
    if option is None:
        if places := [repr(one.path) for one in found if one.certain]:
            warn(
                f"PyTorch orders an image's values channels first, and {listing(places)} channels "
                "last, so with these weights the network may not compute what PyTorch does. Pass "
                "reorder_flattened=True to reorder them, or reorder_flattened=False if you see to "
                "that yourself."
            )
        return
    for one in found:
        if one.obstacles:
            raise ValueError(f"Cannot reorder the weights for {one.path!r}: {one.obstacles[0]}.")
    for move in set().union(*(one.moves for one in found)):  # a shared layer's moves come twice
        values[move.path] = move.applied(values[move.path])


def read_safetensors(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    try:
        with safe_open(path, framework="numpy") as file:
            return {name: file.get_tensor(name) for name in file.offset_keys()}
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from error


def write_safetensors(path: os.PathLike[str], arrays: dict[str, np.ndarray]) -> None:
    """A failure of the disk is an OSError, of which safetensors keeps only the text."""
    try:
        save_file(arrays, path)
    except SafetensorError as error:
        if code := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1])), os.fspath(path)) from error
        raise


def _read(source: Weights) -> dict[str, np.ndarray]:
    if isinstance(source, str | os.PathLike):
        return read_safetensors(local_path(source))
    parts = source if isinstance(source, tuple) else (source,)
    if not all(isinstance(part, Mapping) for part in parts):
        raise TypeError(
            "source must be a mapping, (params, state) or the path of a safetensors file, "
            f"got {type(source).__name__}."
        )
    return {name: np.asarray(a) for part in parts for name, a in paths.flatten(dict(part)).items()}


def _renamed(name: str, rename: Rename) -> str:
    if callable(rename):
        return rename(name)
    for pattern, replacement in (rename or {}).items():
        name = re.sub(pattern, replacement, name)
    return name
