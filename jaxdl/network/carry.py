"""Runs a network on a sequence piece by piece, with a carry from each piece to the next."""

import dataclasses
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jaxdl._util import paths
from jaxdl._util.options import check_counts
from jaxdl._util.text import listing
from jaxdl._util.types import AxisName, DTypeLike
from jaxdl.data.dataset import MultiDataSet
from jaxdl.layers import PositionEmbedding
from jaxdl.layers.base import BuiltIn, Carry, Params, State
from jaxdl.network import executor, feeding, shapes, stepwise
from jaxdl.network.executor import ForwardPass, Mode, Value
from jaxdl.network.plan import Plan, Step

_USERS_FIX = (
    "Make it a Layer with an init_carry method, which gives what it keeps between pieces, or {} if "
    "it does treat each step alone"
)
_BUILT_IN_FIX = "Give this network whole sequences, or step net.cut(...) up to the layer before it"


@dataclasses.dataclass(frozen=True)
class Pieces:
    """How a network takes a sequence in pieces.

    Attributes:
      inputs: those that come in pieces. The others come whole with each piece.
      carriers: for each step that has a carry, the shapes of its inputs.
    """

    plan: Plan
    inputs: tuple[str, ...]
    carriers: Mapping[str, tuple[jax.ShapeDtypeStruct, ...]]

    def start(self, max_length: int | None, dtype: DTypeLike) -> Carry:
        """The carry before the first piece. `dtype` is for the layers that name none."""
        carry: Carry = {}
        for path, xs in self.carriers.items():
            carry = paths.put(carry, path, _start(self.plan.by_path[path], xs, max_length, dtype))
        return carry

    @property
    def position_limit(self) -> tuple[int, str] | None:
        """The most steps that the network has positions for, and the layer that has them."""
        layers = {path: self.plan.by_path[path].layer for path in self.carriers}
        tables = [(v.max_length, p) for p, v in layers.items() if isinstance(v, PositionEmbedding)]
        return min(tables, default=None)


def pieces(plan: Plan, batch: MultiDataSet) -> Pieces:
    """For pieces like `batch`. Raises if they could give other outputs than the whole."""
    features = MultiDataSet(batch.features, feature_masks=batch.feature_masks)
    leaves, structure = jax.tree.flatten(shapes.abstract(features))
    return _pieces(plan, structure, tuple(leaves))


@functools.lru_cache(maxsize=64)
def _pieces(
    plan: Plan, structure: jax.tree_util.PyTreeDef, leaves: tuple[jax.ShapeDtypeStruct, ...]
) -> Pieces:
    found = shapes.infer(plan, jax.tree.unflatten(structure, leaves))
    inputs = _sequences(plan, found.values)
    timed, carriers = set(inputs), {}
    for step in plan.steps:
        given = [found.values[name] for name in step.inputs]
        numbers = [n for n, name in enumerate(step.inputs) if name in timed]
        if not numbers:
            continue
        timed.add(step.path)
        xs = tuple(jax.ShapeDtypeStruct(value.y.shape, value.y.dtype) for value in given)
        if both := set(numbers).intersection(step.layer.whole_inputs):
            with executor.blame(step.path, step.layer):
                raise ValueError(
                    f"it cannot be stepped: it needs all of {step.inputs[min(both)]!r}, which "
                    "depends on an input that comes in pieces. Make that an input of its own."
                )
        own = jax.eval_shape(functools.partial(_start, step, xs, 1, jnp.float32))
        if own is None:
            _check_stepwise(step, found, given, numbers)
        elif jax.tree.leaves(own):
            carriers[step.path] = xs
    return Pieces(plan, inputs, carriers)


def _sequences(plan: Plan, values: Mapping[str, Value]) -> tuple[str, ...]:
    """The inputs that have a time axis and reach an output other than as a layer's whole input."""
    reaching = set(plan.outputs.values())
    for step in reversed(plan.steps):
        if step.path in reaching:
            whole = step.layer.whole_inputs
            reaching.update(name for n, name in enumerate(step.inputs) if n not in whole)

    def is_sequence(name: str) -> bool:
        x = values[name].y
        if x.ndim != 2 or jnp.issubdtype(x.dtype, jnp.integer):
            return x.ndim > 1
        # (batch, time) and (batch, features) differ in what becomes of them.
        own = {name}
        for step in plan.steps:
            if step.path in reaching and own.issuperset(step.inputs):
                own.add(step.path)
        return any(values[p].y.ndim > 2 and values[p].y.shape[:2] == x.shape for p in own)

    found = tuple(name for name in plan.inputs if name in reaching and is_sequence(name))
    if not found:
        given = listing(f"{name!r} {values[name].y.shape}" for name in plan.inputs)
        raise ValueError(
            f"This network reads no sequence that could come in pieces; its inputs are {given}. "
            "A piece is (batch, time, features), or (batch, time) of ids, even for one step."
        )
    return found


