"""predict: outputs for any number of rows, from one compiled program."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxdl import losses, masking
from jaxdl.data import batching
from jaxdl.data.dataset import MultiDataSet
from jaxdl.layers.base import Params, State
from jaxdl.network import feeding, objective, shapes
from jaxdl.network.graph import Graph
from jaxdl.network.plan import Plan
from jaxdl.network.value_checks import check_values
from jaxdl.parallel.replicas import Replicas
from jaxdl.parallel.strategy import Strategy
from jaxdl.training.trainer import STEPS_IN_FLIGHT

_MAX_PADDING_BYTES = 4 << 20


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
      strategy: spreads each batch over that strategy's devices in this process.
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

    runner = Runner(net.plan, strategy)
    batches = runner.batches(data, batch_size, labels=False)
    found = runner.map(predictions, params, state, map(_features, batches.epoch()))
    parts = [
        {name: a if batch.row_mask is None else a[batch.row_mask] for name, a in outputs.items()}
        for batch, outputs in found
    ]
    if not parts:
        raise ValueError("The data has no rows.")
    joined = {name: np.concatenate([part[name] for part in parts]) for name in net.outputs}
    return objective.one_or_many(joined)


def predictions(plan: Plan, params: Params, state: State, batch: MultiDataSet) -> dict[str, Any]:
    run = objective.forward(plan, params, state, batch)
    outputs = {}
    for name, path in plan.outputs.items():
        y = run.values[path].y
        y = masking.at_least_float32(y) if jax.dtypes.issubdtype(y.dtype, np.floating) else y
        outputs[name] = (
            losses.resolve(plan.scored[name].loss).predict(y) if name in plan.scored else y
        )
    return outputs


class Runner:
    """Runs a function of a batch in inference mode, on one device or on this process's."""

    def __init__(self, plan: Plan, strategy: Strategy | None) -> None:
        self._plan = plan
        self._devices = () if strategy is None else tuple(Replicas(strategy.devices).local)

    def batches(self, data: Any, batch_size: int, *, labels: bool) -> batching.Batches:
        dataset = batching.in_memory(data)
        if dataset is not None and len(dataset):
            row_bytes = sum(a.nbytes for a in jax.tree.leaves(dataset.features)) // len(dataset)
            if (batch_size - len(dataset)) * row_bytes > _MAX_PADDING_BYTES:
                # Rows this large cost more to pad than to compile for a few sizes.
                batch_size = min(batch_size, 1 << (len(dataset) - 1).bit_length())
            data = dataset.pad(len(dataset))  # with a row mask, whatever the number of rows
        check = functools.partial(check_values, self._plan, labels=labels)
        return batching.Batches(data, batch_size, check, devices=len(self._devices) or 1)

    def map(
        self, f: Callable[..., Any], params: Params, state: State, batches: Iterable[MultiDataSet]
    ) -> Iterator[tuple[MultiDataSet, Any]]:
        """Each batch with `f(plan, params, state, batch)`, whose arrays all lead with the rows."""
        run = _compiled(f, self._plan, self._devices)(params, state)
        waiting: collections.deque[tuple[MultiDataSet, Any]] = collections.deque()

        def finish() -> tuple[MultiDataSet, Any]:
            batch, result = waiting.popleft()
            result = jax.device_get(result)
            if self._devices:
                result = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), result)
            return batch, result

        for batch in batches:
            waiting.append((batch, run(batch)))
            if len(waiting) > STEPS_IN_FLIGHT:
                yield finish()
        while waiting:
            yield finish()


@functools.lru_cache(maxsize=32)
def _compiled(f: Callable[..., Any], plan: Plan, devices: tuple[Any, ...]) -> Callable[..., Any]:
    """A function that places the variables and returns the function of a batch."""
    if not devices:
        jitted = jax.jit(functools.partial(f, plan))
        return lambda *variables: functools.partial(jitted, *jax.device_put(variables))
    replicas = Replicas(devices)
    mapped = replicas.map(functools.partial(f, plan))

    def bind(*variables: Any) -> Callable[..., Any]:
        placed = replicas.replicate(variables)
        return lambda batch: mapped(*placed, replicas.split(batch))

    return bind


def _features(batch: MultiDataSet) -> MultiDataSet:
    return MultiDataSet(batch.features, feature_masks=batch.feature_masks, row_mask=batch.row_mask)


def _is_batches(inputs: Any) -> bool:
    if isinstance(inputs, list | tuple):
        return bool(inputs) and isinstance(inputs[0], MultiDataSet)
    if isinstance(inputs, MultiDataSet | Mapping | str) or hasattr(inputs, "shape"):
        return False
    return isinstance(inputs, batching.Stream | Iterable)
