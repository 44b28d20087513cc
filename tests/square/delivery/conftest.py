"""A machine with no agent host on it: its own home folder, and a PATH that holds only stand-ins."""

import json
import os
from pathlib import Path

import pytest

from square import Square
from square.delivery.ledger import Ledger, ledger_path

VARIABLES = {"claude": "CLAUDE_CODE_SESSION_ID", "codex": "CODEX_THREAD_ID", "pi": "PI_SESSION_ID"}
VARIABLES |= {"opencode": "OPENCODE_SESSION_ID", "paseo": "PASEO_AGENT_ID"}

CODEX = '[ "$# $1 $2 $4" = "5 queue --thread --message" ] || { echo "unexpected argument" >&2; exit 2; }'


class Program:
    """A shell script in place of a host's command. It notes its arguments whenever it succeeds."""

    def __init__(self, name):
        self.path = Path(os.environ["PATH"], name)
        self._log = self.path.parent.with_name(f"{name}.log")
        self._log.touch()

    def does(self, script):
        self.path.write_text(f"#!/bin/sh\n{script}\nprintf '%s\\0' \"$@\" END >> '{self._log}'\n")
        self.path.chmod(0o700)
        return self

    @property
    def calls(self):
        return [call.split("\0") for call in self._log.read_text().split("\0END\0")[:-1]]


class Agent:
    """One session of a host, which runs commands in its shell and hooks at its boundaries."""

    def __init__(self, cli, host, id):
        self._cli = cli
        self.host = host
        self.id = id

    def run(self, *arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(VARIABLES[self.host], self.id)
            return self._cli(*arguments)

    def event(self, name="PostToolUse", **fields):
        return json.dumps({"session_id": self.id, "hook_event_name": name, "cwd": str(Path.cwd()), **fields})

    def hook(self, name="PostToolUse", **fields):
        """Return the text that the model is given, if any."""
        ran = self._cli(f"{self.host}-hook", stdin=self.event(name, **fields).encode())
        assert (ran.code, ran.err) == (0, "")
        return text_of(name, json.loads(ran.out)) if ran.out else None


def text_of(event, answer):
    """Take a hook's answer as both hosts do. Codex refuses any field that it does not know."""
    if event == "Stop":
        assert answer == {"decision": "block", "reason": answer["reason"]}
        return answer["reason"]
    text = answer["hookSpecificOutput"]["additionalContext"]
    assert answer == {"hookSpecificOutput": {"hookEventName": event, "additionalContext": text}}
    return text


def unseen(square, name):
    return next(one.pending_mention_count for one in square.participants() if one.name == name)


@pytest.fixture(autouse=True)
def home(location, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("HOME", str(tmp_path))
    # However loaded the machine is, nothing may time out unless a test means it to.
    monkeypatch.setenv("SQUARE_CODEX_HOOK_BUDGET_MS", "170000")
    monkeypatch.setenv("SQUARE_NOTIFY_DELIVERY_WAIT_MS", "60000")
    monkeypatch.setattr("square.hosts.hooks._LOCK_TIMEOUT_SECONDS", 60)
    return tmp_path


@pytest.fixture
def agent(cli):
    """Start a session, and join under a name from its shell."""

    def agent(host, name=None, id=None):
        started = Agent(cli, host, id or f"{host}-{name}")
        if name is not None:
            ran = started.run("--as", name, "join")
            assert ran.code == 0, ran.err
        return started

    return agent


@pytest.fixture
def codex(home):
    return Program("codex").does(CODEX)


@pytest.fixture
def ledger(home, clock):
    with Ledger(ledger_path(os.environ), clock=clock) as ledger:
        yield ledger


@pytest.fixture
def public(home, clock):
    """The square that every session in the test's folder joins."""
    (home / ".square").mkdir(exist_ok=True)
    with Square.build(home / ".square" / "PUBLIC.square", "Everyone.", clock=clock) as square:
        yield square
