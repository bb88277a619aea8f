"""Threshold sharing as an Optax transformation, for any `pmap` or `shard_map`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxdl._util.masking import at_least_float32
from jaxdl._util.meshes import vary_like, varying_axes
from jaxdl._util.options import check_count
from jaxdl._util.types import PyTree
from jaxdl.parallel import bits, exchange, figures, messages, thresholds
from jaxdl.parallel.exchange import Codec
from jaxdl.parallel.figures import SharingFigures
from jaxdl.parallel.thresholds import Threshold, ThresholdAlgorithm, ThresholdContext

Params = TypeVar("Params")
PostProcessor = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


class SharingState(NamedTuple):
    """One worker's. `residual` is flat; `share` is the part of it that would reach the params.

    With `every`, `recent` is the sum of the updates of the `waiting` steps since the last exchange.
    Inside `optax.partition` or `optax.masked`, `part` is the params' tree with no arrays: None for
    each that is shared here, and a `MaskedNode` for the others.
    """

    residual: jax.Array
    threshold: jax.Array
    density: jax.Array
    step: jax.Array
    share: jax.Array
    figures: SharingFigures
    recent: jax.Array | None = None
    waiting: jax.Array | None = None
    part: optax.Params | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class SharingOptions:
    """See `threshold_sharing`."""

    threshold: Threshold | None = None
    residual: PostProcessor | None = None
    boundary: float | None = None
    average: bool = True
    debug: bool = False
    codec: Codec | None = None
    every: int = 1

    def __post_init__(self) -> None:
        check_count("every", self.every)
        thresholds.as_algorithm(self.threshold)
        if self.residual is not None and not thresholds.takes(self.residual, 3):
            raise TypeError(
                "residual must be None, or a function (residual, threshold, step) such as "
                f"Clipping(); got {self.residual!r}."
            )
        if self.boundary is not None and not 0 < self.boundary <= 1:
            raise ValueError(f"boundary is a share of the entries, in (0, 1]; got {self.boundary}.")
        if self.codec is not None and (self.threshold, self.residual, self.boundary) != (None,) * 3:
            raise ValueError(
                "A codec replaces threshold=, residual= and boundary=; leave them out."
            )
        if isinstance(self.codec, type) or not isinstance(self.codec, Codec | None):
            raise TypeError(f"codec must be an object with encode and decode, got {self.codec!r}.")

    @property
    def algorithm(self) -> ThresholdAlgorithm:
        return thresholds.as_algorithm(self.threshold)


def threshold_sharing(
    axis_name: Hashable,
    *,
    threshold: Threshold | None = None,
    residual: PostProcessor | None = None,
    boundary: float | None = None,
    average: bool = True,
    debug: bool = False,
    codec: Codec | None = None,
    every: int = 1,
) -> optax.GradientTransformationExtraArgs:
    """Shares updates between the devices of `axis_name` as packed signs. Chain it last.

    Each worker adds its update to a residual, sends the signs of the entries that reach the
    threshold, and keeps the rest. All get the same result, so their params stay bit-identical.
    Feed it each device's own gradients, and keep an optimiser state per device.

    If any worker's update is not finite, the result is all NaN and no residual takes in a NaN.
    To skip that step, keep the old optimiser state too.

    With `every`, the result is zeros between exchanges, and a worker moves on only through
    `lookahead`, so take the gradients there. `update(..., exchange_now=True)` ends a round early,
    as the last step should; all workers must pass the same. An update that is not finite shows in
    the result at the next exchange, too late to skip it.

    Args:
      threshold: a number, a schedule, or a `ThresholdAlgorithm`: `Adaptive()`, `TargetSparsity()`,
        your own or, by default, `Quantile()`.
      residual: `Clipping()`, or a function `(residual, threshold, step)` that gives the residual to
        keep after encoding. Its `step` counts the exchanges, from 0.
      boundary: the largest share of the entries that one message holds. The rest waits.
      average: False sums the messages, as Deeplearning4j does, so K workers step K times as far.
      debug: add percentiles of the residual to the figures, which is slow.
      codec: a compressor of your own; see `Codec`.
      every: the steps from one exchange to the next. Nothing is communicated in between.

    Example:
      >>> optimizer = optax.chain(optax.sgd(0.1), threshold_sharing("workers", threshold=0.5))
      >>> def first_update(grads):  # on each worker, under `pmap`, `shard_map` or `vmap`
      ...     return optimizer.update(grads, optimizer.init(grads))[0]
      >>> grads = jnp.array([[-8.0, 1.0], [-9.0, 2.0]])  # of two workers
      >>> jax.jit(jax.vmap(first_update, axis_name="workers"))(grads).tolist()
      [[0.5, 0.0], [0.5, 0.0]]
    """
    options = SharingOptions(
        threshold=threshold,
        residual=residual,
        boundary=boundary,
        average=average,
        debug=debug,
        codec=codec,
        every=every,
    )

    def update_fn(
        updates: optax.Updates,
        state: PyTree,
        params: optax.Params | None = None,
        *,
        exchange_now: jax.Array | bool = False,
        **for_others: object,
    ) -> tuple[optax.Updates, SharingState]:
        return update(options, axis_name, updates, state, exchange_now)

    return optax.GradientTransformationExtraArgs(functools.partial(init, options), update_fn)


def lookahead(params: Params, opt_state: optax.OptState) -> Params:
    """`params` plus this worker's share of its unsent update: the place to take the gradient.

    Without it a worker keeps pushing for what is already waiting, and Adam loses accuracy. With
    `every` it also has the whole of the worker's updates since the last exchange.
    Each `threshold_sharing` inside `optax.partition` or `optax.masked` moves its own part.
    """
    states = _find_all(opt_state)
    if not states or any(state.part is None for state in states):
        states = [_find(opt_state)]
    return functools.reduce(_ahead_in_part, states, params)


def _ahead_in_part(params: Params, state: SharingState) -> Params:
    if state.part is None or state.residual.shape == (_size(params),):
        return ahead(params, state, with_residual=True)

    def pick(shared: Params, others: optax.Params) -> Params:
        return jax.tree.map(
            lambda mark, a, b: a if mark is None else b,
            state.part,
            shared,
            others,
            is_leaf=lambda node: node is None or _is_masked(node),
        )

    return pick(ahead(pick(params, state.part), state, with_residual=True), params)


def _is_masked(node: object) -> bool:
    return isinstance(node, optax.MaskedNode)


def ahead(params: Params, state: SharingState, *, with_residual: bool) -> Params:
    _check_fits(state, params, "params")
    pending = [state.residual * state.share] if with_residual else []
    pending += [] if state.recent is None else [state.recent]
    if not pending:
        return params
    moved = optax.apply_updates(params, _unravel(params, functools.reduce(jnp.add, pending)))
    return cast(Params, moved)


def sharing_figures(opt_state: optax.OptState) -> SharingFigures:
    """The figures of the last step, from an optimiser state that holds a `threshold_sharing`."""
    return _find(opt_state).figures


def _find_all(opt_state: optax.OptState) -> list[SharingState]:
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, SharingState))
    return [node for node in nodes if isinstance(node, SharingState)]


def _find(opt_state: optax.OptState) -> SharingState:
    found = _find_all(opt_state)
    if len(found) != 1:
        raise ValueError(
            f"Expected one threshold_sharing in the optimiser state, found {len(found)}."
        )
    return found[0]


def _unravel(like: Params, flat: jax.Array) -> Params:
    wide = ravel_pytree(jax.tree.map(lambda leaf: leaf.astype(flat.dtype), like))[1](flat)
    return jax.tree.map(lambda part, leaf: part.astype(leaf.dtype), wide, like)


def _size(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))


def _check_fits(state: SharingState, tree: PyTree, name: str) -> None:
    if state.residual.shape != (_size(tree),):
        raise ValueError(
            f"The {name} have {_size(tree):,} values, but threshold_sharing's residual has shape "
            f"{state.residual.shape}. Give one device's state, and the params that it was made for."
        )


def init(options: SharingOptions, params: optax.Params) -> SharingState:
    messages.check_size(_size(params))
    dtype = jnp.result_type(jnp.float32, *jax.tree.leaves(params))
    messages.check_real(dtype)
    is_part = any(map(_is_masked, jax.tree.leaves(params, is_leaf=_is_masked)))
    return SharingState(
        residual=jnp.zeros(_size(params), dtype),
        threshold=jnp.zeros((), jnp.float32),
        density=jnp.zeros((), jnp.float32),
        step=jnp.zeros((), jnp.int32),
        share=jnp.zeros((), jnp.float32),
        figures=figures.zeros(thresholded=options.codec is None, debug=options.debug),
        recent=jnp.zeros(_size(params), dtype) if options.every > 1 else None,
        waiting=jnp.zeros((), jnp.int32) if options.every > 1 else None,
        part=jax.tree.map(lambda leaf: None, params) if is_part else None,
    )


def update(
    options: SharingOptions,
    axis_name: Hashable,
    updates: PyTree,
    state: SharingState,
    now: jax.Array | bool = False,
) -> tuple[PyTree, SharingState]:
    _check_fits(state, updates, "updates")
    flat = ravel_pytree(jax.tree.map(at_least_float32, updates))[0]
    if varying_axes(lax.axis_index(axis_name)) - varying_axes(flat):
        raise ValueError(
            f"threshold_sharing got updates that are the same on every device of {axis_name!r}, so "
            "the gradients were summed already and there is nothing to save. Do not pmean them, "
            "and take them at parallel.lookahead(params, opt_state), or at "
            f"jax.lax.pcast(params, {axis_name!r}, to='varying')."
        )
    finite = jnp.isfinite(flat)
    flat, non_finite = jnp.where(finite, flat, 0), bits.count_set(~finite)
    state = state._replace(step=jnp.asarray(optax.safe_increment(state.step)))
    if state.recent is None or state.waiting is None:
        total, state = _exchange(options, axis_name, state, flat, non_finite)
    else:
        non_finite += jnp.where(state.waiting > 0, state.figures.non_finite, 0)
        held = dataclasses.replace(state.figures, bytes_sent=jnp.float32(0), non_finite=non_finite)
        state = state._replace(recent=state.recent + flat, waiting=state.waiting + 1, figures=held)
        total, state = _end_round(
            options, axis_name, state, (state.step % options.every == 0) | now
        )
    return _unravel(updates, total), state


def flush(
    options: SharingOptions, axis_name: Hashable, params: Params, state: SharingState
) -> tuple[Params, SharingState]:
    """The params and the state after an exchange, if any steps are waiting for one."""
    assert state.waiting is not None
    total, state = _end_round(options, axis_name, state, state.waiting > 0)
    return optax.apply_updates(params, _unravel(params, total)), state


def _end_round(
    options: SharingOptions, axis_name: Hashable, state: SharingState, due: jax.Array
) -> tuple[jax.Array, SharingState]:
    """All collectives are inside the branch that is taken if it is `due`."""
    recent = state.recent
    assert recent is not None

    def meet(state: SharingState) -> tuple[jax.Array, SharingState]:
        total, new = _exchange(options, axis_name, state, recent, state.figures.non_finite)
        new = new._replace(recent=jnp.zeros_like(recent), waiting=jnp.int32(0))
        return total, vary_like(new, recent)

    def wait(state: SharingState) -> tuple[jax.Array, SharingState]:
        # In a `shard_map` it must have the type of a sum over the workers.
        others = varying_axes(recent) - varying_axes(lax.axis_index(axis_name))
        zeros = jnp.zeros(recent.shape, recent.dtype)
        return vary_like(zeros, *map(lax.axis_index, others)), vary_like(state, recent)

    return lax.cond(due, meet, wait, state)


def _exchange(
    options: SharingOptions,
    axis_name: Hashable,
    state: SharingState,
    added: jax.Array,
    non_finite: jax.Array,
) -> tuple[jax.Array, SharingState]:
    """What all workers add to their params. `state.step` has counted this step already."""
    residual, size, step = state.residual + added, added.size, state.step - 1
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), step), lax.axis_index(axis_name))
    norm = jnp.sqrt(jnp.square(residual).sum()).astype(jnp.float32)
    threshold, count = state.threshold, jnp.int32(0)
    found = figures.of_residual(residual) if options.debug else {}
    if options.codec is None:
        algorithm = options.algorithm
        context = ThresholdContext(residual, step, state.threshold, state.density, key)
        threshold = messages.above_zero(thresholds.chosen_by(algorithm, context))
        count = bits.count_set(abs(residual) >= threshold)
        report = exchange.Report(threshold, norm, count, non_finite + jnp.isnan(threshold))
        aimed = thresholds.capacity_of(algorithm, size)
        limit = min(aimed or size, max(1, int(size * (options.boundary or 1))))
        # XLA encodes in place only if encoding depends on every read of the residual, as `norm` is.
        overflows = (count > limit) | jnp.isnan(norm)
        encode = functools.partial(
            messages.encode,
            threshold=threshold,
            mean_magnitude=bool(getattr(algorithm, "mean_magnitude", False)),
            offset=jnp.where(overflows, jax.random.bits(key, (), jnp.uint32), 0),
        )
        offered = [limit] if aimed else exchange.capacities(size, limit)
        done = exchange.by_threshold(offered, encode, residual, report, axis_name)
        found["threshold"] = thresholds.average_threshold(done.reports.threshold)
        sent = jnp.minimum(done.reports.count, limit)
        found["density"], found["format"] = (sent / size).mean().astype(jnp.float32), done.format
    else:
        report = exchange.Report(threshold, norm, count, non_finite)
        done = exchange.by_codec(options.codec, residual, key, report, axis_name)

    share = 1 / lax.axis_size(axis_name) if options.average else 1.0
    return done.total * share, state._replace(
        residual=_to_keep(options, done.residual, threshold, step // options.every),
        threshold=threshold,
        density=(count / size).astype(jnp.float32),
        share=jnp.float32(share),
        figures=SharingFigures(
            bytes_sent=done.bytes_sent,
            residual_norm=done.reports.norm.mean(),
            non_finite=done.reports.non_finite.sum(dtype=jnp.int32),
            **found,
        ),
    )


def _to_keep(
    options: SharingOptions, rest: jax.Array, threshold: jax.Array, number: jax.Array
) -> jax.Array:
    if options.residual is None:
        return rest
    kept = options.residual(rest, threshold, number)
    if (shape := getattr(kept, "shape", None)) != rest.shape:
        raise ValueError(
            f"residual= must return the residual to keep, of shape {rest.shape}; "
            f"got {type(kept).__name__ if shape is None else shape}."
        )
    return jnp.asarray(kept, rest.dtype)
