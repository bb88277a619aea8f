"""A Vectorizer as the Python that makes it."""

import dataclasses
from collections.abc import Mapping

from jaxdl.data.vectorizing.encoder import Encoder, chosen_options
from jaxdl.data.vectorizing.groups import Group
from jaxdl.data.vectorizing.numeric import PassThrough
from jaxdl.data.vectorizing.schema import EVERY_OUTPUT, Schema
from jaxdl.data.vectorizing.windows import Window

_INDENT = "    "
_ONE_LINE = 70


def of_schema(schema: Schema) -> str:
    arguments = [f"inputs={_of_groups(schema.inputs)}"]
    if schema.labels:
        arguments.append(f"labels={_of_groups(schema.labels)}")
    if EVERY_OUTPUT in schema.weights:
        arguments.append(f"weights={_of_group(schema.weights[EVERY_OUTPUT])}")
    elif schema.weights:
        arguments.append(f"weights={_of_groups(schema.weights)}")
    if schema.missing_labels != "error":
        arguments.append(f"missing_labels={schema.missing_labels!r}")
    return _joined("Vectorizer(", arguments, ")")


def _of_groups(groups: Mapping[str, Group]) -> str:
    return _joined("{", [f"{name!r}: {_of_group(group)}" for name, group in groups.items()], "}")


def _of_group(group: Group) -> str:
    items = [
        repr(encoder.column) if encoder == PassThrough(encoder.column) else _call(encoder)
        for encoder in group.encoders
    ]
    text = _joined("[", items, "]") if group.listed else items[0]
    return _call(group.window, encoders=text) if group.window else text


def _call(record: Encoder | Window, **written: str) -> str:
    by_name = {field.name for field in dataclasses.fields(record) if field.kw_only}
    texts = {name: repr(value) for name, value in chosen_options(record).items()} | written
    arguments = [f"{name}={text}" if name in by_name else text for name, text in texts.items()]
    return f"{type(record).__name__}({', '.join(arguments)})"


def _joined(start: str, items: list[str], end: str) -> str:
    if len(line := ", ".join(items)) <= _ONE_LINE and "\n" not in line:
        return f"{start}{line}{end}"
    lines = "".join(f"\n{item}," for item in items).replace("\n", f"\n{_INDENT}")
    return f"{start}{lines}\n{end}"
