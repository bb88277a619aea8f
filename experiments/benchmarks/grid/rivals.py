"""A case's forward and backward passes in jaxdl and in stock JAX."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from experiments.benchmarks.grid.cases import Case
from experiments.benchmarks.timing import seconds_per_call


class Ours:
    def __init__(self, case: Case, dtype: str) -> None:
        @jax.jit
        def passes(*operands):
            out, pull_back = jax.vjp(self.function(case), *operands[:-1])
            return out, *pull_back(operands[-1])

        self.passes, self.operands = passes, jax.device_put(case.arrays(dtype))

    @classmethod
    def prepare(cls, platform: str) -> None:
        jax.block_until_ready(jax.numpy.ones(2) + 1)

    def function(self, case: Case) -> Callable[..., Any]:
        return case.ours

    def run(self) -> Any:
        return self.passes(*self.operands)

    def seconds(self, calls: int) -> float:
        return seconds_per_call(self.run, calls)

    def results(self) -> list[np.ndarray]:
        """The output, then the gradient of each operand."""
        return [np.asarray(result, np.float32) for result in self.run()]


class Stock(Ours):
    def function(self, case: Case) -> Callable[..., Any]:
        return case.stock
