"""What layers with weights share: initialisers, penalties, and the affine map."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxdl._util import paths
from jaxdl._util.masking import at_least_float32
from jaxdl.kernels import dense
from jaxdl.layers.activations import ActivationLike, activation_function
from jaxdl.layers.base import BuiltIn, Params
from jaxdl.layers.initializers import InitializerLike, initializer_function

# The key, beside a "kernel" with a LoRA adapter, of `(w, a, b)` such that `kernel = w + a @ b`.
FACTORS = "kernel_factors"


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

    def penalty(self, params: Params) -> jax.Array | float:
        total: jax.Array | float = 0.0
        for path, weights in paths.flatten(params).items():
            if self.l1 and not path.endswith("bias"):
                # sign(0) = 0, so a weight at exactly 0 stays there.
                total += self.l1 * (jnp.sign(weights) * weights).sum()
            if self.l2 and not path.endswith("bias"):
                total += self.l2 / 2 * jnp.square(weights).sum()
        return total


def check_defaults(
    activation: ActivationLike | None,
    kernel_init: InitializerLike | None,
    l1: float | None,
    l2: float | None,
) -> None:
    activation_function(activation)
    if kernel_init is not None:
        initializer_function(kernel_init)
    for name, value in (("l1", l1), ("l2", l2)):
        if value is not None and not value >= 0:
            raise ValueError(f"{name} must not be negative, got {value}.")


def affine(params: Params, x: jax.Array) -> jax.Array:
    """`x @ kernel + bias` along the last axis, in the dtype of `x`."""
    y = with_kernel(params, lambda kernel: dense.product(x, jnp.asarray(kernel, x.dtype)))
    return add_bias(params, y)


def with_kernel(
    params: Params, product: Callable[[jax.Array], jax.Array], groups: int = 1
) -> jax.Array:
    """`product(kernel)`, for a linear map whose outputs follow the kernel's last axis."""
    if FACTORS not in params or groups > 1:
        return product(params["kernel"])
    w, a, b = params[FACTORS]
    y = product(w)
    return y + product(a) @ jnp.asarray(b, y.dtype)


def add_bias(params: Params, y: jax.Array) -> jax.Array:
    """In float32, or the bias's gradient would be summed in half precision and stall at 256."""
    if "bias" not in params:
        return y
    return (at_least_float32(y) + trailing(params["bias"], y)).astype(y.dtype)


def trailing(vector: jax.Array, like: jax.Array) -> jax.Array:
    """`vector` along the last axis of `like`.

    With leading axes of size 1 instead, XLA's CPU sums one row's gradient 20 times more slowly.
    """
    return jnp.broadcast_to(vector, (*like.shape[:-1], *vector.shape[-1:]))
