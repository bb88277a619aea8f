"""An exponential moving average of the params, and of the state's floats with them."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct

from jaxdl._util.masking import at_least_float32
from jaxdl._util.types import Shaped
from jaxdl.layers.base import Params, State

Variables = tuple[Params, State]


def check_decay(decay: float | None) -> None:
    if decay is not None and (not isinstance(decay, float) or not 0 < decay < 1):
        raise ValueError(f"ema must be a decay between 0 and 1, such as 0.999, got {decay!r}.")


@struct.dataclass
class WeightAverage:
    """After update t, update i has the weight `decay ** (t - i)`, and the start has none.

    Attributes:
      params, state: in at least float32, with None for what is not a float.
      weight: the sum of those weights times `1 - decay`, which grows from 0 to 1.
      pending: updates that are not in it yet, since the devices have not exchanged them.
    """

    params: Params
    state: State
    weight: jax.Array
    pending: jax.Array

    @classmethod
    def first(cls, variables: Variables) -> "WeightAverage":
        def kept(leaf: jax.Array) -> jax.Array | None:
            is_float = jnp.issubdtype(jax.typeof(leaf).dtype, jnp.floating)
            return at_least_float32(leaf) if is_float else None

        params, state = jax.tree.map(kept, variables)
        return cls(params, state, jnp.float32(0), jnp.int32(0))

    def counting(self, updates: jax.Array | int) -> "WeightAverage":
        return dataclasses.replace(self, pending=self.pending + updates)

    def taking(self, variables: Variables, decay: float, due: jax.Array | bool) -> "WeightAverage":
        """If `due`, `variables` stand for all the pending updates."""
        count = self.pending * due
        gain = -jnp.expm1(count.astype(jnp.float32) * math.log(decay))  # 1 - decay ** count
        weight = self.weight + gain * (1 - self.weight)
        share = gain / jnp.where(weight == 0, 1, weight)
        moved = self._with(lambda old, new: old + share * (new - old), variables, lambda new: None)
        return WeightAverage(*moved, weight, self.pending - count)

    def over(self, variables: Variables) -> Variables:
        """`variables` with the averages in place of their floats. Leaves may be mere shapes."""

        def cast(average: Shaped, like: Shaped) -> Shaped:
            if average.dtype == like.dtype:
                return average
            return average.astype(like.dtype) if hasattr(average, "astype") else like

        return self._with(cast, variables, lambda like: like)

    def _with(
        self,
        f: Callable[[jax.Array, jax.Array], object],
        variables: Variables,
        otherwise: Callable[[jax.Array], object],
    ) -> Variables:
        return jax.tree.map(
            lambda new, old: otherwise(new) if old is None else f(old, new),
            variables,
            (self.params, self.state),
        )
