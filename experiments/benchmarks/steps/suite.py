"""Races the libraries on one problem, once their losses show that they train the same model."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from experiments.benchmarks.isolation import Unavailable, Worker, race_workers, workers
from experiments.benchmarks.steps.models import Problem
from experiments.benchmarks.timing import Timing

RIVALS = {
    "jaxdl": f"{__package__}.rival:Jaxdl",
    "flax": f"{__package__}.flax_peer:Flax",
    "keras": f"{__package__}.keras_peer:Keras",
    "torch": f"{__package__}.torch_peer:Torch",
    "compiled": f"{__package__}.torch_peer:Compiled",
    "accelerated": f"{__package__}.flax_peer:Accelerated",
}
TITLES = {
    "jaxdl": "jaxdl",
    "flax": "Flax",
    "keras": "Keras",
    "torch": "PyTorch",
    "compiled": "torch.compile",
    "accelerated": "Flax, accelerated",
}
CHECKED_STEPS = 3


@dataclasses.dataclass(frozen=True)
class Result:
    timing: Timing
    losses: list[float]
    peak_bytes: int | None
    planned_bytes: int | None

    def record(self) -> dict[str, Any]:
        others = {name: value for name, value in vars(self).items() if name != "timing"}
        return self.timing.record() | others


def check_losses(losses: Mapping[str, Sequence[float]], *, bfloat16: bool = False) -> None:
    """The first loss tests the forward pass; the later ones, the gradients and the optimiser."""
    # Adam gives a gradient that is all rounding error a whole step, so later losses drift apart.
    first, later = (2e-5, 3e-3) if jax.default_backend() == "cpu" else (2e-3, 2e-2)
    if bfloat16:
        first, later = 1e-2, 5e-2
    ours = np.array(losses["jaxdl"])
    allowed = ours[0] * np.array([first] + [later] * (len(ours) - 1))
    for name, theirs in losses.items():
        if not np.all(abs(ours - theirs) <= allowed):
            raise ValueError(
                f"{TITLES[name]} does not train the same model: its first losses are "
                f"{list(theirs)}, and jaxdl's are {ours.tolist()}."
            )


def start(worker: Worker, problem: Problem) -> tuple[float, list[float]]:
    """The seconds that the first step takes, and the first losses."""
    worker.build(problem)
    return worker.call("first_steps", CHECKED_STEPS)


def finish(
    rivals: Mapping[str, Worker], starts: Mapping[str, tuple[float, list[float]]], rounds: int
) -> dict[str, Result]:
    first = {name: seconds for name, (seconds, _) in starts.items()}
    times = race_workers(rivals, first, rounds=rounds, seconds_per_turn=0.2)
    return {
        name: Result(times[name], starts[name][1], w.call("peak_bytes"), w.call("planned_bytes"))
        for name, w in rivals.items()
    }


def measure(
    problem: Problem, peers: Sequence[str], *, rounds: int
) -> tuple[dict[str, Result], dict[str, str]]:
    """By library, the results, and the reasons for skipping those that have none."""
    with workers({name: RIVALS[name] for name in ("jaxdl", *peers)}) as (rivals, skipped):
        starts = {}
        for name in list(rivals):
            try:
                starts[name] = start(rivals[name], problem)
            except Unavailable as reason:
                skipped[name] = str(reason)
                del rivals[name]
        losses = {name: losses for name, (_, losses) in starts.items()}
        check_losses(losses, bfloat16=problem.bfloat16)
        return finish(rivals, starts, rounds), skipped
