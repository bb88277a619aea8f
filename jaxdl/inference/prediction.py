"""predict: outputs for any number of rows, from a few compiled programs."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard

import jax
import numpy as np

from jaxdl import losses
from jaxdl._util import masking
from jaxdl._util.text import listing
from jaxdl._util.types import ArrayLike
from jaxdl.data import kinds
from jaxdl.data.dataset import MultiDataSet
from jaxdl.data.matching import GroupLike
from jaxdl.data.types import Data
from jaxdl.inference import requests
from jaxdl.inference.padding import bucket
from jaxdl.inference.runner import Runner, partitioning_for
from jaxdl.layers.base import Params, State
from jaxdl.layers.checks import is_size
from jaxdl.network import feeding, objective, shapes
from jaxdl.network.graph import Graph
from jaxdl.network.plan import Plan
from jaxdl.network.user_code import has_user_code
from jaxdl.parallel.strategy import Strategy


def predict(
    net: Graph,
    params: Params,
    state: State,
    inputs: Data | ArrayLike,
    *,
    masks: GroupLike = None,
    batch_size: int = 128,
    strategy: Strategy | None = None,
) -> Any:  # an array or a dict, by the network; a union would make every caller check
    """The network's predictions in inference mode, as NumPy, with the rows in order.

    Classifiers give probabilities and Poisson outputs rates; other outputs come as they are. One
    output is an array, and several are a dict.

    Args:
      inputs: an array, a list by position, a dict by name, a MultiDataSet, or batches as for `fit`,
        which need no labels. Rows that a `row_mask` marks as padding are left out.
      masks: for the inputs, in the same form.
      batch_size: rows are padded to 1, 8, 32 or this, and a small network takes 16 batches in one
        call, so any number of rows needs at most five compilations.
      strategy: spreads each batch over that strategy's devices in this process. `Sharded` uses
        its whole mesh, as do params that lie on one; all processes must then pass the same inputs.

    Returns:
      For each output, an array of (rows, ..., units).

    Example:
      >>> import jax, numpy as np
      >>> import jaxdl, jaxdl.layers as L
      >>> x = np.eye(2, dtype="float32")
      >>> net = jaxdl.Sequential([L.Output(2, loss="cross_entropy")])
      >>> params, state = net.init(jax.random.key(0), x)
      >>> probabilities = jaxdl.predict(net, params, state, x)
      >>> probabilities.shape, np.allclose(probabilities.sum(-1), 1)
      ((2, 2), True)
    """
    if masks is None and strategy is None:
        outputs = requests.answer(predictions, net.plan, params, state, inputs, batch_size)
        if outputs is not None:
            return objective.one_or_many(outputs)
    data = _data(net.plan, inputs, masks)
    if isinstance(data, MultiDataSet) and not len(data):
        empty = jax.eval_shape(
            functools.partial(predictions, net.plan), params, state, shapes.abstract(data, rows=1)
        )
        return objective.one_or_many(
            {n: np.zeros((0, *a.shape[1:]), a.dtype) for n, a in empty.items()}
        )

    # A user's layer may squeeze a single row away.
    if isinstance(data, MultiDataSet) and is_size(batch_size) and not has_user_code(net.plan):
        batch_size = bucket(len(data), batch_size)
    runner = Runner(net.plan, partitioning_for(strategy, params))
    batches = runner.batches(data, batch_size, labels=None)
    found = runner.map(predictions, params, state, map(_features, batches.epoch()))
    with _as_given(net.plan, params, state, data):
        parts = [
            {name: a if batch.row_mask is None else a[batch.row_mask] for name, a in ys.items()}
            for batch, ys in found
        ]
    if not parts:
        raise ValueError("The data has no rows.")
    for name in net.outputs:
        if len(found_shapes := sorted({part[name].shape[1:] for part in parts})) > 1:
            raise ValueError(
                f"The output {name!r} has rows of shape {listing(found_shapes)} in different "
                "batches, which cannot be joined. Pad the sequences to one length, as "
                "MultiDataSet.concatenate does, or predict batch by batch."
            )
    joined = {name: np.concatenate([part[name] for part in parts]) for name in net.outputs}
    return objective.one_or_many(joined)


def predictions(
    plan: Plan, params: Params, state: State, batch: MultiDataSet, *, forward_mode: bool = False
) -> dict[str, jax.Array]:
    run = objective.forward(plan, params, state, batch, forward_mode=forward_mode)
    outputs = {}
    for name, path in plan.outputs.items():
        y = run.values[path].y
        if len(y) != len(batch):
            raise ValueError(
                f"The output {name!r} has {len(y)} rows for a batch of {len(batch)}, but a "
                "prediction needs one for each. Follow every Stack with an Unstack."
            )
        y = masking.at_least_float32(y) if jax.dtypes.issubdtype(y.dtype, np.floating) else y
        outputs[name] = (
            losses.resolve(plan.scored[name].loss).predict(y) if name in plan.scored else y
        )
    return outputs


@contextlib.contextmanager
def _as_given(plan: Plan, params: Params, state: State, data: object) -> Iterator[None]:
    """Has a layer's error show the caller's shapes, and not those of a padded batch."""
    try:
        yield
    except (TypeError, ValueError) as padded:
        if isinstance(data, MultiDataSet) and not has_user_code(plan):
            try:
                run = functools.partial(predictions, plan)
                jax.eval_shape(run, params, state, shapes.abstract(data))
            except type(padded) as error:
                raise error from None
        raise


def _features(batch: MultiDataSet) -> MultiDataSet:
    return MultiDataSet(batch.features, feature_masks=batch.feature_masks, row_mask=batch.row_mask)


def _data(plan: Plan, inputs: Any, masks: GroupLike) -> object:
    """A MultiDataSet, or a source of batches."""
    if isinstance(inputs, list | tuple):
        if inputs and _is_batch(inputs[0]):
            return _source(iter(inputs), masks)
        if len(inputs) > len(plan.inputs) == 1 and all(getattr(a, "shape", ()) for a in inputs):
            raise ValueError(
                f"Expected inputs for 1 ({plan.inputs[0]}), got {len(inputs)}. If the list holds "
                "batches, pass iter() of it; np.stack a list that holds rows, or for sequences of "
                "several lengths use MultiDataSet.from_sequences."
            )
    elif kinds.is_source(inputs):
        return _source(inputs, masks)
    elif _is_dict(inputs) and len(inputs) > len(plan.inputs):
        inputs = feeding.naming(plan, labels=None)(inputs)
    return _features(feeding.as_batch(inputs, masks))


def _source(batches: object, masks: object) -> object:
    if masks is not None:
        raise TypeError("Batches bring their own masks; leave out masks=.")
    return batches


def _is_batch(item: object) -> bool:
    """Whether an item of a list can be neither one of the inputs nor a row of one."""
    if isinstance(item, list | tuple):
        found = [getattr(part, "shape", ()) for part in item]
        return len(set(found)) > 1 or (len(found) == 1 and len(found[0]) > 1)
    return isinstance(item, MultiDataSet) or _is_dict(item)


def _is_dict(item: object) -> TypeGuard[Mapping[str, object]]:
    return isinstance(item, Mapping) and not kinds.is_array(item)
