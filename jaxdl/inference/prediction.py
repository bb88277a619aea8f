"""predict: outputs for any number of rows, from one compiled program."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxdl import losses
from jaxdl._util import masking
from jaxdl._util.text import listing
from jaxdl.data import batching
from jaxdl.data.dataset import MultiDataSet
from jaxdl.inference.runner import Runner, partitioning_for
from jaxdl.layers.base import Params, State
from jaxdl.network import feeding, objective, shapes
from jaxdl.network.graph import Graph
from jaxdl.network.plan import Plan
from jaxdl.parallel.strategy import Strategy


def predict(
    net: Graph,
    params: Params,
    state: State,
    inputs: Any,
    *,
    masks: Any = None,
    batch_size: int = 128,
    strategy: Strategy | None = None,
) -> Any:
    """The network's predictions in inference mode, as NumPy, with the rows in order.

    Classifiers give probabilities and Poisson outputs rates; other outputs come as they are. One
    output is an array, and several are a dict.

    Args:
      inputs: an array, a list by position, a dict by name, a MultiDataSet, or an iterable of these
        last. Rows that a `row_mask` marks as padding are left out.
      masks: for the inputs, in the same form.
      batch_size: rows are padded to it, so that a new number of rows needs no new compilation.
      strategy: spreads each batch over that strategy's devices in this process. `Sharded` uses
        its whole mesh, as do params that lie on one; all processes must then pass the same inputs.
    """
    data = inputs if _is_batches(inputs) else _features(feeding.as_batch(inputs, masks))
    if masks is not None and data is inputs:
        raise TypeError("Batches bring their own masks; leave out masks=.")
    if isinstance(data, MultiDataSet) and not len(data):
        empty = jax.eval_shape(
            functools.partial(predictions, net.plan), params, state, shapes.abstract(data, rows=1)
        )
        return objective.one_or_many(
            {n: np.zeros((0, *a.shape[1:]), a.dtype) for n, a in empty.items()}
        )

    runner = Runner(net.plan, partitioning_for(strategy, params))
    batches = runner.batches(data, batch_size, labels=False)
    found = runner.map(predictions, params, state, map(_features, batches.epoch()))
    parts = [
        {name: a if batch.row_mask is None else a[batch.row_mask] for name, a in outputs.items()}
        for batch, outputs in found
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


def predictions(plan: Plan, params: Params, state: State, batch: MultiDataSet) -> dict[str, Any]:
    run = objective.forward(plan, params, state, batch)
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


def _features(batch: MultiDataSet) -> MultiDataSet:
    return MultiDataSet(batch.features, feature_masks=batch.feature_masks, row_mask=batch.row_mask)


def _is_batches(inputs: Any) -> bool:
    if isinstance(inputs, list | tuple):
        return bool(inputs) and isinstance(inputs[0], MultiDataSet)
    if isinstance(inputs, MultiDataSet | Mapping | str) or hasattr(inputs, "shape"):
        return False
    return isinstance(inputs, batching.Stream | Iterable)
