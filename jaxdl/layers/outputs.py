"""Layers that end a network and say how its output is scored."""

import dataclasses
from typing import Any

import jax

from jaxdl import losses
from jaxdl.layers.base import BuiltIn, Context, Params, Result, State
from jaxdl.layers.checks import check_sizes, feature_count
from jaxdl.layers.weighted import Weighted, affine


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
    """A dense layer with no activation, and the loss of its logits."""

    units: int
    _: dataclasses.KW_ONLY
    use_bias: bool = True

    def __post_init__(self) -> None:
        Scored.__post_init__(self)
        Weighted.__post_init__(self)
        check_sizes(self, "units")

    def problem(self) -> str | None:
        try:
            losses.resolve(self.loss).check_units(self.units)
        except ValueError as error:
            return str(error)
        return None

    def init(self, key: jax.Array, *xs: Any) -> tuple[Params, State]:
        return self.new_affine(key, (feature_count(xs[0]), self.units), self.use_bias), {}

    def apply(self, params: Params, state: State, ctx: Context, *xs: Any) -> Result:
        return Result(affine(params, ctx.cast(xs[0])))


@dataclasses.dataclass(frozen=True)
class Loss(Scored):
    """Scores its input as it is, with no parameters."""

    loss: str | losses.LossFunction = "cross_entropy"

    def apply(self, params: Params, state: State, ctx: Context, *xs: Any) -> Result:
        losses.resolve(self.loss).check_units(xs[0].shape[-1] if xs[0].ndim > 1 else 1)
        return Result(ctx.cast(xs[0]))
