"""Compares jaxdl's results on the default device with the CPU's, and races it against Flax."""

import argparse
import itertools
import sys
from collections.abc import Iterator

import jax

from experiments.benchmarks.options import count
from experiments.benchmarks.steps import suite
from experiments.benchmarks.steps.flax_peer import Flax
from experiments.benchmarks.steps.models import CONVOLUTIONAL, MODELS
from experiments.benchmarks.steps.options import add_models_option, some_of
from experiments.benchmarks.steps.rival import Jaxdl
from experiments.benchmarks.timing import Timing, machine, print_table, take_turns
from experiments.check_accelerator import comparison
from experiments.check_accelerator.cases import GROUPS, TOLERANCES, device_count
from experiments.check_accelerator.comparison import FAILED, Row


def race(key: str, dtype: str, rounds: int) -> Row:
    """Both in this process, since a TPU serves only one."""
    model, goal = MODELS[key], 1.15 if key in CONVOLUTIONAL else 0.97
    name, problem = f"speed: {model.name} in {dtype}", model.problem(dtype)
    rivals = {"jaxdl": Jaxdl(problem), "flax": Flax(problem)}
    starts = {library: rival.first_steps(suite.CHECKED_STEPS) for library, rival in rivals.items()}
    try:
        losses = {library: losses for library, (_, losses) in starts.items()}
        suite.check_losses(losses, bfloat16=problem.bfloat16)
    except ValueError as error:
        return Row(name, str(error), "the same losses", FAILED)
    timers = {library: rival.seconds for library, rival in rivals.items()}
    turns = take_turns(timers, rounds=rounds, seconds_per_turn=0.2)
    ours, theirs = (Timing(turns[library], starts[library][0]) for library in rivals)
    speed = ours.speedup_over(theirs)
    return Row(name, f"{ours}, {speed:.2f}x Flax", f"{goal}x", "ok" if speed >= goal else "slow")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checks", type=some_of(GROUPS), default=[*GROUPS], help=",".join(GROUPS))
    add_models_option(parser, MODELS)
    parser.add_argument("--dtype", choices=TOLERANCES, default="float32", help="for the race")
    parser.add_argument("--rounds", type=count, default=7, help="turns for each rival")
    options = parser.parse_args(arguments)

    print(f"{machine()}. Strategies use {device_count()} of {jax.device_count()} devices.")
    if jax.default_backend() == "cpu":
        print("JAX finds no accelerator, so the accelerators' formulations are run on the CPU.")
    verdicts = []

    def rows() -> Iterator[Row]:
        races = (race(key, options.dtype, options.rounds) for key in options.models)
        for row in itertools.chain(comparison.rows(options.checks), races):
            verdicts.append(row.verdict)
            yield row

    print_table([f"On {jax.devices()[0].device_kind}", "Found", "Wanted", "Verdict"], rows())
    return int(FAILED in verdicts)


if __name__ == "__main__":
    sys.exit(main())
