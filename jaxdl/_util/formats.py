"""What all stored data has in common: a named, versioned format."""

from collections.abc import Mapping
from typing import Any


class FormatError(ValueError):
    """Stored data cannot be opened. `reason` is "foreign", "newer" or "damaged"."""

    def __init__(self, message: str, reason: str = "damaged") -> None:
        super().__init__(message)
        self.reason = reason


def header(kind: str, version: int) -> dict[str, Any]:
    return {"format": f"jaxdl.{kind}", "version": version}


def check_header(found: Any, kind: str, version: int, where: object) -> None:
    if not isinstance(found, Mapping) or found.get("format") != f"jaxdl.{kind}":
        raise foreign(kind, where, "something else wrote it")
    if not isinstance(found.get("version"), int):
        raise damaged(kind, where, "it has no version")
    check_version(found["version"], version, where)


def check_version(found: int, known: int, where: object) -> None:
    if found > known:
        raise FormatError(
            f"{where} has format version {found}, from a newer jaxdl; this one reads up to version "
            f"{known}. Upgrade jaxdl.",
            "newer",
        )


def foreign(kind: str, where: object, why: str) -> FormatError:
    return FormatError(f"{where} is not a jaxdl {kind}: {why}.", "foreign")


def damaged(kind: str, where: object, why: object) -> FormatError:
    return FormatError(f"The {kind} in {where} is damaged: {str(why).rstrip('.')}.", "damaged")
