"""A network's loss: its outputs against their labels, plus the layers' own terms and penalties."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import struct

from jaxdl import losses
from jaxdl._util import masking, paths
from jaxdl._util.text import listing
from jaxdl._util.types import Array, ArrayT, AxisName, Mask, PyTree
from jaxdl.data.dataset import MultiDataSet
from jaxdl.data.matching import by_name
from jaxdl.kernels import logits
from jaxdl.layers.base import BuiltIn, Params, State
from jaxdl.layers.outputs import Scored
from jaxdl.metrics.choice import check_name
from jaxdl.network import executor, feeding, foreign, fusion
from jaxdl.network.executor import ForwardPass, Mode, Value
from jaxdl.network.plan import Plan, Step

T = TypeVar("T")

Figures = dict[str, jax.Array]
LossFn = Callable[..., tuple[jax.Array, State] | tuple[jax.Array, State, Figures]]


@dataclasses.dataclass(frozen=True)
class Target:
    """What a batch holds for one output."""

    labels: Array
    mask: Mask
    weights: Array | None

    def real(self, reaching: Mask, row_mask: Mask) -> Mask:
        """The entries that count, given the mask that reaches the output."""
        replaces = self.mask is not None and (reaching is None or reaching.ndim <= self.mask.ndim)
        return masking.combine(self.mask, None if replaces else reaching, row_mask)


@struct.dataclass
class ScoredEntries:
    """One output's outputs, labels, losses and weights; a masked entry has weight 0."""

    outputs: jax.Array
    labels: jax.Array
    losses: jax.Array
    weights: jax.Array


def forward(
    plan: Plan,
    params: Params,
    state: State,
    batch: MultiDataSet,
    *,
    train: bool = False,
    key: jax.Array | None = None,
    axis_name: AxisName = None,
    forward_mode: bool = False,
    keep_all: bool = False,
    ids: jax.Array | None = None,
) -> ForwardPass:
    inputs = feeding.entry_values(plan, batch, axis_name, ids)
    mode = Mode(train, axis_name, forward_mode, feeding.float_dtype(params, inputs), plan.warned)
    wanted = list(plan.outputs.values())
    return executor.run(plan.steps, mode, params, state, inputs, key, wanted, keep_all)


def outputs(plan: Plan, run: ForwardPass) -> PyTree:
    return one_or_many({name: run.values[path].y for name, path in plan.outputs.items()})


def one_or_many(by_output: dict[str, T]) -> dict[str, T] | T:
    return by_output if len(by_output) > 1 else next(iter(by_output.values()))


def named_values(plan: Plan, run: ForwardPass) -> dict[str, Value]:
    """The value of every input, layer and nested network, from a run that kept them all."""
    own = {name: run.values[name] for name in (*plan.inputs, *plan.by_path)}
    return own | {alias: own[path] for alias, path in plan.aliases.items()}


def targets(plan: Plan, batch: MultiDataSet, scored: Collection[str] = ()) -> dict[str, Target]:
    names = list(scored or plan.scored)
    if not names:
        raise ValueError(
            f"None of this network's outputs ({listing(plan.outputs)}) has a loss. End it with "
            "Output or Loss, or train it with loss_fn=."
        )
    labels = by_name(batch.labels, names, "labels", any_key=plan.any_key)
    options = {"optional": True, "any_key": plan.any_key}
    masks = by_name(batch.label_masks, names, "label masks", **options)
    shared = hasattr(batch.weights, "shape")
    weights = by_name(
        (batch.weights,) * len(names) if shared else batch.weights, names, "weights", **options
    )
    return {name: Target(labels[name], masks[name], weights[name]) for name in names}


def has_labels(plan: Plan, batch: MultiDataSet, scored: Collection[str] = ()) -> bool:
    """Whether the batch has labels for exactly the scored outputs."""
    labels, names = batch.labels, set(scored or plan.scored)
    if isinstance(labels, dict) and not plan.any_key:
        return bool(labels) and labels.keys() == names
    return 0 < len(jax.tree.leaves(labels)) == len(names)


def entries(
    plan: Plan, run: ForwardPass, batch: MultiDataSet, scored: Mapping[str, Scored] | None = None
) -> dict[str, ScoredEntries]:
    """`scored` stands in for the plan's own."""
    found, scored = {}, scored or plan.scored
    for name, target in targets(plan, batch, scored).items():
        layer = scored[name]
        loss, value = losses.resolve(layer.loss), run.values[plan.outputs[name]]
        with executor.blame(name, layer):
            found[name] = _entries(loss, value, target)
        if not isinstance(layer.loss, str | losses.Loss):
            masks = target.real(value.mask, None), value.rows.mask
            for problem in foreign.inspect_loss(
                loss, found[name].outputs, found[name].labels, masks
            ):
                executor.caution(plan.warned, f"The loss of {name!r} {problem}", value.rows)
    return found


