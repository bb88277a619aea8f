"""A fitted Vectorizer as one JSON file. docs/tables.md describes the format."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from jaxdl._util.formats import FormatError, check_version
from jaxdl.data.vectorizing.categorical import Classes, Counted, Hash, Index, OneHot, Vocabulary
from jaxdl.data.vectorizing.encoder import Encoder
from jaxdl.data.vectorizing.groups import Group, Learnt
from jaxdl.data.vectorizing.numeric import DatePart, PassThrough, Standardization, Standardize
from jaxdl.data.vectorizing.schema import Schema

FILE_NAME = "vectorizer.json"
VERSION = 1
_KINDS = {
    kind.__name__: kind
    for kind in (Classes, DatePart, Hash, Index, OneHot, PassThrough, Standardize)
}
_SECTIONS = ("inputs", "labels", "weights")


def write(folder: Path, schema: Schema, learnt: Learnt) -> None:
    numbers = {encoder: number for number, encoder in enumerate(schema.encoders)}

    def references(group: Group) -> int | list[int]:
        found = [numbers[encoder] for encoder in group.encoders]
        return found if group.listed else found[0]

    document: dict[str, Any] = {"version": VERSION, "missing_labels": schema.missing_labels}
    for section in _SECTIONS:
        document[section] = {name: references(g) for name, g in getattr(schema, section).items()}
    document["encoders"] = [_describe(encoder, learnt[encoder]) for encoder in numbers]

    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".{FILE_NAME}.{os.getpid()}"
    try:
        draft.write_text(json.dumps(document, allow_nan=False) + "\n", encoding="utf-8")
        draft.replace(folder / FILE_NAME)  # an older file stays whole until this one is
    finally:
        draft.unlink(missing_ok=True)


def _describe(encoder: Encoder, learnt: Any) -> dict[str, Any]:
    kind = type(encoder).__name__
    if _KINDS.get(kind) is not type(encoder):
        raise TypeError(f"Only jaxdl's own encoders can be saved, and {kind} is not one.")
    return {"kind": kind, "options": _fields(encoder), "learnt": learnt and _fields(learnt)}


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def read(folder: Path) -> tuple[Schema, Learnt]:
    path = folder / FILE_NAME
    if not path.is_file():
        raise FileNotFoundError(
            f"{str(folder)!r} holds no {FILE_NAME}, which Vectorizer.save writes."
        )
    try:
        document = json.loads(path.read_text(encoding="utf-8"))
        check_version(document["version"], VERSION, repr(str(path)))
        return _restore(document)
    except FormatError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise FormatError(f"{str(path)!r} is damaged: {error!r}.") from error


def _restore(document: dict[str, Any]) -> tuple[Schema, Learnt]:
    encoders: list[Encoder] = []
    learnt: dict[Encoder, Any] = {}
    for entry in document["encoders"]:
        encoder, facts = _KINDS[entry["kind"]](**entry["options"]), entry["learnt"]
        encoders.append(encoder)
        learnt[encoder] = None
        if isinstance(encoder, Counted):
            learnt[encoder] = Vocabulary(tuple(facts["values"]), float(facts["left_out"]))
        elif isinstance(encoder, Standardize):
            learnt[encoder] = Standardization(float(facts["mean"]), float(facts["std"]))

    def spec(numbers: int | list[int]) -> Any:
        return [encoders[n] for n in numbers] if isinstance(numbers, list) else encoders[numbers]

    inputs, labels, weights = (
        {name: spec(numbers) for name, numbers in document[section].items()}
        for section in _SECTIONS
    )
    return Schema.of(inputs, labels, weights, document["missing_labels"]), learnt
