"""Splits a function's arguments into the leaves to check and everything else."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdl._util import paths
from jaxdl._util.arrays import is_key, on_key_data
from jaxdl._util.text import listing
from jaxdl._util.types import Array, PyTree
from jaxdl.gradcheck.options import Options


@dataclasses.dataclass(frozen=True)
class Subject:
    """A scalar `function(*trees, *data)`, to be checked with respect to `trees`.

    Attributes:
      trees: by the prefix of their leaves' paths, which may be empty.
      frozen: paths, or globs, under which leaves get no gradient by design.
      bare_floats_are_settings: whether a tree that is just a Python float is held constant.
    """

    function: Callable[..., object]
    trees: Mapping[str, PyTree]
    data: tuple[PyTree, ...] = ()
    frozen: Iterable[str] = ()
    bare_floats_are_settings: bool = False


@dataclasses.dataclass(frozen=True)
class Leaf:
    """A leaf of the checked trees. It is `Problem.variables[slot]`, or is skipped for a reason."""

    path: str
    shape: tuple[int, ...]
    slot: int | None
    skip_reason: str | None


class Problem:
    """The subject as a function of two flat lists of arrays, `variables` and `constants`.

    All floats are cast to the check's dtype, so it must be built where that dtype is enabled.
    """

    def __init__(self, subject: Subject, options: Options) -> None:
        self._function = subject.function
        self._flat, self._structure = jax.tree.flatten((*subject.trees.values(), *subject.data))
        self.leaves = _sort_leaves(subject, options)
        self._variable_at = [n for n, leaf in enumerate(self.leaves) if leaf.slot is not None]
        self._constant_at = sorted(
            {n for n, x in enumerate(self._flat) if _is_array(x)} - set(self._variable_at)
        )
        self.variables, self.constants = (
            [_place(self._flat[n], options.dtype) for n in places]
            for places in (self._variable_at, self._constant_at)
        )

    def __call__(self, variables: Sequence[Array], constants: Sequence[Array]) -> jax.Array:
        flat = list(self._flat)
        places = (*self._variable_at, *self._constant_at)
        for n, array in zip(places, (*variables, *constants), strict=True):
            flat[n] = array
        return _as_scalar(self._function(*jax.tree.unflatten(self._structure, flat)))


def is_real_array(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and _is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)


def _is_array(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | np.floating)


def _place(leaf: Any, dtype: np.dtype) -> jax.Array:
    """On the default device, by way of the host: the leaf's own device may lack float64."""
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError("A gradient check needs concrete values; call it outside jit and vmap.")
    if isinstance(leaf, float) or is_real_array(leaf):
        return jax.device_put(np.asarray(leaf).astype(dtype))
    return on_key_data(lambda array: jax.device_put(np.asarray(array)))(leaf)


def _sort_leaves(subject: Subject, options: Options) -> list[Leaf]:
    found = [
        ("/".join(filter(None, (prefix, paths.path_of(keys)))) or "params", keys, value)
        for prefix, tree in subject.trees.items()
        for keys, value in jax.tree.leaves_with_path(tree)
    ]
    excluded = set(paths.select((path for path, *_ in found), options.exclude_params, "parameter"))
    frozen = set(subject.frozen)
    has_arrays = any(is_real_array(value) for *_, value in found)

    def is_setting(keys: Sequence[object]) -> bool:
        """A Python float that is a module's field, such as a dropout rate, or an op's option."""
        if not keys:
            return subject.bare_floats_are_settings
        return any(isinstance(key, jax.tree_util.GetAttrKey) for key in keys)

    def skip_reason(path: str, keys: Sequence[object], value: Any) -> str | None:
        if path in excluded:
            return "excluded"
        if any(paths.matches(path, glob) for glob in frozen):
            return "frozen"
        if is_real_array(value):
            return None if value.size else "empty"
        if isinstance(value, float):
            return "a Python float" if has_arrays and is_setting(keys) else None
        if not _is_array(value):
            return "not an array"
        if jnp.issubdtype(value.dtype, jnp.complexfloating):
            raise TypeError(
                f"{path!r} is complex. Check a function of its real and imaginary parts, or name "
                "it in exclude_params."
            )
        return "a key" if is_key(value) else str(value.dtype)

    leaves, slots = [], 0
    for path, keys, value in found:
        reason = skip_reason(path, keys, value)
        shape = tuple(value.shape) if _is_array(value) else ()
        leaves.append(Leaf(path, shape, None if reason else slots, reason))
        slots += reason is None
    if not slots:
        skipped = listing(f"{leaf.path} ({leaf.skip_reason})" for leaf in leaves)
        raise ValueError(
            f"There is nothing to check: no floating-point leaf is left. Skipped: {skipped}."
        )
    return leaves


def _as_scalar(value: object) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | float):
        raise TypeError(
            f"The function must return one real scalar, got {type(value).__name__}. Return the "
            "loss alone, or use check_vjp for a function with several outputs."
        )
    value = jnp.asarray(value)
    if value.shape or not jnp.issubdtype(value.dtype, jnp.floating):
        raise TypeError(
            f"The function must return one real scalar, got {value.dtype} of shape {value.shape}. "
            "Use check_vjp for a function that returns arrays."
        )
    return value
