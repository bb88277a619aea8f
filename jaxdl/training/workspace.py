"""Keeps a large step on the CPU from faulting its memory in anew at every call.

XLA allocates all of a step's temporaries as one block at each call, and glibc hands a block of over
32 MB back to the system in between; that was a quarter of a ResNet's step. So the activations
that the backward pass reads become results, which the next call is given to overwrite.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxdl.kernels.inspection import kernel_of

_WORTH_KEEPING_BYTES = 8 << 20
_DEBUGGING = ("jax_disable_jit", "jax_debug_nans", "jax_debug_infs")  # these run `f` untraced


class Workspace:
    """The buffers that the last step left. A trainer's variants of the step share them."""

    def __init__(self) -> None:
        self.buffers: Sequence[jax.Array] = ()

    def take(self, wanted: Sequence[Any], device: Any) -> Sequence[jax.Array]:
        buffers, self.buffers = self.buffers, ()
        held = [(b.shape, b.dtype, b.devices()) for b in buffers]
        if held == [(w.shape, w.dtype, {device}) for w in wanted]:
            return list(buffers)
        del buffers
        with jax.default_device(device):
            return jax.device_put([np.empty(w.shape, w.dtype) for w in wanted], may_alias=False)


class Step:
    """Acts as `jax.jit(f, donate_argnums=0)` does, for `f(state, batch)`.

    If the first call has nothing worth keeping, later ones go straight to that function.
    """

    def __init__(self, f: Callable[[Any, Any], Any], workspace: Workspace) -> None:
        self._plain, self._workspace = jax.jit(f, donate_argnums=0), workspace
        self._with_buffers = _with_buffers(self._plain)
        self._kept: dict[Any, list[Any]] = {}
        self._always_plain = jax.default_backend() != "cpu"

    def __call__(self, state: Any, batch: Any) -> Any:
        if self._always_plain or any(getattr(jax.config, name) for name in _DEBUGGING):
            return self._plain(state, batch)
        leaves, structure = jax.tree.flatten((state, batch))
        if (device := _only_device(leaves)) is None:
            return self._plain(state, batch)
        kind = structure, tuple(map(jax.typeof, leaves))
        if kind not in self._kept:
            self._kept[kind] = [v.aval for v in _activations(self._plain.trace(state, batch).jaxpr)]
        if not self._kept[kind]:
            self._always_plain = len(self._kept) == 1
            return self._plain(state, batch)
        buffers = self._workspace.take(self._kept[kind], device)
        result, buffers = self._with_buffers(state, batch, buffers)
        if not isinstance(buffers[0], jax.core.Tracer):  # as they are under a caller's trace
            self._workspace.buffers = buffers
        return result


def _with_buffers(plain: Any) -> Callable[..., Any]:
    def train_step(state: Any, batch: Any, buffers: Sequence[jax.Array]) -> Any:
        traced = plain.trace(state, batch)  # from JAX's cache
        closed, count = traced.jaxpr, len(traced.jaxpr.jaxpr.outvars)
        longer = closed.jaxpr.replace(outvars=[*closed.jaxpr.outvars, *_activations(closed)])
        flat = jax.core.eval_jaxpr(longer, closed.consts, *jax.tree.leaves((state, batch)))
        return jax.tree.unflatten(jax.tree.structure(traced.out_info), flat[:count]), flat[count:]

    return jax.jit(train_step, donate_argnums=(0, 2), keep_unused=True)


def _only_device(leaves: Sequence[Any]) -> Any:
    """None if the leaves are traced, or are on several devices."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        return None
    devices = {d for leaf in leaves if isinstance(leaf, jax.Array) for d in leaf.devices()}
    return devices.pop() if len(devices) == 1 else None


def _activations(closed: Any) -> list[Any]:
    """The inputs and outputs of the convolutions that are trained, unless they are small.

    They are all alive when the backward pass starts, so keeping them adds little to the peak.
    """
    eqns = closed.jaxpr.eqns
    read_back = {id(e.invars[0]) for e in eqns if kernel_of(e) == "conv2d_backward_filter"}
    trained = [e for e in eqns if kernel_of(e) == "conv2d" and id(e.invars[0]) in read_back]
    wanted = {id(variable) for e in trained for variable in (e.invars[0], e.outvars[0])}
    computed = [variable for e in eqns for variable in e.outvars if id(variable) in wanted]
    # The CPU works on half floats in wider copies, so these would be kept as well as those.
    kept = [variable for variable in computed if variable.aval.dtype.itemsize >= 4]
    size = sum(math.prod(v.aval.shape) * v.aval.dtype.itemsize for v in kept)
    return kept if size > _WORTH_KEEPING_BYTES else []
