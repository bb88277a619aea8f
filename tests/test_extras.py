import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from flax import linen
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from jaxdl import layers as L
from jaxdl._util import extras

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))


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


def pins(text):
    pairs = (line.split("==") for line in text.splitlines())
    return {canonicalize_name(name): Version(version) for name, version in pairs}


def test_ci_installs_exactly_the_lower_bounds():
    printed = subprocess.check_output([sys.executable, ".ci/lower_bounds.py"], cwd=ROOT, text=True)
    bounds, pinned = pins(printed), pins((ROOT / ".ci/oldest.txt").read_text())
    assert {"jax", "etils", "pyspark"} <= bounds.keys()
    assert {name: pinned.get(name) for name in bounds} == bounds, "run .ci/pin"


@pytest.mark.parametrize("environment", ["oldest", "newest"])
def test_ci_pins_all_that_it_installs(environment):
    pinned = pins((ROOT / f".ci/{environment}.txt").read_text())
    groups = PROJECT["project"]["optional-dependencies"]
    wanted, due = [], [*PROJECT["project"]["dependencies"], "jaxdl[slow]"]
    for requirement in map(Requirement, due):
        if requirement.name == "jaxdl":
            due += [text for extra in requirement.extras for text in groups[extra]]
        else:
            wanted.append(requirement)
    for requirement in (*wanted, *map(Requirement, PROJECT["build-system"]["requires"])):
        version = pinned.get(canonicalize_name(requirement.name))
        assert version and version in requirement.specifier, f"{requirement}: run .ci/pin"  # noqa: PT018


def test_a_users_environment_is_not_capped_and_its_plugin_follows_jax():
    assert not [text for text in PROJECT["project"]["dependencies"] if re.search("<|[=~]=", text)]
    for device in ("cuda12", "cuda13", "tpu"):
        assert PROJECT["project"]["optional-dependencies"][device] == [f"jax[{device}]"]


def test_a_clash_of_nnx_with_jax_is_explained_and_spares_linen(monkeypatch):
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    assert repr(L.Flax(linen.Dense(1))) == "Flax(Dense)"
    with pytest.raises(ImportError, match=r"flax.nnx .* cannot be imported beside JAX.*jax<0.12.2"):
        L.Flax(object())
