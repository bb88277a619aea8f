"""Threshold sharing as an Optax transformation, for any `pmap` or `shard_map`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxdl.masking import at_least_float32
from jaxdl.meshes import all_gather, tracks_variance, varying_axes
from jaxdl.parallel import exchange, messages, thresholds
from jaxdl.parallel.exchange import Codec
from jaxdl.parallel.thresholds import Algorithm

PERCENTILES = {"p50": 50, "p95": 95, "p99": 99, "p99_9": 99.9, "p99_99": 99.99}
PostProcessor = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


@struct.dataclass
class SharingFigures:
    """One step's figures, the same on every device. The first three are None with a codec.

    Attributes:
      threshold: the workers' mean.
      density: the share of entries that a worker sent, on average.
      format: 0 for indices, 1 for a bitmap, 2 where a dense all-reduce was cheaper.
      bytes_sent: the size of one worker's message, padding included.
      residual_norm: the workers' mean L2 norm before encoding.
      non_finite: how many entries of the workers' updates were NaN or infinite.
      residual_mean, residual_max, residual_p50, ...: in debug mode, of the magnitudes of this
        worker's residual before encoding.
    """

    threshold: Any
    density: Any
    format: Any
    bytes_sent: Any
    residual_norm: Any
    non_finite: Any
    residual_mean: Any = None
    residual_max: Any = None
    residual_p50: Any = None
    residual_p95: Any = None
    residual_p99: Any = None
    residual_p99_9: Any = None
    residual_p99_99: Any = None


class SharingState(NamedTuple):
    """One worker's. `residual` is flat; `share` is the part of it that would reach the params."""

    residual: jax.Array
    threshold: jax.Array
    density: jax.Array
    step: jax.Array
    share: jax.Array
    figures: SharingFigures


@dataclasses.dataclass(frozen=True, kw_only=True)
class SharingOptions:
    """See `threshold_sharing`."""

    threshold: float | Algorithm | None = None
    residual: PostProcessor | None = None
    boundary: float | None = None
    average: bool = True
    debug: bool = False
    codec: Codec | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.algorithm, Algorithm):
            raise TypeError(
                f"threshold must be a number or such as Adaptive(), got {self.threshold!r}."
            )
        if self.residual is not None and (
            not callable(self.residual) or isinstance(self.residual, type)
        ):
            raise TypeError(f"residual must be None or such as Clipping(), got {self.residual!r}.")
        if self.boundary is not None and not 0 < self.boundary <= 1:
            raise ValueError(f"boundary is a share of the entries, in (0, 1]; got {self.boundary}.")
        if self.codec is not None and (self.threshold, self.residual, self.boundary) != (None,) * 3:
            raise ValueError(
                "A codec replaces threshold=, residual= and boundary=; leave them out."
            )

    @property
    def algorithm(self) -> Algorithm:
        if isinstance(self.threshold, int | float):
            return thresholds.Fixed(self.threshold)
        return self.threshold or thresholds.Quantile()


def threshold_sharing(
    axis_name: Hashable,
    *,
    threshold: float | Algorithm | None = None,
    residual: PostProcessor | None = None,
    boundary: float | None = None,
    average: bool = True,
    debug: bool = False,
    codec: Codec | None = None,
) -> optax.GradientTransformation:
    """Shares updates between the devices of `axis_name` as packed signs. Chain it last.

    Each worker adds its update to a residual, sends the signs of the entries that reach the
    threshold, and keeps the rest. All get the same result, so their params stay bit-identical.
    Feed it each device's own gradients, and keep an optimiser state per device.

    If any worker's update is not finite, the result is all NaN and no residual takes it in.

    Args:
      threshold: a number, `Adaptive()`, `TargetSparsity()` or, by default, `Quantile()`.
      residual: `Clipping()`, or a function `(residual, threshold, step)` applied after encoding.
      boundary: the largest share of the entries that one message holds. The rest waits.
      average: False sums the messages, as Deeplearning4j does, so K workers step K times as far.
      debug: add percentiles of the residual to the figures, which is slow.
      codec: a compressor of your own; see `Codec`.
    """
    options = SharingOptions(
        threshold=threshold,
        residual=residual,
        boundary=boundary,
        average=average,
        debug=debug,
        codec=codec,
    )
    return optax.GradientTransformation(
        functools.partial(init, options),
        lambda updates, state, params=None: update(options, axis_name, updates, state),
    )


def lookahead(params: Any, opt_state: Any) -> Any:
    """`params` plus this worker's share of its unsent update: the place to take the gradient.

    Without it a worker keeps pushing for what is already waiting, and Adam loses accuracy.
    """
    state = _find(opt_state)
    pending = _unravel(params, state.residual * state.share)
    return optax.apply_updates(params, pending)


def sharing_figures(opt_state: Any) -> SharingFigures:
    """The figures of the last step, from an optimiser state that holds a `threshold_sharing`."""
    return _find(opt_state).figures


