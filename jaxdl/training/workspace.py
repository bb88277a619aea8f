"""Keeps a large step on the CPU from faulting its memory in anew at every call.

XLA allocates a step's temporaries at each call, and the C library hands large blocks back to the
system in between; that was a third of a ResNet's step. So the activations that the backward pass
reads become results, which the next call is given to overwrite, and the other temporaries are
allocated in pieces small enough to be reused.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxdl.kernels.inspection import kernel_of

_REUSED_BYTES = 32 << 20  # glibc never reuses a larger block
_SMALL_HEAPS: dict[str, Any] = {"xla_multiheap_size_constraint_per_heap": _REUSED_BYTES // 2}


class Workspace:
    """The buffers that the last step left. A trainer's variants of the step share them."""

    def __init__(self) -> None:
        self.buffers: Sequence[jax.Array] = ()

    def take(self, wanted: Sequence[Any]) -> Sequence[jax.Array]:
        buffers, self.buffers = self.buffers, ()
        if [(b.shape, b.dtype) for b in buffers] == [(w.shape, w.dtype) for w in wanted]:
            return buffers
        del buffers
        return jax.device_put([np.empty(w.shape, w.dtype) for w in wanted], may_alias=False)


class Step:
    """`call` is `jax.jit(f, donate_argnums=0)` for `f(state, batch)`."""

    def __init__(self, f: Callable[[Any, Any], Any], workspace: Workspace) -> None:
        self._plain, self._workspace = jax.jit(f, donate_argnums=0), workspace
        self._kept: dict[Any, list[Any]] = {}
        self.call: Callable[[Any, Any], Any] = self._first_call

    def _first_call(self, state: Any, batch: Any) -> Any:
        on_cpu = jax.default_backend() == "cpu"
        large = on_cpu and _bytes_computed(self._plain.trace(state, batch).jaxpr) > _REUSED_BYTES
        self.call = self._call_in_workspace if large else self._plain
        return self.call(state, batch)

    def _call_in_workspace(self, state: Any, batch: Any) -> Any:
        leaves, structure = jax.tree.flatten((state, batch))
        if not all(map(_is_on_one_device, leaves)):
            return self._plain(state, batch)
        kind = structure, tuple(map(jax.typeof, leaves))
        if kind not in self._kept:
            self._kept[kind] = [v.aval for v in _activations(self._plain.trace(state, batch).jaxpr)]
        buffers = self._workspace.take(self._kept[kind])
        result, self._workspace.buffers = self._with_buffers(state, batch, buffers)
        return result

    @functools.cached_property
    def _with_buffers(self) -> Callable[..., Any]:
        plain = self._plain

        def train_step(state: Any, batch: Any, buffers: Sequence[jax.Array]) -> Any:
            traced = plain.trace(state, batch)
            closed, results = traced.jaxpr, len(traced.jaxpr.jaxpr.outvars)
            longer = closed.jaxpr.replace(outvars=[*closed.jaxpr.outvars, *_activations(closed)])
            flat = jax.core.eval_jaxpr(longer, closed.consts, *jax.tree.leaves((state, batch)))
            return jax.tree.unflatten(jax.tree.structure(traced.out_info), flat[:results]), flat[
                results:
            ]

        options = _compiler_options()
        return jax.jit(
            train_step, donate_argnums=(0, 2), keep_unused=True, compiler_options=options
        )


def _is_on_one_device(leaf: Any) -> bool:
    if isinstance(leaf, jax.core.Tracer):
        return False
    return not isinstance(leaf, jax.Array) or len(leaf.devices()) == 1


def _activations(closed: Any) -> list[Any]:
    """The inputs and outputs of the convolutions that are trained, if they are too large to reuse.

    They are all alive when the backward pass starts, so keeping them does not raise the peak.
    """
    eqns = closed.jaxpr.eqns
    read_back = {e.invars[0] for e in eqns if kernel_of(e) == "conv2d_backward_filter"}
    trained = [e for e in eqns if kernel_of(e) == "conv2d" and e.invars[0] in read_back]
    wanted = {variable for e in trained for variable in (e.invars[0], e.outvars[0])}
    computed = [variable for e in eqns for variable in e.outvars if variable in wanted]
    # The CPU works on half floats in wider copies, so these would be kept as well as those.
    kept = [variable for variable in computed if variable.aval.dtype.itemsize >= 4]
    return kept if sum(map(_bytes, kept)) > _REUSED_BYTES else []


def _bytes_computed(closed: Any) -> int:
    """Many times what is alive at once, but enough to tell a small step."""
    return sum(_bytes(variable) for eqn in closed.jaxpr.eqns for variable in eqn.outvars)


def _bytes(variable: core.Var) -> int:
    aval: Any = variable.aval
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0


@functools.cache
def _compiler_options() -> dict[str, Any]:
    """XLA may drop an option in any release, and then refuses it."""
    try:
        jax.jit(lambda: None).lower().compile(_SMALL_HEAPS)
    except jax.errors.JaxRuntimeError:
        return {}
    return _SMALL_HEAPS
