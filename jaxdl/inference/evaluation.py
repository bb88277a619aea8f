"""evaluate: a network's loss and metrics over a data set, batch by batch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdl import losses, metrics
from jaxdl._util import masking
from jaxdl.data.batching import READ_ONCE
from jaxdl.data.dataset import MultiDataSet
from jaxdl.inference.runner import Runner, partitioning_for
from jaxdl.kernels import logits
from jaxdl.layers.base import Params, State
from jaxdl.layers.outputs import Output, Scored
from jaxdl.metrics import Evaluation, Ranking
from jaxdl.network import feeding, objective, shapes
from jaxdl.network.graph import Graph
from jaxdl.network.objective import LossFn
from jaxdl.network.plan import Plan
from jaxdl.parallel.partitioning import Partitioning
from jaxdl.parallel.strategy import Strategy


def evaluate(
    net: Graph,
    params: Params,
    state: State,
    data: Any,
    *,
    batch_size: int = 128,
    top_k: int = 5,
    loss_fn: LossFn | None = None,
    strategy: Strategy | None = None,
) -> Evaluation:
    """The loss and the metrics in inference mode, over unmasked entries and by their weights.

    "loss" is what `net.loss(..., train=False)` would give for all the data at once, penalties
    included. Each output adds the metrics of its kind of loss:

    - classes and yes-or-no: accuracy, precision, recall, f1, auc, pr_auc, log_loss,
      confusion_matrix, and top_5_accuracy (by `top_k`) where there are more classes than that.
    - regression: mse, mae, r2.

    Args:
      data: as for `fit`.
      loss_fn: replaces `net.loss`; "loss" is then its mean over the batches, by their rows.
      strategy: as for `predict`.
    """
    evaluator = Evaluator(
        net,
        data,
        batch_size,
        top_k=top_k,
        loss_fn=loss_fn,
        partitioning=partitioning_for(strategy, params),
    )
    return evaluator(params, state)


class Evaluator:
    """Checks the data once, and then evaluates any variables on it."""

    def __init__(
        self,
        net: Graph,
        data: Any,
        batch_size: int,
        *,
        top_k: int = 5,
        loss_fn: LossFn | None = None,
        partitioning: Partitioning | None = None,
    ) -> None:
        if top_k < 1:
            raise ValueError(f"top_k must be at least 1, got {top_k}.")
        self._plan, self._top_k = net.plan, top_k
        self._runner = Runner(net.plan, partitioning, by_row=loss_fn is None)
        self._batches = self._runner.batches(data, batch_size, labels=loss_fn is None)
        self._score = _BY_OUTPUTS if loss_fn is None else _BatchScorer(loss_fn)

    def check_shapes(self, sample: MultiDataSet) -> None:
        """Raises now for what would otherwise fail only after an epoch of training on `sample`."""
        if self._batches.single_pass:
            raise ValueError(f"Cannot validate again and again. {READ_ONCE}")
        expected, batch = (
            shapes.infer(self._plan, sample),
            self._batches.first(),
        )
        if batch is None:
            raise ValueError("The validation data has no rows.")
        jax.eval_shape(
            functools.partial(self._score, self._plan), expected.params, expected.state, batch
        )

    def __call__(self, params: Params, state: State) -> Evaluation:
        rest = _Mean()
        outputs: dict[str, _Output] = {}
        for _, (entries, (loss, weight)) in self._runner.map(
            self._score, params, state, self._batches.epoch()
        ):
            rest.add(loss, weight)
            for name, found in entries.items():
                if name not in outputs:
                    outputs[name] = _Output(self._plan.scored[name], self._top_k)
                outputs[name].add(*found)
        scored = self._score.loss_fn is not None or any(o.loss.weight for o in outputs.values())
        if not rest.weight or not scored:
            raise ValueError("There is nothing to evaluate: the data has no unmasked entries.")

        total = rest.value
        if self._score.loss_fn is None:
            total += sum(
                self._plan.scored[n].loss_weight * o.loss.value for n, o in outputs.items()
            )
        results = {name: outputs[name].result() for name in self._plan.scored if name in outputs}
        if len(results) == 1:
            return Evaluation({**next(iter(results.values())), "loss": total})
        return Evaluation({"loss": total, **results})


@dataclasses.dataclass(frozen=True, eq=False)
class _BatchScorer:
    """Per batch: each output's entries, and the rest of the loss with the weight that it has.

    Each is compiled anew, since what a `loss_fn` reads may have changed since it was last traced.
    """

    loss_fn: Callable[..., Any] | None

    def __call__(self, plan: Plan, params: Params, state: State, batch: MultiDataSet) -> Any:
        run = objective.forward(plan, params, state, batch)
        found = {}
        shown: tuple[jax.Array, jax.Array] | Ranking
        if self.loss_fn is None or objective.has_labels(plan, batch):
            for name, e in objective.entries(plan, run, batch).items():
                loss = losses.resolve(plan.scored[name].loss)
                if (head := objective.large_head(plan, name, params, run)) is None:
                    shown, per_entry = (e.outputs, loss.predict(e.outputs)), e.losses
                else:
                    per_entry, shown = logits.map_entries(_LossAndRanking(loss), head, e.labels)
                found[name] = (shown, e.labels, per_entry, e.weights)
        if self.loss_fn is None:
            rest = run.loss + objective.penalties(plan, params)
        else:
            rest = self.loss_fn(
                params, state, batch, train=False, key=jax.random.key(0), axis_name=None
            )[0]
        rows = feeding.entry_values(plan, batch, None)[plan.inputs[0]].rows
        weight = masking.entry_weights(rows.ids.shape, rows.mask, rows.weights, jnp.float32).sum()
        return found, (jnp.asarray(rest)[None], weight[None])


_BY_OUTPUTS = _BatchScorer(None)


@dataclasses.dataclass(frozen=True)
class _LossAndRanking:
    """All that is needed of a large head's logits, which then never leave their chunk."""

    loss: losses.Loss

    def __call__(
        self, outputs: jax.Array, labels: jax.Array
    ) -> tuple[jax.Array, Ranking[jax.Array]]:
        ranking = metrics.ranking(outputs, self.loss.predict(outputs), labels)
        return self.loss(outputs, labels), ranking


