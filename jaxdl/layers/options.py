"""Options that many layers share: activations, initialisers, penalties, sizes."""

import dataclasses
import inspect
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn import initializers

from jaxdl import paths
from jaxdl.layers.base import BuiltIn, Params
from jaxdl.masking import at_least_float32
from jaxdl.text import did_you_mean, listing

ActivationLike = str | Callable[[jax.Array], jax.Array]
InitializerLike = str | Callable[..., jax.Array]

_FROM_JAX = (
    "celu elu gelu glu hard_sigmoid hard_silu hard_swish hard_tanh identity leaky_relu log_sigmoid "
    "log_softmax mish relu relu6 selu sigmoid silu soft_sign softmax softplus squareplus swish tanh"
)
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    **{name: getattr(jax.nn, name) for name in _FROM_JAX.split()},
    "linear": jax.nn.identity,
}

_FACTORIES = (
    "glorot_normal glorot_uniform he_normal he_uniform kaiming_normal kaiming_uniform lecun_normal "
    "lecun_uniform normal orthogonal truncated_normal uniform xavier_normal xavier_uniform"
)
INITIALIZERS: dict[str, Callable[..., jax.Array]] = {
    **{name: getattr(initializers, name)() for name in _FACTORIES.split()},
    "zeros": initializers.zeros,
    "ones": initializers.ones,
}


def _look_up(value: Any, known: dict[str, Any], what: str) -> Any:
    if callable(value):
        return value
    if not isinstance(value, str) or value not in known:
        raise ValueError(
            f"Unknown {what} {value!r}.{did_you_mean(value, known)} "
            f"Give a function or one of: {listing(sorted(known), limit=99)}."
        )
    return known[value]


def activation_function(activation: ActivationLike | None) -> Callable[[jax.Array], jax.Array]:
    return _look_up("identity" if activation is None else activation, ACTIVATIONS, "activation")


def has_users_activation(layer: Any) -> bool:
    given = (getattr(layer, field, None) for field in ("activation", "function"))
    return any(callable(value) and value not in ACTIVATIONS.values() for value in given)


def activate(activation: ActivationLike | None, x: jax.Array) -> jax.Array:
    function = activation_function(activation)
    if function in (jax.nn.softmax, jax.nn.log_softmax) and x.shape[-1] == 1:
        raise ValueError(ONE_UNIT_SOFTMAX)
    return function(x)


ONE_UNIT_SOFTMAX = (
    "a softmax over one unit is always 1, so nothing would be learnt. For a yes-or-no label end "
    "with Output(1, loss='binary_cross_entropy')."
)


def initializer_function(initializer: InitializerLike) -> Callable[..., jax.Array]:
    function = _look_up(initializer, INITIALIZERS, "initialiser")
    if {"in_axis", "stddev", "column_axis"} & set(inspect.signature(function).parameters):
        raise TypeError(f"{function!r} makes initialisers; call it and pass what it returns.")
    return function


def is_size(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0


def check_sizes(layer: Any, *fields: str) -> None:
    """Raises unless these fields are positive ints, and stores them as plain ones."""
    for field in fields:
        value = getattr(layer, field)
        if not is_size(value):
            raise ValueError(
                f"{type(layer).__name__}: {field} must be a positive int, got {value!r}."
            )
        object.__setattr__(layer, field, int(value))


def check_choice(layer: Any, field: str, choices: Any) -> None:
    value = getattr(layer, field)
    if value not in choices:
        raise ValueError(
            f"{type(layer).__name__}: {field} must be one of {listing(choices)}, got {value!r}."
            + did_you_mean(value, choices)
        )


def store_tuples(layer: Any, *fields: str) -> None:
    """Stores lists as tuples, so that the layer stays immutable and hashable."""

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value

    for field in fields:
        object.__setattr__(layer, field, frozen(getattr(layer, field)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Weighted(BuiltIn):
    """A layer with weights. An option left at None takes the network's default.

    Attributes:
      kernel_init: a name from `jax.nn.initializers`, or a function `(key, shape, dtype)`.
      l1, l2: add `l1 * sum(|w|) + l2 / 2 * sum(w**2)` to the loss; biases are exempt.
    """

    kernel_init: InitializerLike | None = None
    l1: float | None = None
    l2: float | None = None

    def __post_init__(self) -> None:
        check_defaults(getattr(self, "activation", None), self.kernel_init, self.l1, self.l2)

    def new_kernel(
        self, key: jax.Array, shape: tuple[int, ...], default: InitializerLike = "lecun_normal"
    ) -> jax.Array:
        return initializer_function(self.kernel_init or default)(key, shape, jnp.float32)

    def new_affine(self, key: jax.Array, shape: tuple[int, ...], use_bias: bool = True) -> Params:
        bias = {"bias": jnp.zeros(shape[-1], jnp.float32)} if use_bias else {}
        return {"kernel": self.new_kernel(key, shape), **bias}

    def penalty(self, params: Params) -> Any:
        total: Any = 0.0
        for path, weights in paths.flatten(params).items():
            if self.l1 and not path.endswith("bias"):
                # sign(0) = 0, so a weight at exactly 0 stays there.
                total += self.l1 * (jnp.sign(weights) * weights).sum()
            if self.l2 and not path.endswith("bias"):
                total += self.l2 / 2 * jnp.square(weights).sum()
        return total


def check_defaults(activation: Any, kernel_init: Any, l1: Any, l2: Any) -> None:
    activation_function(activation)
    if kernel_init is not None:
        initializer_function(kernel_init)
    for name, value in (("l1", l1), ("l2", l2)):
        if value is not None and not value >= 0:
            raise ValueError(f"{name} must not be negative, got {value}.")


def affine(params: Params, x: jax.Array) -> jax.Array:
    """`x @ kernel + bias` along the last axis, in the dtype of `x`."""
    return add_bias(params, x @ jnp.asarray(params["kernel"], x.dtype))


def add_bias(params: Params, y: jax.Array) -> jax.Array:
    """In float32, or the bias's gradient would be summed in half precision and stall at 256."""
    if "bias" not in params:
        return y
    return (at_least_float32(y) + trailing(params["bias"], y)).astype(y.dtype)


def trailing(vector: jax.Array, like: jax.Array) -> jax.Array:
    """`vector` with leading axes of size 1, up to the rank of `like`."""
    return jax.lax.broadcast_to_rank(vector, like.ndim)


def expect_rank(x: Any, *axes: str) -> None:
    if len(x.shape) != len(axes):
        images = axes[-1] == "channels" and len(x.shape) == len(axes) - 1
        hint = " For one channel, add the axis: x[..., None]." if images else ""
        raise ValueError(f"it takes ({', '.join(axes)}), got shape {x.shape}.{hint}")


def feature_count(x: Any) -> int:
    if len(x.shape) < 2:
        raise ValueError(
            f"it takes (batch, ..., features), got shape {x.shape}. "
            "For one feature, add the axis: x[:, None]."
        )
    return x.shape[-1]
