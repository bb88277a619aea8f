"""Dense layers, activations and dropout."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxdl._util.masking import at_least_float32
from jaxdl.layers.activations import ONE_UNIT_SOFTMAX, ActivationLike, activate, activation_function
from jaxdl.layers.base import BuiltIn, Context, Params, Result, State
from jaxdl.layers.checks import check_sizes, feature_count
from jaxdl.layers.weighted import Weighted, affine, trailing


@dataclasses.dataclass(frozen=True)
class Dense(Weighted):
    """`activation(x @ kernel + bias)`: (batch, ..., features) -> (batch, ..., units).

    Example:
      >>> from jaxdl import Sequential
      >>> net = Sequential([Dense(8, activation="relu")])
      >>> net.summary(np.zeros((32, 4))).total_params  # a (4, 8) kernel and 8 biases
      40
    """

    units: int
    _: dataclasses.KW_ONLY
    activation: ActivationLike | None = None
    use_bias: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sizes(self, "units")

    def problem(self) -> str | None:
        softmax = activation_function(self.activation) is jax.nn.softmax
        return ONE_UNIT_SOFTMAX if softmax and self.units == 1 else None

    def init(self, key: jax.Array, *xs: jax.ShapeDtypeStruct) -> tuple[Params, State]:
        return self.new_affine(key, (feature_count(xs[0]), self.units), self.use_bias), {}

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        return Result(activate(self.activation, affine(params, ctx.cast(xs[0])), ctx.mask))


@dataclasses.dataclass(frozen=True)
class Activation(BuiltIn):
    """Applies a function of `jax.nn`, by name, or your own, to an input of any shape."""

    function: ActivationLike

    def __post_init__(self) -> None:
        activation_function(self.function)

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        return Result(activate(self.function, ctx.cast(xs[0])))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PReLU(BuiltIn):
    """`where(x > 0, x, slope * x)`, with a learnt `slope` for each entry of the last axis."""

    initial_slope: float = 0.25

    def init(self, key: jax.Array, *xs: jax.ShapeDtypeStruct) -> tuple[Params, State]:
        slope = jnp.full(feature_count(xs[0]), self.initial_slope, jnp.float32)
        return {"slope": slope}, {}

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        x = at_least_float32(xs[0])
        return Result(ctx.cast(jnp.where(x > 0, x, trailing(params["slope"], x) * x)))


@dataclasses.dataclass(frozen=True)
class Dropout(BuiltIn):
    """In training, zeroes the share `rate` of the values, and divides the rest by `1 - rate`."""

    rate: float

    def __post_init__(self) -> None:
        if not 0 <= self.rate < 1:
            raise ValueError(
                f"Dropout: rate is the share dropped and must be in [0, 1), got {self.rate}."
            )

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        if not ctx.train or self.rate == 0:
            return Result(xs[0])
        x = ctx.cast(xs[0])
        return Result(jnp.where(survivors(ctx, x, self.rate), x / float(1 - self.rate), 0))


def survivors(ctx: Context, x: jax.Array, rate: float) -> jax.Array:
    """False, with probability `rate`, for each value of `x`."""
    keep = np.float32(1 - rate)  # as a Python float it would draw other bits under x64
    return jax.vmap(lambda key: jax.random.bernoulli(key, keep, x.shape[1:]))(ctx.row_keys())
