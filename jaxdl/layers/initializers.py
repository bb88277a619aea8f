"""Initialisers of weights, by name or a user's own."""

import inspect
from collections.abc import Callable

import jax
from jax.nn import initializers

from jaxdl.layers.checks import look_up

InitializerLike = str | Callable[..., jax.Array]

_FACTORIES = (
    "glorot_normal glorot_uniform he_normal he_uniform kaiming_normal kaiming_uniform lecun_normal "
    "lecun_uniform normal orthogonal truncated_normal uniform xavier_normal xavier_uniform"
)
INITIALIZERS: dict[str, Callable[..., jax.Array]] = {
    **{name: getattr(initializers, name)() for name in _FACTORIES.split()},
    "zeros": initializers.zeros,
    "ones": initializers.ones,
}


def initializer_function(initializer: InitializerLike) -> Callable[..., jax.Array]:
    function = look_up(initializer, INITIALIZERS, "initialiser")
    if {"in_axis", "stddev", "column_axis"} & set(inspect.signature(function).parameters):
        raise TypeError(f"{function!r} makes initialisers; call it and pass what it returns.")
    return function
