"""A run in SQLite, in a folder or in memory. docs/statistics.md describes the format."""

import contextlib
import itertools
import json
import logging
import math
import os
import sqlite3
import threading
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxdl._util.files import local_path
from jaxdl._util.formats import FormatError, check_version
from jaxdl.stats.encoding import as_floats, report_from_json, to_json
from jaxdl.stats.records import Report, RunInfo, StoredRun

FILE_NAME = "stats.sqlite"
FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"jxdl")
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS run (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS reports (step INTEGER PRIMARY KEY, loss REAL, report TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS evaluations (step INTEGER PRIMARY KEY, figures TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS losses ON reports (step, loss);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
SET_ASIDE = "earlier-"  # and a number: the folders that hold the runs that were there before
_LATEST_KEPT = 10
LANDMARKS = ("first_measured", "first_non_finite")

_log = logging.getLogger(__name__)


class MemoryStorage:
    """Keeps one run in memory. It serves wherever a run's folder does."""

    def __init__(self) -> None:
        self._connection = sqlite3.connect(":memory:", check_same_thread=False)
        self._connection.executescript(_SCHEMA)
        self._lock = threading.RLock()

    def __del__(self) -> None:
        self._connection.close()


Location = str | os.PathLike[str] | MemoryStorage


def check_location(location: Any) -> None:
    if not isinstance(location, str | os.PathLike | MemoryStorage):
        raise TypeError(
            f"A run is kept in a folder such as 'runs/a' or in a MemoryStorage(), got {location!r}."
        )
    if not isinstance(location, MemoryStorage):
        local_path(location)  # refuses a URL, also in a process that will not write


def _file_of(location: str | os.PathLike[str]) -> Path:
    path = local_path(location)
    return path if path.name == FILE_NAME else path / FILE_NAME


class Tables:
    """Reads the tables of one connection."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._execute = connection.execute

    def value(self, key: str) -> str | None:
        row = self._execute("SELECT value FROM run WHERE key = ?", (key,)).fetchone()
        return row and row[0]

    def info(self) -> RunInfo:
        return RunInfo(**json.loads(self.value("info") or "{}"))

    def status(self) -> str:
        return self.value("status") or "running"

    def revision(self) -> str:
        """A text that changes whenever anything is written."""
        query = """SELECT (SELECT max(step) FROM reports), (SELECT sum(length(value)) FROM run),
                   (SELECT step || figures FROM evaluations ORDER BY step DESC LIMIT 1)"""
        return f"{self.value('writer')} {self.status()} {self._execute(query).fetchone()}"

    def landmark(self, key: str) -> Report | None:
        """The report of one of the `LANDMARKS`, if it has been reached."""
        text = self.value(key)
        return report_from_json(text) if text else None

    def losses(self) -> list[tuple[int, float | None]]:
        """Each report's step and loss; None for NaN."""
        return self._execute("SELECT step, loss FROM reports ORDER BY step").fetchall()

    def latest(self, before: float = math.inf) -> Report | None:
        query = "SELECT report FROM reports WHERE step < ? ORDER BY step DESC LIMIT 1"
        row = self._execute(query, (before,)).fetchone()
        return row and report_from_json(row[0])

    def reports(self, limit: int | None = None) -> list[Report]:
        """With a limit, the latest few and others evenly spaced."""
        steps = [step for step, _ in self.losses()]
        if limit is not None and len(steps) > limit:
            latest = min(_LATEST_KEPT, (limit + 1) // 2)
            spaced = np.linspace(0, len(steps) - latest - 1, limit - latest).round().astype(int)
            steps = [steps[n] for n in spaced] + steps[-latest:]
        query = "SELECT report FROM reports WHERE step = ?"
        return [report_from_json(self._execute(query, (step,)).fetchone()[0]) for step in steps]

    def evaluation(self, step: int) -> dict[str, float]:
        row = self._execute("SELECT figures FROM evaluations WHERE step = ?", (step,)).fetchone()
        return as_floats(json.loads(row[0])) if row else {}

    def evaluations(self) -> list[dict[str, float]]:
        rows = self._execute("SELECT step, figures FROM evaluations ORDER BY step")
        return [{**as_floats(json.loads(figures)), "step": step} for step, figures in rows]

    def run(self, max_reports: int | None = None) -> StoredRun:
        return StoredRun(
            info=self.info(),
            status=self.status(),
            reports=self.reports(max_reports),
            evaluations=self.evaluations(),
            **{key: self.landmark(key) for key in LANDMARKS},
        )


@contextlib.contextmanager
def reading(location: Location) -> Iterator[Tables]:
    """The run as it stands at one moment. It changes nothing, and holds up no writer of a file."""
    check_location(location)
    if isinstance(location, MemoryStorage):
        with location._lock:
            yield Tables(location._connection)
        return
    file = _file_of(location)
    if not file.is_file():
        raise FileNotFoundError(
            f"{location} holds no {FILE_NAME}. Give the folder that a StatsListener or a Recorder "
            "was given."
        )
    # Where SQLite cannot make its index of the write-ahead log, it must be told that none is due.
    archived = not os.access(file.parent, os.W_OK) and not Path(f"{file}-wal").exists()
    uri = f"{file.as_uri()}?mode=ro&immutable={archived:d}"
    with contextlib.closing(sqlite3.connect(uri, uri=True)) as connection:
        connection.execute("BEGIN")
        if not _has_tables(connection, file):
            raise FileNotFoundError(f"{location} holds no run yet.")
        yield Tables(connection)


def _has_tables(connection: sqlite3.Connection, file: Path) -> bool:
    """False for an empty database. Raises for one that this release must not read or write."""
    try:
        tables, application, version = connection.execute(
            "SELECT (SELECT count(*) FROM sqlite_master), * "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
    except sqlite3.DatabaseError as error:
        raise FormatError(f"{file} cannot be read as a jaxdl run: {error}.") from error
    if tables and application != _APPLICATION_ID:
        raise FormatError(
            f"{file} is another program's database. Choose another folder.", "foreign"
        )
    check_version(version, FORMAT_VERSION, file)
    return bool(tables)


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


class RunDatabase:
    """Writes one run. Each call is a transaction, so a kill loses at most the one under way."""

    def __init__(self, location: Location) -> None:
        check_location(location)
        self._token = uuid.uuid4().hex
        self._file = None
        if isinstance(location, MemoryStorage):
            self._memory = location  # keeps the connection open
            self._connection, self._lock = location._connection, location._lock
        else:
            self._file = _file_of(location)
            self._connection, self._lock = _open_for_writing(self._file), threading.RLock()

    @contextlib.contextmanager
    def tables(self) -> Iterator[Tables]:
        with self._lock:
            yield Tables(self._connection)

    def begin(self, info: RunInfo, after_step: int | None) -> None:
        """Goes on after a step, dropping what came later, or with None begins another run."""
        with self.tables() as tables:
            is_used = tables.latest() or tables.evaluations() or tables.value("first_non_finite")
            if after_step is None and is_used:
                self._set_aside()
            last_kept = -math.inf if after_step is None else after_step
            with self._connection:
                self._connection.execute("DELETE FROM reports WHERE step > ?", (last_kept,))
                self._connection.execute("DELETE FROM evaluations WHERE step > ?", (last_kept,))
                for key in LANDMARKS:
                    if (report := tables.landmark(key)) and report.step > last_kept:
                        self._connection.execute("DELETE FROM run WHERE key = ?", (key,))
                self._connection.executemany(
                    "REPLACE INTO run VALUES (?, ?)",
                    [("writer", self._token), ("status", "running"), ("info", to_json(info))],
                )

    def _set_aside(self) -> None:
        if self._file is None:
            raise ValueError("This MemoryStorage holds another run's reports; make a new one.")
        folders = (self._file.parent / f"{SET_ASIDE}{n}" for n in itertools.count(1))
        folder = next(folder for folder in folders if not folder.exists())
        with contextlib.closing(_open_for_writing(folder / FILE_NAME)) as copy:
            self._connection.backup(copy)
        _log.warning("%s held another run, which is now in %s.", self._file.parent, folder)

    def add_report(self, report: Report) -> None:
        self._write("reports VALUES (?, ?, ?)", report.step, report.loss, to_json(report))

    def add_evaluation(self, step: int, figures: Mapping[str, float]) -> None:
        """Adds to the figures that the step has."""
        with self.tables() as tables:
            merged = {**tables.evaluation(step), **figures}
            self._write("evaluations VALUES (?, ?)", step, to_json(merged))

    def set(self, key: str, value: Any) -> None:
        self._write("run VALUES (?, ?)", key, value if isinstance(value, str) else to_json(value))

    def _write(self, target: str, *values: Any) -> None:
        with self.tables() as tables, self._connection:
            self._connection.execute(f"REPLACE INTO {target}", values)
            if tables.value("writer") != self._token:
                raise RuntimeError(
                    f"Another run has begun to write to {self._file or 'this MemoryStorage'}. "
                    "Give each run a place of its own."
                )

    def close(self) -> None:
        if self._file is not None:
            self._connection.close()


def _open_for_writing(file: Path) -> sqlite3.Connection:
    if file.parent.is_file():
        raise NotADirectoryError(f"{file.parent} is a file, but a run is kept in a folder.")
    file.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as on_error:
        connection = sqlite3.connect(file, check_same_thread=False)
        on_error.callback(connection.close)
        is_new = not _has_tables(connection, file)
        # With a write-ahead log no reader blocks the writer, and a commit needs no fsync.
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        if is_new:
            connection.executescript(_SCHEMA)
        on_error.pop_all()
    return connection
