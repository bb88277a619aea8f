"""Whether a network, its variables and its vectorizer belong together. Nothing is computed."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from jaxdl import layers as L
from jaxdl import losses
from jaxdl._util import paths
from jaxdl._util.text import listing
from jaxdl._util.types import PyTree, Shaped
from jaxdl._util.warning import warn
from jaxdl.data import MultiDataSet, Vectorizer
from jaxdl.inference.prediction import predictions
from jaxdl.layers.base import BuiltIn, Params, State
from jaxdl.network.executor import blame
from jaxdl.network.graph import Graph
from jaxdl.network.plan import Plan, Step

Variables = dict[str, PyTree]  # one layer's "params" and "state"

_KEEPS_WIDTH = (L.Activation, L.BatchNorm, L.Dropout, L.LayerNorm, L.RMSNorm)
_LABEL_PER_UNIT = (losses.MSE, losses.MAE, losses.Huber, losses.Poisson, losses.BinaryCrossEntropy)
_ROWS = 128  # predict's own batch size
_REFIT = "Pass the Vectorizer that these params were trained with, or train them anew for this one."


def check(net: Graph, params: Params, state: State, vectorizer: Vectorizer | None) -> None:
    """Variables of other layers may be there too, as for a network that was cut from another."""
    if not (isinstance(net, Graph) and isinstance(params, Mapping) and isinstance(state, Mapping)):
        raise TypeError("save takes (path, net, params, state), the last two as dicts.")
    if not isinstance(vectorizer, Vectorizer | None):
        raise TypeError(f"vectorizer must be a fitted jaxdl.data.Vectorizer, got {vectorizer!r}.")
    params, state = jax.tree.map(_abstract, (params, state))
    _check_variables(net.plan, params, state)
    if vectorizer is not None:
        _check_vectorizer(net.plan, params, state, vectorizer)


def _abstract(leaf: object) -> object:
    if hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    return leaf


def _check_variables(plan: Plan, params: Params, state: State) -> None:
    """A user's own layer is passed over: without an input, nothing says what its `init` gives."""
    lacking, problems = [], []
    widths: dict[str, int | None] = {}
    for step in plan.steps:
        layer, width = step.layer, widths.get(step.inputs[0])
        if isinstance(layer, BuiltIn) and type(layer).init is not L.Layer.init:
            given = {"params": paths.get(params, step.owner), "state": paths.get(state, step.owner)}
            if step.adapters and given["params"]:
                with blame(step.owner, layer):
                    given["params"] = jax.eval_shape(step.adapters.merged, given["params"])
            has_own = not (step.tied_to and isinstance(layer, L.Output) and not layer.use_bias)
            stateless = isinstance(layer, L.BatchNorm) and not given["state"]
            if (has_own and not given["params"]) or stateless:
                lacking.append(step.owner)
            else:
                problems += [f"in {step.owner!r}, {d}" for d in _differences(step, given, width)]
        if type(layer) is L.Dense or type(layer) is L.Output:
            widths[step.path] = layer.units
        elif type(layer) in _KEEPS_WIDTH and not callable(getattr(layer, "function", None)):
            widths[step.path] = width
    if lacking:
        names = listing(dict.fromkeys(lacking))
        raise ValueError(f"Cannot save: the params or the state of {names} are missing.")
    if problems:
        raise ValueError(
            f"Cannot save: the variables do not fit the network: {listing(problems)}. Pass the "
            "params and the state that came from this network's init or fit."
        )


def _differences(step: Step, given: Variables, width: int | None) -> list[str]:
    """How `given` differs from what `init` gives for `width` features, or the likeliest width."""
    given = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(jnp.shape(leaf), "float32"), given)
    # Only its kernel tells how wide attention's memory is.
    key = paths.flatten(given).get("params/key/kernel") if len(step.inputs) == 2 else None
    for rank in (2, 3, 4, 5):

        def expected(features: int, rank: int = rank) -> Variables:
            xs = [jax.ShapeDtypeStruct((*[8] * (rank - 1), features), "float32")] * len(step.inputs)
            if key is not None:
                xs[1] = jax.ShapeDtypeStruct((8, 8, *key.shape[:1]), "float32")
            made = jax.eval_shape(lambda: step.layer.init(jax.random.key(0), *xs))
            return dict(zip(given, made, strict=True))

        with contextlib.suppress(ValueError):  # it takes inputs of another rank
            return paths.shape_differences(
                expected(width or _features(step, expected, given)), given
            )
    return []


