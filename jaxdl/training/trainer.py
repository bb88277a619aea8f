"""Trainer: compiles the training step and keeps its state on the devices."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdl._util import paths, trees
from jaxdl._util.text import listing
from jaxdl.data.batching import round_up
from jaxdl.data.dataset import MultiDataSet, as_dataset
from jaxdl.layers.base import Params, State
from jaxdl.network import shapes
from jaxdl.network.graph import Graph
from jaxdl.network.objective import LossFn
from jaxdl.parallel import processes
from jaxdl.parallel.replicas import AXIS, STEPS_IN_FLIGHT, Replicas
from jaxdl.parallel.strategy import AllReduce, Strategy
from jaxdl.training.placement import single
from jaxdl.training.placement.packing import Packed, pack, unpack
from jaxdl.training.placement.workspace import Workspace
from jaxdl.training.step import Augment, PureStep, StepInfo, TrainState
from jaxdl.training.updater import Updater


class Trainer:
    """What `fit` is made of, for loops of your own.

    Args:
      net: the network.
      optimizer: an Optax transformation. It sees only the params that are not frozen.
      strategy: from `jaxdl.parallel`; None trains on one device.
      loss_fn: replaces `net.loss`, with the same signature.
      augment: `augment(key, batch)` returns the batch to train on. It runs inside the step, on
        each device's rows with a key of that device's own.
      sparse_optimizer: for `Embedding(sparse=True)` tables, if not `optimizer`. It must be
        elementwise, as SGD, Adagrad, Adam and AdamW are.
    """

    def __init__(
        self,
        net: Graph,
        optimizer: optax.GradientTransformation,
        *,
        strategy: Strategy | None = None,
        loss_fn: LossFn | None = None,
        augment: Augment | None = None,
        sparse_optimizer: optax.GradientTransformation | None = None,
    ) -> None:
        if not isinstance(net, Graph):
            raise TypeError(f"net must be a Graph or a Sequential, got {type(net).__name__}.")
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise TypeError(f"optimizer must be one such as optax.adam(1e-3), got {optimizer!r}.")
        if strategy is not None and not isinstance(strategy, Strategy):
            raise TypeError(f"strategy must be one such as parallel.AllReduce(), got {strategy!r}.")
        self.net, self.optimizer, self.strategy, self.loss_fn = net, optimizer, strategy, loss_fn
        updater = Updater.of(net.plan, optimizer, sparse_optimizer)
        self._pure = PureStep(net, updater, strategy or AllReduce(), loss_fn, augment)
        self._compiled: dict[tuple[int, ...], Callable[..., Any]] = {}
        self._workspace = Workspace()
        self._in_flight: collections.deque[jax.Array] = collections.deque()

    @functools.cached_property
    def _replicas(self) -> Replicas | None:
        return None if self.strategy is None else Replicas(self.strategy.devices)

    def pure_init(
        self,
        key: jax.Array,
        batch: Any,
        *,
        params: Params | None = None,
        state: State | None = None,
    ) -> Any:
        """`init` for one device, neither compiled nor copying."""
        sample = self._sample(batch, 1)
        start = self._start_from(key, sample, params, state)
        return self._pure.start(*start, self._pure.touched(sample))

    def pure_step(
        self, ts: Any, batch: Any, *, axis_name: Hashable | None = None
    ) -> tuple[Any, StepInfo]:
        """`step` for one device, uncompiled, for your own `vmap`, `scan` or `shard_map`.

        With `axis_name` it shares the step over that axis by the strategy, or else by `AllReduce`.
        """
        if axis_name is None and self.strategy is not None:
            axis_name = AXIS
        return self._pure.step(ts, as_dataset(batch), axis_name)

    def init(
        self,
        key: jax.Array,
        batch: Any,
        *,
        params: Params | None = None,
        state: State | None = None,
    ) -> Any:
        """The state before the first step. `params` and `state` are copied, or made if absent."""
        replicas = self._replicas
        sample = self._sample(batch, 1 if replicas is None else len(replicas.local))
        touched = self._pure.touched(sample)

        @jax.jit  # so that every leaf has a buffer of its own to donate
        def start(key: jax.Array, params: Params, state: State) -> Any:
            ts = self._pure.start(key, params, state, touched)
            return pack(ts) if replicas is None else ts

        ts = start(*self._start_from(key, sample, params, state))
        if replicas is None:
            ts.steps = np.int32(0)
            return ts
        if replicas.processes > 1:
            corners = [leaf.ravel()[:64] for leaf in jax.tree.leaves((ts.key, ts.replica.params))]
            checksum = f"{sum(map(trees.checksum, jax.device_get(corners))):x}"
            processes.check_same(
                checksum, "their starting checksums", "Give all the same seed and params."
            )
        return replicas.replicate(ts)

    def step(self, ts: Any, batch: Any, *, observers: Sequence[Any] = ()) -> tuple[Any, StepInfo]:
        """One step on a MultiDataSet or `(inputs, labels)`. It consumes `ts`.

        With several processes, `batch` holds this process's rows. Each observer's
        `observe(trace)` is traced into a variant of the step, which is compiled once.
        """
        if type(ts) is not Packed or ts.steps is None:
            _check_alive(ts)
            if self.strategy is None and not isinstance(ts, Packed):  # from pure_init
                ts = _packed_copy(ts)
        variant = tuple(map(id, observers)) if observers else ()
        if variant not in self._compiled:
            self._compiled[variant] = self._compile(tuple(observers))
        if self._replicas is None:
            return self._compiled[variant](ts, batch)

        batch, devices = as_dataset(batch), len(self._replicas.local)
        if len(batch) % devices:
            batch = batch.pad(round_up(len(batch), devices))
        ts, info = self._compiled[variant](ts, self._replicas.split(batch))
        if not self._pure.strategy.synchronous:
            info = _merge_local(info)
        self._in_flight.append(info.loss)
        if len(self._in_flight) > STEPS_IN_FLIGHT:
            self._in_flight.popleft().block_until_ready()
        return ts, info

    def variables(self, ts: Any) -> tuple[Params, State]:
        """Copies of `(params, state)`, which stay valid after further steps.

        With several processes, all must call it.
        """
        _check_alive(ts)
        if self._replicas is None or isinstance(ts, Packed) or ts.step.ndim == 0:
            return _copied_variables(ts)
        joint = ts.replica.params, ts.replica.state
        if not self._pure.strategy.synchronous:
            joint = self._joint_variables(ts.replica)
        params, state = self._replicas.first(joint)
        return paths.merge(params, self._replicas.first(ts.frozen)), state

    @functools.cached_property
    def _joint_variables(self) -> Callable[..., Any]:
        assert self._replicas is not None
        return self._replicas.map(lambda replica: self._pure.strategy.variables(replica, AXIS))

    def _compile(self, observers: tuple[Any, ...]) -> Callable[..., Any]:
        pure = self._pure
        if self._replicas is None:
            return single.compile_step(pure, observers, self._workspace)

        def train_step(ts: TrainState, batch: MultiDataSet) -> tuple[TrainState, StepInfo]:
            return pure.step(ts, batch, AXIS, observers)

        return self._replicas.map(train_step, same=(False, pure.strategy.synchronous), donate=True)

    def _sample(self, batch: Any, devices: int) -> MultiDataSet:
        """The shapes of what the network gets on one device."""
        batch = as_dataset(batch)
        sample = shapes.abstract(batch, rows=-(-len(batch) // devices))
        if self._pure.augment is None:
            return sample
        return jax.eval_shape(self._pure.augmented, jax.random.key(0), sample)

    def _start_from(
        self, key: jax.Array, sample: MultiDataSet, params: Params | None, state: State | None
    ) -> tuple[jax.Array, Params, State]:
        """The key for training, and the variables that were given or else new ones."""
        key, train_key = jax.random.split(key)
        if params is None and state is None:
            return train_key, *self.net.init(key, sample)
        expected = shapes.infer(self.net.plan, sample)
        for name, given in (("params", params), ("state", state)):
            differences = paths.shape_differences(getattr(expected, name), given)
            if given is not None and differences:
                raise ValueError(
                    f"{name}= do not fit this network: {listing(differences)}. "
                    "jaxdl.load_weights copies in the part that does."
                )
        if params is None:
            params = self.net.init(key, sample)[0]
        if state is None:
            state = self._fresh_state(key, sample, expected.state)
        return train_key, params, state

    def _fresh_state(self, key: jax.Array, sample: MultiDataSet, expected: State) -> State:
        if stuck := [path for path in self.net.frozen_paths if paths.get(expected, path)]:
            raise ValueError(
                f"params= were given without state=, so the frozen layers {listing(stuck)} would "
                "keep their initial statistics for good. Pass the state that goes with the params."
            )
        return jax.jit(lambda key: self.net.init(key, sample)[1])(key) if expected else {}


def _check_alive(ts: Any) -> None:
    if not isinstance(ts, TrainState | Packed):
        raise TypeError(f"Expected the state that Trainer.init() gave, got {type(ts).__name__}.")
    leaf = ts.buffers[-1] if isinstance(ts, Packed) else ts.step
    if not isinstance(leaf, jax.core.Tracer) and getattr(leaf, "is_deleted", bool)():
        raise ValueError(
            "This state was consumed by an earlier step. Write ts, info = trainer.step(ts, batch)."
        )


@jax.jit
def _packed_copy(ts: TrainState) -> Packed:
    """`pure_init` does not copy, so its state may hold the caller's own params."""
    return pack(jax.tree.map(jnp.copy, ts))


@jax.jit
def _copied_variables(ts: Any) -> tuple[Params, State]:
    ts = unpack(ts)
    return jax.tree.map(jnp.copy, (paths.merge(ts.replica.params, ts.frozen), ts.replica.state))


@jax.jit
def _merge_local(info: StepInfo) -> StepInfo:
    """One report from those of this process's devices."""
    examples = info.examples.sum()
    loss = (info.loss * info.examples).sum() / jnp.maximum(examples, 1)
    first = jax.tree.map(lambda leaf: leaf[0], info)
    return dataclasses.replace(first, loss=loss, examples=examples)
