"""A fitted Vectorizer as one JSON file. docs/tables.md describes the format."""

import contextlib
import json
import re
from typing import Any

from jaxdl._util import files, formats
from jaxdl._util.types import JsonObject
from jaxdl.data.vectorizing.buckets import Bucketize
from jaxdl.data.vectorizing.categorical import Classes, Index, OneHot
from jaxdl.data.vectorizing.encoder import Encoder, options_of
from jaxdl.data.vectorizing.groups import Group, Learnt
from jaxdl.data.vectorizing.hashed import Cross, Hash
from jaxdl.data.vectorizing.numeric import Log, PassThrough, Standardize
from jaxdl.data.vectorizing.schema import Schema
from jaxdl.data.vectorizing.tags import Tags
from jaxdl.data.vectorizing.times import DatePart
from jaxdl.data.vectorizing.windows import Clock, Window

FILE_NAME = "vectorizer.json"
VERSION = 2
_KINDS: dict[str, type[Encoder]] = {
    kind.__name__: kind
    for kind in (
        *(Bucketize, Classes, Clock, Cross, DatePart, Hash),
        *(Index, Log, OneHot, PassThrough, Standardize, Tags),
    )
}
_SECTIONS = ("inputs", "labels", "weights")
_OUR_START = re.compile(rb'\{"version": \d+, "missing_labels": ')


def write(folder: files.Place, schema: Schema, learnt: Learnt) -> None:
    numbers = {encoder: number for number, encoder in enumerate(schema.encoders)}

    def references(group: Group) -> object:
        found = [numbers[encoder] for encoder in group.encoders]
        own = found if group.listed else found[0]
        return options_of(group.window) | {"encoders": own} if group.window else own

    document: dict[str, object] = {"version": VERSION, "missing_labels": schema.missing_labels}
    for section in _SECTIONS:
        document[section] = {name: references(g) for name, g in getattr(schema, section).items()}
    document["encoders"] = [_describe(encoder, learnt[encoder]) for encoder in numbers]
    text = json.dumps(formats.with_checksum(document), allow_nan=False) + "\n"

    path = folder / FILE_NAME
    with files.locked(folder, "vectorizer"):
        if path.exists() and not (path.is_file() and _is_replaceable(path.read_bytes())):
            why = "something else wrote it. Save to another folder, or move that file away"
            raise formats.foreign("vectorizer", path, why)
        files.remove_drafts(folder, FILE_NAME)
        files.write_atomically(path, text)


def _is_replaceable(text: bytes) -> bool:
    """The format has no name in it, so it is known by its keys or, if damaged, by how it starts."""
    try:
        keys = formats.parse_json(text, "vectorizer", FILE_NAME).keys()
    except formats.FormatError:
        return not text or bool(_OUR_START.match(text))
    return {"version", "missing_labels", "encoders"} <= keys


def remove(folder: files.Place) -> None:
    """Deletes what `write` wrote, even if it was killed, and the folder if that was all in it."""
    if folder.is_dir():
        files.remove_drafts(folder, FILE_NAME)
        for file in (folder / FILE_NAME, files.lock_file(folder, "vectorizer")):
            file.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            folder.rmdir()


def _describe(encoder: Encoder, learnt: object) -> dict[str, object]:
    kind = type(encoder).__name__
    if _KINDS.get(kind) is not type(encoder):
        raise TypeError(f"Only jaxdl's own encoders can be saved, and {kind} is not one.")
    return {"kind": kind, "options": options_of(encoder), "learnt": learnt and options_of(learnt)}


def read(folder: files.Place) -> tuple[Schema, Learnt]:
    path = folder / FILE_NAME
    if not path.is_file():
        raise FileNotFoundError(
            f"{str(folder)!r} holds no {FILE_NAME}, which Vectorizer.save writes."
        )
    document = formats.parse_json(path.read_bytes(), "vectorizer", path)
    if not document.keys() & {"version", "missing_labels", "encoders"}:
        raise formats.foreign("vectorizer", path, "something else wrote it")
    with formats.decoding("vectorizer", path):
        formats.check_version(document["version"], VERSION, repr(str(path)))
        restored = _restore(document)
    formats.verify_checksum(document, "vectorizer", path)
    return restored


def _restore(document: JsonObject) -> tuple[Schema, Learnt]:
    encoders: list[Encoder] = []
    learnt: dict[Encoder, object] = {}
    for entry in document["encoders"]:
        encoders.append(encoder := _KINDS[entry["kind"]](**entry["options"]))
        learnt[encoder] = encoder.restore(entry["learnt"])

    def spec(numbers: int | list[int] | JsonObject) -> Any:
        if isinstance(numbers, dict):
            return Window(**numbers | {"encoders": spec(numbers["encoders"])})
        return [encoders[n] for n in numbers] if isinstance(numbers, list) else encoders[numbers]

    inputs, labels, weights = (
        {name: spec(numbers) for name, numbers in document[section].items()}
        for section in _SECTIONS
    )
    return Schema.of(inputs, labels, weights, document["missing_labels"]), learnt