def _features(step: Step, expected: Callable[[int], Variables], given: Variables) -> int:
    """Infers a layer's input width from the first axis of its variables that grows with it."""
    few = math.prod(getattr(step.layer, name, 1) for name in ("groups", "heads"))
    once, twice, found = map(paths.flatten, (expected(few), expected(2 * few), given))
    for path in filter(found.__contains__, once):
        sizes = zip(once[path].shape, twice[path].shape, found[path].shape, strict=False)
        for small, large, size in sizes:
            if large != small:
                return max(size * few // small, 1)
    return few


def _check_vectorizer(plan: Plan, params: Params, state: State, vectorizer: Vectorizer) -> None:
    schema, learnt = vectorizer.schema, vectorizer.learnt
    groups = schema.inputs_for(plan.inputs, plan.any_key)
    for step in plan.steps:
        group = groups.get(step.inputs[0])
        if isinstance(step.layer, L.Embedding) and group and group.size(learnt) > step.layer.size:
            raise ValueError(
                f"Cannot save: the Vectorizer gives {group.size(learnt):,} ids for "
                f"{step.inputs[0]!r}, but the Embedding {step.path!r} has {step.layer.size:,} "
                f"rows. {_REFIT}"
            )
    unfed = [name for name in plan.inputs if name not in groups]
    if unfed and not set(groups) <= set(plan.inputs):
        raise ValueError(
            f"Cannot save: the network's inputs are {listing(plan.inputs)}, but the Vectorizer's "
            f"are {listing(schema.inputs)}. Give them the same names."
        )
    if unfed:
        warn(_arrays_only(f"The Vectorizer makes nothing for {listing(unfed)}"))
        return
    empty = dict(zip(groups, schema.no_rows(learnt).values(), strict=True))
    inputs = {name: empty[name] for name in plan.inputs}

    try:
        found = _outputs(plan, params, state, inputs, (_ROWS,))
    except Exception as error:  # a user's own layer may raise anything
        try:
            found = _outputs(plan, params, state, inputs, (_ROWS, 1))
        except Exception:
            made = (f"{n!r} ({a.dtype}, rows of shape {a.shape[1:]})" for n, a in inputs.items())
            raise ValueError(
                f"Cannot save: the Vectorizer makes {listing(made)}, which the network cannot take "
                f"with these params. {_REFIT} The cause: {error}"
            ) from error
        warn(_arrays_only("The network takes sequences of the Vectorizer's rows"))
    _check_labels(plan, found, vectorizer)


def _outputs(
    plan: Plan, params: Params, state: State, inputs: Mapping[str, Shaped], leading: tuple[int, ...]
) -> dict[str, jax.ShapeDtypeStruct]:
    """Of the predictions for inputs with these leading axes in place of their first."""
    batch = {n: jax.ShapeDtypeStruct((*leading, *a.shape[1:]), a.dtype) for n, a in inputs.items()}
    return jax.eval_shape(functools.partial(predictions, plan), params, state, MultiDataSet(batch))


def _arrays_only(why: str) -> str:
    return (
        f"{why}, so this model can predict from arrays but not from a table. If that is meant, "
        "leave out vectorizer= and store it with Vectorizer.save."
    )


def _check_labels(plan: Plan, outputs: Mapping[str, Shaped], vectorizer: Vectorizer) -> None:
    labels = vectorizer.schema.labels_for(plan.scored)
    for name in labels.keys() & plan.scored.keys():
        group, loss = labels[name], losses.resolve(plan.scored[name].loss)
        units = outputs[name].shape[-1] if len(outputs[name].shape) > 1 else 1
        size = group.size(vectorizer.learnt)
        is_binary = isinstance(loss, losses.BinaryCrossEntropy) and units == 1
        if not group.gives_ids and isinstance(loss, _LABEL_PER_UNIT) and size != units:
            warn(
                f"decode cannot read this model's predictions: the Vectorizer's label has {size} "
                f"columns, but the output {name!r} has {units} units. {_REFIT}"
            )
        if not group.classes:
            continue
        if is_binary or isinstance(loss, losses.CrossEntropy):
            told_apart = max(units, 2)
            problem = (
                f"the Vectorizer knows {size} classes of {group.encoders[0].column!r}, but the "
                f"output {name!r} tells {told_apart} apart. {_REFIT}"
            )
            if size > told_apart:
                raise ValueError(f"Cannot save: {problem}")
            if size < told_apart:
                warn(f"decode cannot name this model's predictions: {problem}")
