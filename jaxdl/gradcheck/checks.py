"""The checks. Each turns what it is given into one scalar function."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdl.data.dataset import as_dataset
from jaxdl.gradcheck.lines import random_signed
from jaxdl.gradcheck.options import parse
from jaxdl.gradcheck.problem import Subject
from jaxdl.gradcheck.report import Report
from jaxdl.gradcheck.runner import run


def check_function(
    f: Callable[..., Any], params: Any, *, args: Sequence[Any] = (), **options: Any
) -> Report:
    """Compares the gradient of the scalar `f(params, *args)` with central differences.

    An entry agrees if `|a - n| / (|a| + |n|) <= max_rel_error` or `|a - n| < min_abs_error`.
    Leaves that are not floating-point are skipped. The options are those of every check.

    Args:
      params: any pytree, such as an array, a dict, or a Flax or Equinox model.
      args: further arguments. They are cast like `params`, but not checked.
      dtype: the type to check in, float64 by default. It sets the defaults of the next three.
      epsilon: the step; 1e-6 in float64.
      max_rel_error, min_abs_error: 1e-5 and 1e-8 in float64.
      exclude_params: paths or globs of leaves to skip.
      max_per_param: check at most this many entries of each leaf, drawn at random.
      directions: check each leaf along this many random directions, and not entry by entry.
      seed: for all random choices.
      refine: take a second look at what disagrees, to tell round-off and kinks from mistakes.
      exit_on_first_error: stop at the first failure.
      verbose: print every comparison, and the report.
      progress: show progress on stderr once a check has run for some seconds.
      memory_budget: bytes for the evaluations that run at once.

    Raises:
      ValueError: if there is nothing to check, or `f` is not deterministic.
    """
    _require(callable(f), "check_function takes a function", f)
    _require(isinstance(args, tuple | list), "args= takes a tuple of arguments", args)
    return run(Subject(f, {"": params}, tuple(args)), options)


def check_vjp(op: Callable[..., Any], *args: Any, **options: Any) -> Report:
    """Checks the backward pass of `op(*args)`, which may return any pytree of arrays.

    The cotangents are random. Paths begin with the names of `op`'s parameters, or else with
    "arg0", "arg1" and so on. Python numbers beside arrays are held constant.
    """
    _require(callable(op), "check_vjp takes a function", op)
    trees = dict(zip(_argument_names(op, len(args)), args, strict=True))
    weighted = _weighted_sum(op, parse(options).seed)
    return run(Subject(weighted, trees, bare_floats_are_settings=True), options)


def check_gradients(
    net: Any,
    params: Any,
    state: Any,
    batch: Any,
    key: jax.Array | None = None,
    *,
    inputs: bool = False,
    train: bool = True,
    before_each: Callable[[Any], Any] | None = None,
    **options: Any,
) -> Report:
    """Checks the gradient of `net.loss`, penalties included. Frozen layers are skipped.

    Every evaluation gets the same key and state, so dropout and batch norm need no care.

    Args:
      batch: a MultiDataSet, or `(features, labels)`.
      key: for layers that draw random numbers; by default it comes from `seed`.
      inputs: also check the gradient for the features, under the path "inputs".
      train: whether the network runs in training mode.
      before_each: maps `state` to the state that each evaluation starts from.
    """
    has_loss = callable(getattr(net, "loss", None))
    _require(has_loss, "check_gradients takes a network, with a loss method", net)

    def loss(params: Any, state: Any, batch: Any, key: jax.Array) -> Any:
        if before_each is not None:
            state, before = before_each(state), state
            _require(state is not None or before is None, "before_each must return a state", state)
        return net.loss(params, state, batch, train=train, key=_as_key(key))[0]

    def loss_with_features(params: Any, features: Any, state: Any, batch: Any, key: Any) -> Any:
        return loss(params, state, batch.replace(features=features), key)

    key, frozen = _key_or_seed(key, options), getattr(net, "frozen_paths", ())
    if not inputs:
        return run(Subject(loss, {"": params}, (state, batch, key), frozen), options)
    batch = as_dataset(batch)
    trees = {"": params, "inputs": batch.features}
    return run(Subject(loss_with_features, trees, (state, batch, key), frozen), options)


def check_pretrain_layer(
    layer: Any, params: Any, inputs: Any, key: jax.Array | None = None, **options: Any
) -> Report:
    """Checks the gradient of `layer.pretrain_loss` for that layer's own `params`."""
    pretrains = hasattr(layer, "pretrain_loss")
    _require(pretrains, "check_pretrain_layer takes a layer with a pretrain_loss method", layer)

    def loss(params: Any, inputs: Any, key: jax.Array) -> Any:
        return layer.pretrain_loss(params, inputs, key=_as_key(key))

    return run(Subject(loss, {"": params}, (inputs, _key_or_seed(key, options))), options)


def assert_gradients(subject: Any, /, *args: Any, **options: Any) -> Report:
    """Runs the check that suits `subject`, and raises AssertionError with the table if it fails.

    `subject` is a network, a pretrainable layer or a function, followed by the arguments of its
    check; or it is a finished `Report`. A function's outputs may be a scalar or arrays.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    if isinstance(subject, Report):
        _require(not args and not options, "A report takes no further arguments", args or options)
        report = subject
    elif hasattr(subject, "pretrain_loss"):
        report = check_pretrain_layer(subject, *args, **options)
    elif callable(getattr(subject, "loss", None)):
        report = check_gradients(subject, *args, **options)
    elif len(args) == 1 and callable(subject):
        weighted = _weighted_sum(subject, options.get("seed") or 0)
        report = check_function(weighted, *args, **options)
    else:
        report = check_vjp(subject, *args, **options)
    if not report:
        raise AssertionError(str(report))
    return report


def _weighted_sum(op: Callable[..., Any], seed: int) -> Callable[..., Any]:
    """`op` as a scalar function. Unequal weights expose mistakes that cancel in a plain sum."""

    def weighted(*args: Any) -> Any:
        result = op(*args)
        outputs = [
            part
            for y in jax.tree.leaves(result)
            if hasattr(y, "dtype") and jnp.issubdtype(y.dtype, jnp.inexact)
            for part in ((y.real, y.imag) if jnp.iscomplexobj(y) else (y,))
        ]
        if not outputs:
            raise ValueError("There is nothing to check: the op returns no floating-point array.")
        rng, dtype = np.random.default_rng(seed), jnp.result_type(float)
        # A lone scalar gets a weight too, or a rule that ignores its cotangent would pass.
        weights = [random_signed(rng, y.shape).astype(y.dtype).astype(dtype) for y in outputs]
        return sum(jnp.sum(y.astype(dtype) * w) for y, w in zip(outputs, weights, strict=True))

    return weighted


def _argument_names(op: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(op).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[n] if n < len(names) else f"arg{n}" for n in range(count)]


def _key_or_seed(key: jax.Array | None, options: dict[str, Any]) -> Any:
    """A seed becomes a key only within the program, which saves compiling others to make it."""
    _require(key is None or hasattr(key, "dtype"), "key must be like jax.random.key(0)", key)
    return np.asarray(parse(options).seed % 2**32, np.uint32) if key is None else key


def _as_key(key: Any) -> jax.Array:
    return jax.random.key(key) if key.shape == () and key.dtype == np.uint32 else key


def _require(condition: bool, wanted: str, given: Any) -> None:
    if not condition:
        raise TypeError(f"{wanted}, got {type(given).__name__}.")
