"""A model's files: replacing them in one step, and deleting only those that jaxdl wrote.

The parts of one save share a random token in their names. A name proves nothing, since a timestamp
looks like a token. So a part is deleted only on the word of a record: a file `model-<token>.json`
that has jaxdl's header and names that same token. The record is written before a save's parts
appear, or before the manifest stops naming them, and is deleted last, so a kill strands nothing.
"""

import contextlib
import json
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxdl._util import files, formats
from jaxdl.data import Vectorizer
from jaxdl.data.vectorizing import storage as vectorizer_storage
from jaxdl.network.weights import write_safetensors

VERSION = 1
MANIFEST = "model.json"
_PART = re.compile(r"weights-[0-9a-f]{12}\.safetensors|vectorizer-[0-9a-f]{12}")
_RECORD = re.compile(r"model-([0-9a-f]{12})\.json")
_OUR_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"format"\s*:\s*"jaxdl\.model"')
_TOKEN = re.compile(rb'"weights"\s*:\s*"weights-([0-9a-f]{12})\.safetensors"')


def write(
    folder: Path,
    contents: Mapping[str, Any],
    arrays: dict[str, np.ndarray],
    vectorizer: Vectorizer | None,
) -> None:
    """The new parts are written beside the old, and one rename of the manifest switches over."""
    token = secrets.token_hex(6)
    record, scratch, weights, vectorizer_folder = _names(folder, token)
    manifest = {
        **formats.header("model", VERSION),
        "weights": weights.name,
        "vectorizer": None if vectorizer is None else vectorizer_folder.name,
        **contents,
    }
    text = json.dumps(formats.with_checksum(manifest), indent=1, ensure_ascii=False)
    with files.locked(folder, "model"), _swept(folder):
        if old := _current_token(folder):
            proof = {**formats.header("model", VERSION), "weights": _names(folder, old)[2].name}
            files.write_atomically(_names(folder, old)[0], json.dumps(proof))
        files.write_atomically(record, text)
        # safetensors writes to a file of a random name first, which here is known to be ours.
        scratch.mkdir()
        write_safetensors(scratch / weights.name, arrays)
        (scratch / weights.name).replace(weights)
        scratch.rmdir()
        shutil.copymode(record, weights)  # safetensors leaves it owner-only
        files.sync(weights)
        if vectorizer is not None:
            vectorizer.save(vectorizer_folder)
        record.replace(folder / MANIFEST)


def _names(folder: Path, token: str) -> tuple[Path, Path, Path, Path]:
    """A save's record, its scratch folder, its weights and its vectorizer."""
    return (
        folder / f"model-{token}.json",
        folder / f".jaxdl-scratch-{token}",
        folder / f"weights-{token}.safetensors",
        folder / f"vectorizer-{token}",
    )


@contextlib.contextmanager
def _swept(folder: Path) -> Iterator[None]:
    _sweep(folder)  # what a killed save left may take the room that this one needs
    try:
        yield
    finally:
        _sweep(folder)


def _sweep(folder: Path) -> None:
    """Deletes the parts of every save that has a record, except those of the current model."""
    current = _current_token(folder)
    files.remove_drafts(folder, "model-*.json")
    for token in _recorded_tokens(folder):
        record, scratch, weights, vectorizer_folder = _names(folder, token)
        shutil.rmtree(scratch, ignore_errors=True)
        if token != current:
            weights.unlink(missing_ok=True)
            vectorizer_storage.remove(vectorizer_folder)
        record.unlink()


def _recorded_tokens(folder: Path) -> list[str]:
    """A copy of a manifest under a name of the user's does not name that as its token."""
    tokens = []
    for file in folder.iterdir():
        if match := _RECORD.fullmatch(file.name):
            with contextlib.suppress(OSError):
                text = file.read_bytes()
                if _is_ours(text) and _token_in(text) == match[1]:
                    tokens.append(match[1])
    return tokens


def _current_token(folder: Path) -> str | None:
    """Raises if the manifest's name is taken by something that jaxdl must not replace."""
    text = read_manifest(folder)
    is_free = text == b"" or not (folder / MANIFEST).exists()
    if not (is_free or (text and _is_ours(text))):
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


def read_manifest(folder: Path) -> bytes | None:
    return (folder / MANIFEST).read_bytes() if (folder / MANIFEST).is_file() else None


def parse_manifest(folder: Path, text: bytes | None) -> dict[str, Any]:
    """What `read_manifest` gave as a document, or an error that says what is there instead."""
    if not folder.exists():
        raise FileNotFoundError(f"There is no model at {folder}: the folder does not exist.")
    if text is None or not _is_ours(text):
        has_parts = folder.is_dir() and any(_PART.fullmatch(f.name) for f in folder.iterdir())
        if text is None and has_parts and _recorded_tokens(folder):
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


def part(folder: Path, name: str) -> Path:
    """Raises FileNotFoundError for a name that is no part's, too."""
    if not _PART.fullmatch(name) or not (folder / name).exists():
        raise FileNotFoundError(f"its part {name!r} is missing")
    return folder / name
