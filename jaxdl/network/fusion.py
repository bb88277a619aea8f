"""Rewrites runs of steps into cheaper ones with the same result."""

import collections
import dataclasses
from collections.abc import Sequence

import jax

from jaxdl.layers import Activation, MaxPool2D
from jaxdl.layers.options import activation_function
from jaxdl.network.plan import Step


def rewrite(steps: Sequence[Step], wanted: Sequence[str] | None) -> list[Step]:
    """Moves a ReLU behind the max pool that reads it, where it sees a fraction of the data.

    The ReLU's own step stays if anything else reads it or it is `wanted` (None wants all), and the
    pool's value is computed in the same way whoever is watching.
    """
    by_path = {step.path: step for step in steps}
    rewritten: list[Step] = []
    bypassed = set()
    for step in steps:
        before = by_path.get(step.inputs[0])
        if type(step.layer) is MaxPool2D and before and _is_relu(before, step):
            pooled = f"{step.path}.pooled"  # no layer's name holds a dot
            rewritten.append(dataclasses.replace(step, path=pooled, inputs=before.inputs))
            rewritten.append(dataclasses.replace(step, layer=before.layer, inputs=(pooled,)))
            bypassed.add(before.path)
        else:
            rewritten.append(step)
    if wanted is None:
        return rewritten
    readers = collections.Counter(name for step in rewritten for name in step.inputs)
    return [s for s in rewritten if s.path not in bypassed or readers[s.path] or s.path in wanted]


def _is_relu(step: Step, reader: Step) -> bool:
    return (
        type(step.layer) is Activation
        and activation_function(step.layer.function) is jax.nn.relu
        and (step.dtype, step.block) == (reader.dtype, reader.block)
    )
