"""A URL that `etils.epath` reaches, behind the part of `pathlib.Path` that jaxdl uses."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from etils import epath


@dataclasses.dataclass(frozen=True)
class BucketPath:
    """Every failure is an OSError, and no answer comes from a cache.

    It is not an `os.PathLike`, so that nothing can take it for a local folder named "gs:".
    """

    path: "epath.Path"

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "BucketPath":
        return BucketPath(self.path / name)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(self.path.parent)

    def is_symlink(self) -> bool:
        return False

    def exists(self) -> bool:
        with self._request():
            return self.path.exists()

    def is_dir(self) -> bool:
        with self._request():
            return self.path.is_dir()

    def is_file(self) -> bool:
        with self._request():
            return self.path.exists() and not self.path.is_dir()

    def iterdir(self) -> list["BucketPath"]:
        with self._request():  # an object that stands for the folder is listed within it
            return [BucketPath(child) for child in self.path.iterdir() if child != self.path]

    def size(self) -> int:
        with self._request():
            return self.path.stat().length

    def mkdir(self, *, parents: bool = False, exist_ok: bool = False) -> None:
        with self._request():
            self.path.mkdir(parents=parents, exist_ok=exist_ok)

    def rmdir(self) -> None:
        with self._request():
            self.path.rmdir()

    def unlink(self, missing_ok: bool = False) -> None:
        with self._request():
            self.path.unlink(missing_ok=missing_ok)

    @contextlib.contextmanager
    def open(self, mode: str) -> Iterator[IO[bytes]]:
        with self._request(), self.path.open(mode) as file:
            yield file

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return file.read()

    def write_bytes(self, data: bytes) -> None:
        with self.open("wb") as file:
            file.write(data)

    @contextlib.contextmanager
    def _request(self) -> Iterator[None]:
        try:
            # gcsfs and s3fs remember listings for good, and so miss what other processes write.
            # epath has no public way to them, nor do all its backends use them.
            if filesystem := getattr(getattr(self.path, "_backend", None), "fs", None):
                filesystem(self.path).invalidate_cache()
            yield
        except (OSError, MemoryError):
            raise
        except Exception as error:  # each client has errors of its own, also for being absent
            raise OSError(f"Cannot use {self}: {type(error).__name__}: {error}") from error
