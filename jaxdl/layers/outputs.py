"""Layers that end a network and say how its output is scored."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxdl import losses
from jaxdl.layers.base import BuiltIn, Carry, Context, Params, Result, State
from jaxdl.layers.checks import check_sizes, feature_count
from jaxdl.layers.weighted import Weighted, add_bias, affine

_FEW_ENTRIES = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scored(BuiltIn):
    """An output with a loss: a name, an instance from `jaxdl.losses`, or a function.

    `loss_weight` scales this output's term in the network's loss.
    """

    loss: str | losses.LossFunction = "cross_entropy"
    loss_weight: float = 1.0

    def __post_init__(self) -> None:
        losses.resolve(self.loss)
        if not self.loss_weight >= 0:
            raise ValueError(f"loss_weight must not be negative, got {self.loss_weight}.")


@dataclasses.dataclass(frozen=True)
class Output(Scored, Weighted):
    """A dense layer with no activation, and the loss of its logits.


    Attributes:
      tied_to: the path of an `Embedding` in the same network, whose table, transposed, is this
        layer's kernel. `apply` gets it as `params["embedding"]`; only the bias is the layer's own.
    """

    units: int
    _: dataclasses.KW_ONLY
    use_bias: bool = True
    tied_to: str | None = None

    def __post_init__(self) -> None:
        Scored.__post_init__(self)
        Weighted.__post_init__(self)
        check_sizes(self, "units")
        if not isinstance(self.tied_to, str | None):
            raise TypeError(f"Output: tied_to is the name of an Embedding, got {self.tied_to!r}.")

    def problem(self) -> str | None:
        if self.tied_to is not None and (self.kernel_init or self.l1 or self.l2):
            return f"it has no kernel of its own. Give kernel_init, l1 and l2 to {self.tied_to!r}."
        try:
            losses.resolve(self.loss).check_units(self.units)
        except ValueError as error:
            return str(error)
        return None

    def init(self, key: jax.Array, *xs: jax.ShapeDtypeStruct) -> tuple[Params, State]:
        features = feature_count(xs[0])
        if self.tied_to is None:
            return self.new_affine(key, (features, self.units), self.use_bias), {}
        return {"bias": jnp.zeros(self.units, jnp.float32)} if self.use_bias else {}, {}

    def init_carry(self, max_length: int | None, *xs: jax.ShapeDtypeStruct) -> Carry | None:
        # `_scores` branches on the number of entries, which `network/stepwise.py` would mistake for
        # a dependence on the length.
        return {} if len(xs[0].shape) > 2 else None

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        x = ctx.cast(xs[0])
        if self.tied_to is None:
            return Result(affine(params, x))
        table = ctx.cast(params["embedding"])
        if table.shape[1] != x.shape[-1]:
            raise ValueError(
                f"it is tied to {self.tied_to!r}, so it takes {table.shape[1]} features. Put "
                f"Dense({table.shape[1]}) before it."
            )
        return Result(add_bias(params, _scores(x, table)))


def _scores(x: jax.Array, table: jax.Array) -> jax.Array:
    """`x @ table.T`."""
    entries = x.reshape(-1, x.shape[-1])
    if not 1 < len(entries) <= _FEW_ENTRIES or jax.default_backend() != "cpu":
        return jnp.einsum("...f,uf->...u", x, table)
    # XLA repacks a product's right side on every call, which in decoding takes as long as the
    # product. The barrier keeps it from swapping the sides back.
    return jax.lax.optimization_barrier(table @ entries.T).T.reshape(*x.shape[:-1], len(table))


@dataclasses.dataclass(frozen=True)
class Loss(Scored):
    """Scores its input, (batch, ..., units), as it is, with no parameters."""

    loss: str | losses.LossFunction = "cross_entropy"

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        losses.resolve(self.loss).check_units(xs[0].shape[-1] if xs[0].ndim > 1 else 1)
        return Result(ctx.cast(xs[0]))
