"""Epochs of two MLPs from host memory: `fit` against bare loops, Keras and an earlier release."""

import argparse
import contextlib
import importlib
import io
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
import optax

import jaxdl
from experiments.benchmarks.isolation import Worker, race_workers, workers
from experiments.benchmarks.options import (
    add_shared_options,
    count,
    print_conditions,
    write_figures,
)
from experiments.benchmarks.steps.models import LEARNING_RATE, Model, Problem, mlp
from experiments.benchmarks.timing import print_table
from jaxdl import layers as L


def tiny_mlp(**options: Any) -> jaxdl.Graph:
    layers = [L.Dense(32, activation="relu"), L.Output(1, loss="binary_cross_entropy")]
    return jaxdl.Sequential(layers, **options)


class Epochs:
    """A way to train on a problem whose one batch is the whole data set."""

    def __init__(self, problem: Problem, batch_size: int = 128) -> None:
        self.problem, self.batch_size = problem, batch_size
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
    hooks: tuple[str, ...] = ()

    def train(self, epochs: int, ended: Callable[..., None]) -> None:
        jaxdl.fit(
            self.problem.net,
            optax.adam(LEARNING_RATE),
            (self.x, self.y),
            epochs=epochs,
            batch_size=self.batch_size,
            params=self.problem.params,
            listeners=[SimpleNamespace(on_epoch_end=ended, **dict.fromkeys(self.hooks, id))],
            progress=False,
        )


class FitWatched(Fit):
    """A listener of the user's own sees every step, so each takes a call."""

    hooks = ("on_step",)


class ReleasedFit(Fit):
    """Its process has imported another commit's jaxdl, which has to make the network itself."""

    def __init__(self, model: Model, dtype: str, batch_size: int, folder: str) -> None:
        if not Path(jaxdl.__file__).is_relative_to(folder):
            raise RuntimeError(f"jaxdl came from {jaxdl.__file__}, and not from {folder}.")
        super().__init__(model.problem(dtype, 1), batch_size)


class BareLoop(Epochs):
    def __init__(self, problem: Problem, batch_size: int = 128) -> None:
        super().__init__(problem, batch_size)
        self.trainer = jaxdl.Trainer(problem.net, optax.adam(LEARNING_RATE))

    def rows(self, epoch: int) -> list[Any]:
        order = np.random.default_rng(epoch).permutation(len(self.y))
        return np.split(order, range(self.batch_size, len(order), self.batch_size))

    def train(self, epochs: int, ended: Callable[..., None]) -> None:
        ts = self.trainer.init(jax.random.key(0), (self.x, self.y), params=self.problem.params)
        for epoch in range(epochs):
            for rows in self.rows(epoch):
                ts, _ = self.trainer.step(ts, (self.x[rows], self.y[rows]))
            jax.block_until_ready(ts)
            ended()


class BareLoopInOrder(BareLoop):
    def rows(self, epoch: int) -> list[Any]:
        return [
            slice(start, start + self.batch_size)
            for start in range(0, len(self.y), self.batch_size)
        ]


class KerasFit(Epochs):
    steps_per_execution = 1

    def __init__(self, problem: Problem, batch_size: int = 128) -> None:
        super().__init__(problem, batch_size)
        self.model = self.peer.compiled_model(problem, steps_per_execution=self.steps_per_execution)

    @classmethod
    def prepare(cls, platform: str) -> None:
        cls.peer = importlib.import_module("experiments.benchmarks.steps.keras_peer")

    def train(self, epochs: int, ended: Callable[..., None]) -> None:
        callbacks = [self.peer.keras.callbacks.LambdaCallback(on_epoch_end=ended)]
        self.model.fit([self.x], self.y, self.batch_size, epochs, verbose=0, callbacks=callbacks)


class KerasFitInGroups(KerasFit):
    steps_per_execution = 32


RIVALS = {
    "jaxdl.fit": Fit,
    "jaxdl.fit with an on_step of your own": FitWatched,
    "bare loop over trainer.step": BareLoop,
    "bare loop, not shuffled": BareLoopInOrder,
    "Keras's fit": KerasFit,
    "Keras's fit, steps_per_execution=32": KerasFitInGroups,
}
FOREMOST = ("jaxdl.fit", "Keras's fit, steps_per_execution=32")
# The network, its inputs, the batch size, and the seconds of training to time in a turn.
CASES = {"784-256-128-10": (mlp, 784, 128, 0), "20-32-1": (tiny_mlp, 20, 32, 0.2)}


@contextlib.contextmanager
def released(commit: str) -> Iterator[tuple[Worker, str]]:
    """A worker whose jaxdl is that commit's, and the folder that holds it."""
    command = ["git", "-C", str(Path(jaxdl.__file__).parents[1]), "archive", commit, "jaxdl"]
    archive = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        sys.path.insert(0, folder)  # a spawned process starts with a copy of it
        try:
            worker = Worker(f"{__spec__.name}:{ReleasedFit.__name__}")
        finally:
            sys.path.remove(folder)
        with worker.pool:
            worker.ready.result()
            yield worker, folder


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=count, default=60_000)
    parser.add_argument("--against", metavar="COMMIT", help="also time that commit's fit")
    parser.add_argument(
        "--quick", action="store_true", help="of the others, only the fastest Keras"
    )
    add_shared_options(parser, rounds=5)
    options = parser.parse_args(arguments)

    print_conditions(options)
    paths = {
        n: f"{__spec__.name}:{RIVALS[n].__name__}" for n in (FOREMOST if options.quick else RIVALS)
    }
    figures = {}
    with contextlib.ExitStack() as stack:
        rivals, skipped = stack.enter_context(workers(paths))
        earlier = options.against and stack.enter_context(released(options.against))
        for case, (network, inputs, batch_size, seconds) in CASES.items():
            model, racing = Model(case, network, (options.rows, inputs)), dict(rivals)
            problem = model.problem(options.dtype, 1)
            for worker in rivals.values():
                worker.build(problem, batch_size)
            if earlier:
                earlier[0].build(model, options.dtype, batch_size, earlier[1])
                racing[f"jaxdl.fit at {options.against}"] = earlier[0]
            title = f"{case}, {options.rows:,} rows in batches of {batch_size}"
            figures[case] = race(title, racing, skipped, options.rounds, seconds)
    write_figures(options, {"skipped": skipped, "cases": figures})


def race(
    title: str, rivals: dict[str, Worker], skipped: dict[str, str], rounds: int, seconds: float
) -> dict[str, Any]:
    no_compiling = dict.fromkeys(rivals, 0.0)
    times = race_workers(rivals, no_compiling, rounds=rounds, seconds_per_turn=seconds)
    speedups = {name: times["jaxdl.fit"].speedup_over(timing) for name, timing in times.items()}
    print_table(
        (title, "an epoch", "jaxdl.fit's speed against it"),
        [
            *((name, timing, f"{speedups[name]:.2f}x") for name, timing in times.items()),
            *((name, f"skipped: {reason}", "") for name, reason in skipped.items()),
        ],
    )
    return {"speedups": speedups, "rounds": {n: t.rounds.tolist() for n, t in times.items()}}


if __name__ == "__main__":
    main()
