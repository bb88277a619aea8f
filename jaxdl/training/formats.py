"""What stored models and checkpoints have in common: a named, versioned format."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class FormatError(ValueError):
    """Stored data cannot be opened. `reason` is "foreign", "newer" or "damaged"."""

    def __init__(self, message: str, reason: str = "damaged") -> None:
        super().__init__(message)
        self.reason = reason


def local_folder(path: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(path):  # it would silently become a local folder named "gs:"
        raise ValueError(f"{path} is a URL. Mount that storage, and give the folder's path.")
    return Path(path).expanduser().absolute()


def header(kind: str, version: int) -> dict[str, Any]:
    return {"format": f"jaxdl.{kind}", "version": version}


def check_header(found: Any, kind: str, version: int, where: object) -> None:
    if not isinstance(found, Mapping) or found.get("format") != f"jaxdl.{kind}":
        raise foreign(kind, where, "something else wrote it")
    if not isinstance(found.get("version"), int):
        raise damaged(kind, where, "it has no version")
    if found["version"] > version:
        raise FormatError(
            f"{where} has format version {found['version']}, from a newer jaxdl; this one reads up "
            f"to version {version}. Upgrade jaxdl.",
            "newer",
        )


def foreign(kind: str, where: object, why: str) -> FormatError:
    return FormatError(f"{where} is not a jaxdl {kind}: {why}.", "foreign")


def damaged(kind: str, where: object, why: object) -> FormatError:
    return FormatError(f"The {kind} in {where} is damaged: {str(why).rstrip('.')}.", "damaged")
