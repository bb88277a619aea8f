"""What some of Optax's optimisers need besides gradients. Their states tell which they are."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax import contrib

from jaxdl._util import masking, paths
from jaxdl._util.types import KeyPath, PyTree
from jaxdl._util.warning import warn
from jaxdl.layers.base import Params

# `objective(params, forward_mode=False)` is the loss of the step's batch at other params.
Objective = Callable[..., jax.Array]


class UnsupportedOptimizer(ValueError):
    """Whatever params it is given."""


class WithSlowParams(NamedTuple):
    """The state of `optax.lookahead`, whose fast params are those that the step trains."""

    inner: optax.OptState
    slow: Params


_LINE_SEARCHES = (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)
_SECOND_ORDER = (contrib.SophiaState, contrib.HutchinsonState)
# These evaluate or move all the params together, so they cannot work on a part of them.
_WHOLE_MODEL = {
    _LINE_SEARCHES: "a line search (as in optax.lbfgs)",
    _SECOND_ORDER: "optax.contrib.sophia",
    (contrib.SAMState,): "optax.contrib.sam",
    (optax.LookaheadState,): "optax.lookahead",
}
# The optimisers that train other params than they give for use, and where they keep a second set.
_COPY_OF_PARAMS = {
    WithSlowParams: "slow",
    contrib.ScheduleFreeState: "z",
    contrib.SAMState: "cache",
}
_EVALUATING_APART = tuple(_COPY_OF_PARAMS)


def states_of(state: optax.OptState, kinds: tuple[type, ...]) -> Iterator[optax.OptState]:
    """The states of these kinds within `state`, each before those that it holds."""
    for node in jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kinds)):
        if isinstance(node, kinds) and isinstance(node, tuple):
            yield node
            yield from states_of(tuple(node), kinds)


def _holds(state: optax.OptState, *kinds: type) -> bool:
    return next(states_of(state, kinds), None) is not None


def schedule_count(state: optax.OptState, otherwise: jax.Array) -> jax.Array:
    """The number that the next update gives the optimiser's schedule, if it has one."""
    counts = (part.count for part in states_of(state, (optax.ScaleByScheduleState,)))
    return next(counts, otherwise)


def whole_model_name(state: optax.OptState) -> str | None:
    """That of an optimiser in `state` that cannot work on some rows, or on one device's share."""
    return next((name for kinds, name in _WHOLE_MODEL.items() if _holds(state, *kinds)), None)


