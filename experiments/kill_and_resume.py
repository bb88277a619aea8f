"""Kills a training process at random moments, and checks that it always ends on the same bits.

The run shuffles, has dropout and batch norm, and saves so often that many kills land in a save.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import optax

import jaxdl
from jaxdl import layers as L

SAVE_EVERY = 7


class Announce:
    def on_step(self, run):
        print("stepping", flush=True)


def train(steps: int, **options) -> jaxdl.FitResult:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1000, 20), np.float32)
    net = jaxdl.Sequential(
        [L.Dense(64), L.BatchNorm(), L.Activation("relu"), L.Dropout(0.2), L.Output(2)]
    )
    data = x, (x[:, 0] * x[:, 1] > 0).astype(int)
    return jaxdl.fit(
        net, optax.adam(1e-2), data, steps=steps, batch_size=96, progress=False, **options
    )


def train_in(folder: Path, steps: int, **options) -> jaxdl.FitResult:
    checkpoints = jaxdl.Checkpoints(folder, every_steps=SAVE_EVERY, keep_last=2)
    return train(steps, checkpoint_dir=checkpoints, **options)


def kill_once(folder: Path, delay: float) -> bool:
    """Returns whether the kill left a half-written checkpoint."""
    command = [sys.executable, "-m", "experiments.kill_and_resume", "--worker", str(folder)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[1]
    ) as worker:
        # The delay starts once it has saved twice, past its imports and compiling.
        steps = (line for line in worker.stdout if line.startswith("stepping"))
        if not all(next(steps, None) for _ in range(2 * SAVE_EVERY + 1)):
            raise RuntimeError("The worker failed to resume.")
        time.sleep(delay)
        worker.kill()
    return any(folder.glob(".*.tmp"))


def run(kills: int, folder: Path) -> int:
    """Raises unless the broken run equals the unbroken one. Returns how many kills hit a save."""
    rng, in_saves = random.Random(0), 0
    for number in range(kills):
        in_saves += (hit := kill_once(folder, rng.uniform(0, 0.5)))
        saved = jaxdl.Checkpoints(folder).steps[-1]
        print(f"kill {number + 1}: last whole checkpoint {saved}" + ", in a save" * hit, flush=True)
    resumed, unbroken = train_in(folder, saved + 10), train(saved + 10)
    jax.tree.map(
        np.testing.assert_array_equal,
        *((r.params, r.state, dict(r.history), r.history.steps) for r in (resumed, unbroken)),
    )
    return in_saves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        train_in(args.worker, 100_000, listeners=[Announce()])
        return
    with tempfile.TemporaryDirectory() as folder:
        in_saves = run(args.kills, Path(folder))
    print(f"After {args.kills} kills, {in_saves} in a save, the result is the same bit for bit.")


if __name__ == "__main__":
    main()
