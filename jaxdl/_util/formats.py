"""What all stored data has in common: a named, versioned format, and a checksum."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping

from jaxdl._util.types import Json, JsonObject

CHECKSUM = "checksum"


class FormatError(ValueError):
    """Stored data cannot be opened. `reason` is "foreign", "newer" or "damaged".

    "foreign" means that something else wrote it, and "newer" that it needs a later jaxdl.
    """

    def __init__(self, message: str, reason: str = "damaged") -> None:
        super().__init__(message)
        self.reason = reason


def header(kind: str, version: int) -> dict[str, Json]:
    return {"format": f"jaxdl.{kind}", "version": version}


def check_header(found: object, kind: str, version: int, where: object) -> None:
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


@contextlib.contextmanager
def decoding(kind: str, where: object, doubt: str = "") -> Iterator[None]:
    """Blames the stored data for whatever goes wrong in making sense of it.

    Errors of the machine, such as a failing disk, pass as they are. `doubt` ends the message.
    """
    try:
        yield
    except (FormatError, OSError, MemoryError):
        raise
    except Exception as error:
        why = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        why = "it is nested too deeply" if isinstance(error, RecursionError) else why
        raise damaged(kind, where, f"{why}{doubt}") from error


def parse_json(text: str | bytes, kind: str, where: object) -> JsonObject:
    """The JSON object in `text`. Anything else is a FormatError."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(kind, where, f"it is not JSON ({error})") from error
    if not isinstance(document, dict):
        raise damaged(kind, where, "it is not a JSON object")
    return document


def checksum(document: object) -> str:
    """Of what a JSON document says, whatever its spacing and the order of its keys."""
    text = json.dumps(document, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def with_checksum(document: Mapping[str, object]) -> dict[str, object]:
    """A copy for `verify_checksum`. All keys within must be text, as they are once stored."""
    return {**document, CHECKSUM: checksum(document)}


def verify_checksum(document: Mapping[str, object], kind: str, where: object) -> None:
    """A document that has none passes: the first release wrote none."""
    with decoding(kind, where):
        rest = {key: value for key, value in document.items() if key != CHECKSUM}
        if CHECKSUM in document and document[CHECKSUM] != checksum(rest):
            raise ValueError(
                "it does not have the checksum that was stored. If it was edited on purpose, "
                f'delete its "{CHECKSUM}" entry'
            )
