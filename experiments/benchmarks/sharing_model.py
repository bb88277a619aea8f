"""Where threshold sharing pays, from a cost model and not from measurements.

With K workers, N parameters, a link of B bytes/s each way and a delay of L seconds, C seconds of
computing per step, and an exchange every n steps:

    reduce     = 2 (K - 1) / K * 4 N / B + 2 H L
    gather     = (K - 1) M / B + K d N S + H L, or reduce + H L once K M > 8 N
    all-reduce = C + reduce
    sharing    = C + E N + gather / n, and if n = 1 also 2 H L for the loss

d is the density and M the bytes of its message. E is the seconds per parameter for the passes that
sharing adds, and S those to add one received entry. A collective takes H = log2 K hops, or K - 1
round a ring. Overlap with computing is left out. The defaults for C, E and S are round figures for
a CPU; set your own.
"""

import argparse
import math

from experiments.benchmarks.timing import print_table
from jaxdl import parallel
from jaxdl.parallel import bits, messages

WORKERS = (2, 4, 16, 64, 256, 1024)
LINKS = (0.1, 50), (0.1, 0), (1, 1), (10, 0.05), (100, 0.005)  # Gbit/s, and the delay in ms


def speedup(workers, link, every, density, args: argparse.Namespace) -> float:
    size, rate = int(args.parameters), link[0] * 1e9 / 8
    entries = parallel.Quantile(density).capacity(size)
    body = min(entries, messages.bitmap_words(size), bits.code_words(size, entries))
    message = 4 * (messages.HEADER + body)
    wait = (workers - 1 if args.ring else math.log2(workers)) * link[1] / 1e3
    reduce = 2 * (workers - 1) / workers * 4 * size / rate + 2 * wait
    gather = (workers - 1) * message / rate + workers * entries * args.add
    exchange = wait + (gather if workers * message <= 8 * size else reduce)  # jaxdl's own rule
    sharing = args.passes * size + exchange / every + 2 * wait * (every == 1)
    return (args.compute + reduce) / (args.compute + sharing)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--parameters", type=float, default=4e6, help="N")
    parser.add_argument("--every", type=int, default=8, help="n, to set beside the default")
    parser.add_argument("--density", type=float, default=0.007, help="d, for that n")
    parser.add_argument("--compute", type=float, default=0.05, help="C")
    parser.add_argument("--passes", type=float, default=5e-9, help="E")
    parser.add_argument("--add", type=float, default=5e-9, help="S")
    parser.add_argument("--ring", action="store_true", help="H = K - 1")
    args = parser.parse_args()
    print_table(
        ("Link, delay", "`every`", "2 workers", *(f"{workers:,}" for workers in WORKERS[1:])),
        (
            (
                f"{link[0]:g} Gbit/s, {link[1]:g} ms",
                every,
                *(f"{speedup(workers, link, every, density, args):.1f}x" for workers in WORKERS),
            )
            for link in LINKS
            for every, density in ((1, parallel.Quantile().density), (args.every, args.density))
        ),
    )


if __name__ == "__main__":
    main()
