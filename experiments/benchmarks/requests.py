"""How long a model takes to answer one request, and how long very wide CSV files take to open.

    python -m experiments.benchmarks.requests [--ids 1000 1000000] [--columns 10000]

The request has a text id, six one-hot columns and two numbers. Each call asks for another id.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import jaxdl
from experiments.benchmarks.timing import machine, print_table, race
from jaxdl import layers as L
from jaxdl.data import Index, OneHot, Standardize, Vectorizer

KINDS = [f"kind{n}" for n in range(6)]


def timings(ids: int) -> list[str]:
    rng = np.random.default_rng(0)
    table = {"user": [f"user-{n}" for n in range(ids)]}
    table |= {name: rng.choice(list("abcdefgh"), ids).tolist() for name in KINDS}
    table |= {name: rng.normal(size=ids).tolist() for name in ("price", "age")}
    other = [*map(OneHot, KINDS), Standardize("price"), Standardize("age")]
    vec = Vectorizer({"id": Index("user", unseen="ignore"), "other": other}).fit(table)
    nodes = {
        "embed": (L.Embedding(vec.size("id"), 16), "id"),
        "merge": (L.Merge(), "embed", "other"),
        "hidden": (L.Dense(64, activation="relu"), "merge"),
        "click": (L.Output(1, loss="binary_cross_entropy"), "hidden"),
    }
    net = jaxdl.Graph(["id", "other"], nodes, ["click"])
    rows = [{name: table[name][n] for name in table} for n in rng.integers(ids, size=5_000)]
    encoded = vec.transform(rows[:1]).features
    model = jaxdl.Model(net, *net.init(jax.random.key(0), encoded), vec)
    known, unknown = (
        itertools.cycle(rows),
        (rows[0] | {"user": f"new-{n}"} for n in itertools.count()),
    )
    found = race({
        "known": lambda: model.predict(next(known)),
        "unknown": lambda: model.predict(next(unknown)),
        "encoding": lambda: vec.requests.encode(vec.requests.table_in(next(known), net.inputs)),
        "arrays": lambda: model.predict(encoded),
    })  # fmt: skip
    return [f"{ids:,}", *map(str, found.values()), f"{found['known'].first:.2f} s"]


def wide_file(columns: int, folder: Path) -> list[str]:
    path, names = folder / "wide.csv", [f"column {n}" for n in range(columns)]
    path.write_text(",".join(names) + "\n" + (",".join(["0.25"] * columns) + "\n") * 1_000)
    began = time.perf_counter()
    Vectorizer({"x": Standardize(names[-1])}).fit(path)
    return [f"{columns:,}", f"{time.perf_counter() - began:.2f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ids", type=int, nargs="+", default=[1_000, 1_000_000])
    parser.add_argument("--columns", type=int, default=10_000)
    args = parser.parse_args()
    print(machine())
    header = [
        "Ids",
        "A request",
        "With an unknown id",
        "Encoding alone",
        "Arrays",
        "The first request",
    ]
    print_table(header, map(timings, args.ids))
    with tempfile.TemporaryDirectory() as folder:
        print_table(["Columns", "fit, on 1,000 rows"], [wide_file(args.columns, Path(folder))])


if __name__ == "__main__":
    main()