@dataclasses.dataclass
class _Mean:
    total: float = 0.0
    weight: float = 0.0

    def add(self, values: np.ndarray, weights: np.ndarray) -> None:
        counted = weights != 0
        self.total += float(values[counted].astype(np.float64) @ weights[counted])
        self.weight += float(weights.sum(dtype=np.float64))

    @property
    def value(self) -> float:
        return self.total / self.weight if self.weight else 0.0


class _Output:
    def __init__(self, layer: Scored, top_k: int) -> None:
        self._function, self._top_k = losses.resolve(layer.loss), top_k
        self._units = layer.units if isinstance(layer, Output) else 0
        self.loss = _Mean()
        self._metrics: Any = None

    def _maker(self, units: int) -> Any:
        loss = self._function.for_units(units)
        return {
            "classes": functools.partial(metrics.Multiclass, top_k=self._top_k),
            "binary": functools.partial(metrics.Binary, probabilities=loss.link == "sigmoid"),
            "regression": metrics.Regression,
        }.get(loss.task)

    def add(
        self,
        shown: tuple[np.ndarray, np.ndarray] | Ranking[np.ndarray],
        labels: np.ndarray,
        per_entry: np.ndarray,
        weights: np.ndarray,
    ) -> None:
        """`shown` is the outputs and their predictions, or for a large head only their ranking."""
        ranked = isinstance(shown, Ranking)
        shape = (*weights.shape, self._units) if ranked else shown[0].shape
        # Labels that only a loss_fn understands, such as -1 for unknown, have no metrics.
        bad, make = self._function.bad_labels(shape, labels), self._maker(shape[-1])
        if make is not None:
            weights = np.where(bad.reshape(*weights.shape, -1).any(-1), 0, weights)
        self.loss.add(per_entry, weights)
        real = weights != 0
        if make is not None and real.any():
            self._metrics = self._metrics or make(shape[-1])
            labels = labels.reshape(shape) if shape[-1] == 1 else labels
            counted, weights = [array[real] for array in shown], weights[real].astype(np.float64)
            if ranked:
                self._metrics.add_ranking(Ranking(*counted), weights)
            else:
                self._metrics.add(*counted, labels[real], weights)

    def result(self) -> Evaluation:
        return Evaluation(
            {"loss": self.loss.value, **(self._metrics.result() if self._metrics else {})}
        )
