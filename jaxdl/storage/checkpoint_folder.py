"""A run's folder: which of its entries are checkpoints, who may write, and which are kept.

It may hold anything else besides, which is never touched. Nothing is renamed, since a bucket cannot
do that. Instead a checkpoint's folder holds a marker while it is being written or deleted, and does
not count meanwhile. So it appears and disappears in one step, and readers need no lock.
"""

import contextlib
import json
import math
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

import jax

from jaxdl._util import files, formats
from jaxdl._util.files import Place
from jaxdl._util.types import Array
from jaxdl._util.warning import warn
from jaxdl.parallel import processes
from jaxdl.storage import checkpoint_arrays, checkpoint_record
from jaxdl.storage.checkpoint_record import RECORD, SCORE, Record

T = TypeVar("T")

# Step 7 is saved in the folder "7", or if that exists in "7.jaxdl", "7.jaxdl2" and so on. Of
# several folders for one step, the last in this order counts.
_NAME = re.compile(r"(0|[1-9][0-9]*)(\.jaxdl([2-9]|[1-9][0-9]+)?)?")
_MARKER = ".jaxdl-unfinished"


class _Numbered(NamedTuple):
    step: int
    rank: int  # among the names of that step
    folder: Place


class CheckpointFolder:
    """Keeps the last `keep_last` checkpoints and the one with the highest score.

    With several processes all must call `claimed` and `write`, and the first acts for them.
    """

    def __init__(self, directory: str | os.PathLike[str], keep_last: int | None) -> None:
        self.directory = files.place(directory)
        self._keep_last = keep_last
        self._claimant: int | None = None  # the thread

    def steps(self) -> list[int]:
        return list(self._checkpoints())

    def _numbered(self) -> list[_Numbered]:
        matches = filter(None, map(_NAME.fullmatch, files.names_in(self.directory)))
        return sorted(
            _Numbered(int(m[1]), int(m[3] or bool(m[2])), self.directory / m[0]) for m in matches
        )

    def _checkpoints(self) -> dict[int, Place]:
        while True:
            numbered = self._numbered()
            found = {step: folder for step, _, folder in numbered if _is_checkpoint(folder)}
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
            except (formats.FormatError, OSError):
                if _is_checkpoint(found[chosen]):
                    raise
                continue  # a writer has dropped it, so there is a later one
            if step is None:
                _warn_of_damage([folder for other, folder in found.items() if other != chosen])
            return result

    def _refuse_other_programs(self, found: Mapping[int, Place]) -> None:
        """Raises if another program wrote a later checkpoint, which the user expects to resume."""
        for step, _, folder in self._numbered():
            if step > max(found, default=-1) and _is_of_another_program(folder):
                why = "another program wrote it with Orbax. Choose another folder"
                raise formats.foreign("checkpoint", folder, why)

    def best_step(self) -> int | None:
        while True:
            found = self._checkpoints()
            try:
                return _best({step: _score(folder) for step, folder in found.items()})
            except (formats.FormatError, OSError):
                if found == self._checkpoints():
                    raise

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes the folder, proves that it can be written, and keeps other writers out."""

        def claim() -> None:
            try:
                stack.enter_context(files.locked(self.directory, "checkpoints", timeout=0))
            except TimeoutError:
                raise self._another_run() from None
            self._remove_leftovers()
            trial = self.directory / ".jaxdl-trial"
            try:
                trial.write_bytes(b"\0")
            finally:
                trial.unlink(missing_ok=True)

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
        meta: Mapping[str, object],
        arrays: Mapping[str, Array],
        score: float | None,
        check: Callable[[int], None],
    ) -> None:
        """`check` gets the latest step, if there is one, at a time when nobody else can write."""
        listed = checkpoint_arrays.describe(arrays)
        record = {**meta, "step": step, "score": score, "arrays": listed}
        stamp = json.dumps(files.stamp()).encode()

        def check_latest() -> None:
            found = (each for each in reversed(self._numbered()) if _is_checkpoint(each.folder))
            if latest := next(found, None):
                check(latest.step)

        def prepare() -> tuple[str, bool]:
            check_latest()
            new = self._place_for(step)
            new.mkdir(parents=True, exist_ok=True)
            _mark(new, stamp)
            return new.name, isinstance(new, Path) and files.is_ordinary(new)

        def commit(new: Place) -> None:
            checkpoint_record.write_record(new, record)
            check_latest()  # again, for a run on a machine that the lock does not reach
            if _marker(new) != stamp:
                raise self._another_run()
            (new / _MARKER).unlink()
            files.sync(new)
            files.sync(self.directory)

        with (
            contextlib.nullcontext() if self._claimant == threading.get_ident() else self.claimed()
        ):
            try:
                name, is_ordinary = self._on_first_process(prepare)
                with self._noting():
                    checkpoint_arrays.write(self.directory / name, arrays, in_place=is_ordinary)
                self._on_first_process(lambda: commit(self.directory / name))
            except BaseException:
                if jax.process_index() == 0:
                    with contextlib.suppress(OSError):
                        self._remove_leftovers()
                raise
            self._on_first_process(lambda: self._drop_old(step))

    def _another_run(self) -> ValueError:
        return ValueError(
            f"Another run is writing its checkpoints to {self.directory}. Wait for it to end, or "
            "choose another folder."
        )

    def _place_for(self, step: int) -> Place:
        rank = 1 + max((each.rank for each in self._numbered() if each.step == step), default=-1)
        return self.directory / f"{step}{'.jaxdl' if rank else ''}{rank if rank > 1 else ''}"

    def _drop_old(self, saved: int) -> None:
        """An unreadable checkpoint may not be jaxdl's, so it is neither deleted nor counted."""
        try:
            records = []
            for step, _, folder in self._numbered():
                if (self._keep_last or step == saved) and _is_checkpoint(folder):
                    with contextlib.suppress(formats.FormatError, PermissionError):
                        records.append((step, Record.read(folder)))
            current = dict(records)  # without those that a later one of their step has replaced
            best = _best({step: record.score for step, record in current.items()})
            kept = {*list(current)[-(self._keep_last or 1) :], best}
            for step, record in records:
                if step not in kept or record is not current[step]:
                    _drop(record, step)
            if self._keep_last:
                self._remove_leftovers()
        except OSError as error:  # no reason to end a run that has been saved
            warn(f"The old checkpoints in {self.directory} could not be deleted: {error}.")

    def _remove_leftovers(self) -> None:
        """Of a writer that failed or was killed."""
        for *_, folder in self._numbered():
            with contextlib.suppress(OSError):
                marker = _marker(folder)
                if marker is not None and files.is_abandoned(marker) and not _has_links(folder):
                    _delete(folder)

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

    def _on_first_process(self, action: Callable[[], T]) -> T:
        """The others wait for its result, and fail if it does."""
        is_first = jax.process_index() == 0
        with self._noting():
            return processes.together(lambda: action() if is_first else cast(T, None))


