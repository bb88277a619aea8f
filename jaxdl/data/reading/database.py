"""The DuckDB that reads files."""

import glob
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from jaxdl._util.extras import require
from jaxdl.data.reading.chunks import CHUNK_ROWS

_SETTINGS = {
    # Remote files need an extension, so without these nothing can leave the machine.
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    # Rows are made only as they are asked for, and not kept: memory does not grow with the file.
    "threads": 1,
    "enable_external_file_cache": False,
    "memory_limit": "1GB",
    "temp_directory": "",
}


class ReadError(Exception):
    """DuckDB's reason for not reading a file."""


class Database:
    def __init__(self) -> None:
        self._duckdb = require("duckdb", "tables")
        self._connection = self._duckdb.connect(config=_SETTINGS)

    def rows(self, query: str, path: Path, **parameters: Any) -> Iterator[pa.Table]:
        """The query's result in parts. `$path` is exactly this file, never a pattern or a URL."""
        parameters["path"] = glob.escape(str(path.absolute()))
        try:
            with self._connection.cursor() as cursor:
                for batch in cursor.sql(query, params=parameters).to_arrow_reader(CHUNK_ROWS):
                    yield pa.Table.from_batches([batch])
        except (self._duckdb.Error, pa.ArrowException, OSError) as error:
            raise ReadError(str(error).split("Possible ")[0].strip()) from error
