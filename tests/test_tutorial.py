"""The tutorial works when it is followed to the letter: its files, its edits and its commands, in order.

Only the block that installs flowsquare is left out.
"""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from flowkit import Engine
from tools.harness.examples import FENCED
from tools.harness.processes import ROOT, eventually

PATIENCE_SECONDS = 60


class Terminal:
    """One shell, whose jobs all write to the same screen."""

    def __init__(self, folder):
        self._screen, self._prompt = folder / "screen.txt", folder / "prompt"
        self._read = 0
        self._token = None
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        with self._screen.open("a") as screen:
            self._shell = subprocess.Popen(
                ["bash"],
                cwd=folder,
                env={**os.environ, "PATH": path},
                stdin=subprocess.PIPE,
                stdout=screen,
                stderr=screen,
                text=True,
                start_new_session=True,
            )

    def enter(self, command, shown):
        """Type a command, and wait until the prompt is back and the screen has what the page shows."""
        self._prompt.unlink(missing_ok=True)
        typed = command.replace("TOKEN", self._token or "TOKEN")
        print(f"{typed}\n: >{self._prompt.name}", file=self._shell.stdin, flush=True)
        expected = re.escape(" ".join(shown.split())).replace("…", ".*").replace("TOKEN", r"(?P<token>\S+)")
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            has_returned = self._prompt.exists()
            new = self._screen.read_text()[self._read :]
            printed = re.sub(r"bash: .* Killed .*", "", new)  # Each shell reports a dead job in its own way.
            if has_returned and (match := re.fullmatch(expected, " ".join(printed.split()))):
                break
            assert time.monotonic() < deadline, f"$ {typed}\n{new}\nThe page shows:\n{shown}"
            time.sleep(0.05)
        self._read += len(new)
        self._token = match.groupdict().get("token", self._token)

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self._shell.pid, signal.SIGKILL)
        self._shell.communicate()


@pytest.fixture
def terminal(tmp_path):
    terminal = Terminal(tmp_path)
    yield terminal
    terminal.close()


def edit(file, diff):
    lines = diff.splitlines(keepends=True)
    before, after = ("".join(line[1:] for line in lines if line[0] != mark) for mark in "+-")
    source = file.read_text()
    assert source.count(before) == 1
    file.write_text(source.replace(before, after))


def wait_for_the_slow_step(journal):
    """A sealed step's start is committed a few milliseconds after it begins, which no person can beat."""
    with Engine(journal, worker=False) as engine:
        eventually(lambda: "support/look_up" in [step.name for step in engine.handle("ticket-1").steps()])


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(terminal, tmp_path):
    (setup, _), *blocks = FENCED.findall((ROOT / "docs" / "tutorial.md").read_text())
    assert setup == "sh"
    for language, text in blocks:
        if language == "python":
            (tmp_path / re.match(r"# (\S+)\n", text)[1]).write_text(text)
        elif language == "diff":
            edit(tmp_path / "agent.py", text)
        else:
            assert language == "console"
            for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
                if command.startswith("kill -9"):
                    wait_for_the_slow_step(tmp_path / "support.journal")
                terminal.enter(command, shown)
