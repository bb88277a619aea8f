"""Reuses the memory of a large step on the CPU, which saves page faults at every call.

XLA allocates all of a step's temporaries as one block at each call, and glibc hands a block of over
32 MB back to the system in between; that was a quarter of a ResNet's step. So the activations
that the backward pass reads become results, which the next call is given to overwrite.

Where only XLA knows in which form it will store an activation, the step gets spare buffers instead.
They are filled last of all, so until then XLA is free to put temporaries in them.
"""

import contextlib
import ctypes
import logging
import math
import platform
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxdl._util.types import PyTree, Shaped
from jaxdl.kernels.inspection import kernels_of

_log = logging.getLogger(__name__)

_WORTH_KEEPING_BYTES = 8 << 20
_LEAST_VALUES = 1 << 15
_DEBUGGING = ("jax_disable_jit", "jax_debug_nans", "jax_debug_infs")  # these run `f` untraced


class Workspace:
    """The buffers that the last step left. A trainer's variants of the step share them."""

    def __init__(self) -> None:
        self.buffers: Sequence[jax.Array] = ()

    def take(self, wanted: Sequence[Shaped], devices: set[jax.Device]) -> Sequence[jax.Array]:
        """Placed as the step's results will be, or its second call would compile again."""
        buffers, self.buffers = self.buffers, ()
        held = [(b.shape, b.dtype) for b in buffers], _committed_to(buffers)
        if held == ([(w.shape, w.dtype) for w in wanted], devices):
            return list(buffers)
        del buffers
        blanks = [np.empty(w.shape, w.dtype) for w in wanted]
        return jax.device_put(blanks, next(iter(devices), None), may_alias=False)


class ReusingJit:
    """Acts as `jax.jit(f, donate_argnums=0)` does, for `f(state, batch)`.

    If the first call has nothing worth keeping, later ones go straight to that function.
    """

    def __init__(self, f: Callable[[PyTree, PyTree], PyTree], workspace: Workspace) -> None:
        self.plain, self._workspace = jax.jit(f, donate_argnums=0), workspace
        self._with_buffers = _with_buffers(self.plain)
        self._kept: dict[Hashable, list[Shaped]] = {}
        self._always_plain = jax.default_backend() != "cpu"

    def __call__(self, state: PyTree, batch: PyTree) -> PyTree:
        if self._always_plain or is_debugging():
            return self.plain(state, batch)
        leaves, structure = jax.tree.flatten((state, batch))
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
        if traced or len(devices := _committed_to(leaves)) > 1:
            return self.plain(state, batch)
        kind = structure, tuple(map(jax.typeof, leaves))
        if kind not in self._kept:
            self._kept[kind] = self._compiled_to_keep(state, batch, devices)
        if not self._kept[kind]:
            self._always_plain = len(self._kept) == 1
            return self.plain(state, batch)
        buffers = self._workspace.take(self._kept[kind], devices)
        result, buffers = self._with_buffers(state, batch, buffers)
        if not isinstance(buffers[0], jax.core.Tracer):  # as they are under a caller's trace
            self._workspace.buffers = buffers
        return result

    def kept(self, state: PyTree, batch: PyTree) -> list[Shaped]:
        """The types of the buffers that are worth keeping."""
        traced = self.plain.trace(state, batch)
        with unless_jax_has_changed():
            return [] if self._always_plain else _plan(traced.jaxpr).types()
        return []

    def _compiled_to_keep(
        self, state: PyTree, batch: PyTree, devices: set[jax.Device]
    ) -> list[Shaped]:
        if kept := self.kept(state, batch):
            with unless_jax_has_changed():
                buffers = self._workspace.take(kept, devices)
                self._with_buffers.lower(state, batch, buffers).compile()  # into jit's own cache
                _return_freed_memory()
                return kept
        return []


def is_debugging() -> bool:
    return any(getattr(jax.config, name, False) for name in _DEBUGGING)


@contextlib.contextmanager
def unless_jax_has_changed() -> Iterator[None]:
    """For code that only saves time, and reads or rewrites jaxprs, whose form JAX may change."""
    try:
        yield
    except Exception:
        _log.info("The plain step is used, since its jaxpr could not be read.", exc_info=True)


