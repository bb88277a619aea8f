"""Threshold sharing as an Optax transformation, for any `pmap` or `shard_map`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxdl._util.masking import at_least_float32
from jaxdl._util.meshes import all_gather, varying_axes
from jaxdl.parallel import exchange, figures, messages, thresholds
from jaxdl.parallel.exchange import Codec
from jaxdl.parallel.figures import SharingFigures
from jaxdl.parallel.thresholds import Algorithm

PostProcessor = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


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
        if isinstance(self.codec, type) or not isinstance(self.codec, Codec | None):
            raise TypeError(f"codec must be an object with encode and decode, got {self.codec!r}.")

    @property
    def algorithm(self) -> Algorithm:
        if isinstance(self.threshold, int | float | np.integer | np.floating):
            return thresholds.Fixed(float(self.threshold))
        return thresholds.Quantile() if self.threshold is None else self.threshold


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

    If any worker's update is not finite, the result is all NaN and no residual takes in a NaN.
    To skip that step, keep the old optimiser state too.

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
    For a `threshold_sharing` inside `optax.partition`, give that part's params and state.
    """
    state = _find(opt_state)
    _check_fits(state, params, "params")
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


def _size(tree: Any) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))


def _check_fits(state: SharingState, tree: Any, name: str) -> None:
    if state.residual.shape != (_size(tree),):
        raise ValueError(
            f"The {name} have {_size(tree):,} values, but threshold_sharing's residual has shape "
            f"{state.residual.shape}. Give one device's state, and the params that it was made for."
        )


def init(options: SharingOptions, params: Any) -> SharingState:
    messages.check_size(_size(params))
    dtype = jnp.result_type(jnp.float32, *jax.tree.leaves(params))
    messages.check_real(dtype)
    return SharingState(
        residual=jnp.zeros(_size(params), dtype),
        threshold=jnp.zeros((), jnp.float32),
        density=jnp.zeros((), jnp.float32),
        step=jnp.zeros((), jnp.int32),
        share=jnp.zeros((), jnp.float32),
        figures=figures.zeros(thresholded=options.codec is None, debug=options.debug),
    )


def update(
    options: SharingOptions, axis_name: Hashable, updates: Any, state: SharingState
) -> tuple[Any, SharingState]:
    _check_fits(state, updates, "updates")
    flat = ravel_pytree(jax.tree.map(at_least_float32, updates))[0]
    if varying_axes(lax.axis_index(axis_name)) - varying_axes(flat):
        raise ValueError(
            f"threshold_sharing got updates that are the same on every device of {axis_name!r}, so "
            "the gradients were summed already and there is nothing to save. Do not pmean them, "
            "and take them at parallel.lookahead(params, opt_state), or at "
            f"jax.lax.pcast(params, {axis_name!r}, to='varying')."
        )
    finite, size = jnp.isfinite(flat), flat.size
    residual = state.residual + jnp.where(finite, flat, 0)
    key = jax.random.fold_in(
        jax.random.fold_in(jax.random.key(0), state.step), lax.axis_index(axis_name)
    )
    noise, threshold, count = jax.random.bits(key, (), jnp.uint32), state.threshold, jnp.int32(0)
    if options.codec is None:
        chosen = options.algorithm.choose(state.threshold, state.density, residual, noise)
        threshold = messages.above_zero(chosen)
        count = messages.count_set(abs(residual) >= threshold)

    # One small gather settles the bucket and gives every worker the same figures.
    norm = jnp.sqrt(jnp.square(residual).sum()).astype(jnp.float32)
    floats = lax.bitcast_convert_type(jnp.stack([threshold, norm]), jnp.int32)
    report = jnp.concatenate([floats, jnp.stack([count, messages.count_set(~finite)])])
    reports = all_gather(report, axis_name).T
    (all_thresholds, norms), (counts, bad) = (
        lax.bitcast_convert_type(reports[:2], jnp.float32),
        reports[2:],
    )
    # XLA reuses a buffer only for what depends on its last reader. So `blank` and `offset` are
    # made from the reports: the total then takes the updates' memory, and encoding is in place.
    blank = jnp.full(size, jnp.where(bad.any(), jnp.nan, 0), residual.dtype)

    found = figures.of_residual(residual) if options.debug else {}
    if options.codec is None:
        aimed = options.algorithm.capacity(size)
        limit = min(aimed or size, max(1, int(size * (options.boundary or 1))))
        encode = functools.partial(
            messages.encode,
            threshold=threshold,
            mean_magnitude=options.algorithm.mean_magnitude,
            offset=jnp.where(counts.max() > limit, noise, 0),
        )
        offered = exchange.buckets(size, limit, only_largest=aimed is not None)
        done = exchange.by_threshold(offered, counts.max(), encode, residual, blank, axis_name)
        found["threshold"] = thresholds.average_threshold(all_thresholds)
        found["density"] = (jnp.minimum(counts, limit) / size).mean().astype(jnp.float32)
        found["format"] = done.format
    else:
        done = exchange.by_codec(options.codec, residual, key, blank, axis_name)

    rest = done.residual
    share = 1 / lax.axis_size(axis_name) if options.average else 1.0
    new_state = SharingState(
        residual=options.residual(rest, threshold, state.step) if options.residual else rest,
        threshold=threshold,
        density=(count / size).astype(jnp.float32),
        step=optax.safe_increment(state.step),
        share=jnp.float32(share),
        figures=SharingFigures(
            bytes_sent=done.bytes_sent,
            residual_norm=norms.mean(),
            non_finite=bad.sum(dtype=jnp.int32),
            **found,
        ),
    )
    return _unravel(updates, done.total * share), new_state
