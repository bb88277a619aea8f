import re
import tomllib
from pathlib import Path

import pytest

from jaxdl._util import extras

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))


def declared(extra):
    for requirement in PROJECT["project"]["optional-dependencies"][extra]:
        if inner := re.fullmatch(r"jaxdl\[(\w+)\]", requirement):
            yield from declared(inner[1])
        else:
            yield re.match(r"[\w-]+", requirement)[0]


@pytest.mark.parametrize("extra", extras.PACKAGES)
def test_the_error_gives_a_command_that_installs_what_pyproject_declares(extra):
    with pytest.raises(ModuleNotFoundError, match=f"extra '{extra}'") as raised:
        extras.require("a_module_that_is_absent", extra)
    assert str(raised.value).partition("pip install ")[2].split() == sorted(declared(extra))
