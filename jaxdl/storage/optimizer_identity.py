"""What may change in an optimiser when a run resumes, which is its rates, and what may not."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdl._util import paths
from jaxdl._util.types import Json, JsonObject, Shape
from jaxdl._util.warning import warn
from jaxdl.layers.base import Params
from jaxdl.parallel.strategy import Replica
from jaxdl.training.updater import Updater

Probe = list[list[list[float]]] | None  # see `_probe`

_PROBE_STEPS = 3
_VALUES_PER_PARAM = 4
_TOLERANCE = 1e-3
_PARAM_ROUNDING = 5e-7
_STATE, _OUTER_STATE = "replica/opt_state", "replica/memory/kept/opt_state"
_UNFIT = (ValueError, TypeError, NameError, LookupError)  # it needs the real shapes, or devices


def describe(
    updater: Updater,
    replica: Replica,
    version: int,
    outer: optax.GradientTransformation | None = None,
) -> JsonObject:
    """As that version of the checkpoint's format has it. `replica` holds shapes."""
    dense, tables = updater.split(replica.params)
    tiny = _at_most_two if version == 1 else _several
    start = _starting_values(updater.init, replica.params, replica.opt_state, _STATE)
    if outer is not None:
        start |= _starting_values(outer.init, dense, replica.memory.kept.opt_state, _OUTER_STATE)
    return {
        "optimizer_states": _state_classes(replica.opt_state),
        "optimizer_probe": _probe(updater.dense, dense, tiny),
        "sparse_probe": _probe(updater.sparse, tables, tiny),
        "outer_probe": outer and _probe(optax.with_extra_args_support(outer), dense, tiny),
        "optimizer_start": start,
    }


def differences(stored: JsonObject, current: JsonObject) -> list[str]:
    was, now = stored["optimizer_states"], current["optimizer_states"]
    # A schedule in place of a constant rate changes the state too, and is refused with it.
    if was != now:
        return [f"the optimiser's state was ({', '.join(was)}) and is now ({', '.join(now)})"]
    # These updates are differences of params, so small ones carry the params' rounding.
    rounding = _PARAM_ROUNDING if "ScheduleFreeState" in now else 0
    probes = {
        "optimiser": (stored["optimizer_probe"], current["optimizer_probe"]),
        "sparse tables' optimiser": (stored.get("sparse_probe"), current["sparse_probe"]),
        "outer optimiser": (stored.get("outer_probe"), current.get("outer_probe")),
    }
    return [
        f"the {name} follows another rule, or has another momentum or weight decay"
        for name, pair in probes.items()
        if not all(_same_direction(a, b, rounding) for a, b in _paired(*pair))
    ]


def changed_settings(stored: JsonObject, current: JsonObject) -> list[str]:
    """The paths of the numbers in the optimiser's state that it would now start differently."""
    now = current["optimizer_start"]
    if "optimizer_start" in stored:
        was = stored["optimizer_start"]
        return [path for path in now if path in was and not _close(was[path], now[path])]
    # Version 1 stores no starting values. If the probe's updates are equal, no rate has changed.
    pairs = _paired(stored["optimizer_probe"], current["optimizer_probe"])
    same = bool(pairs) and all(np.allclose(a, b, rtol=1e-4, atol=0) for a, b in pairs)
    probed = (f"{_STATE}/dense/" if current["sparse_probe"] else _STATE) if same else ()
    return [path for path in now if _is_injected(path) and not path.startswith(probed)]


def new_setting(
    path: str, value: np.ndarray, stored: JsonObject, current: JsonObject
) -> np.ndarray:
    """What takes the place of the stored `value` of one of those. It may be a stack."""
    new = np.array(current["optimizer_start"][path], np.float64)
    if _is_injected(path) or _close(stored["optimizer_start"][path], value):
        return np.broadcast_to(new, value.shape).astype(value.dtype)
    # It may be an estimate that the optimiser refines, of which only the first guess was changed.
    warn(
        f"The optimiser now starts {path.removeprefix(f'{_STATE}/')!r} at {new:.6g}, but the run "
        f"has since moved it to {float(value.flat[0]):.6g}, and goes on from there. A number that "
        "is given through optax.inject_hyperparams can be changed."
    )
    return value


def _state_classes(state: optax.OptState) -> list[str]:
    """The names of its named tuples, each before those within it."""
    names = []

    def note(node: object) -> bool:
        if isinstance(node, tuple) and hasattr(node, "_fields"):
            names.append(type(node).__name__)
        return False

    jax.tree.flatten(state, is_leaf=note)
    return names


