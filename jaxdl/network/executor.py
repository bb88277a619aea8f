"""Runs a plan's steps: the one executor behind `init`, `apply`, `forward` and `loss`."""

import contextlib
import dataclasses
import functools
import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import struct

from jaxdl._util import masking, paths
from jaxdl._util.sparse_rows import TouchedRows
from jaxdl._util.text import listing
from jaxdl._util.types import ArrayLike, AxisName, DTypeLike, Key, Shaped
from jaxdl._util.warning import warn
from jaxdl.layers import Activation, Context, Layer, Result
from jaxdl.layers.activations import has_users_activation
from jaxdl.layers.base import KEEP, BuiltIn, Carry, Params, Rows, State, same_rows
from jaxdl.layers.sequences import without_time
from jaxdl.network import foreign, freezing, fusion, sharding
from jaxdl.network.plan import Plan, Step


@struct.dataclass
class Value:
    """What flows along an edge of the graph.

    `carry` is what the layer that made it keeps for the next piece of a sequence. To go on from
    there, a run is given that value among its inputs.
    """

    y: jax.Array
    mask: jax.Array | None
    rows: Rows
    carry: Carry | None = None

    @property
    def real(self) -> jax.Array | None:
        return masking.combine(self.mask, self.rows.mask)


@dataclasses.dataclass(frozen=True)
class Mode:
    """What stays the same for all steps of a run. With no `Plan.warned`, nothing is warned of."""

    train: bool = False
    axis_name: AxisName = None
    forward_mode: bool = False
    dtype: DTypeLike = jnp.float32
    warned: set[str] | None = None


@struct.dataclass
class ForwardPass:
    """The values by name, the new state, and the layers' own terms of the loss."""

    values: dict[str, Value]
    state: State
    terms: tuple[masking.Sums, ...] = ()


@contextlib.contextmanager
def blame(path: str, layer: Layer, *xs: Shaped) -> Iterator[None]:
    """Puts the layer's name and input shapes in front of an error raised within."""
    try:
        yield
    except Exception as error:
        shapes = f", given {' and '.join(str(tuple(x.shape)) for x in xs)}" if xs else ""
        name, kind = path.partition(".")[0], type(getattr(layer, "original", layer)).__name__
        where = f"Layer {name!r} ({kind}){shapes}"
        if type(error) in (ValueError, TypeError):
            raise type(error)(f"{where}: {error}") from error
        error.add_note(f"In {where}.")
        raise


def caution(warned: set[str] | None, message: str, rows: Rows) -> None:
    """Warns, but not again for each of the programs that a network is traced into."""
    if warned is not None and not (_staged(rows) and message in warned):
        warn(message)
        if _staged(rows):
            warned.add(message)


def _staged(rows: Rows) -> bool:
    return isinstance(rows.ids, jax.core.Tracer)


def initialize(
    plan: Plan, key: jax.Array, inputs: Mapping[str, Value]
) -> tuple[Params, State, dict[str, Value]]:
    """Params, state and the abstract value of every step, for abstract `inputs`."""
    params: Params = {}
    state: State = {}
    values = dict(inputs)
    for step in plan.steps:
        given = {name: values[name] for name in step.inputs}
        if plan.owners[step.owner] is step:
            xs = [_for_init(values[name].y) for name in step.inputs]
            with blame(step.path, step.layer, *xs):
                own = step.layer.init(_key_for(key, step.owner), *xs)
                if not isinstance(own, tuple) or [type(part) for part in own] != [dict, dict]:
                    raise TypeError("init() must return two dicts, (params, state).")
                if step.adapters:
                    own = step.adapters.init(_key_for(key, f"{step.owner}.lora"), own[0]), own[1]
            params, state = (
                paths.put(tree, step.owner, part) if part else tree
                for tree, part in zip((params, state), own, strict=True)
            )
        own_params, own_state = (
            paths.put({}, step.owner, paths.get(tree, step.owner)) for tree in (params, state)
        )
        if (table := step.tied_to) is not None:  # which may come later in the order
            ids = jax.ShapeDtypeStruct((1,), jnp.int32)
            made = jax.eval_shape(table.layer.init, key, ids)[0]
            own_params = paths.put(own_params, table.owner, made)
        run_step = functools.partial(_run_steps, [step], Mode())
        values |= jax.eval_shape(run_step, own_params, ForwardPass(given, own_state), key).values
    freezing.confirm(plan, params)
    return params, state, values