def _return_freed_memory() -> None:
    """glibc holds on to what the compiler's threads freed, and the step could not reuse it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


def _with_buffers(plain: jax.stages.Wrapped) -> jax.stages.Wrapped:
    def train_step(state: PyTree, batch: PyTree, buffers: Sequence[jax.Array]) -> PyTree:
        traced = plain.trace(state, batch)  # from JAX's cache
        closed, count = traced.jaxpr, len(traced.jaxpr.jaxpr.outvars)
        plan = _plan(closed)
        longer = closed.jaxpr.replace(outvars=[*closed.jaxpr.outvars, *plan.kept, plan.last])
        *flat, last = jax.core.eval_jaxpr(longer, closed.consts, *jax.tree.leaves((state, batch)))
        filling = last.ravel()[0].astype(np.float32)
        # Each with a value of its own, or XLA would fill one and copy it.
        spares = [jnp.full(size, filling + n) for n, size in enumerate(plan.spare_sizes)]
        result = jax.tree.unflatten(jax.tree.structure(traced.out_info), flat[:count])
        return result, flat[count:] + spares

    return jax.jit(train_step, donate_argnums=(0, 2), keep_unused=True)


def _committed_to(leaves: Sequence[object]) -> set[jax.Device]:
    arrays = (leaf for leaf in leaves if isinstance(leaf, jax.Array))
    return {device for array in arrays if array.committed for device in array.devices()}


class _Plan(NamedTuple):
    kept: Sequence[core.Var] = ()
    spare_sizes: Sequence[int] = ()  # in values of float32
    last: core.Var | None = None  # what the backward pass computes last

    def types(self) -> list[Shaped]:
        spares = [jax.ShapeDtypeStruct((size,), np.float32) for size in self.spare_sizes]
        return [*map(_type, self.kept), *spares]


def _plan(closed: core.ClosedJaxpr) -> _Plan:
    """Room for what XLA stores for the backward pass, unless that is small in all.

    It stores the inputs and outputs of the convolutions that are trained, and what the backward
    pass's products, loops and recomputations read.
    """
    eqns = closed.jaxpr.eqns
    kernels = [kernel for e in eqns for kernel in kernels_of(e)]
    read_back = {id(k.inputs[0]) for k in kernels if k.op == "conv2d_backward_filter"}
    trained = [k for k in kernels if k.op == "conv2d" and id(k.inputs[0]) in read_back]
    convolved = {id(variable) for k in trained for variable in (k.inputs[0], k.output)}
    forward, backward = ([e for e in eqns if _is_backward(e) == side] for side in (False, True))
    readers = filter(_reads_whole_arrays, backward)
    wanted = convolved | {id(v) for e in readers for v in e.invars if _size(v) >= _LEAST_VALUES}
    kept, sizes = [], []
    for eqn, variable in ((e, v) for e in forward for v in e.outvars if id(v) in wanted):
        width = _type(variable).dtype.itemsize // 4
        if not width:  # the CPU works on half floats in wider copies, which would be kept as well
            continue
        if id(variable) in convolved or eqn.primitive.name == "scan" or kernels_of(eqn):
            kept.append(variable)
        else:
            sizes.append(_size(variable) * width)
    if 4 * (sum(map(_size, kept)) + sum(sizes)) <= _WORTH_KEEPING_BYTES:
        return _Plan()
    gradients = (v for e in reversed(backward) for v in e.outvars)
    last = next(v for v in gradients if _size(v) and jnp.issubdtype(_type(v).dtype, jnp.floating))
    return _Plan(kept, sizes, last)


def _type(variable: core.Var | core.Literal) -> Shaped:
    return cast(Shaped, variable.aval)


def _size(variable: core.Var | core.Literal) -> int:
    return math.prod(_type(variable).shape)


def _is_backward(eqn: core.JaxprEqn) -> bool:
    return "transpose(" in str(eqn.source_info.name_stack)


def _reads_whole_arrays(eqn: core.JaxprEqn) -> bool:
    """Other operations are fused with what comes before them, which is then never stored."""
    is_attention = any(kernel.op == "attention_backward" for kernel in kernels_of(eqn))
    return is_attention or eqn.primitive.name in ("dot_general", "scan", "checkpoint", "remat2")
