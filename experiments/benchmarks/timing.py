"""Times rivals in turns, so that drift in the machine's speed hits them alike."""

import dataclasses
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
        low, high = np.percentile(self.rounds, [25, 75]) * 1e3
        return f"{self.median * 1e3:.3g} ms ({low:.3g} to {high:.3g})"

    def speedup_over(self, rival: "Timing") -> float:
        """The median of the ratios within each round."""
        return float(np.median(rival.rounds / self.rounds))


def race(
    rivals: Mapping[str, Callable[[], Any]], *, rounds: int = 9, seconds_per_turn: float = 0.15
) -> dict[str, Timing]:
    """Each rival is a function that does the work once. Its result is waited for."""

    def seconds(work: Callable[[], Any], calls: int) -> float:
        began = time.perf_counter()
        for _ in range(calls):
            jax.block_until_ready(work())
        return (time.perf_counter() - began) / calls

    first = {name: seconds(work, 1) for name, work in rivals.items()}
    calls = {name: max(1, int(seconds_per_turn / seconds(w, 2))) for name, w in rivals.items()}
    turns = [[seconds(work, calls[name]) for name, work in rivals.items()] for _ in range(rounds)]
    return {name: Timing(np.array(turns)[:, n], first[name]) for n, name in enumerate(rivals)}


def machine() -> str:
    device = jax.devices()[0]
    name = device.device_kind
    if device.platform == "cpu":
        cpuinfo = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
        name = f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}"
    return f"{name}, JAX {jax.__version__}, Python {platform.python_version()}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """As Markdown, a row at a time."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