def run(
    steps: Sequence[Step],
    mode: Mode,
    params: Params,
    state: State,
    inputs: Mapping[str, Value],
    key: jax.Array | None,
    wanted: Sequence[str],
    keep_all: bool = False,
) -> ForwardPass:
    """Runs `steps`. The result holds at least the `wanted` values, or with `keep_all` all."""
    for name, tree in (("params", params), ("state", state)):
        if not isinstance(tree, Mapping):
            raise TypeError(f"{name} must be the dict that init() gave, got {type(tree).__name__}.")
    start = ForwardPass(dict(inputs), dict(state))
    fused = [step for step in fusion.rewrite(steps, wanted) if keep_all or not step.observed_only]
    blocks = functools.partial(_run_blocks, fused, mode)
    return sharding.run(blocks, params, start, key)


def _run_blocks(
    steps: Sequence[Step], mode: Mode, params: Params, current: ForwardPass, key: Key | None
) -> ForwardPass:
    for block, group in itertools.groupby(steps, lambda step: step.block):
        run_group = functools.partial(_run_steps, list(group), mode)
        current = (jax.checkpoint(run_group) if block else run_group)(params, current, key)
    return current


def _run_steps(
    steps: Sequence[Step], mode: Mode, params: Params, start: ForwardPass, key: Key | None
) -> ForwardPass:
    values, state, terms = dict(start.values), start.state, start.terms
    for step in steps:
        inputs = [values[name] for name in step.inputs]
        own_state = paths.get(state, step.owner)
        carry = values[step.path].carry if step.path in values else None
        with blame(step.path, step.layer, *(value.y for value in inputs)):
            with jax.named_scope(step.path):
                value, result = _apply(step, mode, params, own_state, inputs, key, carry)
            if result.state is not None and not step.frozen and not step.observed_only:
                new_state = _checked_state(own_state, result.state)
                state = paths.put(state, step.owner, new_state) if new_state else state
            if result.loss is not None:
                terms += (_sums_of_term(result.loss, value),)
        values[step.path] = value
    return ForwardPass(values, state, terms)


