"""What threshold sharing reports of a step."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxdl.parallel.thresholds import largest

_PERCENTILES = {"p50": 50, "p95": 95, "p99": 99, "p99_9": 99.9, "p99_99": 99.99}
_DEBUG_FIELDS = [f"residual_{name}" for name in ("mean", "max", *_PERCENTILES)]


@struct.dataclass
class SharingFigures:
    """One step's figures, the same on every device. The first three are None with a codec.

    Between the exchanges of `every=` they are the last exchange's, or 0 before the first; but
    `bytes_sent` is 0, and `non_finite` counts this worker's entries since then.

    Attributes:
      threshold: the workers' mean.
      density: the share of entries that a worker sent, on average.
      format: 0 for indices, 1 for a bitmap, 2 where a dense all-reduce was cheaper, 3 for packed.
      bytes_sent: the size of one worker's message, padding included.
      residual_norm: the workers' mean L2 norm before encoding.
      non_finite: how many entries of the workers' updates were NaN or infinite.
      residual_mean, residual_max, residual_p50, ...: in debug mode, of the magnitudes of this
        worker's residual before encoding.
    """

    threshold: jax.Array | None = None
    density: jax.Array | None = None
    format: jax.Array | None = None
    # These three are always arrays, and have a default only because the fields before them do.
    bytes_sent: Any = None
    residual_norm: Any = None
    non_finite: Any = None
    residual_mean: jax.Array | None = None
    residual_max: jax.Array | None = None
    residual_p50: jax.Array | None = None
    residual_p95: jax.Array | None = None
    residual_p99: jax.Array | None = None
    residual_p99_9: jax.Array | None = None
    residual_p99_99: jax.Array | None = None


def zeros(*, thresholded: bool, debug: bool) -> SharingFigures:
    """The figures before the first step."""
    names = ["bytes_sent", "residual_norm", "non_finite", *(_DEBUG_FIELDS if debug else ())]
    names += ["threshold", "density", "format"] if thresholded else []
    counts = ("format", "non_finite")
    return SharingFigures(
        **{name: jnp.zeros((), jnp.int32 if name in counts else jnp.float32) for name in names}
    )


def of_residual(residual: jax.Array) -> dict[str, jax.Array]:
    """The fields of debug mode."""
    magnitudes = abs(residual).astype(jnp.float32)
    ranks = (residual.size - math.ceil(p / 100 * residual.size) + 1 for p in _PERCENTILES.values())
    values = [magnitudes.mean(), magnitudes.max(), *(largest(magnitudes, rank) for rank in ranks)]
    return dict(zip(_DEBUG_FIELDS, values, strict=True))
