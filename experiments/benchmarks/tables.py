"""How fast tables are vectorised, and how a stream's time and memory grow with its rows.

    python -m experiments.benchmarks.tables [--rows 1000000] [--only speed|scaling]

The table is a click log: a text id with 100,000 values, an integer id, a category, a time, a price
with gaps and a label. It becomes two ids and 43 features. Needs pandas and Polars.
"""

import argparse
import functools
import itertools
import multiprocessing
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from experiments.benchmarks.timing import machine, print_table, race
from jaxdl.data import DatePart, Hash, Index, OneHot, Standardize, Vectorizer

USERS, ADS, BATCH_SIZE, ROW_GROUP = 100_000, 50_000, 512, 122_880
WARM_UP_BATCHES = 1_000  # two buffers, for imports and for memory that is used for the first time

UNFITTED = Vectorizer(
    inputs={
        "user": Index("user", unseen="ignore"),
        "ad": Hash("ad", 2**18),
        "other": [
            OneHot("device"),
            *(DatePart("time", part) for part in ("weekday", "hour", "working_day")),
            Standardize("price"),
        ],
    },
    labels={"click": "click"},
)


def click_log(rows: int, seed: int) -> pa.Table:
    """Ids are uniform, which is the slow case: each chunk has many distinct ones."""
    rng = np.random.default_rng(seed)
    users = pa.array(rng.integers(USERS, size=rows)).cast(pa.string())
    columns = {
        "user": pc.binary_join_element_wise("user", users, "-"),
        "ad": rng.integers(ADS, size=rows),
        "device": pa.array([f"device {n}" for n in range(10)]).take(rng.integers(10, size=rows)),
        "time": np.datetime64("2024-01-01T00:00:00") + rng.integers(365 * 86_400, size=rows),
        "price": pa.array(rng.lognormal(size=rows).round(2), mask=rng.random(rows) < 0.01),
        "click": (rng.random(rows) < 0.1).astype(np.int8),
    }
    return pa.table(columns)


def write_files(folder: Path, rows: int, parts: int) -> dict[str, Path]:
    """One CSV file and one Parquet file, each of `parts * rows` rows."""
    paths = {"CSV": folder / f"{parts}.csv", "Parquet": folder / f"{parts}.parquet"}
    schema = click_log(1, 0).schema
    with (
        pyarrow.csv.CSVWriter(paths["CSV"], schema) as csv,
        pq.ParquetWriter(paths["Parquet"], schema) as parquet,
    ):
        for part in range(parts):
            table = click_log(rows, part)
            csv.write(table)
            parquet.write_table(table, ROW_GROUP)
    return paths


def speed(files: dict[str, Path], vec: Vectorizer, rows: int) -> Iterator[list[str]]:
    arrow = click_log(rows, 0)
    tables = {"pandas": arrow.to_pandas(), "Polars": pl.from_arrow(arrow), "Arrow": arrow} | files
    for name, table in tables.items():
        work = {"fit": UNFITTED.fit, "transform": vec.transform}
        timings = race({k: functools.partial(f, table) for k, f in work.items()}, rounds=3)
        yield [name, *(f"{rows / timing.median / 1e6:.1f}M" for timing in timings.values())]


def one_pass(vec: Vectorizer, path: Path) -> tuple[int, float, int]:
    """The rows and seconds of a shuffled pass, and this process's peak memory in MiB (Linux)."""
    stream = vec.stream(path)
    for _ in itertools.islice(stream.read_batches(BATCH_SIZE, seed=1), WARM_UP_BATCHES):
        pass
    began = time.perf_counter()
    rows = sum(map(len, stream.read_batches(BATCH_SIZE, seed=0)))
    seconds = time.perf_counter() - began
    # Not ru_maxrss, which a child inherits from its parent.
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return rows, seconds, int(peak) // 1024


def scaling(small: dict[str, Path], large: dict[str, Path], vec: Vectorizer) -> Iterator[list[Any]]:
    for name in small:
        passes = []
        for files in (small, large):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                passes.append(fresh.submit(one_pass, vec, files[name]).result())
        for rows, seconds, peak in passes:
            ratio = seconds / passes[0][1]
            yield [name, f"{rows:,}", f"{seconds:.2f} s ({ratio:.1f}x)", f"{peak} MiB"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--only", choices=["speed", "scaling"])
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        files = write_files(Path(folder), args.rows, 1)
        vec = UNFITTED.fit(files["Parquet"])
        if args.only != "scaling":
            print_table(
                ["Source", "fit, rows/s", "transform, rows/s"], speed(files, vec, args.rows)
            )
        if args.only != "speed":
            large = write_files(Path(folder), args.rows, 10)
            print_table(
                ["Source", "Rows", "Shuffled pass", "Peak memory"], scaling(files, large, vec)
            )


if __name__ == "__main__":
    main()