def _apply(
    step: Step,
    mode: Mode,
    all_params: Params,
    state: State,
    inputs: Sequence[Value],
    key: Key | None,
    carry: Carry | None,
) -> tuple[Value, Result]:
    layer = step.layer
    dtype = step.dtype or mode.dtype
    xs = [v.y.astype(dtype) if jnp.issubdtype(v.y.dtype, jnp.floating) else v.y for v in inputs]
    if isinstance(layer, BuiltIn):
        if len(xs) >= layer.arity[0]:  # else its carry stands in for an input
            _check_variables(layer, _params_of(step, all_params), state, xs)
        rows = layer.output_rows(*(value.rows for value in inputs))
    else:
        rows = same_rows(*(value.rows for value in inputs))
    guarded = not isinstance(layer, BuiltIn) or has_users_activation(layer)
    if guarded:
        xs = [_harmless(x, value) for x, value in zip(xs, inputs, strict=True)]
    ctx = Context(
        train=mode.train and step.train_mode,
        axis_name=mode.axis_name,
        dtype=dtype,
        forward_mode=mode.forward_mode,
        path=step.path,
        key=None if key is None else _key_for(key, step.path),
        masks=tuple(value.mask for value in inputs),
        row_mask=inputs[0].rows.mask,
        row_ids=inputs[0].rows.ids,
        carry=carry and _fitting_carry(carry, rows),
    )
    params = layer_params(step, all_params)
    if step.bias_from is not None:
        params = {**params, fusion.FOLDED_BIAS: _params_of(step.bias_from, all_params)["bias"]}

    def apply(ctx: Context, xs: Sequence[jax.Array]) -> Result:
        return sharding.apply(layer, params, state, ctx, xs)

    found, original = foreign.Inspection(), getattr(layer, "original", layer)
    if carry is not None:
        apply = functools.partial(_apply_with_carry, layer, params, state)
    elif not isinstance(layer, BuiltIn) or (guarded and isinstance(layer, Activation)):
        found, original = foreign.inspect_layer(apply, ctx, xs), layer
    elif isinstance(original, BuiltIn) and (problem := original.caution(ctx, *xs)):
        found = foreign.Inspection((problem,))
    for problem in found.cautions:
        caution(mode.warned, f"Layer {step.owner!r} ({type(original).__name__}) {problem}", rows)
    if found.stepwise and params:
        # Padding cannot change its result, but a step of zeros might give NaN and spoil gradients.
        xs = [_with_real_entry(x, value.real) for x, value in zip(xs, inputs, strict=True)]
    # The trace is replayed only under `jit` and the like, as eager code expects concrete arrays.
    result = ((_staged(rows) and found.replay) or apply)(ctx, xs)
    other_time = found.other_time.union(layer.whole_inputs)
    masks = [without_time(m) if n in other_time else m for n, m in enumerate(ctx.masks)]
    value = Value(_checked_output(result, rows), _output_mask(result, xs, masks), rows)
    if carry is not None:
        value = dataclasses.replace(value, carry=result.carry)
    if guarded:
        value = dataclasses.replace(value, y=masking.fill(value.y, value.real))
    return value, result


def _apply_with_carry(
    layer: Layer, params: Params, state: State, ctx: Context, xs: Sequence[jax.Array]
) -> Result:
    result = layer.apply(params, state, ctx, *xs)
    if (
        isinstance(result, Result)
        and len(set(map(jax.tree.structure, (result.carry, ctx.carry)))) > 1
    ):
        raise ValueError(
            f"given ctx.carry, apply() must return Result(y, carry=...) with the same keys: "
            f"{listing(paths.flatten(ctx.carry))}; got {listing(paths.flatten(result.carry))}."
        )
    return result


def _fitting_carry(carry: Carry, rows: Rows) -> Carry:
    for path, leaf in paths.flatten(carry).items():
        if jnp.shape(leaf)[:1] != rows.ids.shape:
            raise ValueError(
                f"its carry must lead with the {len(rows.ids)} rows, but {path!r} has shape "
                f"{jnp.shape(leaf)}. Give init_carry as many rows as each piece has."
            )
    return carry


def layer_params(step: Step, params: Params) -> Params:
    """What its layer is given: its own, and the table that it is tied to."""
    own = _params_of(step, params)
    if step.adapters and isinstance(step.layer, BuiltIn):
        own = step.adapters.with_factors(own, _stored_params(step, params))
    return own if step.tied_to is None else {**own, **_params_of(step.tied_to, params)}


def _params_of(step: Step, params: Params) -> Params:
    own = _stored_params(step, params)
    return step.adapters.merged(own) if step.adapters else own


def _stored_params(step: Step, params: Params) -> Params:
    trained, frozen = step.split(paths.get(params, step.owner))
    return paths.merge(trained, jax.lax.stop_gradient(frozen)) if frozen else trained


def _harmless(x: jax.Array, value: Value) -> jax.Array:
    """`x` for code that may ignore masks: masked steps are 0, masked rows copy a real row.

    A row of zeros could reach a log or a division, whose infinity would spoil the gradients.
    """
    mask = value.mask
    timed = mask is not None and mask.ndim > 1
    if timed:
        return _with_real_entry(masking.fill(x, mask), value.rows.mask)
    return _with_real_entry(x, value.real)


def _with_real_entry(x: jax.Array, real: jax.Array | None) -> jax.Array:
    """`x` with a copy of its first real row, or step, in place of each masked one."""
    if real is None:
        return x
    first = jnp.unravel_index(real.argmax(), real.shape) if real.ndim > 1 else real.argmax()
    stand_in = jnp.where(real.any(), jax.lax.stop_gradient(x[first]), x.dtype.type(1))
    return masking.fill(x, real, jax.lax.broadcast_to_rank(stand_in, x.ndim))


