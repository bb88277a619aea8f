"""Reuses the memory of a large step on the CPU, which saves page faults at every call.

XLA allocates all of a step's temporaries as one block at each call, and glibc hands a block of over
32 MB back to the system in between; that was a quarter of a ResNet's step. So the activations
that the backward pass reads become results, which the next call is given to overwrite.

Where only XLA knows in which form it will store an activation, the step gets spare buffers instead.
They are filled last of all, so until then XLA is free to put temporaries in them.
"""

import contextlib
import ctypes
import functools
import logging
import platform
from collections.abc import Callable, Hashable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxdl._util.types import PyTree, Shaped
from jaxdl.parallel.replicas import Replicas
from jaxdl.training.placement.activations import Room, room_for

_log = logging.getLogger(__name__)

_DEBUGGING = ("jax_disable_jit", "jax_debug_nans", "jax_debug_infs")  # these run `f` untraced
_OPTIONS = {"xla_cpu_prefer_vector_width": 512}  # where the processor has them; the default is 256


class Workspace:
    """The buffers that the last step left. A trainer's variants of the step share them."""

    def __init__(self) -> None:
        self.buffers: Sequence[jax.Array] = ()

    def take(
        self, wanted: Sequence[Shaped], devices: set[jax.Device], place: Callable[[PyTree], PyTree]
    ) -> Sequence[jax.Array]:
        """They must lie where the step's results will, or its second call would compile again."""
        buffers, self.buffers = self.buffers, ()
        if (_types(buffers), _committed_to(buffers)) == (_types(wanted), devices):
            return list(buffers)
        del buffers
        return place([np.empty(w.shape, w.dtype) for w in wanted])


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
        if _is_traced(leaves) or len(devices := _committed_to(leaves)) > 1:
            return self.plain(state, batch)
        kind = structure, tuple(map(jax.typeof, leaves))
        if kind not in self._kept:
            self._kept[kind] = self._compiled_to_keep(state, batch, devices)
        if not self._kept[kind]:
            self._always_plain = len(self._kept) == 1
            return self.plain(state, batch)
        buffers = self._take(self._kept[kind], devices)
        result, self._workspace.buffers = self._with_buffers(state, batch, buffers)
        return result

    def _take(self, wanted: Sequence[Shaped], devices: set[jax.Device]) -> Sequence[jax.Array]:
        place = functools.partial(jax.device_put, device=next(iter(devices), None), may_alias=False)
        return self._workspace.take(wanted, devices, place)

    def kept(self, state: PyTree, batch: PyTree) -> list[Shaped]:
        """The types of the buffers that are worth keeping."""
        traced = self.plain.trace(state, batch)
        with unless_jax_has_changed():
            return [] if self._always_plain else room_for(traced.jaxpr).types()
        return []

    def _compiled_to_keep(
        self, state: PyTree, batch: PyTree, devices: set[jax.Device]
    ) -> list[Shaped]:
        if kept := self.kept(state, batch):
            with unless_jax_has_changed():
                buffers = self._take(kept, devices)
                self._with_buffers.lower(state, batch, buffers).compile()  # into jit's own cache
                _return_freed_memory()
                return kept
        return []


