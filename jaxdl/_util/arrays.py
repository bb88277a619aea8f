"""Moving arrays, random keys among them, between devices and the host."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxdl._util.types import Array, ArrayLike


def is_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_host(array: ArrayLike) -> np.ndarray:
    """The whole array. If it is split over several processes, all of them must ask."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array, order="C")


def from_host(array: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    """Each process copies only the parts that its own devices hold."""
    return jax.make_array_from_callback(array.shape, sharding, lambda index: np.array(array[index]))


def on_key_data(move: Callable[..., Array]) -> Callable[..., Any]:
    """Lets a function that moves an array about take a key too, which NumPy cannot hold."""

    def moved(leaf: Array, *others: object) -> Array:
        if not is_key(leaf):
            return move(leaf, *others)
        data: Any = move(jax.random.key_data(leaf), *others)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))

    return moved
