"""How a library's training steps are timed and weighed, and jaxdl's own steps."""

import itertools
import re
import time
from pathlib import Path
from typing import Any

import jax
import jax.extend
import optax
import psutil

import jaxdl
from experiments.benchmarks.steps.models import LEARNING_RATE, Problem


class Rival:
    """Takes Adam steps on a problem's batches in turn, which are already on the device.

    A library supplies `build` and `step`. The other methods suit any that runs on JAX.
    """

    state: Any
    batches: list[Any]

    def __init__(self, problem: Problem) -> None:
        self.problem = problem  # held, since freeing its arrays would offset the memory measured
        self.resident_before = psutil.Process().memory_info().rss
        self.build(problem)
        self.wait()
        self.upcoming = itertools.cycle(self.batches)

    @classmethod
    def prepare(cls, platform: str) -> None:
        jax.block_until_ready(jax.numpy.ones(2) + 1)

    def build(self, problem: Problem) -> None:
        raise NotImplementedError

    def step(self, batch: Any) -> Any:
        """Starts a step, and returns its loss without waiting for it."""
        raise NotImplementedError

    def wait(self) -> None:
        jax.block_until_ready(self.state)

    def first_steps(self, count: int) -> tuple[float, list[float]]:
        """The seconds that the first takes, and the losses.

        All are on one batch, where lazy and dense Adam move an embedding alike.
        """
        began = time.perf_counter()
        first = self.step(self.batches[0])
        self.wait()
        seconds = time.perf_counter() - began
        losses = [first, *(self.step(self.batches[0]) for _ in range(count - 1))]
        self.wait()
        return seconds, [float(loss) for loss in losses]

    def seconds(self, calls: int) -> float:
        began = time.perf_counter()
        for batch in itertools.islice(self.upcoming, calls):
            self.step(batch)
        self.wait()
        return (time.perf_counter() - began) / calls

    def peak_bytes(self) -> int | None:
        """The device's peak; on a CPU, the growth of the resident set, the compiler's included."""
        if stats := jax.devices()[0].memory_stats():
            return stats["peak_bytes_in_use"]
        return self.resident_growth()

    def resident_growth(self) -> int | None:
        # Linux only. getrusage will not do: a process inherits its parent's peak.
        status = Path("/proc/self/status")
        peak = re.search(r"VmHWM:\s*(\d+) kB", status.read_text() if status.exists() else "")
        return peak and int(peak[1]) * 1024 - self.resident_before

    def planned_bytes(self) -> int | None:
        """XLA's analysis of the step's arguments, results and temporaries."""
        programs = jax.extend.backend.get_backend().live_executables()
        # The step is the one program that writes over its arguments.
        step = max(
            (program.get_compiled_memory_stats() for program in programs),
            key=lambda stats: stats.alias_size_in_bytes,
        )
        held = step.argument_size_in_bytes + step.output_size_in_bytes - step.alias_size_in_bytes
        return held + step.temp_size_in_bytes


class Jaxdl(Rival):
    def build(self, problem: Problem) -> None:
        self.batches = [jaxdl.MultiDataSet(*batch) for batch in jax.device_put(problem.batches)]
        self.trainer = jaxdl.Trainer(problem.net, optax.adam(LEARNING_RATE))
        self.state = self.trainer.init(jax.random.key(0), self.batches[0], params=problem.params)

    def step(self, batch: Any) -> Any:
        self.state, info = self.trainer.step(self.state, batch)
        return info.loss