def _key_for(key: jax.Array, path: str) -> jax.Array:
    # By name, so that adding a layer leaves the other layers' random numbers alone.
    return jax.random.fold_in(key, zlib.crc32(path.encode()) >> 1)


def _for_init(x: Shaped) -> jax.ShapeDtypeStruct:
    floating = jnp.issubdtype(x.dtype, jnp.floating)
    return jax.ShapeDtypeStruct(x.shape, jnp.float32 if floating else x.dtype)


def _check_variables(layer: Layer, params: Params, state: State, xs: Sequence[jax.Array]) -> None:
    if type(layer).init is Layer.init:
        return
    expected = jax.eval_shape(lambda: layer.init(jax.random.key(0), *map(_for_init, xs)))
    # A sparse table is checked when the trainer starts; in a step only some of its rows are here.
    if isinstance(params.get("embedding"), TouchedRows):
        return
    for name, wanted, given in zip(("params", "state"), expected, (params, state), strict=True):
        if differences := paths.shape_differences(wanted, given):
            raise ValueError(
                f"its {name} do not fit this input: {listing(differences)}. Pass the {name} that "
                "init() gave for inputs with the same features."
            )


def _checked_output(result: Result, rows: Rows) -> jax.Array:
    if not isinstance(result, Result):
        raise TypeError(f"apply() must return Result(y), got {type(result).__name__}.")
    if not hasattr(result.y, "shape"):
        raise TypeError(f"its output must be one array, got {type(result.y).__name__}.")
    if result.y.shape[:1] != rows.ids.shape:
        raise ValueError(
            f"its output must keep the {rows.ids.shape[0]} rows as the first axis, but has shape "
            f"{result.y.shape}."
        )
    return jnp.asarray(result.y)


def _output_mask(
    result: Result, xs: Sequence[jax.Array], masks: Sequence[jax.Array | None]
) -> jax.Array | None:
    shape = result.y.shape
    if result.mask is not KEEP:
        mask = result.mask
        if mask is not None and (mask.dtype != bool or mask.shape not in (shape[:1], shape[:2])):
            raise ValueError(
                f"the mask that it returned must be boolean, of shape {shape[:1]} or {shape[:2]}; "
                f"got {mask.dtype} of shape {mask.shape}."
            )
        return mask
    if len({mask.shape for mask in masks if mask is not None and mask.ndim == 2}) > 1:
        raise ValueError("its inputs are sequences of different lengths, so their masks conflict.")
    mask = masking.combine(*masks)
    if mask is not None and mask.ndim == 2:
        only_features_left = len(shape) == 2 and all(x.ndim > 2 for x in xs)
        if shape[:2] != mask.shape or only_features_left:
            raise ValueError(
                f"the time mask {mask.shape} does not fit its output {shape}. If it removes the "
                "time axis, return Result(y, mask=None), or give Lambda, Flax or Equinox "
                "keeps_time=False."
            )
    return mask


def _checked_state(old: State, new: State) -> State:
    if differences := paths.shape_differences(old, new):
        raise ValueError(f"the state that it returned is unlike init()'s: {listing(differences)}.")
    return jax.tree.map(lambda was, now: now.astype(jnp.result_type(was)), old, new)


def _sums_of_term(term: ArrayLike, value: Value) -> masking.Sums:
    term = masking.at_least_float32(term)
    if term.shape not in (value.y.shape[:1], value.y.shape[:-1][:2]) or not term.shape:
        raise ValueError(
            f"its loss must have one value per row, {value.y.shape[:1]}, so that padding can be "
            f"skipped; got shape {term.shape}."
        )
    real = value.real
    if real is not None and real.ndim > term.ndim:
        real = value.rows.mask
    weights = masking.entry_weights(term.shape, real, value.rows.weights, term.dtype)
    return masking.Sums.of(term, weights)
