"""The checks. Each turns what it is given into one scalar function."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeGuard, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxdl._util.types import Array, ArrayLike, Key, PyTree
from jaxdl.data.dataset import MultiDataSet, as_dataset
from jaxdl.data.types import Batch
from jaxdl.gradcheck.lines import random_signed
from jaxdl.gradcheck.options import CheckOptions, parse
from jaxdl.gradcheck.problem import Subject
from jaxdl.gradcheck.report import Report
from jaxdl.gradcheck.runner import run


class Network(Protocol):
    @property
    def loss(self) -> Callable[..., Sequence[PyTree]]:
        """As `Graph.loss`: the scalar loss comes first."""


class Pretrainable(Protocol):
    @property
    def pretrain_loss(self) -> Callable[..., jax.Array]: ...


def check_function(
    f: Callable[..., ArrayLike],
    params: PyTree,
    *,
    args: Sequence[PyTree] = (),
    **options: Unpack[CheckOptions],
) -> Report:
    """Compares the gradient of the scalar `f(params, *args)` with central differences.

    For each entry, `a` is the gradient and `n = (f(p + epsilon) - f(p - epsilon)) / (2 * epsilon)`.
    They agree if `|a - n| / (|a| + |n|) <= max_rel_error` or `|a - n| < min_abs_error`.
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

    Example:
      >>> import jax.numpy as jnp
      >>> from jaxdl import gradcheck
      >>> gradcheck.check_function(lambda p: jnp.sin(p["w"]).sum(), {"w": jnp.arange(3.0)})
      <Gradient check passed in float64: 3 checked, 0 failed, 0 at kinks>
    """
    _require(callable(f), "check_function takes a function", f)
    _require(isinstance(args, tuple | list), "args= takes a tuple of arguments", args)
    return run(Subject(f, {"": params}, tuple(args)), options)


def check_vjp(op: Callable[..., PyTree], *args: PyTree, **options: Unpack[CheckOptions]) -> Report:
    """Checks the backward pass of `op(*args)`, which may return any pytree of arrays.

    The cotangents are random. Paths begin with the names of `op`'s parameters, or else with
    "arg0", "arg1" and so on. Python numbers beside arrays are held constant.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from jaxdl import gradcheck
      >>> square = jax.custom_vjp(lambda x: x * x)
      >>> square.defvjp(lambda x: (x * x, x), lambda x, g: (g * x,))  # it lacks a factor of 2
      >>> report = gradcheck.check_vjp(square, jnp.array([1.0, 2.0]))
      >>> bool(report), report.leaves[0].pattern
      (False, 'too small by a factor of 0.5')
    """
    _require(callable(op), "check_vjp takes a function", op)
    trees = dict(zip(_argument_names(op, len(args)), args, strict=True))
    weighted = _weighted_sum(op, parse(options).seed)
    return run(Subject(weighted, trees, bare_floats_are_settings=True), options)


def check_gradients(
    net: Network,
    params: PyTree,
    state: PyTree,
    batch: Batch,
    key: Key | None = None,
    *,
    inputs: bool = False,
    train: bool = True,
    before_each: Callable[[PyTree], PyTree] | None = None,
    **options: Unpack[CheckOptions],
) -> Report:
    """Checks the gradient of `net.loss`, penalties included. Frozen layers are skipped.

    Every evaluation gets the same key and state, so dropout and batch norm need no care.

    Args:
      batch: a MultiDataSet, or `(features, labels)`.
      key: for layers that draw random numbers; by default it comes from `seed`.
      inputs: also check the gradient for the features, under the path "inputs".
      train: whether the network runs in training mode.
      before_each: maps `state` to the state that each evaluation starts from.

    Example:
      >>> import jax, numpy as np
      >>> import jaxdl, jaxdl.layers as L
      >>> x, y = np.eye(2, dtype="float32"), np.array([0, 1])
      >>> net = jaxdl.Sequential([L.Output(2, loss="cross_entropy")])
      >>> params, state = net.init(jax.random.key(0), x)
      >>> jaxdl.gradcheck.check_gradients(net, params, state, (x, y))
      <Gradient check passed in float64: 6 checked, 0 failed, 0 at kinks>
    """
    _require(_is_network(net), "check_gradients takes a network, with a loss method", net)

    def loss(params: PyTree, state: PyTree, batch: Batch, key: Array) -> jax.Array:
        if before_each is not None:
            state, before = before_each(state), state
            _require(state is not None or before is None, "before_each must return a state", state)
        return net.loss(params, state, batch, train=train, key=_as_key(key))[0]

    def loss_with_features(
        params: PyTree, features: PyTree, state: PyTree, batch: MultiDataSet, key: Array
    ) -> jax.Array:
        return loss(params, state, batch.replace(features=features), key)

    noise, frozen = _key_or_seed(key, options), getattr(net, "frozen_paths", ())
    if not inputs:
        return run(Subject(loss, {"": params}, (state, batch, noise), frozen), options)
    batch = as_dataset(batch)
    trees = {"": params, "inputs": batch.features}
    return run(Subject(loss_with_features, trees, (state, batch, noise), frozen), options)


def check_pretrain_layer(
    layer: Pretrainable,
    params: PyTree,
    inputs: PyTree,
    key: Key | None = None,
    **options: Unpack[CheckOptions],
) -> Report:
    """Checks the gradient of `layer.pretrain_loss` for that layer's own `params`.

    `inputs` are what the layer reads, (batch, ..., features). `key` is as for `check_gradients`.
    """
    pretrains = _is_pretrainable(layer)
    _require(pretrains, "check_pretrain_layer takes a layer with a pretrain_loss method", layer)

    def loss(params: PyTree, inputs: PyTree, key: jax.Array) -> jax.Array:
        return layer.pretrain_loss(params, inputs, key=_as_key(key))

    return run(Subject(loss, {"": params}, (inputs, _key_or_seed(key, options))), options)


def assert_gradients(
    subject: Report | Network | Pretrainable | Callable[..., PyTree],
    /,
    *args: PyTree,
    **options: Any,
) -> Report:
    """Runs the check that suits `subject`, and raises AssertionError with the table if it fails.

    `subject` is a network, a pretrainable layer or a function, followed by the arguments of its
    check; or it is a finished `Report`. A function's outputs may be a scalar or arrays.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    if isinstance(subject, Report):
        _require(not args and not options, "A report takes no further arguments", args or options)
        report = subject
    elif _is_pretrainable(subject):
        report = check_pretrain_layer(subject, *args, **options)
    elif _is_network(subject):
        report = check_gradients(subject, *args, **options)
    elif not callable(subject):
        raise _wrong_type("check_vjp takes a function", subject)
    elif len(args) == 1:
        weighted = _weighted_sum(subject, options.get("seed") or 0)
        report = check_function(weighted, *args, **options)
    else:
        report = check_vjp(subject, *args, **options)
    if not report:
        raise AssertionError(str(report))
    return report


