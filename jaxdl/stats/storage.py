"""A run in SQLite, in a folder or in memory. docs/statistics.md describes the format."""

import contextlib
import itertools
import logging
import math
import os
import shutil
import sqlite3
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from jaxdl._util.files import local_path, locked
from jaxdl.stats import host
from jaxdl.stats.encoding import to_json
from jaxdl.stats.records import Report, RunInfo, StoredRun
from jaxdl.stats.settings import Stretch
from jaxdl.stats.tables import LANDMARKS, Tables, translated_errors

FILE_NAME = "stats.sqlite"
SET_ASIDE = "earlier-"  # and a number: the folders that hold the runs that were there before
# Reads and commits take turns. The writer is patient, since only its own thread waits.
_READER_WAITS_SECONDS, _WRITER_WAITS_SECONDS = 60, 600
_NO_ROOM_FOR_A_LOG = (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY_DIRECTORY)

_log = logging.getLogger(__name__)


class MemoryStorage:
    """Keeps one run in memory. It serves wherever a run's folder does.

    Give it to a `StatsListener` or a `Recorder`, and then to `read`, `read_run` or `diagnose`.
    """

    def __init__(self) -> None:
        self._connection = sqlite3.connect(":memory:", check_same_thread=False)
        self._lock = threading.RLock()
        with self.tables() as tables:
            tables.create()

    @contextlib.contextmanager
    def tables(self) -> Iterator[Tables]:
        """Not public: the run, to one thread at a time."""
        with self._lock:
            yield Tables(self._connection, "this MemoryStorage")

    def __del__(self) -> None:
        self._connection.close()


Location = str | os.PathLike[str] | MemoryStorage


def check_location(location: object) -> None:
    if not isinstance(location, str | os.PathLike | MemoryStorage):
        raise TypeError(
            f"A run is kept in a folder such as 'runs/a' or in a MemoryStorage(), got {location!r}."
        )
    if not isinstance(location, MemoryStorage):
        local_path(location)  # refuses a URL, also in a process that will not write


def _file_of(location: str | os.PathLike[str]) -> Path:
    path = local_path(location)
    return path if path.name == FILE_NAME else path / FILE_NAME


@contextlib.contextmanager
def reading(location: Location) -> Iterator[Tables]:
    """The run's tables. A file is locked only while one of their methods runs."""
    check_location(location)
    if isinstance(location, MemoryStorage):
        with location.tables() as tables:
            yield tables
        return
    file = _file_of(location)
    if not file.is_file():
        raise FileNotFoundError(
            f"{location} holds no {FILE_NAME}. Give the folder that a StatsListener or a Recorder "
            "was given."
        )
    with translated_errors(file), contextlib.closing(_open_for_reading(file)) as connection:
        tables = Tables(connection, file)
        if not tables.exist():
            raise FileNotFoundError(f"{location} holds no run yet.")
        yield tables


def _open_for_reading(file: Path) -> sqlite3.Connection:
    def connect(options: str) -> sqlite3.Connection:
        uri = f"{file.as_uri()}?{options}"
        return sqlite3.connect(uri, uri=True, timeout=_READER_WAITS_SECONDS)

    # A writer that was killed within a commit leaves a journal, which the reader must roll back.
    connection = connect("mode=rw" if Path(f"{file}-journal").exists() else "mode=ro")
    try:
        connection.execute("PRAGMA schema_version")
    except sqlite3.Error as error:
        connection.close()
        if error.sqlite_errorcode not in _NO_ROOM_FOR_A_LOG or Path(f"{file}-wal").exists():
            raise
        return connect("mode=ro&immutable=1")  # a finished run of the first release, archived
    return connection


def read(run: Location) -> list[Report]:
    """The reports in a folder or a `MemoryStorage`, in step order. The run may be under way."""
    with reading(run) as tables:
        return tables.reports()


def read_run(run: Location, *, max_reports: int | None = None) -> StoredRun:
    """The reports and all else that is stored.

    `max_reports` thins a long run to its latest reports and others that are evenly spaced.
    """
    if max_reports is not None and (not isinstance(max_reports, int) or max_reports < 1):
        raise ValueError(f"max_reports must be a positive int, got {max_reports!r}.")
    with reading(run) as tables:
        return tables.run(max_reports)


