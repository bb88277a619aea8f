"""Multi-head self-attention."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxdl._util import masking
from jaxdl.layers.base import Context, Params, Result, State
from jaxdl.layers.checks import check_sizes
from jaxdl.layers.sequences import expect_sequence, time_mask
from jaxdl.layers.weighted import Weighted, affine


@dataclasses.dataclass(frozen=True)
class SelfAttention(Weighted):
    """Scaled dot-product attention of a sequence to its own unmasked steps.

    The parameters are the dense maps `query`, `key`, `value` and `out`.

    Attributes:
      heads: the number of heads.
      head_size: the features of each head; by default the input's, divided among the heads.
      units: the output's features; by default the input's.
      causal: let a step attend only to itself and to earlier steps.
    """

    heads: int
    _: dataclasses.KW_ONLY
    head_size: int | None = None
    units: int | None = None
    causal: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        given = [field for field in ("head_size", "units") if getattr(self, field) is not None]
        check_sizes(self, "heads", *given)

    def init(self, key: jax.Array, *xs: Any) -> tuple[Params, State]:
        features = expect_sequence(xs[0])
        if self.head_size is None and features % self.heads:
            raise ValueError(
                f"{self.heads} heads do not divide its {features} features. Set head_size=."
            )
        inner = features if self.head_size is None else self.heads * self.head_size
        shapes = dict.fromkeys(("query", "key", "value"), (features, inner))
        shapes["out"] = (inner, self.units or features)
        keys = jax.random.split(key, len(shapes))
        return {n: self.new_affine(k, shapes[n]) for n, k in zip(shapes, keys, strict=True)}, {}

    def apply(self, params: Params, state: State, ctx: Context, *xs: Any) -> Result:
        x = ctx.cast(xs[0])
        real = time_mask(ctx.masks[0], x)
        x = masking.fill(x, real)
        batch, steps = x.shape[:2]
        head_size = self.head_size or x.shape[-1] // self.heads
        query, key, value = (
            affine(params[name], x).reshape(batch, steps, self.heads, head_size)
            for name in ("query", "key", "value")
        )
        # Written out because jax.nn.dot_product_attention drops float64 to float32.
        wide = jnp.promote_types(x.dtype, jnp.float32)
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type=wide)
        allowed = masking.combine(
            None if real is None else real[:, None, None, :],
            jnp.tri(steps, dtype=bool)[None, None] if self.causal else None,
        )
        scores = scores / math.sqrt(head_size)
        # Finite, so that a step with nothing to attend to gives no NaN.
        weights = jax.nn.softmax(masking.fill(scores, allowed, jnp.finfo(wide).min))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", weights.astype(x.dtype), value)
        y = affine(params["out"], mixed.reshape(batch, steps, self.heads * head_size))
        return Result(masking.fill(y, real))
