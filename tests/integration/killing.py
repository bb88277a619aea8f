"""Kills a training program at a known step, and reads what its statistics recorded."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from jaxdl import stats

ROOT = Path(__file__).parents[2]
KILLED_AT = 25


def run_until_killed(program, *arguments):
    command = [sys.executable, "-m", program.__name__, *arguments]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, env=environment, text=True, **pipes) as worker:
        try:
            assert worker.stdout.readline() == "waiting\n"
        finally:
            worker.kill()
            worker.wait()
    assert worker.returncode == -signal.SIGKILL


def measured(folder):
    return [
        (r.step, r.loss, r.performance.total_examples, r.parameters, r.updates, r.activations)
        for r in stats.read(folder / "stats")
    ]


class WaitToBeKilled:
    def on_step(self, run):
        if run.step == KILLED_AT:
            print("waiting", flush=True)
            sys.stdin.read()
            sys.exit("The test ended without killing this process.")
