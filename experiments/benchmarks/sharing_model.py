"""Where threshold sharing pays, from a cost model and not from measurements.

With K workers, N parameters, a link of B bytes/s each way and C seconds of computing per step:

    all-reduce = C + 2 (K - 1) / K * 4N / B
    sharing    = C + E N + gather, or the all-reduce's exchange once K d > 2
    gather     = (K - 1) * 4 d N / B + K d N S

d is the density, E the seconds per parameter for the passes that sharing adds, and S those to add
one received entry. Latency and overlap with computing are left out. The defaults for C, E and S are
round figures for a CPU; set your own.
"""

import argparse

from experiments.benchmarks.timing import print_table
from jaxdl import parallel

WORKERS = (2, 4, 16, 64, 256, 512, 1024)


def speedup(workers: int, bytes_per_second: float, args: argparse.Namespace) -> float:
    size, entries = args.parameters, args.density * args.parameters
    dense = 2 * (workers - 1) / workers * 4 * size / bytes_per_second
    gather = (workers - 1) * 4 * entries / bytes_per_second + workers * entries * args.add
    exchange = gather if workers * entries <= 2 * size else dense  # jaxdl's own rule
    return (args.compute + dense) / (args.compute + args.passes * size + exchange)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--parameters", type=float, default=4e6, help="N")
    parser.add_argument("--density", type=float, default=parallel.Quantile().density, help="d")
    parser.add_argument("--compute", type=float, default=0.05, help="C")
    parser.add_argument("--passes", type=float, default=5e-9, help="E")
    parser.add_argument("--add", type=float, default=5e-9, help="S")
    args = parser.parse_args()
    print_table(
        ("link", *(f"{workers} workers" if workers == 2 else str(workers) for workers in WORKERS)),
        (
            (f"{gbit:g} Gbit/s", *(f"{speedup(k, gbit * 1e9 / 8, args):.1f}x" for k in WORKERS))
            for gbit in (0.1, 1, 10, 100)
        ),
    )


if __name__ == "__main__":
    main()