def _is_network(subject: object) -> TypeGuard[Network]:
    return callable(getattr(subject, "loss", None))


def _is_pretrainable(subject: object) -> TypeGuard[Pretrainable]:
    return hasattr(subject, "pretrain_loss")


def _weighted_sum(op: Callable[..., PyTree], seed: int) -> Callable[..., ArrayLike]:
    """`op` as a scalar function. Unequal weights expose mistakes that cancel in a plain sum."""

    def weighted(*args: PyTree) -> ArrayLike:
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


def _argument_names(op: Callable[..., object], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(op).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[n] if n < len(names) else f"arg{n}" for n in range(count)]


def _key_or_seed(key: Key | None, options: CheckOptions) -> Array:
    """A seed becomes a key only within the program, which saves compiling others to make it."""
    _require(key is None or hasattr(key, "dtype"), "key must be like jax.random.key(0)", key)
    return np.asarray(parse(options).seed % 2**32, np.uint32) if key is None else key


def _as_key(key: Array) -> Array:
    return jax.random.key(key) if key.shape == () and key.dtype == np.uint32 else key


def _require(condition: bool, wanted: str, given: object) -> None:
    if not condition:
        raise _wrong_type(wanted, given)


def _wrong_type(wanted: str, given: object) -> TypeError:
    return TypeError(f"{wanted}, got {type(given).__name__}.")