def _mark(folder: Place, stamp: bytes) -> None:
    (folder / _MARKER).write_bytes(stamp)
    files.sync(folder)


def _marker(folder: Place) -> bytes | None:
    return (folder / _MARKER).read_bytes() if (folder / _MARKER).exists() else None


def _is_checkpoint(folder: Place) -> bool:
    """Whether it was written as one, though it may be damaged now."""
    # The marker is also absent before a writer begins and after one has deleted the folder, so
    # the files are looked for both before and after the marker.
    try:
        return _has_parts(folder) and not (folder / _MARKER).exists() and _has_parts(folder)
    except PermissionError:
        if isinstance(folder, Path):  # somebody else's
            return False
        raise


def _has_parts(folder: Place) -> bool:
    if (folder / "arrays/_METADATA").is_file():
        return True
    if not (folder / RECORD).is_file():
        return False
    with contextlib.suppress(FileNotFoundError), (folder / RECORD).open("rb") as record:
        return b'"jaxdl.checkpoint"' in record.read(100) or (folder / "arrays").is_dir()
    return False


def _is_of_another_program(folder: Place) -> bool:
    """Judged by Orbax's file names. The checks' order keeps one that is being deleted out."""
    with contextlib.suppress(PermissionError):
        if not (_is_checkpoint(folder) or (folder / _MARKER).exists()):
            return (folder / "default").is_dir() or (folder / "_CHECKPOINT_METADATA").is_file()
    return False


def _has_links(folder: Place) -> bool:
    return any((folder / part).is_symlink() for part in ("", "meta", RECORD, "arrays"))


def _score(folder: Place) -> float | None:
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


def _warn_of_damage(folders: list[Place]) -> None:
    for folder in folders:
        try:
            Record.read(folder).check_files()
        except (formats.FormatError, OSError) as error:
            if _is_checkpoint(folder):
                warn(f"The latest checkpoint was opened, but an older one is unsound. {error}")


def _drop(record: Record, step: int) -> None:
    """Unless it is somebody's copy of another step, or lies elsewhere."""
    if record.meta.get("step", step) == step and not _has_links(record.folder):
        try:
            _mark(record.folder, b"")  # with no stamp, so that anybody may finish the work
            _delete(record.folder)
        except OSError as error:
            warn(f"The old checkpoint {record.folder} could not be deleted: {error}.")


def _delete(folder: Place) -> None:
    """A marked checkpoint's own files, and the folders that this leaves empty."""
    try:
        names = Record.read(folder).own_files()
    except formats.FormatError:
        names = checkpoint_record.usual_files(folder)
    files.remove_drafts(folder, "trial")
    for name in (*names, RECORD):
        (folder / name).unlink(missing_ok=True)
    # A killed writer may have left folders that are on the way to no file.
    stores = [f"arrays/{name}" for name in files.names_in(folder / "arrays") if "ocdbt." in name]
    usual = [RECORD, SCORE, *(f"{store}/d/data" for store in ("arrays", *stores))]
    for name in checkpoint_record.folders_of([*names, *usual]):
        with contextlib.suppress(OSError):
            (folder / name).rmdir()
    (folder / _MARKER).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()
