"""The public API as a page of the manual."""

import re
from pathlib import Path

from tests.api.surface import MODULES, RETURNED

FILE = Path(__file__).parents[2] / "docs" / "api.md"

_INTRODUCTION = """\
# API reference

This page lists all that is public, and so all that [later releases keep](compatibility.md).
`help()` on a name gives its full description. The options of a layer, an encoder or a strategy can
be read back as attributes. A class that is shown without brackets is not yours to construct.

<!-- `make api` writes this page from the code. -->"""

_RETURNED = """\
## Returned records

Calls above return these. Their attributes are public; their names and modules are not."""


def page(sections):
    parts = [_INTRODUCTION, " · ".join(f"[{name}](#{name.replace('.', '')})" for name in _docs())]
    for section, entries in sections.items():
        heading = _RETURNED if section == RETURNED else f"## {section}\n\n{_docs()[section]}"
        parts += [heading, "\n".join(line for entry in entries for line in _lines(entry))]
    return "\n\n".join(parts) + "\n"


def _docs():
    return {module.__name__: re.match(r".*?\.(?=\s|$)", module.__doc__)[0] for module in MODULES}


def _lines(entry):
    bases = [base for base in entry.bases if base != "jaxdl.layers.Layer"]  # as all layers do
    extends = f" Extends {_listed(bases)}." if bases else ""
    yield f"- **`{entry.name}{entry.signature}`** {entry.doc}{extends}".rstrip()
    parameters = re.findall(r"[(, ](\w+)", entry.signature)
    plain = [member for member in entry.members if not member.doc and member.name not in parameters]
    if attributes := [member.name for member in plain if not member.signature]:
        yield f"  - Attributes: {_listed(attributes)}."
    for member in entry.members:
        if member.doc:
            yield f"  - `.{member.name}{member.signature}` {member.doc}"
    if methods := [member.name + member.signature for member in plain if member.signature]:
        yield f"  - Methods: {_listed(methods)}."


def _listed(names):
    return ", ".join(f"`{name}`" for name in names)
