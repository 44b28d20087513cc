"""Rules of the repository that import-linter cannot hold."""

import ast

import pytest

from tools.harness.processes import ROOT


def imported_by(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    yield from (node.module for node in nodes if isinstance(node, ast.ImportFrom))
    yield from (alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "allowed"), [("tools", ()), ("tests", ("tests.support", "tests.flowkit.wirings"))]
)
def test_tools_import_no_test_and_tests_only_their_support(folder, allowed):
    imports = {(path, name) for path in (ROOT / folder).rglob("*.py") for name in imported_by(path)}
    assert imports
    assert [each for each in imports if each[1].startswith("tests") and not each[1].startswith(allowed)] == []
