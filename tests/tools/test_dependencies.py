"""The packages import just what the project declares, and a missing extra says how to get it."""

import ast
import re
import shlex
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest

from journal.common.extras import needs_extra
from tools.harness.processes import ROOT

SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())
FOLDERS = [ROOT / name for name in SETTINGS["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]
STANDARD = sys.stdlib_module_names | {"annotationlib"}  # It came with Python 3.14.
READ_BY_ZONEINFO = {"tzdata"}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def name_of(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


@pytest.mark.slow
def test_every_import_is_declared_and_every_dependency_imported():
    project = SETTINGS["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    modules = {
        module.partition(".")[0]
        for folder in FOLDERS
        for path in folder.rglob("*.py")
        for module in imports_of(path)
    }
    foreign = modules - STANDARD - {folder.name for folder in FOLDERS}
    owners = packages_distributions()
    declared = {name_of(requirement) for group in groups for requirement in group}
    # Several distributions share a namespace such as `opentelemetry`.
    candidates = [set(map(name_of, owners.get(module, [module]))) for module in foreign]
    imported = {name for names in candidates for name in names & declared or names}
    assert imported | READ_BY_ZONEINFO == declared


@pytest.mark.parametrize(
    ("has_pip", "installer"),
    [
        (True, [sys.executable, "-m", "pip", "install"]),
        (False, ["uv", "pip", "install", "--python", sys.executable]),
    ],
)
def test_a_missing_extra_names_an_installer_that_is_there(monkeypatch, has_pip, installer):
    monkeypatch.setattr("journal.common.extras.find_spec", lambda name: has_pip)
    command = needs_extra("this", "postgres").removeprefix("this needs the extra `postgres`: run ")
    assert shlex.split(command) == installer + SETTINGS["project"]["optional-dependencies"]["postgres"]
