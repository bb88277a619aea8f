"""What the host measures: speed, memory, garbage collection, software and hardware."""

import contextlib
import gc
import hashlib
import importlib.metadata
import os
import platform
import time

import jax
import psutil

from jaxdl._util.types import Json
from jaxdl.stats.records import GarbageCollection, Memory, Performance

_DEVICE_FIGURES = ("bytes_in_use", "peak_bytes_in_use", "bytes_limit")


class Pace:
    """Counts time, batches and examples, going on from where an earlier part of the run ended."""

    def __init__(
        self, began: float, step: int | None, examples: int | None, so_far: Performance | None
    ) -> None:
        """It counts on from `step` and `examples` if they are known, or else from `so_far`."""
        self._origin = began - (so_far.total_seconds if so_far else 0)
        self._step, self._examples = step, examples or 0
        if so_far and examples is None:
            self._step, self._examples = so_far.total_batches, so_far.total_examples or 0
        is_known = step is not None and step == self._step
        self._last = (began, step or 0, self._examples) if is_known else None

    def count(self, step: int, examples: int | None) -> None:
        """Steps that were not counted are taken to have been of this one's size."""
        new_steps = max(step, 1) if self._step is None else max(step - self._step, 0)
        self._examples += new_steps * (examples or 0)
        self._step = max(step, self._step or 0)

    def totals(self, now: float, step: int) -> Performance:
        return Performance(
            total_seconds=now - self._origin,
            total_batches=step,
            total_examples=self._examples or None,
        )

    def report(self, now: float, step: int, *, reset: bool) -> Performance:
        """With the rates since the last one that had `reset`."""
        rates = {}
        if self._last is not None and now > self._last[0] and step > self._last[1]:
            then, last_step, last_examples = self._last
            rates["batches_per_second"] = (step - last_step) / (now - then)
            if self._examples:
                rates["examples_per_second"] = (self._examples - last_examples) / (now - then)
        if reset:
            self._last = now, step, self._examples
        return Performance(**{**vars(self.totals(now, step)), **rates})


class CollectionTimer:
    """Times Python's garbage collections until it is closed."""

    def __init__(self) -> None:
        self._count, self._seconds, self._began = 0, 0.0, time.perf_counter()
        self._reported = 0, 0.0
        gc.callbacks.append(self._on_collection)

    def _on_collection(self, phase: str, _: object) -> None:
        if phase == "start":
            self._began = time.perf_counter()
        else:
            self._count += 1
            self._seconds += time.perf_counter() - self._began

    def report(self, *, reset: bool) -> GarbageCollection:
        """Since the last one that had `reset`."""
        before, now = self._reported, (self._count, self._seconds)
        if reset:
            self._reported = now
        return GarbageCollection(collections=now[0] - before[0], seconds=now[1] - before[1])

    def close(self) -> None:
        gc.callbacks.remove(self._on_collection)


def memory() -> Memory:
    devices = {}
    for device in jax.local_devices():
        if figures := device.memory_stats():  # a CPU has none: its arrays count as the process's
            name = f"{device.platform}:{device.id}"
            devices[name] = {key: figures[key] for key in _DEVICE_FIGURES if key in figures}
    return Memory(
        process_bytes=psutil.Process().memory_info().rss,
        available_bytes=psutil.virtual_memory().available,
        devices=devices,
    )


def this_process() -> str:
    """For `has_ended`. It does not show the machine's name."""
    return f"{_machine()} {os.getpid()}"


def has_ended(process: str) -> bool:
    """Whether that process is known to be gone. Only its own machine can tell."""
    machine, _, number = process.partition(" ")
    if machine != _machine() or not number.isdecimal():
        return False
    try:
        return psutil.Process(int(number)).status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def _machine() -> str:
    """Identifies where process ids are comparable: the host, the user and the container."""
    parts = [platform.node(), os.path.expanduser("~")]
    with contextlib.suppress(OSError):
        parts.append(os.readlink("/proc/self/ns/pid"))
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def software() -> dict[str, Json]:
    from jaxdl import __version__  # the package imports this module before it has a version

    return {
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "jaxdl": __version__,
        **{name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "optax", "numpy")},
        "backend": jax.default_backend(),
        "default float": jax.dtypes.canonicalize_dtype(float).name,
    }


def hardware() -> dict[str, Json]:
    return {
        "cpus": psutil.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "processes": jax.process_count(),
        "devices": [
            {"name": f"{d.platform}:{d.id}", "kind": d.device_kind, "process": d.process_index}
            for d in jax.devices()
        ],
    }
