"""Several processes: joining them, telling each other small things, and ending together."""

import atexit
import contextlib
import functools
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from numpy.typing import ArrayLike, DTypeLike

from jaxdl._util.platforms import listed_platforms
from jaxdl._util.warning import warn

T = TypeVar("T")

_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")

_ERRORS = {"system": OSError, "value": ValueError}

_last_heartbeat = _longest_silence = 0.0


def initialize(
    coordinator_address: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    **options: Any,
) -> None:
    """`jax.distributed.initialize`, set up so that a failure on one process ends them all soon.

    Call it before anything else uses JAX. Under Slurm and on a TPU pod it needs no arguments. A
    coordinator on the loopback address listens there only. SIGTERM keeps its effect.
    """
    defaults: dict[str, Any] = {}
    is_on_loopback = (coordinator_address or "").rpartition(":")[0] in _LOOPBACK
    if coordinator_address is not None and None not in (num_processes, process_id):
        defaults["cluster_detection_method"] = "deactivate"
        if is_on_loopback:
            defaults["coordinator_bind_address"] = coordinator_address
    if not is_on_loopback and num_processes != 1:
        _warn_if_unreachable()
    with _keeping_sigterm():
        jax.distributed.initialize(
            coordinator_address, num_processes, process_id, **(defaults | options)
        )
    exit_at_once_on_error()


def _warn_if_unreachable() -> None:
    """Gloo, which carries the CPU's collectives, gives its peers the address of the host's name."""
    if not (listed_platforms() or "cpu").startswith("cpu"):
        return
    name = socket.gethostname()
    with contextlib.suppress(socket.gaierror):  # gloo says so itself
        if (address := socket.gethostbyname(name)).startswith("127."):
            warn(
                f"This host's name, {name!r}, resolves to {address}. In a job on CPUs, processes "
                "on other machines will try to reach it there, and fail. Give the name this "
                "machine's network address in /etc/hosts."
            )


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """JAX's preemption service would take SIGTERM for itself, and only note it."""
    handler = signal.getsignal(signal.SIGTERM)
    can_restore = handler is not None and threading.current_thread() is threading.main_thread()
    if not can_restore:
        jax.config.update("jax_enable_preemption_service", False)
    yield
    if can_restore:
        signal.signal(signal.SIGTERM, handler)


@functools.cache
def exit_at_once_on_error() -> None:
    """After an uncaught error JAX would wait minutes for its peers, who wait for this process."""
    report = sys.excepthook

    def report_and_exit(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        report(kind, error, traceback)
        _exit(1)

    if not hasattr(sys, "ps1"):  # an interactive prompt survives its errors
        sys.excepthook = report_and_exit


def _exit(status: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def gather(values: ArrayLike, dtype: DTypeLike = np.int32) -> np.ndarray:
    """Every process's `values`, as (processes, len(values))."""
    return np.asarray(multihost_utils.process_allgather(np.array(values, dtype)))


def gather_text(text: str) -> list[str]:
    own = list(text.encode())
    lengths = gather([len(own)])[:, 0]
    rows = gather(own + [0] * (1 + lengths.max() - len(own)), np.uint8)
    return [bytes(row[:length]).decode() for row, length in zip(rows, lengths, strict=True)]


def together(action: Callable[[], T]) -> T:
    """Runs `action` on every process, and gives all the first one's result, which must be JSON.

    If it fails anywhere it fails everywhere, so that no process is left waiting for another.
    """
    if jax.process_count() == 1:
        return action()
    try:
        own = json.dumps([None, action()])
    except Exception as error:
        kind = next((name for name, kind in _ERRORS.items() if isinstance(error, kind)), "other")
        gather_text(json.dumps([kind, str(error)]))
        raise
    outcomes = [json.loads(text) for text in gather_text(own)]
    for number, (failure, message) in enumerate(outcomes):
        if failure:
            raise _ERRORS.get(failure, RuntimeError)(f"On process {number}: {message}")
    return outcomes[0][1]


def check_same(text: str, what: str, fix: str) -> None:
    """Raises on every process unless all give the same text."""
    first, *others = gather_text(text)
    for number, other in enumerate(others, start=1):
        if other != first:
            raise ValueError(
                f"Processes 0 and {number} differ in {what}: {first} and {other}. {fix}"
            )


def agree(number: int) -> bool:
    """Whether all processes give the same number, of 32 bits."""
    return len(np.unique(gather([number], np.uint32))) == 1


def heartbeat() -> None:
    """Tells the watchdog, if there is one, that work has been finished."""
    global _last_heartbeat, _longest_silence
    now = time.monotonic()
    _longest_silence, _last_heartbeat = max(_longest_silence, now - _last_heartbeat), now


def longest_silence() -> float:
    """The most seconds between two heartbeats since a watchdog was started."""
    return _longest_silence


@contextlib.contextmanager
def watchdog(seconds: float) -> Iterator[None]:
    """Ends this process unless there is a `heartbeat` every `seconds`.

    A collective that waits for a stuck peer can be neither timed out nor interrupted.
    """
    global _last_heartbeat, _longest_silence
    over = threading.Event()
    _last_heartbeat, _longest_silence = time.monotonic(), 0.0

    def watch() -> None:
        while not over.wait(min(seconds / 4, 5)):
            if time.monotonic() - _last_heartbeat > seconds:
                print(
                    f"jaxdl: no step has finished for {seconds} s, so a process is taken to be "
                    "stuck and this one ends. The strategy's timeout= sets the limit.",
                    file=sys.stderr,
                )
                _exit(1)

    threading.Thread(target=watch, name="jaxdl-watchdog", daemon=True).start()
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        error.add_note("If this is about a connection, another process of the job has ended.")
        raise
    except SystemExit as error:  # it bypasses sys.excepthook
        atexit.register(_exit, error.code if isinstance(error.code, int) and error.code else 1)
        raise
    finally:
        over.set()
