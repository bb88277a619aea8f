"""Random keys among plain arrays."""

from collections.abc import Callable
from typing import Any

import jax


def is_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def on_key_data(move: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a function that moves an array about take a key too, which NumPy cannot hold."""

    def moved(leaf: Any, *others: Any) -> Any:
        if not is_key(leaf):
            return move(leaf, *others)
        data = move(jax.random.key_data(leaf), *others)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))

    return moved
