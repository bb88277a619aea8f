"""What a forward pass gives the metrics."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import cast

import jax
import jax.numpy as jnp
from flax import struct

from jaxdl import losses
from jaxdl.kernels import logits
from jaxdl.layers.base import Params
from jaxdl.layers.outputs import Loss, Output, Scored
from jaxdl.metrics import choice, entries
from jaxdl.metrics.entries import Array, Entries, Ranking
from jaxdl.metrics.tally import Tally
from jaxdl.network import objective, wiring
from jaxdl.network.executor import ForwardPass
from jaxdl.network.objective import ScoredEntries
from jaxdl.network.plan import Plan


@struct.dataclass
class Measured:
    """One output's arrays, which all lead with the rows. A large head has only its `ranked`."""

    labels: jax.Array
    losses: jax.Array
    weights: Array
    outputs: jax.Array | None = None
    predictions: jax.Array | None = None
    ranked: Ranking | None = None

    def units(self, plan: Plan, name: str) -> int:
        if self.outputs is not None:
            return self.outputs.shape[-1]
        return cast(Output, plan.scored[name]).units

    def entries(self, output: choice.Output) -> Entries:
        arrays = {name: value for name, value in vars(self).items() if name != "losses"}
        return Entries(task=output.task, link=output.link, units=output.units, **arrays)


def scorers(plan: Plan) -> dict[str, Scored]:
    """The outputs that have a loss. With none, as a `loss_fn` allows, all can have labels."""
    return plan.scored or dict.fromkeys(plan.outputs, _UNSCORED)


def describe(plan: Plan, name: str, units: int) -> choice.Output:
    loss = losses.resolve(scorers(plan)[name].loss).for_units(units)
    return choice.Output(name, loss.task, loss.link, units, getattr(loss, "ignore", None))


def tallies(plan: Plan, chosen: choice.Choice, units: Mapping[str, int]) -> dict[str, Tally]:
    """For the outputs that have these numbers of units, in the network's order."""
    outputs = [describe(plan, name, units[name]) for name in scorers(plan) if name in units]
    return {
        name: Tally(figures, squashed=_is_squashed(plan, name))
        for name, figures in chosen.figures(outputs).items()
    }


def measure(
    plan: Plan, params: Params, run: ForwardPass, name: str, scored: ScoredEntries, whole: bool
) -> Measured:
    """With `whole`, even a large head's logits are held all at once."""
    loss = losses.resolve(scorers(plan)[name].loss)
    labels = scored.labels
    if (*labels.shape, 1) == scored.outputs.shape:  # or a user's metric would broadcast them
        labels = labels[..., None]
    own = functools.partial(Measured, labels=labels, weights=scored.weights)
    is_head = name in plan.scored and not whole
    if not is_head or (head := objective.large_head(plan, name, params, run)) is None:
        predictions = loss.predict(scored.outputs)
        return own(losses=scored.losses, outputs=scored.outputs, predictions=predictions)
    per_entry, ranked = logits.map_entries(_LossAndRanking(loss), head, scored.labels)
    return own(losses=per_entry, ranked=ranked)


@dataclasses.dataclass(frozen=True)
class _LossAndRanking:
    """All that is needed of a large head's logits, which then never leave their chunk."""

    loss: losses.Loss

    def __call__(self, outputs: jax.Array, labels: jax.Array) -> tuple[jax.Array, Ranking]:
        ranking = entries.ranking(outputs, self.loss.predict(outputs), labels)
        return self.loss(outputs, labels), ranking


def _is_squashed(plan: Plan, name: str) -> bool:
    step = plan.by_path.get(plan.outputs[name])
    if step is not None and isinstance(step.layer, Loss):
        step = plan.by_path.get(step.inputs[0])
    return step is not None and wiring.last_function(step.layer) in ("sigmoid", "softmax")


def _no_loss(outputs: jax.Array, labels: jax.Array) -> jax.Array:
    """For each entry that has a label, or else for each row."""
    entries = outputs.shape[:-1]
    return jnp.zeros(entries if labels.shape[: len(entries)] == entries else entries[:1])


_UNSCORED = Loss(_no_loss)
