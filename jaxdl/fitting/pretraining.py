"""pretrain: unsupervised training of one layer after another."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxdl._util import masking, paths
from jaxdl._util.types import ArrayLike, AxisName
from jaxdl.data import kinds
from jaxdl.data.dataset import MultiDataSet
from jaxdl.data.types import Data
from jaxdl.fitting.fit import FitResult, fit
from jaxdl.fitting.history import History
from jaxdl.layers.base import Params, State
from jaxdl.network import objective
from jaxdl.network.executor import Value
from jaxdl.network.graph import Graph
from jaxdl.network.plan import Step


def pretrain(
    net: Graph,
    optimizer: optax.GradientTransformation,
    data: Data | ArrayLike,
    *,
    layers: str | Iterable[str] = "*",
    params: Params | None = None,
    state: State | None = None,
    **options: Any,
) -> FitResult:
    """Trains each layer that has a `pretrain_loss`, in order, on what the layers before it give.

    All other layers run in inference mode and stay as they are. Pass the result's params and state
    to `fit` to go on with labels.

    Args:
      data: inputs as an array or a dict, or data as for `fit`; labels are not needed.
      layers: globs that choose among the pretrainable layers that are not frozen.
      options: those of `fit`, applied to each layer.

    Returns:
      The layers' histories joined; its "layer" figure counts the pretrained layers from 0.
    """
    steps = {
        owner: step
        for owner, step in net.plan.owners.items()
        if hasattr(step.layer, "pretrain_loss") and not step.frozen
    }
    if not steps:
        raise ValueError("Nothing can be pretrained: add an AutoEncoder or VariationalAutoencoder.")
    if refused := {"loss_fn", "checkpoint_dir"} & set(options):
        raise TypeError(f"pretrain does not take {refused.pop()}=.")
    for name, given in (("data", data), ("validation", options.get("validation"))):
        bare = kinds.is_array(given) or (isinstance(given, dict) and len(given) <= len(net.inputs))
        options[name] = MultiDataSet(given) if bare else given

    results = []
    for owner in paths.select(steps, layers, "pretrainable layer"):
        others = [path for path in net.plan.owners if path != owner]
        result = fit(
            net.freeze(*others) if others else net,
            optimizer,
            params=params,
            state=state,
            loss_fn=_LayerLoss(net, steps[owner]),
            **options,
        )
        params, state = result.params, result.state
        results.append(result)
    history = History.join([result.history for result in results], "layer")
    return FitResult(result.params, result.state, history, sum(r.steps for r in results))


@dataclasses.dataclass(frozen=True, eq=False)
class _LayerLoss:
    """A `loss_fn`."""

    net: Graph
    step: Step

    def _input(
        self, params: Params, state: State, batch: MultiDataSet, axis_name: AxisName = None
    ) -> Value:
        plan = self.net.plan
        run = objective.forward(plan, params, state, batch, axis_name=axis_name, keep_all=True)
        return run.values[self.step.inputs[0]]

    def total_weight(self, params: Params, state: State, batch: MultiDataSet) -> jax.Array:
        value = self._input(params, state, batch)
        entries = value.y.shape[:-1]
        return masking.entry_weights(entries, value.real, value.rows.weights, jnp.float32).sum()

    def __call__(
        self,
        params: Params,
        state: State,
        batch: MultiDataSet,
        *,
        train: bool,
        key: jax.Array,
        axis_name: AxisName,
    ) -> tuple[jax.Array, State]:
        value = self._input(params, state, batch, axis_name)
        layer: Any = self.step.layer
        loss = layer.pretrain_loss(
            paths.get(params, self.step.owner),
            jax.lax.stop_gradient(value.y),
            key=key,
            mask=value.real,
            weights=value.rows.weights,
            axis_name=axis_name,
        )
        return loss, state