class ReusingMap:
    """Acts as `replicas.map(f, donate=True, ...)` does, with buffers on each device."""

    def __init__(
        self, f: Callable[..., PyTree], replicas: Replicas, workspace: Workspace, **options: PyTree
    ) -> None:
        self._replicas, self._workspace = replicas, workspace
        self._kept: dict[Hashable, list[Shaped]] = {}
        jitted = jax.jit(f)

        def train_step(held: tuple[PyTree, Sequence[jax.Array]], *others: PyTree) -> PyTree:
            arguments, keeping = (held[0], *others), None
            traced = jitted.trace(*arguments)
            with unless_jax_has_changed():
                if (room := room_for(traced.jaxpr)).types():
                    keeping = _keeping(traced, room, arguments)
            (new, *results), buffers = keeping or (jitted(*arguments), [])
            if _types(held[1]) != _types(buffers):
                raise _OtherBuffers(_types(buffers))
            return (new, buffers), *results

        self._plain, self._with_buffers = (
            replicas.map(function, donate=True, **options) for function in (f, train_step)
        )

    def __call__(self, state: PyTree, *others: PyTree) -> tuple[PyTree, ...]:
        leaves = jax.tree.leaves(others)
        if self._replicas.local[0].platform != "cpu" or is_debugging() or _is_traced(leaves):
            return self._plain(state, *others)
        kind = tuple(map(np.shape, leaves))
        try:
            return self._call(self._kept.get(kind, []), state, others)
        except _OtherBuffers as found:  # only a trace within `pmap` tells which are needed
            count = len(self._replicas.local)
            self._kept[kind] = [
                jax.ShapeDtypeStruct((count, *shape), dtype) for shape, dtype in found.args[0]
            ]
        return self._call(self._kept[kind], state, others)

    def _call(self, kept: list[Shaped], state: PyTree, others: PyTree) -> tuple[PyTree, ...]:
        buffers = self._workspace.take(kept, set(self._replicas.local), self._place) if kept else []
        (state, self._workspace.buffers), *results = self._with_buffers((state, buffers), *others)
        return state, *results

    def _place(self, stacks: list[np.ndarray]) -> list[jax.Array]:
        return self._replicas.replicate([stack[0] for stack in stacks])


class _OtherBuffers(Exception):
    """Ends a trace that was not given the buffers that it needs, and holds their types."""


def is_debugging() -> bool:
    return any(getattr(jax.config, name, False) for name in _DEBUGGING)


@contextlib.contextmanager
def unless_jax_has_changed() -> Iterator[None]:
    """For code that only saves time, and reads or rewrites jaxprs, whose form JAX may change."""
    try:
        yield
    except Exception:
        _log.info("The plain step is used, since its jaxpr could not be read.", exc_info=True)


def _is_traced(leaves: Sequence[object]) -> bool:
    """A caller's `jit` may close over all the arguments, but under it even a constant is traced."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in (*leaves, _constant()))


@jax.jit
def _constant() -> int:
    return 0


def _return_freed_memory() -> None:
    """glibc holds on to what the compiler's threads freed, and the step could not reuse it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


def _with_buffers(plain: jax.stages.Wrapped) -> jax.stages.Wrapped:
    def train_step(state: PyTree, batch: PyTree, buffers: Sequence[jax.Array]) -> PyTree:
        traced = plain.trace(state, batch)  # from JAX's cache
        return _keeping(traced, room_for(traced.jaxpr), (state, batch))

    return jax.jit(train_step, donate_argnums=(0, 2), keep_unused=True, compiler_options=_OPTIONS)


def _keeping(
    traced: jax.stages.Traced, room: Room, arguments: PyTree
) -> tuple[PyTree, list[jax.Array]]:
    """The traced function's result, and the buffers of `room`."""
    closed, count = traced.jaxpr, len(traced.jaxpr.jaxpr.outvars)
    longer = closed.jaxpr.replace(outvars=[*closed.jaxpr.outvars, *room.kept, room.last])
    *flat, last = jax.core.eval_jaxpr(longer, closed.consts, *jax.tree.leaves(arguments))
    filling = last.ravel()[0].astype(np.float32)
    # Each with a value of its own, or XLA would fill one and copy it.
    spares = [jnp.full(size, filling + n) for n, size in enumerate(room.spare_sizes)]
    result = jax.tree.unflatten(jax.tree.structure(traced.out_info), flat[:count])
    return result, flat[count:] + spares


def _types(arrays: Sequence[Shaped]) -> list[tuple[tuple[int, ...], np.dtype]]:
    return [(array.shape, array.dtype) for array in arrays]


def _committed_to(leaves: Sequence[object]) -> set[jax.Device]:
    arrays = (leaf for leaf in leaves if isinstance(leaf, jax.Array))
    return {device for array in arrays if array.committed for device in array.devices()}
