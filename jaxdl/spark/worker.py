"""The training process that a Spark task starts."""

import dataclasses
import os
import pickle
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import pyarrow as pa

from jaxdl._util.arrays import on_key_data, to_host
from jaxdl.data import MultiDataSet, spark_errors
from jaxdl.data.batching import round_up
from jaxdl.data.dataset import Seed
from jaxdl.data.reading import sources
from jaxdl.data.vectorizing.streaming import TableStream
from jaxdl.fitting.fit import fit
from jaxdl.parallel import processes
from jaxdl.spark.job import JOB, RESULT, TRAINING, VALIDATION, Job

# Ending at once would break the peers' connections, and Spark might report that and not the cause.
_LINGER_SECONDS = 2


@dataclasses.dataclass(frozen=True)
class _OwnRows:
    """Spark has shared the rows out already."""

    stream: TableStream

    @property
    def encoding_checksum(self) -> str:
        return self.stream.encoding_checksum

    def read_batches(
        self,
        batch_size: int,
        *,
        seed: Seed = None,
        start: int = 0,
        share: tuple[int, int] | None = None,
    ) -> Iterator[MultiDataSet]:
        return self.stream.read_batches(batch_size, seed=seed, start=start)


def _train(folder: Path, number: int) -> None:
    with (folder / JOB).open("rb") as file:
        job: Job = pickle.load(file)  # only now, since a JAX array in it would start the backend
    schema, learnt = job.vectorizer.schema, job.vectorizer.learnt

    def stream(role: str, buffers: list[pa.Buffer | bytes], owner: str) -> TableStream:
        parts = [pa.ipc.open_stream(buffer).read_all() for buffer in buffers if len(buffer)]
        rows = pa.concat_tables(parts) if parts else dict.fromkeys(schema.columns, ())
        table = dataclasses.replace(job.tables[role], source=rows)
        return TableStream(sources.blocks(table, schema.columns, owner), schema, learnt, None)

    options = dict(job.options)
    if VALIDATION in job.tables:
        shares = _gather(_mapped(folder / VALIDATION))
        options["validation"] = stream(VALIDATION, shares, "the validation rows, as shared out")
    own = stream(TRAINING, [_mapped(folder / TRAINING)], f"the share of task {number}")
    result = fit(job.net, job.optimizer, _OwnRows(own), **options)
    params, state = jax.tree.map(on_key_data(to_host), (result.params, result.state))
    if number == 0:
        with (folder / RESULT).open("wb") as out:
            pickle.dump(
                dataclasses.replace(result, params=params, state=state, opt_state=None),
                out,
                protocol=5,
            )


def _mapped(path: Path) -> pa.Buffer | bytes:
    return pa.memory_map(str(path)).read_buffer() if path.exists() else b""


def _gather(own: pa.Buffer | bytes) -> list[pa.Buffer]:
    """Every process's bytes."""
    lengths = processes.gather([len(own)]).reshape(-1)
    longest = round_up(int(lengths.max()), 64)  # so that each row is aligned as Arrow wants it
    padded = np.pad(np.frombuffer(own, np.uint8), (0, longest - len(own)))
    rows = processes.gather(padded, np.uint8).reshape(len(lengths), -1)
    return [pa.py_buffer(row[:length]) for row, length in zip(rows, lengths, strict=True)]


def _end_with_task(folder: Path) -> None:
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)  # a task that was killed could not
    time.sleep(_LINGER_SECONDS)
    os._exit(1)


def main(folder: Path, coordinator: str, count: int, number: int) -> None:
    watcher = threading.Thread(target=_end_with_task, args=(folder,), daemon=True)
    watcher.start()
    try:
        processes.initialize(coordinator, count, number)
        _train(folder, number)
    except BaseException as error:
        traceback.print_exc()
        print(f"\n{spark_errors.describe(error)}", flush=True)
        watcher.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
