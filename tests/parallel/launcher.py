"""Runs a function in real processes that are joined over gloo on the loopback interface."""

import contextlib
import importlib
import os
import socket
import subprocess
import sys
from pathlib import Path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def launched(function, folder, count=2, devices=1):
    """Yields the processes, each of which calls `function(rank, folder)` and logs to a file."""
    address = f"127.0.0.1:{free_port()}"
    module = ".".join(Path(function.__code__.co_filename).relative_to(ROOT).with_suffix("").parts)
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in range(count):
            log = stack.enter_context((folder / f"{rank}.log").open("w"))
            arguments = [module, function.__name__, address, str(count), str(rank), str(folder)]
            process = subprocess.Popen(
                [sys.executable, "-m", "tests.parallel.launcher", *arguments],
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=ROOT,
                env={**os.environ, "JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"},
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            processes.append(process)
        yield processes


def run(function, folder, count=2, timeout=400, devices=1):
    """Each process's exit status and output."""
    with launched(function, folder, count, devices) as processes:
        statuses = [process.wait(timeout) for process in processes]
    return statuses, [(folder / f"{rank}.log").read_text() for rank in range(count)]


ROOT = Path(__file__).parents[2]

if __name__ == "__main__":
    from jaxdl import parallel

    module, name, address, count, rank, folder = sys.argv[1:]
    parallel.initialize(address, int(count), int(rank))
    getattr(importlib.import_module(module), name)(int(rank), Path(folder))
