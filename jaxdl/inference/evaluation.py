"""evaluate: a network's loss and metrics over a data set, batch by batch."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxdl import losses
from jaxdl._util.types import Array
from jaxdl.data.batching import READ_ONCE
from jaxdl.data.dataset import MultiDataSet
from jaxdl.data.types import Data
from jaxdl.inference.runner import Runner, partitioning_for
from jaxdl.layers.base import Params, State
from jaxdl.metrics import Evaluation
from jaxdl.metrics.choice import Choice, Metrics, Output
from jaxdl.metrics.protocol import Summary
from jaxdl.metrics.tally import Tally
from jaxdl.network import feeding, measuring, objective, shapes
from jaxdl.network.graph import Graph
from jaxdl.network.measuring import Measured
from jaxdl.network.objective import Figures, LossFn
from jaxdl.network.plan import Plan
from jaxdl.parallel.partitioning import Partitioning
from jaxdl.parallel.strategy import Strategy

_MOST_LABELS = 1 << 19  # in one device's batch; each takes about 100 bytes while it is scored


def evaluate(
    net: Graph,
    params: Params,
    state: State,
    data: Data,
    *,
    batch_size: int = 128,
    metrics: Metrics | None = None,
    threshold: float | None = None,
    top_k: int = 5,
    loss_fn: LossFn | None = None,
    strategy: Strategy | None = None,
) -> Evaluation:
    """The loss and the metrics in inference mode, over unmasked entries and by their weights.

    "loss" is what `net.loss(..., train=False)` would give for all the data at once, penalties
    included. By default each output adds the metrics of its kind of loss:

    - classes and yes-or-no: accuracy, precision, recall, f1, auc, pr_auc, log_loss,
      confusion_matrix, and top_5_accuracy (by `top_k`) where there are more classes than that.
    - regression: mse, mae, r2.

    Args:
      data: as for `fit`.
      metrics: a dict `{"name": f}` adds your own, where `f(predictions, labels)` gives a value per
        entry or is a `jaxdl.metrics.Metric`. A list of names, such as `["accuracy", "roc_curve"]`,
        chooses: only what it holds is computed.
      threshold: the probability above which the answer is yes, in place of 0.5.
      loss_fn: replaces `net.loss`; "loss" and its own figures are then means over the batches, by
        their rows.
      strategy: as for `predict`.

    Example:
      >>> import jax, numpy as np
      >>> import jaxdl, jaxdl.layers as L
      >>> x, y = np.eye(2, dtype="float32"), np.array([0, 1])
      >>> net = jaxdl.Sequential([L.Output(2, loss="cross_entropy")])
      >>> params, state = net.init(jax.random.key(0), x)
      >>> params["output_0"]["kernel"] = np.eye(2, dtype="float32")
      >>> found = jaxdl.evaluate(net, params, state, (x, y), metrics=["accuracy"])
      >>> round(found["loss"], 3), found["accuracy"]
      (0.313, 1.0)
    """
    evaluator = Evaluator(
        net,
        data,
        batch_size,
        choice=Choice.of(metrics, top_k=top_k, threshold=threshold),
        loss_fn=loss_fn,
        partitioning=partitioning_for(strategy, params),
    )
    return evaluator(params, state)


class Evaluator:
    """Checks the data once, and then evaluates any variables on it.

    `decoders` say, by output, how predictions and labels are to be converted for the metrics.
    """

    def __init__(
        self,
        net: Graph,
        data: Data,
        batch_size: int,
        *,
        choice: Choice,
        loss_fn: LossFn | None = None,
        partitioning: Partitioning | None = None,
        decoders: Mapping[str, Callable[[Array], Array]] | None = None,
    ) -> None:
        self._plan, self._choice, self._decoders = net.plan, choice, decoders or {}
        self._runner = Runner(net.plan, partitioning, by_row=loss_fn is None)
        # A loss_fn may depend on the batch, which must then be as the user gave it.
        most = _MOST_LABELS if loss_fn is None else None
        self._batches = self._runner.batches(data, batch_size, labels=loss_fn is None, most=most)
        # Compiled anew for each `loss_fn`, since what it reads may have changed.
        fresh = None if loss_fn is None else functools.partial(loss_fn)
        self._score = _BatchScorer(fresh, bool(choice.items), choice.needs_outputs)

    def check_shapes(self, sample: MultiDataSet) -> None:
        """Raises now for what would otherwise fail only after an epoch of training on `sample`."""
        if self._batches.single_pass:
            raise ValueError(f"Cannot validate again and again. {READ_ONCE}")
        expected, batch = shapes.infer(self._plan, sample), self._batches.first()
        if batch is None:
            raise ValueError("The validation data has no rows.")
        score = functools.partial(self._score, self._plan)
        self._outputs(jax.eval_shape(score, expected.params, expected.state, batch)[0])

    def _outputs(self, found: Mapping[str, Measured]) -> dict[str, "_Output"]:
        plan = self._plan
        units = {name: measured.units(plan, name) for name, measured in found.items()}
        return {
            name: _Output(plan, measuring.describe(plan, name, units[name]), tally)
            for name, tally in measuring.tallies(plan, self._choice, units).items()
        }

    def __call__(self, params: Params, state: State) -> Evaluation:
        return self.sums(params, state).result(self._plan)

    def sums(self, params: Params, state: State) -> "Sums":
        means = collections.defaultdict[str, _Mean](_Mean)
        outputs: dict[str, _Output] = {}
        batches = self._runner.map(self._score, params, state, self._batches.epoch())
        for _, (found, figures, weight) in batches:
            outputs = outputs or self._outputs(found)
            for name, value in figures.items():
                means[name].add(value, weight)
            for name, measured in found.items():
                outputs[name].add(measured, self._decoders.get(name))
        return Sums(means, outputs, self._score.loss_fn is not None)


@dataclasses.dataclass
class Sums:
    """What is known of some batches. Those of other parts of the data can be merged in."""

    means: dict[str, "_Mean"]
    outputs: dict[str, "_Output"]
    has_loss_fn: bool

    def merge(self, other: "Sums") -> "Sums":
        for name, mean in other.means.items():
            self.means[name].merge(mean)
        for name, output in other.outputs.items():
            if self.outputs.setdefault(name, output) is not output:
                self.outputs[name].merge(output)
        return self

    def result(self, plan: Plan) -> Evaluation:
        means, outputs = self.means, self.outputs
        scored = self.has_loss_fn or any(o.loss.weight for o in outputs.values())
        if not means["loss"].weight or not scored:
            raise ValueError("There is nothing to evaluate: the data has no unmasked entries.")

        totals = {name: mean.value for name, mean in means.items()}
        if not self.has_loss_fn:
            weighted = (plan.scored[n].loss_weight * o.loss.value for n, o in outputs.items())
            totals["loss"] += sum(weighted)
        return _joined(totals, {name: output.result() for name, output in outputs.items()})


def _joined(totals: dict[str, float], outputs: Mapping[str, dict[str, object]]) -> Evaluation:
    """A figure of the `loss_fn` takes the place of a metric of the same name."""
    first = {"loss": totals["loss"]}
    if len(outputs) == 1:
        return Evaluation(first | next(iter(outputs.values())) | totals)
    return Evaluation(first | totals | {name: Evaluation(own) for name, own in outputs.items()})


@dataclasses.dataclass(frozen=True)
class _BatchScorer:
    """Per batch: each output's entries, and the rest of the loss with the weight that it has.

    Attributes:
      has_metrics: whether the user named any, so that even an output with no loss is measured.
      whole: as for `measuring.measure`.
    """

    loss_fn: LossFn | None
    has_metrics: bool
    whole: bool

    def __call__(
        self, plan: Plan, params: Params, state: State, batch: MultiDataSet
    ) -> tuple[dict[str, Measured], Figures, jax.Array]:
        run = objective.forward(plan, params, state, batch)
        found = {}
        scored = measuring.scorers(plan) if self.loss_fn and self.has_metrics else plan.scored
        if self.loss_fn is None or objective.has_labels(plan, batch, scored):
            for name, entries in objective.entries(plan, run, batch, scored).items():
                found[name] = measuring.measure(plan, params, run, name, entries, self.whole)
        figures: Figures = {}
        if self.loss_fn is None:
            rest = sum((term.mean() for term in run.terms), objective.penalties(plan, params))
        else:
            mode = {"train": False, "key": jax.random.key(0), "axis_name": None}
            rest, _, figures = objective.unpacked(self.loss_fn(params, state, batch, **mode))
        weight = feeding.total_row_weight(plan, batch)
        figures = {name: jnp.asarray(v)[None] for name, v in {"loss": rest, **figures}.items()}
        return found, figures, weight[None]


@dataclasses.dataclass
class _Mean:
    total: float = 0.0
    weight: float = 0.0

    def add(self, values: Array, weights: Array) -> None:
        counted = weights != 0
        self.total += float(values[counted].astype(np.float64) @ weights[counted])
        self.weight += float(weights.sum(dtype=np.float64))

    def merge(self, other: "_Mean") -> None:
        self.total, self.weight = self.total + other.total, self.weight + other.weight

    @property
    def value(self) -> float:
        return self.total / self.weight if self.weight else 0.0


class _Output:
    def __init__(self, plan: Plan, output: Output, tally: Tally) -> None:
        self._output, self._tally, self._has_loss = output, tally, output.name in plan.scored
        self._function = losses.resolve(measuring.scorers(plan)[output.name].loss)
        self.loss = _Mean()
        self._summaries: dict[str, Summary] | None = None

    def add(self, measured: Measured, decode: Callable[[Array], Array] | None) -> None:
        weights = np.asarray(measured.weights)
        if self._output.task != "other":
            # Labels that only a loss_fn understands, such as -1 for unknown, have no metrics.
            shape = (*weights.shape, self._output.units)
            bad = self._function.bad_labels(shape, np.asarray(measured.labels))
            weights = np.where(bad.reshape(*weights.shape, -1).any(-1), 0, weights)
        self.loss.add(measured.losses, weights)
        if weights.any():
            entries = dataclasses.replace(measured, weights=weights).entries(self._output)
            with np.errstate(all="ignore"):  # masked entries may hold anything
                if decode and entries.predictions is not None:
                    labels, predictions = decode(entries.labels), decode(entries.predictions)
                    entries = dataclasses.replace(entries, labels=labels, predictions=predictions)
                self._include(self._tally.summarize(entries))

    def merge(self, other: "_Output") -> None:
        self.loss.merge(other.loss)
        if other._summaries:
            self._include(other._summaries)

    def _include(self, new: dict[str, Summary]) -> None:
        self._summaries = self._tally.merge(self._summaries, new) if self._summaries else new

    def result(self) -> dict[str, object]:
        own = {"loss": self.loss.value} if self._has_loss else {}
        return own | (self._tally.results(self._summaries) if self._summaries else {})
