"""requirements-dev.txt against pyproject.toml. `make lock` mends a failure here."""

import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT = SETTINGS["project"]
EXTRAS = PROJECT["optional-dependencies"]
BUILD = SETTINGS["build-system"]["requires"]
# A pin, and the indented comments that say what asked for it.
ENTRIES = re.findall(r"^([\w.-]+)==(\S+).*\n((?: +#.*\n)*)", (ROOT / "requirements-dev.txt").read_text(), re.MULTILINE)


def expanded(lines):
    """With the project's references to its own extras followed."""
    for requirement in map(Requirement, lines):
        if requirement.name == PROJECT["name"]:
            yield from expanded(line for extra in requirement.extras for line in EXTRAS[extra])
        else:
            yield requirement


DEVELOPMENT = list(expanded([*BUILD, *PROJECT["dependencies"], *EXTRAS["dev"]]))


def test_the_lock_was_made_from_the_declared_packages():
    direct = {name for name, _, askers in ENTRIES if "(pyproject.toml)" in askers}
    assert direct == {canonicalize_name(requirement.name) for requirement in DEVELOPMENT}


def test_every_pin_is_within_its_declared_range():
    outside = [
        f"{requirement} is locked at {version}"
        for requirement in DEVELOPMENT
        for name, version, _ in ENTRIES
        if name == canonicalize_name(requirement.name) and version not in requirement.specifier
    ]
    assert not outside


@pytest.mark.parametrize("lines", [BUILD, PROJECT["dependencies"], *EXTRAS.values()], ids=["build", "core", *EXTRAS])
def test_every_requirement_has_an_upper_bound(lines):
    for requirement in expanded(lines):
        assert {bound.operator for bound in requirement.specifier} & {"<", "=="}, requirement
