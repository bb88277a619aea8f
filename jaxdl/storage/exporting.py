"""export: a network and its weights as a StableHLO program that needs no jaxdl to run."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxdl._util.types import PyTree
from jaxdl.data.dataset import MultiDataSet
from jaxdl.data.matching import GroupLike
from jaxdl.data.types import Inputs
from jaxdl.inference.prediction import predictions
from jaxdl.layers.base import Params, State
from jaxdl.network import feeding, objective, shapes
from jaxdl.network.graph import Graph


def export(
    net: Graph,
    params: Params,
    state: State,
    inputs: Inputs,
    *,
    masks: GroupLike = None,
    platforms: Sequence[str] | None = None,
) -> jax.export.Exported:
    """What `predict` computes, as a `jax.export.Exported` that takes any number of rows.

    Run it with `exported.call(inputs)`, or `exported.call(inputs, masks)` if there are masks, in
    the form given here (a list becomes a tuple). `exported.serialize()` gives bytes.

    Args:
      inputs, masks: samples, which fix every size but the batch's.
      platforms: such as ("cpu", "cuda", "tpu"); by default the current one.
    """
    rows: Any = jax.export.symbolic_shape("rows")[0]
    sample = shapes.abstract(feeding.as_batch(inputs, masks), rows)

    def of_one_row(*row: PyTree) -> PyTree:
        features, *masks = jax.tree.map(lambda array: array[None], row)
        batch = MultiDataSet(features, feature_masks=masks[0] if masks else None)
        outputs = objective.one_or_many(predictions(net.plan, params, state, batch))
        return jax.tree.map(lambda array: array[0], outputs)

    # Through vmap, so that no layer has to cope with a symbolic size.
    program = jax.jit(jax.vmap(of_one_row))
    arguments = (group for group in (sample.features, sample.feature_masks) if group is not None)
    return jax.export.export(program, platforms=platforms)(*arguments)