def _entries(loss: losses.Loss, value: Value, target: Target) -> ScoredEntries:
    if value.y.ndim == 2 and value.mask is not None and value.mask.ndim == 2:
        raise ValueError(
            f"its outputs {value.y.shape} have a time mask but no axis of units, so masked steps "
            "would be scored as units. Give it (batch, time, 1), as Reshape((-1, 1)) does."
        )
    outputs = masking.at_least_float32(value.y)
    outputs = outputs[:, None] if outputs.ndim == 1 else outputs
    labels = loss.align(outputs.shape, target.labels)
    for what, array in (("label mask", target.mask), ("weights", target.weights)):
        if array is not None and array.shape != outputs.shape[:-1][: array.ndim]:
            raise ValueError(
                f"its outputs {outputs.shape} have entries of shape {outputs.shape[:-1]}, which "
                f"the {what} of shape {array.shape} do not fit."
            )
    real = masking.combine(target.real(value.mask, value.rows.mask), loss.counted(labels))
    if target.weights is not None:
        real = masking.combine(real, target.weights != 0)
    # A function may score whole sequences, with labels that have no time axis.
    fits = real is None or labels.shape[: real.ndim] == real.shape
    labels = feeding.to_device(labels, "A label", real if fits else None)
    labels = masking.fill(labels, real if fits or real is None else _any_within(real, 1))
    weights = masking.entry_weights(outputs.shape[:-1], real, target.weights, outputs.dtype)
    per_entry = loss.weighted(masking.fill(outputs, real), labels, weights)
    if per_entry.shape != weights.shape:
        if target.weights is not None and target.weights.ndim > per_entry.ndim:
            raise ValueError(
                f"its loss function gives losses of shape {per_entry.shape}, so weights must be "
                "(batch,)."
            )
        real = None if real is None else _any_within(real, per_entry.ndim)
        weights = masking.entry_weights(per_entry.shape, real, target.weights, per_entry.dtype)
    weights = weights.astype(per_entry.dtype)
    return ScoredEntries(outputs, labels, per_entry, weights)


def _any_within(mask: ArrayT, rank: int) -> ArrayT:
    return mask.any(tuple(range(rank, mask.ndim)))


def penalties(plan: Plan, params: Params) -> jax.Array | float:
    """Each set of params counts once, and frozen ones not at all."""
    total: jax.Array | float = 0.0
    for owner, step in plan.owners.items():
        if not step.frozen:
            with executor.blame(owner, step.layer):
                penalty = step.layer.penalty(_penalized(step, paths.get(params, owner)))
                if jnp.ndim(penalty):
                    raise ValueError(f"its penalty must be a scalar, got {jnp.shape(penalty)}.")
            total = total + penalty
    return total


def _penalized(step: Step, params: Params) -> Params:
    """A user's `penalty` may read any of its params, so it gets the frozen ones as constants."""
    trained, frozen = step.split(params)
    if isinstance(step.layer, BuiltIn) or not frozen:
        return trained
    return paths.merge(trained, jax.lax.stop_gradient(frozen))


def terms(plan: Plan, params: Params, run: ForwardPass, batch: MultiDataSet) -> list[masking.Sums]:
    """Of this device's rows. The loss is the sum of the terms' means, and the penalties."""
    found = list(run.terms)
    for name, e in entries(plan, run, batch).items():
        layer = plan.scored[name]
        if (head := large_head(plan, name, params, run)) is None:
            total = masking.Sums.of(e.losses, e.weights).total
        else:
            total = logits.total_loss(losses.resolve(layer.loss), head, e.labels, e.weights)
        found.append(masking.Sums(layer.loss_weight * total, e.weights.sum()))
    return found


def total_loss(
    plan: Plan, params: Params, run: ForwardPass, batch: MultiDataSet, axis_name: AxisName
) -> jax.Array:
    means = (term.mean(axis_name) for term in terms(plan, params, run, batch))
    return jnp.asarray(sum(means, penalties(plan, params)))


def unpacked(returned: object) -> tuple[jax.Array, State, Figures]:
    """What a `loss_fn` gave."""
    if not isinstance(returned, tuple) or len(returned) not in (2, 3) or jnp.ndim(returned[0]):
        raise TypeError(
            "loss_fn must return (scalar loss, new state), as net.loss does, or "
            "(scalar loss, new state, {'name': scalar})."
        )
    loss, state, figures = returned if len(returned) == 3 else (returned[0], returned[1], {})
    if not isinstance(figures, Mapping):
        raise TypeError(f"loss_fn's figures must be a dict, got {type(figures).__name__}.")
    for name, value in figures.items():
        check_name(name, "figure of loss_fn")
        if not hasattr(value, "__float__") or jnp.ndim(value):
            raise TypeError(f"loss_fn's figure {name!r} must be one number, got {value!r}.")
    return loss, state, {name: masking.at_least_float32(v) for name, v in figures.items()}


def large_head(plan: Plan, name: str, params: Params, run: ForwardPass) -> logits.Head | None:
    """For an output with too many logits to hold, what stands in for its `outputs` and `losses`."""
    step = plan.by_path[plan.outputs[name]]
    x, dtype = run.values[step.inputs[0]].y, run.values[step.path].y.dtype
    return fusion.large_head(step, executor.layer_params(step, params), x, dtype)
