"""export_onnx: a network and its weights as an ONNX model."""

import collections
import functools
import os

import jax
import numpy as np
from jax.extend import core

from jaxdl._util import extras, files, paths
from jaxdl.data.matching import GroupLike
from jaxdl.data.types import Inputs
from jaxdl.layers.base import Params, State
from jaxdl.network import feeding
from jaxdl.network.graph import Graph
from jaxdl.network.plan import Plan
from jaxdl.storage.onnx.builder import FLOAT, INT64, Body, Builder, Node, Value
from jaxdl.storage.onnx.tracing import Samples, Tracing
from jaxdl.storage.onnx.translating import Refusal, Translator


def export_onnx(
    path: str | os.PathLike[str],
    net: Graph,
    params: Params,
    state: State,
    inputs: Inputs,
    *,
    masks: GroupLike = None,
) -> None:
    """Writes what `predict` computes as an ONNX model that takes any number of rows.

    The model's inputs and outputs have the network's names, and the mask of an input `x` is the
    boolean input `x_mask`. It computes in float32. A layer that ONNX cannot express is refused by
    name, with a ValueError.

    Args:
      path: the file, which is replaced atomically. Weights over 2 GB go in a file beside it.
      inputs: samples, (rows, ...): an array, a list by position or a dict by name. They fix the
        dtypes, and every size but the rows and, where the network allows it, the length of time.
      masks: samples, (rows,) or (rows, time), for the inputs that are to have masks.
    """
    extras.require("onnx", "onnx")
    from jaxdl.storage.onnx import writing

    file = files.local_path(path)
    if file.is_dir():
        raise IsADirectoryError(f"{file} is a folder. Name a file, such as {file / 'model.onnx'}.")
    if not isinstance(net, Graph):
        raise TypeError(
            f"export_onnx takes a Graph, got {type(net).__name__}. For a Model, pass model.net, "
            "model.params and model.state."
        )
    given = feeding.features(net.plan, feeding.as_batch(inputs, masks))
    samples = {name: jax.tree.map(_described, pair) for name, pair in given.items()}
    _check_inputs(net.plan, samples)
    weights = jax.tree.map(np.asarray, (params, state))
    variables = jax.tree.map(_described, weights)
    translate = functools.partial(_translate, net.plan, weights, samples)
    body, fixed = Tracing(net.plan, variables, samples).most_general(translate)
    writing.write(file, body, {name: f"Its length is fixed. {why}" for name, why in fixed.items()})


def _described(array: np.ndarray) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _check_inputs(plan: Plan, samples: Samples) -> None:
    masks = [f"{name}_mask" for name, (_, mask) in samples.items() if mask is not None]
    ((name, count),) = collections.Counter([*samples, *masks, *plan.outputs]).most_common(1)
    if count > 1:
        raise ValueError(
            f"The ONNX model would have two values named {name!r}: inputs, outputs and masks, "
            "which are named like 'x_mask', must all differ. Rename one in the Graph, or end that "
            "output with a node of its own, such as Activation('identity')."
        )
    for name, (x, _) in samples.items():
        if np.issubdtype(x.dtype, np.complexfloating):
            raise TypeError(f"The input {name!r} is {x.dtype}, but ONNX computes on real numbers.")


def _translate(
    plan: Plan, weights: tuple[Params, State], samples: Samples, jaxpr: core.ClosedJaxpr
) -> Body:
    g = Builder()
    leaves = jax.tree.leaves_with_path(weights)
    operands = [g.constant(leaf, paths.path_of(at[1:])) for at, leaf in leaves]
    traced = iter(jaxpr.in_avals)
    operands = [g.cast(x, next(traced).dtype) for x in operands]
    inputs = []
    for name, pair in samples.items():
        for suffix, sample in zip(("", "_mask"), pair, strict=True):
            if sample is not None:
                aval, dtype = next(traced), np.dtype(sample.dtype)
                # NumPy, through which most runtimes are fed, has no bfloat16.
                x = Value(name + suffix, aval.shape, dtype if dtype.kind in "biuf" else FLOAT)
                g.define_sizes(x)
                inputs.append(x)
                operands.append(_narrowed(g, x, aval.dtype))

    outputs = []
    for name, y in zip(plan.outputs, Translator(g, plan.by_path).run(jaxpr, operands), strict=True):
        if isinstance(y, Refusal):
            step = plan.by_path.get(y.layer)
            who = f"Layer {y.layer!r} ({type(step.layer).__name__})" if step else f"Output {name!r}"
            raise ValueError(
                f"{who} uses {y.operation}, which export_onnx cannot translate. Write it with "
                "other operations, or use jaxdl.export."
            )
        outputs.append(Value(name, y.shape, y.dtype))
        g.nodes.append(Node("Identity", [y], outputs[-1:], {}))
    return Body(inputs, g.nodes, outputs)


def _narrowed(g: Builder, x: Value, dtype: np.dtype) -> Value:
    """An id too large for int32 must not wrap round to one that is in the table."""
    if x.dtype == INT64 and dtype == np.int32:
        bounds = (g.constant(np.int64(n)) for n in (np.iinfo(dtype).min, np.iinfo(dtype).max))
        x = g.node("Clip", [x, *bounds], x.shape)
    return g.cast(x, dtype)
