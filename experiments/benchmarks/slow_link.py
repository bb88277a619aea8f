"""Two processes train a model of 4M parameters over an ordinary and a 1 Gbit/s link.

It runs in a network namespace of its own, whose loopback interface carries nothing else, so its
counters are the true traffic and shaping it harms nobody. Both directions share the shaped rate.
It needs Linux, `unshare` and iproute2.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax

import jaxdl
from experiments.benchmarks.timing import machine, print_table
from jaxdl import layers as L
from jaxdl import parallel

ADDRESS, ROUNDS, STEPS, ROWS = "127.0.0.1:7700", 4, 5, 32
SHAPING = "tc qdisc add dev lo root tbf rate 1gbit burst 256kb latency 200ms"


def interfaces() -> dict[str, int]:
    """The bytes that each has transmitted."""
    rows = (
        line.replace(":", " ").split()
        for line in Path("/proc/net/dev").read_text().splitlines()[2:]
    )
    return {row[0]: int(row[9]) for row in rows}


def worker(rank: int) -> None:
    parallel.initialize(ADDRESS, 2, rank)
    net = jaxdl.Sequential([L.Dense(2048), L.Dense(1024), L.Output(10)], activation="relu")
    rng = np.random.default_rng(rank)
    batch = jaxdl.MultiDataSet(
        rng.standard_normal((ROWS, 1024), np.float32), rng.integers(0, 10, ROWS)
    )
    strategies = {
        "AllReduce": parallel.AllReduce(),
        "ThresholdSharing": parallel.ThresholdSharing(),
    }
    trainers = {n: jaxdl.Trainer(net, optax.adam(1e-4), strategy=s) for n, s in strategies.items()}
    states = {name: trainer.init(jax.random.key(0), batch) for name, trainer in trainers.items()}

    def turn(name: str) -> tuple[float, float, float]:
        """Per step: seconds, and one worker's bytes as counted and as reported."""
        states[name], info = jax.block_until_ready(trainers[name].step(states[name], batch))
        began, before = time.perf_counter(), interfaces()["lo"]
        for _ in range(STEPS):
            states[name], info = jax.block_until_ready(trainers[name].step(states[name], batch))
        counted = (interfaces()["lo"] - before) / STEPS / 2
        return (time.perf_counter() - began) / STEPS, counted, float(info.bytes_sent)

    rows = []
    for link in ("unshaped", "1 Gbit/s"):
        if rank == 0 and link != "unshaped":
            subprocess.run(SHAPING.split(), check=True)
        turns = np.array([[turn(name) for name in trainers] for _ in range(ROUNDS)])
        for n, name in enumerate(trainers):
            seconds, counted, reported = np.median(turns[:, n], axis=0)
            speedup = np.median(turns[:, 0, 0] / turns[:, n, 0])
            figures = (
                f"{seconds * 1e3:.0f} ms",
                f"{speedup:.2f}x",
                f"{reported:,.0f}",
                f"{counted / reported:.3f}",
            )
            rows.append((link, name, *figures))
    if rank == 0:
        print(f"{machine()}, {net.summary(batch).total_params:,} parameters, 2 x {ROWS} rows")
        print_table(
            ("link", "strategy", "step", "vs AllReduce", "bytes_sent", "counted / bytes_sent"), rows
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--role", choices=("namespace", "0", "1"), help=argparse.SUPPRESS)
    role = parser.parse_args().role
    again = [sys.executable, "-m", "experiments.benchmarks.slow_link", "--role"]
    if role is None:
        subprocess.run(["unshare", "--net", "--map-root-user", *again, "namespace"], check=True)
    elif any(interfaces().values()) and role == "namespace":
        sys.exit("This is not a fresh network namespace; run it without --role.")
    elif role == "namespace":
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        workers = [subprocess.Popen([*again, rank]) for rank in "01"]
        sys.exit(any([worker.wait() for worker in workers]))  # noqa: C419 (wait for both)
    else:
        worker(int(role))


if __name__ == "__main__":
    main()
