"""Prints pip constraints that hold each dependency at its lower bound in pyproject.toml."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
groups = [project["dependencies"], *project["optional-dependencies"].values()]
bounds = (re.match(r"([\w-]+)(?:\[.*\])?>=([\w.]+)", each) for group in groups for each in group)
print(*sorted({f"{bound[1]}=={bound[2]}" for bound in bounds if bound}), sep="\n")
