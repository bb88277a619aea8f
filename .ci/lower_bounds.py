"""Prints pip constraints that hold each dependency at its lower bound in pyproject.toml."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
groups = [project["dependencies"], *project["optional-dependencies"].values()]
bounded = {requirement for group in groups for requirement in group if ">=" in requirement}
print(*sorted(requirement.replace(">=", "==") for requirement in bounded), sep="\n")
