"""Four processes train a model of 4M parameters over an ordinary and a 100 Mbit/s link.

It runs in a network namespace of its own, whose loopback interface carries nothing else, so its
counters are the true traffic and shaping it harms nobody. All processes and both directions share
the shaped rate. It needs Linux, `unshare` and iproute2, and for the delay the kernel's netem.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax
from jax.experimental.multihost_utils import sync_global_devices

import jaxdl
from experiments.benchmarks.timing import machine, print_table
from jaxdl import layers as L
from jaxdl import parallel

ADDRESS, PROCESSES, ROUNDS, ROWS = "127.0.0.1:7700", 4, 3, 32
LINKS = {
    "unshaped": "pfifo limit 10000",
    "100 Mbit/s": "tbf rate 100mbit burst 80kb latency 2s",
    "100 Mbit/s, 50 ms": "netem rate 100mbit delay 50ms limit 10000",
}
# With the steps of a turn, the turns on each link, and the messages' worth that an exchange moves.
_GATHERED = PROCESSES * (PROCESSES - 1)
STRATEGIES = {
    "AllReduce()": (parallel.AllReduce(), 1, 1, 2 * (PROCESSES - 1)),
    "ThresholdSharing()": (parallel.ThresholdSharing(), 4, ROUNDS, _GATHERED),
    "every=8, Quantile(0.007)": (
        parallel.ThresholdSharing(every=8, threshold=parallel.Quantile(0.007)), 8, ROUNDS, _GATHERED
    ),
}  # fmt: skip


def interfaces() -> dict[str, int]:
    """The bytes that each has transmitted."""
    rows = (
        line.replace(":", " ").split()
        for line in Path("/proc/net/dev").read_text().splitlines()[2:]
    )
    return {row[0]: int(row[9]) for row in rows}


def shape(link: str, *, check: bool = True) -> bool:
    command = f"tc qdisc replace dev lo root {LINKS[link]}".split()
    return subprocess.run(command, check=check).returncode == 0


def worker(rank: int, links: list[str], names: list[str]) -> None:
    parallel.initialize(ADDRESS, PROCESSES, rank)
    net = jaxdl.Sequential([L.Dense(2048), L.Dense(1024), L.Output(10)], activation="relu")
    rng = np.random.default_rng(rank)
    batch = jaxdl.MultiDataSet(
        rng.standard_normal((ROWS, 1024), np.float32), rng.integers(0, 10, ROWS)
    )

    def rows(name, strategy, steps, turns, copies):
        trainer = jaxdl.Trainer(net, optax.adam(1e-4), strategy=strategy)
        ts = trainer.init(jax.random.key(0), batch)

        def turn(link: str) -> tuple[float, float, float]:
            """Per step: seconds, and one worker's bytes as counted and as reported."""
            nonlocal ts
            if rank == 0:
                shape(link)
            sync_global_devices("start")
            began, before, sent = time.perf_counter(), interfaces()["lo"], 0.0
            for _ in range(steps):
                ts, info = jax.block_until_ready(trainer.step(ts, batch))
                sent += float(info.bytes_sent)
            sync_global_devices("end")
            totals = time.perf_counter() - began, (interfaces()["lo"] - before) / copies, sent
            return tuple(total / steps for total in totals)

        turn("unshaped")
        found = np.array([[turn(link) for link in links] for _ in range(turns)])
        for n, link in enumerate(links):
            seconds, counted, sent = np.median(found[:, n], axis=0)
            slower = np.median(found[:, n, 0] / found[:, 0, 0])
            times = f"{seconds * 1e3:,.0f} ms", f"{slower:.2f}x"
            yield name, link, *times, f"{sent:,.0f}", f"{counted / sent:.3f}"

    table = (row for name in names for row in rows(name, *STRATEGIES[name]))
    if rank == 0:
        print(f"{machine()}, {net.summary(batch).total_params:,} parameters, {ROWS} rows each")
        print_table(("strategy", "link", "step", "vs unshaped", "bytes_sent", "counted"), table)
    else:
        list(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--role", help=argparse.SUPPRESS)
    parser.add_argument("--links", nargs="+", help=argparse.SUPPRESS)
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=list(STRATEGIES))
    args = parser.parse_args()
    again = [sys.executable, "-m", "experiments.benchmarks.slow_link"]
    again += ["--strategies", *args.strategies, "--role"]
    if args.role is None:
        subprocess.run(["unshare", "--net", "--map-root-user", *again, "namespace"], check=True)
    elif any(interfaces().values()) and args.role == "namespace":
        sys.exit("This is not a fresh network namespace; run it without --role.")
    elif args.role == "namespace":
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        links = [link for link in LINKS if shape(link, check=link == "unshaped")]
        for link in LINKS.keys() - links:
            print(f"Not measured, since this kernel cannot shape it: {link}", flush=True)
        shape("unshaped")
        workers = [subprocess.Popen([*again, str(n), "--links", *links]) for n in range(PROCESSES)]
        sys.exit(any([worker.wait() for worker in workers]))  # noqa: C419 (wait for all)
    else:
        worker(int(args.role), args.links, args.strategies)


if __name__ == "__main__":
    main()
