"""What a step reports besides its loss: `train_metrics`, and the figures of a `loss_fn`."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jaxdl._util.masking import Sums
from jaxdl._util.text import listing
from jaxdl.data.dataset import MultiDataSet
from jaxdl.layers.base import Params
from jaxdl.metrics.choice import Choice, Metrics
from jaxdl.metrics.protocol import Summary
from jaxdl.metrics.tally import Tally
from jaxdl.network import measuring, objective
from jaxdl.network.executor import ForwardPass, Value
from jaxdl.network.objective import Figures
from jaxdl.network.plan import Plan

# Sums over some rows, which add up over parts, pieces, devices and steps: under "outputs" each
# output's summaries, and under "own" the `Sums` of a `loss_fn`'s figures.
StepSums = dict[str, dict[str, Summary]]


@dataclasses.dataclass(frozen=True)
class StepFigures:
    plan: Plan
    choice: Choice

    @classmethod
    def of(cls, plan: Plan, train_metrics: Metrics) -> "StepFigures":
        return cls(plan, dataclasses.replace(Choice.of(train_metrics), with_defaults=False))

    @property
    def needs_outputs(self) -> bool:
        return bool(self.choice.items)

    def tallies(self, values: Mapping[str, Value]) -> dict[str, Tally]:
        """For a forward pass with these values, which may be mere shapes."""
        if not self.needs_outputs:
            return {}
        outputs = {n: values[self.plan.outputs[n]].y for n in measuring.scorers(self.plan)}
        units = {name: y.shape[-1] if y.ndim > 1 else 1 for name, y in outputs.items()}
        tallies = measuring.tallies(self.plan, self.choice, units)
        kept = {name for t in tallies.values() for name, f in t.figures.items() if f.source.merge}
        if kept:
            raise ValueError(
                f"train_metrics are added up inside the step, which {listing(sorted(kept))} cannot "
                "be. Give it as metrics=, with the training data to listeners.PeriodicEvaluation."
            )
        return tallies

    def of_outputs(self, params: Params, run: ForwardPass, batch: MultiDataSet) -> StepSums:
        if not (tallies := self.tallies(run.values)):
            return {}
        plan, whole, found = self.plan, self.choice.needs_outputs, {}
        params, run = jax.lax.stop_gradient(params), jax.lax.stop_gradient(run)
        for name, scored in objective.entries(plan, run, batch, measuring.scorers(plan)).items():
            measured = measuring.measure(plan, params, run, name, scored, whole)
            entries = measured.entries(measuring.describe(plan, name, measured.units(plan, name)))
            found[name] = jax.tree.map(jnp.float32, tallies[name].summarize(entries))
        return {"outputs": found}


def of_loss_fn(figures: Figures, rows: jax.Array) -> StepSums:
    weight = rows.astype(jnp.float32)
    own = {name: Sums.of(jnp.float32(value), weight) for name, value in figures.items()}
    return {"own": jax.lax.stop_gradient(own)} if own else {}


def results(sums: StepSums, tallies: Mapping[str, Tally]) -> Figures:
    """On a device or on the host. With several outputs the names are as in "click/accuracy"."""
    found = {}
    for output, summaries in sums.get("outputs", {}).items():
        for name, value in tallies[output].results(summaries).items():
            if not hasattr(value, "__float__") or jnp.ndim(value):
                raise TypeError(f"The result of {name!r} in train_metrics must be one number.")
            found[f"{output}/{name}" if len(tallies) > 1 else name] = value
    return found | {name: own.total / own.weight for name, own in sums.get("own", {}).items()}