def _start(
    step: Step, xs: tuple[jax.ShapeDtypeStruct, ...], max_length: int | None, dtype: DTypeLike
) -> Carry | None:
    def as_computed(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        floating = jnp.issubdtype(x.dtype, jnp.floating)
        return jax.ShapeDtypeStruct(x.shape, (step.dtype or dtype) if floating else x.dtype)

    with executor.blame(step.path, step.layer):
        carry = step.layer.init_carry(max_length, *map(as_computed, xs))
        if not isinstance(carry, dict | None):
            raise TypeError(f"init_carry() must return a dict, got {type(carry).__name__}.")
    return jax.tree.map(jnp.asarray, carry)


def _check_stepwise(
    step: Step, found: shapes.Shapes, given: list[Value], numbers: list[int]
) -> None:
    longest = max(given[n].y.shape[1] for n in numbers)
    timed = [n for n in numbers if given[n].y.shape[1] == longest]  # the others may broadcast
    params = jax.eval_shape(functools.partial(executor.layer_params, step), found.params)
    state = paths.get(found.state, step.owner)
    if objection := stepwise.objection(step.layer, params, state, given, timed):
        fix = _BUILT_IN_FIX if isinstance(step.layer, BuiltIn) else _USERS_FIX
        with executor.blame(step.path, step.layer):
            raise ValueError(f"it cannot be stepped: {objection}. {fix}.")


def init_carry(plan: Plan, batch: MultiDataSet, max_length: int | None) -> Carry:
    check_counts(max_length=max_length)
    found = pieces(plan, batch)
    if max_length is None and found.position_limit:
        max_length = found.position_limit[0]
    dtype = feeding.float_dtype(shapes.abstract(batch).features, {})
    return found.start(max_length and int(max_length), dtype)


def step(
    plan: Plan, params: Params, state: State, carry: Carry, batch: MultiDataSet
) -> tuple[ForwardPass, Carry]:
    """`forward` in inference mode, for a carry that a user gave."""
    if not isinstance(carry, Mapping):
        raise TypeError(
            f"carry must be the dict that init_carry() gave, got {type(carry).__name__}."
        )
    named = batch.features if isinstance(batch.features, Mapping) else {}
    if named and named.keys() < set(plan.inputs):
        return forward(_without_others(plan, carry, tuple(named)), params, state, carry, batch)
    expected = jax.eval_shape(functools.partial(pieces(plan, batch).start, 1, jnp.float32))
    wanted, given = paths.flatten(expected).keys(), paths.flatten(carry).keys()
    if wanted != given:
        raise ValueError(
            f"This network's carry holds {listing(wanted)}, but this one has {listing(given)}. "
            "Pass what its init_carry() or its last step() gave."
        )
    return forward(plan, params, state, carry, batch)


def _without_others(plan: Plan, carry: Carry, inputs: tuple[str, ...]) -> Plan:
    """The plan for only these inputs. The carries hold what layers need of the others."""
    known, steps = set(inputs), []
    for step in plan.steps:
        there = tuple(name for name in step.inputs if name in known)
        gone = range(len(there), len(step.inputs))
        kept = set(gone) <= set(step.layer.whole_inputs) and paths.get(carry, step.path)
        if there and there == step.inputs[: len(there)] and (not gone or kept):
            steps.append(dataclasses.replace(step, inputs=there))
            known.add(step.path)
    if not known.issuperset(plan.outputs.values()):
        raise ValueError(
            f"The inputs lack {listing(name for name in plan.inputs if name not in inputs)}. Only "
            "what leads to attention's memory or to an initial state may be left out, and only "
            "after the first piece."
        )
    return dataclasses.replace(plan, inputs=inputs, steps=tuple(steps))


def forward(
    plan: Plan,
    params: Params,
    state: State,
    carry: Carry,
    batch: MultiDataSet,
    *,
    train: bool = False,
    key: jax.Array | None = None,
    axis_name: AxisName = None,
    forward_mode: bool = False,
    keep_all: bool = False,
    ids: jax.Array | None = None,
) -> tuple[ForwardPass, Carry]:
    """The pass over one piece, and the next carry."""
    values = feeding.entry_values(plan, batch, axis_name, ids)
    mode = Mode(train, axis_name, forward_mode, feeding.float_dtype(params, values), plan.warned)
    rows = values[plan.inputs[0]].rows
    carried = {s.path: own for s in plan.steps if (own := paths.get(carry, s.path))}
    values |= {path: Value(rows.ids, None, rows, own) for path, own in carried.items()}
    # No remat in inference: it traces a layer, which then cannot raise for a full cache.
    steps = plan.steps if train else [dataclasses.replace(s, block=None) for s in plan.steps]
    wanted = [*plan.outputs.values(), *carried]
    run = executor.run(steps, mode, params, state, values, key, wanted, keep_all)
    for path in carried:
        carry = paths.put(carry, path, run.values[path].carry)
    return run, carry
