"""Imports point one way, and every public name is documented."""

import ast
import importlib
import inspect
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "jaxdl"
ENGINE = ["layers", "network", "training", "listeners", "spark"]  # each builds on those before
INSTRUMENTS = {"gradcheck", "parallel", "stats", "data", "kernels"}
FRONT = {"cli", "ui", "__main__"}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def forbidden(part):
    if part in ENGINE:
        return {*ENGINE[ENGINE.index(part) + 1 :], *FRONT}
    if part in FRONT:
        return {*ENGINE, *INSTRUMENTS} - {"stats"}
    return {*ENGINE, *FRONT, *(() if part in INSTRUMENTS else INSTRUMENTS)}


def test_imports_point_down_and_only_at_public_api():
    wrong = []
    for file in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imports(file):
            top, _, rest = name.partition(".")
            if "._src" in name or (top == "jaxdl" and rest.partition(".")[0] in forbidden(part)):
                wrong.append((str(file.relative_to(PACKAGE)), name))
    assert wrong == []


@pytest.mark.parametrize(
    "part", ["", ".layers", ".listeners", ".losses", *(f".{p}" for p in sorted(INSTRUMENTS))]
)
def test_every_public_name_has_a_docstring_of_its_own(part):
    module = importlib.import_module(f"jaxdl{part}")
    docs = {name: inspect.getdoc(getattr(module, name)) or "" for name in module.__all__}
    assert [name for name, doc in docs.items() if not doc or doc.startswith(f"{name}(")] == []
