"""A run's folder: which of its entries are checkpoints, who may write, and which are kept.

It may hold anything else besides, which is never touched. A checkpoint appears by one rename and
disappears by one, so readers need no lock.
"""

import contextlib
import json
import math
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax

from jaxdl._util import files, formats
from jaxdl._util.warning import warn
from jaxdl.parallel import processes
from jaxdl.storage import checkpoint_arrays
from jaxdl.storage.checkpoint_arrays import Array
from jaxdl.storage.checkpoint_record import RECORD, SCORE, Record, write_record

T = TypeVar("T")

_ASIDE = ".jaxdl"  # ends a checkpoint's name where something else has its plain number
_STEP = re.compile(rf"(0|[1-9][0-9]*)(?:{re.escape(_ASIDE)})?")
_DRAFT = ".jaxdl-checkpoint.tmp"
_DROPPED = ".jaxdl-dropped"  # the record of a checkpoint whose files are being deleted


class CheckpointFolder:
    """Keeps the last `keep_last` checkpoints and the one with the highest score.

    With several processes all must call `claimed` and `write`, and the first acts for them.
    """

    def __init__(self, directory: str | os.PathLike[str], keep_last: int | None) -> None:
        self.directory = files.local_path(directory)
        self._keep_last = keep_last
        self._claimant: int | None = None  # the thread

    def steps(self) -> list[int]:
        return list(self._checkpoints())

    def _numbered(self) -> list[tuple[int, Path]]:
        names = os.listdir(self.directory) if self.directory.exists() else []
        matches = filter(None, map(_STEP.fullmatch, names))
        return sorted((int(match[1]), self.directory / match[0]) for match in matches)

    def _checkpoints(self) -> dict[int, Path]:
        while True:
            numbered = self._numbered()
            found = {step: folder for step, folder in numbered if _is_checkpoint(folder)}
            if numbered == self._numbered():  # or a writer has replaced one meanwhile
                return found

    def read(self, step: int | None, use: Callable[[Record], T]) -> T | None:
        """`use(record)` for that step or the latest, or None if there is no latest."""
        while True:
            found = self._checkpoints()
            if step is None:
                self._refuse_other_programs(found)
                if not found:
                    return None
            elif step not in found:
                raise ValueError(f"There is no checkpoint of step {step}; there are: {[*found]}.")
            chosen = max(found) if step is None else step
            try:
                record = Record.read(found[chosen])
                record.check_files("arrays/")
                result = use(record)
            except formats.FormatError:
                if _is_checkpoint(found[chosen]):
                    raise
                continue  # a writer has dropped it, so there is a later one
            if step is None:
                _warn_of_damage([folder for other, folder in found.items() if other != chosen])
            return result

    def _refuse_other_programs(self, found: Mapping[int, Path]) -> None:
        """Whoever points at another program's checkpoints means to go on from the latest."""
        for step, folder in self._numbered():
            if step > max(found, default=-1) and _is_of_another_program(folder):
                why = "another program wrote it with Orbax. Choose another folder"
                raise formats.foreign("checkpoint", folder, why)

    def best_step(self) -> int | None:
        while True:
            found = self._checkpoints()
            try:
                return _best({step: _score(folder) for step, folder in found.items()})
            except formats.FormatError:
                if found == self._checkpoints():
                    raise

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes the folder, proves that it can be written, and keeps other writers out."""

        def claim() -> None:
            try:
                stack.enter_context(files.locked(self.directory, "checkpoints", timeout=0))
            except TimeoutError:
                raise ValueError(
                    f"Another run is writing its checkpoints to {self.directory}. Wait for it to "
                    "end, or choose another folder."
                ) from None
            self._remove_leftovers()
            with tempfile.TemporaryFile(dir=self.directory, buffering=0) as trial:
                trial.write(b"\0")

        with contextlib.ExitStack() as stack:
            self._on_first_process(claim)
            self._claimant = threading.get_ident()
            try:
                yield
            finally:
                self._claimant = None

    def write(
        self,
        step: int,
        meta: Mapping[str, Any],
        arrays: Mapping[str, Array],
        score: float | None,
        check: Callable[[int], None],
    ) -> None:
        """`check` gets the latest step, if there is one, at a time when nobody else can write."""
        draft = self.directory / _DRAFT / "step"
        listed = checkpoint_arrays.describe(arrays)
        record = {**meta, "step": step, "score": score, "arrays": listed}

        def prepare() -> None:
            if steps := self.steps():
                check(steps[-1])
            self._place_for(step)
            draft.parent.mkdir()

        def commit() -> None:
            write_record(draft, record)
            replaced = self._checkpoints().get(step)  # if `check` allows that
            draft.rename(self._place_for(step))
            if replaced is not None:
                old = Record.read(replaced)
                (replaced / RECORD).rename(replaced / _DROPPED)
                _delete(old)
            self._drop_old()

        with (
            contextlib.nullcontext() if self._claimant == threading.get_ident() else self.claimed()
        ):
            try:
                self._on_first_process(prepare)
                with self._noting():
                    checkpoint_arrays.write(draft, arrays, {"score": score})
                self._on_first_process(commit)
            finally:
                if jax.process_index() == 0:
                    shutil.rmtree(draft.parent, ignore_errors=True)

    def _place_for(self, step: int) -> Path:
        for name in (str(step), f"{step}{_ASIDE}"):
            if not os.path.lexists(self.directory / name):
                return self.directory / name
        raise FileExistsError(f"{self.directory / name} is in the way. Move it elsewhere.")

    def _drop_old(self) -> None:
        """What cannot be read cannot be shown to be ours, so it stays, and does not count."""
        if self._keep_last is None:
            return
        records = {}
        for step, folder in self._checkpoints().items():
            with contextlib.suppress(formats.FormatError, OSError):
                records[step] = Record.read(folder)
        best = _best({step: record.score for step, record in records.items()})
        for step, record in list(records.items())[: -self._keep_last]:
            folder = record.folder
            copied = record.meta.get("step", step) != step
            if step == best or copied or _has_links(folder):
                continue
            try:
                (folder / RECORD).rename(folder / _DROPPED)
                _delete(record)
            except OSError as error:  # no reason to end a run that has been saved
                warn(f"The old checkpoint {folder} could not be deleted: {error}.")

    def _remove_leftovers(self) -> None:
        """Of a writer that was killed."""
        shutil.rmtree(self.directory / _DRAFT, ignore_errors=True)
        for _, folder in self._numbered():
            if os.path.isfile(folder / _DROPPED) and not folder.is_symlink():
                with contextlib.suppress(formats.FormatError, OSError):
                    _delete(Record.read(folder, _DROPPED))

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            error.add_note(
                f"No checkpoint can be written to {self.directory}; those there are unharmed. "
                "Make room or grant access, or choose another folder."
            )
            raise

    def _on_first_process(self, action: Callable[[], None]) -> None:
        """The others wait for it, and fail if it does."""
        failure: OSError | ValueError | None = None
        try:
            with self._noting():
                if jax.process_index() == 0:
                    action()
        except (OSError, ValueError) as error:
            failure = error
        if jax.process_count() > 1:
            told = json.dumps(failure and [isinstance(failure, OSError), str(failure)])
            if (first := json.loads(processes.gather_text(told)[0])) and failure is None:
                failure = (OSError if first[0] else ValueError)(first[1])
        if failure is not None:
            raise failure


def _is_checkpoint(folder: Path) -> bool:
    """Whether it was written as one, though it may be damaged now."""
    if os.path.isfile(folder / RECORD):
        if os.path.isdir(folder / "arrays"):
            return True
        with contextlib.suppress(OSError), open(folder / RECORD, "rb") as record:
            return b'"jaxdl.checkpoint"' in record.read(100)
    return not os.path.exists(folder / _DROPPED) and os.path.isfile(folder / "arrays/_METADATA")


def _is_of_another_program(folder: Path) -> bool:
    """By the names that Orbax gives. In this order the tests hold while a writer deletes ours."""
    if _is_checkpoint(folder) or os.path.exists(folder / _DROPPED):
        return False
    return os.path.isdir(folder / "default") or os.path.isfile(folder / "_CHECKPOINT_METADATA")


def _has_links(folder: Path) -> bool:
    return any((folder / part).is_symlink() for part in ("", "meta", RECORD, "arrays"))


def _score(folder: Path) -> float | None:
    """From its copy, if the record is damaged."""
    try:
        return Record.read(folder).score
    except formats.FormatError:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            score = json.loads((folder / SCORE).read_bytes())["score"]
            # Version 1 gave the lowest float to a checkpoint without a score.
            return None if score is None or score <= math.nextafter(-math.inf, 0) else score
        raise


def _best(scores: Mapping[int, float | None]) -> int | None:
    ranked = {step: score for step, score in scores.items() if score is not None}
    return max(ranked, key=ranked.__getitem__, default=None)


def _warn_of_damage(folders: list[Path]) -> None:
    for folder in folders:
        try:
            Record.read(folder).check_files()
        except (formats.FormatError, OSError) as error:
            if _is_checkpoint(folder):
                warn(f"The latest checkpoint was opened, but an older one is unsound. {error}")


def _delete(record: Record) -> None:
    """Its own files, and the folders that this leaves empty. Its record goes last."""
    names = record.own_files()
    for name in names:
        (record.folder / name).unlink()
    parents = {parent for name in (*names, RECORD) for parent in Path(name).parents}
    # A killed writer may have emptied these, and then they are no longer among the parents.
    parents |= {parent for name in record.meta.get("files", ()) for parent in Path(name).parents}
    for parent in sorted(parents, reverse=True):
        if parent == Path():
            (record.folder / _DROPPED).unlink()
        with contextlib.suppress(OSError):
            (record.folder / parent).rmdir()
