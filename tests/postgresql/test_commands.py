"""The three commands take a URL, and its password appears nowhere."""

import json
import re
import shlex
import sys
import urllib.request
from pathlib import Path

import pytest
from click.testing import CliRunner

import flowkit.cli
import journal_tools.cli
from flowkit import Engine, Node, confirm, flow
from journal import Journal
from square import Square
from square.cli.program import run as run_square
from tests.support.running import parked
from tools.harness.postgres import PASSWORD
from tools.harness.processes import PATIENCE, command, started

APP = """
from flowkit import Node, confirm, flow

@flow
def release() -> Node[bool]:
    return confirm("Ship it?")
"""


@flow
def approval() -> Node[bool]:
    return confirm("Go ahead?")


@pytest.fixture(autouse=True)
def nothing_keeps_the_password(tmp_path, monkeypatch, open_journal):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    yield
    assert PASSWORD not in repr(list(open_journal().events()))
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        assert PASSWORD.encode() not in bytes(file) + file.read_bytes()


@pytest.fixture
def project(guarded):
    with Engine(guarded) as engine, Square.build(engine.journal, "A project.") as square:
        parked(engine.start(approval(), id="waiting"))
        square.join("rei")


def safe(output):
    assert PASSWORD not in output
    return output


def invoke(program, line, url):
    arguments = [word.replace("URL", url) for word in shlex.split(line)]
    done = CliRunner().invoke(program, arguments, catch_exceptions=False)
    return done.exit_code, safe(done.output)


def test_journal(project, guarded):
    for line, expected in [
        ("events URL", 0),
        ("doctor URL", 0),
        ("stats URL --json", 0),
        ("rebuild URL", 0),
        ("compact URL", 0),
        ("prune URL --before 0s", 0),
        ("backup URL --into URL_backup", 0),
        ("backup URL --into backup.journal", 0),
        ("export URL --into lines", 0),
        ("import lines --into URL_imported", 0),
        ("salvage URL --into URL_salvaged", 0),
        ("doctor URL_imported", 0),
        ("doctor URL_missing", 2),
        ("export URL --into URL", 2),
        ("import URL --into new.journal", 2),
        ("doctor URL URL", 2),
        ("URL", 2),
    ]:
        code, output = invoke(journal_tools.cli.main, line, guarded)
        assert code == expected, (line, output)


def test_flowkit(guarded, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    run = ("flowkit", "run", "app.py:release", "--id", "r", "--no-wait", "--journal", guarded)
    asked = command(*run)
    assert (asked.returncode, "--journal 'postgresql://guarded@" in safe(asked.stdout + asked.stderr)) == (
        3,
        True,
    )
    for line, expected in [
        ("list -j URL", 0),
        ("show r -j URL", 0),
        ("show r -j URL --json", 0),
        ("questions -j URL", 0),
        ("show other -j URL", 2),
        ("list -j URL_missing", 2),
        ("list URL", 2),
        ("show URL -j URL", 2),
        ("URL", 2),
    ]:
        code, output = invoke(flowkit.cli.main, line, guarded)
        assert code == expected, (line, output)
    [token] = re.findall(
        r'"token":"([^"]+)"', invoke(flowkit.cli.main, "questions -j URL --json", guarded)[1]
    )
    assert invoke(flowkit.cli.main, f"answer {token} yes -j URL", guarded)[0] == 0
    ended = command(*run)
    safe(ended.stderr)
    assert json.loads(ended.stdout) is True


def test_square(guarded, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SQUARE_SESSION_ID", "a-stand-in")  # So that the host ledger is written too.
    (tmp_path / "context").write_text("We ship today.")
    for line, expected in [
        ("build", 0),
        ("build", 2),
        ("--as rei express hello", 2),
        ("--as aoi join", 0),
        ("--as rei join --json", 0),
        ("--as rei express '@aoi hello'", 0),
        ("--as aoi catch --now", 0),
        ("history", 0),
        ("status --json", 0),
        ("doctor", 0),
        ("export copy.square", 0),
        ("export URL", 2),
        ("migrate", 2),
        ("status URL", 2),
        ("URL", 2),
    ]:
        with (tmp_path / "context").open() as piped:
            monkeypatch.setattr(sys, "stdin", piped)
            words = [word.replace("URL", guarded) for word in shlex.split(f"--location URL {line}")]
            code = run_square(words)
        output = safe("".join(capsys.readouterr()))
        assert code == expected, (line, output)


def test_no_command_takes_keywords_for_a_file(location, tmp_path, monkeypatch, capsys):
    keywords = f"host=127.0.0.1 user=guarded password={PASSWORD}"
    Journal("source.journal").close()
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "context").write_text("We ship today.")
    for program, line in [
        (journal_tools.cli.main, "doctor URL"),
        (journal_tools.cli.main, "replay source.journal --into URL"),
        (journal_tools.cli.main, "backup source.journal --into URL"),
        (journal_tools.cli.main, "export source.journal --into URL"),
        (journal_tools.cli.main, "salvage URL --into new.journal"),
        (journal_tools.cli.main, "import URL --into new.journal"),
        (journal_tools.cli.main, "URL"),
        (flowkit.cli.main, "list -j URL"),
        (flowkit.cli.main, "list URL"),
    ]:
        assert invoke(program, line, keywords)[0] == 2, line
    ran = command("flowkit", "run", "app.py:release", "--no-wait", "--journal", keywords)
    assert (ran.returncode, "named by a URL" in safe(ran.stdout + ran.stderr)) == (2, True)
    for words in (["build"], ["status"], ["doctor"], ["migrate"], ["status", keywords]):
        with (tmp_path / "context").open() as piped:
            monkeypatch.setattr(sys, "stdin", piped)
            assert run_square(["--location", keywords, *words]) == 2
        safe("".join(capsys.readouterr()))


def test_the_console(project, guarded):
    with started(Path(sys.executable).with_name("journal"), "ui", guarded) as console:
        address = console.stdout.readline().strip()
        browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        pages = {}
        for page in ("", "questions", "square", "journal"):
            with browser.open(address + page, timeout=PATIENCE) as response:
                pages[page] = safe(response.read().decode())
    assert "waiting" in pages[""]
    assert "Go ahead?" in pages["questions"]
