"""The places on disk that a user names."""

import os
from pathlib import Path


def local_path(path: str | os.PathLike[str]) -> Path:
    """Absolute, with `~` expanded. A URL is refused: it would become a local folder named "gs:"."""
    if "://" in os.fspath(path):
        raise ValueError(
            f"{os.fspath(path)!r} is a URL, and only local files are used. Mount that storage, and "
            "give the path there."
        )
    return Path(path).expanduser().absolute()
