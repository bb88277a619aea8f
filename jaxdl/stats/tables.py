"""The tables of a run's database, each row with a checksum. docs/statistics.md describes them."""

import contextlib
import errno
import json
import math
import sqlite3
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from jaxdl._util import formats
from jaxdl.stats.encoding import as_floats, info_from_json, report_from_json, reports_from_json
from jaxdl.stats.records import Report, RunInfo, StoredRun
from jaxdl.stats.settings import Stretch

FORMAT_VERSION = 2
LANDMARKS = ("first_measured", "first_non_finite", "last_measured")
_APPLICATION_ID = int.from_bytes(b"jxdl")
_SCHEMA = (
    "CREATE TABLE run (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "CREATE TABLE reports (step INTEGER PRIMARY KEY, loss REAL, report TEXT NOT NULL)",
    "CREATE TABLE evaluations (step INTEGER PRIMARY KEY, figures TEXT NOT NULL)",
    "CREATE INDEX losses ON reports (step, loss)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_CHECKSUMS = "CREATE TABLE checksums (part TEXT, key, crc, PRIMARY KEY (part, key)) WITHOUT ROWID"
# Each part's table, key and value. Losses are a part, since a chart reads them without the reports.
_PARTS = {
    "run": ("run", "key", "value"),
    "reports": ("reports", "step", "report"),
    "losses": ("reports", "step", "loss"),
    "evaluations": ("evaluations", "step", "figures"),
}
_LATEST_KEPT = 10
_MACHINE_ERRORS = {
    sqlite3.SQLITE_FULL: errno.ENOSPC,
    sqlite3.SQLITE_IOERR: errno.EIO,
    sqlite3.SQLITE_CANTOPEN: errno.EACCES,
    sqlite3.SQLITE_PERM: errno.EACCES,
    sqlite3.SQLITE_READONLY: errno.EACCES,
    sqlite3.SQLITE_BUSY: errno.EBUSY,
    sqlite3.SQLITE_LOCKED: errno.EBUSY,
    sqlite3.SQLITE_PROTOCOL: errno.EBUSY,
}

T = TypeVar("T")


@contextlib.contextmanager
def translated_errors(where: object) -> Iterator[None]:
    """SQLite's errors as an OSError if the machine is at fault, or else as a FormatError."""
    try:
        yield
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:  # a message may quote bad bytes
        if number := _MACHINE_ERRORS.get(getattr(error, "sqlite_errorcode", 0) & 0xFF):
            raise OSError(number, f"Cannot use the statistics in {where}: {error}") from error
        raise formats.FormatError(f"{where} cannot be read as a jaxdl run: {error}.") from error


def _crc(value: object) -> int:
    return zlib.crc32(str(value).encode())


def _select(part: str) -> str:
    table, key, value = _PARTS[part]
    return f"(SELECT {key} AS key, {value} AS value FROM {table})"


class Tables:
    """Reads and writes the tables of one connection. `where` names the run in messages."""

    def __init__(self, connection: sqlite3.Connection, where: object) -> None:
        self._connection, self._execute, self._where = connection, connection.execute, where

    def exist(self) -> bool:
        """False for an empty database. Raises for one that this release must not read or write."""
        tables, application, version = self._execute(
            "SELECT (SELECT count(*) FROM sqlite_master), * "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if (tables or application) and application != _APPLICATION_ID:
            raise formats.FormatError(
                f"{self._where} is another program's database. Choose another folder.", "foreign"
            )
        formats.check_version(version, FORMAT_VERSION, self._where)
        return bool(application)

    def _has_checksums(self) -> bool:
        """The first release wrote none."""
        query = "SELECT 1 FROM sqlite_master WHERE name = 'checksums'"
        return bool(self._execute(query).fetchone())

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        self._execute("BEGIN IMMEDIATE")
        with self._connection:
            yield

    @contextlib.contextmanager
    def _at_one_moment(self) -> Iterator[None]:
        """No writer comes between the reads within."""
        with contextlib.ExitStack() as stack:
            if not self._connection.in_transaction:
                self._execute("BEGIN")
                stack.enter_context(self._connection)
            yield

    def create(self) -> None:
        """Readies the connection for writing, and makes the tables that are not there yet."""
        self._connection.create_function("crc32", 1, _crc)
        with self.transaction():
            for statement in () if self.exist() else _SCHEMA:
                self._execute(statement)
            if not self._has_checksums():
                self._execute(_CHECKSUMS)
                for part in _PARTS:
                    self._store_checksums(part, "TRUE")

    def upgrade(self) -> None:
        """Later versions have only added keys and fields, so no row changes."""
        self._execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def put(self, table: str, *row: str | float) -> None:
        """Adds a row, or replaces the one with its key."""
        self._execute(f"REPLACE INTO {table} VALUES ({', '.join('?' * len(row))})", row)
        for part in _parts_of(table):
            self._store_checksums(part, "key = ?", row[0])

    def _store_checksums(self, part: str, condition: str, *arguments: str | float) -> None:
        # Of the values as they are stored: SQLite turns NaN into NULL, and -0.0 into 0.0.
        rows = f"SELECT '{part}', key, crc32(value) FROM {_select(part)} WHERE {condition}"
        self._execute(f"REPLACE INTO checksums {rows}", arguments)

    def delete(self, table: str, condition: str, bound: str | float) -> None:
        """The rows whose `key` meets the condition."""
        chosen = f"SELECT key FROM {_select(table)} WHERE {condition}"
        self._execute(f"DELETE FROM {table} WHERE {_PARTS[table][1]} IN ({chosen})", (bound,))
        for part in _parts_of(table):
            self._execute(f"DELETE FROM checksums WHERE part = ? AND {condition}", (part, bound))

    def _rows(self, part: str, clause: str, *arguments: str | float) -> list[tuple[Any, Any]]:
        """Keys and values. The same clause must find the same rows among the checksums."""
        with self._at_one_moment():
            rows = self._execute(f"SELECT * FROM {_select(part)} {clause}", arguments).fetchall()
            if self._has_checksums():
                own = f"(SELECT key, crc FROM checksums WHERE part = '{part}')"
                stored = self._execute(f"SELECT * FROM {own} {clause}", arguments).fetchall()
                if stored != [(key, _crc(value)) for key, value in rows]:
                    why = f"its {part!r} rows do not have the checksums that were stored"
                    raise formats.damaged("run", self._where, why)
        return rows

    def _decoded(self, decode: Callable[[str], T], text: str) -> T:
        with formats.decoding("run", self._where):
            return decode(text)

    def value(self, key: str) -> str | None:
        rows = self._rows("run", "WHERE key = ?", key)
        return rows[0][1] if rows else None

    def info(self) -> RunInfo:
        return self._decoded(info_from_json, self.value("info") or "{}")

    def stretches(self) -> list[Stretch]:
        """At least one. Files of version 1 do not tell where they were resumed."""
        text = self.value("stretches")
        return self._decoded(_stretches, text) if text else [Stretch(-1, {}, self.info().settings)]

    def status(self) -> str:
        return self.value("status") or "running"

    def is_used(self) -> bool:
        return bool(self.latest() or self.evaluations() or any(map(self.value, LANDMARKS)))

    def revision(self) -> str:
        """A text that changes whenever anything is written."""
        query = """SELECT (SELECT max(step) FROM reports), (SELECT sum(length(value)) FROM run),
                   (SELECT step || figures FROM evaluations ORDER BY step DESC LIMIT 1)"""
        return f"{self.value('writer')} {self.status()} {self._execute(query).fetchone()}"

    def landmark(self, key: str) -> Report | None:
        """The report of one of the `LANDMARKS`, if it has been reached."""
        text = self.value(key)
        return self._decoded(report_from_json, text) if text else None

    def last_measured(self) -> Report | None:
        """A run that has ended says which it is. Of any other it is the latest that is stored."""
        with self._at_one_moment():
            if self.status() != "running" and (last := self.landmark("last_measured")):
                return last
            known = filter(None, (self.latest(), *map(self.landmark, LANDMARKS)))
        return max(known, key=lambda report: report.step, default=None)

    def lead_up(self) -> list[Report]:
        """The unreported steps before the first NaN, or those of a run too short for a report."""
        return self._decoded(reports_from_json, self.value("lead_up") or "[]")

    def losses(self) -> list[tuple[int, float | None]]:
        """Each report's step and loss; None for NaN."""
        return self._rows("losses", "ORDER BY key")

    def latest(self, before: float = math.inf) -> Report | None:
        rows = self._rows("reports", "WHERE key < ? ORDER BY key DESC LIMIT 1", before)
        return self._decoded(report_from_json, rows[0][1]) if rows else None

    def reports(self, limit: int | None = None) -> list[Report]:
        """With a limit, the latest few and others evenly spaced."""
        with self._at_one_moment():
            texts = self._report_texts(limit)
        return [self._decoded(report_from_json, text) for text in texts]

    def _report_texts(self, limit: int | None) -> list[str]:
        steps = [step for step, _ in self.losses()]
        if limit is not None and len(steps) > limit:
            latest = min(_LATEST_KEPT, (limit + 1) // 2)
            spaced = np.linspace(0, len(steps) - latest - 1, limit - latest).round().astype(int)
            steps = [steps[n] for n in spaced] + steps[-latest:]
        return [self._report_text(step) for step in steps]

    def _report_text(self, step: int) -> str:
        rows = self._rows("reports", "WHERE key = ?", step)
        if not rows:
            raise formats.damaged("run", self._where, f"the report of step {step} is missing")
        return rows[0][1]

    def evaluation(self, step: int) -> dict[str, float]:
        rows = self._rows("evaluations", "WHERE key = ?", step)
        return self._decoded(_figures, rows[0][1]) if rows else {}

    def evaluations(self) -> list[dict[str, float]]:
        rows = self._rows("evaluations", "ORDER BY key")
        return [{**self._decoded(_figures, text), "step": step} for step, text in rows]

    def run(self, max_reports: int | None = None) -> StoredRun:
        with self._at_one_moment():
            info, status, evaluations = self.info(), self.status(), self.evaluations()
            landmarks = {key: self.landmark(key) for key in ("first_measured", "first_non_finite")}
            landmarks["last_measured"] = self.last_measured()
            texts = self._report_texts(max_reports)
        reports = [self._decoded(report_from_json, text) for text in texts]  # slow, so unlocked
        return StoredRun(
            info=info, status=status, reports=reports, evaluations=evaluations, **landmarks
        )


def _parts_of(table: str) -> list[str]:
    return [part for part, (own, *_) in _PARTS.items() if own == table]


def _stretches(text: str) -> list[Stretch]:
    return [Stretch(**fields) for fields in json.loads(text)]


def _figures(text: str) -> dict[str, float]:
    return as_floats(json.loads(text))