class _RunFile:
    """A run's file, opened for writing."""

    def __init__(self, file: Path) -> None:
        self._file, self._lock = file, threading.RLock()
        if file.parent.is_file():
            raise NotADirectoryError(f"{file.parent} is a file, but a run is kept in a folder.")
        with locked(file.parent, "stats"), translated_errors(file), contextlib.ExitStack() as undo:
            self._connection = sqlite3.connect(
                file, timeout=_WRITER_WAITS_SECONDS, check_same_thread=False
            )
            undo.callback(self.close)
            tables = Tables(self._connection, file)
            tables.exist()  # raises before anything of another program's is changed
            # The first release used a write-ahead log, whose shared memory NFS does not share.
            # A file that is open elsewhere cannot leave that mode, and stays in it.
            with contextlib.suppress(sqlite3.OperationalError):
                self._connection.execute("PRAGMA journal_mode = DELETE")
            self._connection.execute("PRAGMA synchronous = NORMAL")
            tables.create()
            undo.pop_all()

    @contextlib.contextmanager
    def tables(self) -> Iterator[Tables]:
        with self._lock, translated_errors(self._file):
            yield Tables(self._connection, self._file)

    def set_aside(self) -> None:
        """Copies the run to a new folder within its own."""
        folders = (self._file.parent / f"{SET_ASIDE}{n}" for n in itertools.count(1))
        folder = next(folder for folder in folders if not os.path.lexists(folder))
        folder.mkdir()
        with contextlib.ExitStack() as undo:
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
            with contextlib.closing(sqlite3.connect(folder / FILE_NAME)) as copy:
                self._connection.backup(copy)
            undo.pop_all()
        _log.warning("%s held another run, which is now in %s.", self._file.parent, folder)

    def close(self) -> None:
        self._connection.close()


class RunDatabase:
    """Writes one run. Each call is a transaction, so a kill loses at most the one under way."""

    def __init__(self, location: Location) -> None:
        check_location(location)
        self._token = uuid.uuid4().hex
        self._file = None if isinstance(location, MemoryStorage) else _file_of(location)
        self._place = (
            location if isinstance(location, MemoryStorage) else _RunFile(_file_of(location))
        )
        self.tables = self._place.tables

    def begin(
        self, info: RunInfo, after_step: int | None, stretches: Sequence[Stretch] = ()
    ) -> None:
        """Goes on after a step, dropping what came later, or with None begins another run."""
        alone = locked(self._file.parent, "stats") if self._file else contextlib.nullcontext()
        with alone, self.tables() as tables:
            if isinstance(self._place, _RunFile):
                with tables.transaction():  # from here on, a run that is still going adds nothing
                    tables.put("run", "writer", self._token)
            if after_step is None and tables.is_used():
                if isinstance(self._place, MemoryStorage):
                    raise ValueError(
                        "This MemoryStorage holds another run's reports; make a new one."
                    )
                self._place.set_aside()
            last_kept = -math.inf if after_step is None else after_step
            with tables.transaction():
                for table in ("reports", "evaluations"):
                    tables.delete(table, "key > ?", last_kept)
                for key in LANDMARKS:
                    if (report := tables.landmark(key)) and report.step > last_kept:
                        tables.delete("run", "key = ?", key)
                if any(report.step > last_kept for report in tables.lead_up()):
                    tables.delete("run", "key = ?", "lead_up")
                for key in ("stop_reason", "stretches"):
                    tables.delete("run", "key = ?", key)
                if stretches:
                    tables.put("run", "stretches", to_json(stretches))
                tables.upgrade()
                tables.put("run", "writer", self._token)
                tables.put("run", "process", host.this_process())
                tables.put("run", "status", "running")
                tables.put("run", "info", to_json(info))

    def add_report(self, report: Report) -> None:
        self._write("reports", report.step, report.loss, to_json(report))

    def add_evaluation(self, step: int, figures: Mapping[str, float]) -> None:
        """Adds to the figures that the step has."""
        with self.tables() as tables:
            merged = {**tables.evaluation(step), **figures}
            self._write("evaluations", step, to_json(merged))

    def set(self, key: str, value: object) -> None:
        self._write("run", key, value if isinstance(value, str) else to_json(value))

    def _write(self, table: str, *row: str | float) -> None:
        with self.tables() as tables, tables.transaction():
            if tables.value("writer") != self._token:
                raise RuntimeError(
                    f"Another run has begun to write to {self._file or 'this MemoryStorage'}. "
                    "Give each run a place of its own."
                )
            tables.put(table, *row)

    def close(self) -> None:
        if isinstance(self._place, _RunFile):
            self._place.close()
