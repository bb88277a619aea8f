"""Runs a function over batches in inference mode, for `predict` and `evaluate`."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from jaxdl.data import batching
from jaxdl.data.dataset import MultiDataSet
from jaxdl.layers.base import Params, State
from jaxdl.layers.checks import is_size
from jaxdl.network.plan import Plan
from jaxdl.network.value_checks import check_values
from jaxdl.parallel.replicas import STEPS_IN_FLIGHT, Replicas
from jaxdl.parallel.strategy import Strategy

_MAX_PADDING_BYTES = 4 << 20


class Runner:
    """Runs a function of a batch in inference mode, on one device or on this process's."""

    def __init__(self, plan: Plan, strategy: Strategy | None) -> None:
        self._plan = plan
        self._devices = () if strategy is None else tuple(Replicas(strategy.devices).local)

    def batches(self, data: Any, batch_size: int, *, labels: bool) -> batching.Batches:
        dataset = batching.in_memory(data)
        if dataset is not None and len(dataset) and is_size(batch_size):  # else Batches refuses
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
