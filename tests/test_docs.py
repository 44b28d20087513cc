"""The manual's examples run as written, and its links lead somewhere."""

import ast
import re
import subprocess
import sys

import pytest

from tools.harness.examples import FENCED, script_of
from tools.harness.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
WITH_EXAMPLES = [page for page in PAGES if script_of(page) and page.name != "tutorial.md"]
"""The tutorial's blocks are separate files, which test_tutorial.py runs."""


def prose_of(page):
    return FENCED.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    targets = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page)))
    for path, _, anchor in (target.partition("#") for target in targets):
        yield (page.parent / path).resolve() if path else page, anchor


def run(script, folder):
    (folder / "example.py").write_text(script)
    done = subprocess.run([sys.executable, "example.py"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_a_page_s_examples_run_in_order(page, tmp_path):
    run(script_of(page), tmp_path)


def test_the_readme_s_flow_repeats_nothing_when_run_again(tmp_path):
    flow = next(code for language, code in FENCED.findall(PAGES[0].read_text()) if language == "python")
    assert run(flow, tmp_path).count("counting") == 2
    assert run(flow, tmp_path) == ""


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name
)
def test_every_link_leads_somewhere(page):
    for target, anchor in links_of(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors_of(target), f"{target}#{anchor}"


def test_the_messages_on_the_page_of_errors_are_real():
    texts = [
        node.value
        for package in ("journal", "flowkit", "square")
        for path in (ROOT / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    quoted = re.findall(
        r"^\| `([^`]* [^`]*)` \|", (ROOT / "docs" / "reference" / "errors.md").read_text(), re.MULTILINE
    )
    parts = [part for message in quoted for part in message.split(" … ")]
    assert parts
    assert [part for part in parts if not any(part in text for text in texts)] == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links_of(PAGES[0])}
