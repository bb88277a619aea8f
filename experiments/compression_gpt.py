"""The loss of a small GPT on the King James Bible's characters, against the bytes sent.

All runs have the same optimiser, seed and global batch, and are set against the dense run with the
best validation loss. Choose settings by that loss; the test loss is printed only with --test. It
needs Debian's packages bible-kjv and bible-kjv-text.
"""

import argparse
import json
from pathlib import Path

import jax
import numpy as np
import optax

import jaxdl
from experiments import characters, kjv
from experiments.benchmarks.timing import machine, print_table
from experiments.compression import mean_bytes
from experiments.compressors import Whole
from jaxdl import parallel

WIDTH, LENGTH, BATCH_SIZE = 48, 32, 16
RUNS = (
    "dense@0.005",
    "4,4,0.0135@0.003",
    "4,4,whole@0.003",
    "16,2,0.0059@0.005",
    "16,2,whole@0.005",
)


def strategy(name: str) -> parallel.ThresholdSharing | None:
    """From "dense", which does not depend on the workers, or "workers,every,density[,plain]".

    The density "whole" compresses nothing, and so shows what the workers' own steps cost.
    """
    if name == "dense":
        return None
    workers, every, density, *plain = name.split(",")
    options = {"devices": int(workers), "every": int(every), "rescale_adam": not plain}
    if density == "whole":
        return parallel.ThresholdSharing(codec=Whole(), **options)
    return parallel.ThresholdSharing(threshold=parallel.Quantile(float(density)), **options)


def measure(run: str, data, alphabet: int, args: argparse.Namespace) -> dict[str, float]:
    net, (train, validation, test) = characters.gpt(alphabet, WIDTH), data
    name, rate = run.split("@")
    schedule = optax.warmup_cosine_decay_schedule(0, float(rate), args.steps // 30, args.steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    options = {"steps": args.steps, "batch_size": BATCH_SIZE, "seed": args.seed, "progress": False}
    result = jaxdl.fit(net, optimizer, train, strategy=strategy(name), **options)
    dense = 4 * net.summary(train[:1]).total_params
    losses = {
        part: jaxdl.evaluate(net, result.params, result.state, rows)["loss"]
        for part, rows in {"validation": validation, "test": test}.items()
    }
    return {
        "smaller": dense / mean_bytes(result.history.steps.get("bytes_sent", [dense])),
        **losses,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=RUNS, help=f"name@rate. {strategy.__doc__}")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--test", action="store_true")
    parser.add_argument("--results", type=Path, help="a JSON file to add to, for running in parts")
    args = parser.parse_args()
    workers = [int(name.split(",")[0]) for name in args.runs if not name.startswith("dense")]
    jax.config.update("jax_num_cpu_devices", max(workers, default=1))

    alphabet, ids = np.unique(list("\n".join(kjv.verses()).encode()), return_inverse=True)
    train, held_out = kjv.rows(ids, LENGTH).split(0.97, seed=0)
    data = train, *held_out.split(0.5)
    results = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    found = results.setdefault(f"{args.steps} steps, seed {args.seed}", {})
    for name in (RUNS[0], *args.runs):
        found[name] = found.get(name) or measure(name, data, len(alphabet), args)
        if args.results:
            args.results.write_text(json.dumps(results))

    dense = min(
        (run for name, run in found.items() if name.startswith("dense")),
        key=lambda run: run["validation"],
    )

    def loss(run: dict[str, float], part: str) -> str:
        return f"{run[part]:.4f} ({run[part] / dense[part] - 1:+.1%})"

    parts = ["validation", "test"][: 1 + args.test]
    print(machine())
    print_table(
        ("run", "smaller by", *parts),
        ((n, f"{r['smaller']:,.0f}x", *(loss(r, p) for p in parts)) for n, r in found.items()),
    )


if __name__ == "__main__":
    main()
