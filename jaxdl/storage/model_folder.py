"""A model's files: replacing them in one step, and deleting only those that jaxdl wrote.

The parts of one save share a random token in their names. A name proves nothing, since a timestamp
looks like a token. So a part is deleted only if it has a record: a file `model-<token>.json`
that has jaxdl's header and names that same token. The record is written before a save's parts
appear, or before the manifest stops naming them, and is deleted last, so a kill strands nothing.
While a save is under way its record is stamped, for writers on machines that the lock cannot reach.
"""

import contextlib
import json
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from jaxdl._util import files, formats
from jaxdl._util.files import Place
from jaxdl._util.types import JsonObject
from jaxdl.data import Vectorizer
from jaxdl.data.vectorizing import storage as vectorizer_storage
from jaxdl.network.weights import read_safetensors, write_safetensors

VERSION = 1
MANIFEST = "model.json"
_PART = re.compile(r"weights-[0-9a-f]{12}\.safetensors|vectorizer-[0-9a-f]{12}")
_RECORD = re.compile(r"model-([0-9a-f]{12})\.json")
_OUR_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"format"\s*:\s*"jaxdl\.model"')
_TOKEN = re.compile(rb'"weights"\s*:\s*"weights-([0-9a-f]{12})\.safetensors"')


def write(
    folder: Place,
    contents: Mapping[str, object],
    arrays: dict[str, np.ndarray],
    vectorizer: Vectorizer | None,
) -> None:
    """The new parts are written beside the old, and replacing the manifest switches over."""
    token = secrets.token_hex(6)
    _, scratch, weights, vectorizer_folder = _names(folder, token)
    manifest = {
        **formats.header("model", VERSION),
        "weights": weights.name,
        "vectorizer": None if vectorizer is None else vectorizer_folder.name,
        **contents,
    }
    text = json.dumps(formats.with_checksum(manifest), indent=1, ensure_ascii=False)
    with files.locked(folder, "model"), _swept(folder):
        _write_record(folder, token, files.stamp())
        _write_weights(weights, scratch, arrays)
        if vectorizer is not None:
            vectorizer.save(files.pathlike(vectorizer_folder))
        if old := _current_token(folder):
            _write_record(folder, old, {})
        files.write_atomically(folder / MANIFEST, text)


def _write_record(folder: Place, token: str, stamp: Mapping[str, object]) -> None:
    record, _, weights, _ = _names(folder, token)
    proof = {**formats.header("model", VERSION), "weights": weights.name, **stamp}
    files.write_atomically(record, json.dumps(proof))


def _write_weights(file: Place, scratch: Place, arrays: dict[str, np.ndarray]) -> None:
    """safetensors first writes a file of a random name, which in `scratch` is known to be ours."""
    if isinstance(file, Path) and isinstance(scratch, Path):
        scratch.mkdir()
        if files.is_ordinary(scratch):
            (scratch / "mode").touch()
            write_safetensors(scratch / file.name, arrays)
            with contextlib.suppress(OSError):  # not every file system has modes
                shutil.copymode(scratch / "mode", scratch / file.name)  # it was owner-only
            (scratch / file.name).replace(file)
            return files.sync(file)
    with files.scratch() as local:
        write_safetensors(local / file.name, arrays)
        files.copy([file.name], local, file.parent)
    files.sync(file)


def read_weights(file: Place) -> dict[str, np.ndarray]:
    if isinstance(file, Path):
        return read_safetensors(file)
    with files.scratch() as local:
        files.copy([file.name], file.parent, local)
        return read_safetensors(local / file.name)


def _names(folder: Place, token: str) -> tuple[Place, Place, Place, Place]:
    """A save's record, its scratch folder, its weights and its vectorizer."""
    return (
        folder / f"model-{token}.json",
        folder / f".jaxdl-scratch-{token}",
        folder / f"weights-{token}.safetensors",
        folder / f"vectorizer-{token}",
    )


