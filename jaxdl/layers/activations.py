"""Activation functions, by name or a user's own."""

from collections.abc import Callable

import jax

from jaxdl._util import masking
from jaxdl.layers.checks import look_up

ActivationLike = str | Callable[[jax.Array], jax.Array]

_FROM_JAX = (
    "celu elu gelu glu hard_sigmoid hard_silu hard_swish hard_tanh identity leaky_relu log_sigmoid "
    "log_softmax mish relu relu6 selu sigmoid silu soft_sign softmax softplus squareplus swish tanh"
)


def gelu_exact(x: jax.Array) -> jax.Array:
    """By the error function, as PyTorch's is. JAX's "gelu" approximates it with tanh."""
    return jax.nn.gelu(x, approximate=False)


ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    **{name: getattr(jax.nn, name) for name in _FROM_JAX.split()},
    "gelu_exact": gelu_exact,
    "linear": jax.nn.identity,
}
_WITH_INTERMEDIATES = (jax.nn.gelu, gelu_exact, jax.nn.silu, jax.nn.mish)


def activation_function(activation: ActivationLike | None) -> Callable[[jax.Array], jax.Array]:
    return look_up("identity" if activation is None else activation, ACTIVATIONS, "activation")


def is_users(activation: ActivationLike | None) -> bool:
    return callable(activation) and activation not in ACTIVATIONS.values()


def has_users_activation(layer: object) -> bool:
    return any(is_users(getattr(layer, field, None)) for field in ("activation", "function"))


def activate(
    activation: ActivationLike | None, x: jax.Array, real: jax.Array | None = None
) -> jax.Array:
    """The activation of `x`. A user's own has no effect where `real` is False."""
    function = activation_function(activation)
    if function in (jax.nn.softmax, jax.nn.log_softmax) and x.shape[-1] == 1:
        raise ValueError(ONE_UNIT_SOFTMAX)
    if function in _WITH_INTERMEDIATES:
        return jax.checkpoint(function)(x)  # recomputing is cheaper than storing intermediates
    if real is None or not is_users(activation) or real.shape != x.shape[:-1][: real.ndim]:
        return function(x)
    # On padding its value or slope may be NaN, which would reach the weights' gradients as 0 * NaN.
    return masking.fill(function(masking.fill(x, real, jax.lax.stop_gradient(x))), real)


ONE_UNIT_SOFTMAX = (
    "a softmax over one unit is always 1, so nothing would be learnt. For a yes-or-no label end "
    "with Output(1, loss='binary_cross_entropy')."
)
