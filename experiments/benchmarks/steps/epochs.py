"""An epoch of the MLP from host memory: `fit` against a bare loop, and against Keras's `fit`."""

import argparse
import importlib
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
import optax

import jaxdl
from experiments.benchmarks.isolation import race_workers, workers
from experiments.benchmarks.options import (
    add_shared_options,
    count,
    print_conditions,
    write_figures,
)
from experiments.benchmarks.steps.models import LEARNING_RATE, Model, Problem, mlp
from experiments.benchmarks.timing import print_table

BATCH_SIZE = 128


class Epochs:
    """A way to train on a problem whose one batch is the whole data set."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        (self.x,), self.y = problem.batches[0]

    @classmethod
    def prepare(cls, platform: str) -> None:
        pass

    def train(self, epochs: int, ended: Callable[..., None]) -> None:
        """Calls `ended` when each epoch's steps have finished."""
        raise NotImplementedError

    def seconds(self, epochs: int) -> float:
        """The clock starts at the end of one more epoch, which does any compiling."""
        ends: list[float] = []
        self.train(1 + epochs, lambda *_: ends.append(time.perf_counter()))
        return (ends[epochs] - ends[0]) / epochs


class Fit(Epochs):
    def train(self, epochs: int, ended: Callable[..., None]) -> None:
        jaxdl.fit(
            self.problem.net,
            optax.adam(LEARNING_RATE),
            (self.x, self.y),
            epochs=epochs,
            batch_size=BATCH_SIZE,
            params=self.problem.params,
            listeners=[SimpleNamespace(on_epoch_end=ended)],
            progress=False,
        )


class BareLoop(Epochs):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.trainer = jaxdl.Trainer(problem.net, optax.adam(LEARNING_RATE))

    def rows(self, epoch: int) -> list[Any]:
        order = np.random.default_rng(epoch).permutation(len(self.y))
        return np.split(order, range(BATCH_SIZE, len(order), BATCH_SIZE))

    def train(self, epochs: int, ended: Callable[..., None]) -> None:
        ts = self.trainer.init(jax.random.key(0), (self.x, self.y), params=self.problem.params)
        for epoch in range(epochs):
            for rows in self.rows(epoch):
                ts, _ = self.trainer.step(ts, (self.x[rows], self.y[rows]))
            jax.block_until_ready(ts)
            ended()


class BareLoopInOrder(BareLoop):
    def rows(self, epoch: int) -> list[Any]:
        return [slice(start, start + BATCH_SIZE) for start in range(0, len(self.y), BATCH_SIZE)]


class KerasFit(Epochs):
    steps_per_execution = 1

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.model = self.peer.compiled_model(problem, steps_per_execution=self.steps_per_execution)

    @classmethod
    def prepare(cls, platform: str) -> None:
        cls.peer = importlib.import_module("experiments.benchmarks.steps.keras_peer")

    def train(self, epochs: int, ended: Callable[..., None]) -> None:
        callbacks = [self.peer.keras.callbacks.LambdaCallback(on_epoch_end=ended)]
        self.model.fit([self.x], self.y, BATCH_SIZE, epochs, verbose=0, callbacks=callbacks)


class KerasFitInGroups(KerasFit):
    steps_per_execution = 32


RIVALS = {
    "jaxdl.fit": Fit,
    "bare loop over trainer.step": BareLoop,
    "bare loop, not shuffled": BareLoopInOrder,
    "Keras's fit": KerasFit,
    "Keras's fit, steps_per_execution=32": KerasFitInGroups,
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=count, default=60_000)
    add_shared_options(parser, rounds=5)
    options = parser.parse_args(arguments)

    print_conditions(options)
    problem = Model("MLP", mlp, (options.rows, 784)).problem(options.dtype, 1)
    paths = {name: f"{__spec__.name}:{rival.__name__}" for name, rival in RIVALS.items()}
    with workers(paths) as (rivals, skipped):
        for worker in rivals.values():
            worker.build(problem)
        no_compiling = dict.fromkeys(rivals, 0.0)
        times = race_workers(rivals, no_compiling, rounds=options.rounds, seconds_per_turn=0)
    speedups = {name: times["jaxdl.fit"].speedup_over(timing) for name, timing in times.items()}
    print_table(
        (f"epoch of {options.rows:,} rows", "time", "jaxdl.fit's speed against it"),
        [
            *((name, timing, f"{speedups[name]:.2f}x") for name, timing in times.items()),
            *((name, f"skipped: {reason}", "") for name, reason in skipped.items()),
        ],
    )
    rounds = {name: timing.rounds.tolist() for name, timing in times.items()}
    write_figures(options, {"skipped": skipped, "speedups": speedups, "rounds": rounds})


if __name__ == "__main__":
    main()
