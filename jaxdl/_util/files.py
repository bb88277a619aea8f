"""The places that a user names, on disk or in a bucket, and how several writers share them."""

import contextlib
import errno
import fnmatch
import hashlib
import json
import os
import re
import secrets
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxdl._util.buckets import BucketPath

Place = Path | BucketPath

_DRAFT = ".jaxdl-draft"
# What mounted buckets and some cluster file systems answer to a lock, an fsync or a rename.
_UNSUPPORTED = {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK, errno.EINVAL}
_ABANDONED_SECONDS = 3600


def local_path(path: str | os.PathLike[str]) -> Path:
    """Absolute, with `~` expanded. A URL is refused: it would become a local folder named "gs:"."""
    text = os.fspath(path)
    if "://" in text:
        raise ValueError(
            f"{text!r} is a URL, and only models, checkpoints and vectorizers may have one. Give a "
            "path on a local or a network disk."
        )
    if re.match(r"[a-z][a-z0-9]+:/", text):
        raise ValueError(
            f"{text!r} is a URL that has lost a slash, as pathlib.Path makes it do. Give it as "
            f"text, {text.replace(':/', '://', 1)!r}, or as an etils.epath.Path."
        )
    return Path(path).expanduser().absolute()


def place(path: str | os.PathLike[str]) -> Place:
    """As `local_path`, but a URL that `etils.epath` knows is taken."""
    if "://" not in os.fspath(path):
        return local_path(path)
    from etils import epath

    try:
        return BucketPath(path if isinstance(path, epath.Path) else epath.Path(os.fspath(path)))
    except KeyError:
        raise ValueError(
            f"{os.fspath(path)!r} is a URL of a kind that etils.epath does not know, as it does "
            "gs:// and s3://. Mount that storage, and give the path there."
        ) from None


def pathlike(path: Place) -> os.PathLike[str]:
    """What `place` would make it from."""
    return path if isinstance(path, Path) else path.path


def names_in(folder: Place) -> list[str]:
    """There are none in a folder that does not exist."""
    try:
        return sorted(entry.name for entry in folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def files_in(folder: Place) -> list[str]:
    """At any depth, and relative to it. Links are neither listed nor followed."""
    found = []
    for name in names_in(folder):
        if not (entry := folder / name).is_symlink():
            found += [f"{name}/{rest}" for rest in files_in(entry)] if entry.is_dir() else [name]
    return found


def size(file: Place) -> int:
    return file.stat().st_size if isinstance(file, Path) else file.size()


def copy(names: Iterable[str], source: Place, target: Place) -> None:
    """Those files of one folder into another."""
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        with (source / name).open("rb") as old, (target / name).open("wb") as new:
            shutil.copyfileobj(old, new, 16 << 20)


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A folder on this machine's own disk, for libraries that cannot use a bucket."""
    with tempfile.TemporaryDirectory(prefix="jaxdl-", ignore_cleanup_errors=True) as name:
        yield Path(name)


def is_ordinary(folder: Path) -> bool:
    """Whether files there can be locked, synced and renamed. It tries, with a draft."""
    first, second = (_draft_of(folder / "trial") for _ in range(2))
    try:
        with first.open("wb") as file:
            os.fsync(file.fileno())
        if not _can_lock(first):
            return False
        first.replace(second)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return False
    finally:
        first.unlink(missing_ok=True)
        second.unlink(missing_ok=True)
    return True


def lock_file(folder: Place, kind: str) -> Place:
    """Each kind has its own, since a model, checkpoints and statistics may share a folder."""
    return folder / f".jaxdl-{kind}.lock"


@contextlib.contextmanager
def locked(folder: Place, kind: str, *, timeout: float = -1) -> Iterator[None]:
    """Keeps other threads and processes from writing that kind of data to `folder`, which it makes.

    The system releases the lock of a process that is killed. After `timeout` seconds of waiting,
    if that is not negative, it raises TimeoutError. Where the folder has no locks, only the
    writers on this machine are kept out; see `stamp` for the others.
    """
    import filelock  # here, since it imports asyncio

    folder.mkdir(parents=True, exist_ok=True)
    file = lock_file(folder, kind)
    if not isinstance(file, Path) or not _can_lock(file):
        if isinstance(file, Path):
            file.unlink(missing_ok=True)
            file = file.resolve()
        # Each user has their own, since one could not open or delete another's.
        name = hashlib.sha256(os.fsencode(f"{os.path.expanduser('~')} {file}")).hexdigest()[:32]
        file = Path(tempfile.gettempdir(), f"jaxdl-{name}.lock")
    with filelock.FileLock(file, timeout=timeout, thread_local=False):
        try:
            yield
        finally:
            # While it is still held: filelock makes a waiter that locks a deleted file start again.
            with contextlib.suppress(OSError):
                os.unlink(file)


def _can_lock(file: Path) -> bool:
    """Where it cannot, filelock would fail, or use a lock that outlives a killed process."""
    if sys.platform == "win32":
        return True
    import fcntl

    try:
        with open(os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "rb") as handle:
            fcntl.flock(handle, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in _UNSUPPORTED
    return True


def stamp() -> dict[str, str | float]:
    """Who began a piece of work and when, to be stored as JSON beside it until it is finished."""
    return {"host": socket.gethostname(), "began": time.time()}


def is_abandoned(text: bytes) -> bool:
    """Whether the writer that left this `stamp` is gone. Call it with the folder locked.

    Holding the lock proves it for this machine. A writer on another machine gets an hour.
    """
    try:
        stamped = json.loads(text)
        is_old = time.time() - stamped["began"] > _ABANDONED_SECONDS
        return is_old or stamped["host"] == socket.gethostname()
    except (ValueError, LookupError, TypeError, RecursionError):
        return True


def write_atomically(file: Place, text: str | bytes) -> None:
    """At every moment, and after a power cut, `file` is as it was or holds all of `text`."""
    data = text.encode() if isinstance(text, str) else text
    if isinstance(file, Path):
        draft = _draft_of(file)
        try:
            draft.write_bytes(data)
            sync(draft)
            draft.replace(file)
        except BaseException as error:
            with contextlib.suppress(OSError):
                os.unlink(draft)
            if getattr(error, "errno", None) not in _UNSUPPORTED:
                raise
        else:
            return sync(file.parent)
    # A bucket, mounted or not, shows an object once it is closed, which a failed write may be too.
    old = file.read_bytes() if file.is_file() else None
    try:
        file.write_bytes(data)
    except BaseException:
        with contextlib.suppress(OSError):
            file.unlink(missing_ok=True) if old is None else file.write_bytes(old)
        raise


def _draft_of(file: Path) -> Path:
    return file.with_name(f".{file.name}.{secrets.token_hex(6)}{_DRAFT}")


def remove_drafts(folder: Place, names: str) -> None:
    """Deletes what a killed `write_atomically` left for the glob `names`. Hold the lock."""
    for draft in fnmatch.filter(names_in(folder), f".{names}.*{_DRAFT}"):
        (folder / draft).unlink(missing_ok=True)


def sync(path: Place) -> None:
    """Forces a file's contents or a folder's entries to disk, where the system can be asked to."""
    is_windows = sys.platform == "win32"
    if not isinstance(path, Path) or (is_windows and path.is_dir()):
        return
    descriptor = os.open(path, os.O_RDWR if is_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)
