"""One task of the barrier stage: stores its rows, and has a fresh process train on them.

Spark reuses its Python workers, and a process can join `jax.distributed` only once.
"""

import collections
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyspark import BarrierTaskContext, Broadcast

from jaxdl.data.spark_errors import ERROR_MARK, describe
from jaxdl.spark import gpus
from jaxdl.spark.job import JOB, RESULT

PIECE = "start long, piece binary"


def run(
    job: Broadcast[bytes],
    columns: Sequence[str],
    piece_bytes: int,
    batches: Iterable[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    """The first task yields the pickled result in pieces."""
    context = BarrierTaskContext.get()
    scratch = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0] or None
    with tempfile.TemporaryDirectory(
        prefix="jaxdl-", dir=scratch, ignore_cleanup_errors=True
    ) as name:
        folder = Path(name)
        _store(batches, columns, folder)
        (folder / JOB).write_bytes(job.value)
        _train(folder, context)
        if context.partitionId() == 0:
            with (folder / RESULT).open("rb") as file:
                while piece := file.read(piece_bytes):
                    yield pa.record_batch({"start": [file.tell() - len(piece)], "piece": [piece]})


def _store(batches: Iterable[pa.RecordBatch], columns: Sequence[str], folder: Path) -> None:
    """A file for each role that has rows here. On disk, a partition may be larger than memory."""
    with contextlib.ExitStack() as stack:
        writers: dict[str, pa.ipc.RecordBatchStreamWriter] = {}
        for batch in batches:
            for role in pc.unique(batch["role"]).to_pylist():
                own = [batch[f"{role}{number}"] for number in range(len(columns))]
                rows = pa.record_batch(own, list(columns)).filter(pc.equal(batch["role"], role))
                if role not in writers:
                    writer = pa.ipc.new_stream(str(folder / role), rows.schema)
                    writers[role] = stack.enter_context(writer)
                writers[role].write_batch(rows)


def _coordinator(context: BarrierTaskContext) -> str:
    """An address on the first task's host. Every task waits here until all have their rows."""
    context.barrier()  # so that the port is chosen just before it is used
    address = ""
    if context.partitionId() == 0:
        host = context.getTaskInfos()[0].address.rpartition(":")[0]
        with socket.socket() as probe:
            probe.bind(("", 0))
            address = f"{'127.0.0.1' if host == 'localhost' else host}:{probe.getsockname()[1]}"
    return context.allGather(address)[0]


def _train(folder: Path, context: BarrierTaskContext) -> None:
    number, count = context.partitionId(), len(context.getTaskInfos())
    environment = os.environ | gpus.task_environment() | {"PYTHONPATH": os.pathsep.join(sys.path)}
    arguments = [str(folder), _coordinator(context), str(count), str(number)]
    # It ends when its standard input closes, so also when Spark kills this task.
    process = subprocess.Popen(
        [sys.executable, "-u", "-m", "jaxdl.spark.worker", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
        errors="replace",
    )
    assert process.stdin is not None
    assert process.stdout is not None
    last_lines: collections.deque[str] = collections.deque(maxlen=20)
    with process.stdin, process.stdout:
        for line in process.stdout:
            if line.startswith(ERROR_MARK):
                raise RuntimeError(f"{line}{''.join(last_lines)}")
            last_lines.append(line)
            print(line, end="", file=sys.stderr, flush=True)
        if status := process.wait():
            cause = " A status of -9 often means that memory ran out." if status == -9 else ""
            message = f"The training process of task {number} ended with status {status}.{cause}"
            raise RuntimeError(describe(RuntimeError(f"{message}\n{''.join(last_lines)}".strip())))