@contextlib.contextmanager
def _swept(folder: Place) -> Iterator[None]:
    _sweep(folder)  # what a killed save left may take the room that this one needs
    try:
        yield
    finally:
        _sweep(folder)


def _sweep(folder: Place) -> None:
    """Deletes the parts of every save that has a record and is over, except the current model's."""
    records = _records(folder)
    # Read after the records: a save that had ended by then cannot become the current model later.
    current = _current_token(folder)
    if current is None and read_manifest(folder) is not None:
        return  # the manifest is damaged, and any of the saves may be the one that it named
    over = [token for token, text in records.items() if files.is_abandoned(text)]
    for names in (MANIFEST, "model-*.json") if len(over) == len(records) else ():
        files.remove_drafts(folder, names)
    for token in over:
        record, scratch, weights, vectorizer_folder = _names(folder, token)
        if isinstance(scratch, Path):
            shutil.rmtree(scratch, ignore_errors=True)
        if token != current:
            weights.unlink(missing_ok=True)
            vectorizer_storage.remove(vectorizer_folder)
        if token == current and len(over) < len(records):
            _write_record(folder, token, {})  # for the save under way, which will replace this one
        else:
            record.unlink(missing_ok=True)


def _records(folder: Place) -> dict[str, bytes]:
    """By token. A copy of a manifest under a name of the user's does not name that as its token."""
    records = {}
    for match in filter(None, map(_RECORD.fullmatch, files.names_in(folder))):
        with contextlib.suppress(OSError):
            text = (folder / match[0]).read_bytes()
            if _is_ours(text) and _token_in(text) == match[1]:
                records[match[1]] = text
    return records


def _current_token(folder: Place) -> str | None:
    """Raises if the manifest's name is taken by something that jaxdl must not replace."""
    text = read_manifest(folder)
    if (folder / MANIFEST).is_dir() or (text and not _is_ours(text)):
        raise formats.foreign(
            "model",
            folder,
            f"it has a {MANIFEST}, but something else wrote it. Save to another folder, or move "
            "that file away",
        )
    return _token_in(text or b"")


def _is_ours(text: bytes) -> bool:
    """A manifest that is no longer JSON is still known by how it starts."""
    try:
        return formats.parse_json(text, "model", MANIFEST).get("format") == "jaxdl.model"
    except formats.FormatError:
        return bool(_OUR_START.match(text))


def _token_in(text: bytes) -> str | None:
    match = _TOKEN.search(text)
    return match[1].decode() if match else None


def read_manifest(folder: Place) -> bytes | None:
    return (folder / MANIFEST).read_bytes() if (folder / MANIFEST).is_file() else None


def parse_manifest(folder: Place, text: bytes | None) -> JsonObject:
    """What `read_manifest` gave as a document, or an error that says what is there instead."""
    if not folder.exists():
        raise FileNotFoundError(f"There is no model at {folder}: the folder does not exist.")
    if text is None or not _is_ours(text):
        has_parts = any(map(_PART.fullmatch, files.names_in(folder)))
        if text is None and has_parts and _records(folder):
            raise formats.foreign("model", folder, "its first save is under way, or was killed")
        if text is None and has_parts:
            raise formats.damaged("model", folder, f"{MANIFEST} is missing")
        if text is None:
            raise formats.foreign("model", folder, f"it is not a folder with a {MANIFEST}")
        if not has_parts:
            raise formats.foreign("model", folder, f"something else wrote its {MANIFEST}")
    manifest = formats.parse_json(text, "model", folder / MANIFEST)
    formats.check_header(manifest, "model", VERSION, folder)
    return manifest


def part(folder: Place, name: str) -> Place:
    """Raises FileNotFoundError for a name that is no part's, too."""
    if not _PART.fullmatch(name) or not (folder / name).exists():
        raise FileNotFoundError(f"its part {name!r} is missing")
    return folder / name
