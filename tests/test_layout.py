"""Imports point one way."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "jaxdl"
# Each builds on those before it.
ENGINE = ["layers", "network", "inference", "training", "storage", "fitting", "listeners"]
ENGINE += ["pretrained", "spark", "sklearn"]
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
