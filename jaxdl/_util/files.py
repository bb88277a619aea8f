"""The places on disk that a user names, and how several writers share them."""

import contextlib
import glob
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

_DRAFT = ".jaxdl-draft"


def local_path(path: str | os.PathLike[str]) -> Path:
    """Absolute, with `~` expanded. A URL is refused: it would become a local folder named "gs:"."""
    if "://" in os.fspath(path):
        raise ValueError(
            f"{os.fspath(path)!r} is a URL, and only local files are used. Mount that storage, and "
            "give the path there."
        )
    return Path(path).expanduser().absolute()


def lock_file(folder: Path, kind: str) -> Path:
    """Each kind has its own, since a model, checkpoints and statistics may share a folder."""
    return folder / f".jaxdl-{kind}.lock"


@contextlib.contextmanager
def locked(folder: Path, kind: str, *, timeout: float = -1) -> Iterator[None]:
    """Keeps other threads and processes from writing that kind of data to `folder`, which it makes.

    The system releases the lock of a process that is killed. After `timeout` seconds of waiting,
    if that is not negative, it raises TimeoutError.
    """
    import filelock  # here, since it imports asyncio

    folder.mkdir(parents=True, exist_ok=True)
    file = lock_file(folder, kind)
    with filelock.FileLock(file, timeout=timeout, thread_local=False):
        try:
            yield
        finally:
            # While it is still held: filelock makes a waiter that locks a deleted file start again.
            with contextlib.suppress(OSError):
                os.unlink(file)


def write_atomically(file: Path, text: str) -> None:
    """At every moment, and after a power cut, `file` is as it was or holds all of `text`."""
    draft = file.with_name(f".{file.name}.{secrets.token_hex(6)}{_DRAFT}")
    try:
        draft.write_text(text, encoding="utf-8")
        sync(draft)
        draft.replace(file)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


def remove_drafts(folder: Path, names: str) -> None:
    """What killed calls of `write_atomically` left of files that match a glob. Hold their lock."""
    for draft in glob.glob(f".{names}.*{_DRAFT}", root_dir=folder):
        (folder / draft).unlink()


def sync(file: Path) -> None:
    """Forces its contents to disk."""
    with file.open("rb+") as handle:
        os.fsync(handle.fileno())
