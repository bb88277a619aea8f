"""Stand-ins for a bucket and for a mounted one. Neither opens a connection."""

import contextlib
import dataclasses
import errno
import fcntl
import io
import os
import types
import uuid
from pathlib import Path
from urllib.parse import quote, unquote

from etils import epath

SCHEME = "stand-in://"


def bucket(disk):
    """The URL of a folder in a bucket whose objects are the files in `disk`."""
    disk.mkdir(exist_ok=True)
    return f"{SCHEME}{quote(str(disk), safe='')}/run"


@epath.register_path_cls(SCHEME)
@dataclasses.dataclass(frozen=True)
class ObjectPath:
    """Names are flat, an object appears when it is closed, and nothing is renamed or locked."""

    url: str

    def __fspath__(self):
        return self.url

    __str__ = __fspath__

    def joinpath(self, *names):
        return ObjectPath("/".join([self.url, *names]))

    __truediv__ = joinpath

    name = property(lambda self: self.url.rpartition("/")[2])
    parent = property(lambda self: ObjectPath(self.url.rpartition("/")[0]))

    @property
    def _file(self):
        disk, _, key = self.url.removeprefix(SCHEME).partition("/")
        return Path(unquote(disk), quote(key, safe=""))

    def _children(self):
        prefix = f"{unquote(self._file.name)}/"
        keys = map(unquote, os.listdir(self._file.parent))
        return {key[len(prefix) :].partition("/")[0] for key in keys if key.startswith(prefix)}

    def exists(self):
        return self._file.exists() or self.is_dir()

    def is_dir(self):
        return bool(self._children())

    def iterdir(self):
        if not (names := self._children()):
            raise FileNotFoundError(self.url)
        return [self / name for name in names]

    def stat(self):
        return types.SimpleNamespace(length=self._file.stat().st_size)

    def mkdir(self, parents, exist_ok):
        pass

    def rmdir(self):
        raise ValueError("not empty") if self.is_dir() else NotADirectoryError(self.url)

    def unlink(self, missing_ok):
        self._file.unlink(missing_ok)

    @contextlib.contextmanager
    def open(self, mode):
        buffer = io.BytesIO(self._file.read_bytes() if mode == "rb" else b"")
        yield buffer
        if mode == "wb":
            self.upload(buffer.getvalue())

    def upload(self, data):
        under_way = self._file.with_name(uuid.uuid4().hex)
        under_way.write_bytes(data)
        under_way.replace(self._file)


def mount(folder, monkeypatch, *, renames_files):
    """From now on folders there cannot be renamed; or nothing can, nor be locked or synced."""
    folder.mkdir(exist_ok=True)

    def limit(module, name):
        operation = getattr(module, name)

        def limited(first, *args, **options):
            number = first.fileno() if hasattr(first, "fileno") else first
            path = Path(f"/proc/self/fd/{number}" if isinstance(number, int) else first).resolve()
            if path.is_relative_to(folder) and (path.is_dir() or not renames_files):
                raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
            return operation(first, *args, **options)

        monkeypatch.setattr(module, name, limited)

    for module, name in [(os, "rename"), (os, "replace"), (os, "fsync"), (fcntl, "flock")]:
        limit(module, name)
    return str(folder / "run")
