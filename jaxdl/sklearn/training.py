"""Trains with early stopping, on programs that are compiled once for any number of rows."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdl._util import paths
from jaxdl.data import MultiDataSet
from jaxdl.inference.evaluation import evaluate
from jaxdl.layers.base import Params, State
from jaxdl.network.graph import Graph
from jaxdl.network.user_code import has_user_code
from jaxdl.network.value_checks import check_values
from jaxdl.training.step import TrainState
from jaxdl.training.trainer import Trainer

_STEPS_PER_CALL = 16
_MOST_CALLS_PER_ROUND = 32
_AVERAGING = 0.99  # in place of a falling learning rate, which would need the number of steps
_L1 = 2.0  # divided by the number of rows, since more data needs less of a penalty
_MIN_GAIN = 5e-4  # the least improvement of the loss that counts


@dataclasses.dataclass(frozen=True)
class Trained:
    net: Graph
    params: Params
    state: State
    epochs: int
    losses: list[float]


class _Programs:
    def __init__(
        self, net: Graph, learning_rate: float, weight_decay: float, selector: str | None
    ) -> None:
        adamw = optax.adamw(learning_rate, weight_decay=weight_decay)

        def trainer(l1: jax.Array | float) -> Trainer:
            """The penalty is no part of the network, which would tie it to the number of rows."""

            def penalized(gradients: Params, params: Params) -> Params:
                if selector is None:
                    return gradients
                push = l1 * jnp.sign(paths.get(params, selector))
                return paths.put(gradients, selector, paths.get(gradients, selector) + push)

            optimizer = optax.chain(optax.stateless(penalized), adamw)
            return Trainer(net, optimizer, sparse_optimizer=sparse, ema=_AVERAGING)

        def steps(
            ts: TrainState, stack: MultiDataSet, l1: jax.Array
        ) -> tuple[TrainState, jax.Array]:
            ts, infos = jax.lax.scan(trainer(l1).pure_step, ts, stack)
            return ts, infos.loss

        sparse = adamw if any(getattr(s.layer, "sparse", False) for s in net.plan.steps) else None
        self.trainer = trainer(0.0)
        self.init = jax.jit(self.trainer.pure_init)
        self.steps = jax.jit(steps, donate_argnums=0)


_programs = functools.lru_cache(maxsize=16)(_Programs)


def train(
    net: Graph,
    data: MultiDataSet,
    rows: np.ndarray,
    held_out: np.ndarray,
    *,
    selector: str | None,
    learning_rate: float,
    weight_decay: float,
    batch_size: int,
    max_epochs: int,
    patience: int,
    seed: int,
) -> Trained:
    """On `rows` of `data`. The result is that of the round with the least loss on `held_out`.

    A round is an epoch, but 16 steps at least and 512 at most. `selector` is the path of a kernel
    that gets an L1 penalty, with which it drops features that say nothing.
    """
    programs = (_Programs if has_user_code(net.plan) else _programs)(
        net, learning_rate, weight_decay, selector
    )
    net = programs.trainer.net  # equal to `net`, but with inference compiled already
    check_values(net.plan, data, labels=True)
    stacks, validation = _stacks(data, rows, batch_size, seed), data[held_out]
    per_epoch = math.ceil(len(rows) / (batch_size * _STEPS_PER_CALL))
    per_round = min(per_epoch, _MOST_CALLS_PER_ROUND)
    ts = programs.init(jax.random.key(seed), data[np.resize(rows, batch_size)])
    losses: list[float] = []
    waited = 0
    while waited < patience and len(losses) * per_round < max_epochs * per_epoch:
        for _ in range(per_round):
            stack = next(stacks)  # while the device works, but never further ahead
            ts, each = programs.steps(jax.block_until_ready(ts), stack, _L1 / len(rows))
        variables, loss = programs.trainer.variables(ts), float(np.mean(np.asarray(each)))
        if len(validation):
            loss = evaluate(net, *variables, validation, batch_size=1024, metrics=[])["loss"]
            waited = 0 if loss < min(losses, default=math.inf) * (1 - _MIN_GAIN) else waited + 1
        if not math.isfinite(loss):
            raise FloatingPointError(f"The loss became {loss}. Lower learning_rate.")
        if not len(validation) or loss < min(losses, default=math.inf):
            best = variables
        losses.append(loss)
    return Trained(net, *best, math.ceil(len(losses) * per_round / per_epoch), losses)


def _stacks(data: MultiDataSet, rows: np.ndarray, size: int, seed: int) -> Iterator[MultiDataSet]:
    """Arrays of (steps, size, ...). One shuffled pass runs into the next, so none is padded."""
    rng, order, count = np.random.default_rng(seed), rows[:0], _STEPS_PER_CALL * size
    while True:
        passes = math.ceil((count - len(order)) / len(rows))
        if passes > 0:
            order = np.concatenate([order, *(rng.permutation(rows) for _ in range(passes))])
        chosen, order = order[:count].reshape(_STEPS_PER_CALL, size), order[count:]
        yield jax.tree.map(lambda array, chosen=chosen: array.take(chosen, 0), data)