def _find(opt_state: Any) -> SharingState:
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, SharingState))
    found = [node for node in nodes if isinstance(node, SharingState)]
    if len(found) != 1:
        raise ValueError(
            f"Expected one threshold_sharing in the optimiser state, found {len(found)}."
        )
    return found[0]


def _unravel(like: Any, flat: jax.Array) -> Any:
    wide = ravel_pytree(jax.tree.map(lambda leaf: leaf.astype(flat.dtype), like))[1](flat)
    return jax.tree.map(lambda part, leaf: part.astype(leaf.dtype), wide, like)


def init(options: SharingOptions, params: Any) -> SharingState:
    leaves = jax.tree.leaves(params)
    size = sum(math.prod(leaf.shape) for leaf in leaves)
    messages.check_size(size)
    residual = jnp.zeros(size, jnp.result_type(jnp.float32, *leaves))
    real, whole = (
        functools.partial(jnp.zeros, (), jnp.float32),
        functools.partial(jnp.zeros, (), jnp.int32),
    )
    encoded: tuple[Any, Any, Any] = (
        (real(), real(), whole()) if options.codec is None else (None, None, None)
    )
    debug = {name: real() for name in _DEBUG_FIELDS if options.debug}
    figures = SharingFigures(*encoded, real(), real(), whole(), **debug)
    return SharingState(residual, real(), real(), whole(), real(), figures)


def update(
    options: SharingOptions, axis_name: Hashable, updates: Any, state: SharingState
) -> tuple[Any, SharingState]:
    flat = ravel_pytree(jax.tree.map(at_least_float32, updates))[0]
    workers, size = lax.axis_size(axis_name), flat.size
    if tracks_variance(axis_name) and axis_name not in varying_axes(flat):
        raise ValueError(
            f"threshold_sharing got updates that are the same on every device of {axis_name!r}, so "
            "the gradients were summed already and there is nothing to save. Do not pmean them, "
            "and take them at parallel.lookahead(params, opt_state), or at "
            f"jax.lax.pcast(params, {axis_name!r}, to='varying')."
        )
    finite = jnp.isfinite(flat)
    residual = state.residual + jnp.where(finite, flat, 0)
    key = jax.random.fold_in(
        jax.random.fold_in(jax.random.key(0), state.step), lax.axis_index(axis_name)
    )
    noise, threshold, count = jax.random.bits(key, (), jnp.uint32), state.threshold, jnp.int32(0)
    if options.codec is None:
        chosen = options.algorithm.choose(state.threshold, state.density, residual, noise)
        threshold = jnp.maximum(chosen, jnp.finfo(jnp.float32).tiny).astype(jnp.float32)
        count = messages.count_over(residual, threshold)

    # One small gather settles the bucket and gives every worker the same figures.
    norm = jnp.sqrt(jnp.square(residual).sum()).astype(jnp.float32)
    floats = lax.bitcast_convert_type(jnp.stack([threshold, norm]), jnp.int32)
    report = jnp.concatenate([floats, jnp.stack([count, (~finite).sum(dtype=jnp.int32)])])
    reports = all_gather(report, axis_name)
    (all_thresholds, norms), (counts, bad) = (
        lax.bitcast_convert_type(reports.T[:2], jnp.float32),
        reports.T[2:],
    )

    encoded: tuple[Any, Any, Any] = None, None, None
    if options.codec is None:
        aimed = options.algorithm.capacity(size)
        limit = min(aimed or size, max(1, int(size * (options.boundary or 1))))
        encode = functools.partial(
            messages.encode,
            threshold=threshold,
            mean_magnitude=options.algorithm.mean_magnitude,
            offset=noise,
        )
        offered = exchange.buckets(size, limit, only_largest=aimed is not None)
        done = exchange.by_threshold(offered, counts.max(), encode, residual, axis_name)
        density = (jnp.minimum(counts, limit) / size).mean().astype(jnp.float32)
        encoded = thresholds.average_threshold(all_thresholds), density, done.format
    else:
        done = exchange.by_codec(options.codec, residual, key, axis_name)

    debug = _describe(residual) if options.debug else {}
    share = 1 / workers if options.average else 1.0
    new_state = SharingState(
        options.residual(done.residual, threshold, state.step)
        if options.residual
        else done.residual,
        threshold,
        (count / size).astype(jnp.float32),
        optax.safe_increment(state.step),
        jnp.float32(share),
        SharingFigures(*encoded, done.bytes_sent, norms.mean(), bad.sum(dtype=jnp.int32), **debug),
    )
    return _unravel(updates, done.total * jnp.where(bad.any(), jnp.nan, share)), new_state


_DEBUG_FIELDS = [f"residual_{name}" for name in ("mean", "max", *PERCENTILES)]


def _describe(residual: jax.Array) -> dict[str, jax.Array]:
    magnitudes = abs(residual).astype(jnp.float32)
    ranks = (residual.size - math.ceil(p / 100 * residual.size) + 1 for p in PERCENTILES.values())
    values = [
        magnitudes.mean(),
        magnitudes.max(),
        *(thresholds.largest(magnitudes, r) for r in ranks),
    ]
    return dict(zip(_DEBUG_FIELDS, values, strict=True))