def _at_most_two(shape: Shape) -> Shape:
    return tuple(min(size, 2) for size in shape)


def _several(shape: Shape) -> Shape:
    """A tiny shape with several values, since the direction of a single one says nothing."""
    return (_VALUES_PER_PARAM,) if len(shape) == 1 else (2,) * len(shape)


def _probe(
    optimizer: optax.GradientTransformationExtraArgs, params: Params, tiny: Callable[[Shape], Shape]
) -> Probe:
    """The optimiser's first updates on fixed numbers, by step and param, which show its rule.

    Its state alone cannot tell Adam from NAdam, or one momentum from another.
    """
    leaves, structure = jax.tree.flatten(params)
    rng = np.random.default_rng(0)

    def draw(*steps: int) -> Params:
        drawn = (rng.random(steps + tiny(leaf.shape)) * 2 - 1 for leaf in leaves)
        return jax.tree.unflatten(structure, [array.astype(np.float32) for array in drawn])

    start, grads = draw(), draw(_PROBE_STEPS)

    def step(state: optax.OptState, grad: Params) -> tuple[optax.OptState, list[jax.Array]]:
        def bowl(point: Params) -> jax.Array:
            """A loss that is 1 at `start`, with `grad` for its gradient there."""
            away = optax.tree.sub(point, start)
            return 1 + optax.tree.vdot(grad, away) + optax.tree.vdot(away, away) / 2

        try:
            updates, state = optimizer.update(grad, state, start, value=jnp.float32(1))
        except TypeError:  # it searches along a line
            extra = {"value": jnp.float32(1), "grad": grad, "value_fn": bowl}
            updates, state = optimizer.update(grad, state, start, **extra)
        return state, [update.ravel()[:_VALUES_PER_PARAM] for update in jax.tree.leaves(updates)]

    def steps() -> list[jax.Array]:
        return jax.lax.scan(step, optimizer.init(jax.tree.map(jnp.asarray, start)), grads)[1]

    if not leaves:
        return None
    try:
        found = [np.nan_to_num(np.asarray(updates, np.float64)) for updates in jax.jit(steps)()]
    except _UNFIT:
        return None
    return [[updates[number].tolist() for updates in found] for number in range(_PROBE_STEPS)]


def _paired(stored: Probe, current: Probe) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each param's update in each step of two probes; none if they cannot be compared."""
    if stored is None or current is None:
        return []
    # Format version 1 stores a step's updates as one list, so they are split by param here.
    was = np.hstack([np.hstack(step) for step in stored])
    now = [np.array(update) for step in current for update in step]
    ends = np.cumsum([len(update) for update in now])
    return list(zip(np.split(was, ends[:-1]), now, strict=True)) if len(was) == ends[-1] else []


def _same_direction(a: np.ndarray, b: np.ndarray, rounding: float) -> bool:
    """The length is the learning rate, which may change for each param alone, and may be 0."""
    lengths = float(np.linalg.norm(a)), float(np.linalg.norm(b))
    if not all(lengths):
        return True
    apart = float(np.linalg.norm(a / lengths[0] - b / lengths[1]))
    return apart < _TOLERANCE + rounding / min(lengths)


def _starting_values(
    init: Callable[[Params], optax.OptState], shapes: Params, opt_state: optax.OptState, place: str
) -> dict[str, Json]:
    """Of what may be a hyperparameter in the optimiser's state, by path; as text, for infinity."""
    params = paths.flatten(shapes)
    wanted = [
        path
        for path, leaf in paths.flatten(opt_state).items()
        if _is_injected(path) or (not leaf.shape and jnp.issubdtype(leaf.dtype, jnp.floating))
        if not any(ending in params for ending in paths.endings(path))
    ]

    def start() -> dict[str, jax.Array]:
        tiny = jax.tree.map(lambda a: jnp.ones(_at_most_two(a.shape), a.dtype), shapes)
        state = paths.flatten(init(tiny))
        return {f"{place}/{path}": state[path] for path in wanted}

    try:
        found = jax.jit(start)() if wanted else {}
    except _UNFIT:
        return {}
    return {path: np.asarray(a, np.float64).astype(str).tolist() for path, a in found.items()}


def _is_injected(path: str) -> bool:
    return "hyperparams" in path.split("/")[:-1]


def _close(a: Sequence[str] | str, b: Sequence[str] | str | np.ndarray) -> bool:
    return np.allclose(np.array(a, float), np.array(b, float), rtol=1e-6, atol=0, equal_nan=True)
