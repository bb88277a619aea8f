"""What layers that slide a window share: the inputs that they take, and how time masks follow."""

import jax
from jax import lax

from jaxdl._util import masking
from jaxdl.kernels.geometry import Padding, Pair, as_edges
from jaxdl.layers.base import Context
from jaxdl.layers.checks import expect_rank

NOT_STEPPED = (
    "it cannot be stepped, since its windows would span the pieces. Give this network whole "
    "sequences, or step net.cut(...) up to the layer before it."
)
_AXES = {
    1: ("time", "features"),
    2: ("height", "width", "channels"),
    3: ("depth", "height", "width", "channels"),
}


def channels_of(x: jax.Array | jax.ShapeDtypeStruct, rank: int) -> int:
    """The size of the last axis of sequences (`rank` 1), images (2) or volumes (3)."""
    expect_rank(x, "batch", *_AXES[rank])
    return x.shape[-1]


def as_input(ctx: Context, x: jax.Array, rank: int, masked: float = 0) -> jax.Array:
    """`x` in the dtype to compute in. A sequence has the value `masked` at its masked steps."""
    channels_of(x, rank)
    if rank == 1:
        return masking.fill(ctx.cast(x), ctx.masks[0], masked)
    if any(mask is not None and mask.ndim > 1 for mask in ctx.masks):
        raise ValueError(
            f"it takes {'images' if rank == 2 else 'volumes'}, whose mask must be (batch,), but a "
            "(batch, time) mask reached it. Conv1D follows such masks."
        )
    return ctx.cast(x)


def time_edges(padding: Padding, reach: int) -> Pair | None:
    """The steps to add before and after, for a window of `reach + 1`; None if it is no padding.

    "SAME" does not look at the length, or a result would depend on how long the padding is.
    """
    if isinstance(padding, str):
        named = {"SAME": (reach // 2, reach - reach // 2), "CAUSAL": (reach, 0), "VALID": (0, 0)}
        return named.get(padding.upper())
    try:
        return as_edges([padding], "padding", 1)[0]  # type: ignore[arg-type]
    except ValueError:
        return None


def resized_mask(mask: jax.Array | None, change: int, stride: int = 1) -> jax.Array | None:
    """The mask once each run of real steps is `change` longer, at every `stride`-th step.

    So an output step is real if the sequence alone, unpadded, would have produced it.
    """
    if mask is None or mask.ndim == 1:
        return mask
    window, strides = (1, abs(change) + 1), (1, stride)
    if change <= 0:
        return lax.reduce_window(mask, True, lax.bitwise_and, window, strides, "VALID")
    edges = (0, 0), (change, change)
    return lax.reduce_window(mask, False, lax.bitwise_or, window, strides, edges)
