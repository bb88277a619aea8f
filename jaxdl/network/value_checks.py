"""Checks ids, labels and weights on the host, where an error can name the value."""

import functools
from collections.abc import Callable
from typing import cast

import jax
import numpy as np

from jaxdl import losses
from jaxdl._util import masking
from jaxdl._util.text import listing
from jaxdl._util.types import Mask, PyTree
from jaxdl.data.dataset import MultiDataSet
from jaxdl.layers import Embedding
from jaxdl.network import executor, feeding, objective, shapes
from jaxdl.network.plan import Plan, Step


def check_values(
    plan: Plan, data: MultiDataSet, *, labels: bool, augment: Callable[..., object] | None = None
) -> None:
    """Raises for the first unmasked value that the network cannot take.

    If `augment` changes the batch's shapes, what it will make of the values is unknown here.
    """
    if augment is not None:
        sample = shapes.abstract(data, rows=2)
        changed = jax.eval_shape(augment, jax.random.key(0), sample)
        if not isinstance(changed, MultiDataSet) or _shapes_of(changed) != _shapes_of(sample):
            return
    # Of the features only ids are read, so the others may stay on their device.
    data = jax.tree.map_with_path(
        lambda path, array: array if path[0].name == "features" else np.asarray(array), data
    )
    inputs = feeding.features(plan, data)
    for name, (array, mask) in inputs.items():
        real = masking.combine(mask, data.row_mask)
        for step in plan.steps:
            if isinstance(step.layer, Embedding) and step.inputs == (name,):
                _check_ids(step, [name], np.asarray(array), real)
        feeding.check_integers(array, f"The input {name!r}", real)
    for step in plan.steps:
        if isinstance(step.layer, Embedding) and step.inputs[0] not in inputs:
            _check_rearranged_ids(plan, step, data)
    if labels:
        _check_labels(plan, data)


def _shapes_of(batch: MultiDataSet) -> PyTree:
    return jax.tree.map(lambda array: array.shape, (batch.features, batch.labels))


def _refuse(bad: np.ndarray, values: np.ndarray, what: str, rule: str) -> None:
    if bad.any():
        bad = np.broadcast_to(bad, values.shape)
        first = np.unravel_index(bad.argmax(), bad.shape)
        others = f" (and {bad.sum() - 1} more)" if bad.sum() > 1 else ""
        raise ValueError(f"{what} holds {values[first]} in row {first[0]}{others}, but {rule}.")


def _check_ids(step: Step, sources: list[str], ids: np.ndarray, real: Mask) -> None:
    size = cast(Embedding, step.layer).size
    _refuse(
        masking.combine((ids < 0) | (ids >= size), real),
        ids,
        f"The input {listing(map(repr, sources))}",
        f"the Embedding {step.path!r} has {size} rows, for ids 0 to {size - 1}. Make it larger, "
        "or map ids to rows with jaxdl.data.Index",
    )


def _check_rearranged_ids(plan: Plan, step: Step, data: MultiDataSet) -> None:
    before = plan.leading_to(step.inputs)
    if all(getattr(earlier.layer, "rearranges", False) for earlier in before):
        read = {name for earlier in before for name in earlier.inputs}
        ids, real = jax.device_get(_rearranged(plan, step.inputs[0], data))
        _check_ids(step, [name for name in plan.inputs if name in read], ids, real)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _rearranged(plan: Plan, path: str, data: MultiDataSet) -> tuple[jax.Array, jax.Array | None]:
    inputs = feeding.entry_values(plan, data, None)
    run = executor.run(plan.leading_to([path]), executor.Mode(), {}, {}, inputs, None, [path])
    return run.values[path].y, run.values[path].real


def _check_labels(plan: Plan, data: MultiDataSet) -> None:
    features = MultiDataSet(data.features, feature_masks=data.feature_masks)
    values = shapes.infer(plan, features, rows=1).values
    for name, target in objective.targets(plan, data).items():
        layer, value = plan.scored[name], values[plan.outputs[name]]
        loss = losses.resolve(layer.loss)
        shape = (len(data), *(value.y.shape[1:] or (1,)))
        with executor.blame(name, layer):
            labels = loss.align(shape, np.asarray(target.labels))
        bad = loss.bad_labels(shape, labels)
        weights = None if target.weights is None else np.asarray(target.weights)
        bad_weights = np.False_ if weights is None else ~(weights >= 0) | np.isinf(weights)
        wraps = labels.dtype.kind in "iu" and abs(labels).max(initial=0) >= 2**31
        if not (bad.any() or bad_weights.any() or wraps):
            continue
        reaching = None if value.mask is None else np.asarray(_mask_at(plan, name, features))
        real = target.real(reaching, data.row_mask)
        if weights is not None:
            rule = "weights must be finite and not negative"
            _refuse(masking.combine(bad_weights, real), weights, f"The weight of {name!r}", rule)
            real = masking.combine(real, weights != 0)
        rule = loss.for_units(shape[-1]).valid_labels.format(last_unit=shape[-1] - 1)
        _refuse(
            masking.combine(bad, real),
            labels,
            f"The label of {name!r}",
            f"labels for {type(loss).__name__} must be {rule}. Mask unknown ones with label_masks="
            + ", or give the loss ignore=" * hasattr(loss, "ignore"),
        )
        feeding.check_integers(labels, f"The label of {name!r}", real)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _mask_at(plan: Plan, name: str, features: MultiDataSet) -> jax.Array | None:
    """Masks seldom depend on weights or activations, so XLA drops nearly all of this."""
    inputs = feeding.entry_values(plan, features, None)
    params, state, _ = executor.initialize(plan, jax.random.key(0), inputs)
    return objective.forward(plan, params, state, features).values[plan.outputs[name]].mask
