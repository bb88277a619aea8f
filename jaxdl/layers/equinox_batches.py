"""Runs an Equinox module, which is written for one example, on a batch."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxdl._util.warning import warn
from jaxdl.layers import equinox_trees
from jaxdl.layers.base import Context, Params, State
from jaxdl.layers.equinox_norm import BatchNorm, row_axis
from jaxdl.layers.equinox_precision import PRODUCTS, narrowed
from jaxdl.layers.normalization import ONE_FEATURE
from jaxdl.layers.wrapping import MODE_ARGUMENTS

_PREPARED = (eqx.nn.BatchNorm, eqx.nn.LayerNorm, *PRODUCTS)


def run(
    original: eqx.Module, params: Params, state: State, ctx: Context, xs: Sequence[jax.Array]
) -> tuple[jax.Array, State]:
    """The outputs, (batch, ...), and the new state."""
    params, xs = jax.tree.map(functools.partial(_widened, ctx), (params, xs))
    module = equinox_trees.with_variables(original, params, state)
    module = eqx.nn.inference_mode(module, not ctx.train)

    def on_row(
        xs: Sequence[jax.Array], key: jax.Array | None, real: jax.Array | None
    ) -> tuple[jax.Array, State]:
        prepare = functools.partial(_prepared, ctx, real)
        ready = jax.tree.map(prepare, module, is_leaf=lambda node: type(node) in _PREPARED)
        if key is None and not ctx.train:
            key = jax.random.key(0)  # many modules split their key even where nothing uses it
        y, new = _call(ready, xs, key, ctx.train)
        after = module if new is None else equinox_trees.holding(module, new)
        return y, equinox_trees.variables(after)[1]

    keys = None if ctx.key is None else ctx.row_keys()
    try:
        return jax.vmap(on_row, out_axes=(0, None), axis_name=row_axis(ctx))(xs, keys, ctx.mask)
    except (RuntimeError, TypeError, ValueError) as error:
        if fix := _fix_for(str(error), ctx):
            raise ValueError(fix) from error
        raise


def _widened(ctx: Context, x: jax.Array) -> jax.Array:
    """All floats get one dtype, since Equinox's convolutions promote nothing."""
    floating = jnp.issubdtype(x.dtype, jnp.floating)
    return jnp.asarray(x, jnp.promote_types(ctx.dtype, jnp.float32)) if floating else x


def _prepared(ctx: Context, real: jax.Array | None, node: Any) -> object:
    """A part of the module, as it is to run on a row whose mask is `real`."""
    if type(node) is eqx.nn.BatchNorm:
        return BatchNorm(node, ctx, real)
    if type(node) is eqx.nn.LayerNorm and ctx.train and node.shape == (1,):
        warn(f"A LayerNorm in layer {ctx.path!r} {ONE_FEATURE}")
    if type(node) in PRODUCTS and jnp.finfo(ctx.dtype).bits < 32:
        return narrowed(node, ctx.dtype)
    return node


def _call(
    module: Any, xs: Sequence[jax.Array], key: jax.Array | None, train: bool
) -> tuple[jax.Array, eqx.nn.State | None]:
    """Calls `module` on one example, with those other arguments that it takes."""
    arguments = dict(inspect.signature(module.__call__).parameters)
    for name, argument in list(arguments.items())[: len(xs)]:
        if argument.kind is argument.POSITIONAL_OR_KEYWORD:  # an input takes it, whatever its name
            del arguments[name]
    # Beside `inference`, Equinox's own layers keep `deterministic` only to warn of it.
    modes = {"inference": False} if "inference" in arguments else MODE_ARGUMENTS
    offered = {"key": key} | {name: train == in_training for name, in_training in modes.items()}
    options = {name: value for name, value in offered.items() if name in arguments}
    needs_state = "state" in arguments and arguments["state"].default is inspect.Parameter.empty
    if not needs_state and not equinox_trees.has_state(module):
        return module(*xs, **options), None
    if "state" not in arguments:
        raise TypeError(
            "its module has a state, so its __call__ must take an argument named `state` and "
            "return (output, state)."
        )
    match module(*xs, state=eqx.nn.State(module), **options):
        case (y, eqx.nn.State() as new):
            return y, new
    raise TypeError("its module takes a state, so its __call__ must return (output, state).")


def _fix_for(message: str, ctx: Context) -> str | None:
    """Equinox and `vmap` word these errors for those who call the module themselves."""
    if "out_axes" in message:
        return (
            "its module's new state differs from row to row, but a batch has one state. Average "
            f"it with jax.lax.pmean(..., {row_axis(ctx)!r})."
        )
    if "requires a key" in message or ("key" in message and "NoneType" in message):
        if ctx.key is None:
            return "it draws random numbers, so it needs a key. Pass key=."
        return (
            "its module draws random numbers without a key. Give its __call__ an argument named "
            "`key`, and pass that on to its dropout."
        )
    return None
