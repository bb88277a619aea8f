"""Files with a JSON object on each line. A key that a line leaves out has no value there."""

import itertools
import json
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from jaxdl._util.types import JsonObject
from jaxdl.data.reading import chunks, frames
from jaxdl.data.reading.text_files import TextFile
from jaxdl.data.spelling import find_columns


def names(file: TextFile, wanted: Sequence[str]) -> list[str]:
    """The keys of the first chunk."""
    first = itertools.islice(_objects(file), chunks.CHUNK_ROWS)
    return list(dict.fromkeys(key for _, row in first for key in row))


def blocks(file: TextFile, wanted: Sequence[str]) -> list[chunks.Block]:
    known = names(file, wanted)
    keys = [known[position] for position in find_columns(wanted, known, f"The file {file}")]
    origin = chunks.Origin(file.table, lambda row: f"line {row + 1} of {file}")

    def read() -> Iterator[chunks.Chunk]:
        objects = _objects(file)
        while part := list(itertools.islice(objects, chunks.CHUNK_ROWS)):
            columns = [frames.to_arrow([row.get(key) for _, row in part]) for key in keys]
            lines = np.array([line for line, _ in part])
            yield chunks.Chunk(pa.table(columns, list(wanted)), lines, origin)

    return [chunks.Block(file.path.stat().st_size, read)]


def _objects(file: TextFile) -> Iterator[tuple[int, JsonObject]]:
    """Arrow's reader would refuse 7 beside "7", and drop the zone of a time."""
    with file.open() as text:
        for number, line in enumerate(text):
            try:
                row = json.loads(line) if line.strip() else None
            except (json.JSONDecodeError, RecursionError):
                row = line
            if isinstance(row, dict):
                yield number, row
            elif line.strip():
                raise ValueError(
                    f"Line {number + 1} of {file} is not one whole JSON object: {line[:60]!r}. "
                    "Write a row on each line, as to_json(orient='records', lines=True) does."
                )
