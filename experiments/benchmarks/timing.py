"""Times rivals in turns, so that drift in the machine's speed hits them alike."""

import dataclasses
import functools
import os
import platform
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class Timing:
    """Seconds per call in each round, and for the first call, which compiles."""

    rounds: np.ndarray
    first: float

    @property
    def median(self) -> float:
        return float(np.median(self.rounds))

    @property
    def compile(self) -> float:
        return max(self.first - self.median, 0.0)

    def __str__(self) -> str:
        milliseconds = np.percentile(self.rounds, [25, 50, 75]) * 1e3
        low, median, high = (f"{ms:.3g}" if ms < 999 else f"{ms:.0f}" for ms in milliseconds)
        return f"{median} ms ({low} to {high})"

    def speedup_over(self, rival: "Timing") -> float:
        """The median of the ratios within each round."""
        return float(np.median(rival.rounds / self.rounds))

    def record(self) -> dict[str, Any]:
        """For JSON, in seconds."""
        return {"median": self.median, "compile": self.compile, "rounds": self.rounds.tolist()}


def settle(patience: float = 0.5) -> None:
    """Waits until this process's threads stop spinning, lest they slow down the next rival."""
    deadline = time.perf_counter() + patience
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return


def seconds_per_call(work: Callable[[], Any], calls: int) -> float:
    began = time.perf_counter()
    for _ in range(calls):
        jax.block_until_ready(work())
    return (time.perf_counter() - began) / calls


def take_turns(
    rivals: Mapping[str, Callable[[int], float]], *, rounds: int, seconds_per_turn: float
) -> dict[str, np.ndarray]:
    """Seconds per call in each round. A rival, already warm, times as many calls as it is told."""
    names = list(rivals)
    calls = dict.fromkeys(names, 1)
    for name in names:
        # A lone call overstates a short one, so its length is taken again over several.
        for share in (0.25, 1):
            each = rivals[name](calls[name])
            calls[name] = max(1, round(share * seconds_per_turn / each))
            if each > seconds_per_turn:
                break
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for n in range(rounds):
        for name in names[:: -1 if n % 2 else 1]:
            seconds[name].append(rivals[name](calls[name]))
    return {name: np.array(values) for name, values in seconds.items()}


def race(
    rivals: Mapping[str, Callable[[], Any]], *, rounds: int = 9, seconds_per_turn: float = 0.15
) -> dict[str, Timing]:
    """Each rival is a function that does the work once. Its result is waited for."""
    first = {name: seconds_per_call(work, 1) for name, work in rivals.items()}
    timers = {name: functools.partial(seconds_per_call, work) for name, work in rivals.items()}
    turns = take_turns(timers, rounds=rounds, seconds_per_turn=seconds_per_turn)
    return {name: Timing(turns[name], first[name]) for name in rivals}


def machine() -> str:
    device = jax.devices()[0]
    name = device.device_kind
    if device.platform == "cpu":
        cpuinfo = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
        name = f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}"
    return f"{name}, JAX {jax.__version__}, Python {platform.python_version()}"


def megabytes(size: int | None) -> str:
    return "n/a" if size is None else f"{size / 1e6:.0f} MB"


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """As Markdown, a row at a time."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
