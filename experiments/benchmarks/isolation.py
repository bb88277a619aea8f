"""Gives each rival a process of its own, so that none inherits another's heap or thread pools."""

import contextlib
import functools
import importlib
import multiprocessing
import os
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax

from experiments.benchmarks.timing import Timing, settle, take_turns

# By default each JAX process would claim three quarters of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ["KERAS_BACKEND"] = "jax"

_held: dict[str, Any] = {}  # within a worker: its rival's class and the current instance


class Unavailable(Exception):
    """Why a rival cannot take part."""


class Worker:
    """A process that holds an instance of the class at `path`, "module:Class".

    The class has `prepare(platform)`, which starts its library before anything is measured, and
    `seconds(calls)`, the time that each of so many calls takes.
    """

    def __init__(self, path: str) -> None:
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.ready = self.pool.submit(_prepare, path, jax.default_backend())

    def build(self, *args: Any) -> None:
        self.pool.submit(_build, *args).result()

    def call(self, method: str, *args: Any) -> Any:
        return self.pool.submit(_call, method, *args).result()


@contextlib.contextmanager
def workers(paths: Mapping[str, str]) -> Iterator[tuple[dict[str, Worker], dict[str, str]]]:
    """By name, the workers that started, and the reasons why the others were skipped."""
    with contextlib.ExitStack() as stack:
        started, skipped = {name: Worker(path) for name, path in paths.items()}, {}
        for worker in started.values():
            stack.enter_context(worker.pool)
        for name in paths:
            try:
                started[name].ready.result()
            except Unavailable as reason:
                skipped[name] = str(reason)
                del started[name]
        yield started, skipped


def race_workers(
    rivals: Mapping[str, Worker], first: Mapping[str, float], **schedule: Any
) -> dict[str, Timing]:
    """`first` holds the seconds of each one's first call; `schedule` is for `take_turns`."""
    timers = {name: functools.partial(worker.call, "seconds") for name, worker in rivals.items()}
    turns = take_turns(timers, **schedule)
    return {name: Timing(turns[name], first[name]) for name in rivals}


def _exit_with_parent() -> None:
    """Or a worker would wait for ever for the orders of a benchmark that was killed."""
    multiprocessing.parent_process().join()
    os._exit(1)


def _prepare(path: str, platform: str) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    jax.config.update("jax_enable_compilation_cache", False)
    module, name = path.split(":")
    try:
        _held["class"] = getattr(importlib.import_module(module), name)
    except ModuleNotFoundError as error:
        if error.name not in ("keras", "torch"):
            raise
        raise Unavailable(f"{error.name} is not installed") from None
    _held["class"].prepare(platform)


def _build(*args: Any) -> None:
    _held.pop("rival", None)
    _held["rival"] = _held["class"](*args)


def _call(method: str, *args: Any) -> Any:
    result = getattr(_held["rival"], method)(*args)
    settle()
    return result