def adapted(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """It takes plain params, and passes on only those extra arguments that are wanted."""
    inner = optax.with_extra_args_support(optimizer)

    def init(params: Params) -> optax.OptState:
        with _without_lookaheads_warning():
            state = inner.init(params)
        if _holds(state, contrib.DifferentiallyPrivateAggregateState):
            raise UnsupportedOptimizer(
                "optax.contrib.dpsgd and differentially_private_aggregate need a gradient for each "
                "example, but a step gives the batch's, so nothing would be private. Use them in a "
                "loop of your own, over jax.vmap(jax.grad(...)) of net.loss."
            )
        if _holds(state, optax.LookaheadState):
            return WithSlowParams(inner.init(optax.LookaheadParams(params, params)), params)
        return state

    def update(
        grads: Params, state: optax.OptState, params: Params, **offered: object
    ) -> tuple[Params, optax.OptState]:
        extra = {name: offered[name] for name in _wanted(state) if name in offered}
        if not isinstance(state, WithSlowParams):
            return inner.update(grads, state, params, **extra)
        both = optax.LookaheadParams(params, state.slow)
        updates, new = inner.update(grads, state.inner, both, **extra)
        return updates.fast, WithSlowParams(new, optax.apply_updates(state.slow, updates.slow))

    return optax.GradientTransformationExtraArgs(init, update)


def _wanted(state: optax.OptState) -> list[str]:
    """Line searches and SAM raise for arguments that they do not know."""
    if _holds(state, contrib.SAMState):
        return ["grad_fn"]
    searching = ["grad", "value_fn"] * _holds(state, *_LINE_SEARCHES)
    return ["value", *searching, *["obj_fn"] * _holds(state, *_SECOND_ORDER)]


def extra_arguments(loss: jax.Array, grads: Params, objective: Objective) -> dict[str, object]:
    """All that an optimiser may ask for, by Optax's names."""
    return {
        "value": loss,
        "grad": grads,
        "value_fn": lambda params: objective(params),
        "obj_fn": lambda params: objective(params, forward_mode=True),  # for Hessian products
        "grad_fn": lambda params, _: jax.grad(objective)(params),
    }


def check_steps(
    optimizer: optax.GradientTransformationExtraArgs, state: optax.OptState, params: Params
) -> None:
    """Refuses an optimiser that needs the whole model but was wrapped so that it cannot have it."""

    def trial(state: optax.OptState, params: Params) -> Params:
        def objective(point: Params, forward_mode: bool = False) -> jax.Array:
            return jnp.asarray(optax.tree.vdot(point, params))

        extra = extra_arguments(objective(params), params, objective)
        return optax.apply_updates(params, optimizer.update(params, state, params, **extra)[0])

    if name := whole_model_name(state):
        try:
            jax.eval_shape(trial, state, params)
        except (TypeError, ValueError, AttributeError) as error:
            raise ValueError(
                f"The optimiser holds {name}, which fails as it is combined here. Give it all the "
                f"params, and put any other transformations inside it. Optax said: {error}"
            ) from error


def check_apart(state: optax.OptState, strategy: str) -> None:
    """For a strategy under which each device runs an optimiser of its own."""
    if name := whole_model_name(state):
        raise ValueError(
            f"Under {strategy} each device has an optimiser of its own, but {name} must be one "
            "for all. Use parallel.AllReduce or parallel.Sharded, or another optimiser."
        )
    if _holds(state, contrib.ScheduleFreeState):
        warn(
            f"Under {strategy} a schedule-free optimiser's average is not formed, so validation "
            "and the result use the params that it trains at. Use parallel.AllReduce or Sharded."
        )


def evaluates_apart(state: optax.OptState) -> bool:
    return _holds(state, *_EVALUATING_APART)


def evaluated(params: Params, state: optax.OptState) -> Params:
    """The params to use, where these are not those at which the optimiser takes its gradients.

    The arrays may be NumPy's, mere shapes, or stacks with a row for each device.
    """
    leaf = jax.tree.leaves(params)[0]
    if not isinstance(leaf, jax.Array | np.ndarray):
        return params
    found = _evaluated(params, list(states_of(state, _EVALUATING_APART)))
    return jax.device_get(found) if isinstance(leaf, np.ndarray) else found


def damped_apart(
    factor: jax.Array,
    updates: Params,
    params: Params,
    before: optax.OptState,
    after: optax.OptState,
) -> tuple[Params, optax.OptState]:
    """Shortens the step of the `evaluated` params, and carries the optimiser's copies along.

    Scaling only the updates would undo just a part of a trial step, such as SAM's step uphill.
    """
    old, new = evaluated(params, before), evaluated(optax.apply_updates(params, updates), after)
    shift = jax.tree.map(lambda a, b: ((factor - 1) * (b - a)).astype(a.dtype), old, new)

    def shifted(keys: KeyPath, leaf: jax.Array) -> jax.Array:
        by = paths.get(shift, paths.path_of(keys))
        return leaf + by.astype(leaf.dtype) if isinstance(by, jax.Array) else leaf

    def moved(node: optax.OptState) -> optax.OptState:
        if (field := _COPY_OF_PARAMS.get(type(node))) is None:
            return node
        node = type(node)(*jax.tree.map(moved, tuple(node), is_leaf=is_apart))
        return node._replace(**{field: jax.tree.map_with_path(shifted, getattr(node, field))})

    def is_apart(node: object) -> bool:
        return isinstance(node, _EVALUATING_APART)

    return optax.tree.add(updates, shift), jax.tree.map(moved, after, is_leaf=is_apart)


def as_optax_has_it(state: optax.OptState) -> optax.OptState:
    return state.inner if isinstance(state, WithSlowParams) else state


@jax.jit
def _evaluated(params: Params, states: list[optax.OptState]) -> Params:
    for state in states:
        if isinstance(state, WithSlowParams):
            params = _combined(lambda fast, slow: slow, params, state.slow)
        elif isinstance(state, contrib.SAMState):  # between two updates it has stepped uphill
            uphill = state.steps_since_sync > 0
            params = _combined(lambda p, c, up: jnp.where(up, c, p), params, state.cache, uphill)
        else:
            params = _combined(_schedule_free_average, params, state.z, state.b1)
    return params


def _schedule_free_average(param: jax.Array, z: jax.Array, b1: jax.Array) -> jax.Array:
    state = contrib.ScheduleFreeState(b1, 0, 0, 0, (), z)
    return jnp.asarray(contrib.schedule_free_eval_params(state, param), param.dtype)


def _combined(
    f: Callable[..., jax.Array], params: Params, own: PyTree, *scalars: jax.Array
) -> Params:
    """`own` is an optimiser's copy of the params, or under `optax.partition` of some of them."""
    for path, leaf in paths.flatten(own).items():
        if isinstance(param := paths.get(params, path), jax.Array):
            wide = (masking.along(scalar, param.ndim) for scalar in scalars)
            params = paths.put(params, path, f(param, leaf, *wide))
    return params


@contextlib.contextmanager
def _without_lookaheads_warning() -> Iterator[None]:
    """It logs one when it is started on plain params, which is the only way to recognise it."""

    def is_other(record: logging.LogRecord) -> bool:
        return record.module != "lookahead"

    logging.getLogger("absl").addFilter(is_other)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(is_other)
